"""Positions in results, which are given in the coordinates of the cloud's file."""

import numpy as np

from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.vector_layers import convert_xy_from_meters

LINEAR_DECIMALS, ANGULAR_DECIMALS = 2, 7  # both about a centimeter


def describe_location(coordinate_system: CoordinateSystem, x: float, y: float) -> dict[str, float]:
    """Convert a position in meters to the JSON keys `x` and `y`."""
    [[file_x, file_y]] = convert_xy_from_meters(np.array([[x, y]]), coordinate_system).tolist()
    decimals = LINEAR_DECIMALS if coordinate_system.horizontal else ANGULAR_DECIMALS
    return {"x": round(file_x, decimals), "y": round(file_y, decimals)}
