"""A parallel pass over one cloud's points. Small clouds have too few chunks for all threads, so theirs are sliced."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from lidarseg.core.parallel import get_thread_count, map_parallel
from lidarseg.io.cloud import Cloud

T = TypeVar("T")

TYPICAL_CHUNK_POINTS = 800_000
MIN_SLICE_POINTS = 100_000
MAX_SLICE_COUNT = 32  # each slice adds an index entry to every cell that it touches
MAX_PENDING_POINTS = 2_000_000  # bounds the memory of a pass, with any number of threads


def get_slice_size(cloud: Cloud) -> int:
    """Return the maximum number of points in a slice. A slice never spans two chunks."""
    return max(MIN_SLICE_POINTS, cloud.point_count // MAX_SLICE_COUNT)


def count_pending_tasks(points_per_task: int) -> int:
    """Return the `max_pending` of `map_parallel` for tasks that each hold this many points."""
    return max(1, min(get_thread_count(), MAX_PENDING_POINTS // max(points_per_task, 1)))


def map_slices(function: Callable[[np.ndarray], T], cloud: Cloud, chunks: Iterable[np.ndarray]) -> Iterator[T]:
    """Yield `function(records)` for consecutive slices of `chunks`, which are from `cloud.iter_chunks`."""
    slice_size = get_slice_size(cloud)
    slices = (records[start : start + slice_size] for records in chunks for start in range(0, len(records), slice_size))
    return map_parallel(function, slices, count_pending_tasks(min(slice_size, TYPICAL_CHUNK_POINTS)))
