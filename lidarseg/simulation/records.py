"""Conversion of simulated echoes to LAS point records."""

import numpy as np

from lidarseg.io.las.conversion import SCAN_ANGLE_STEP_DEGREES
from lidarseg.io.las.layout import LasLayout

START_TIME_SECONDS = 3e5  # of the GPS week
PULSE_INTERVAL_SECONDS = 1e-5
LINE_INTERVAL_SECONDS = 300.0
SOURCE_IDS_PER_AREA = 10
MAX_RETURN_NUMBER, MAX_INTENSITY = 15, 65535


def build_point_records(echoes: np.ndarray, layout: LasLayout, area_index: int = 0) -> np.ndarray:
    """Return `echoes` (`ECHO_DTYPE`, in pulse order) as records of `layout`, which has point format 6.

    Coordinates are relative to the layout's offset. `area_index` makes the flight lines' source IDs distinct.
    """
    records = np.zeros(len(echoes), layout.dtype)
    records["X"], records["Y"], records["Z"] = np.rint(echoes["xyz"] / layout.header["scale"]).T
    _, first_indices, pulse_indices, return_counts = np.unique(
        echoes["pulse"], return_index=True, return_inverse=True, return_counts=True
    )
    return_numbers = np.arange(len(echoes)) - first_indices[pulse_indices] + 1
    lines = echoes["line"]
    fields = {
        "classification": echoes["code"],
        "intensity": echoes["strength"].clip(1, MAX_INTENSITY).round(),
        "return_number": np.minimum(return_numbers, MAX_RETURN_NUMBER).astype(np.uint8),
        "number_of_returns": np.minimum(return_counts[pulse_indices], MAX_RETURN_NUMBER).astype(np.uint8),
        "gps_time": START_TIME_SECONDS + lines * LINE_INTERVAL_SECONDS + echoes["pulse"] * PULSE_INTERVAL_SECONDS,
        "point_source_id": np.where(lines > 0, area_index * SOURCE_IDS_PER_AREA + lines, 0),
        "scan_angle": np.rint(echoes["angle"] / SCAN_ANGLE_STEP_DEGREES),
    }
    for name, values in fields.items():
        layout.get_stored_field(records, name)[:] = values
    return records
