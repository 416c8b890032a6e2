"""Conversion between LAS files and PDAL's point views, which python-pdal gives as structured arrays.

A view has no header. Its scale, offset, VLRs and extra-bytes descriptors come from its origins: the layouts of the
LAS files that its points were read from.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.crs import CoordinateSystem, read_declared_coordinate_system
from lidarseg.io.las.conversion import SCAN_ANGLE_STEP_DEGREES, upgrade_point_format
from lidarseg.io.las.header import WKT_BIT
from lidarseg.io.las.layout import LasLayout, normalize_field_name
from lidarseg.io.las.reader import LasFile
from lidarseg.io.las.vlr import WKT_KEY
from lidarseg.io.las.writer import write_las
from lidarseg.io.view_fields import (
    COORDINATE_DIMENSIONS,
    GPS_TIME,
    SCAN_ANGLE,
    STANDARD_DIMENSIONS,
    create_view,
    describe_extra_field,
    encode_extra_values,
    index_extra_fields,
    is_integer_within,
    is_scaled,
    list_dimensions,
)
from lidarseg.io.view_scales import choose_view_scales
from lidarseg.schema.codes import OVERLAP

CHUNK_POINTS = 100_000  # converted at a time; few enough to stay in the CPU cache
DEFAULT_POINT_FORMAT = 6
RADIOMETRIC_DIMENSIONS = ("Intensity", "Red", "Green", "Blue", "Infrared")
MAX_RADIOMETRIC_VALUE = 65535
MAX_SCAN_ANGLE_DEGREES = 180
LEGACY_MAXIMA = {"Classification": 31, "ReturnNumber": 7, "NumberOfReturns": 7, "ScanChannel": 0}  # formats 0 to 5
EXTENDED_FORMAT_FIELDS = ("overlap", "scanner_channel")
CRS_USER_IDS = (WKT_KEY[0], "liblas")


def save_view(
    view: np.ndarray,
    destination: Path,
    origins: Sequence[LasLayout] = (),
    wkt: str | None = None,
    is_exact: bool = False,
    is_metric: bool = False,
) -> None:
    """Write `view` as the LAS file `destination`.

    A dimension whose values its LAS field cannot hold is also kept as the extra field `source_NAME`.

    Args:
        origins: The first one supplies the header and the VLRs.
        wkt: Replaces the origins' CRS.
        is_exact: Keep coordinates that a stage has moved as finely as LAS can, instead of at the origins' scale.
        is_metric: The coordinates are known to be meters, however small they are.
    """
    names = list_dimensions(view)
    if not set(COORDINATE_DIMENSIONS) <= set(names):
        raise LidarsegError("has no X, Y and Z")
    layout = without_resume_stamp(origins[0]) if origins else LasLayout.from_point_format(DEFAULT_POINT_FORMAT, 1, 0)
    source_system = read_declared_system(layout)
    if wkt is not None:
        layout = _replace_crs(layout, wkt, source_system)
    target_system = read_declared_system(layout)
    is_exact = is_exact or not origins
    scales, offsets = zip(*choose_view_scales(view, origins, source_system, target_system, is_exact, is_metric))
    layout = _choose_point_format(view, replace(layout, extras=()), origins, target_system)

    unfit_names = [name for name in names if not _fits_standard_field(name, view[name])]
    standard_names = {*COORDINATE_DIMENSIONS, GPS_TIME, SCAN_ANGLE, *STANDARD_DIMENSIONS}.difference(unfit_names)
    extra_names = [name for name in names if name not in standard_names]
    original_extras, extras = index_extra_fields(origins), []
    for name in extra_names:
        field_name = f"source_{name.lower()}" if name in unfit_names else name
        original = original_extras.get(normalize_field_name(field_name))
        extras.append(describe_extra_field(field_name, view[name], original))
    layout = replace(layout, extras=tuple(extras)).with_header(scale=scales, offset=offsets)
    input_ranges = {name: _choose_input_range(view[name]) for name in unfit_names if name in RADIOMETRIC_DIMENSIONS}
    has_legacy_overlap = bool(origins) and not any(origin.has_extended_format for origin in origins)

    def iter_records() -> Iterator[np.ndarray]:
        for start in range(0, len(view), CHUNK_POINTS):
            chunk = view[start : start + CHUNK_POINTS]
            records = _encode_standard_fields(chunk, layout, standard_names.intersection(names))
            if has_legacy_overlap and "Overlap" in names:
                restore_overlap_class(records, layout, chunk["Overlap"] > 0)
            for name, input_range in input_ranges.items():
                rescaled = np.interp(np.nan_to_num(chunk[name]), input_range, (0, MAX_RADIOMETRIC_VALUE))
                records[STANDARD_DIMENSIONS[name].field_name] = np.rint(rescaled)
            for index, (name, extra) in enumerate(zip(extra_names, extras)):
                records[f"extra {index}"] = encode_extra_values(chunk[name], extra)
            yield records

    with destination.open("wb") as stream:
        write_las(stream, layout, iter_records(), compress=False)


def load_view(cloud: LasFile) -> np.ndarray:
    """Return `cloud` as PDAL reads it: under PDAL's names, and with no-data values decoded like any other value."""
    layout, header = cloud.layout, cloud.layout.header
    records = np.concatenate([np.zeros(0, layout.dtype), *cloud.iter_chunks()])
    columns = {
        axis: records[axis] * scale + offset
        for axis, scale, offset in zip(COORDINATE_DIMENSIONS, header["scale"], header["offset"])
    }
    for name, (field_name, _) in STANDARD_DIMENSIONS.items():
        if field_name in layout.standard_format.dimension_names:
            columns[name] = layout.get_field_values(records, field_name)
    angle_field, angle_step = _get_scan_angle_field(layout)
    columns[SCAN_ANGLE] = (records[angle_field] * angle_step).astype(np.float32)
    if "gps_time" in layout.standard_format.dimension_names:
        columns[GPS_TIME] = records["gps_time"]
    for extra in layout.extras:
        stored, (_, scale, offset, _) = layout.get_stored_field(records, extra.name), extra.encoding
        columns[extra.name] = stored * scale + offset if is_scaled(extra) else stored
    return create_view(columns)


