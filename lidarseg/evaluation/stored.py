"""Evaluate predictions that are already on disk."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.evaluation.ablation import Reclassifier
from lidarseg.evaluation.evaluator import Evaluator, SurveyEvaluation
from lidarseg.features.bands import find_missing_fields
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.options import PredictionOptions
from lidarseg.inference.predictor import classify_in_memory
from lidarseg.io.cloud import Cloud
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.model_file import Model
from lidarseg.io.reading import Reading


def evaluate_prediction_files(
    evaluator: Evaluator,
    model: Model | None,
    reading: Reading | None,
    progress: ProgressCallback = ignore_progress,
    device: str = "auto",
    use_truth_names: bool = False,
) -> SurveyEvaluation:
    """Score the files that `evaluator` paired. Channels are ablated only in those that `model` classified.

    With `use_truth_names`, the results name the ground truth files, since the predictions are temporary.
    """
    statistics = []
    model_digest = model and model.digest
    band_fields = model.metadata.inputs.columns if model else []
    with CloudStore(reading) as files:
        clouds = {source: files.open_cloud(source) for source in evaluator.truth_by_source}
        requests = [evaluator.create_request(files, source, cloud) for source, cloud in clouds.items()]
        evaluator.allocate_budgets()
        for cloud, request in zip(clouds.values(), requests):
            assert request and request.truth
            if use_truth_names:
                cloud.name = request.truth.name
            label_field = cloud.layout.find_field(request.label_field or "classification")
            if request.truth is cloud and label_field == "classification":
                logger.warning(f"{cloud.name} is scored against itself; name the labelled file, or add --label-field.")
            reclassify = None
            if model and cloud.layout.provenance.get("model_digest") == model_digest:
                reclassify = _create_reclassifier(model, cloud, device, files.reading)
            statistics.append(request.collect_statistics(cloud, cloud, band_fields, reclassify))
            progress(len(statistics) / len(clouds))
    return evaluator.combine_statistics(statistics)


def evaluate_test_predictions(
    prediction_paths: Sequence[Path],
    truth_paths: Sequence[Path],
    model: Model,
    *,
    classes: Source | None,
    label_field: str | None,
    device: str = "auto",
    reading: Reading | None = None,
    inputs: Source | Iterable[Source] = (),
) -> SurveyEvaluation:
    """Evaluate what a newly trained `model` predicted for its test files, `truth_paths`, for the training report.

    `inputs` are the training data as the user named them; class-map patterns match below them.
    """
    evaluator = Evaluator(prediction_paths, truth_paths, classes, label_field, with_report=True)
    evaluator.truth_inputs = to_path_list(inputs) or evaluator.truth_inputs
    return evaluate_prediction_files(evaluator, model, reading, device=device, use_truth_names=True)


def _create_reclassifier(model: Model, cloud: Cloud, device: str, reading: Reading) -> Reclassifier | None:
    """Return a classifier with the gains that `cloud` was classified with, unless it lacks the model's fields."""
    if find_missing_fields(model.metadata.inputs, cloud):
        return None
    gains = cloud.layout.provenance.get("gains", {})
    return partial(classify_in_memory, PredictionContext(model, PredictionOptions(), device, "auto", reading, gains))
