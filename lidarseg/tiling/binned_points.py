"""A survey thinned to one point for each small bin, stored on the cell grid and read back by bounding box."""

import threading
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.geometry.binning import compute_bin_indices, select_bin_minima
from lidarseg.tiling.grid import Grid

STORAGE_CELL_METERS = 64.0

ScoreFunction = Callable[[np.ndarray], np.ndarray]
"""Maps coordinates, shape (3, point_count), to one score for each point. The lowest score in a bin wins."""


def score_highest(xyz: np.ndarray) -> np.ndarray:
    """The `ScoreFunction` that keeps the highest point."""
    return -xyz[2]


class BinnedPoints:
    """The best point of each world-aligned bin, whatever the order, chunking or duplication of the input.

    Args:
        store: Holds the points, in memory or on disk.
        bin_size: The side of a bin, in meters.
        score_points: Decides which point of a bin is kept.
        value_count: The number of values that each point carries after its coordinates.
    """

    def __init__(self, store: ArrayStore, bin_size: float, score_points: ScoreFunction, value_count: int = 0) -> None:
        self.bin_size = bin_size
        self._score_points = score_points
        self._value_count = value_count
        self._grid = Grid(store, STORAGE_CELL_METERS, dtype=np.float64)
        self._lock = threading.Lock()

    def add_points(self, xyz: np.ndarray, mask: np.ndarray, values: Sequence[np.ndarray] = ()) -> None:
        """Add the points in `mask`. `xyz` has shape (3, point_count), in snapped meters. Thread-safe."""
        if not mask.any():
            return
        selected = select_bin_minima(xyz, self._score_points(xyz), mask, self.bin_size)
        columns = [column[selected] for column in values]
        sorted_points = self._grid.sort_points(xyz.take(selected, axis=1), columns, np.ones(len(selected), bool))
        with self._lock:
            self._grid.add_sorted_points(sorted_points)

    def read_points(self, bounds: np.ndarray) -> np.ndarray:
        """Return the points in `bounds` (west, south, east, north), shape (3 + value_count, point_count).

        The order is unspecified. The west and south edges are inclusive.
        """
        first_column, first_row, last_column, last_row = compute_bin_indices(bounds, STORAGE_CELL_METERS).tolist()
        parts = [np.empty((3 + self._value_count, 0))]
        for key in product(range(first_column, last_column + 1), range(first_row, last_row + 1)):
            if key in self._grid.cells:
                part = self._grid.get_rows(key).T.copy()
                part[:2] += np.array(key)[:, None] * STORAGE_CELL_METERS
                parts.append(part)
        points = np.concatenate(parts, axis=1)
        x, y = points[:2]
        is_inside = (x >= bounds[0]) & (y >= bounds[1]) & (x < bounds[2]) & (y < bounds[3])
        return points.take(select_bin_minima(points[:3], self._score_points(points[:3]), is_inside, self.bin_size), 1)
