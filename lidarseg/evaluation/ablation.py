"""Channel ablation: windows of a fused cloud are classified again, with one channel hidden at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.parallel import map_parallel
from lidarseg.evaluation.comparison import ConfusionCounts, count_confusion
from lidarseg.evaluation.matching import match_by_position
from lidarseg.evaluation.sampling import SampleBudget, SampledPoints, compute_stride
from lidarseg.io.cloud import Cloud
from lidarseg.labels.dimensions import LabelReader
from lidarseg.schema.class_map import ClassMap
from lidarseg.schema.features import FUSED_FIELDS

ABLATION_POINT_COUNT = 90_000  # in all windows of a survey
WINDOW_COUNT = 6  # in a survey
WINDOW_MARGIN_METERS = 2.0  # provides context, and is not scored
MAX_WINDOW_HALF_SIZE_METERS = 100.0
MAX_SEARCH_POINTS = 100_000

Reclassifier = Callable[[Cloud, str | None], Cloud]
"""Classifies a small cloud in memory, with the named band hidden."""


@dataclass
class AblationResult:
    point_count: int
    changed_count: int  # points whose class differs from the one that they get with all channels
    confusion: ConfusionCounts | None = field(default=None, repr=False)


class AblationWindow(NamedTuple):
    """A square, in meters."""

    center_x: float
    center_y: float
    half_size: float


def ablate_channels(
    cloud: Cloud,
    labels: LabelReader | None,
    classes: ClassMap,
    sample: SampledPoints,
    budget: SampleBudget,
    band_fields: Sequence[str],
    reclassify: Reclassifier,
) -> dict[str | None, AblationResult]:
    """Return a result for each fused band among `band_fields`, and under None the result with no band hidden.

    `sample`, drawn with `budget`, is of the points of `labels` if there are any, and else of `cloud`.
    """
    sampled_fraction = min(budget.point_count / (labels.cloud if labels else cloud).point_count, 1)
    window_count = max(round(WINDOW_COUNT * budget.detail_fraction), 1)
    windows = _choose_windows(sample, window_count, ABLATION_POINT_COUNT / WINDOW_COUNT * sampled_fraction)
    cropped = _crop_cloud(cloud, windows, margin=0)
    if not cropped.point_count:
        return {}
    truth = None
    if labels:
        truth = LabelReader(_crop_cloud(labels.cloud, windows, WINDOW_MARGIN_METERS), classes, labels.field)

    results, codes_by_band = {}, {}
    for hidden_band in (None, *(name for name in FUSED_FIELDS if name in band_fields)):
        predicted = reclassify(cropped, hidden_band)
        codes = [predicted.get_field_values(records, "classification") for records in predicted.iter_chunks()]
        codes_by_band[hidden_band] = np.concatenate(codes)
        changed_count = int(np.count_nonzero(codes_by_band[hidden_band] != codes_by_band[None]))
        results[hidden_band] = AblationResult(cropped.point_count, changed_count)
        if truth and truth.cloud.point_count:
            with ArrayStore() as store:
                chunks = match_by_position(predicted, truth, store)
                results[hidden_band].confusion = count_confusion(predicted, truth, classes, chunks, store)
    return results


def _choose_windows(sample: SampledPoints, window_count: int, points_per_window: float) -> list[AblationWindow]:
    """Center each window on a point of another class, and size it to hold `points_per_window` of `sample`."""
    stride = compute_stride(len(sample), MAX_SEARCH_POINTS)
    sample, generator = sample[::stride], np.random.default_rng(0)
    neighbor_rank = min(max(int(points_per_window / stride), 1), len(sample) - 1)
    windows = []
    for code in np.resize(generator.permutation(np.unique(sample.true_codes)), window_count):
        center_index = generator.choice(np.flatnonzero(sample.true_codes == code))
        center_x, center_y = sample.x[center_index], sample.y[center_index]
        distances = np.maximum(np.abs(sample.x - center_x), np.abs(sample.y - center_y))
        half_size = np.partition(distances, neighbor_rank)[neighbor_rank]
        half_size = np.clip(half_size, 2 * WINDOW_MARGIN_METERS, MAX_WINDOW_HALF_SIZE_METERS)
        windows.append(AblationWindow(center_x, center_y, float(half_size)))
    return windows


def _crop_cloud(cloud: Cloud, windows: Sequence[AblationWindow], margin: float) -> Cloud:
    """Return the points that lie more than `margin` meters inside one of `windows`."""

    def crop_chunk(records: np.ndarray) -> np.ndarray:
        x, y, _ = cloud.get_xyz_meters(records)
        is_inside = np.zeros(len(records), bool)
        for center_x, center_y, half_size in windows:
            reach = half_size - margin
            is_inside |= (
                (x > center_x - reach) & (x < center_x + reach) & (y > center_y - reach) & (y < center_y + reach)
            )
        return records.take(np.flatnonzero(is_inside))

    cropped = Cloud(cloud.layout, list(map_parallel(crop_chunk, cloud.iter_chunks(), max_pending=2)), cloud.name)
    cropped.coordinate_system, cropped.input_root = cloud.coordinate_system, cloud.input_root
    return cropped
