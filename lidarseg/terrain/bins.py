"""Per-bin statistics of a survey at 8 m: small enough to hold for all of its tiles at once."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from lidarseg.geometry.binning import compute_bin_indices, select_bin_minima

BIN_METERS = 8.0
MILLIMETERS_PER_METER = 1000
BIN_STATISTICS_DTYPE = np.dtype(
    [
        ("column", np.int32),
        ("row", np.int32),
        ("lowest_offset", np.float32, 2),  # X and Y of the lowest terrain point, from the bin's corner
        ("lowest_z", np.float32),  # infinite without terrain
        ("water_count", np.int32),
        ("water_sum_mm", np.int64),  # an integer, so that the order of summation does not matter
    ]
)


def compute_bin_statistics(
    xyz: np.ndarray, is_valid: np.ndarray, is_terrain: np.ndarray, is_water: np.ndarray
) -> np.ndarray:
    """Return one `BIN_STATISTICS_DTYPE` record for each bin with a valid point.

    `xyz` has shape (3, point_count), in snapped meters. Each mask is a subset of the one before it.
    """
    terrain_z = np.where(is_terrain, xyz[2], np.inf)
    lowest = select_bin_minima(xyz, terrain_z, is_valid, BIN_METERS)
    indices = compute_bin_indices(xyz[:2, lowest], BIN_METERS)
    order = np.argsort(pack_bin_keys(*indices))
    lowest, indices = lowest[order], indices[:, order]

    statistics = np.zeros(len(lowest), BIN_STATISTICS_DTYPE)
    statistics["column"], statistics["row"] = indices
    statistics["lowest_offset"] = (xyz[:2, lowest] - indices * BIN_METERS).T
    statistics["lowest_z"] = terrain_z[lowest]
    water = xyz[:, is_water]
    water_bins = np.searchsorted(pack_bin_keys(*indices), pack_bin_keys(*compute_bin_indices(water[:2], BIN_METERS)))
    statistics["water_count"] = np.bincount(water_bins, minlength=len(lowest))
    statistics["water_sum_mm"] = np.bincount(water_bins, np.rint(water[2] * MILLIMETERS_PER_METER), len(lowest))
    return statistics


def merge_bin_statistics(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Combine the statistics of several chunks or tiles, into one record for each bin, sorted by (column, row)."""
    records = np.concatenate([np.zeros(0, BIN_STATISTICS_DTYPE), *parts])
    keys = pack_bin_keys(records["column"], records["row"])
    offset_x, offset_y = records["lowest_offset"].T
    order = np.lexsort((offset_y, offset_x, records["lowest_z"], keys))
    _, starts = np.unique(keys[order], return_index=True)
    merged = records[order[starts]]
    for name in ("water_count", "water_sum_mm"):
        merged[name] = np.add.reduceat(records[name][order], starts)
    return merged


def pack_bin_keys(columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return one int64 for each bin that sorts by (column, row)."""
    return (columns.astype(np.int64) << 32) + rows


def select_bins(bins: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the records of sorted `bins` whose (column, row) is at least `lower` and below `upper`."""
    columns = bins["column"]
    band = bins[bisect_left(columns, lower[0]) : bisect_left(columns, upper[0])]  # np.searchsorted would copy `columns`
    return band[(band["row"] >= lower[1]) & (band["row"] < upper[1])]


def scatter_bins(bins: np.ndarray, values: np.ndarray, lower: np.ndarray, upper: np.ndarray, fill: float) -> np.ndarray:
    """Return a dense array, indexed [column, row] from `lower` to `upper`, with `values` at `bins`."""
    raster = np.full(upper - lower, fill, values.dtype)
    raster[bins["column"] - lower[0], bins["row"] - lower[1]] = values
    return raster
