"""The square cells in which a prediction has the lowest mean confidence."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lidarseg.geometry.sorting import sort_into_cells
from lidarseg.io.crs import CoordinateSystem

UNCERTAIN_CELL_SIZE_METERS = 10.0
MAX_UNCERTAIN_CELLS = 50
LOW_CONFIDENCE_PERCENT = 70
MIN_POINT_COUNT_FRACTION = 0.25  # of the file's median; excludes the slivers at its edge
MAX_PENDING_TABLES = 32
# The columns of a table of cell sums.
X_INDEX, Y_INDEX, POINT_COUNT, CONFIDENCE_SUM, LOW_CONFIDENCE_COUNT = range(5)
COLUMN_COUNT = 5


@dataclass(frozen=True)
class UncertainCell:
    file: str
    coordinate_system: CoordinateSystem
    x: float  # of the center, in meters
    y: float
    point_count: int
    mean_confidence: float  # percent
    low_confidence_fraction: float


def sum_confidence_by_cell(xyz: np.ndarray, confidence: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the table of cell sums of the points in `mask`. `xyz` has shape (3, point_count), in meters."""
    columns = confidence.astype(np.float32)[None]
    rows, _, cell_keys, starts = sort_into_cells(xyz, columns, mask, UNCERTAIN_CELL_SIZE_METERS, 1.0)
    if not len(cell_keys):
        return np.empty((0, COLUMN_COUNT))
    percents = rows[:, -1].astype(np.int32)
    sums = [
        np.add.reduceat(values, starts[:-1], dtype=np.int64) for values in (percents, percents < LOW_CONFIDENCE_PERCENT)
    ]
    return np.column_stack([cell_keys, np.diff(starts), *sums]).astype(float)


class ConfidenceAccumulator:
    """Merges the tables of `sum_confidence_by_cell` over the chunks of one file."""

    def __init__(self) -> None:
        self.tables = [np.empty((0, COLUMN_COUNT))]

    def add_table(self, table: np.ndarray) -> None:
        self.tables.append(table)
        if len(self.tables) > MAX_PENDING_TABLES:
            self.tables = [self._merge_tables()]

    def find_uncertain_cells(self, file: str, coordinate_system: CoordinateSystem) -> list[UncertainCell]:
        table = self._merge_tables()
        if not len(table):
            return []
        table = table[table[:, POINT_COUNT] >= MIN_POINT_COUNT_FRACTION * np.median(table[:, POINT_COUNT])]
        order = np.argsort(table[:, CONFIDENCE_SUM] / table[:, POINT_COUNT], kind="stable")
        cells = []
        for x_index, y_index, count, confidence_sum, low_count in table[order[:MAX_UNCERTAIN_CELLS]].tolist():
            x, y = (x_index + 0.5) * UNCERTAIN_CELL_SIZE_METERS, (y_index + 0.5) * UNCERTAIN_CELL_SIZE_METERS
            cells.append(
                UncertainCell(file, coordinate_system, x, y, int(count), confidence_sum / count, low_count / count)
            )
        return cells

    def _merge_tables(self) -> np.ndarray:
        table = np.concatenate(self.tables)
        keys = table[:, X_INDEX] + 1j * table[:, Y_INDEX]  # complex numbers sort faster than rows
        _, first_indices, cell_indices = np.unique(keys, return_index=True, return_inverse=True)
        sums = [np.bincount(cell_indices, column) for column in table.T[POINT_COUNT:]]
        return np.column_stack([table[first_indices, :POINT_COUNT], *sums])


def select_most_uncertain(cells: Iterable[UncertainCell]) -> list[UncertainCell]:
    """Return the least confident of the `cells` of all files. A cell that several tiles share counts once."""
    distinct: dict[tuple[float, float, str | None], UncertainCell] = {}
    for cell in sorted(cells, key=lambda cell: cell.mean_confidence):
        distinct.setdefault((cell.x, cell.y, cell.coordinate_system.name), cell)
    return list(distinct.values())[:MAX_UNCERTAIN_CELLS]
