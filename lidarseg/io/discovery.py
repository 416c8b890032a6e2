"""Expand files, directories and glob patterns into the list of input clouds."""

import glob
from collections.abc import Iterable
from pathlib import Path

from lidarseg.core.errors import FileError, UsageError, attach_file_context
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import logger
from lidarseg.io.formats import LAS_SUFFIXES, PDAL_SUFFIXES, PIPE_PATH, TABLE_SUFFIXES
from lidarseg.io.tabular.s3dis_rooms import find_s3dis_rooms, get_s3dis_room_name, is_s3dis_room

DOCUMENTATION_FILE_NAMES = ("readme.txt", "license.txt", "licence.txt")


def find_clouds(sources: Source | Iterable[Source], recursive: bool = False) -> list[Path]:
    """Return the clouds that `sources` name, each once. `recursive` also searches subdirectories."""
    by_resolved_path: dict[Path, Path] = {}
    for source in to_path_list(sources):
        for path in _expand_source(source, recursive):
            by_resolved_path.setdefault(path.resolve(), path)
    if not by_resolved_path:
        raise UsageError("no input was given")
    return list(by_resolved_path.values())


def _expand_source(source: Path, recursive: bool) -> list[Path]:
    if source == PIPE_PATH:
        return [source]
    if source.is_dir():
        return _list_directory_clouds(source, recursive)
    if source.exists():
        return [source]
    matched_paths = sorted(map(Path, glob.glob(str(source))))
    if not matched_paths:
        raise FileError(source, "matches no file" if glob.has_magic(str(source)) else "does not exist")
    # An S3DIS area has text files of alignment angles beside its rooms.
    return list(filter(is_s3dis_room, matched_paths)) or matched_paths


def _list_directory_clouds(directory: Path, recursive: bool) -> list[Path]:
    """Tables count only where there are no other clouds, since beside LAS files they are usually metadata."""
    with attach_file_context(directory):
        if rooms := find_s3dis_rooms(directory, recursive):
            return rooms
        entries = sorted(directory.rglob("*") if recursive else directory.iterdir())
    candidates = [path for path in entries if _is_candidate_file(path, directory)]
    for suffixes in (LAS_SUFFIXES + PDAL_SUFFIXES, TABLE_SUFFIXES):
        if clouds := [path for path in candidates if path.suffix.lower() in suffixes]:
            return _drop_copc_sidecars(clouds)
    raise FileError(directory, "contains no point clouds")


def _drop_copc_sidecars(paths: list[Path]) -> list[Path]:
    """QGIS indexes each NAME.las or NAME.laz that it opens as NAME.copc.laz beside it, with the same points."""
    sidecars = {path.with_suffix(".copc.laz") for path in paths if path.suffix.lower() in LAS_SUFFIXES}
    for path in sorted(sidecars.intersection(paths)):
        logger.info("%s is skipped as an indexed copy of the file beside it; name it to read it.", path)
    return [path for path in paths if path not in sidecars]


def _is_candidate_file(path: Path, directory: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
    return not (is_hidden or path.is_dir() or path.name.lower() in DOCUMENTATION_FILE_NAMES)


def is_batch(sources: Source | Iterable[Source]) -> bool:
    """Return whether the output is a directory. That depends on the form of `sources`, not on the number of matches."""
    first, *others = to_path_list(sources)
    is_directory = first != PIPE_PATH and first.is_dir() and not is_s3dis_room(first)
    is_pattern = glob.has_magic(str(first)) and not first.exists()
    return bool(others) or is_directory or is_pattern


def get_output_name(source: Path) -> str:
    """Return the file name of an input's output. LAS and LAZ keep their names; other formats become plain LAZ."""
    if is_s3dis_room(source):
        return get_s3dis_room_name(source) + ".laz"
    stem = source.stem
    if stem.lower().endswith(".copc"):
        stem = stem[: -len(".copc")]
    return stem + (source.suffix if source.suffix.lower() in LAS_SUFFIXES else ".laz")
