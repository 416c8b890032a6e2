"""The offsets between the strips of an area, and the refusal of strips that cannot be aligned."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.fusion.channel_names import CHANNEL_LABELS
from lidarseg.fusion.registration import ReferenceSurface
from lidarseg.fusion.sampling import SLOT_METERS, StripSample
from lidarseg.io.strips import Strip

CHANNEL_ORDER = (2, 1, 3)  # NIR and MIR come first: Green misses much foliage, so it is a poor reference
# Smaller offsets are only reported. They are normal in a calibrated survey, and small against the search radius.
MIN_HORIZONTAL_OFFSET_METERS, MIN_VERTICAL_OFFSET_METERS = 0.4, 0.2


class AlignmentError(LidarsegError):
    """A strip does not fit the others."""

    def __init__(self, strip: Strip, message: str) -> None:
        super().__init__(message)
        self.strip = strip


def align_strips(samples: Sequence[StripSample], max_offset_meters: float) -> list[Strip]:
    """Return the strips of `samples` with their offsets from the majority of the area.

    Raises:
        AlignmentError: A strip's surfaces differ from the others', or its offset exceeds `max_offset_meters`.
    """
    offsets = _register_strips(samples)
    if offsets:
        origin = _select_origin(samples, offsets)
        offsets = {index: offset - origin for index, offset in offsets.items()}
    strips = []
    for index, sample in enumerate(samples):
        offset = offsets.get(index, _get_channel_offset(samples, offsets, sample.strip.channel))
        if offset is None:
            strips.append(sample.strip)
            continue
        is_large = np.hypot(*offset[:2]) > MIN_HORIZONTAL_OFFSET_METERS or abs(offset[2]) > MIN_VERTICAL_OFFSET_METERS
        rounded = tuple((offset.round(2) + 0.0).tolist())  # adding zero removes negative zeros
        strips.append(replace(sample.strip, offset_m=rounded, offset_applied=bool(is_large)))
    if offsets:
        _validate_offset(strips[max(offsets, key=lambda index: np.linalg.norm(offsets[index]))], max_offset_meters)
    return strips


def _register_strips(samples: Sequence[StripSample]) -> dict[int, np.ndarray]:
    """Align each strip with those before it. Returns the measurable offsets, by index in `samples`."""
    max_x = max((sample.xyz[:, 0].max(initial=0) for sample in samples), default=0)
    reference = ReferenceSurface(int(max_x // SLOT_METERS) + 1)
    offsets: dict[int, np.ndarray] = {}
    first_index = None
    for channel in CHANNEL_ORDER:
        pending = [index for index, sample in enumerate(samples) if sample.strip.channel == channel and len(sample.xyz)]
        while pending:
            index = max(pending, key=lambda i: (reference.count_overlap(samples[i].xyz), len(samples[i].xyz)))
            pending.remove(index)
            xyz = samples[index].xyz
            if first_index is None:
                first_index = index
            elif (offset := reference.estimate_offset(xyz)) is not None:
                offsets.setdefault(first_index, np.zeros(3))
                offsets[index], xyz = offset, xyz - offset
            elif (offset := _get_channel_offset(samples, offsets, channel)) is not None:
                xyz = xyz - offset
            if fraction := reference.measure_mismatch(xyz):
                raise AlignmentError(
                    samples[index].strip,
                    f"{describe_strip(samples[index].strip)} cannot be aligned with the rest: {fraction:.0%} of its "
                    "points stand above their surfaces; check its CRS, its heights and its date, or add --no-align",
                )
            reference.add_points(xyz)
    return offsets


def _get_channel_offset(
    samples: Sequence[StripSample], offsets: dict[int, np.ndarray], channel: int
) -> np.ndarray | None:
    """Return the offset of a channel's largest measured strip, which its unmeasurable strips are assumed to share."""
    indices = [index for index in offsets if samples[index].strip.channel == channel]
    return offsets[max(indices, key=lambda index: len(samples[index].xyz))] if indices else None


def _select_origin(samples: Sequence[StripSample], offsets: dict[int, np.ndarray]) -> np.ndarray:
    """Return the offset that is nearest to all others, with equal weight for each channel. Ties go to the first."""
    positions = np.array(list(offsets.values()))
    channels = np.array([samples[index].strip.channel for index in offsets])
    counts = np.array([len(samples[index].xyz) for index in offsets])
    weights = counts / np.bincount(channels, counts)[channels]
    total_distances = np.linalg.norm(positions[:, None] - positions, axis=2) @ weights
    is_near_best = total_distances <= total_distances.min() + MIN_VERTICAL_OFFSET_METERS / 2
    return positions[is_near_best.argmax()]


def _validate_offset(strip: Strip, max_offset_meters: float) -> None:
    length = float(np.linalg.norm(strip.offset_m or 0))
    if length > max_offset_meters:
        raise AlignmentError(
            strip,
            f"{describe_offset(strip)}, which exceeds --max-offset {max_offset_meters:g}; correct its coordinates or "
            f"heights, or add --max-offset {np.ceil(length + 1):g} to fuse it as it is",
        )


def describe_strip(strip: Strip) -> str:
    """Return a strip's name for messages."""
    label = CHANNEL_LABELS[strip.channel]
    identifiers = [f"point source {strip.point_source_id}"] if strip.point_source_id else []
    if any(strip.gps_time):
        identifiers.append(f"GPS time {strip.gps_time[0]:.0f}")
    return f"{label} ({', '.join(identifiers)})" if identifiers else label


def describe_offset(strip: Strip) -> str:
    """Return a sentence, without its period, that states a measured strip's offset."""
    x, y, z = strip.offset_m or (0, 0, 0)
    return f"{describe_strip(strip)} is offset from the rest by {x:+.2f}, {y:+.2f}, {z:+.2f} m in x, y, z"
