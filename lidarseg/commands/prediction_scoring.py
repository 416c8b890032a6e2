"""The `--truth` and `--report` options of `predict`: inspects each output, then adds the scores and the report."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from lidarseg.core.errors import FileError
from lidarseg.core.memory import release_free_memory
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.core.redaction import redact_message
from lidarseg.evaluation.evaluator import Evaluator
from lidarseg.evaluation.statistics import EvaluationRequest, FileStatistics
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.output_file import PredictionItem
from lidarseg.inference.predictor import classify_in_memory
from lidarseg.io.cloud import Cloud
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.las.reader import LasFile
from lidarseg.report.directory import REPORT_PAGE_NAME, check_report_directory, check_report_files
from lidarseg.tiling.batch import BatchDriver, BatchOptions
from lidarseg.tiling.results import BatchSummary, FileResult

KEPT_CLASSES_NOTE = "Points that kept their input class (--keep, --only) are scored as if the model had predicted it."


class PredictionScorer:
    """Takes `predict`'s arguments of the same names. Without `truth` and `report`, its methods do nothing."""

    def __init__(
        self,
        sources: Sequence[Path],
        truth: Source | Iterable[Source] | None,
        classes: Source | None,
        label_field: str | None,
        report: Source | None,
        command: str,
    ) -> None:
        self._evaluator = Evaluator(
            sources, truth, classes, label_field, with_report=report is not None, allow_unpaired=True
        )
        self._report = None if report is None else Path(report)
        self._options = BatchOptions()
        self._command = command
        self.truth_paths = self._evaluator.truth_paths

    def validate_report(self, input_paths: Sequence[Path], outputs: Sequence[Path], options: BatchOptions) -> None:
        """Refuse a report directory that cannot or must not be written."""
        self._options = options
        check_report_directory(self._report, input_paths, options.overwrite, outputs, resume=options.resume)

    def attach_inspector(self, batch: BatchDriver, item: PredictionItem) -> None:
        """Open and validate the truth of `item`, and set its `inspect_output` if anything is to be collected."""
        source = PIPE_PATH if item.name == "standard input" else Path(item.name)
        if request := self._evaluator.create_request(batch.files, source, item.cloud):
            item.inspect_output = partial(_collect_statistics, request)

    def allocate_budgets(self) -> None:
        """Divide the report's sample among the items, after the last `attach_inspector`."""
        self._evaluator.allocate_budgets()

    def inspect_skipped(self, batch: BatchDriver, context: PredictionContext, items: Sequence[PredictionItem]) -> None:
        """Inspect the outputs that `--resume` skipped, so that scores and reports cover the whole survey."""
        item_by_name = {item.name: item for item in items if item.inspect_output}
        indices = [
            index
            for index, result in enumerate(batch.results)
            if result.status == "skipped" and result.input in item_by_name
        ]
        pairs = [(item_by_name[batch.results[index].input], batch.results[index]) for index in indices]
        inspect = partial(_inspect_existing_output, context)
        for index, result in zip(indices, batch.executor.map_tasks(inspect, pairs, [1] * len(pairs), ignore_progress)):
            batch.results[index] = result

    def complete_summary(self, summary: BatchSummary[FileStatistics], context: PredictionContext) -> None:
        """Write the report, and add `scores` and `report` to the summary's details."""
        truth_paths = list(self._evaluator.truth_by_source.values())
        notes = [
            f"Not classified: {redact_message(result.message or '', [result.input, *truth_paths])}"
            for result in summary.files
            if result.status == "failed"
        ]
        if truth_paths and (context.options.keep or context.options.only):
            notes.append(KEPT_CLASSES_NOTE)
            logger.warning(KEPT_CLASSES_NOTE)
        survey = self._evaluator.combine_statistics([result.payload for result in summary.files if result.payload])
        if survey.evaluation:
            summary.details["scores"] = survey.evaluation.as_dict()
        if self._report and survey.files:
            release_free_memory()
            from lidarseg.report.survey import write_survey_report  # the drawing libraries are slow to import

            facts = {
                "Model": summary.details["model"],
                "Inputs": [file.name for file in survey.files],
                "Truth": truth_paths,
                "Command": self._command,
            }
            check_report_files(self._report, overwrite=self._options.overwrite, resume=self._options.resume)
            write_survey_report(self._report, survey, facts, notes)
            summary.details["report"] = str(self._report / REPORT_PAGE_NAME)


def _collect_statistics(
    request: EvaluationRequest, context: PredictionContext, predicted: Cloud, source: Cloud
) -> FileStatistics:
    band_fields = context.model.metadata.inputs.columns
    return request.collect_statistics(predicted, source, band_fields, partial(classify_in_memory, context))


def _inspect_existing_output(
    context: PredictionContext, pair: tuple[PredictionItem, FileResult[FileStatistics]], progress: ProgressCallback
) -> FileResult[FileStatistics]:
    item, result = pair
    assert item.output and item.inspect_output
    try:
        predicted = LasFile(item.output, context.reading.units, item.name)
        result.payload = item.inspect_output(context, predicted, item.cloud)
    except FileError as error:
        return FileResult.from_error(item.name, error)
    return result
