"""The scale and offset with which the floating-point coordinates of a PDAL point view are stored in LAS."""

from collections.abc import Sequence

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.quantization import MAX_ABSOLUTE_COORDINATE, ScaleAndOffset, fit_scale_and_offset, fits_int32
from lidarseg.io.units import DEGREES
from lidarseg.io.view_fields import COORDINATE_DIMENSIONS

DEFAULT_SCALE, DEGREE_SCALE = 0.001, 1e-8
DECIMAL_SCALES = tuple(float(f"1e-{digits}") for digits in range(2, 10))
USUAL_SCALES = (0.01, 0.001, 0.0001)
# LAS without a CRS is taken for degrees if its X and Y are in their range and its scale is finer than these.
LOCAL_SCALES = (*USUAL_SCALES, 2e-5)
MAX_DEGREES, MAX_DEGREE_EXTENT = 360, 1
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-12, 1e-15  # of float64 arithmetic
SAMPLE_SIZE = 64  # values that are tested before all of them


def choose_view_scales(
    view: np.ndarray,
    origins: Sequence[LasLayout],
    source_system: CoordinateSystem,
    target_system: CoordinateSystem,
    is_exact: bool,
    is_metric: bool,
) -> list[ScaleAndOffset]:
    """Return the scale and offset of X, Y and Z.

    Each is an origin's, or else the coarsest decimal one, if that stores the values exactly. Otherwise the values are
    rounded: with `is_exact` as finely as 32 bits allow, and else to the origins' finest scale. `source_system` is that
    of `origins`, and `target_system` that of `view`. `is_metric` says that the coordinates cannot be degrees.
    """
    result = []
    for axis_index, axis in enumerate(COORDINATE_DIMENSIONS):
        inherited = [
            ScaleAndOffset(float(origin.header["scale"][axis_index]), float(origin.header["offset"][axis_index]))
            for origin in origins
        ]
        if not len(view):
            result.append(inherited[0] if inherited else ScaleAndOffset(DEFAULT_SCALE, 0.0))
            continue
        values = view[axis].astype(np.float64)
        magnitude = np.abs(values).max()
        if not magnitude < MAX_ABSOLUTE_COORDINATE:
            raise LidarsegError("has coordinates that are not numbers, or are too large for LAS")

        is_horizontal, is_angular = axis != "Z", target_system.horizontal == DEGREES
        if is_exact:
            could_be_mistaken = is_horizontal and target_system.is_assumed and magnitude <= MAX_DEGREES
            is_local = could_be_mistaken and (is_metric or np.ptp(values) > MAX_DEGREE_EXTENT)
            scales: Sequence[float] = LOCAL_SCALES if is_local else DECIMAL_SCALES
            result.append(_choose_axis_scale(values, inherited, scales, scales[-1], None))
            continue
        rounding_scale = min(abs(scale) for scale, _ in inherited)
        if is_horizontal and is_angular != (source_system.horizontal == DEGREES):
            rounding_scale = DEGREE_SCALE if is_angular else DEFAULT_SCALE
        result.append(_choose_axis_scale(values, inherited, USUAL_SCALES, rounding_scale, inherited[0].offset))
    return result


def _choose_axis_scale(
    values: np.ndarray,
    inherited: Sequence[ScaleAndOffset],
    decimal_scales: Sequence[float],
    rounding_scale: float,
    rounding_offset: float | None,
) -> ScaleAndOffset:
    """Return the first candidate that stores `values` exactly, or else one that rounds them to `rounding_scale`."""
    minimum, maximum = float(values.min()), float(values.max())
    center = float(round((minimum + maximum) / 2))
    decimal = [ScaleAndOffset(scale, offset) for scale in decimal_scales for offset in (center, minimum)]
    sample = values[:: len(values) // SAMPLE_SIZE + 1]
    for scale, offset in (*inherited, *decimal):
        tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * max(abs(minimum), abs(maximum), abs(offset))
        if fits_int32(minimum, maximum, scale, offset) and all(
            _compute_rounding_error(tested, scale, offset) <= tolerance for tested in (sample, values)
        ):
            return ScaleAndOffset(scale, offset)
    if rounding_offset is None or not fits_int32(minimum, maximum, rounding_scale, rounding_offset):
        rounding_offset = center
    return fit_scale_and_offset(minimum, maximum, rounding_scale, rounding_offset)


def _compute_rounding_error(values: np.ndarray, scale: float, offset: float) -> float:
    steps = (values - offset) / scale
    return float(np.abs(steps - np.rint(steps)).max() * abs(scale))
