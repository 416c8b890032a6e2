"""A bounded sample of a cloud's points, from which maps, cross-sections and spectral signatures are drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from lidarseg.io.cloud import Cloud
from lidarseg.io.crs import CoordinateSystem
from lidarseg.schema.features import FUSED_FIELDS

MAX_SAMPLE_POINTS = 1_200_000  # of a whole survey
MAX_DETAILED_FILES = 6  # the largest files, parts of which are also examined at full density
MAX_ERROR_OBJECTS = 1000  # of a whole survey, but at least one for each file
MAX_SECTION_POINTS = 4000
MAX_SECTION_LENGTH_METERS = 100.0
MAX_SECTION_WIDTH_METERS = 4.0
MAX_STRIP_SEARCH_POINTS = 50_000
STRIP_WIDTH_METERS = 2.0
STRIP_COUNT_EXPONENT = 0.3  # favors a strip with many classes over one with many points


@dataclass(frozen=True)
class SampleBudget:
    """One file's part of the sample."""

    point_count: int
    detail_fraction: float = 0.0  # of the work that is done at full density
    error_object_count: int = 0


def allocate_sample_budgets(point_counts: Sequence[int], total_count: int = MAX_SAMPLE_POINTS) -> list[SampleBudget]:
    """Divide `total_count` equally among files of `point_counts`, so that a small site is still drawn well.

    What a small file does not use goes to the larger ones.
    """
    budgets, unallocated_count = {}, total_count
    detailed_file_count = min(MAX_DETAILED_FILES, len(point_counts))
    for position, index in enumerate(np.argsort(point_counts, kind="stable").tolist()):
        remaining_file_count = len(point_counts) - position
        sample_count = max(min(point_counts[index], unallocated_count // remaining_file_count), 1)
        is_detailed = remaining_file_count <= detailed_file_count
        budgets[index] = SampleBudget(
            sample_count,
            1 / detailed_file_count if is_detailed else 0.0,
            math.ceil(MAX_ERROR_OBJECTS / len(point_counts)),
        )
        unallocated_count -= sample_count
    return [budgets[index] for index in range(len(point_counts))]


def compute_stride(count: int, max_count: int) -> int:
    """Return the smallest stride that selects at most `max_count` of `count` items."""
    return max(math.ceil(count / max_count), 1)


@dataclass(frozen=True)
class SampledPoints:
    """Arrays with one entry per point."""

    x: np.ndarray  # meters
    y: np.ndarray
    z: np.ndarray
    predicted_codes: np.ndarray
    true_codes: np.ndarray  # without ground truth, the predicted codes again
    confidence: np.ndarray  # percent; 0 where there is none
    bands: np.ndarray  # shape (point_count, 3) with NaN for no data, or (point_count, 0) if the cloud is not fused

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, selection: Any) -> "SampledPoints":
        return SampledPoints(*(getattr(self, column.name)[selection] for column in fields(self)))

    def select_points(self, mask: np.ndarray) -> "SampledPoints":
        return self if mask.all() else self[np.flatnonzero(mask)]

    def thin_points(self, max_count: int) -> "SampledPoints":
        return self[:: compute_stride(len(self), max_count)]

    @classmethod
    def from_parts(cls, parts: Sequence["SampledPoints"]) -> "SampledPoints":
        """Concatenate `parts`. If only some have bands, the others get NaN."""
        if len(parts) == 1:
            return parts[0]
        band_count = max(part.bands.shape[1] for part in parts)
        padded_parts = [
            part if part.bands.shape[1] == band_count else replace(part, bands=_create_bands(len(part), band_count))
            for part in parts
        ]
        return cls(*(np.concatenate([getattr(part, column.name) for part in padded_parts]) for column in fields(cls)))


@dataclass(frozen=True)
class CrossSection:
    """A vertical slice along the x axis (0) or the y axis (1)."""

    axis: int
    center: tuple[float, float]  # meters
    points: SampledPoints

    @property
    def positions(self) -> np.ndarray:
        """Each point's coordinate along `axis`."""
        return (self.points.x, self.points.y)[self.axis]

    @property
    def offsets(self) -> np.ndarray:
        """Each point's distance from the center line."""
        return np.abs((self.points.y, self.points.x)[self.axis] - self.center[1 - self.axis])

    @property
    def diversity(self) -> float:
        """A score that grows with the number of classes, and more slowly with their points."""
        return float(np.sqrt(np.bincount(self.points.true_codes)).sum())


@dataclass(frozen=True)
class PointSample:
    name: str
    coordinate_system: CoordinateSystem
    points: SampledPoints
    section: CrossSection | None


class PointSampler:
    """Samples the chunks of a cloud in one pass."""

    def __init__(self, cloud: Cloud, budget: SampleBudget) -> None:
        self.cloud, self.budget = cloud, budget
        self.stride = max(cloud.point_count / budget.point_count, 1)
        self.generator = np.random.default_rng(0)
        self.parts: list[SampledPoints] = []
        self.section: CrossSection | None = None

    def add_chunk(
        self,
        records: np.ndarray,
        mask: np.ndarray,
        predicted_codes: np.ndarray,
        true_codes: np.ndarray,
        confidence: np.ndarray,
        xyz: np.ndarray | None = None,
    ) -> None:
        """Sample those `records` that `mask` selects. The other arrays have one entry per record.

        Pass `xyz`, shape (3, record_count) in meters, if it is already computed.
        """

        def take_points(indices: np.ndarray) -> SampledPoints:
            indices = indices[mask[indices]]
            selected = records.take(indices)
            x, y, z = self.cloud.get_xyz_meters(selected)
            labels = predicted_codes[indices], true_codes[indices], confidence[indices]
            return SampledPoints(x.copy(), y.copy(), z.astype(np.float32), *labels, self._read_bands(selected))

        sample = take_points(self._choose_indices(len(records)))
        self.parts.append(sample)
        if not self.budget.detail_fraction or not (self.section or len(sample)):
            return
        section = self.section or _choose_section(sample.thin_points(MAX_STRIP_SEARCH_POINTS))
        indices = _find_section_indices(section, self.cloud.get_xyz_meters(records) if xyz is None else xyz)
        section = replace(section, points=SampledPoints.from_parts([section.points, take_points(indices)]))
        self.section = replace(section, points=section.points[np.argsort(section.offsets)[:MAX_SECTION_POINTS]])

    def build_sample(self, transform: Callable[[SampledPoints], SampledPoints] | None = None) -> PointSample | None:
        """Return the sample after `transform`, which may recode and drop points, or None if it is empty."""
        if not self.parts:
            return None
        points, section = SampledPoints.from_parts(self.parts), self.section
        if transform:
            points = transform(points)
            section = section and replace(section, points=transform(section.points))
        if section and not len(section.points):
            section = None
        return PointSample(self.cloud.name, self.cloud.coordinate_system, points, section) if len(points) else None

    def _choose_indices(self, record_count: int) -> np.ndarray:
        """Choose one random record from each run of `stride`. A fixed stride would alias with the scan lines."""
        if self.stride == 1:
            return np.arange(record_count)
        starts = np.arange(0, record_count, self.stride)
        indices = (starts + self.generator.random(len(starts)) * self.stride).astype(np.intp)
        return indices[indices < record_count]

    def _read_bands(self, records: np.ndarray) -> np.ndarray:
        field_names = self.cloud.layout.field_names
        is_fused = any(name in field_names for name in FUSED_FIELDS)
        bands = _create_bands(len(records), len(FUSED_FIELDS) if is_fused else 0)
        for band, name in zip(bands.T, FUSED_FIELDS):
            if name in field_names:
                band[:] = self.cloud.get_field_values(records, name)
        return bands


def _create_bands(point_count: int, band_count: int) -> np.ndarray:
    return np.full((point_count, band_count), np.nan, np.float32)


def _find_section_indices(section: CrossSection, xyz: np.ndarray) -> np.ndarray:
    along, across = section.axis, 1 - section.axis
    indices = np.flatnonzero(np.abs(xyz[across] - section.center[across]) <= MAX_SECTION_WIDTH_METERS / 2)
    return indices[np.abs(xyz[along, indices] - section.center[along]) <= MAX_SECTION_LENGTH_METERS / 2]


def _choose_section(points: SampledPoints) -> CrossSection:
    """Return an empty cross-section through the strip of `points` with the most diverse classes."""
    codes, class_indices = np.unique(points.true_codes, return_inverse=True)
    candidates = []
    for axis, (along, across) in enumerate([(points.x, points.y), (points.y, points.x)]):
        segments = np.floor((along - along.min()) / MAX_SECTION_LENGTH_METERS)
        strip_keys = segments * 2.0**30 + np.floor(across / STRIP_WIDTH_METERS)
        _, strip_indices = np.unique(strip_keys, return_inverse=True)
        pairs, counts = np.unique(strip_indices * len(codes) + class_indices, return_counts=True)
        scores = np.bincount(pairs // len(codes), counts**STRIP_COUNT_EXPONENT)
        in_strip = strip_indices == scores.argmax()
        center = [float(np.median(points.x[in_strip])), float(np.median(points.y[in_strip]))]
        center[axis] = float(along[in_strip].min() + along[in_strip].max()) / 2
        candidates.append((scores.max(), axis, (center[0], center[1])))
    _, axis, best_center = max(candidates)
    return CrossSection(axis, best_center, points[:0])
