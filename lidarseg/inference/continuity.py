"""Constraints from where roofs and the terrain are flush with each other. Lengths are in meters.

A patch of terrain that is flush with a roof around it is part of that roof. A patch of roof without walls is terrain.
A long, narrow roof whose ends are flush with the terrain is a bridge.
"""

import numpy as np

from lidarseg.geometry.components import label_components
from lidarseg.geometry.neighbors import select_near_points
from lidarseg.geometry.voxels import Z
from lidarseg.terrain.surface_graph import SurfaceGraph

MAX_FLUSH_STEP, MAX_FLUSH_DISTANCE = 0.9, 6.0
MIN_FLUSH_FRACTION = 0.5  # of a patch's border; a house that is dug into a slope is flush along one side
MAX_HEIGHT_IN_PIXEL = 1.5
MAX_PROBABILITY, MIN_EVIDENCE_FACTOR = 0.998, 0.2
MAX_SPAN_WIDTH, MIN_SPAN_ASPECT_RATIO = 4.5, 5.0  # of standard deviations
MIN_SPAN_PIXELS, SPAN_END_FRACTION, MIN_FRACTION_AT_ENDS = 30, 0.15, 0.8
SPAN_EDGE_METERS = 2.0  # for parapets, and for pixels whose lowest point is beneath the deck
WINDOW_EDGE_METERS = 3.0  # a strip that ends this near to the edge of the points may continue beyond it


def locate_along_span(xy: np.ndarray) -> np.ndarray | None:
    """Return each position's fraction of the length of a long, narrow strip, or None if `xy` (n, 2) is not one."""
    variances, axes = np.linalg.eigh(np.cov(xy.T))
    width, length = np.sqrt(variances.clip(0))
    if width >= MAX_SPAN_WIDTH or length <= MIN_SPAN_ASPECT_RATIO * width:
        return None
    distances = xy @ axes[:, 1]
    return (distances - distances.min()) / np.ptp(distances)


class SurfacePatches:
    """The connected patches of roof and of terrain on the lowest surface of `points` (n, 3), which has both."""

    def __init__(self, points: np.ndarray, is_roof: np.ndarray, pixel_size: float) -> None:
        self._points, self._is_roof = points, is_roof
        graph = SurfaceGraph.from_points(points, pixel_size)
        first, second, self._point_indices = graph.first, graph.second, graph.point_indices
        self._node_points, self._is_roof_node = points.take(graph.point_indices, 0), is_roof[graph.point_indices]
        is_near = (np.abs(graph.rises) < MAX_FLUSH_STEP) & (graph.lengths < MAX_FLUSH_DISTANCE)
        is_flush = graph.find_smooth_edges() & is_near
        is_link = is_flush & (self._is_roof_node[first] == self._is_roof_node[second])
        self._patches = label_components(len(self._node_points), first[is_link], second[is_link])
        self._sizes = np.bincount(self._patches)
        is_border = self._patches[first] != self._patches[second]
        self._border_nodes, self._is_flush = np.stack([first[is_border], second[is_border]]), is_flush[is_border]

        nodes = graph.locate_nodes(points)
        self._point_patches = self._patches[nodes]
        is_low = points[:, Z] - self._node_points[nodes, Z] < MAX_HEIGHT_IN_PIXEL
        self._is_in_patch = is_low & (is_roof == self._is_roof_node[nodes])

    def find_enclosed_points(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a mask of the points whose patch is mostly flush with a surface that is of the other kind.

        A surface is a group of patches that are flush with each other, and has the kind with more evidence.
        A patch's evidence is the sum of the log odds of its points' `probabilities` for their classes. It counts for
        less the more of its border is flush, since a patch that only meets the other kind has no shape of its own.
        """
        sides, patch_count = self._patches[self._border_nodes], len(self._sizes)
        border_lengths = np.maximum(np.bincount(sides.ravel(), minlength=patch_count), 1)
        flush_sides = sides[:, self._is_flush]
        flush_fractions = np.bincount(flush_sides.ravel(), minlength=patch_count) / border_lengths
        node_probabilities = probabilities[self._point_indices].clip(0.5, MAX_PROBABILITY)
        log_odds = np.bincount(self._patches, np.log(node_probabilities / (1 - node_probabilities)))
        evidence = log_odds * (MIN_EVIDENCE_FACTOR + 1 - flush_fractions)
        is_roof_patch = np.zeros(patch_count, bool)
        is_roof_patch[self._patches] = self._is_roof_node
        surfaces = label_components(patch_count, flush_sides[0].copy(), flush_sides[1].copy())
        is_roof_surface = np.bincount(surfaces, np.where(is_roof_patch, evidence, -evidence)) > 0
        is_enclosed = (flush_fractions >= MIN_FLUSH_FRACTION) & (is_roof_patch != is_roof_surface[surfaces])
        return is_enclosed[self._point_patches] & self._is_in_patch

    def find_span_points(self) -> np.ndarray:
        """Return a mask of the roof points that form a bridge."""
        is_contact = np.zeros(len(self._patches), bool)
        is_contact[self._border_nodes[:, self._is_flush]] = True
        is_span = np.zeros(len(self._sizes), bool)
        for patch in np.unique(self._patches[is_contact & self._is_roof_node]):
            if self._sizes[patch] >= MIN_SPAN_PIXELS:
                nodes = np.flatnonzero(self._patches == patch)
                is_span[patch] = self._is_span(self._node_points[nodes, :Z], is_contact[nodes])
        if not is_span.any():
            return np.zeros_like(self._is_roof)
        deck_points = self._points[is_span[self._point_patches] & self._is_in_patch]
        return self._is_roof & select_near_points(self._points, deck_points, SPAN_EDGE_METERS)

    def _is_span(self, xy: np.ndarray, is_contact: np.ndarray) -> bool:
        if (fractions := locate_along_span(xy)) is None:
            return False
        all_xy = self._node_points[:, :Z]
        is_at_edge = np.minimum(xy - all_xy.min(0), all_xy.max(0) - xy).min(1) < WINDOW_EDGE_METERS
        ends = fractions < SPAN_END_FRACTION, fractions > 1 - SPAN_END_FRACTION
        has_free_sides = np.logical_or(*ends)[is_contact].mean() >= MIN_FRACTION_AT_ENDS
        return bool(has_free_sides) and all((is_contact | is_at_edge)[is_end].any() for is_end in ends)
