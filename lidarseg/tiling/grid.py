"""Points sorted into square cells that are aligned to world coordinates.

Fusion, prediction and matching process one cell at a time. That bounds their memory, and makes a point's result
depend on the points around it, not on their order or on file boundaries.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.errors import LidarsegError
from lidarseg.core.parallel import get_thread_count, map_parallel
from lidarseg.core.progress import ProgressCallback, ignore_progress
from lidarseg.geometry.sorting import hash_rows, sort_into_cells

T = TypeVar("T")
CellKey = tuple[int, int]
"""A cell's index along x and y: its lower left corner divided by the cell size."""
NeighborSummaries = list[tuple[np.ndarray, T]]
"""For a cell, then each occupied neighbor: the (x, y) shift into the cell's coordinates, and a summary."""

MAX_CELL_POINTS = 30_000_000
PENDING_CELLS_PER_THREAD = 32  # cells differ widely in cost, and one slow cell must not leave the other threads idle
NEIGHBOR_OFFSETS = [(0, 0), (-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)]


class SortedPoints(NamedTuple):
    """The result of `Grid.sort_points`."""

    rows: StoredArray  # shape (point_count, 3 + column_count), in cell order
    order: StoredArray  # each row's index in the chunk
    keys: np.ndarray  # shape (cell_count, 2)
    starts: np.ndarray  # each cell's first row, followed by point_count


@dataclass
class SortedChunk:
    """One chunk of points in cell order, and the results that solving their cells has produced."""

    rows: StoredArray
    order: StoredArray  # each row's index in the chunk
    source_index: int
    results: list[tuple[slice, StoredArray]] = field(default_factory=list)

    def gather_results(self, output: np.ndarray) -> np.ndarray:
        """Write the results into `output` in the chunk's order, and return it. Masked points are left as they are."""
        order = self.order[:]
        for row_range, result in self.results:
            output[order[row_range]] = result[:]
        return output


