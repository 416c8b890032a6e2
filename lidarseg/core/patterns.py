"""Input sources, and the file patterns of `--val`, `--test`, `[weights]` and class-map rules."""

import glob
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

Source = str | os.PathLike[str]
"""A file, a directory or a glob pattern, as the user gave it."""


def to_path_list(sources: Source | Iterable[Source]) -> list[Path]:
    """Return one source, or several, as a list of paths."""
    if isinstance(sources, str | os.PathLike):
        return [Path(sources)]
    return [Path(source) for source in sources]


def find_input_root(path: Source, inputs: Source | Iterable[Source]) -> Path | None:
    """Return the directory that was searched to find `path`, or None if `inputs` name the file directly.

    The search directory of a glob pattern is its leading part without wildcards.
    """
    parents = _to_absolute(path).parents
    for source in to_path_list(inputs):
        directory = source
        if not source.exists():
            directory = Path(*takewhile(lambda part: not glob.has_magic(part), source.parts))
            if directory == source:
                continue
        if _to_absolute(directory) in parents:
            return directory
    return None


def matches_file_patterns(path: Source, patterns: Iterable[str], root: Path | None = None) -> bool:
    """Return whether any pattern selects the file at `path`, ignoring letter case.

    A pattern matches the file name with or without its extension, or any trailing part of the path below `root`;
    there, `*` also matches `/`. It may also start with the name of `root`, or spell out the path to `root` one
    component at a time. Directories above `root` match in no other way.

    Args:
        path: The file.
        patterns: Shell-style patterns, or literal names.
        root: The result of `find_input_root`. None stands for the directory that contains the file.
    """
    path = Path(path)
    if root is None or not _to_absolute(path).is_relative_to(_to_absolute(root)):
        root = path.parent
    absolute_root = _to_absolute(root)
    relative_parts = _to_absolute(path).relative_to(absolute_root).parts
    names = [path.stem, *("/".join(relative_parts[index:]) for index in range(len(relative_parts)))]
    root_spellings = [(absolute_root.name,), root.parts, absolute_root.parts]
    if absolute_root.is_relative_to(Path.cwd()):
        root_spellings.append(absolute_root.relative_to(Path.cwd()).parts)

    for pattern in map(Path, patterns):
        if any(_matches_name(name, pattern.as_posix()) for name in names):
            return True
        if any(_matches_from_root(spelling, relative_parts, pattern.parts) for spelling in root_spellings):
            return True
    return False


def _matches_from_root(root_parts: Sequence[str], relative_parts: Sequence[str], pattern_parts: Sequence[str]) -> bool:
    """Match the pattern's leading components to `root_parts` one to one, and its remainder to the rest of the path."""
    remainder = "/".join(pattern_parts[len(root_parts) :])
    return all(map(_matches_name, root_parts, pattern_parts)) and _matches_name("/".join(relative_parts), remainder)


def _matches_name(name: str, pattern: str) -> bool:
    """The literal comparison is for names that contain brackets."""
    return name.lower() == pattern.lower() or fnmatchcase(name.lower(), pattern.lower())


def _to_absolute(path: Source) -> Path:
    """Remove `..` components, but keep symbolic links under the names that the user sees."""
    return Path(os.path.abspath(path))
