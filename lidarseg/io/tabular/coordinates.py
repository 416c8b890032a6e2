"""The scale, offset and unit declaration of a LAS file that is made from a table."""

from collections.abc import Sequence

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.quantization import MAX_ABSOLUTE_COORDINATE, ScaleAndOffset, fit_scale_and_offset
from lidarseg.io.tabular.statistics import ColumnStatistics
from lidarseg.io.units import DEGREES, METERS_PER_UNIT, parse_units

MIN_COORDINATE_DECIMALS = 3
MAX_EXTENT_STEPS = 2e9  # half the range of int32, which leaves room for a round offset
OFFSET_ROUNDING_DIGITS = 6  # the offset is a multiple of a million steps
MIN_EXTENT = 1e-6
MAX_LONGITUDE, MAX_LATITUDE = 360, 90
MAX_DEGREE_SCALE = 1.001e-5  # LAS without a CRS, in the range of degrees and this fine, is taken for degrees
# Taken as meters, a survey in degrees would be tiny and far from its origin, or far taller than it is wide.
MAX_DEGREE_EXTENT, MIN_ORIGIN_DISTANCE_RATIO, MIN_HEIGHT_TO_WIDTH_RATIO = 0.5, 4, 40

_UNKNOWN_GEOGRAPHIC_WKT = (
    'GEOGCS["unknown",DATUM["unknown",SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],'
    'UNIT["degree",0.0174532925199433]]'
)
_WKT_UNIT_NAMES = {METERS_PER_UNIT["m"]: "metre", METERS_PER_UNIT["ft"]: "foot"}


def choose_scales_and_offsets(axes: Sequence[ColumnStatistics]) -> list[ScaleAndOffset]:
    """Return, for x, y and z, the scale that keeps as many decimals as the extent allows. X and Y share theirs."""
    if any(axis.has_missing_values or axis.magnitude >= MAX_ABSOLUTE_COORDINATE for axis in axes):
        raise LidarsegError(f"has a coordinate that is not a number, or is {MAX_ABSOLUTE_COORDINATE:,.0f} or more")
    result = []
    for axis, group in zip(axes, (axes[:2], axes[:2], axes[2:])):
        extent = max(MIN_EXTENT, *(member.extent for member in group))
        needed_decimals = max(MIN_COORDINATE_DECIMALS, *(member.decimal_count for member in group))
        decimal_count = min(needed_decimals, int(np.floor(np.log10(MAX_EXTENT_STEPS / extent))))
        offset = round(float(axis.minimum + axis.maximum) / 2, decimal_count - OFFSET_ROUNDING_DIGITS)
        result.append(fit_scale_and_offset(axis.minimum, axis.maximum, 10.0**-decimal_count, offset))
    return result


def build_units_wkt(axes: Sequence[ColumnStatistics], xy_scale: float, units: str | None, is_cartesian: bool) -> str:
    """Return WKT that declares the table's units, or "" if they are meters and cannot be mistaken for degrees.

    `units` is in the form of --units. `is_cartesian` says that the coordinates are known not to be degrees.
    """
    is_in_degree_range = axes[0].magnitude <= MAX_LONGITUDE and axes[1].magnitude <= MAX_LATITUDE
    if is_in_degree_range and not units and not is_cartesian and _resembles_degrees(*axes):
        raise LidarsegError("has coordinates that look like degrees; give --units degrees or --units m")
    declaration = parse_units(units or "m")
    horizontal, vertical = declaration.horizontal, declaration.vertical
    if horizontal == vertical == 1 and not (is_in_degree_range and xy_scale <= MAX_DEGREE_SCALE):
        return ""
    if horizontal == DEGREES:
        horizontal_wkt, implied_vertical = _UNKNOWN_GEOGRAPHIC_WKT, 1.0
    else:
        unit = _format_wkt_unit(horizontal)
        horizontal_wkt = f'LOCAL_CS["local",LOCAL_DATUM["unknown",32767],{unit},AXIS["X",EAST],AXIS["Y",NORTH]]'
        implied_vertical = horizontal or 1.0
    if vertical == implied_vertical:
        return horizontal_wkt
    vertical_wkt = f'VERT_CS["unknown",VERT_DATUM["unknown",2005],{_format_wkt_unit(vertical)},AXIS["Up",UP]]'
    return f'COMPD_CS["local",{horizontal_wkt},{vertical_wkt}]'


def _resembles_degrees(x: ColumnStatistics, y: ColumnStatistics, z: ColumnStatistics) -> bool:
    if max(x.decimal_count, y.decimal_count) <= MIN_COORDINATE_DECIMALS:
        return False
    width = max(x.extent, y.extent)
    is_far_from_origin = max(x.magnitude, y.magnitude) > MIN_ORIGIN_DISTANCE_RATIO * width
    return (width < MAX_DEGREE_EXTENT and is_far_from_origin) or z.extent > MIN_HEIGHT_TO_WIDTH_RATIO * width


def _format_wkt_unit(meters: float | None) -> str:
    return f'UNIT["{_WKT_UNIT_NAMES.get(meters or 1.0, "US survey foot")}",{meters!r}]'
