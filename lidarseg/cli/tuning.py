"""Settings that affect the whole process. The command applies them; the library leaves its caller's process alone.

A Dask worker gets them with `dask worker --preload lidarseg.cli.tuning`.
"""

import ctypes
import gc
import os
import platform

from lidarseg.core.parallel import get_thread_count

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8
MALLOPT_BYTES = {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 128 << 20, M_TOP_PAD: 64 << 20}
THREADS_PER_ARENA = 4  # each arena retains its own freed memory, so one for each thread raises the peak by a fifth
MIN_GC_THRESHOLD = 200_000
ENVIRONMENT_DEFAULTS = {
    # The work is already spread over threads, with which a BLAS thread pool would only compete.
    "OPENBLAS_NUM_THREADS": "1",
    # oneDNN keeps about a megabyte for each tensor shape that it has seen, and small blocks have ever new shapes.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
}


def tune_process() -> None:
    """Apply all settings. Call it before NumPy and torch are imported."""
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # By default glibc returns each large freed array to the system, and the next one pays for its page faults.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, byte_count in MALLOPT_BYTES.items():
            mallopt(parameter, byte_count)
        mallopt(M_ARENA_MAX, max(1, get_thread_count() // THREADS_PER_ARENA))
    # Importing torch and Numba creates millions of objects that are never garbage; scanning them costs a second.
    gc.set_threshold(max(gc.get_threshold()[0], MIN_GC_THRESHOLD))


def dask_setup(worker: object) -> None:
    """The hook that Dask calls in a preloaded module."""
    tune_process()
