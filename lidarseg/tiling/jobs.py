"""Jobs: compact groups of tiles that are processed together, with the neighboring tiles that provide context."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from lidarseg.core.errors import FileError, LidarsegError, attach_file_context
from lidarseg.io.formats import PIPE_PATH
from lidarseg.tiling.adjacency import compute_gaps, has_overlapping_tiles, partition_tiles
from lidarseg.tiling.items import BatchItem, ItemT
from lidarseg.tiling.results import FileResult, PayloadT
from lidarseg.tiling.resume import create_stamp, is_output_current

MAX_JOB_POINTS = 40_000_000  # small tiles are processed together, up to this size
JOBS_PER_EXTRA_WORKER = 3  # more jobs than workers balance the load


@dataclass(frozen=True)
class JobSpec:
    """What all jobs of a batch share."""

    command: str
    context_meters: float  # a point's result depends on the points within this distance
    settings: Any  # JSON data of all options that affect the outputs
    resume: bool = False
    overwrite: bool = False
    may_repeat: bool = False  # whether a job runs again if its worker is lost


@dataclass(frozen=True)
class Job(Generic[ItemT]):
    """The `targets` get outputs. The `context` items provide their points within `context_bounds`."""

    spec: JobSpec
    targets: list[ItemT]
    stamps: Mapping[str, str]  # by item name
    context: list[ItemT] = field(default_factory=list)
    context_bounds: np.ndarray = field(default_factory=lambda: np.zeros(4))  # meters: min x, min y, max x, max y
    has_duplicates: bool = False  # whether tiles overlap, and so may hold the same points

    def get_context_mask(self, xyz: np.ndarray) -> np.ndarray:
        """Return which points of `xyz`, in meters and of shape (3, point_count), lie within `context_bounds`."""
        min_x, min_y, max_x, max_y = self.context_bounds
        return (xyz[0] >= min_x) & (xyz[1] >= min_y) & (xyz[0] <= max_x) & (xyz[1] <= max_y)

    def get_stamp(self, item: ItemT) -> str:
        """Return the stamp to embed in a target's output, which `seal_output` then completes."""
        return self.stamps[item.name]

    def check_overwrite(self, item: ItemT) -> bool:
        """Return the `overwrite` argument for writing a target's output.

        With `--resume` the file is checked again here, since it may have been edited while earlier jobs ran. A
        repeated job may replace the unmodified output of its lost run.
        """
        if self.spec.overwrite or not _has_existing_output(item):
            return self.spec.overwrite
        assert item.output
        if self.spec.resume:
            is_output_current(item.output, self.get_stamp(item), overwrite=False)
            return True
        return self.spec.may_repeat and is_output_current(item.output, self.get_stamp(item), overwrite=True)


def plan_jobs(
    groups: Sequence[Sequence[ItemT]], spec: JobSpec, worker_count: int = 1
) -> tuple[list[Job[ItemT]], list[FileResult[Any]]]:
    """Divide surveys into jobs.

    Args:
        groups: The scanned items of each survey. Only items of one group provide context for each other.
        spec: The command and its options.
        worker_count: How many jobs can run at once.

    Returns:
        The jobs, and the results of the items that `--resume` skips or must not replace.
    """
    total_point_count = sum(item.tile.point_count for items in groups for item in items)
    min_job_count = 1 + JOBS_PER_EXTRA_WORKER * (worker_count - 1)
    max_job_points = min(MAX_JOB_POINTS, total_point_count // min_job_count)
    jobs, results = [], []
    for items in filter(len, groups):
        survey = _SurveyIndex(items, spec)
        stamps = {item.name: survey.create_stamp(item) for item in items}
        pending_items = {}
        for item in items:
            if result := _check_existing_output(item, stamps[item.name], spec):
                results.append(result)
            else:
                pending_items[item.tile] = item
        if pending_items:
            for tiles in partition_tiles(list(pending_items), max_job_points):
                jobs.append(survey.create_job([pending_items[tile] for tile in tiles], stamps))
    return jobs, results


def write_targets(
    job: Job[ItemT], write_target: Callable[[int, ItemT], FileResult[PayloadT]]
) -> list[FileResult[PayloadT]]:
    """Call `write_target(index, item)` for each of `job.targets`. An error fails only that target."""
    results: list[FileResult[PayloadT]] = []
    for index, item in enumerate(job.targets):
        try:
            with attach_file_context(item.name):
                results.append(write_target(index, item))
        except LidarsegError as error:
            results.append(FileResult.from_error(item.name, error))
    return results


class _SurveyIndex(Generic[ItemT]):
    """Finds the neighbors of items within one survey."""

    def __init__(self, items: Sequence[ItemT], spec: JobSpec) -> None:
        self._items = items
        self._spec = spec
        self._all_bounds = np.array([item.tile.bounds for item in items])

    def _find_neighbors(self, bounds: np.ndarray, targets: Sequence[ItemT]) -> list[ItemT]:
        if len(targets) == len(self._items):
            return []
        target_names = {item.name for item in targets}
        indices = np.flatnonzero(compute_gaps(self._all_bounds, bounds) <= self._spec.context_meters).tolist()
        return [self._items[index] for index in indices if self._items[index].name not in target_names]

    def create_stamp(self, item: ItemT) -> str:
        neighbor_digests = sorted(neighbor.digest for neighbor in self._find_neighbors(item.tile.bounds, [item]))
        return create_stamp(self._spec.command, [self._spec.settings, item.digest, neighbor_digests])

    def create_job(self, targets: list[ItemT], stamps: Mapping[str, str]) -> Job[ItemT]:
        target_bounds = np.array([item.tile.bounds for item in targets])
        bounds = np.concatenate([target_bounds[:, :2].min(axis=0), target_bounds[:, 2:].max(axis=0)])
        context = self._find_neighbors(bounds, targets)
        return Job(
            self._spec,
            targets,
            stamps={item.name: stamps[item.name] for item in targets},
            context=context,
            context_bounds=bounds + self._spec.context_meters * np.array([-1, -1, 1, 1]),
            has_duplicates=has_overlapping_tiles([item.tile for item in (*targets, *context)]),
        )


def _has_existing_output(item: BatchItem) -> bool:
    return item.output is not None and item.output != PIPE_PATH and item.output.exists()


def _check_existing_output(item: BatchItem, stamp: str, spec: JobSpec) -> FileResult[Any] | None:
    """Return the result of an item that needs no job, or None if it needs one."""
    if not (spec.resume and _has_existing_output(item)):
        return None
    assert item.output
    try:
        if is_output_current(item.output, stamp, spec.overwrite):
            return FileResult(item.name, str(item.output), "skipped", message="already finished")
    except FileError as error:
        return FileResult.from_error(item.name, error)
    return None
