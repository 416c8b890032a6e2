"""Confusion counts of predictions against their ground truth, and the scores of several files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.progress import logger
from lidarseg.evaluation.findings.records import Finding
from lidarseg.evaluation.matching import MatchedChunk, PointOrderMismatch, match_by_order, match_by_position
from lidarseg.evaluation.metrics import CONFIDENCE_LEVEL_COUNT, Scores, compute_calibration_error
from lidarseg.evaluation.sampling import PointSample, PointSampler, SampleBudget, SampledPoints
from lidarseg.inference.output_records import find_confidence_field
from lidarseg.io.cloud import Cloud
from lidarseg.labels.dimensions import LABEL_CHANNEL_COUNT, LABEL_CODE_COUNT, LabelReader
from lidarseg.schema.class_map import ClassDefinition, ClassMap

LABEL_KEY_COUNT = LABEL_CHANNEL_COUNT * LABEL_CODE_COUNT
UNLABELED = -1


@dataclass
class ConfusionCounts:
    """The comparison of one file with its ground truth."""

    name: str
    pair_counts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by (true class, predicted class)
    calibration_counts: np.ndarray | None = None  # see `compute_calibration_error`
    classes: Sequence[ClassDefinition] = ()  # as the two files name them
    is_training_file: bool = False
    sample: PointSample | None = None  # of the scored points
    error_objects: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Evaluation:
    """The result of `lidarseg.evaluate`."""

    files: list[ConfusionCounts]
    classes: ClassMap

    def scores(self, files: Sequence[ConfusionCounts] | None = None) -> Scores:
        """Return the scores over `files`, by default all. The classes of the class map come first, in its order."""
        files = files or self.files
        pair_counts = sum((file.pair_counts for file in files), Counter[tuple[int, int]]())
        mapped_codes = [entry.code for entry in self.classes.classes]
        present_codes = {code for pair in pair_counts for code in pair}
        codes = [code for code in dict.fromkeys([*mapped_codes, *sorted(present_codes)]) if code in present_codes]
        stored_names = {definition.code: definition.name for file in files for definition in file.classes}
        names = [
            stored_names[code]
            if code in stored_names and code not in mapped_codes
            else self.classes.get_class_definition(code).name
            for code in codes
        ]
        matrix = [[pair_counts[true_code, predicted_code] for predicted_code in codes] for true_code in codes]
        return Scores(codes, names, np.array(matrix))

    @property
    def calibration_counts(self) -> np.ndarray | None:
        """The sum over all files, or None if no scored point has a confidence."""
        counts = [file.calibration_counts for file in self.files if file.calibration_counts is not None]
        return np.sum(counts, 0) if np.any(counts) else None

    @property
    def training_file_names(self) -> list[str]:
        return [Path(file.name).name for file in self.files if file.is_training_file]

    def as_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints."""
        calibration_counts = self.calibration_counts
        calibration_error = None if calibration_counts is None else compute_calibration_error(calibration_counts)
        files = [self._describe_file(file) for file in self.files]
        return self.scores().as_dict() | {"calibration_error": calibration_error, "files": files}

    def _describe_file(self, file: ConfusionCounts) -> dict[str, Any]:
        scores = self.scores([file]) if file.pair_counts else None
        return {
            "file": file.name,
            "points": file.pair_counts.total(),
            "oa": scores and scores.oa,
            "miou": scores and scores.miou,
            "trained_on": file.is_training_file,
        }


def compare_clouds(
    predicted: Cloud, labels: LabelReader, classes: ClassMap, scratch: Path | None, budget: SampleBudget | None = None
) -> ConfusionCounts:
    """Compare `predicted` with the ground truth `labels`.

    With a `budget`, also sample the scored points and group the errors.
    """
    try:
        with ArrayStore(scratch) as store:
            return count_confusion(predicted, labels, classes, match_by_order(predicted, labels), store, budget)
    except PointOrderMismatch:
        logger.info(f"{predicted.name} and {labels.cloud.name} differ in their points or order; matching by position.")
    with ArrayStore(scratch) as store:
        return count_confusion(predicted, labels, classes, match_by_position(predicted, labels, store), store, budget)


