"""Aggregation of points into voxels. Lengths are in voxels."""

import numpy as np

from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.sorting import counting_sort, make_indices

# Columns of a voxel table: the centroid, the lowest point, the highest z, the point count, six covariances
# (xx yy zz xy xz yz), and then the means of the points' values.
X, Y, Z, LOW_X, LOW_Y, LOW_Z, TOP, COUNT, COVARIANCE, VALUES = 0, 1, 2, 3, 4, 5, 6, 7, 8, 14
# Columns of a point row: x, y, z, its label in training or its flight line in prediction, and then its values.
LABEL, FLIGHT_LINE, POINT_VALUES = 3, 3, 4
MIN_LAYER, MAX_LAYER = -20_000, 40_000  # points beyond these share the outermost layer


@kernel
def voxelize_points(rows: np.ndarray, width: int, is_adaptive: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aggregate point rows with x and y in [0, width) into unit voxels, independently of the order of the rows.

    Voxels are ordered by vertical column, and upwards in each. Fixed layers start at whole numbers. With
    `is_adaptive`, each voxel starts at the lowest point above the previous one, so absolute height has no effect.
    Returns the voxel table, the point indices in voxel order with each voxel's lowest point first, and each voxel's
    offset in them (voxel_count + 1,).
    """
    point_count = len(rows)
    columns = np.empty(point_count, np.int32)
    for point in range(point_count):
        columns[point] = min(int(rows[point, X]), width - 1) * width + min(int(rows[point, Y]), width - 1)
    if is_adaptive:
        order, layers = _assign_adaptive_layers(rows, columns, width * width)
    else:
        order, layers = _assign_fixed_layers(rows, columns, width * width)

    starts = np.empty(point_count + 1, np.int32)
    voxel_count = 0
    for rank in range(point_count):
        point, previous = order[rank], order[rank - 1]
        if rank == 0 or columns[point] != columns[previous] or layers[point] != layers[previous]:
            starts[voxel_count] = rank
            voxel_count += 1
    starts[voxel_count] = point_count

    voxels = np.empty((voxel_count, VALUES + rows.shape[1] - POINT_VALUES), np.float32)
    for voxel in range(voxel_count):
        _aggregate_points(rows, order[starts[voxel] : starts[voxel + 1]], voxels[voxel])
    return voxels, order, starts[: voxel_count + 1].copy()


@kernel
def _assign_fixed_layers(rows: np.ndarray, columns: np.ndarray, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    layers = np.empty(len(rows), np.int32)
    min_layer, max_layer = MAX_LAYER, MIN_LAYER
    for point in range(len(rows)):
        layers[point] = int(np.floor(min(max(rows[point, Z], MIN_LAYER), MAX_LAYER)))
        min_layer, max_layer = min(min_layer, layers[point]), max(max_layer, layers[point])
    for point in range(len(rows)):
        layers[point] -= min_layer
    order, _ = counting_sort(layers, max(max_layer - min_layer + 1, 0), make_indices(len(rows)))
    return counting_sort(columns, column_count, order)[0], layers


@kernel
def _assign_adaptive_layers(rows: np.ndarray, columns: np.ndarray, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    # Points are in the order of their fixed layers, so an adaptive layer takes its points from two adjacent runs.
    order, fixed_layers = _assign_fixed_layers(rows, columns, column_count)
    layers = np.empty(len(rows), np.int32)
    start = layer = 0
    while start < len(order):
        column, first_layer = columns[order[start]], fixed_layers[order[start]]
        stop, bottom = start, rows[order[start], Z]
        while stop < len(order) and columns[order[stop]] == column and fixed_layers[order[stop]] == first_layer:
            bottom = min(bottom, rows[order[stop], Z])
            stop += 1
        rank = stop
        while rank < len(order) and columns[order[rank]] == column and fixed_layers[order[rank]] == first_layer + 1:
            if rows[order[rank], Z] - bottom < 1:
                order[stop], order[rank] = order[rank], order[stop]
                stop += 1
            rank += 1
        for rank in range(start, stop):
            layers[order[rank]] = layer
        start, layer = stop, layer + 1
    return order, layers


@kernel
def _aggregate_points(rows: np.ndarray, members: np.ndarray, voxel: np.ndarray) -> None:
    """Fill one row of the voxel table from the points `members`, and move the lowest of them to the front."""
    lowest = first = members[0]
    lowest_rank = 0
    top = rows[first, Z]
    sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
    x0, y0, z0 = np.floor(rows[first, X]), np.floor(rows[first, Y]), np.floor(rows[first, Z])
    for rank, point in enumerate(members):
        x, y, z = np.float64(rows[point, X]) - x0, np.float64(rows[point, Y]) - y0, np.float64(rows[point, Z]) - z0
        sx, sy, sz = sx + x, sy + y, sz + z
        xx, yy, zz = xx + x * x, yy + y * y, zz + z * z
        xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
        top = max(top, rows[point, Z])
        # Ties in z are broken by position, so that the order of the points does not matter.
        if rows[point, Z] < rows[lowest, Z] or (
            rows[point, Z] == rows[lowest, Z] and (rows[point, X], rows[point, Y]) < (rows[lowest, X], rows[lowest, Y])
        ):
            lowest, lowest_rank = point, rank
    members[0], members[lowest_rank] = lowest, first
    n = len(members)
    sx, sy, sz = sx / n, sy / n, sz / n
    voxel[X], voxel[Y], voxel[Z] = x0 + sx, y0 + sy, z0 + sz
    voxel[LOW_X], voxel[LOW_Y], voxel[LOW_Z] = rows[lowest, X], rows[lowest, Y], rows[lowest, Z]
    voxel[TOP], voxel[COUNT] = top, n
    variances = xx / n - sx * sx, yy / n - sy * sy, zz / n - sz * sz
    covariances = xy / n - sx * sy, xz / n - sx * sz, yz / n - sy * sz
    for index, moment in enumerate(variances + covariances):
        voxel[COVARIANCE + index] = min(max(moment, -1.0), 1.0)
    for column in range(rows.shape[1] - POINT_VALUES):
        total, known_count = 0.0, 0
        for point in members:
            value = rows[point, POINT_VALUES + column]
            if not np.isnan(value):
                total += value
                known_count += 1
        voxel[VALUES + column] = total / known_count if known_count else np.nan


@kernel
def expand_voxels(starts: np.ndarray, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ranks in voxel order of all points of `voxels`, and for each the index into `voxels` of its own."""
    point_count = 0
    for voxel in voxels:
        point_count += starts[voxel + 1] - starts[voxel]
    ranks, voxel_indices = np.empty(point_count, np.int32), np.empty(point_count, np.int32)
    point = 0
    for index, voxel in enumerate(voxels):
        for rank in range(starts[voxel], starts[voxel + 1]):
            ranks[point], voxel_indices[point] = rank, index
            point += 1
    return ranks, voxel_indices


@kernel
def map_points_to_voxels(order: np.ndarray, starts: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Return each point's index into `voxels`, or -1 if its voxel is not among them."""
    voxel_indices = np.full(len(order), -1, np.int32)
    for index, voxel in enumerate(voxels):
        for rank in range(starts[voxel], starts[voxel + 1]):
            voxel_indices[order[rank]] = index
    return voxel_indices


def get_lowest_points(voxels: np.ndarray) -> np.ndarray:
    """Return the lowest point of each voxel as a contiguous array, shape (voxel_count, 3)."""
    return copy_columns(voxels, LOW_X, LOW_Z + 1)


@kernel
def copy_columns(table: np.ndarray, first: int, end: int) -> np.ndarray:
    """Return `table[:, first:end]` as a contiguous array. For a few columns, NumPy is several times slower."""
    columns = np.empty((len(table), end - first), table.dtype)
    for column in range(end - first):
        for row in range(len(table)):
            columns[row, column] = table[row, to_unsigned(first + column)]
    return columns


def shift_points(points: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Add `shift` to the first two columns of `points` in place, and return them."""
    points[:, X] += shift[X]
    points[:, Y] += shift[Y]
    return points


def shift_voxels(voxels: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Translate a voxel table by `shift` (x, y) in place, and return it."""
    shift_points(voxels[:, LOW_X:], shift)
    return shift_points(voxels, shift)
