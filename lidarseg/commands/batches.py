"""Selects the executor for the commands that process surveys."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lidarseg.io.reading import Reading
from lidarseg.tiling.batch import BatchDriver, BatchOptions
from lidarseg.tiling.cluster import DaskExecutor
from lidarseg.tiling.executor import Executor, LocalExecutor


@contextmanager
def open_batch(command: str, options: BatchOptions, reading: Reading | None = None) -> Iterator[BatchDriver]:
    """Open the driver for a batch of `command`: on Dask if `options.scheduler` is set, or else in this process."""
    reading = reading or Reading()
    with ExitStack() as stack:
        executor: Executor = LocalExecutor()
        if options.scheduler:
            executor = stack.enter_context(DaskExecutor(options.scheduler, reading))
        yield stack.enter_context(BatchDriver(command, options, reading, executor))
