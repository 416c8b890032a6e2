"""The batch item of `fuse`, and the settings that all items share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarseg.fusion.assignment import MERGED
from lidarseg.fusion.channel_field import ChannelField
from lidarseg.fusion.interpolation import CHANNEL_COUNT, Interpolation
from lidarseg.fusion.leveling import StripRatio
from lidarseg.fusion.range_correction import SensorPosition
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.layer_copy import can_copy_layers
from lidarseg.io.las.reader import LasFile
from lidarseg.io.strips import STRIP_KEY_FIELDS, Strip
from lidarseg.tiling.adjacency import FOOTPRINT_FIELDS, TileFootprint

MIN_OVERLAP_TEST_POINTS = 50  # a channel with fewer may miss the other channels by chance


@dataclass(frozen=True)
class FusionContext:
    interpolation: Interpolation
    sensor: SensorPosition | None = None  # for range correction
    max_offset_meters: float | None = None  # None turns alignment off
    level_intensity: bool = False
    false_color: bool = False
    # Known after the scan:
    reference_range: float = 1.0  # meters
    white_levels: tuple[float, ...] = ()  # for false color: each band's value at full brightness

    @property
    def input_fields(self) -> tuple[str, ...]:
        """The fields that fusion reads, besides X, Y, the returns and a merged file's channel field."""
        sensor_fields = self.sensor.required_fields if self.sensor else ()
        return ("Z", "intensity", "classification", "withheld", *FOOTPRINT_FIELDS, *STRIP_KEY_FIELDS, *sensor_fields)


class ChannelCloud(NamedTuple):
    channel: int  # or MERGED
    cloud: LasFile


@dataclass(eq=False)
class FusionArea:
    """The files that become one output. The scan fills in the attributes that have defaults."""

    name: str
    output: Path
    inputs: list[ChannelCloud]
    channel_field: ChannelField | None
    context: FusionContext
    tile: TileFootprint = field(init=False)
    digest: str = ""
    channel_field_values: set[int] = field(default_factory=set)  # those from 0 to 3 that occur in merged files
    point_counts: np.ndarray = field(default_factory=lambda: np.zeros(CHANNEL_COUNT + 1, np.int64))  # 0 is unknown
    output_channels: tuple[int, ...] = ()  # those that get a band field
    bounds: np.ndarray = field(default_factory=lambda: np.zeros((2, 3)))  # minima and maxima, in the files' units
    median_ranges: list[float] = field(default_factory=list)  # meters; one for each chunk
    bright_intensities: dict[int, list[float]] = field(default_factory=dict)  # by channel; one for each chunk
    strips: list[Strip] = field(default_factory=list)
    strip_ratios: list[StripRatio] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tile = TileFootprint(self.clouds[0])

    @property
    def clouds(self) -> list[LasFile]:
        return [cloud for _, cloud in self.inputs]

    @property
    def is_merged(self) -> bool:
        return any(channel == MERGED for channel, _ in self.inputs)

    @property
    def corrected_strips(self) -> list[Strip]:
        """All strips if any has an applied offset or a gain, and otherwise none."""
        return self.strips if any(strip.is_corrected for strip in self.strips) else []

    @property
    def input_fields(self) -> tuple[str, ...]:
        return (*self.context.input_fields, *([self.channel_field.name] if self.channel_field else []))

    @property
    def cached_fields(self) -> tuple[str, ...] | None:
        """The fields to decode in advance: all, unless the output can probably copy the others' LAZ layers."""
        can_copy = all(can_copy_layers(cloud, self.output) for cloud in self.clouds) and not self.context.false_color
        return self.input_fields if can_copy else None

    def get_channel_name(self, channel: int) -> str:
        """Return the name of a channel's file for messages, or the area's name if the channel has no single file."""
        names = [cloud.name for own_channel, cloud in self.inputs if own_channel == channel]
        return names[0] if len(names) == 1 else self.name

    def read_channels(self, cloud: Cloud, records: np.ndarray) -> np.ndarray:
        """Return the channel of each record of one of `clouds`, as uint8: 1 to 3, or 0 if unknown."""
        channel = next(channel for channel, own_cloud in self.inputs if own_cloud is cloud)
        if channel == MERGED and self.channel_field:
            return self.channel_field.read_channels(cloud, records)
        return np.full(len(records), channel, np.uint8)
