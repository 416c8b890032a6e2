"""Linear interpolation on a Delaunay triangulated irregular network (TIN)."""

from contextlib import suppress

import numpy as np
from scipy.spatial import Delaunay, KDTree, QhullError

from lidarseg.geometry.sorting import counting_sort, hash_rows, make_indices
from lidarseg.geometry.triangles import (
    MAX_SEARCH_BUCKETS,
    find_void_boundary,
    interpolate_small_triangles,
    interpolate_triangles,
)

JITTER_METERS = 2e-4
SNAP_DISTANCE_METERS = 1e-3
VERTICES_PER_BUCKET = 2.0
DENSITY_BINS_PER_SIDE = 32
MAX_BUCKETS_PER_SIDE = 2048


def interpolate_tin(vertices: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the elevation of the TIN of `vertices` at each (x, y), and outside it that of the nearest vertex.

    Triangulating every vertex would take most of the time of a DTM. A kernel therefore finds the small triangles
    from each query's neighbors, and SciPy triangulates only the vertices around voids. A Delaunay triangle stays one
    in any subset that has its corners, so the result is that of the whole triangulation.

    Args:
        vertices: Distinct points in meters, shape (3, vertex_count), with at least one.
        x, y: Query coordinates in meters, shape (query_count,).
    """
    if not len(x):
        return np.zeros(0)
    lower = np.array([min(vertices[0].min(), x.min()), min(vertices[1].min(), y.min())])
    extent = np.array([max(vertices[0].max(), x.max()), max(vertices[1].max(), y.max())]) - lower
    bucket_size = _choose_bucket_size(vertices, lower, max(extent.max(), 1.0))
    padding = MAX_SEARCH_BUCKETS + 1
    origin = lower - padding * bucket_size
    column_count, row_count = (extent / bucket_size).astype(int) + 2 * padding + 2

    # Jitter that depends only on a vertex's position gives cocircular points one triangulation, in any input order.
    jitter = hash_rows(np.ascontiguousarray(vertices[:2].T)).view(np.uint32).reshape(-1, 2) / 2.0**32 - 0.5
    rows = np.empty((vertices.shape[1], 3))
    for axis in (0, 1):
        rows[:, axis] = (vertices[axis] - origin[axis] + JITTER_METERS * jitter[:, axis]) / bucket_size
    rows[:, 2] = vertices[2]
    buckets = rows[:, 0].astype(np.int32) * np.int32(row_count) + rows[:, 1].astype(np.int32)
    order, starts = counting_sort(buckets, column_count * row_count, make_indices(len(rows)))
    rows = rows.take(order, axis=0)

    x, y = (x - origin[0]) / bucket_size, (y - origin[1]) / bucket_size
    elevations = interpolate_small_triangles(rows, starts, row_count, x, y, SNAP_DISTANCE_METERS / bucket_size)
    in_void = np.isnan(elevations)
    if in_void.any():
        boundary = rows[find_void_boundary(rows, starts, row_count)]
        elevations[in_void] = _interpolate_voids(boundary, np.column_stack([x[in_void], y[in_void]]))
    return elevations


def _choose_bucket_size(vertices: np.ndarray, lower: np.ndarray, extent: float) -> float:
    """Return a bucket side in meters that suits the median vertex density. It affects only the speed."""
    bin_size = extent / DENSITY_BINS_PER_SIDE
    columns, rows = (((vertices[axis] - lower[axis]) / bin_size).astype(np.int64) for axis in (0, 1))
    counts = np.bincount(columns * (DENSITY_BINS_PER_SIDE + 1) + rows)
    bucket_size = bin_size * np.sqrt(VERTICES_PER_BUCKET / np.median(counts[counts > 0]))
    return max(float(bucket_size), extent / MAX_BUCKETS_PER_SIDE)


def _interpolate_voids(boundary: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Interpolate rows (x, y, z) at `queries`, shape (query_count, 2)."""
    elevations = np.full(len(queries), np.nan)
    with suppress(QhullError):  # fewer than three vertices, or all on one line
        triangulation = Delaunay(boundary[:, :2])
        elevations = interpolate_triangles(boundary, triangulation.simplices, triangulation.neighbors, queries)
    is_outside = np.isnan(elevations)
    if is_outside.any():
        _, nearest = KDTree(boundary[:, :2]).query(queries[is_outside])
        elevations[is_outside] = boundary[nearest, 2]
    return elevations
