"""Kernels that reduce points to one for each square bin of a world-aligned grid."""

import numpy as np

from lidarseg.geometry.jit import kernel

SNAP_STEPS_PER_METER = 65536.0


def snap_coordinates(xyz: np.ndarray) -> np.ndarray:
    """Round coordinates in meters to 1/65536 m, in place, and return them.

    Files with different offsets give one point coordinates that differ in the last bits. After rounding, a point
    on a bin edge falls into the same bin from either file.
    """
    xyz *= SNAP_STEPS_PER_METER
    np.rint(xyz, out=xyz)
    xyz /= SNAP_STEPS_PER_METER
    return xyz


def compute_bin_indices(coordinates: np.ndarray, bin_size: float) -> np.ndarray:
    """Return the int64 bin index of each coordinate, rounded exactly as in `select_bin_minima`."""
    return np.floor(coordinates * (1 / bin_size)).astype(np.int64)


def select_bin_minima(xyz: np.ndarray, scores: np.ndarray, mask: np.ndarray, bin_size: float) -> np.ndarray:
    """Return the index of the point with the lowest score in each bin.

    Ties go to the lowest (x, y, z), so the selected points do not depend on the input order.

    Args:
        xyz: Coordinates, shape (3, point_count).
        scores: Shape (point_count,).
        mask: The points to consider, shape (point_count,).
        bin_size: The side of a bin, in the unit of `xyz`.
    """
    x, y, z, scores = (np.ascontiguousarray(values, np.float64) for values in (*xyz, scores))
    return _select_bin_minima(x, y, z, scores, mask, 1 / bin_size)


@kernel
def _select_bin_minima(
    x: np.ndarray, y: np.ndarray, z: np.ndarray, scores: np.ndarray, mask: np.ndarray, bins_per_unit: float
) -> np.ndarray:
    slot_count = 2
    while slot_count < 2 * len(mask):
        slot_count *= 2
    hash_table = np.zeros(slot_count, np.int32)  # open addressing; holds 1 + an index into `selected`
    keys = np.empty((len(mask), 2), np.int64)
    selected = np.empty(len(mask), np.int64)
    bin_count = 0
    for point in range(len(mask)):
        if not mask[point]:
            continue
        column = int(np.floor(x[point] * bins_per_unit))
        row = int(np.floor(y[point] * bins_per_unit))
        slot = (column * 73856093 + row * 19349663) & (slot_count - 1)
        entry = hash_table[slot] - 1
        while entry >= 0 and (keys[entry, 0] != column or keys[entry, 1] != row):
            slot = (slot + 1) & (slot_count - 1)
            entry = hash_table[slot] - 1
        if entry < 0:
            keys[bin_count, 0], keys[bin_count, 1] = column, row
            selected[bin_count] = point
            bin_count += 1
            hash_table[slot] = bin_count
            continue
        best = selected[entry]
        if scores[point] == scores[best]:
            if (x[point], y[point], z[point]) < (x[best], y[best], z[best]):
                selected[entry] = point
        elif scores[point] < scores[best]:
            selected[entry] = point
    return selected[:bin_count].copy()


@kernel
def compute_center_distances(x: np.ndarray, y: np.ndarray, bin_size: float) -> np.ndarray:
    """Return the squared distance of each point from the center of its bin, in bins."""
    distances = np.empty(len(x))
    for point in range(len(x)):
        column, row = x[point] / bin_size, y[point] / bin_size
        distances[point] = (column - np.floor(column) - 0.5) ** 2 + (row - np.floor(row) - 0.5) ** 2
    return distances
