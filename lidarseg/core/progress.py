"""How the library reports to its caller: the package's logger, and progress callbacks."""

import logging
from collections.abc import Callable

logger = logging.getLogger("lidarseg")

ProgressCallback = Callable[[float], None]
"""Called with the completed fraction of the work, from 0 to 1."""


def ignore_progress(fraction: float) -> None:
    """The default progress callback, which does nothing."""


def scale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return the callback for a stage that covers the fractions `start` to `end` of `progress`."""
    return lambda fraction: progress(start + fraction * (end - start))
