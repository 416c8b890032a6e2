"""Visit the cells of a grid with their halos."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.progress import ProgressCallback
from lidarseg.evaluation.findings.window import CELL_SIZE_METERS, HALO_METERS
from lidarseg.tiling.grid import CellKey, Grid, append_halos, extract_halo

T = TypeVar("T")


def create_window_grid(store: ArrayStore) -> Grid:
    """Return an empty grid whose rows will begin with the columns of `CellWindow`."""
    return Grid(store, CELL_SIZE_METERS)


def map_windows(
    grid: Grid, function: Callable[[CellKey, np.ndarray, np.ndarray], T], progress: ProgressCallback
) -> Iterator[T]:
    """Yield `function(cell_key, rows, is_in_cell)` for each target cell, in parallel. `rows` include the halo."""

    def store_halo(cell_key: CellKey) -> StoredArray:
        return grid.store.store_array(extract_halo(grid.get_rows(cell_key), CELL_SIZE_METERS, HALO_METERS))

    halos = grid.compute_cells(store_halo, grid.dilate_keys(grid.target_keys))

    def process_cell(cell_key: CellKey) -> T:
        rows = append_halos(grid.get_rows(cell_key), grid.get_neighbors(cell_key, halos), HALO_METERS)
        return function(cell_key, rows, np.arange(len(rows)) < grid.count_points(cell_key))

    return grid.map_cells(process_cell, progress)
