"""One terrain surface from the points that a model calls terrain, without spikes or pits. Lengths are in meters."""

from typing import NamedTuple

import numpy as np

from lidarseg.geometry.components import label_components
from lidarseg.geometry.jit import kernel
from lidarseg.geometry.morphology import rasterize_minimum, sample_raster
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.geometry.planes import fit_weighted_plane
from lidarseg.terrain.surface_graph import SurfaceGraph

# A patch is a spike or a pit if this fraction of its border steps the same way, and it is small.
MIN_ONE_SIDED_FRACTION = 0.9
MAX_PIT_POINTS = 3
MAX_LOW_SPIKE_POINTS = 8
MAX_HIGH_SPIKE_POINTS, MIN_HIGH_SPIKE_HEIGHT = 200, 2.5
MAX_PATCH_FRACTION = 0.1  # of all points
REMOVAL_PASS_COUNT = 2  # a second pass finds the patches that lay between others

PLANE_NEIGHBOR_COUNT = 6
# Columns of a plane: its pixel's center, its height there, its slopes, its RMS residual, and the distance to its
# nearest point.
CENTER_X, CENTER_Y, HEIGHT, SLOPE_X, SLOPE_Y, ROUGHNESS, SUPPORT_DISTANCE = range(7)


class LocalPlanes(NamedTuple):
    """Planes through the nearest terrain points, one for each pixel that holds a query position."""

    planes: np.ndarray  # (plane_count, 7)
    plane_indices: np.ndarray  # for each query position


def select_terrain_points(candidates: np.ndarray, pixel_size: float) -> np.ndarray:
    """Return the lowest of `candidates` (n, 3) in each pixel, without the patches that stand out from the surface."""
    for _ in range(REMOVAL_PASS_COUNT):
        if not len(candidates):
            break
        graph = SurfaceGraph.from_points(candidates, pixel_size)
        is_outlier = _find_spikes_and_pits(graph)
        candidates = candidates.take(graph.point_indices[~is_outlier], 0)
        if not is_outlier.any():
            break
    return candidates


def _find_spikes_and_pits(graph: SurfaceGraph) -> np.ndarray:
    """Cut the edges that are too steep, and return a mask of the small patches above or below all their neighbors."""
    first, second, rises, point_count = graph.first, graph.second, graph.rises, len(graph.point_indices)
    is_smooth = graph.find_smooth_edges()
    patches = label_components(point_count, first[is_smooth], second[is_smooth])
    sizes = np.bincount(patches)
    is_border = patches[first] != patches[second]
    first, second, rises = first[is_border], second[is_border], rises[is_border]
    upper_patches, lower_patches = (
        patches[np.where(rises > 0, second, first)],
        patches[np.where(rises > 0, first, second)],
    )
    drop_counts, rise_counts = (np.bincount(side, minlength=len(sizes)) for side in (upper_patches, lower_patches))
    mean_drops = np.bincount(upper_patches, np.abs(rises), len(sizes)) / np.maximum(drop_counts, 1)
    min_counts = np.maximum(MIN_ONE_SIDED_FRACTION * (drop_counts + rise_counts), 1)
    max_spike_sizes = np.where(mean_drops > MIN_HIGH_SPIKE_HEIGHT, MAX_HIGH_SPIKE_POINTS, MAX_LOW_SPIKE_POINTS)
    is_spike = (drop_counts >= min_counts) & (sizes <= max_spike_sizes)
    is_pit = (rise_counts >= min_counts) & (sizes <= MAX_PIT_POINTS)
    return ((is_spike | is_pit) & (sizes <= MAX_PATCH_FRACTION * point_count))[patches]


def fit_local_planes(points: np.ndarray, queries: np.ndarray, pixel_size: float) -> LocalPlanes:
    """Fit planes to terrain `points` at the positions `queries`. Both have shape (n, 3), and must not be empty."""
    _, query_indices, origin = rasterize_minimum(queries, pixel_size)
    pixels = np.argwhere(query_indices >= 0)
    centers = np.zeros((len(pixels), 3), np.float32)
    centers[:, :2] = (pixels + origin + 0.5) * pixel_size
    positions = points * np.array([1, 1, 0], np.float32)
    neighbors, squared_distances = find_nearest_neighbors(positions, centers, PLANE_NEIGHBOR_COUNT, np.inf)
    plane_raster = np.zeros_like(query_indices)
    plane_raster[query_indices >= 0] = np.arange(len(pixels))
    planes = _fit_planes(points, centers, neighbors, squared_distances, pixel_size)
    return LocalPlanes(planes, sample_raster(plane_raster, origin, queries, pixel_size))


@kernel
def _fit_planes(
    points: np.ndarray, centers: np.ndarray, neighbors: np.ndarray, squared_distances: np.ndarray, pixel_size: float
) -> np.ndarray:
    planes = np.empty((len(centers), 7), np.float32)
    offsets, weights = np.empty((neighbors.shape[1], 3)), np.empty(neighbors.shape[1])
    for pixel, plane in enumerate(planes):
        for slot, neighbor in enumerate(neighbors[pixel]):
            for axis in range(3):
                offsets[slot, axis] = points[neighbor, axis] - centers[pixel, axis]
            weights[slot] = 1 / (squared_distances[pixel, slot] + 0.25 * pixel_size**2)
        height, slope_x, slope_y = fit_weighted_plane(offsets, weights, 0.1 * pixel_size**2)
        squared_error = total_weight = 0.0
        for slot in range(len(weights)):
            residual = offsets[slot, 2] - height - slope_x * offsets[slot, 0] - slope_y * offsets[slot, 1]
            squared_error += weights[slot] * residual**2
            total_weight += weights[slot]
        plane[CENTER_X], plane[CENTER_Y] = centers[pixel, 0], centers[pixel, 1]
        plane[HEIGHT], plane[SLOPE_X], plane[SLOPE_Y] = height, slope_x, slope_y
        plane[ROUGHNESS] = np.sqrt(squared_error / total_weight)
        plane[SUPPORT_DISTANCE] = np.sqrt(squared_distances[pixel, 0])
    return planes
