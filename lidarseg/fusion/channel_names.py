"""Channel markers in file and directory names, such as `_c1`, `Channel_2`, `green` or `532nm`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lidarseg.io.discovery import get_output_name
from lidarseg.schema.features import CHANNEL_NAMES

CHANNEL_LABELS = {1: "MIR", 2: "NIR", 3: "Green"}
NAME_SEPARATORS = " _-."
DEFAULT_OUTPUT_STEM = "fused"
_MARKER_PATTERN = re.compile(
    r"(?<![a-z])(?:c|ch|chan|channel)[ _-]?0?(?P<number>[123])(?![0-9])"
    r"|(?<![a-z])(?P<word>mir|nir|green)(?![a-z])"
    r"|(?<![0-9])(?P<wavelength>1550|1064|532) ?nm",
    re.IGNORECASE,
)
_CHANNEL_BY_TOKEN = {"1": 1, "2": 2, "3": 3, "1550": 1, "1064": 2, "532": 3} | {
    name: channel for channel, name in CHANNEL_NAMES.items()
}


@dataclass(frozen=True)
class ChannelMarker:
    channel: int
    is_word: bool  # a word such as "green" is weak evidence, since sites have such names too
    component_index: int
    start: int
    end: int


MarkerSelector = Callable[[list[ChannelMarker]], list[ChannelMarker]]


def find_markers(components: Sequence[str]) -> list[ChannelMarker]:
    """Return the markers in a path's components, by rising priority: words before numbers, and then left to right."""
    markers = [
        ChannelMarker(_CHANNEL_BY_TOKEN[match[match.lastindex or 0].lower()], bool(match["word"]), index, *match.span())
        for index, component in enumerate(components)
        for match in _MARKER_PATTERN.finditer(component)
    ]
    return sorted(markers, key=lambda marker: not marker.is_word)


def find_channel(components: Sequence[str]) -> int | None:
    """Return the channel that a path's components name, if any."""
    markers = find_markers(components)
    return markers[-1].channel if markers else None


def split_components(path: Path, root: Path) -> list[str]:
    """Return the directory names of `path` below `root`, followed by the stem of its output name."""
    return [*path.relative_to(root).parts[:-1], Path(get_output_name(path)).stem]


def select_decisive_marker(markers: list[ChannelMarker]) -> list[ChannelMarker]:
    return markers[-1:]


def select_numeric_markers(markers: list[ChannelMarker]) -> list[ChannelMarker]:
    return [marker for marker in markers if not marker.is_word] or markers[-1:]


def select_all_markers(markers: list[ChannelMarker]) -> list[ChannelMarker]:
    return markers


def derive_area_name(path: Path, root: Path, select_removed: MarkerSelector | None) -> str:
    """Return the file name of the output for `path`: its components below `root`, less the selected markers."""
    components = split_components(path, root)
    removed_markers = select_removed(find_markers(components)) if select_removed else []
    for marker in sorted(removed_markers, key=lambda marker: -marker.start):
        component = components[marker.component_index]
        prefix, suffix = component[: marker.start], component[marker.end :]
        remainder = prefix.rstrip(NAME_SEPARATORS) + suffix if prefix else suffix.lstrip(NAME_SEPARATORS)
        components[marker.component_index] = remainder
    stem = "_".join(filter(None, components)) or DEFAULT_OUTPUT_STEM
    return stem + Path(get_output_name(path)).suffix
