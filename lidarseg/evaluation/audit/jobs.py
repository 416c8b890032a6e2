"""The audit of one job: classify its tiles in memory, then run the detectors on each cell."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from lidarseg.core.memory import release_free_memory
from lidarseg.core.parallel import map_parallel
from lidarseg.core.progress import ProgressCallback, scale_progress
from lidarseg.evaluation.audit.categories import CategoryTable
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.audit.checkpoints import CheckpointMeasurement, measure_checkpoints
from lidarseg.evaluation.audit.detection import Detections, audit_cell
from lidarseg.evaluation.delivery_facts import DeliveryFacts, inspect_cloud
from lidarseg.evaluation.findings.cells import create_window_grid, map_windows
from lidarseg.evaluation.findings.window import FILE_INDEX, CellWindow, Z
from lidarseg.evaluation.sampling import PointSample, PointSampler, SampleBudget
from lidarseg.geometry.sorting import hash_rows
from lidarseg.inference.context import ModelItem, PredictionContext
from lidarseg.inference.predictor import ClassifiedCloud, PredictedChunk, classify_job
from lidarseg.io.checkpoint_table import CheckpointTable
from lidarseg.io.las.reader import LasFile
from lidarseg.schema.profile import Profile
from lidarseg.tiling.batch import JobWorkspace
from lidarseg.tiling.grid import CellKey, Grid, SortedPoints
from lidarseg.tiling.jobs import Job
from lidarseg.tiling.loading import GridInput, load_cloud
from lidarseg.tiling.results import FileResult

CLASSIFICATION_PROGRESS = 0.8  # the model's fraction of a job's time
AUDIT_FIELDS = ("Z", "classification", "withheld", "point_source_id", "gps_time")
GPS_SECONDS_MODULUS = 1 << 24  # float32 holds the integers below this exactly


@dataclass(eq=False)
class AuditItem(ModelItem):
    file_index: int = 0  # among all files of the audit
    group_index: int = 0  # equal for adjacent tiles
    budget: SampleBudget | None = None  # None without a report
    needs_bounds: bool = False  # to locate checkpoints, even if there is no other tile

    @classmethod
    def from_cloud(
        cls, context: PredictionContext, needs_bounds: bool, name: str, output: Path | None, cloud: LasFile
    ) -> Self:
        return cls(name, output, cloud, context.create_item(name, output, cloud).samples, needs_bounds=needs_bounds)

    def scan_cloud(self, needs_footprint: bool) -> None:
        super().scan_cloud(needs_footprint or self.needs_bounds)


@dataclass(frozen=True)
class AuditSettings:
    context: PredictionContext
    categories: CategoryTable
    checkpoints: CheckpointTable | None
    profile: Profile | None


@dataclass
class FileAudit:
    """What a job returns for one target. The results of the whole job are in that of its first target."""

    sample: PointSample | None  # `true_codes` are the delivered classes
    delivery_facts: DeliveryFacts | None
    detections: Detections | None = None
    checkpoints: list[CheckpointMeasurement] = field(default_factory=list)


def audit_job(
    settings: AuditSettings, job: Job[AuditItem], workspace: JobWorkspace, progress: ProgressCallback
) -> list[FileResult[FileAudit]]:
    """Audit the targets of `job`. Its context tiles provide the halo of the cells at their edges."""
    store, scratch = workspace.store, settings.context.reading.scratch
    classified_clouds = classify_job(settings.context, job, store, scale_progress(progress, 0, CLASSIFICATION_PROGRESS))
    release_free_memory()
    grid, audits = create_window_grid(store), []
    for item in job.targets:
        sample = _load_target(grid, item, classified_clouds.pop(0))  # releases the model's grid tile by tile
        audits.append(
            FileAudit(sample, inspect_cloud(item.cloud, settings.profile, scratch) if settings.profile else None)
        )
    for item in job.context:
        load_cloud(grid, item.cloud, partial(_read_context_points, job, item), AUDIT_FIELDS, is_context=True)

    detections = audits[0].detections = Detections()
    audit_rows = partial(_audit_rows, settings.categories, job)
    for cell_detections in map_windows(grid, audit_rows, scale_progress(progress, CLASSIFICATION_PROGRESS, 1)):
        detections.add_detections(cell_detections)
    if settings.checkpoints:
        audits[0].checkpoints = measure_checkpoints(settings.checkpoints, job.targets, job.context, store)
    return [
        FileResult(item.name, None, "done", item.cloud.point_count, payload=audit)
        for item, audit in zip(job.targets, audits)
    ]


def _read_points(item: AuditItem, records: np.ndarray, codes: np.ndarray, confidence: np.ndarray) -> GridInput:
    """Return the columns of `CellWindow` and `AuditCell`. Noise and withheld points are masked out."""
    cloud, gps_seconds = item.cloud, np.zeros(len(records), np.int64)
    if cloud.layout.find_field("gps_time"):
        with np.errstate(invalid="ignore"):  # a time that is not finite gives an arbitrary number
            gps_seconds = records["gps_time"].astype(np.int64) & (GPS_SECONDS_MODULUS - 1)
    delivered_codes = cloud.get_field_values(records, "classification")
    file_indices = np.full(len(records), item.file_index, np.float32)
    columns = [delivered_codes, codes, file_indices, confidence, records["point_source_id"], gps_seconds]
    return cloud.get_xyz_meters(records), columns, cloud.get_valid_mask(records)


def _read_context_points(job: Job[AuditItem], item: AuditItem, records: np.ndarray) -> GridInput:
    """Context points have no prediction. They repeat their delivered class, with no confidence."""
    delivered_codes = item.cloud.get_field_values(records, "classification")
    xyz, columns, mask = _read_points(item, records, delivered_codes, np.zeros(len(records), np.uint8))
    return xyz, columns, mask & job.get_context_mask(xyz)


def _load_target(grid: Grid, item: AuditItem, classified: ClassifiedCloud) -> PointSample | None:
    """Add a classified target to `grid`, and return its sample for the maps."""

    def sort_chunk(chunk: PredictedChunk) -> tuple[PredictedChunk, np.ndarray, SortedPoints]:
        xyz, columns, mask = _read_points(item, chunk.records, chunk.codes, chunk.confidence)
        return chunk, mask, grid.sort_points(xyz, columns, mask)

    sampler = PointSampler(item.cloud, item.budget) if item.budget else None
    for chunk, mask, sorted_points in map_parallel(sort_chunk, classified.iterate_chunks(), max_pending=2):
        grid.add_sorted_points(sorted_points)
        if sampler:
            delivered_codes = item.cloud.get_field_values(chunk.records, "classification")
            sampler.add_chunk(chunk.records, mask, chunk.codes, delivered_codes, chunk.confidence)
    return sampler.build_sample() if sampler else None


def _audit_rows(
    categories: CategoryTable, job: Job[AuditItem], cell_key: CellKey, rows: np.ndarray, is_in_cell: np.ndarray
) -> Detections:
    if job.has_duplicates:
        indices = _find_distinct_rows(rows)
        rows, is_in_cell = rows[indices], is_in_cell[indices]
    is_target = np.isin(rows[:, FILE_INDEX].astype(np.int32), [item.file_index for item in job.targets])
    window = CellWindow.from_rows(cell_key, rows, is_in_cell & is_target)
    return audit_cell(job.targets[0].group_index, cell_key, AuditCell(window, rows, categories))


def _find_distinct_rows(rows: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that are not copies in a tile's buffer. Every job keeps the same copy."""
    order = np.argsort(rows[:, FILE_INDEX], kind="stable")
    file_indices = rows[order, FILE_INDEX]
    _, first_indices, groups = np.unique(hash_rows(rows[order, : Z + 1]), return_index=True, return_inverse=True)
    return order[file_indices == file_indices[first_indices[groups]]]
