"""Which input file holds which channel of which output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lidarseg.core.errors import FileError, UsageError
from lidarseg.core.progress import logger
from lidarseg.fusion.channel_names import (
    CHANNEL_LABELS,
    DEFAULT_OUTPUT_STEM,
    derive_area_name,
    find_channel,
    find_markers,
    select_all_markers,
    select_decisive_marker,
    select_numeric_markers,
    split_components,
)
from lidarseg.io.discovery import find_clouds, get_output_name, is_batch
from lidarseg.io.formats import LAS_SUFFIXES, PIPE_PATH

MERGED = 0  # in place of a channel: the file holds several, and a field tells them apart
DEFAULT_OUTPUT_NAME = f"{DEFAULT_OUTPUT_STEM}.laz"


class ChannelPath(NamedTuple):
    channel: int
    path: Path


@dataclass(frozen=True)
class Delivery:
    areas: dict[str, list[ChannelPath]]  # the inputs of each output, by the output's file name
    is_batch: bool = False  # whether the output is a directory
    unassigned_paths: list[Path] = field(default_factory=list)  # their names have no channel


def assign_channels(
    inputs: Sequence[Path], channel_sources: Mapping[int, Sequence[Path]], is_merged: bool, output: Path
) -> Delivery:
    """Assign the inputs of `fuse` to channels and outputs.

    Args:
        inputs: The positional inputs: files, patterns or one directory.
        channel_sources: The values of `--mir`, `--nir` and `--green`, by channel.
        is_merged: Whether `--channel-from` was given.
        output: The output file or directory.
    """
    if any(channel_sources.values()):
        if inputs or is_merged:
            raise UsageError("--mir, --nir and --green cannot be mixed with other inputs or --channel-from")
        return Delivery({DEFAULT_OUTPUT_NAME: _assign_by_option(channel_sources)})
    is_single_output = output == PIPE_PATH or (output.suffix.lower() in LAS_SUFFIXES and not output.is_dir())
    if len(inputs) == 1 and inputs[0].is_dir():
        areas, unassigned_paths = _assign_directory(inputs[0], is_merged, output)
        if is_single_output:
            areas = {DEFAULT_OUTPUT_NAME: sorted(entry for entries in areas.values() for entry in entries)}
        return Delivery(areas, not is_single_output, unassigned_paths)
    paths = [path for source in inputs for path in find_clouds(source)]
    if not is_merged:
        entries = _assign_listed_files(paths)
        first_path = entries[0].path
        return Delivery({derive_area_name(first_path, first_path.parent, select_decisive_marker): entries})
    if not paths:
        raise UsageError("no input was given")
    if is_single_output or not is_batch(inputs):
        return Delivery({get_output_name(paths[0]): [ChannelPath(MERGED, path) for path in paths]})
    areas = {get_output_name(path): [ChannelPath(MERGED, path)] for path in paths}
    if len(areas) < len(paths):
        raise UsageError("give merged files with different names, or a directory")
    return Delivery(areas, is_batch=True)


def _assign_by_option(channel_sources: Mapping[int, Sequence[Path]]) -> list[ChannelPath]:
    entries = []
    for channel, sources in channel_sources.items():
        for path in find_clouds(sources, recursive=True) if sources else ():
            if find_channel([path.stem]) not in (None, channel):
                logger.warning(
                    f"{path} is used as {CHANNEL_LABELS[channel]}, although its name suggests another channel."
                )
            entries.append(ChannelPath(channel, path))
    return entries


def _assign_listed_files(paths: Sequence[Path]) -> list[ChannelPath]:
    """Files are MIR, NIR and Green in the given order, unless their names say otherwise."""
    directory_names = [path.absolute().parent.name for path in paths]
    if len(set(directory_names)) == 1:  # a shared directory tells no channel from another
        directory_names = [""] * len(paths)
    markers = [find_markers([name, path.stem]) for name, path in zip(directory_names, paths)]
    named_channels = [path_markers[-1].channel for path_markers in markers if path_markers]
    are_all_named = len(named_channels) == len(paths)
    if are_all_named and len(set(named_channels)) > 1:
        entries = sorted(map(ChannelPath, named_channels, paths), key=lambda entry: entry.channel)
        if named_channels != list(CHANNEL_LABELS):
            listing = ", ".join(f"{CHANNEL_LABELS[channel]} {path.name}" for channel, path in entries)
            logger.info(f"Channels by their names: {listing}.")
        return entries
    if len(paths) != len(CHANNEL_LABELS):
        raise UsageError(
            "give three files (MIR, NIR, Green), any two with --mir, --nir and --green, or one with --channel-from"
        )
    entries = list(map(ChannelPath, CHANNEL_LABELS, paths))
    for (channel, path), path_markers in zip(entries, markers):
        marker = path_markers[-1] if path_markers else None
        # A word that all names share is the site's. A shared number means three flight lines of one channel.
        if marker and marker.channel != channel and not (are_all_named and marker.is_word):
            raise FileError(
                path,
                f"is named like {CHANNEL_LABELS[marker.channel]} but given as {CHANNEL_LABELS[channel]}; "
                "use --mir, --nir and --green",
            )
    return entries


def _assign_directory(
    directory: Path, is_merged: bool, output: Path
) -> tuple[dict[str, list[ChannelPath]], list[Path]]:
    """Return the areas below `directory` by output name, and the files whose names have no channel."""
    paths = find_clouds(directory, recursive=True)
    if output.is_dir() and directory.resolve() in output.resolve().parents:  # earlier outputs are not inputs
        paths = [path for path in paths if output.resolve() not in path.resolve().parents]
    channels = {path: find_channel(split_components(path, directory)) for path in paths}
    areas = _group_by_area([ChannelPath(channel, path) for path, channel in channels.items() if channel], directory)
    unassigned_paths = [path for path in paths if not channels[path]]
    if is_merged:  # a file that pairs with no other channel is a merged one, even if its name has a marker
        areas = {name: entries for name, entries in areas.items() if _count_channels(entries) > 1}
        paired_paths = {entry.path for entries in areas.values() for entry in entries}
        for path in paths:
            if path not in paired_paths:
                areas.setdefault(derive_area_name(path, directory, None), []).append(ChannelPath(MERGED, path))
        unassigned_paths = []
    if not areas:
        raise FileError(
            directory, "has no channel in any file or directory name, such as _c1; for merged files, add --channel-from"
        )
    return dict(sorted(areas.items())), unassigned_paths


def _group_by_area(entries: Sequence[ChannelPath], root: Path) -> dict[str, list[ChannelPath]]:
    """A site may be called "Green Park" or "C2", so remove only as many markers as it takes to pair the files."""
    groupings = []
    for select_removed in (select_decisive_marker, select_numeric_markers, select_all_markers):
        areas: dict[str, list[ChannelPath]] = {}
        first_spellings: dict[str, str] = {}
        for entry in sorted(entries):
            name = derive_area_name(entry.path, root, select_removed)
            name = first_spellings.setdefault(Path(name).stem.lower(), name)
            areas.setdefault(name, []).append(entry)
        groupings.append(areas)
    return min(groupings, key=_count_missing_channels)


def _count_channels(entries: Sequence[ChannelPath]) -> int:
    return len({entry.channel for entry in entries})


def _count_missing_channels(areas: Mapping[str, Sequence[ChannelPath]]) -> int:
    return sum(len(CHANNEL_LABELS) - _count_channels(entries) for entries in areas.values())
