"""The field in which a merged file numbers its channels."""

from dataclasses import dataclass

import numpy as np

from lidarseg.core.errors import FileError, UsageError, format_suggestion
from lidarseg.core.progress import logger
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.layout import normalize_field_name

ONE_BASED_VALUES, ZERO_BASED_VALUES = (1, 2, 3), (0, 1, 2)


@dataclass(frozen=True)
class ChannelField:
    name: str
    values: tuple[int, ...] = ()  # those of MIR, NIR and Green; empty until `resolve_values`

    def __post_init__(self) -> None:
        if self.values and not len(set(self.values)) == len(self.values) == len(ONE_BASED_VALUES):
            raise UsageError("--channel-values takes three different numbers: those of MIR, NIR and Green")

    def read_values(self, cloud: Cloud, records: np.ndarray) -> np.ndarray:
        """Return the field's values. In `point_source_id` the last digit counts, unless `values` has larger numbers."""
        name = cloud.layout.find_field(self.name)
        if name is None:
            suggestion = format_suggestion(self.name, cloud.layout.field_names)
            raise FileError(cloud.name, f"has no field '{self.name}'; {suggestion}")
        values = cloud.get_field_values(records, name)
        return values % 10 if name == "point_source_id" and max(self.values, default=0) < 10 else values

    def find_default_values(self, cloud: Cloud) -> set[int]:
        """Return which of the values 0 to 3 occur in `cloud`."""
        occurring_values: set[int] = set()
        for records in cloud.iter_chunks((self.name,)):
            values = self.read_values(cloud, records)
            occurring_values |= {value for value in {*ZERO_BASED_VALUES, *ONE_BASED_VALUES} if (values == value).any()}
        return occurring_values

    def resolve_values(self, cloud_name: str, occurring_values: set[int]) -> "ChannelField":
        """Return the field with `values` set, given the result of `find_default_values` for all files."""
        if self.values:
            return self
        is_scanner_channel = normalize_field_name(self.name) == normalize_field_name("scanner_channel")
        other_values = {1, 2} if is_scanner_channel else {1}
        may_count_from_zero = 0 in occurring_values and 3 not in occurring_values and occurring_values & other_values
        if not may_count_from_zero:
            return ChannelField(self.name, ONE_BASED_VALUES)
        if not is_scanner_channel:
            raise FileError(cloud_name, f"has 0 but no 3 in {self.name}; give --channel-values 0,1,2 or 1,2,3")
        logger.info("scanner_channel counts from 0 here, so 0 is MIR, 1 is NIR and 2 is Green.")
        return ChannelField(self.name, ZERO_BASED_VALUES)

    def read_channels(self, cloud: Cloud, records: np.ndarray) -> np.ndarray:
        """Return each point's channel as uint8: 1 to 3, or 0 for any other value."""
        values = self.read_values(cloud, records)
        channels = np.zeros(len(records), np.uint8)
        for channel, value in enumerate(self.values, 1):
            channels[values == value] = channel
        return channels
