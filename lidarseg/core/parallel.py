"""An ordered thread map with bounded memory. The kernels release the GIL, so threads use all cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

PENDING_TASKS_PER_THREAD = 4


def get_thread_count() -> int:
    """Return `$LIDARSEG_THREADS`, or else the number of cores that this process may run on."""
    requested = os.environ.get("LIDARSEG_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_parallel(function: Callable[[T], R], items: Iterable[T], max_pending: int = 0) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computing them in a thread pool.

    At most `max_pending` items are submitted beyond the one being awaited, which bounds memory. The default is
    `PENDING_TASKS_PER_THREAD` for each thread.
    """
    thread_count = get_thread_count()
    max_pending = max_pending or PENDING_TASKS_PER_THREAD * thread_count
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
