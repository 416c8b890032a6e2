"""Strips, and what a fused file records about them. A strip is the points of one channel in one flight line.

A flight line is a run of GPS time within one point source ID. Deliveries often lack one of the two, but rarely both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lidarseg.core.errors import FileError, LidarsegError
from lidarseg.core.progress import logger
from lidarseg.core.validation import build_dataclass, require_condition
from lidarseg.io.cloud import Cloud

FUSION_KEY = "fusion"  # in the provenance record
MIN_LINE_GAP_SECONDS = 30.0  # an aircraft takes longer to turn
TIME_PADDING_SECONDS = MIN_LINE_GAP_SECONDS / 2 - 1  # a strip's time range is known only from a sample
STRIP_KEY_FIELDS = ("point_source_id", "gps_time")
SOURCE_ID_COUNT = 1 << 16
MAX_TIME_SECONDS = 4e9  # in magnitude; with it, a strip key resolves half a second in float64
KEY_STEP = 2.5 * MAX_TIME_SECONDS


@dataclass(frozen=True)
class Strip:
    """The corrections of one strip. The attribute names are keys of the provenance record and of the JSON summary.

    A strip with no `point_source_id` stands for all points of its channel that are in no other strip.
    """

    channel: int
    point_source_id: int | None = None
    gps_time: tuple[float, ...] = ()  # the first and the last, as `get_standard_times` returns them
    offset_m: tuple[float, ...] | None = None  # x, y and z relative to the other strips; None if not measurable
    offset_applied: bool = False  # whether `offset_m` is subtracted to look up neighbors
    gain: float = 1.0  # by which intensities are multiplied before they enter the bands

    def __post_init__(self) -> None:
        has_time_range = self.point_source_id is None or len(self.gps_time) == 2
        has_offset = not self.offset_applied or len(self.offset_m or ()) == 3
        require_condition(has_time_range and has_offset, f"a strip of channel {self.channel} is incomplete")

    @property
    def is_corrected(self) -> bool:
        return self.offset_applied or self.gain != 1


@dataclass(frozen=True)
class FusionRecord:
    """What `fuse` did to a file's bands. `strips` is empty if no strip was corrected."""

    leveled_intensity: bool = False
    strips: tuple[Strip, ...] = ()


def get_standard_times(cloud: Cloud, records: np.ndarray) -> np.ndarray:
    """Return standard GPS times, or seconds of the week if the file has those, or zeros if it has no times."""
    if "gps_time" not in cloud.layout.standard_format.dimension_names:
        return np.zeros(len(records))
    times = np.nan_to_num(records["gps_time"]) + (cloud.layout.gps_time_offset or 0)
    return times.clip(-MAX_TIME_SECONDS, MAX_TIME_SECONDS)


def compute_strip_keys(channels: np.ndarray, source_ids: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return one float64 per point that orders by channel, then by source ID, then by time in seconds."""
    return (channels.astype(np.int64) * SOURCE_ID_COUNT + source_ids) * KEY_STEP + times


def locate_strips(strips: Sequence[Strip], cloud: Cloud, records: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Return each point's index in `strips`, or -1 for a point in none. `channels` has the points' channels."""
    indices = np.full(len(records), -1)
    for index, strip in enumerate(strips):
        if strip.point_source_id is None:
            indices[channels == strip.channel] = index
    line_indices = np.flatnonzero([strip.point_source_id is not None for strip in strips])
    if len(line_indices):
        lines = [strips[index] for index in line_indices.tolist()]
        key_ranges = compute_strip_keys(
            np.array([[line.channel] for line in lines]),
            np.array([[line.point_source_id] for line in lines]),
            np.array([line.gps_time for line in lines]) + np.array([-TIME_PADDING_SECONDS, TIME_PADDING_SECONDS]),
        )
        order = np.argsort(key_ranges[:, 0])
        keys = compute_strip_keys(channels, records["point_source_id"], get_standard_times(cloud, records))
        edge_counts = np.searchsorted(key_ranges[order].ravel(), keys)
        is_inside = edge_counts % 2 == 1
        indices[is_inside] = line_indices[order][edge_counts[is_inside] // 2]
    return indices


def get_applied_offsets(strips: Sequence[Strip], strip_indices: np.ndarray) -> np.ndarray:
    """Return the offset in meters to subtract from each point, shape (3, point_count). Index -1 has none."""
    offsets = [strip.offset_m if strip.offset_applied else (0.0, 0.0, 0.0) for strip in strips]
    return np.array([*offsets, (0.0, 0.0, 0.0)]).T[:, strip_indices]


def read_fusion_record(cloud: Cloud) -> FusionRecord | None:
    """Return the record of a fused cloud. None if it has none: it is not fused, or another tool dropped the record."""
    if not (cloud.layout.is_fused and cloud.layout.provenance):
        return None
    try:
        return build_dataclass(FusionRecord, cloud.layout.provenance.get(FUSION_KEY, {}), FUSION_KEY)
    except LidarsegError as error:
        raise FileError(cloud.name, f"has a damaged fusion record: {error}; fuse it again") from None


def list_alignment_fields(cloud: Cloud) -> tuple[str, ...]:
    """Return the fields, besides the coordinates, that `get_aligned_xyz_meters` reads."""
    return ("channel", *STRIP_KEY_FIELDS) if _list_offset_strips(cloud) else ()


def get_aligned_xyz_meters(cloud: Cloud, records: np.ndarray) -> np.ndarray:
    """Return `cloud.get_xyz_meters(records)` less the offsets that `fuse` found, so that a model sees one surface."""
    xyz = cloud.get_xyz_meters(records)
    if strips := _list_offset_strips(cloud):
        channels = cloud.get_field_values(records, "channel")
        return xyz - get_applied_offsets(strips, locate_strips(strips, cloud, records, channels))
    return xyz


def _list_offset_strips(cloud: Cloud) -> tuple[Strip, ...]:
    """Return all recorded strips if any has an applied offset, and otherwise none."""
    record = read_fusion_record(cloud)
    if record and any(strip.offset_applied for strip in record.strips) and "channel" in cloud.layout.field_names:
        return record.strips
    return ()


def is_intensity_leveled(cloud: Cloud) -> bool:
    """Return whether `cloud` was fused with `--level-intensity`."""
    record = read_fusion_record(cloud)
    return record is not None and record.leveled_intensity


def require_leveled_intensity(cloud: Cloud) -> None:
    """Refuse a fused cloud that was not leveled, for a model that was trained on leveled ones."""
    record = read_fusion_record(cloud)
    if record is None and cloud.layout.is_fused:
        logger.warning(f"{cloud.name} has no fusion record; the model expects it to be fused with --level-intensity.")
    elif record is not None and not record.leveled_intensity:
        raise FileError(
            cloud.name,
            "was fused without --level-intensity, but the model was trained on leveled files; "
            "fuse it again with --level-intensity",
        )
