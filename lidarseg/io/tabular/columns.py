"""Mapping of column names, as people and programs spell them, to the fields of a point cloud."""

import re
from collections.abc import Sequence

import laspy

from lidarseg.core.errors import LidarsegError, UsageError
from lidarseg.io.las.layout import normalize_field_name

AXES = ("x", "y", "z")
SKIP_MARKERS = ("_", "-", "skip")
BAND_FIELDS = {"mir": "intensity_mir", "nir": "intensity_nir", "green": "intensity_green"}
CLOUDCOMPARE_PREFIX = "scalar_"  # of the scalar fields in CloudCompare's PLY files

_LAS_FIELDS = [name for name in laspy.PointFormat(8).dimension_names if name not in ("X", "Y", "Z")]
_FIELD_ALIASES = {
    "x": "easting east e xcoord coordx pointx positionx posx",
    "y": "northing north n ycoord coordy pointy positiony posy",
    "z": "elevation elev zcoord coordz pointz positionz posz",
    "height": "altitude alt h",
    "longitude": "lon long lng",
    "latitude": "lat",
    "intensity": "i",
    "red": "r rf",
    "green": "g gf",
    "blue": "b bf",
    "nir": "nearinfrared",
    "gps_time": "time t timestamp",
    "return_number": "returnnum return",
    "number_of_returns": "numreturns numberofreturn",
    "scan_angle": "",
    "scan_angle_rank": "",
    "synthetic": "syntheticflag",
    "key_point": "keypointflag",
    "withheld": "withheldflag",
    "overlap": "overlapflag",
    "scan_direction_flag": "scandirection",
    "edge_of_flight_line": "flightlineedge",
    "label": "labels class",
    "channel": "",
    "intensity_mir": "mir c1 1550 1550nm",
    "intensity_nir": "c2 1064 1064nm",
    "intensity_green": "c3 532 532nm",
}
_FIELDS_BY_SPELLING = {
    normalize_field_name(spelling): field
    for field in (*_LAS_FIELDS, *_FIELD_ALIASES)
    for spelling in (field, *_FIELD_ALIASES.get(field, "").split())
}
KNOWN_FIELDS = frozenset(_FIELDS_BY_SPELLING.values())
_AXIS_FALLBACKS = {"x": "longitude", "y": "latitude", "z": "height"}  # used if the table lacks the axis itself

_NAME_WITH_UNIT = re.compile(r"(.+?)(?:\s*[(\[](.*)[)\]]|[_ ](m|ft|ftus|us_?ft|deg))", re.IGNORECASE)
_UNITS_BY_SPELLING = {
    **dict.fromkeys(("ft", "feet", "foot"), "ft"),
    **dict.fromkeys(("usft", "ftus", "usfeet", "ussurveyfoot", "ussurveyfeet"), "us-ft"),
    **dict.fromkeys(("deg", "degree", "degrees"), "degrees"),
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), "m"),
}
_UNSUPPORTED_UNITS = ("mm", "cm", "km")
_PTS_COLUMNS_BY_COUNT = {4: "x,y,z,intensity", 6: "x,y,z,red,green,blue", 7: "x,y,z,intensity,red,green,blue"}
_TITAN_COLUMNS = ("x", "y", "z", "mir", "nir", "green", "label")


def find_known_field(name: str) -> str | None:
    """Return the field in `KNOWN_FIELDS` that the column `name` is a spelling of."""
    return _FIELDS_BY_SPELLING.get(_normalize_column_name(name))


def map_columns_to_fields(names: Sequence[str]) -> list[str]:
    """Return the field of each column: a known field, the unchanged name of any other, or "" for a skipped one."""
    spellings = [_normalize_column_name(name) for name in names]
    fields = []
    for name, spelling in zip(names, spellings):
        field = _FIELDS_BY_SPELLING.get(spelling, name)
        # A field's own name takes precedence over an alias: beside "gps_time", "t" is an extra field.
        own_spelling = normalize_field_name(field)
        is_shadowed_alias = spelling != own_spelling and own_spelling in spellings
        fields.append(name if is_shadowed_alias else field)
    for axis, fallback in _AXIS_FALLBACKS.items():
        if axis not in fields and fallback in fields:
            fields[fields.index(fallback)] = axis
    if "red" not in fields and "blue" not in fields:  # then "nir" and "green" are laser channels, not colors
        fields = [BAND_FIELDS.get(field, field) for field in fields]
    return [
        "" if name in SKIP_MARKERS else field or f"column_{number}"
        for number, (name, field) in enumerate(zip(names, fields), 1)
    ]