def count_confusion(
    predicted: Cloud,
    labels: LabelReader,
    classes: ClassMap,
    chunks: Iterable[MatchedChunk],
    store: ArrayStore,
    budget: SampleBudget | None = None,
) -> ConfusionCounts:
    """Count `chunks` by label key. Which keys are labels is known only at the end, since it depends on the counts."""
    predicted_classes = np.array([classes.map_predicted_code(code) for code in range(256)], np.uint8)
    allowed_codes = labels.allowed_codes * LABEL_CHANNEL_COUNT
    is_labeled = np.array([bool(allowed) for allowed in allowed_codes])
    is_correct = np.array([np.isin(predicted_classes, allowed or ()) for allowed in allowed_codes])  # [key, code]
    has_confidence = find_confidence_field(predicted) is not None
    key_counts = np.zeros((LABEL_KEY_COUNT, 256), np.int64)
    calibration_counts = np.zeros((LABEL_KEY_COUNT, CONFIDENCE_LEVEL_COUNT, 2), np.int64)
    sampler = error_grouper = None
    if budget:
        from lidarseg.evaluation.error_objects import ErrorGrouper  # SciPy and shapely are needed only for a report

        sampler, error_grouper = PointSampler(labels.cloud, budget), ErrorGrouper(labels.cloud, store)

    for records, label_keys, codes, confidence in chunks:
        wide_keys = label_keys.astype(np.intp)
        pair_indices = wide_keys * 256 + codes
        _add_counts(key_counts, pair_indices)
        if has_confidence:
            levels = wide_keys * CONFIDENCE_LEVEL_COUNT + np.minimum(confidence, 100)
            _add_counts(calibration_counts, 2 * levels + is_correct.take(pair_indices))
        if sampler and error_grouper:
            mask = is_labeled.take(label_keys)
            sampler.add_chunk(records, mask, codes, label_keys, confidence)
            errors = np.flatnonzero(mask & ~is_correct.take(pair_indices))
            error_grouper.add_errors(records.take(errors), predicted_classes.take(codes[errors]), label_keys[errors])

    # A label that allows several classes is correct with any of them, and otherwise counts against the first.
    allowed_codes = labels.build_allowed_codes_table(key_counts.sum(1))
    first_codes = np.array([allowed[0] if allowed else UNLABELED for allowed in allowed_codes], np.int16)
    true_classes = np.where(is_correct, predicted_classes, first_codes[:, None])  # [key, code]
    true_classes[first_codes == UNLABELED] = UNLABELED

    counts = ConfusionCounts(predicted.name, classes=(*labels.cloud.classes, *predicted.classes))
    counts.is_training_file = predicted.layout.provenance.get("trained_on") is True
    for key, code in zip(*np.nonzero((key_counts > 0) & (true_classes != UNLABELED))):
        counts.pair_counts[int(true_classes[key, code]), int(predicted_classes[code])] += int(key_counts[key, code])
    if has_confidence:
        calibration_counts[:, 0] = 0  # points that kept their input class have no confidence
        counts.calibration_counts = calibration_counts[first_codes != UNLABELED].sum(0)
    if budget and sampler and error_grouper:
        counts.error_objects = error_grouper.find_objects(predicted.name, first_codes, budget.error_object_count)
        counts.sample = sampler.build_sample(lambda points: _resolve_classes(points, true_classes, predicted_classes))
    return counts


def _add_counts(counts: np.ndarray, flat_indices: np.ndarray) -> None:
    counts += np.bincount(flat_indices, minlength=counts.size).reshape(counts.shape)


def _resolve_classes(points: SampledPoints, true_classes: np.ndarray, predicted_classes: np.ndarray) -> SampledPoints:
    """Replace the label keys and raw codes of `points` with classes, and drop the unlabeled points."""
    true_codes = true_classes[points.true_codes, points.predicted_codes]
    predicted_codes = predicted_classes.take(points.predicted_codes)
    resolved = replace(points, true_codes=true_codes.astype(np.uint8), predicted_codes=predicted_codes)
    return resolved.select_points(true_codes != UNLABELED)