class Grid:
    """A sparse grid of cells. A point's row holds x and y from its cell's corner, z, and the caller's columns.

    Args:
        store: Holds the rows and results.
        cell_size: The side of a cell, in grid units.
        unit_meters: The length of one grid unit. Coordinates in rows are in grid units.
        dtype: The type of the rows.
    """

    def __init__(self, store: ArrayStore, cell_size: float, unit_meters: float = 1.0, dtype: type = np.float32) -> None:
        self.store = store
        self.cell_size = float(cell_size)
        self.unit_meters = float(unit_meters)
        self.dtype = dtype
        self.cells: dict[CellKey, list[tuple[SortedChunk, slice]]] = defaultdict(list)
        self.target_keys: set[CellKey] = set()  # the cells that hold points other than context
        self.has_duplicates = False  # whether sources may hold the same points, as buffered tiles do

    def add_points(
        self,
        xyz: np.ndarray,
        columns: Sequence[np.ndarray],
        mask: np.ndarray,
        source_index: int = 0,
        is_context: bool = False,
    ) -> SortedChunk:
        """Add one chunk of points.

        Args:
            xyz: Coordinates in meters, shape (3, point_count).
            columns: Further values, each of shape (point_count,).
            mask: Which points to add, shape (point_count,).
            source_index: Identifies the tile. Duplicates are removed only between different tiles.
            is_context: The points only serve as neighbors: no cell is solved for their sake.
        """
        return self.add_sorted_points(self.sort_points(xyz, columns, mask), source_index, is_context)

    def sort_points(self, xyz: np.ndarray, columns: Sequence[np.ndarray], mask: np.ndarray) -> SortedPoints:
        """The first half of `add_points`, which is thread-safe."""
        column_table: np.ndarray = np.empty((len(columns), xyz.shape[1]), self.dtype)
        for table_row, column in zip(column_table, columns):
            table_row[:] = column
        rows, order, keys, starts = sort_into_cells(xyz, column_table, mask, self.cell_size, 1 / self.unit_meters)
        return SortedPoints(self.store.store_array(rows), self.store.store_array(order), keys, starts)

    def add_sorted_points(self, points: SortedPoints, source_index: int = 0, is_context: bool = False) -> SortedChunk:
        """The second half of `add_points`, which is not thread-safe."""
        chunk = SortedChunk(points.rows, points.order, source_index)
        starts = points.starts.tolist()
        for (i, j), start, stop in zip(points.keys.tolist(), starts, starts[1:]):
            self.cells[i, j].append((chunk, slice(start, stop)))
            if not is_context:
                self.target_keys.add((i, j))
        return chunk

    def count_points(self, key: CellKey) -> int:
        """Return the number of points in a cell, duplicates included."""
        return sum(row_range.stop - row_range.start for _, row_range in self.cells[key])

    def get_rows(self, key: CellKey) -> np.ndarray:
        """Return a cell's rows without duplicates, shape (point_count, 3 + column_count)."""
        return self._get_distinct_rows(key)[0]

    def _may_have_duplicates(self, key: CellKey) -> bool:
        return self.has_duplicates and len({chunk.source_index for chunk, _ in self.cells[key]}) > 1

    def _get_distinct_rows(self, key: CellKey) -> tuple[np.ndarray, np.ndarray | slice]:
        """Return a cell's rows without the copies in other tiles' buffers, and the row index of each added point."""
        pieces = self.cells[key]
        if self.count_points(key) > MAX_CELL_POINTS:
            side_meters = self.cell_size * self.unit_meters
            raise LidarsegError(
                f"has more than {MAX_CELL_POINTS:,} points within {side_meters:g} m; thin it or check --units"
            )
        parts = [chunk.rows[row_range] for chunk, row_range in pieces]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if not self._may_have_duplicates(key):
            return rows, slice(None)
        sources = np.repeat([chunk.source_index for chunk, _ in pieces], [len(part) for part in parts])
        _, first_indices, hash_groups = np.unique(hash_rows(rows), return_index=True, return_inverse=True)
        first_occurrences = first_indices[hash_groups]
        is_kept = sources == sources[first_occurrences]
        representatives = np.where(is_kept, np.arange(len(rows)), first_occurrences)
        kept_indices = np.cumsum(is_kept) - 1
        return rows[is_kept], kept_indices[representatives]

    def dilate_keys(self, keys: Iterable[CellKey], ring_count: int = 1) -> set[CellKey]:
        """Return the occupied cells that lie within `ring_count` cells of any of `keys`, along both axes."""
        dilated_keys = set(keys)
        for _ in range(ring_count):
            dilated_keys = {(i + di, j + dj) for i, j in dilated_keys for di, dj in NEIGHBOR_OFFSETS}
        return dilated_keys & self.cells.keys()

    def get_neighbors(self, key: CellKey, summaries: Mapping[CellKey, T]) -> NeighborSummaries[T]:
        """Return the entries of `summaries` for a cell and its eight neighbors, each with its shift."""
        neighbors = []
        for offset in NEIGHBOR_OFFSETS:
            neighbor_key = (key[0] + offset[0], key[1] + offset[1])
            if neighbor_key in summaries:
                neighbors.append((np.array(offset, self.dtype) * self.cell_size, summaries[neighbor_key]))
        return neighbors

    def solve_cells(
        self,
        summarize: Callable[[np.ndarray], T],
        solve: Callable[[np.ndarray, NeighborSummaries[T]], np.ndarray],
        progress: ProgressCallback,
    ) -> None:
        """Compute a result for each point of the target cells, in parallel. Chunks then gather them.

        Args:
            summarize: Reduces a cell's rows to what its neighbors need. Large summaries belong in `store`.
            solve: Maps a cell's rows and the summaries around it to an array with one result for each row.
            progress: Receives the fraction of points solved.
        """
        summaries = self.compute_cells(lambda key: summarize(self.get_rows(key)), self.dilate_keys(self.target_keys))

        def solve_cell(key: CellKey) -> None:
            self.set_result(key, solve(self.get_rows(key), self.get_neighbors(key, summaries)))

        self.compute_cells(solve_cell, self.target_keys, progress)

    def set_result(self, key: CellKey, results: np.ndarray) -> None:
        """Store one result for each row of `get_rows(key)`, once for each cell. Duplicate points get copies."""
        if self._may_have_duplicates(key):
            results = results[self._get_distinct_rows(key)[1]]
        start = 0
        for chunk, row_range in self.cells[key]:
            stop = start + row_range.stop - row_range.start
            chunk.results.append((row_range, self.store.store_array(results[start:stop].copy())))
            start = stop

    def compute_cells(
        self, function: Callable[[CellKey], T], keys: Iterable[CellKey], progress: ProgressCallback = ignore_progress
    ) -> dict[CellKey, T]:
        """Return `function(key)` for each of the occupied cells `keys`, computed in parallel."""
        sorted_keys = self.sort_keys(keys)
        return dict(zip(sorted_keys, self.map_cells(function, progress, sorted_keys), strict=True))

    def sort_keys(self, keys: Iterable[CellKey]) -> list[CellKey]:
        """Order cells by descending point count, so that all threads finish at about the same time."""
        return sorted(keys, key=lambda key: (-self.count_points(key), key))

    def map_cells(
        self, function: Callable[[CellKey], T], progress: ProgressCallback, keys: Iterable[CellKey] | None = None
    ) -> Iterator[T]:
        """Yield `function(key)` in the order of `sort_keys`, computed in parallel. `keys` defaults to the targets."""
        sorted_keys = self.sort_keys(self.target_keys if keys is None else keys)
        cumulative_counts = np.cumsum([self.count_points(key) for key in sorted_keys])
        results = map_parallel(function, sorted_keys, max_pending=PENDING_CELLS_PER_THREAD * get_thread_count())
        for completed_count, result in zip(cumulative_counts, results):
            progress(completed_count / cumulative_counts[-1])
            yield result


def extract_halo(rows: np.ndarray, cell_size: float, width: float) -> np.ndarray:
    """Return the rows within `width` of their cell's edge: the summary for work that looks no further. Grid units."""
    half_size = cell_size / 2
    center_distances = np.maximum(np.abs(rows[:, 0] - half_size), np.abs(rows[:, 1] - half_size))
    return rows.compress(center_distances >= half_size - width, axis=0)


def append_halos(rows: np.ndarray, neighbors: NeighborSummaries[StoredArray], width: float) -> np.ndarray:
    """Return a cell's rows followed by its neighbors' halo rows within `width` of it, in its own coordinates."""
    parts = [rows]
    for shift, stored_halo in neighbors[1:]:
        half_size = np.abs(shift).max() / 2
        halo = stored_halo[:].copy()
        halo[:, :2] += shift
        center_distances = np.abs(halo[:, :2] - half_size).max(axis=1)
        parts.append(halo.compress(center_distances <= half_size + width, axis=0))
    return np.concatenate(parts)
