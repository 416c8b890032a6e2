"""Range correction: a return from an extended surface weakens with the square of its distance from the scanner."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidarseg.core.errors import FileError, UsageError
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.conversion import SCAN_ANGLE_STEP_DEGREES

SECONDS_PER_WEEK = 604_800.0
ADJUSTED_TIME_OFFSET_SECONDS = 1e9
MAX_EXTRAPOLATION_SECONDS = 1.0  # by which a point may lie outside the trajectory
GAP_INTERVAL_FACTOR, MIN_GAP_SECONDS = 10, 5.0  # a longer interval between two positions is a gap
MAX_RANGE_METERS = 20_000.0  # beyond any airborne scanner
MAX_SCAN_ANGLE_DEGREES = 80


@dataclass(frozen=True)
class FlyingHeight:
    """A scanner at a constant `altitude`, in meters on the cloud's Z axis."""

    altitude: float
    required_fields = ("scan_angle",)
    range_advice = "--flying-height is in meters"

    def __post_init__(self) -> None:
        if not np.isfinite(self.altitude):
            raise UsageError(f"--flying-height is {self.altitude}, expected the scanner's altitude in meters")

    @property
    def fingerprint(self) -> float:
        return self.altitude

    def compute_ranges(self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray) -> np.ndarray:
        """Return each point's distance from the scanner. `xyz` has shape (3, point_count); all are in meters."""
        if cloud.layout.has_extended_format:
            angles = records["scan_angle"] * SCAN_ANGLE_STEP_DEGREES
        else:
            angles = records["scan_angle_rank"].astype(float)
        angles = angles.clip(-MAX_SCAN_ANGLE_DEGREES, MAX_SCAN_ANGLE_DEGREES)
        return (self.altitude - xyz[2]) / np.cos(np.radians(angles))


@dataclass(frozen=True, eq=False)
class SensorTrajectory:
    """A scanner at `positions`, shape (3, position_count) in the cloud's coordinates, at ascending `times`."""

    times: np.ndarray
    positions: np.ndarray
    required_fields = ("gps_time",)
    range_advice = "the trajectory must be in the cloud's CRS"

    @classmethod
    def from_file(cls, path: Path) -> "SensorTrajectory":
        from lidarseg.io.tabular.trajectory import read_trajectory

        rows = read_trajectory(path)
        columns = rows[np.argsort(rows[:, 0], kind="stable")].T.copy()
        return cls(columns[0], columns[1:])

    @property
    def fingerprint(self) -> list[float]:
        return [self.times.sum(), *self.positions.sum(axis=1)]

    def compute_ranges(self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray) -> np.ndarray:
        """Return each point's distance from the scanner. `xyz` has shape (3, point_count); all are in meters."""
        times, system = self._convert_times(cloud, records), cloud.coordinate_system
        if not system.horizontal:
            raise FileError(cloud.name, "is in degrees; reproject it and its trajectory for range correction")
        squared_ranges = np.zeros(len(records))
        for axis, meters_per_unit in enumerate((system.horizontal, system.horizontal, system.vertical)):
            squared_ranges += (np.interp(times, self.times, self.positions[axis]) * meters_per_unit - xyz[axis]) ** 2
        return np.sqrt(squared_ranges)

    def _convert_times(self, cloud: Cloud, records: np.ndarray) -> np.ndarray:
        """Return the points' times as the trajectory counts them: as stored, as adjusted standard time, or by week."""
        if "gps_time" not in cloud.layout.standard_format.dimension_names:
            raise FileError(cloud.name, "has no GPS time to find it on the trajectory; use --flying-height")
        stored_times, time_offset = records["gps_time"], cloud.layout.gps_time_offset
        if self._covers_times(stored_times):
            return stored_times
        if time_offset is not None:
            adjusted_times = stored_times + (time_offset - ADJUSTED_TIME_OFFSET_SECONDS)
            for times in ((stored_times + time_offset) % SECONDS_PER_WEEK, adjusted_times):
                if self._covers_times(times):
                    return times
        time_range = f"{self.times[0]:.1f} to {self.times[-1]:.1f}"
        raise FileError(cloud.name, f"has GPS times outside the trajectory's {time_range}, or in a gap of it")

    def _covers_times(self, times: np.ndarray) -> bool:
        next_indices = np.searchsorted(self.times, times).clip(max=len(self.times) - 1)
        since_previous = times - self.times[(next_indices - 1).clip(0)]
        until_next = self.times[next_indices] - times
        median_interval = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0
        max_interval = max(GAP_INTERVAL_FACTOR * median_interval, MIN_GAP_SECONDS)
        is_near_position = np.minimum(np.abs(since_previous), np.abs(until_next)) <= MAX_EXTRAPOLATION_SECONDS
        is_between = (since_previous > 0) & (until_next > 0) & (since_previous + until_next <= max_interval)
        return bool(np.all(is_near_position | is_between))


SensorPosition = FlyingHeight | SensorTrajectory


def compute_median_range(sensor: SensorPosition, cloud: Cloud, records: np.ndarray) -> float:
    """Return the median range of `records` in meters, or refuse one that no scanner can have."""
    median = float(np.median(sensor.compute_ranges(cloud, records, cloud.get_xyz_meters(records))))
    if median <= 0:
        raise FileError(cloud.name, "lies above --flying-height, which is the scanner's altitude on the cloud's Z axis")
    if not median < MAX_RANGE_METERS:
        raise FileError(cloud.name, f"lies {median / 1000:,.0f} km from the scanner; {sensor.range_advice}")
    return median


def correct_intensity(
    sensor: SensorPosition | None, cloud: Cloud, records: np.ndarray, xyz: np.ndarray, reference_range: float
) -> np.ndarray:
    """Return the intensities as at `reference_range` meters, or as stored if there is no `sensor`."""
    if sensor is None:
        return records["intensity"]
    return records["intensity"] * (sensor.compute_ranges(cloud, records, xyz) / reference_range) ** 2
