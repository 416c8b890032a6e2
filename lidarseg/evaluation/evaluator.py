"""The ground truth of one call: it issues a request for each file, and combines the files' statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lidarseg.core.errors import FileError, UsageError
from lidarseg.core.patterns import Source, find_input_root, to_path_list
from lidarseg.core.progress import logger
from lidarseg.evaluation.comparison import Evaluation
from lidarseg.evaluation.pairing import pair_files
from lidarseg.evaluation.sampling import allocate_sample_budgets
from lidarseg.evaluation.statistics import NO_LABELS_MESSAGE, EvaluationRequest, FileStatistics
from lidarseg.io.discovery import find_clouds
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.reader import LasFile
from lidarseg.labels.dimensions import LabelReader
from lidarseg.schema.class_map import ClassMap


@dataclass(frozen=True)
class SurveyEvaluation:
    """Everything that a report shows of classified files."""

    files: Sequence[FileStatistics]
    classes: ClassMap
    evaluation: Evaluation | None  # None without ground truth


class Evaluator:
    def __init__(
        self,
        sources: Sequence[Path],
        truth: Source | Iterable[Source] | None,
        classes: Source | None,
        label_field: str | None,
        *,
        with_report: bool = False,
        allow_unpaired: bool = False,
    ) -> None:
        """Pair the files `sources` with `truth`, whose labels `classes` and `label_field` describe.

        With `allow_unpaired`, a source that has no ground truth is not an error.
        """
        if not truth and (classes or label_field):
            raise UsageError("--classes and --label-field describe the ground truth, so they need --truth")
        self.classes = ClassMap.from_source(classes)
        self.label_field = label_field
        self.with_report = with_report
        self.truth_inputs = to_path_list(truth) if truth else []  # class-map patterns match below these
        self.truth_paths = find_clouds(self.truth_inputs) if truth else []
        self.truth_by_source = pair_files(sources, self.truth_paths, allow_unpaired) if truth else {}
        self._requests: list[EvaluationRequest] = []
        self._point_counts: list[int] = []

    def create_request(self, files: CloudStore, source: Path, cloud: LasFile) -> EvaluationRequest | None:
        """Open and validate the ground truth of `cloud`, which was read from `source`.

        Return None if the file has no ground truth and there is no report.
        """
        truth_path, truth = self.truth_by_source.get(source), None
        if truth_path:
            is_same_file = truth_path.resolve() == source.resolve()  # a pipe cannot be opened twice
            truth = cloud if is_same_file else files.open_cloud(truth_path)
            truth.input_root = find_input_root(truth.name, self.truth_inputs)
            LabelReader(truth, self.classes, self.label_field)  # raises if the label field is missing
        elif not self.with_report:
            return None
        requires_labels = len(self.truth_by_source) == 1
        request = EvaluationRequest(truth, self.classes, self.label_field, files.reading.scratch, requires_labels)
        self._requests.append(request)
        self._point_counts.append(cloud.point_count)
        return request

    def allocate_budgets(self) -> None:
        """Divide the report's sample among the requests. Call it after the last `create_request`."""
        if self.with_report:
            for request, budget in zip(self._requests, allocate_sample_budgets(self._point_counts)):
                request.budget = budget

    def combine_statistics(self, files: Sequence[FileStatistics]) -> SurveyEvaluation:
        confusions = [file.confusion for file in files if file.confusion]
        if not confusions:
            return SurveyEvaluation(files, self.classes, None)
        if not any(confusion.pair_counts for confusion in confusions):
            raise FileError("the ground truth", NO_LABELS_MESSAGE)
        evaluation = Evaluation(confusions, self.classes)
        if names := evaluation.training_file_names:
            logger.warning(f"The model was trained on {', '.join(names)}, so these scores overestimate its accuracy.")
        return SurveyEvaluation(files, self.classes, evaluation)
