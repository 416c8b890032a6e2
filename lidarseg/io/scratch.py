"""Temporary directories that a later run removes if their process was killed.

Each has a lock file that its process keeps locked. The operating system releases the lock however the process ends.
"""

import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

SCRATCH_PREFIX = "lidarseg-"
# Locks on network file systems may be local to each host, so a host tests only its own lock files.
LOCK_NAME = f".lock-{zlib.crc32(platform.node().encode()):08x}"


@contextmanager
def open_scratch_directory(parent: Path | None, prefix: str = SCRATCH_PREFIX) -> Iterator[Path]:
    """Yield a new directory in `parent` (default: the system's temporary directory), and remove it afterwards."""
    directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        lock_path = directory / LOCK_NAME
        if sys.platform == "win32":  # an open file cannot be deleted there, which serves as the lock
            with lock_path.open("wb"):
                yield directory
        else:
            # The file gets its name once it is locked, so that no other run finds it unlocked.
            pending_path = directory / ".lock"
            with pending_path.open("wb") as lock_file:
                with suppress(OSError):  # without lock support, the directory is never taken for stale
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
                    pending_path.rename(lock_path)
                yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_directories(parent: Path | None, prefix: str = SCRATCH_PREFIX) -> None:
    """Remove the directories in `parent` that `open_scratch_directory` made for a process that no longer runs."""
    with suppress(OSError):  # a run that needs no scratch space works without a usable temporary directory
        for directory in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*"):
            if _is_stale(directory):
                shutil.rmtree(directory, ignore_errors=True)


def _is_stale(directory: Path) -> bool:
    try:
        if sys.platform == "win32":
            (directory / LOCK_NAME).unlink()
        else:
            if directory.lstat().st_uid != os.getuid():
                return False
            with (directory / LOCK_NAME).open("r+b") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
