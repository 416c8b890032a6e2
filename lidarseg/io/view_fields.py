"""The correspondence between the dimensions of a PDAL point view and the fields of a LAS point record."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.extra_bytes import BAND_FIELD_NAMES, ExtraBytesDescriptor
from lidarseg.io.las.layout import LasLayout, normalize_field_name
from lidarseg.io.tabular.columns import CLOUDCOMPARE_PREFIX, find_known_field


class StandardDimension(NamedTuple):
    """An integer field of LAS: its name in laspy, and its largest value in point formats 6 to 8."""

    field_name: str
    max_value: int


COORDINATE_DIMENSIONS = ("X", "Y", "Z")
GPS_TIME, SCAN_ANGLE = "GpsTime", "ScanAngleRank"  # the latter is in degrees
STANDARD_DIMENSIONS = {
    "Intensity": StandardDimension("intensity", 65535),
    "ReturnNumber": StandardDimension("return_number", 15),
    "NumberOfReturns": StandardDimension("number_of_returns", 15),
    "ScanDirectionFlag": StandardDimension("scan_direction_flag", 1),
    "EdgeOfFlightLine": StandardDimension("edge_of_flight_line", 1),
    "Classification": StandardDimension("classification", 255),
    "Synthetic": StandardDimension("synthetic", 1),
    "KeyPoint": StandardDimension("key_point", 1),
    "Withheld": StandardDimension("withheld", 1),
    "Overlap": StandardDimension("overlap", 1),
    "UserData": StandardDimension("user_data", 255),
    "PointSourceId": StandardDimension("point_source_id", 65535),
    "ScanChannel": StandardDimension("scanner_channel", 3),
    "Red": StandardDimension("red", 65535),
    "Green": StandardDimension("green", 65535),
    "Blue": StandardDimension("blue", 65535),
    "Infrared": StandardDimension("nir", 65535),
}
INVALID_FLAG = "Omit"  # where PDAL puts E57's cartesianInvalidState and sphericalInvalidState
SCALED_VALUE_TOLERANCE = 1e-12

_DIMENSIONS_BY_FIELD = {
    **{dimension.field_name: name for name, dimension in STANDARD_DIMENSIONS.items()},
    **{axis.lower(): axis for axis in COORDINATE_DIMENSIONS},
    **{band: band for band in BAND_FIELD_NAMES},
    "gps_time": GPS_TIME,
    "scan_angle": SCAN_ANGLE,
    "scan_angle_rank": SCAN_ANGLE,
}
# Without CloudCompare's prefix, aliases are not applied, and "nir" or "scan_angle" may mean something else.
_DIMENSIONS_BY_SPELLING = {
    normalize_field_name(field): name
    for field, name in _DIMENSIONS_BY_FIELD.items()
    if field not in ("nir", "scan_angle")
}


def list_dimensions(view: np.ndarray) -> tuple[str, ...]:
    """Return the field names of a structured array, and none for a plain one."""
    return view.dtype.names or ()


def create_view(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a structured array with `columns`, which have equal lengths."""
    point_count = len(next(iter(columns.values())))
    view = np.empty(point_count, [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        view[name] = column
    return view


def standardize_dimension_names(view: np.ndarray) -> np.ndarray:
    """Return `view` with PDAL's names for LAS fields that are spelled as in laspy or CloudCompare (`scalar_Intensity`).

    No data is copied. A dimension keeps its name if another already has the standard one.
    """
    names = list(list_dimensions(view))
    for index, name in enumerate(names):
        if name.lower().startswith(CLOUDCOMPARE_PREFIX):
            standard_name = _DIMENSIONS_BY_FIELD.get(find_known_field(name) or "")
        else:
            standard_name = _DIMENSIONS_BY_SPELLING.get(normalize_field_name(name))
        if standard_name and standard_name not in names:
            names[index] = standard_name
    fields = [view.dtype.fields[name] for name in list_dimensions(view)]  # type: ignore[index]
    formats, offsets = [field[0] for field in fields], [field[1] for field in fields]
    return view.view({"names": names, "formats": formats, "offsets": offsets, "itemsize": view.itemsize})


def drop_invalid_points(view: np.ndarray) -> np.ndarray:
    """Remove the points that are flagged invalid, as in E57, or have a non-finite coordinate, as in PCD and PLY."""
    names = list_dimensions(view)
    is_valid = view[INVALID_FLAG] == 0 if INVALID_FLAG in names else np.ones(len(view), bool)
    for axis in set(COORDINATE_DIMENSIONS).intersection(names):
        is_valid &= np.isfinite(view[axis])
    return view if is_valid.all() else view[is_valid]


def is_integer_within(values: np.ndarray, max_value: int) -> bool:
    """Return whether all `values` are whole numbers from 0 to `max_value`."""
    if not len(values) or (values.dtype.kind == "u" and np.iinfo(values.dtype).max <= max_value):
        return True
    is_in_range = values.min() >= 0 and values.max() <= max_value
    return bool(is_in_range and (values.dtype.kind != "f" or not (values % 1).any()))


def index_extra_fields(layouts: Iterable[LasLayout]) -> dict[str, ExtraBytesDescriptor]:
    """Return the extra fields of `layouts` by normalized name. The first layout that has a name takes precedence."""
    return {normalize_field_name(extra.name): extra for layout in reversed(list(layouts)) for extra in layout.extras}


def find_lost_fields(view: np.ndarray, origins: Iterable[LasLayout]) -> list[str]:
    """Return the extra fields that PDAL did not read, or read into a standard dimension, as it does with `Time`."""
    kept_names = {normalize_field_name(name) for name in list_dimensions(view) if name not in STANDARD_DIMENSIONS}
    lost_names = []
    for origin in origins:
        for extra in origin.extras:
            name = normalize_field_name(extra.name)
            if name not in kept_names and f"{name}0" not in kept_names:  # PDAL numbers the elements of an array field
                lost_names.append(extra.name)
    return list(dict.fromkeys(lost_names))


def describe_extra_field(name: str, values: np.ndarray, original: ExtraBytesDescriptor | None) -> ExtraBytesDescriptor:
    """Return the descriptor for a view's dimension: `original`, from the source file, if `values` still fit it."""
    if values.ndim > 1 or values.dtype.kind not in "buif":
        raise LidarsegError(f"has the field '{name}', which is not one number for each point")
    if original and not original.dtype.shape and _is_encodable(values, original):
        return original.without_range()
    dtype = np.dtype("u1") if values.dtype.kind == "b" else values.dtype.newbyteorder("<")
    return describe_unscaled_field(name, dtype, original)


def describe_unscaled_field(name: str, dtype: np.dtype, original: ExtraBytesDescriptor | None) -> ExtraBytesDescriptor:
    """Return a descriptor without scale and offset. PDAL decodes `original`'s no-data value like any other value."""
    if original is None or dtype.kind != "f":
        return ExtraBytesDescriptor.from_dtype(name, dtype)
    _, scale, offset, no_data = original.encoding
    decoded_no_data = None if no_data is None else float(dtype.type(no_data * scale + offset))
    return ExtraBytesDescriptor.from_dtype(name, dtype, original.description, decoded_no_data)


def is_scaled(extra: ExtraBytesDescriptor) -> bool:
    """Return whether the field has a scale or an offset, in which case PDAL reads it as float64."""
    _, scale, offset, _ = extra.encoding
    return (scale, offset) != (1, 0)


def encode_extra_values(values: np.ndarray, extra: ExtraBytesDescriptor) -> np.ndarray:
    """Return the numbers that `extra` stores for `values`."""
    dtype, scale, offset, _ = extra.encoding
    if is_scaled(extra):
        values = (values - offset) / scale
        if dtype.kind != "f":
            values = np.rint(values)
    return values.astype(dtype)


def _is_encodable(values: np.ndarray, extra: ExtraBytesDescriptor) -> bool:
    dtype, scale, offset, _ = extra.encoding
    with np.errstate(invalid="ignore", over="ignore"):
        stored = encode_extra_values(values, extra)
        if is_scaled(extra):
            return np.allclose(stored * scale + offset, values, SCALED_VALUE_TOLERANCE, 0, equal_nan=True)
        return dtype == values.dtype or np.array_equal(stored, values, equal_nan=True)
