"""The lowest point of each pixel, connected to those around it. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.morphology import rasterize_minimum, sample_raster

# Neighboring points are on one surface if their heights differ by at most MAX_STEP + MAX_SLOPE * distance.
MAX_STEP, MAX_SLOPE = 0.3, 0.7


@dataclass(frozen=True)
class SurfaceGraph:
    """Its nodes are the occupied pixels. Two nodes have one edge for each pixel side along their common border."""

    point_indices: np.ndarray  # the lowest point of each node
    first: np.ndarray  # the nodes of each edge
    second: np.ndarray
    rises: np.ndarray  # from the first to the second
    lengths: np.ndarray  # horizontal
    node_raster: np.ndarray
    origin: tuple[int, int]
    pixel_size: float

    @classmethod
    def from_points(cls, points: np.ndarray, pixel_size: float) -> "SurfaceGraph":
        """`points` has shape (n, 3), and must not be empty."""
        _, raster, origin = rasterize_minimum(points, pixel_size)
        is_occupied = raster >= 0
        point_indices = raster[is_occupied]
        raster[is_occupied] = np.arange(len(point_indices))
        first, second = _list_voronoi_edges(raster)
        node_points = points.take(point_indices, 0)
        dx, dy, rises = (node_points.take(second, 0) - node_points.take(first, 0)).T
        return cls(point_indices, first, second, rises, np.sqrt(dx * dx + dy * dy), raster, origin, pixel_size)

    def find_smooth_edges(self) -> np.ndarray:
        return np.abs(self.rises) <= MAX_STEP + MAX_SLOPE * self.lengths

    def locate_nodes(self, points: np.ndarray) -> np.ndarray:
        """Return the node of each of the `points` that the graph was built from."""
        return sample_raster(self.node_raster, self.origin, points, self.pixel_size)


@kernel
def _list_voronoi_edges(point_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of points whose Voronoi regions in a raster touch, once for each pixel side that they share.

    These are nearly the edges of a Delaunay triangulation, at a small fraction of its cost.
    """
    width, height = point_indices.shape
    nearest = np.full((width, height, 2), 4 * (width + height), np.int32)  # the pixel of the nearest point
    for i in range(width):
        for j in range(height):
            if point_indices[i, j] >= 0:
                nearest[i, j, 0], nearest[i, j, 1] = i, j
    for step_i, step_j in ((1, 1), (-1, -1), (1, -1), (-1, 1)):
        for i in range(width) if step_i > 0 else range(width - 1, -1, -1):
            for j in range(height) if step_j > 0 else range(height - 1, -1, -1):
                if point_indices[i, j] >= 0:
                    continue
                for a, b in ((i - step_i, j), (i, j - step_j)):
                    if 0 <= a < width and 0 <= b < height:
                        own, other = nearest[i, j], nearest[a, b]
                        if (other[0] - i) ** 2 + (other[1] - j) ** 2 < (own[0] - i) ** 2 + (own[1] - j) ** 2:
                            own[0], own[1] = other[0], other[1]
    edges = np.empty((2, 2 * width * height), np.int32)
    edge_count = 0
    for i in range(width):
        for j in range(height):
            point = point_indices[nearest[i, j, 0], nearest[i, j, 1]]
            for a, b in ((min(i + 1, width - 1), j), (i, min(j + 1, height - 1))):
                neighbor = point_indices[nearest[a, b, 0], nearest[a, b, 1]]
                if neighbor != point:
                    edges[0, edge_count], edges[1, edge_count] = point, neighbor
                    edge_count += 1
    return edges[0, :edge_count], edges[1, :edge_count]
