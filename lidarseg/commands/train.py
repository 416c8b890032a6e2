"""`train`: from labeled clouds to a model."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lidarseg.commands.predict import predict
from lidarseg.core.array_store import ArrayStore
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.evaluation.ablation import ABLATION_POINT_COUNT
from lidarseg.evaluation.evaluator import SurveyEvaluation
from lidarseg.evaluation.stored import evaluate_test_predictions
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.model_file import DEFAULT_MODEL_PATH, Model
from lidarseg.io.reading import Reading
from lidarseg.report.directory import REPORT_FILE_NAMES, REPORT_PAGE_NAME, check_report_directory
from lidarseg.report.training import write_training_report
from lidarseg.schema.features import FUSED_FIELDS
from lidarseg.training.driver import TrainingResult, TrainingRun
from lidarseg.training.input_files import InputFiles, find_input_files
from lidarseg.training.settings import TrainingSettings
from lidarseg.training.summary import collect_report_facts, format_training_summary, list_named_label_counts
from lidarseg.training.survey import SurveyTraining, prepare_survey_training

MAX_CORPUS_MEMORY_BYTES = 64 << 20  # further points are read back from the scratch directory
TEST_POINTS_PER_SECOND = 250_000  # by which a time budget reserves time for the test files


def train(
    data: Source | Iterable[Source],
    output: Source = DEFAULT_MODEL_PATH,
    *,
    config: Source | None = None,
    report: Source | None = None,
    command: str = "lidarseg.train() in Python",
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> TrainingResult:
    """Train a model on the labeled clouds in `data`, and write it to `output` with a JSON record beside it.

    `options` are the fields of `TrainingSettings`, such as `minutes`, `classes` and `start`, and override the TOML
    file `config`. The report goes into the directory `report`, or else beside the model: `mine.safetensors` gets
    `mine-report`. `command` is the command line that it names.
    """
    settings = TrainingSettings.from_config(config, options)
    run = TrainingRun.from_options(Path(output), resume, overwrite, device)
    start = Model.from_source(settings.start) if settings.start else None
    inputs = find_input_files(data, settings, excluded_names=REPORT_FILE_NAMES)
    input_paths = [*inputs.training_paths, *inputs.test_paths, *([start.path] if start else [])]
    run.validate_outputs(input_paths)
    report_directory = Path(report or run.output.with_name(f"{run.output.stem}-report"))
    check_report_directory(report_directory, input_paths, run.overwrite, [run.output], resume=resume or report is None)

    with CloudStore(reading) as clouds, ArrayStore(clouds.reading.scratch, MAX_CORPUS_MEMORY_BYTES) as arrays:
        training = prepare_survey_training(run, settings, start, inputs, clouds, arrays)
        if run.is_primary:
            logger.info(format_training_summary(training))
        scores_before = training.validate_start()
        state = run.fit_plan(training.build_plan(_estimate_test_seconds(training)), progress)

    settings = training.settings
    page = report_directory / REPORT_PAGE_NAME
    result = TrainingResult(run.output, asdict(settings), state.history, state.best, None, page, scores_before)
    if not run.is_primary:
        return result
    model = training.build_model(state, run.output)
    model.write_file(overwrite=run.overwrite)
    run.remove_checkpoint()

    test = _evaluate_test_files(model, inputs, settings, device, reading) if inputs.test_paths else None
    if test and test.evaluation:
        result = replace(result, test=test.evaluation.as_dict())
    write_training_report(
        report_directory,
        collect_report_facts(training, run.output, command),
        history=state.history,
        validation=state.best,
        settings=settings.to_shared_dict(),
        label_counts=list_named_label_counts(training),
        test=test,
    )
    run.write_record(result, settings)
    return result


def _estimate_test_seconds(training: SurveyTraining) -> float:
    point_count = sum(cloud.point_count for cloud in training.test_clouds)
    if point_count and set(training.metadata.inputs.columns) & set(FUSED_FIELDS):
        point_count += (1 + len(FUSED_FIELDS)) * ABLATION_POINT_COUNT  # the report hides each channel in turn
    return point_count / TEST_POINTS_PER_SECOND


def _evaluate_test_files(
    model: Model, inputs: InputFiles, settings: TrainingSettings, device: str, reading: Reading | None
) -> SurveyEvaluation:
    with CloudStore(reading) as store:
        scratch_directory = store.create_scratch_path().parent
        summary = predict(inputs.test_paths, scratch_directory, model=model.path, device=device, reading=reading)
        summary.raise_first_failure()
        return evaluate_test_predictions(
            [Path(str(result.output)) for result in summary.files],
            inputs.test_paths,
            model,
            classes=settings.classes,
            label_field=settings.label_field,
            device=device,
            reading=reading,
            inputs=inputs.sources,
        )
