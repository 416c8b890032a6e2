"""Loading clouds into a grid, and reading the solved results back in each file's point order."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from lidarseg.core.parallel import map_parallel
from lidarseg.io.cloud import Cloud
from lidarseg.tiling.grid import Grid, SortedChunk, SortedPoints
from lidarseg.tiling.items import ItemT
from lidarseg.tiling.jobs import Job
from lidarseg.tiling.slices import TYPICAL_CHUNK_POINTS, count_pending_tasks, get_slice_size, map_slices

GridInput = tuple[np.ndarray, Sequence[np.ndarray], np.ndarray]
"""The `xyz`, `columns` and `mask` of `Grid.add_points`."""

T = TypeVar("T")


@dataclass(frozen=True)
class LoadedCloud:
    """A cloud whose points are in a grid."""

    cloud: Cloud
    chunks: list[SortedChunk]  # one for each slice of `map_slices`

    def iterate_results(
        self, width: int | None, dtype: Any, fill: float = 0, fields: Collection[str] | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each chunk's point records and their results, after the grid has been solved.

        The results have shape (point_count, width), or (point_count,) if `width` is None. Points that were masked
        out get `fill`. `fields` are those to decode besides X and Y; by default, all.
        """
        return self.map_results(lambda records, results: (records, results), width, dtype, fill, fields)

    def map_results(
        self,
        function: Callable[[np.ndarray, np.ndarray], T],
        width: int | None,
        dtype: Any,
        fill: float = 0,
        fields: Collection[str] | None = None,
    ) -> Iterator[T]:
        """Yield `function(records, results)` for the pairs of `iterate_results`, computed in parallel."""
        slice_size = get_slice_size(self.cloud)

        def pair_chunks() -> Iterator[tuple[np.ndarray, list[SortedChunk]]]:
            sorted_chunks = iter(self.chunks)
            for records in self.cloud.iter_chunks(fields):
                yield records, list(islice(sorted_chunks, math.ceil(len(records) / slice_size)))

        def process_chunk(pair: tuple[np.ndarray, list[SortedChunk]]) -> T:
            records, sorted_chunks = pair
            results = np.full((len(records),) if width is None else (len(records), width), fill, dtype)
            for index, sorted_chunk in enumerate(sorted_chunks):
                sorted_chunk.gather_results(results[index * slice_size : (index + 1) * slice_size])
            return function(records, results)

        return map_parallel(process_chunk, pair_chunks(), count_pending_tasks(TYPICAL_CHUNK_POINTS))


def load_cloud(
    grid: Grid,
    cloud: Cloud,
    read_points: Callable[[np.ndarray], GridInput],
    fields: Collection[str] | None = None,
    source_index: int = 0,
    is_context: bool = False,
) -> LoadedCloud:
    """Add a cloud to `grid`, converting and sorting its chunks in parallel.

    Args:
        grid: Receives the points.
        cloud: Supplies them.
        read_points: Converts a slice of point records. It is called from several threads.
        fields: The fields that `read_points` needs besides X and Y. By default, all are decoded.
        source_index: As in `Grid.add_points`.
        is_context: As in `Grid.add_points`.
    """

    def sort_chunk(records: np.ndarray) -> SortedPoints:
        return grid.sort_points(*read_points(records))

    sorted_chunks = map_slices(sort_chunk, cloud, cloud.iter_chunks(fields))
    return LoadedCloud(cloud, [grid.add_sorted_points(points, source_index, is_context) for points in sorted_chunks])


def load_job(
    grid: Grid,
    job: Job[ItemT],
    read_points: Callable[[ItemT, Cloud, np.ndarray], GridInput],
    fields: Collection[str] | None = None,
) -> list[list[LoadedCloud]]:
    """Add a job's targets to `grid`, and the points of its context items that lie within its context bounds.

    `read_points(item, cloud, records)` and `fields` are as in `load_cloud`. Returns, for each of `job.targets`, one
    `LoadedCloud` for each of its clouds.
    """

    def read_context_points(item: ItemT, cloud: Cloud, records: np.ndarray) -> GridInput:
        xyz, columns, mask = read_points(item, cloud, records)
        return xyz, columns, mask & job.get_context_mask(xyz)

    grid.has_duplicates = job.has_duplicates
    loaded_targets = [
        [load_cloud(grid, cloud, partial(read_points, item, cloud), fields, source_index) for cloud in item.clouds]
        for source_index, item in enumerate(job.targets)
    ]
    for source_index, item in enumerate(job.context, len(job.targets)):
        for cloud in item.clouds:
            load_cloud(grid, cloud, partial(read_context_points, item, cloud), fields, source_index, is_context=True)
    return loaded_targets
