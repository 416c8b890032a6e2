"""The batch driver of all commands that process surveys: open, scan, group, plan, run and summarize.

An error in one item fails only that item.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError, LidarsegError, attach_file_context
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.reader import LasFile
from lidarseg.io.reading import Reading
from lidarseg.tiling.adjacency import FOOTPRINT_FIELDS, group_adjacent_tiles
from lidarseg.tiling.executor import Executor
from lidarseg.tiling.items import ItemT, TileItem, TileItemT, cache_clouds, count_item_points
from lidarseg.tiling.jobs import Job, JobSpec, plan_jobs
from lidarseg.tiling.results import BatchSummary, FileResult, PayloadT

MAX_CACHED_POINTS = 40_000_000  # a batch up to this size is decoded once, for both the scan and the jobs


@dataclass(frozen=True)
class BatchOptions:
    """The options that all batch commands share."""

    independent: bool = False  # process each item without context from its neighbors
    resume: bool = False
    overwrite: bool = False
    scheduler: str | None = None  # the address of a Dask scheduler


@dataclass(frozen=True)
class JobWorkspace:
    """Temporary storage on the machine that runs a job. It is released when the job ends."""

    store: ArrayStore
    files: CloudStore


JobFunction = Callable[[Job[ItemT], JobWorkspace, ProgressCallback], list[FileResult[PayloadT]]]
"""Processes a job and returns one result for each target. It is pickled for Dask workers."""


class BatchDriver:
    """Runs one batch of `command` on `executor`, and collects a result for each item. Use it in a `with` block."""

    def __init__(self, command: str, options: BatchOptions, reading: Reading, executor: Executor) -> None:
        self.command = command
        self.options = options
        self.reading = reading
        self.executor = executor
        self.results: list[FileResult[Any]] = []
        self._input_names: list[str] = []
        self._stack = ExitStack()
        self.files = self._stack.enter_context(CloudStore(reading))
        self._cache_store = self._stack.enter_context(ArrayStore(reading.scratch))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def record_failure(self, name: object, error: LidarsegError) -> None:
        """Record that the item `name` has failed. The caller leaves it out of later steps."""
        self.results.append(FileResult.from_error(name, error))

    def open_items(self, names: Sequence[str], create_item: Callable[[int], ItemT]) -> list[ItemT]:
        """Return `create_item(index)` for each of `names`, except where it raises a `FileError`."""
        self._input_names += names
        items = []
        for index, name in enumerate(names):
            try:
                items.append(create_item(index))
            except FileError as error:
                self.record_failure(name, error)
        return items

    def open_tiles(
        self,
        sources: Sequence[Path],
        outputs: Sequence[Path] | None = None,
        create_item: Callable[[str, Path | None, LasFile], TileItemT] = TileItem,  # type: ignore[assignment]
    ) -> list[TileItemT]:
        """Open each source, and return `create_item(name, output, cloud)` for those that are valid."""

        def open_tile(index: int) -> TileItemT:
            cloud = self.files.open_cloud(sources[index])
            return create_item(cloud.name, outputs[index] if outputs else None, cloud)

        return self.open_items([str(source) for source in sources], open_tile)

    def cache_items(self, items: Sequence[ItemT], extra_fields: Collection[str] = ()) -> list[ItemT]:
        """If the batch is small, apply `cache_clouds` until it ends. Returns the items that did not fail."""
        is_small = len(items) == 1 or sum(map(count_item_points, items)) <= MAX_CACHED_POINTS
        if not (is_small and self.executor.is_local) or self.options.resume:
            return list(items)

        def cache_item(item: ItemT) -> None:
            self._stack.enter_context(cache_clouds(item, self._cache_store, extra_fields))

        return self.map_items(cache_item, items)

    def map_items(
        self, update_item: Callable[[ItemT], None], items: Sequence[ItemT], progress: ProgressCallback = ignore_progress
    ) -> list[ItemT]:
        """Run `update_item` on the executor. Returns the updated items, without those that raised a `FileError`."""
        weights = [count_item_points(item) for item in items]
        updated_items = []
        for returned in self.executor.map_tasks(partial(_update_item, update_item), items, weights, progress):
            if isinstance(returned, FileResult):
                self.results.append(returned)
            else:
                updated_items.append(returned)
        return updated_items

    def scan_tiles(
        self,
        items: Sequence[TileItemT],
        progress: ProgressCallback = ignore_progress,
        needs_bounds: bool = False,
    ) -> list[TileItemT]:
        """Cache and scan the items. Footprints are measured if there may be neighbors, or if `needs_bounds`."""
        needs_footprint = needs_bounds or (len(items) > 1 and not self.options.independent)
        cached_items = self.cache_items(items, FOOTPRINT_FIELDS if needs_footprint else ())
        return self.map_items(partial(_scan_tile, needs_footprint), cached_items, progress)

    def group_items(self, items: Sequence[ItemT]) -> list[list[ItemT]]:
        """Return the scanned items of each survey. With `--independent`, each item is its own survey."""
        if self.options.independent or len(items) < 2:
            return [[item] for item in items]
        item_by_tile = {item.tile: item for item in items}
        return [[item_by_tile[tile] for tile in tiles] for tiles in group_adjacent_tiles(list(item_by_tile))]

    def run_jobs(
        self,
        groups: Sequence[Sequence[ItemT]],
        process_job: JobFunction[ItemT, PayloadT],
        *,
        context_meters: float,
        settings: Any = None,
        progress: ProgressCallback = ignore_progress,
    ) -> list[FileResult[PayloadT]]:
        """Plan the jobs and run them.

        Args:
            groups: From `group_items`.
            process_job: Called for each job, with the job's targets cached.
            context_meters: The distance up to which neighboring items affect a result.
            settings: JSON data of all options that affect the outputs, for `--resume`.
            progress: Receives the fraction of points processed.

        Returns:
            The results of the items in `groups`, including the skipped ones.
        """
        all_settings = [settings, replace(self.reading, scratch=None)]
        resume, overwrite, may_repeat = self.options.resume, self.options.overwrite, not self.executor.is_local
        spec = JobSpec(self.command, context_meters, all_settings, resume, overwrite, may_repeat)
        jobs, results = plan_jobs(groups, spec, self.executor.worker_count)
        for directory in {item.output.parent for job in jobs for item in job.targets if item.output}:
            directory.mkdir(exist_ok=True)
        weights = [sum(map(count_item_points, job.targets)) for job in jobs]
        for job_results in self.executor.map_tasks(_JobRunner(process_job, self.reading), jobs, weights, progress):
            results += job_results
        self.results += results
        return results

    def summarize_results(self, is_batch: bool, **details: Any) -> BatchSummary[Any]:
        """Return all results in input order. A failure is logged if `is_batch`, and raised otherwise."""
        indices = {name: index for index, name in enumerate(self._input_names)}
        ordered_results = sorted(self.results, key=lambda result: indices.get(result.input, len(indices)))
        summary = BatchSummary(ordered_results, details)
        if not is_batch:
            return summary.raise_first_failure()
        for result in summary.files:
            if result.status == "failed":
                logger.error(result.message)
        return summary


def _scan_tile(needs_footprint: bool, item: TileItem) -> None:
    item.scan_cloud(needs_footprint)


def _update_item(update_item: Callable[[ItemT], None], item: ItemT, progress: ProgressCallback) -> ItemT | FileResult:
    try:
        update_item(item)
    except FileError as error:
        return FileResult.from_error(item.name, error)
    progress(1)
    return item


@dataclass(frozen=True)
class _JobRunner(Generic[ItemT, PayloadT]):
    """Runs a job. If it fails, retries each target alone, and then without a context item that caused the error."""

    process_job: JobFunction[ItemT, PayloadT]
    reading: Reading

    def __call__(self, job: Job[ItemT], progress: ProgressCallback) -> list[FileResult[PayloadT]]:
        try:
            with attach_file_context(job.targets[0].name):
                results = self._run_once(job, progress)
        except LidarsegError as error:
            results = self._retry_job(job, error)
        progress(1)
        return results

    def _run_once(self, job: Job[ItemT], progress: ProgressCallback) -> list[FileResult[PayloadT]]:
        with ArrayStore(self.reading.scratch) as store, CloudStore(self.reading) as files, ExitStack() as caches:
            for item in job.targets:
                caches.enter_context(cache_clouds(item, store))
            return self.process_job(job, JobWorkspace(store, files), progress)

    def _retry_job(self, job: Job[ItemT], error: LidarsegError) -> list[FileResult[PayloadT]]:
        if len(job.targets) > 1:
            results = []
            for target in job.targets:
                other_targets = [item for item in job.targets if item is not target]
                results += self(replace(job, targets=[target], context=[*job.context, *other_targets]), ignore_progress)
            return results
        failed_name = error.file if isinstance(error, FileError) else None
        valid_context = [item for item in job.context if all(cloud.name != failed_name for cloud in item.clouds)]
        if len(valid_context) < len(job.context):
            return self(replace(job, context=valid_context), ignore_progress)
        return [FileResult.from_error(job.targets[0].name, error)]
