"""`evaluate`: score classified clouds against their ground truth."""

from collections.abc import Iterable
from pathlib import Path

from lidarseg.core.errors import UsageError
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress
from lidarseg.evaluation.comparison import Evaluation
from lidarseg.evaluation.evaluator import Evaluator
from lidarseg.evaluation.stored import evaluate_prediction_files
from lidarseg.io.discovery import find_clouds
from lidarseg.io.model_file import select_model
from lidarseg.io.reading import Reading
from lidarseg.report.directory import check_report_directory, check_report_files


def evaluate(
    predicted: Source | Iterable[Source],
    truth: Source | Iterable[Source],
    *,
    classes: Source | None = None,
    label_field: str | None = None,
    report: Source | None = None,
    model: Source | None = None,
    overwrite: bool = False,
    command: str = "lidarseg.evaluate() in Python",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Score `predicted` against `truth`. Files are paired by name, and points by position.

    Args:
        predicted: Classified files, directories or patterns.
        truth: The labeled files, directories or patterns.
        classes: A preset's name or a TOML class map, applied to both sides.
        label_field: The field of `truth` that holds the labels, if not the classification.
        report: A directory for `report.html` and its data.
        model: The model that classified fused clouds, which the report's channel ablation needs.
        overwrite: Replace an existing report.
        command: The call, as the report records it.
        reading: The units, table columns and scratch directory of the inputs.
        progress: Receives the completed fraction.
    """
    if not truth:
        raise UsageError("no ground truth was given")
    sources = find_clouds(predicted)
    evaluator = Evaluator(sources, truth, classes, label_field, with_report=report is not None)
    check_report_directory(report, [*sources, *evaluator.truth_paths], overwrite)
    survey = evaluate_prediction_files(evaluator, select_model(model)[0] if report else None, reading, progress)
    assert survey.evaluation
    if report:
        from lidarseg.report.survey import write_survey_report  # the drawing libraries are slow to import

        facts = {
            "Model": sorted({str(file.model_name or "not recorded") for file in survey.files}),
            "Inputs": [file.name for file in survey.files],
            "Truth": list(evaluator.truth_by_source.values()),
            "Command": command,
        }
        check_report_files(Path(report), overwrite=overwrite)
        write_survey_report(Path(report), survey, facts)
    return survey.evaluation
