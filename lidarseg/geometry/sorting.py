"""Counting sort, assignment of points to square cells, and row hashes."""

import numpy as np

from lidarseg.geometry.jit import kernel

CELL_HASH_X, CELL_HASH_Y = 73856093, 19349663  # primes of the spatial hash
ROW_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
HASH_STEPS_PER_UNIT = 1e4
HASH_STEP_OFFSET = 0.37  # keeps round coordinates away from the boundary between two steps
MAX_HASHED_VALUE = 1e14


@kernel
def counting_sort(keys: np.ndarray, key_count: int, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort `items` stably by `keys[item]`, which must be in [0, key_count).

    Returns the sorted items, and the offset of each key's run in them, shape (key_count + 1,).
    """
    starts = np.zeros(key_count + 2, np.int32)
    for item in items:
        starts[keys[item] + 2] += 1
    for key in range(key_count):
        starts[key + 2] += starts[key + 1]
    order = np.empty(len(items), np.int32)
    for item in items:
        slot = keys[item] + 1
        order[starts[slot]] = item
        starts[slot] += 1
    return order, starts[: key_count + 1]


@kernel
def make_indices(count: int) -> np.ndarray:
    """Return `arange(count)` as int32; this loop compiles faster than Numba's `arange`."""
    indices = np.empty(count, np.int32)
    for index in range(count):
        indices[index] = index
    return indices


@kernel
def sort_into_cells(
    xyz: np.ndarray, columns: np.ndarray, mask: np.ndarray, cell_size: float, scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Group the points selected by `mask` into square cells.

    `xyz` has shape (3, point_count) and `columns` (column_count, point_count). Coordinates are multiplied by
    `scale`, and `cell_size` is in the scaled unit. Returns the rows in cell order (x and y from the cell's corner,
    z, then the columns), each row's index in the input, the cell keys (cell_count, 2), and each cell's first row.
    """
    point_count = len(mask)
    slot_count = 1
    while slot_count < 2 * point_count:
        slot_count *= 2
    # An open-addressing table of cell index + 1. Cells may lie anywhere, and most of its pages are never touched.
    table = np.zeros(slot_count, np.int32)
    keys = np.empty((point_count, 2), np.int64)
    cell_indices = np.empty(point_count, np.int32)
    selected = np.empty(point_count, np.int32)
    cell_count = selected_count = 0
    for point in range(point_count):
        if not mask[point]:
            continue
        i = int(np.floor(xyz[0, point] * scale / cell_size))
        j = int(np.floor(xyz[1, point] * scale / cell_size))
        slot = (i * CELL_HASH_X + j * CELL_HASH_Y) & (slot_count - 1)
        while table[slot] and (keys[table[slot] - 1, 0] != i or keys[table[slot] - 1, 1] != j):
            slot = (slot + 1) & (slot_count - 1)
        if not table[slot]:
            keys[cell_count, 0], keys[cell_count, 1] = i, j
            cell_count += 1
            table[slot] = cell_count
        cell_indices[point] = table[slot] - 1
        selected[selected_count] = point
        selected_count += 1
    order, starts = counting_sort(cell_indices, cell_count, selected[:selected_count])
    rows = np.empty((selected_count, 3 + len(columns)), columns.dtype)
    for row, point in enumerate(order):
        for axis in range(2):
            rows[row, axis] = xyz[axis, point] * scale - keys[cell_indices[point], axis] * cell_size
        rows[row, 2] = xyz[2, point] * scale
        for column in range(len(columns)):
            rows[row, 3 + column] = columns[column, point]
    return rows, order, keys[:cell_count], starts


@kernel
def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return one uint64 for each row, equal for rows that agree to 1 / HASH_STEPS_PER_UNIT in every column."""
    hashes = np.empty(len(rows), np.uint64)
    for row in range(len(rows)):
        state = np.uint64(0)
        for column in range(rows.shape[1]):
            value = np.float64(rows[row, column])
            is_finite = abs(value) < MAX_HASHED_VALUE
            steps = np.int64(np.floor(value * HASH_STEPS_PER_UNIT + HASH_STEP_OFFSET)) if is_finite else -1
            state = (state ^ np.uint64(steps)) * np.uint64(ROW_HASH_MULTIPLIER)
            state ^= state >> np.uint64(29)
        hashes[row] = state
    return hashes
