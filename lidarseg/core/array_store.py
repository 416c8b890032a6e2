"""Temporary storage for arrays: in memory up to a limit, and beyond it in unnamed scratch files."""

import io
import itertools
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np

from lidarseg.core.errors import attach_file_context
from lidarseg.core.parallel import get_thread_count

MAX_MEMORY_BYTES = 256 << 20  # shared by all stores of the process that set no limit of their own
MAX_SCRATCH_FILES = 16  # for each store


class _MemoryUsage:
    """The total size of the stored arrays that are still referenced."""

    def __init__(self) -> None:
        self._byte_count = 0
        self._lock = threading.RLock()  # reentrant, because the garbage collector can call `_release_bytes` at any time

    def try_reserve(self, array: np.ndarray, max_bytes: int) -> bool:
        """Count `array` until it is freed, unless the total would exceed `max_bytes`."""
        with self._lock:
            if array.nbytes and self._byte_count + array.nbytes > max_bytes:
                return False
            self._byte_count += array.nbytes
        weakref.finalize(array, self._release_bytes, array.nbytes)
        return True

    def _release_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._byte_count -= byte_count


_PROCESS_USAGE = _MemoryUsage()


class _ScratchFile:
    """An append-only file, created on first use. It has no name, so the system frees it however the process ends."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._stream: io.BufferedRandom | None = None
        self._lock = threading.Lock()

    def append_array(self, array: np.ndarray) -> int:
        """Write `array` and return its byte offset."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with self._lock:
            if self._stream is None:
                self._stream = cast(io.BufferedRandom, tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
            offset = self._stream.seek(0, io.SEEK_END)
            self._stream.write(data)
            self._stream.flush()
        return offset

    def read_into(self, array: np.ndarray, offset: int) -> None:
        assert self._stream
        buffer = array.reshape(-1).view(np.uint8).data
        if hasattr(os, "preadv"):  # needs no lock and no shared file position, so forked processes can read too
            while len(buffer) and (byte_count := os.preadv(self._stream.fileno(), [buffer], offset)):
                buffer, offset = buffer[byte_count:], offset + byte_count
        else:
            with self._lock:
                self._stream.seek(offset)
                self._stream.readinto(buffer)

    def close(self) -> None:
        if self._stream:
            self._stream.raw.close()  # closing the buffer would flush it, which fails again on a full disk


@dataclass(frozen=True)
class SpilledArray:
    """An array in a scratch file. Slicing it reads those rows."""

    file: _ScratchFile
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        array = np.empty((stop - start, *self.shape[1:]), self.dtype)
        row_bytes = array.nbytes // max(len(array), 1)
        self.file.read_into(array, self.offset + start * row_bytes)
        return array


StoredArray = np.ndarray | SpilledArray
"""An array in an `ArrayStore`. `stored[:]` and `stored[start:stop]` return arrays, which must not be modified."""


class ArrayStore:
    """A thread-safe store whose arrays stay readable until its `with` block ends.

    Args:
        scratch_directory: Where the scratch files are created. The default is the system's temporary directory.
        max_memory_bytes: A memory limit for this store alone. By default, stores share `MAX_MEMORY_BYTES`.
    """

    def __init__(self, scratch_directory: Path | None = None, max_memory_bytes: int | None = None) -> None:
        self.scratch_directory = scratch_directory
        self._usage = _PROCESS_USAGE if max_memory_bytes is None else _MemoryUsage()
        self._max_memory_bytes = MAX_MEMORY_BYTES if max_memory_bytes is None else max_memory_bytes
        # Several files, used in turn, so that threads seldom wait for the same lock.
        self._files = [_ScratchFile(scratch_directory) for _ in range(min(get_thread_count(), MAX_SCRATCH_FILES))]
        self._spill_counter = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for file in self._files:
            file.close()

    def store_array(self, array: np.ndarray) -> StoredArray:
        """Return `array` itself if it fits in the memory limit, and otherwise a handle to its copy on disk."""
        if self._usage.try_reserve(array, self._max_memory_bytes):
            return array
        file = self._files[next(self._spill_counter) % len(self._files)]
        with attach_file_context(f"scratch directory {self.scratch_directory or tempfile.gettempdir()} (--scratch)"):
            return SpilledArray(file, file.append_array(array), array.dtype, array.shape)
