"""Convert layouts and point records from one point format, scale or set of extra fields to another."""

from collections.abc import Iterable
from dataclasses import replace

import laspy
import numpy as np

from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las.header import FIRST_EXTENDED_FORMAT, MAX_POINT_FORMAT
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.projection import with_coordinate_system
from lidarseg.schema.codes import OVERLAP

SCAN_ANGLE_STEP_DEGREES = 0.006  # in formats 6 to 10; earlier ones store whole degrees
MIN_MINOR_VERSIONS = (0, 0, 2, 2, 3, 3, 4, 4, 4, 4, 4)  # by point format


def upgrade_point_format(
    layout: LasLayout, coordinate_system: CoordinateSystem, fields: Iterable[str], extended: bool
) -> LasLayout:
    """Return `layout` in the lowest point format that has its own standard fields and `fields`.

    Args:
        layout: Its LAS version is raised if the format requires it.
        coordinate_system: Written as WKT if the format rises to 6 or above, where GeoTIFF keys are not allowed.
        fields: Names of standard fields, in laspy's spelling.
        extended: Whether the format must be 6 or above.
    """
    required_fields = {*fields, *layout.standard_format.dimension_names}
    lowest_format = 0
    if extended or layout.has_extended_format:
        required_fields.discard("scan_angle_rank")  # replaced by scan_angle
        lowest_format = FIRST_EXTENDED_FORMAT
    point_format = next(
        candidate
        for candidate in range(lowest_format, MAX_POINT_FORMAT + 1)
        if required_fields <= set(laspy.PointFormat(candidate).dimension_names)
    )
    minor = max(int(layout.header["minor"]), MIN_MINOR_VERSIONS[point_format])
    upgraded = replace(layout, point_format=point_format).with_header(minor=minor)
    added_fields = set(upgraded.standard_format.dimension_names) - set(layout.standard_format.dimension_names)
    upgraded = upgraded.rename_conflicting_dimensions(added_fields)
    if upgraded.has_extended_format and not layout.has_extended_format:
        return with_coordinate_system(upgraded, coordinate_system)
    return upgraded


def convert_points(points: np.ndarray, source: LasLayout, target: LasLayout) -> np.ndarray:
    """Return the records `points` of layout `source` as new records of layout `target`.

    `target` must have every standard field of `source`. Its other fields are zero, or no-data where another program's
    descriptor declares such a value. Coordinates and GPS times are adjusted to the target's scale and offsets.
    """
    converted = np.zeros(len(points), target.dtype)
    source_columns = [source.extra_columns.get(key) for key in target.extra_columns]
    target_columns = list(target.extra_columns.values())
    if source.point_format == target.point_format and target.extras[: len(source.extras)] == source.extras:
        size = source.dtype.itemsize
        halves = np.dtype([("shared", f"V{size}"), ("added", f"V{target.dtype.itemsize - size}")])
        converted.view(halves)["shared"] = points.view(f"V{size}")
    else:
        _copy_standard_fields(points, source, converted, target)
        for target_column, source_column in zip(target_columns, source_columns):
            if source_column:
                converted[target_column] = points[source_column]

    for extra, target_column, source_column in zip(target.extras, target_columns, source_columns):
        if not source_column and not extra.is_lidarseg_field and extra.encoding.no_data is not None:
            with np.errstate(all="ignore"):
                converted[target_column] = np.array(extra.encoding.no_data).astype(extra.dtype.base)
    _requantize_coordinates(converted, source, target)
    if "gps_time" in source.standard_format.dimension_names and (shift := compute_gps_time_shift(source, target)):
        converted["gps_time"] += shift
    return converted


def compute_gps_time_shift(source: LasLayout, target: LasLayout) -> float:
    """Return the seconds to add to the times of `source` to store them in `target`. Week time cannot be converted."""
    if source.gps_time_offset is None or target.gps_time_offset is None:
        return 0.0
    return source.gps_time_offset - target.gps_time_offset


def _copy_standard_fields(points: np.ndarray, source: LasLayout, converted: np.ndarray, target: LasLayout) -> None:
    for name in set(source.standard_format.dimension_names) & set(target.standard_format.dimension_names):
        target.get_stored_field(converted, name)[:] = np.asarray(source.get_stored_field(points, name))
    if target.has_extended_format and not source.has_extended_format:
        converted["scan_angle"] = np.rint(points["scan_angle_rank"] / SCAN_ANGLE_STEP_DEGREES)
        target.get_stored_field(converted, "overlap")[:] = converted["classification"] == OVERLAP


def _requantize_coordinates(points: np.ndarray, source: LasLayout, target: LasLayout) -> None:
    """Modify X, Y and Z in place, from the scale and offset of `source` to those of `target`."""
    for index, axis in enumerate("XYZ"):
        source_scale, target_scale = source.header["scale"][index], target.header["scale"][index]
        offset_difference = source.header["offset"][index] - target.header["offset"][index]
        if source_scale != target_scale or offset_difference:
            points[axis] = np.rint((points[axis] * source_scale + offset_difference) / target_scale)
