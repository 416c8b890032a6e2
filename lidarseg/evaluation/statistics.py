"""The statistics of one classified file, which are collected where the file is and combined at the end."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError
from lidarseg.core.memory import release_free_memory
from lidarseg.core.parallel import map_parallel
from lidarseg.evaluation.ablation import AblationResult, Reclassifier, ablate_channels
from lidarseg.evaluation.comparison import ConfusionCounts, compare_clouds
from lidarseg.evaluation.matching import read_predictions
from lidarseg.evaluation.sampling import PointSample, PointSampler, SampleBudget
from lidarseg.evaluation.uncertainty import ConfidenceAccumulator, UncertainCell, sum_confidence_by_cell
from lidarseg.inference.output_records import find_confidence_field
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.reader import LasFile
from lidarseg.labels.dimensions import LabelReader
from lidarseg.schema.class_map import ClassDefinition, ClassMap
from lidarseg.schema.features import FUSED_FIELDS

NO_LABELS_MESSAGE = "has no labelled points to score against"


class ClassTotals(NamedTuple):
    point_count: int
    rated_count: int  # points that have a confidence
    confidence_sum: int  # percent


@dataclass
class FileStatistics:
    """All fields but the first four are filled only for a report. The samples of all files together are bounded."""

    name: str
    model_name: str | None
    classes: Sequence[ClassDefinition] = ()
    confusion: ConfusionCounts | None = None
    class_totals: dict[int, ClassTotals] = field(default_factory=dict)
    sample: PointSample | None = None
    uncertain_cells: list[UncertainCell] = field(default_factory=list)
    ablations: dict[str | None, AblationResult] = field(default_factory=dict)


@dataclass
class EvaluationRequest:
    """What to collect of one file. It is sent to the worker that has the file."""

    truth: LasFile | None
    classes: ClassMap
    label_field: str | None
    scratch: Path | None
    requires_labels: bool  # `truth` is the only ground truth, so it is an error if it has no labels
    budget: SampleBudget | None = None  # None without a report

    def collect_statistics(
        self, predicted: Cloud, source: Cloud, band_fields: Sequence[str], reclassify: Reclassifier | None
    ) -> FileStatistics:
        """Score and summarize `predicted`.

        The other parameters serve the channel ablation: `source` has the points as the model read them, `band_fields`
        are the model's input fields, and `reclassify` runs it.
        """
        statistics = FileStatistics(predicted.name, predicted.layout.provenance.get("model"), predicted.classes)
        labels = LabelReader(self.truth, self.classes, self.label_field) if self.truth else None
        budget = self.budget
        if not budget:
            statistics.confusion = self._compare_with_labels(predicted, labels) if labels else None
            return statistics
        if not (budget.detail_fraction and set(band_fields) & set(FUSED_FIELDS)):
            reclassify = None

        release_free_memory()
        with ArrayStore(self.scratch) as store, ExitStack() as stack:
            # These clouds are read twice.
            if labels and isinstance(predicted, LasFile):
                stack.enter_context(predicted.cache_chunks(store))
            if reclassify and self.truth:
                stack.enter_context(self.truth.cache_chunks(store))
            with ThreadPoolExecutor(1) as executor:
                summary = executor.submit(_summarize_prediction, predicted, budget, statistics)
                statistics.confusion = self._compare_with_labels(predicted, labels) if labels else None
                summary.result()
            scored_sample = statistics.confusion and statistics.confusion.sample
            if reclassify and (sample := scored_sample or statistics.sample):
                statistics.ablations = ablate_channels(
                    source,
                    labels if scored_sample else None,
                    self.classes,
                    sample.points,
                    budget,
                    band_fields,
                    reclassify,
                )
        return statistics

    def _compare_with_labels(self, predicted: Cloud, labels: LabelReader) -> ConfusionCounts:
        confusion = compare_clouds(predicted, labels, self.classes, self.scratch, self.budget)
        if self.requires_labels and not confusion.pair_counts:
            raise FileError(labels.cloud.name, NO_LABELS_MESSAGE)
        return confusion


def _summarize_prediction(cloud: Cloud, budget: SampleBudget, statistics: FileStatistics) -> None:
    """Fill the class totals, the sample and the uncertain cells of `statistics`, in one pass over `cloud`."""
    confidence_field = find_confidence_field(cloud)

    def summarize_chunk(records: np.ndarray) -> tuple[np.ndarray, ...]:
        codes, confidence = (values.copy() for values in read_predictions(cloud, records))  # contiguous
        xyz, is_valid = cloud.get_xyz_meters(records), cloud.get_valid_mask(records)
        counts = np.bincount(codes.astype(np.uint16) << 8 | confidence, minlength=256**2).reshape(256, 256)
        cell_sums = sum_confidence_by_cell(xyz, confidence, is_valid & (confidence > 0))
        return records, xyz, is_valid, codes, confidence, counts, cell_sums

    sampler, accumulator = PointSampler(cloud, budget), ConfidenceAccumulator()
    total_counts = np.zeros((256, 256), np.int64)  # [code, confidence]
    chunks = cloud.iter_chunks(only=("Z", "classification", "withheld", confidence_field or "Z", *FUSED_FIELDS))
    for records, xyz, is_valid, codes, confidence, counts, cell_sums in map_parallel(summarize_chunk, chunks, 2):
        sampler.add_chunk(records, is_valid, codes, codes, confidence, xyz)
        accumulator.add_table(cell_sums)
        total_counts += counts
    for code in np.flatnonzero(total_counts.any(1)).tolist():
        counts = total_counts[code]
        confidence_sum = int(counts @ np.arange(256))
        statistics.class_totals[code] = ClassTotals(int(counts.sum()), int(counts[1:].sum()), confidence_sum)
    statistics.sample = sampler.build_sample()
    statistics.uncertain_cells = accumulator.find_uncertain_cells(cloud.name, cloud.coordinate_system)
