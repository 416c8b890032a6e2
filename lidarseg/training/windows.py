"""Training areas, and the square windows of points that are drawn from them. Lengths are in voxels."""

import math
from dataclasses import dataclass, field

import numpy as np

from lidarseg.core.array_store import StoredArray
from lidarseg.core.parallel import map_parallel
from lidarseg.features.heights import COARSE_PIXEL_VOXELS
from lidarseg.geometry.morphology import rasterize_minimum
from lidarseg.geometry.voxels import LABEL, X, Y, Z
from lidarseg.tiling.grid import Grid

WINDOW_RADIUS_VOXELS = 80
CONTEXT_RADIUS_VOXELS = 384
MAX_VOXELS_PER_COLUMN = 2  # on average, for estimating an area's size
THINNING_MULTIPLIER = 2654435761  # a prime, so that its multiples visit all rows in a scattered order
# Labels that are not indices of label sets.
UNLABELED, HIDDEN_LABEL = -1, -2


@dataclass(eq=False)
class TrainingArea:
    """Adjacent files in a grid. The LABEL column of its rows is the index of a label set, or UNLABELED."""

    grid: Grid
    keys: np.ndarray  # of the occupied cells, shape (cell_count, 2)
    counts: np.ndarray  # points, shape (cell_count, label_set_count)
    is_validation: np.ndarray  # for each cell
    weight: float = 1.0  # relative frequency with which windows are drawn from this area
    _lowest_points: list[StoredArray] = field(init=False)

    def __post_init__(self) -> None:
        self._lowest_points = list(map_parallel(self._find_lowest_points, range(len(self.keys))))

    def _read_cell(self, cell: int) -> np.ndarray:
        return self.grid.get_rows(tuple(self.keys[cell].tolist()))

    def _find_lowest_points(self, cell: int) -> StoredArray:
        points = np.ascontiguousarray(self._read_cell(cell)[:, : Z + 1])
        _, point_indices, _ = rasterize_minimum(points, float(COARSE_PIXEL_VOXELS))
        return self.grid.store.store_array(points[point_indices[point_indices >= 0]])

    def count_voxels(self, is_validation: bool) -> float:
        """Estimate the number of labeled voxels on one side of the split."""
        point_counts = self.counts[self.is_validation == is_validation].sum(1)
        return float(np.minimum(point_counts, MAX_VOXELS_PER_COLUMN * self.grid.cell_size**2).sum())

    def _list_cells(self, center_cell: int, min_radius: float, max_radius: float) -> list[tuple[int, np.ndarray]]:
        """Return the cells in a square ring, each with its corner relative to the middle of `center_cell`."""
        offsets = (self.keys - self.keys[center_cell]) * self.grid.cell_size
        distances = np.abs(offsets).max(1)
        corners = (offsets - self.grid.cell_size / 2).astype(np.float32)
        cells = np.flatnonzero((min_radius < distances) & (distances <= max_radius))
        return [(cell, corners[cell]) for cell in cells.tolist()]

    def extract_window(self, center_cell: int, max_point_count: int) -> np.ndarray:
        """Return the point rows around a cell, with x and y from its middle, thinned to `max_point_count`.

        A training window hides the labels of validation cells. A validation window hides all labels but those of
        `center_cell`, so that no point is scored twice.
        """
        cells = self._list_cells(center_cell, -1, WINDOW_RADIUS_VOXELS)
        point_count = sum(self.grid.count_points(tuple(self.keys[cell].tolist())) for cell, _ in cells)
        stride = math.ceil(point_count / max_point_count)
        parts = []
        for cell, corner in cells:
            rows = self._read_cell(cell)
            if stride == 1:
                rows = rows.copy()
            else:
                rows = rows.take(np.arange(len(rows) // stride) * THINNING_MULTIPLIER % len(rows), 0)
            rows[:, X] += corner[0]
            rows[:, Y] += corner[1]
            if cell != center_cell and (self.is_validation[cell] or self.is_validation[center_cell]):
                rows[:, LABEL] = HIDDEN_LABEL
            parts.append(rows)
        return np.concatenate(parts)

    def extract_context(self, center_cell: int) -> np.ndarray:
        """Return the lowest points, shape (n, 3), of the surroundings of the window around `center_cell`."""
        cells = self._list_cells(center_cell, WINDOW_RADIUS_VOXELS, CONTEXT_RADIUS_VOXELS)
        if not cells:
            return np.empty((0, 3), np.float32)
        parts = [self._lowest_points[cell][:] for cell, _ in cells]
        points = np.concatenate(parts)
        points[:, :Z] += np.repeat([corner for _, corner in cells], [len(part) for part in parts], 0)
        return points
