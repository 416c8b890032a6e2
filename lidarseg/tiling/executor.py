"""The interface through which a batch runs its tasks, and the implementation that runs them in this process."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from lidarseg.core.progress import ProgressCallback, scale_progress

T = TypeVar("T")
R = TypeVar("R")


class Executor(Protocol):
    worker_count: int
    is_local: bool  # whether tasks get the caller's objects, as opposed to pickled copies

    def map_tasks(
        self,
        task: Callable[[T, ProgressCallback], R],
        arguments: Sequence[T],
        weights: Sequence[int],
        progress: ProgressCallback,
    ) -> list[R]:
        """Return `task(argument, task_progress)` for each argument. `weights` are the tasks' relative costs."""


class LocalExecutor:
    """Runs tasks one after another. Each task uses all cores."""

    worker_count = 1
    is_local = True

    def map_tasks(
        self,
        task: Callable[[T, ProgressCallback], R],
        arguments: Sequence[T],
        weights: Sequence[int],
        progress: ProgressCallback,
    ) -> list[R]:
        fractions = np.cumsum([0, *weights]) / max(sum(weights), 1)
        return [
            task(argument, scale_progress(progress, start, end))
            for argument, start, end in zip(arguments, fractions, fractions[1:])
        ]
