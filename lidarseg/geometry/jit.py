"""The Numba decorator that all kernels use, and its on-disk cache."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache

from lidarseg.core.progress import logger

F = TypeVar("F", bound=Callable[..., Any])

# NaN means "missing" and infinity "empty", so fastmath's nnan and ninf flags stay off.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "arcp", "reassoc"},
    "forceinline": True,  # a call between kernels passes seven or more values for each array
}

to_unsigned: Callable[[Any], int] = np.uint32  # type: ignore[assignment]
"""For indices in kernels: Numba checks every signed index for a negative value that wraps around."""


class _BestEffortCache(FunctionCache):
    """Numba's own cache raises when its directory is full, although the compiled kernel is usable."""

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: F) -> F:
    """Compile `function` on first use, without the GIL, and cache the machine code where that is possible."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # neither the installation nor the home directory is writable
        dispatcher._cache = _BestEffortCache(function)
    return cast(F, dispatcher)


class _CompilationNotice(event.Listener):
    is_logged = False

    def on_start(self, _: event.Event) -> None:
        if not self.is_logged:
            self.is_logged = True
            logger.info("Compiling kernels for this processor; later runs start faster.")

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
