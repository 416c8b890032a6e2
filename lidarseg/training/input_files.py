"""The division of `--data` into training, validation and test files."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lidarseg.core.errors import FileError, UsageError
from lidarseg.core.patterns import Source, find_input_root, matches_file_patterns, to_path_list
from lidarseg.io.discovery import find_clouds, get_output_name
from lidarseg.training.settings import TrainingSettings


@dataclass(frozen=True)
class InputFiles:
    sources: list[Path]  # the files, directories and patterns as given; patterns never match directories above them
    training_paths: list[Path]  # with the validation files
    validation_paths: list[Path]  # those that `--val` selects
    test_paths: list[Path]


def find_input_files(
    data: Source | Iterable[Source], settings: TrainingSettings, excluded_names: Sequence[str] = ()
) -> InputFiles:
    """Find the clouds in `data`, recursively and without the files of `excluded_names`, and apply `val` and `test`.

    A pattern that matches none of those clouds is taken as one more input.
    """
    sources = to_path_list(data)
    paths = [path for path in find_clouds(sources, recursive=True) if path.name not in excluded_names]
    selected_paths: dict[str, set[Path]] = {}
    for pattern in (*settings.val, *settings.test):
        matches = [path for path in paths if matches_file_patterns(path, [pattern], find_input_root(path, sources))]
        if not matches:
            matches = _find_additional_clouds(pattern, sources)
            paths = find_clouds([*paths, *matches])
        selected_paths[pattern] = {path.resolve() for path in matches}

    def select_paths(patterns: Sequence[str]) -> list[Path]:
        return [path for path in paths if any(path.resolve() in selected_paths[pattern] for pattern in patterns)]

    validation_paths, test_paths = select_paths(settings.val), select_paths(settings.test)
    for path in test_paths:
        if path in validation_paths:
            raise UsageError(f"{path}: matches both --val and --test")
    test_names = {Path(get_output_name(path)).stem.lower() for path in test_paths}
    if len(test_names) < len(test_paths):
        raise UsageError("two of the --test files have the same name; rename one")
    return InputFiles(sources, [path for path in paths if path not in test_paths], validation_paths, test_paths)


def _find_additional_clouds(pattern: str, sources: Sequence[Path]) -> list[Path]:
    """Expand `pattern` in the working directory, where it must not select `sources` by a directory at or above them."""
    if Path(pattern).exists():
        return find_clouds(pattern)
    matches = [Path(match) for match in sorted(glob.glob(pattern))]
    paths = [path for path in matches if not any(source.resolve().is_relative_to(path.resolve()) for source in sources)]
    if not paths:
        raise FileError(pattern, "matches no file")
    return find_clouds(paths)
