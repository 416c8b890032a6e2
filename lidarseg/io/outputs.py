"""Validate output paths before any work starts."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from lidarseg.core.errors import FileError, LidarsegError, UsageError
from lidarseg.io.formats import LAS_SUFFIXES, PIPE_PATH, is_pipeline_path
from lidarseg.io.pipeline_source import load_pipeline_converter


def resolve_output_paths(
    output: Path, names: Sequence[str], is_batch: bool, inputs: Sequence[Path], overwrite: bool
) -> list[Path]:
    """Return the validated LAS or LAZ outputs of a command.

    Args:
        output: The value of `-o`: a file, a directory or `-`.
        names: The file name of each output, used if `output` is a directory.
        is_batch: Whether `output` must be a directory. It may be one that does not exist yet.
        inputs: Every file that the command reads.
        overwrite: Whether existing outputs may be replaced.
    """
    if is_batch or (output.is_dir() and inputs[0] != PIPE_PATH):
        if output.suffix.lower() in LAS_SUFFIXES and not output.is_dir():
            raise UsageError(f"{output}: several inputs need a directory as the output")
        validate_output_directory(output, create=True)
        outputs = [output / name for name in names]
    else:
        if output != PIPE_PATH:
            validate_output_directory(output.parent)
        outputs = [output]
    validate_output_paths(outputs, inputs, overwrite)
    return outputs


def validate_output_path(
    path: Path, inputs: Iterable[Path], overwrite: bool, suffixes: Sequence[str] = LAS_SUFFIXES
) -> None:
    """Apply `validate_output_paths` to one output, and check its directory."""
    validate_output_paths([path], inputs, overwrite, suffixes)
    if path != PIPE_PATH:
        validate_output_directory(path.parent)


def validate_output_paths(
    outputs: Sequence[Path], inputs: Iterable[Path], overwrite: bool, suffixes: Sequence[str] = LAS_SUFFIXES
) -> None:
    """Refuse an output that has none of `suffixes`, occurs twice, is one of `inputs`, or exists without `overwrite`."""
    input_ids = set()
    if any(path.exists() for path in outputs):
        input_ids = {_get_file_id(path) for path in _expand_pipelines(inputs) if path != PIPE_PATH and path.exists()}
    seen_names = set()
    for path in outputs:
        if path == PIPE_PATH:
            if sys.stdout.isatty():
                raise UsageError("-o - writes binary data; pipe it to a program or a file")
            continue
        if path.is_dir():
            raise UsageError(f"{path}: is a directory, and a file name is needed")
        if path.suffix.lower() not in suffixes:
            raise UsageError(f"{path}: the output's name must end in {' or '.join(suffixes)}")
        if str(path).lower() in seen_names:
            raise UsageError(f"{path}: two inputs have this name; run them separately")
        seen_names.add(str(path).lower())
        if path.exists() and _get_file_id(path) in input_ids:
            raise FileError(path, "is also an input; choose another output")
        if path.exists() and not overwrite:
            raise FileError(path, "exists; add --overwrite to replace it")


def validate_output_directory(directory: Path, create: bool = False) -> None:
    """Refuse a directory that is not writable. With `create`, it may be missing if its parent is writable."""
    if directory == PIPE_PATH:
        raise UsageError("several inputs need a directory as the output, not -")
    if directory.exists() and not directory.is_dir():
        raise FileError(directory, "is a file, and a directory is needed")
    required = directory.parent if create and not directory.exists() else directory
    if not required.is_dir():
        raise FileError(required, "this directory does not exist")
    if not os.access(required, os.W_OK | os.X_OK):
        raise FileError(required, "this directory cannot be written to")


def _expand_pipelines(inputs: Iterable[Path]) -> Iterator[Path]:
    """Yield each input, and the files that it reads if it is a pipeline."""
    for path in inputs:
        yield path
        if is_pipeline_path(path):
            with suppress(LidarsegError):  # an invalid pipeline is reported when it is opened
                yield from load_pipeline_converter().list_inputs(path)


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode, which are equal for all links to a file."""
    status = path.stat()
    return status.st_dev, status.st_ino
