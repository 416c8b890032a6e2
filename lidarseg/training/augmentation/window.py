"""A window of labeled points with its surroundings, and the edits that augmentations make. Lengths are in meters."""

from collections.abc import Sequence

import numpy as np

from lidarseg.geometry.morphology import rasterize_minimum
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.geometry.voxels import LABEL, POINT_VALUES, X, Y, Z
from lidarseg.schema.class_map import AllowedClassCodes
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.augmentation.fields import Field
from lidarseg.training.windows import UNLABELED

MORE_RETURNS_FOLLOW, RETURNS_CAME_BEFORE = POINT_VALUES, POINT_VALUES + 1
DENSITY_PIXEL_METERS = 4.0
SURFACE_PIXEL_METERS = 2.0


class Window:
    """`rows` are point rows around the origin. `context` (n, 3) holds the lowest points of their surroundings."""

    def __init__(
        self, rows: np.ndarray, context: np.ndarray, label_sets: Sequence[AllowedClassCodes], metadata: ModelMetadata
    ) -> None:
        self.rows, self.context, self.label_sets = rows, context, label_sets
        self.voxel_meters = metadata.architecture.voxel
        self.first_band_column = POINT_VALUES + metadata.inputs.first_band_column
        self.has_returns = metadata.inputs.returns and bool(rows[::16, MORE_RETURNS_FOLLOW].any())
        self.terrain_codes = [definition.code for definition in metadata.classes if definition.terrain]

    @classmethod
    def from_voxel_units(
        cls, rows: np.ndarray, context: np.ndarray, label_sets: Sequence[AllowedClassCodes], metadata: ModelMetadata
    ) -> "Window":
        """Convert `rows` and `context` in place, to meters and to heights near zero."""
        window = cls(rows, context, label_sets, metadata)
        first_z = float(rows[0, Z]) if len(rows) else 0.0
        window.add_heights(lambda points: np.full(1, -first_z, np.float32))
        window._scale_lengths(window.voxel_meters)
        return window

    def to_voxel_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Convert in place, and return `rows` and `context`."""
        self._scale_lengths(1 / self.voxel_meters)
        return self.rows, self.context

    def _scale_lengths(self, factor: float) -> None:
        for points in (self.rows, self.context):
            for axis in (X, Y, Z):
                points[:, axis] *= factor

    def has_classes(self, *codes: int) -> bool:
        return all((code,) in self.label_sets for code in codes)

    def get_label(self, code: int) -> int:
        """Return the label of class `code`, or UNLABELED if the model does not have it."""
        return self.label_sets.index((code,)) if self.has_classes(code) else UNLABELED

    def get_class_mask(self, *codes: int) -> np.ndarray:
        """Return a mask of the rows whose label allows no class but `codes`."""
        matches = [set(label_set) <= set(codes) for label_set in self.label_sets]
        return np.array([*matches, False, False])[self.rows[:, LABEL].astype(np.intp)]  # negative labels index the end

    def get_last_return_mask(self) -> np.ndarray:
        """Return a mask with about one row for each pulse."""
        return self.rows[:, MORE_RETURNS_FOLLOW] == 0 if self.has_returns else np.ones(len(self.rows), bool)

    def measure_density(self) -> float:
        """Return the points per square meter, over the pixels that have any."""
        sample = np.ascontiguousarray(self.rows[:: len(self.rows) // 20_000 + 1, : Z + 1])
        pixel_count = np.count_nonzero(rasterize_minimum(sample, DENSITY_PIXEL_METERS)[1] >= 0)
        return len(self.rows) / (pixel_count * DENSITY_PIXEL_METERS**2)

    def fit_terrain(self) -> Field | None:
        """Return the height of the labeled terrain as a function of position, or None if little of it is labeled."""
        ground = self.rows.compress(self.get_class_mask(*self.terrain_codes), 0)
        return _interpolate_surface(ground[:, : Z + 1], self.context) if len(ground) >= 100 else None

    def fit_top_surface(self) -> Field:
        """Return the height of the highest points as a function of position."""
        depths = _interpolate_surface(self.rows[:, : Z + 1] * np.array([1, 1, -1], np.float32), self.context[:0])
        return lambda points: -depths(points)

    def add_heights(self, field: Field) -> None:
        for points in (self.rows, self.context):
            points[:, Z] += field(points)

    def keep_rows(self, mask: np.ndarray) -> None:
        self.rows = self.rows.compress(mask, 0)

    def append_rows(self, rows: np.ndarray) -> None:
        self.rows = np.concatenate([self.rows, rows])

    def replace_rows(self, indices: np.ndarray, rows: np.ndarray) -> None:
        """Remove the rows `indices`, and append `rows`."""
        self.rows = np.concatenate([np.delete(self.rows, indices, 0), rows])

    def create_rows(
        self,
        xyz: np.ndarray,
        code: int,
        rng: np.random.Generator,
        log_gain: float | np.ndarray = 0.0,
        contrast: float = 1.0,
        transparency: float = 0.0,
    ) -> np.ndarray:
        """Return new rows of class `code`, with band values drawn from the window's own.

        The bands' deviations are multiplied by `contrast`, and `log_gain` is added. `transparency` is the
        probability that more returns follow a point.
        """
        rows = self.rows.take(rng.integers(len(self.rows), size=len(xyz)), 0)
        rows[:, : Z + 1], rows[:, LABEL] = xyz[:, : Z + 1], self.get_label(code)
        for band in rows[:, self.first_band_column :].T:
            known_values = band[:1000][~np.isnan(band[:1000])]
            if len(known_values) and np.ptp(known_values) > 0:  # a constant band stays constant
                band += (contrast - 1) * (band - np.median(known_values)) + log_gain
        if self.has_returns:
            rows[:, MORE_RETURNS_FOLLOW] = rng.random(len(rows)) < transparency
            rows[:, RETURNS_CAME_BEFORE] = rng.random(len(rows)) < transparency**2 / 4
        return rows


def _interpolate_surface(points: np.ndarray, context: np.ndarray) -> Field:
    """Return a bilinear surface through the lowest of `points` in each pixel, with gaps filled from the nearest."""
    points = np.concatenate([points, context[np.abs(context[:, :Z]).max(1, initial=0) < 100][::4]])
    heights, point_indices, origin = rasterize_minimum(points, SURFACE_PIXEL_METERS)
    is_empty = point_indices < 0
    occupied, empty = (np.pad(np.argwhere(mask), ((0, 0), (0, 1))).astype(np.float32) for mask in (~is_empty, is_empty))
    neighbors, _ = find_nearest_neighbors(occupied, empty, 4, np.inf)
    heights[is_empty] = heights[~is_empty][neighbors].mean(1)
    heights = np.pad(heights, (0, 1), "edge")

    def evaluate_surface(positions: np.ndarray) -> np.ndarray:
        u, v = (
            (positions[:, axis] / SURFACE_PIXEL_METERS - origin[axis] - 0.5).clip(0, heights.shape[axis] - 2)
            for axis in (X, Y)
        )
        i, j = u.astype(np.intp), v.astype(np.intp)
        u, v = (u - i).astype(np.float32), (v - j).astype(np.float32)
        first = (1 - v) * heights[i, j] + v * heights[i, j + 1]
        return (1 - u) * first + u * ((1 - v) * heights[i + 1, j] + v * heights[i + 1, j + 1])

    return evaluate_surface
