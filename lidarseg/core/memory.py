"""Return freed memory to the system between the phases of a command."""

import ctypes
import platform


def release_free_memory() -> None:
    """Release the free pages of glibc's heap, without changing any setting of the allocator.

    The heap stays as large as the model's peak made it. Libraries that a later phase loads cannot use those pages, so
    their memory would otherwise add to the peak.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
