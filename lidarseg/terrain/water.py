"""Water bodies and their levels."""

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lidarseg.terrain.bins import pack_bin_keys

MAX_LEVEL_STEP_METERS = 0.5  # between adjacent bins of one body
MAX_LEVEL_SPREAD_METERS = 0.5  # from the 10th to the 90th percentile of a body; a river that falls more keeps its slope
MAX_SHORE_HEIGHT_METERS = 5.0  # a bin without returns is not water if the terrain across it is farther from the level
FORWARD_NEIGHBOR_OFFSETS = ((0, 1), (1, -1), (1, 0), (1, 1))


def compute_water_levels(overview: np.ndarray, water_z: np.ndarray) -> np.ndarray:
    """Return the level of the water body in each bin of `overview`, in meters, or NaN.

    A body is a connected set of bins with water points, and of bins without any return, since water often reflects
    none. Its level is the median of its bins.

    Args:
        overview: `OVERVIEW_DTYPE` records, sorted by (column, row).
        water_z: The mean elevation of each bin's water points, or NaN, shape (bin_count,).
    """
    levels = np.full(len(overview), np.nan, np.float32)
    has_water = ~np.isnan(water_z)
    if not has_water.any():
        return levels
    positions = np.column_stack([overview["column"], overview["row"]])
    empty_indices = np.flatnonzero(~overview["has_points"])
    _, nearest = KDTree(positions[has_water]).query(positions[empty_indices])
    nearest_z = water_z[has_water][nearest]
    is_plausible = np.abs(overview["elevation"][empty_indices] - nearest_z) <= MAX_SHORE_HEIGHT_METERS
    candidate_z = water_z.copy()
    candidate_z[empty_indices[is_plausible]] = nearest_z[is_plausible]

    candidates = np.flatnonzero(~np.isnan(candidate_z))
    body_count, bodies = _label_bodies(positions[candidates], candidate_z[candidates])
    is_measured = has_water[candidates]
    levels[candidates] = _compute_body_levels(bodies[is_measured], water_z[candidates[is_measured]], body_count)[bodies]
    return levels


def _label_bodies(positions: np.ndarray, elevations: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of bodies and the body of each bin. `positions` are sorted rows (column, row)."""
    keys = pack_bin_keys(*positions.T)
    edges = []
    for offset in FORWARD_NEIGHBOR_OFFSETS:
        neighbor_keys = pack_bin_keys(*(positions + offset).T)
        neighbors = np.searchsorted(keys, neighbor_keys).clip(max=len(keys) - 1)
        is_level = np.abs(elevations[neighbors] - elevations) <= MAX_LEVEL_STEP_METERS
        sources = np.flatnonzero((keys[neighbors] == neighbor_keys) & is_level)
        edges.append(np.stack([sources, neighbors[sources]]))
    sources, targets = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(keys), len(keys)))
    return connected_components(graph, directed=False)


def _compute_body_levels(bodies: np.ndarray, elevations: np.ndarray, body_count: int) -> np.ndarray:
    """Return each body's median elevation, or NaN for a body that slopes or has no elevations."""
    sorted_elevations = elevations[np.lexsort((elevations, bodies))]
    measured_bodies, counts = np.unique(bodies, return_counts=True)
    starts = np.cumsum(counts) - counts
    low, median, high = (sorted_elevations[starts + (counts * fraction).astype(int)] for fraction in (0.1, 0.5, 0.9))
    levels = np.full(body_count, np.nan, np.float32)
    levels[measured_bodies] = np.where(high - low <= MAX_LEVEL_SPREAD_METERS, median, np.nan)
    return levels


def spread_levels(levels: np.ndarray, is_allowed: np.ndarray, step_count: int) -> np.ndarray:
    """Return the 2-D array `levels` with its values grown by `step_count` pixels into the allowed NaN pixels."""
    for _ in range(step_count):
        neighbor_levels = ndimage.minimum_filter(np.where(np.isnan(levels), np.inf, levels), 3)
        is_grown = np.isnan(levels) & is_allowed & np.isfinite(neighbor_levels)
        levels = np.where(is_grown, neighbor_levels, levels)
    return levels
