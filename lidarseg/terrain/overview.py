"""The overview of a survey: its footprint, the elevation inside wide voids, and its water levels, in 8 m bins.

These depend on points far away, such as the opposite shore of a lake. They are computed once for the survey, so that
everything else needs only a narrow buffer around each cell.
"""

from itertools import product

import numpy as np
from scipy import ndimage

from lidarseg.terrain.bins import BIN_METERS, MILLIMETERS_PER_METER, pack_bin_keys, scatter_bins, select_bins
from lidarseg.terrain.triangulation import interpolate_tin
from lidarseg.terrain.water import compute_water_levels

# An area without points belongs to the footprint if it is no wider than this:
MAX_GAP_BINS = 8  # 64 m, between separate parts of the survey, such as the banks of a river
MAX_BAY_BINS = 24  # 192 m, open to one side, such as a lake at the edge
MAX_HOLE_BINS = 250  # 2 km, enclosed
REGION_BINS = 256  # the side of the squares that are processed as dense arrays
OVERVIEW_DTYPE = np.dtype(
    [
        ("column", np.int32),
        ("row", np.int32),
        ("has_points", bool),
        ("has_terrain", bool),
        ("elevation", np.float32),  # of the lowest terrain point, or else interpolated; NaN if the survey has none
        ("water_level", np.float32),  # NaN outside level water bodies
    ]
)


def build_overview(statistics: np.ndarray) -> np.ndarray:
    """Return one `OVERVIEW_DTYPE` record for each bin of the footprint, sorted by (column, row).

    `statistics` is the result of `merge_bin_statistics` for a whole survey.
    """
    if not len(statistics):
        return np.zeros(0, OVERVIEW_DTYPE)
    indices = np.stack([statistics["column"], statistics["row"]])
    survey_lower, survey_upper = indices.min(axis=1), indices.max(axis=1) + 1
    _, first_indices = np.unique(pack_bin_keys(*(indices // REGION_BINS)), return_index=True)
    regions = {
        (column + column_step, row + row_step)
        for column, row in (indices[:, first_indices] // REGION_BINS).T.tolist()
        for column_step, row_step in product((-1, 0, 1), repeat=2)
    }
    parts = []
    for region in regions:
        lower = np.maximum(np.array(region) * REGION_BINS, survey_lower)
        upper = np.minimum((np.array(region) + 1) * REGION_BINS, survey_upper)
        if (lower < upper).all():
            window_lower = np.maximum(lower - REGION_BINS, survey_lower) - 1
            window_upper = np.minimum(upper + REGION_BINS, survey_upper) + 1
            parts.append(_build_region(statistics, lower, upper, window_lower, window_upper))
    overview = np.concatenate(parts)
    overview = overview[np.argsort(pack_bin_keys(overview["column"], overview["row"]))]

    water_z = np.full(len(overview), np.nan, np.float32)
    with np.errstate(invalid="ignore"):
        water_z[overview["has_points"]] = statistics["water_sum_mm"] / statistics["water_count"] / MILLIMETERS_PER_METER
    overview["water_level"] = compute_water_levels(overview, water_z)
    return overview


def _build_region(
    statistics: np.ndarray, lower: np.ndarray, upper: np.ndarray, window_lower: np.ndarray, window_upper: np.ndarray
) -> np.ndarray:
    """Return the overview between bins `lower` and `upper`, from the statistics in the window around them."""
    bins = select_bins(statistics, window_lower, window_upper)
    lowest_z = scatter_bins(bins, bins["lowest_z"], window_lower, window_upper, np.nan)
    has_points, has_terrain = ~np.isnan(lowest_z), np.isfinite(lowest_z)
    region = tuple(map(slice, lower - window_lower, upper - window_lower))
    columns, rows = np.nonzero(_compute_footprint(has_points)[region])

    overview = np.zeros(len(columns), OVERVIEW_DTYPE)
    overview["column"], overview["row"] = columns + lower[0], rows + lower[1]
    overview["has_points"] = has_points[region][columns, rows]
    overview["has_terrain"] = has_terrain[region][columns, rows]
    overview["elevation"] = lowest_z[region][columns, rows]

    in_void = ~overview["has_terrain"]
    if in_void.any():
        is_boundary = has_terrain & ~ndimage.minimum_filter(has_terrain, 3, mode="constant")
        boundary = bins[is_boundary[bins["column"] - window_lower[0], bins["row"] - window_lower[1]]]
        if not len(boundary):
            boundary = find_nearest_bin(statistics[np.isfinite(statistics["lowest_z"])], lower)
        overview["elevation"][in_void] = _interpolate_bin_centers(boundary, overview[in_void])
    return overview


def _compute_footprint(has_points: np.ndarray) -> np.ndarray:
    """Fill the gaps, bays and holes of an occupancy mask."""
    footprint = _close_mask(has_points, MAX_GAP_BINS)
    parts, _ = ndimage.label(footprint, structure=np.ones((3, 3)))
    for label, extent in enumerate(ndimage.find_objects(parts), 1):
        footprint[extent] |= _close_mask(parts[extent] == label, MAX_BAY_BINS)
    labels, _ = ndimage.label(~footprint)
    is_filled = [True]  # label 0 is the footprint
    for extent in ndimage.find_objects(labels):
        is_enclosed = all(span.start > 0 and span.stop < size for span, size in zip(extent, labels.shape))
        is_filled.append(is_enclosed and all(span.stop - span.start <= MAX_HOLE_BINS for span in extent))
    return np.array(is_filled)[labels]


def _close_mask(mask: np.ndarray, max_width: int) -> np.ndarray:
    """Return the morphological closing that fills gaps of up to `max_width` bins, an even number."""
    radius = max_width // 2
    dilated = ndimage.maximum_filter(np.pad(mask, radius), max_width + 1, mode="constant")
    return ndimage.minimum_filter(dilated, max_width + 1)[radius:-radius, radius:-radius]


def _interpolate_bin_centers(terrain_bins: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Interpolate the lowest points of `terrain_bins` at the centers of the bins `targets`."""
    if not len(terrain_bins):
        return np.full(len(targets), np.nan)
    corners = np.stack([terrain_bins["column"], terrain_bins["row"]]) * BIN_METERS
    vertices = np.vstack([corners + terrain_bins["lowest_offset"].T, terrain_bins["lowest_z"]])
    return interpolate_tin(vertices, (targets["column"] + 0.5) * BIN_METERS, (targets["row"] + 0.5) * BIN_METERS)


def find_nearest_bin(bins: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return an array with the record of `bins` nearest to the bin `index` (column, row); empty if `bins` is."""
    distances = np.hypot(bins["column"] - index[0], bins["row"] - index[1])
    return bins[[distances.argmin()]] if len(bins) else bins
