"""Pair predicted files with their ground truth files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lidarseg.core.errors import FileError
from lidarseg.core.progress import logger
from lidarseg.io.discovery import get_output_name


def pair_files(predicted_paths: Sequence[Path], truth_paths: Sequence[Path], allow_unpaired: bool) -> dict[Path, Path]:
    """Return the ground truth of each predicted path: the file of that name, ignoring case and extension.

    Two single files are paired whatever their names. With `allow_unpaired`, one pair is enough.
    """
    if len(predicted_paths) == len(truth_paths) == 1:
        return {predicted_paths[0]: truth_paths[0]}
    truth_by_stem = defaultdict(list)
    for path in truth_paths:
        truth_by_stem[_get_stem(path)].append(path)

    pairs = {}
    for path in predicted_paths:
        candidates = truth_by_stem[_get_stem(path)]
        candidates = [candidate for candidate in candidates if candidate.name == path.name] or candidates
        if len(candidates) > 1:
            raise FileError(path, "several truth files have this name")
        if candidates:
            pairs[path] = candidates[0]
        elif not allow_unpaired:
            raise FileError(path, "no truth files have this name")
    if not pairs:
        raise FileError(predicted_paths[0], "no truth files have this name")

    if unused_count := len(truth_paths) - len(set(pairs.values())):
        logger.warning(f"{unused_count} of the {len(truth_paths)} truth files have no prediction, and are not scored.")
    if unpaired_count := len(predicted_paths) - len(pairs):
        logger.warning(f"{unpaired_count} of the {len(predicted_paths)} files have no truth, and are not scored.")
    return pairs


def _get_stem(path: Path) -> str:
    return Path(get_output_name(path)).stem.lower()
