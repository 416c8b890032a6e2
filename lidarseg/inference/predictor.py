"""Classifying clouds with a model, without writing them: load the cells, solve them, and read the results back."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.progress import ProgressCallback, ignore_progress, scale_progress
from lidarseg.features.bands import read_value_columns
from lidarseg.features.neighborhood import CELL_SIZE_VOXELS, VoxelizedGrid
from lidarseg.inference.cell_results import CellPrediction
from lidarseg.inference.context import ModelItemT, PredictionContext, scan_for_prediction
from lidarseg.inference.options import PredictionOptions
from lidarseg.inference.output_records import CODE_COLUMN, CONFIDENCE_COLUMN, OutputRecordBuilder, count_result_columns
from lidarseg.inference.postprocessing import postprocess_labels
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.reader import LasFile
from lidarseg.io.strips import get_aligned_xyz_meters, list_alignment_fields
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE
from lidarseg.tiling.batch import BatchDriver, BatchOptions
from lidarseg.tiling.executor import LocalExecutor
from lidarseg.tiling.grid import CellKey, Grid
from lidarseg.tiling.jobs import Job, JobSpec, plan_jobs
from lidarseg.tiling.loading import GridInput, LoadedCloud, load_cloud, load_job

T = TypeVar("T")


class PredictedChunk(NamedTuple):
    """Consecutive points of `cloud`. Withheld points and input noise are not classified, and get code 0."""

    cloud: Cloud
    records: np.ndarray  # the input's point records
    codes: np.ndarray  # uint8, shape (point_count,)
    confidence: np.ndarray  # uint8 percent, shape (point_count,)


@dataclass(frozen=True)
class ClassifiedCloud:
    """A cloud with the classifier's results, which can be read while their store is open."""

    loaded: LoadedCloud
    column_count: int

    def map_results(
        self, function: Callable[[np.ndarray, np.ndarray], T], fields: Collection[str] | None = None
    ) -> Iterator[T]:
        """Yield `function(records, results)` for each chunk, in file order and computed in parallel.

        The results are uint8, shape (point_count, column_count). `fields` is as in `Cloud.iter_chunks`.
        """
        return self.loaded.map_results(function, self.column_count, np.uint8, fields=fields)

    def iterate_results(self, fields: Collection[str] | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the arguments that `map_results` passes."""
        return self.loaded.iterate_results(self.column_count, np.uint8, fields=fields)

    def iterate_chunks(self) -> Iterator[PredictedChunk]:
        """Yield the points with their predicted codes, in file order."""
        for records, results in self.iterate_results():
            yield PredictedChunk(self.loaded.cloud, records, results[:, CODE_COLUMN], results[:, CONFIDENCE_COLUMN])


def create_grid(context: PredictionContext, store: ArrayStore) -> Grid:
    """Return an empty grid whose unit is the model's voxel."""
    return Grid(store, CELL_SIZE_VOXELS, context.model.metadata.architecture.voxel)


def list_model_fields(context: PredictionContext, clouds: Sequence[Cloud]) -> list[str]:
    """Return the fields that `read_model_inputs` needs of `clouds`, besides X and Y."""
    band_fields = [band.field for band in context.model.metadata.inputs.bands]
    alignment_fields = {name for cloud in clouds for name in list_alignment_fields(cloud)}
    return ["Z", "classification", "withheld", "point_source_id", *band_fields, *alignment_fields]


def read_model_inputs(context: PredictionContext, cloud: Cloud, records: np.ndarray) -> GridInput:
    """Convert point records to grid input. The columns are the flight line id, then the model's point values."""
    mask = cloud.get_valid_mask(records)
    if requested_noise_codes := [code for code in (LOW_NOISE, HIGH_NOISE) if code in context.options.only]:
        is_requested = np.isin(cloud.get_field_values(records, "classification"), requested_noise_codes)
        mask |= is_requested & (cloud.get_field_values(records, "withheld") == 0)
    values = read_value_columns(context.model.metadata.inputs, cloud, records, context.gains)
    return get_aligned_xyz_meters(cloud, records), [records["point_source_id"], *values], mask


def load_cloud_cells(grid: Grid, context: PredictionContext, cloud: Cloud) -> LoadedCloud:
    """Decode one cloud, convert it to meters, and assign its points to the cells of `grid`."""
    return load_cloud(grid, cloud, partial(read_model_inputs, context, cloud), list_model_fields(context, [cloud]))


def load_job_cells(grid: Grid, context: PredictionContext, job: Job[ModelItemT]) -> list[ClassifiedCloud]:
    """Load a job's targets and context. Returns a cloud for each target, whose results `classify_grid` fills in."""

    def read_points(item: ModelItemT, cloud: Cloud, records: np.ndarray) -> GridInput:
        return read_model_inputs(context.with_item_gains(item), cloud, records)

    fields = list_model_fields(context, [item.cloud for item in (*job.targets, *job.context)])
    loaded_targets = load_job(grid, job, read_points, fields)
    column_count = count_result_columns(context.model.metadata, context.options)
    return [ClassifiedCloud(clouds[0], column_count) for clouds in loaded_targets]


def classify_grid(context: PredictionContext, grid: Grid, progress: ProgressCallback) -> None:
    """Set the results of the target cells. Their neighbors are classified too, as the halo of the constraints."""
    metadata = context.model.metadata
    keys = grid.dilate_keys(grid.target_keys)
    cells = VoxelizedGrid(grid, metadata, keys)  # aligns flight lines, voxelizes, flags noise

    def predict_cell(key: CellKey) -> CellPrediction:
        neighborhood = cells.build_neighborhood(key)  # adds the halo, computes features
        probabilities = context.classifier.predict_probabilities(neighborhood)  # builds blocks, runs the network
        return CellPrediction.from_probabilities(neighborhood, probabilities, grid.store)

    def postprocess_cell(key: CellKey) -> None:
        grid.set_result(key, postprocess_labels(metadata, cells, predictions, key, context.options.has_details))

    with context.classifier.runner.limit_threads():
        predictions = grid.compute_cells(predict_cell, keys, scale_progress(progress, 0.1, 0.9))
    grid.compute_cells(postprocess_cell, grid.target_keys, scale_progress(progress, 0.9, 1))


def classify_job(
    context: PredictionContext, job: Job[ModelItemT], store: ArrayStore, progress: ProgressCallback = ignore_progress
) -> list[ClassifiedCloud]:
    """Classify a job's targets. Returns one cloud for each of them."""
    context.start_loading_classifier()
    grid = create_grid(context, store)
    classified_clouds = load_job_cells(grid, context, job)
    classify_grid(context, grid, progress)
    return classified_clouds


def classify_cloud(
    context: PredictionContext, cloud: Cloud, store: ArrayStore, progress: ProgressCallback = ignore_progress
) -> ClassifiedCloud:
    """Classify one cloud with `context.gains` as they are, and without checking its bands' scale."""
    context.start_loading_classifier()
    grid = create_grid(context, store)
    loaded = load_cloud_cells(grid, context, cloud)
    classify_grid(context, grid, progress)
    return ClassifiedCloud(loaded, count_result_columns(context.model.metadata, context.options))


def classify_survey(
    context: PredictionContext, clouds: Sequence[LasFile], progress: ProgressCallback = ignore_progress
) -> Iterator[PredictedChunk]:
    """Classify clouds as `predict` does, with adjacent tiles as context, in this process and in bounded memory.

    Each cloud's chunks are yielded consecutively and in file order. The clouds may come in any order. An invalid
    cloud raises an error before anything is yielded.
    """
    with BatchDriver("predict", BatchOptions(), context.reading, LocalExecutor()) as batch:
        groups = scan_for_prediction(batch, [context.create_item(cloud.name, None, cloud) for cloud in clouds], context)
        batch.summarize_results(is_batch=False)
        jobs, _ = plan_jobs(groups, JobSpec("predict", context.context_meters, settings=None))
        for index, job in enumerate(jobs):
            job_progress = scale_progress(progress, index / len(jobs), (index + 1) / len(jobs))
            with ArrayStore(context.reading.scratch) as store:
                for classified in classify_job(context, job, store, job_progress):
                    yield from classified.iterate_chunks()


def classify_in_memory(context: PredictionContext, cloud: Cloud, hidden_band: str | None) -> Cloud:
    """Return a small cloud classified by the model alone, with the field `hidden_band` treated as missing."""
    context.start_loading_classifier()  # before the copy below, which then shares it
    if hidden_band:
        context = replace(context, gains=context.gains | {hidden_band: np.nan})
    builder = OutputRecordBuilder(cloud, context.model.metadata, PredictionOptions(), {})
    with ArrayStore(context.reading.scratch) as store:
        classified = classify_cloud(context, cloud, store)
        chunks = list(classified.map_results(builder.build_chunk))
    return Cloud(builder.layout, chunks, cloud.name, context.reading.units)