def read_declared_system(layout: LasLayout) -> CoordinateSystem:
    """Return the coordinate system that `layout` declares, without testing it against coordinates."""
    return read_declared_coordinate_system(layout, np.zeros((0, 3)))


def without_resume_stamp(layout: LasLayout) -> LasLayout:
    """Remove the stamp that identifies a file as the unmodified output of a command."""
    if not layout.provenance:
        return layout
    return layout.with_provenance({key: value for key, value in layout.provenance.items() if key != "stamp"})


def restore_overlap_class(records: np.ndarray, layout: LasLayout, has_overlap_flag: np.ndarray) -> None:
    """Undo, in place, PDAL's reading of class 12 in point formats 0 to 5 as class 0 with the overlap flag."""
    codes = layout.get_field_values(records, "classification")
    layout.get_stored_field(records, "classification")[:] = np.where(has_overlap_flag & (codes == 0), OVERLAP, codes)


def _replace_crs(layout: LasLayout, wkt: str, source_system: CoordinateSystem) -> LasLayout:
    """Make `wkt` the only CRS. If it has no vertical axis, Z has not changed, so Z's unit is added to it."""
    vlrs = tuple(vlr for vlr in layout.vlrs if vlr.key[0] not in CRS_USER_IDS)
    evlrs = tuple(vlr for vlr in layout.evlrs if vlr.key[0] not in CRS_USER_IDS)
    layout = replace(layout, vlrs=vlrs, evlrs=evlrs).with_wkt(wkt)
    layout = layout.with_header(minor=max(int(layout.header["minor"]), 4), encoding=layout.header["encoding"] | WKT_BIT)
    system = read_declared_system(layout)
    is_horizontal_only = system.crs is not None and len(system.crs.axis_info) < len(COORDINATE_DIMENSIONS)
    if is_horizontal_only and not source_system.is_assumed and system.vertical != source_system.vertical:
        return layout.with_wkt(replace(system, vertical=source_system.vertical).to_wkt())
    return layout


