"""Translate the errors and Rust panics of lazrs. This module is imported at start-up, so it imports nothing heavy."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lidarseg.core.errors import LidarsegError

STDERR_DESCRIPTOR = 2
DECODER_ERROR_NAMES = ("LazrsError", "PanicException")  # PyO3 does not export the type of a panic

_panics_silenced = threading.Event()
_stderr_lock = threading.Lock()


@contextmanager
def silence_decoder_panics() -> Iterator[None]:
    """Within the block, discard standard error during each decoder call, since Rust prints its panics there.

    That affects all threads, so only the owner of the process, the CLI, may use it.
    """
    _panics_silenced.set()
    try:
        yield
    finally:
        _panics_silenced.clear()


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Raise `LidarsegError` for an error or a panic of lazrs inside the block."""
    with _discard_stderr() if _panics_silenced.is_set() else nullcontext():
        try:
            yield
        except BaseException as error:
            if type(error).__name__ not in DECODER_ERROR_NAMES:
                raise
            raise LidarsegError(f"has damaged or unsupported compressed points ({error})") from None


@contextmanager
def _discard_stderr() -> Iterator[None]:
    with _stderr_lock, open(os.devnull, "wb") as null_device:
        saved_descriptor = os.dup(STDERR_DESCRIPTOR)
        os.dup2(null_device.fileno(), STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(saved_descriptor, STDERR_DESCRIPTOR)
            os.close(saved_descriptor)
