"""Write outputs atomically: a file appears complete or not at all, and replaces another only with `overwrite`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.scratch import open_scratch_directory, remove_stale_directories

DRAFT_PREFIX = ".lidarseg-partial-"
DESCRIPTOR_DIRECTORY = "/proc/self/fd"

Finalizer = Callable[[IO[bytes]], None]
"""Receives the complete output as a readable, writable and seekable stream, just before it is published."""


@contextmanager
def open_atomic_output(
    path: Path, scratch: Path | None = None, *, overwrite: bool, finalize: Finalizer | None = None
) -> Iterator[IO[bytes]]:
    """Yield a seekable stream whose content becomes `path` only if the block succeeds.

    Args:
        path: The output, or `-` for standard output.
        scratch: The directory in which standard output is buffered.
        overwrite: If false, a file that has appeared at `path` since validation is kept, and `FileError` is raised.
        finalize: Called on the complete stream.
    """
    with _open_buffered_stdout(scratch) if path == PIPE_PATH else _open_draft(path, overwrite) as stream:
        yield stream
        stream.flush()
        if finalize:
            finalize(stream)
            stream.flush()


def write_atomic_output(path: Path, content: bytes | str, *, overwrite: bool) -> None:
    """Write `content` through `open_atomic_output`. Text is encoded as UTF-8."""
    with open_atomic_output(path, overwrite=overwrite) as stream:
        stream.write(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def atomic_output_path(path: Path, *, overwrite: bool, finalize: Finalizer | None = None) -> Iterator[Path]:
    """Yield a draft path with the file name of `path`, for a library that opens its output itself.

    The draft is published as in `open_atomic_output`. Any other file in its directory is discarded.
    """
    target = path.resolve()
    with attach_file_context(path):
        remove_stale_directories(target.parent, DRAFT_PREFIX)
        with open_scratch_directory(target.parent, DRAFT_PREFIX) as directory:
            draft_path = directory / path.name
            yield draft_path
            with draft_path.open("r+b") as stream:
                if finalize:
                    finalize(stream)
                    stream.flush()
                os.fsync(stream.fileno())
            if overwrite:
                draft_path.replace(target)
            else:
                _publish_new_file(draft_path, target, path)


@contextmanager
def _open_buffered_stdout(scratch: Path | None) -> Iterator[IO[bytes]]:
    with attach_file_context("standard output"), tempfile.TemporaryFile(dir=scratch) as stream:
        yield stream
        stream.seek(0)
        shutil.copyfileobj(stream, sys.stdout.buffer)
        sys.stdout.buffer.flush()


@contextmanager
def _open_draft(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """Prefer an unnamed file, of which even SIGKILL leaves nothing."""
    target = path.resolve()
    descriptor = _open_unnamed_file(target.parent)
    if descriptor is None:
        with atomic_output_path(path, overwrite=overwrite) as draft_path, draft_path.open("w+b") as stream:
            yield stream
        return
    with attach_file_context(path), open(descriptor, "w+b") as stream:
        yield stream
        os.fsync(descriptor)
        try:
            _link_unnamed_file(descriptor, target)
        except FileExistsError:
            if not overwrite:
                raise _create_conflict_error(path) from None
            with atomic_output_path(path, overwrite=True) as draft_path:
                _link_unnamed_file(descriptor, draft_path)


def _open_unnamed_file(directory: Path) -> int | None:
    """Return the descriptor of an O_TMPFILE file, or None if the system or the file system has none."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(DESCRIPTOR_DIRECTORY):
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def _link_unnamed_file(descriptor: int, path: Path) -> None:
    # Any src_dir_fd makes Python call linkat(2), which can follow the link in /proc; link(2) cannot.
    os.link(f"{DESCRIPTOR_DIRECTORY}/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def _publish_new_file(draft_path: Path, target: Path, display_path: Path) -> None:
    """Give the draft the name `target` unless that exists. Unlike a rename, a hard link never replaces a file."""
    try:
        try:
            os.link(draft_path, target)
        except FileExistsError:
            raise
        except OSError:  # FAT and some network shares have no hard links, so the name is reserved first
            target.touch(exist_ok=False)
            draft_path.replace(target)
    except FileExistsError:
        raise _create_conflict_error(display_path) from None


def _create_conflict_error(path: Path) -> FileError:
    return FileError(path, "exists, created by another process during this run; add --overwrite to replace it")