def _choose_point_format(
    view: np.ndarray, layout: LasLayout, origins: Sequence[LasLayout], system: CoordinateSystem
) -> LasLayout:
    """Return `layout` in the smallest point format that holds the standard dimensions of `view`."""
    names = list_dimensions(view)
    is_extended = any(other.has_extended_format for other in (layout, *origins)) or not _fits_legacy_format(view)
    fields = [STANDARD_DIMENSIONS[name].field_name for name in names if name in STANDARD_DIMENSIONS]
    if GPS_TIME in names:
        fields.append("gps_time")
    if not is_extended:
        fields = [field for field in fields if field not in EXTENDED_FORMAT_FIELDS]
    return upgrade_point_format(layout, system, fields, is_extended)


def _fits_legacy_format(view: np.ndarray) -> bool:
    """Formats 0 to 5 have no overlap flag, so a flagged point fits only if class 12 can represent it."""
    names = list_dimensions(view)
    if "Infrared" in names:
        return False
    if not all(is_integer_within(view[name], limit) for name, limit in LEGACY_MAXIMA.items() if name in names):
        return False
    return "Overlap" not in names or bool(np.isin(view["Classification"][view["Overlap"] > 0], (0, OVERLAP)).all())


def _fits_standard_field(name: str, values: np.ndarray) -> bool:
    """Return False only for a standard dimension with values that its LAS field cannot hold."""
    if name == SCAN_ANGLE:
        return bool((np.abs(values.astype(np.float32)) <= MAX_SCAN_ANGLE_DEGREES).all())
    return name not in STANDARD_DIMENSIONS or is_integer_within(values, STANDARD_DIMENSIONS[name].max_value)


def _choose_input_range(values: np.ndarray) -> tuple[float, float]:
    """Return the intensities or colors that become 0 and 65535. A fixed range gives all tiles the same scale."""
    finite_values = values[np.isfinite(values)]
    minimum, maximum = float(finite_values.min(initial=0)), float(finite_values.max(initial=0))
    for fixed_maximum in (1, MAX_RADIOMETRIC_VALUE):
        if minimum == 0 and maximum <= fixed_maximum:
            return 0, fixed_maximum
    return minimum, maximum


def _get_scan_angle_field(layout: LasLayout) -> tuple[str, float]:
    """Return the name of the scan angle field, and its step in degrees."""
    return ("scan_angle", SCAN_ANGLE_STEP_DEGREES) if layout.has_extended_format else ("scan_angle_rank", 1.0)


def _encode_standard_fields(chunk: np.ndarray, layout: LasLayout, names: Collection[str]) -> np.ndarray:
    """Return point records with the dimensions `names` of `chunk`. Points without return numbers are single returns."""
    records = np.zeros(len(chunk), layout.dtype)
    packed_records = laspy.PackedPointRecord(records, layout.standard_format)
    for axis, scale, offset in zip(COORDINATE_DIMENSIONS, layout.header["scale"], layout.header["offset"]):
        records[axis] = np.rint((chunk[axis].astype(np.float64) - offset) / scale)
    for name, (field_name, max_value) in STANDARD_DIMENSIONS.items():
        if name in names and field_name in layout.standard_format.dimension_names:
            packed_records[field_name][:] = chunk[name].astype(np.min_scalar_type(max_value))
        elif name in ("ReturnNumber", "NumberOfReturns"):
            packed_records[field_name][:] = np.ones(len(chunk), np.uint8)
    if GPS_TIME in names:
        records["gps_time"] = chunk[GPS_TIME]
    if SCAN_ANGLE in names:
        angle_field, angle_step = _get_scan_angle_field(layout)
        records[angle_field] = np.rint(chunk[SCAN_ANGLE] / angle_step)
    return records
