"""The steps of `predict`, from the input paths to the written files."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from lidarseg.core.progress import ProgressCallback, scale_progress
from lidarseg.inference.context import PredictionContext, scan_for_prediction
from lidarseg.inference.output_file import PredictionItem, write_classified_cloud
from lidarseg.inference.predictor import classify_grid, create_grid, load_job_cells
from lidarseg.tiling.batch import BatchDriver, JobWorkspace
from lidarseg.tiling.jobs import Job, write_targets
from lidarseg.tiling.results import FileResult


def predict_tiles(
    batch: BatchDriver, context: PredictionContext, items: Sequence[PredictionItem], progress: ProgressCallback
) -> None:
    """Classify and write the opened `items`. Their results are collected in `batch`."""
    # Measure where each tile lies, check its bands against the model, and group adjacent tiles into surveys.
    surveys = scan_for_prediction(batch, items, context, scale_progress(progress, 0, 0.15))
    # Plan jobs of adjacent tiles, skipping outputs that are current, and run them here or on a cluster.
    batch.run_jobs(
        surveys,
        partial(predict_job, context),
        context_meters=context.context_meters,
        settings=[context.model_digest, asdict(context.options), context.gains, context.precision],
        progress=scale_progress(progress, 0.15, 1),
    )


def predict_job(
    context: PredictionContext, job: Job[PredictionItem], workspace: JobWorkspace, progress: ProgressCallback
) -> list[FileResult[Any]]:
    """Classify and write the targets of one job."""
    context.start_loading_classifier()
    grid = create_grid(context, workspace.store)
    # Decode the targets and their neighbors, convert to meters, and assign the points to cells.
    classified_clouds = load_job_cells(grid, context, job)
    # For each cell: voxelize, build blocks, predict probabilities, and postprocess the labels.
    classify_grid(context, grid, scale_progress(progress, 0.05, 0.85))

    # Restore the input order, apply --keep, --only and the profile, and write atomically.
    def write_target(index: int, item: PredictionItem) -> FileResult[Any]:
        return write_classified_cloud(context, job, item, classified_clouds[index], workspace)

    return write_targets(job, write_target)
