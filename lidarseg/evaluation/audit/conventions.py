"""A producer's conventions: survey-wide differences from the model that are summarized once and are not errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from lidarseg.evaluation.audit.categories import UNASSIGNED_CODES, VEGETATION_CODES, Category, CategoryTable
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.findings.records import FindingKey, FindingKind
from lidarseg.schema.codes import LOW_VEGETATION

MIN_CONVENTION_POINTS = 50
MIN_THINNED_FRACTION = 0.05  # of the model's ground
MIN_UNASSIGNED_FRACTION = 1 / 3  # of the model's class
MIN_BAND_MISMATCH_FRACTION = 0.1  # of the points that both sides call vegetation
HEIGHT_BIN_METERS = 0.1
HEIGHT_BIN_COUNT = 1000
BAND_QUANTILES = (0.05, 0.95)
# Where a delivery has no point of a category, these categories commonly contain its objects. Objects in the ground
# class distort the DTM, so they remain errors.
ABSORBING_CATEGORIES = {
    Category.VEGETATION: (Category.UNASSIGNED,),
    Category.BUILDING: (Category.UNASSIGNED, Category.VEGETATION),
    Category.WATER: (Category.UNASSIGNED, Category.GROUND),
    Category.WIRE: (Category.UNASSIGNED, Category.VEGETATION, Category.BUILDING, Category.TOWER),
    Category.TOWER: (Category.UNASSIGNED, Category.VEGETATION, Category.BUILDING, Category.WIRE),
    Category.BRIDGE: (Category.UNASSIGNED, Category.BUILDING),
}


class ConventionKind(StrEnum):
    THINNED_GROUND = "thinned_ground"
    UNUSED_CLASS = "unused_class"
    LEFT_UNASSIGNED = "left_unassigned"
    HEIGHT_BANDS = "height_bands"
    UNKNOWN_CODE = "unknown_code"
    WATER_VOIDS = "water_voids"


@dataclass(frozen=True)
class Convention:
    kind: ConventionKind
    description: str
    point_count: int = 0
    explained_keys: frozenset[FindingKey] = frozenset()

    def as_dict(self) -> dict[str, Any]:
        return {"kind": self.kind.value, "description": self.description, "point_count": self.point_count}


@dataclass
class ClassStatistics:
    """Counts over the valid points of a survey."""

    # The rows are delivered codes. The columns are predicted codes, and count only confident predictions.
    confident_counts: np.ndarray = field(default_factory=lambda: np.zeros((256, 256), np.int64))
    delivered_counts: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))
    # For each of VEGETATION_CODES, a histogram of the height above the delivered ground.
    height_counts: np.ndarray = field(
        default_factory=lambda: np.zeros((len(VEGETATION_CODES), HEIGHT_BIN_COUNT), np.int64)
    )

    def add_cell(self, cell: AuditCell) -> None:
        window = cell.window
        pair_ids = window.delivered_codes.astype(np.uint16) << 8 | window.suggested_codes
        self.confident_counts += np.bincount(pair_ids[window.is_owned & cell.is_confident], minlength=256**2).reshape(
            256, 256
        )
        self.delivered_counts += np.bincount(window.delivered_codes[window.is_owned], minlength=256)
        if not len(cell.ground_indices):
            return
        for histogram, code in zip(self.height_counts, VEGETATION_CODES):
            indices = np.flatnonzero(window.is_owned & (window.delivered_codes == code))
            bins = cell.delivered_ground.compute_heights(window, indices) / HEIGHT_BIN_METERS
            histogram += np.bincount(bins.clip(0, HEIGHT_BIN_COUNT - 1).astype(np.intp), minlength=HEIGHT_BIN_COUNT)

    def add_statistics(self, other: "ClassStatistics") -> None:
        self.confident_counts += other.confident_counts
        self.delivered_counts += other.delivered_counts
        self.height_counts += other.height_counts


def recognize_conventions(
    statistics: ClassStatistics, categories: CategoryTable, class_names: Sequence[str]
) -> list[Convention]:
    """Return the conventions that `statistics` show. `class_names` is indexed by class code."""
    conventions = [
        *_recognize_thinned_ground(statistics, categories),
        *_recognize_unclassified_objects(statistics, categories, class_names),
        *_recognize_height_bands(statistics, categories),
        *_recognize_unknown_codes(statistics, categories, class_names),
    ]
    return [convention for convention in conventions if convention.point_count >= MIN_CONVENTION_POINTS]


def _create_key(delivered_class: int, suggested_class: int, is_on_ground: bool = False) -> FindingKey:
    return FindingKey(FindingKind.MISCLASSIFICATION, int(delivered_class), int(suggested_class), is_on_ground)


def _recognize_thinned_ground(statistics: ClassStatistics, categories: CategoryTable) -> Iterator[Convention]:
    counts = statistics.confident_counts[:, categories.standard == Category.GROUND].sum(1)
    if not statistics.delivered_counts[categories.standard == Category.GROUND].any():
        if point_count := int(counts[list(UNASSIGNED_CODES)].sum()):
            keys = frozenset(_create_key(code, Category.GROUND) for code in UNASSIGNED_CODES)
            yield Convention(ConventionKind.UNUSED_CLASS, "No point is classified as ground.", point_count, keys)
        return
    for code in (*UNASSIGNED_CODES, LOW_VEGETATION):
        fraction = counts[code] / max(counts.sum(), 1)
        if categories.standard[code] != Category.GROUND and fraction >= MIN_THINNED_FRACTION:
            description = f"The ground is thinned: class {code} holds {fraction:.0%} of the model's ground points."
            keys = frozenset([_create_key(code, Category.GROUND, is_on_ground=True)])
            yield Convention(ConventionKind.THINNED_GROUND, description, int(counts[code]), keys)


def _recognize_unclassified_objects(
    statistics: ClassStatistics, categories: CategoryTable, class_names: Sequence[str]
) -> Iterator[Convention]:
    for category, absorbing_categories in ABSORBING_CATEGORIES.items():
        codes = np.flatnonzero(categories.standard == category)
        if statistics.delivered_counts[codes].any():
            for code in codes.tolist():
                yield from _recognize_left_unassigned(statistics, code, class_names[code])
            continue
        counts = statistics.confident_counts[:, codes].sum(1) * np.isin(categories.standard, absorbing_categories)
        description = (
            f"The delivery has no {category.name.lower()} class: "
            f"most points that the model gives it are in class {counts.argmax()}."
        )
        delivered_classes = (*UNASSIGNED_CODES, *absorbing_categories)
        keys = frozenset(_create_key(delivered, code) for delivered in delivered_classes for code in codes.tolist())
        yield Convention(ConventionKind.UNUSED_CLASS, description, int(counts.sum()), keys)


def _recognize_left_unassigned(statistics: ClassStatistics, code: int, class_name: str) -> Iterator[Convention]:
    counts = statistics.confident_counts[:, code]
    for unassigned_code in UNASSIGNED_CODES:
        fraction = counts[unassigned_code] / max(counts.sum(), 1)
        if fraction >= MIN_UNASSIGNED_FRACTION:
            description = f"Class {unassigned_code} holds {fraction:.0%} of the model's {class_name.lower()} points."
            keys = frozenset([_create_key(unassigned_code, code)])
            yield Convention(ConventionKind.LEFT_UNASSIGNED, description, int(counts[unassigned_code]), keys)


def _recognize_height_bands(statistics: ClassStatistics, categories: CategoryTable) -> Iterator[Convention]:
    codes = np.flatnonzero(categories.standard == Category.VEGETATION)
    counts = statistics.confident_counts[np.ix_(codes, codes)]
    mismatch_count = int(counts.sum() - counts.trace())
    if mismatch_count < MIN_BAND_MISMATCH_FRACTION * counts.sum():
        return
    bands = []
    for code, histogram in zip(VEGETATION_CODES, statistics.height_counts):
        if code in codes and histogram.any():
            bins = np.searchsorted(histogram.cumsum(), np.multiply(BAND_QUANTILES, histogram.sum()))
            low, high = HEIGHT_BIN_METERS * bins
            bands.append(f"class {code} mostly {low:.1f} to {high + HEIGHT_BIN_METERS:.1f} m")
    description = f"The vegetation height bands differ from the model's: {', '.join(bands) or 'heights are unknown'}."
    yield Convention(ConventionKind.HEIGHT_BANDS, description, mismatch_count)


def _recognize_unknown_codes(
    statistics: ClassStatistics, categories: CategoryTable, class_names: Sequence[str]
) -> Iterator[Convention]:
    for code in np.flatnonzero((categories.comparable == Category.UNKNOWN) & (statistics.delivered_counts > 0)):
        counts, point_count = statistics.confident_counts[code], int(statistics.delivered_counts[code])
        description = f"Class {code} is not compared, since the model has no such class."
        if counts.any():
            fraction, class_name = counts.max() / point_count, class_names[counts.argmax()]
            description += f" The model calls {fraction:.0%} of it {class_name.lower()}."
        yield Convention(ConventionKind.UNKNOWN_CODE, description, point_count)