def has_coordinate_columns(names: Sequence[str]) -> bool:
    """Return whether `names` include x, y and z, in any spelling."""
    return set(AXES) <= set(map_columns_to_fields(names))


def resolve_column_names(header: list[str], column_count: int, columns: str | None, is_pts: bool = False) -> list[str]:
    """Return the names from `columns` (the value of --columns), else from `header`, else from `column_count`."""
    if columns:
        names = parse_columns(columns)
        if len(names) != column_count:
            raise LidarsegError(f"has {column_count} columns, and --columns names {len(names)}; _ skips a column")
        return names
    if has_coordinate_columns(header):
        fields = map_columns_to_fields(header)
        if duplicates := [field for field in fields if field in KNOWN_FIELDS and fields.count(field) > 1]:
            raise LidarsegError(f"has several columns that could be {duplicates[0]}; name them all with --columns")
        return header
    if header:
        raise LidarsegError(f"has no x, y and z among its columns ({', '.join(header)}); name them with --columns")
    if column_count == len(AXES):
        return list(AXES)
    if is_pts and column_count in _PTS_COLUMNS_BY_COUNT:
        return _PTS_COLUMNS_BY_COUNT[column_count].split(",")
    if column_count < len(AXES):
        raise LidarsegError(f"has {column_count} columns, and a point cloud needs x, y and z")
    example: Sequence[str] = _TITAN_COLUMNS
    if column_count != len(_TITAN_COLUMNS):
        example = [*AXES, "intensity", *["_"] * (column_count - len(AXES) - 1)]
    raise LidarsegError(
        f"has {column_count} columns and no header; name them in their order, as in --columns {','.join(example)}"
    )


def parse_columns(columns: str) -> list[str]:
    """Split and validate the value of --columns, whose names are separated by commas or else by spaces."""
    names = [name.strip() for name in columns.split(",")] if "," in columns else columns.split()
    if not has_coordinate_columns(names):
        raise UsageError("--columns must name x, y and z, as in x,y,z,intensity,classification")
    fields = [field for field in map_columns_to_fields(names) if field]
    if duplicates := [field for field in fields if fields.count(field) > 1]:
        raise UsageError(f"--columns names {duplicates[0]} twice")
    return names


def infer_units(names: Sequence[str]) -> str | None:
    """Return the units that names such as "X (ft)" or "longitude" state, in the form of --units."""
    fields = map_columns_to_fields(names)
    horizontal_unit = _infer_axis_unit(names[fields.index("x")], "x")
    vertical_unit = _infer_axis_unit(names[fields.index("z")], "z")
    if not (horizontal_unit or vertical_unit):
        return None
    default_vertical_unit = "m" if horizontal_unit == "degrees" else horizontal_unit
    return f"{horizontal_unit or 'm'},{vertical_unit or default_vertical_unit}"


def _infer_axis_unit(name: str, axis: str) -> str | None:
    unit = normalize_field_name(_split_unit(name)[1])
    if unit in _UNSUPPORTED_UNITS:
        raise LidarsegError(f"has its {axis} in {unit}; convert it to meters")
    return "degrees" if find_known_field(name) == "longitude" else _UNITS_BY_SPELLING.get(unit)


def _normalize_column_name(name: str) -> str:
    return normalize_field_name(_split_unit(name)[0].lower().removeprefix(CLOUDCOMPARE_PREFIX))


def _split_unit(name: str) -> tuple[str, str]:
    """Split "X (m)" or "x_m" into the name and the unit, which is "" if there is none."""
    match = _NAME_WITH_UNIT.fullmatch(name)
    return (match[1], match[2] or match[3] or "") if match else (name, "")
