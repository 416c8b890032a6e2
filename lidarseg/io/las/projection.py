"""Write a coordinate system into the VLRs of a layout, in the form that its LAS version requires."""

import math

from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las import vlr
from lidarseg.io.las.crs_records import (
    get_crs_components,
    get_epsg_units,
    get_geoid_name,
    parse_geo_keys,
    parse_wkt,
    read_crs_declarations,
)
from lidarseg.io.las.extra_bytes import decode_las_string
from lidarseg.io.las.geo_keys import (
    USER_DEFINED,
    GeoKey,
    GeoKeys,
    ModelType,
    convert_wkt_to_geo_keys,
    read_geo_keys,
    with_geo_keys,
)
from lidarseg.io.las.header import WKT_BIT
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.units import DEGREES, UNIT_TOLERANCE, CrsDeclaration

TEXT_CRS_KEYS = (vlr.WKT_KEY, vlr.LIBLAS_WKT_KEY, vlr.PDAL_WKT2_KEY, vlr.PDAL_PROJJSON_KEY)


def with_coordinate_system(layout: LasLayout, system: CoordinateSystem) -> LasLayout:
    """Return `layout` declaring `system`: as WKT from LAS 1.4 on, and as GeoTIFF keys before.

    Records of that form that already declare it are kept byte for byte. Without a CRS, only keys can give the units.
    """
    uses_wkt = layout.header["minor"] >= 4
    encoding = int(layout.header["encoding"])
    layout = layout.with_header(encoding=encoding | WKT_BIT if uses_wkt else encoding & ~WKT_BIT)
    if system.crs is None and system.is_assumed:
        return layout

    if uses_wkt and system.crs is not None:
        existing_wkt = decode_las_string(layout.get_vlr_data(vlr.WKT_KEY) or b"").strip()
        if existing_wkt.endswith("]") and _declares_system(parse_wkt(existing_wkt), system):
            return layout
        return layout.without_vlrs(TEXT_CRS_KEYS).with_wkt(system.to_wkt())

    if _declares_system(parse_geo_keys(read_geo_keys(layout), system.horizontal == DEGREES), system):
        return layout
    return with_geo_keys(layout.without_vlrs(TEXT_CRS_KEYS), _create_geo_keys(system))


def with_default_crs(layout: LasLayout, default: CrsDeclaration) -> LasLayout:
    """Apply `--crs` if `layout` declares no CRS, or only the horizontal part of `default`. Declared units are kept."""
    declarations = read_crs_declarations(layout, is_in_degree_range=default.horizontal == DEGREES)
    declared = CoordinateSystem.from_declarations(*declarations)
    completed = CoordinateSystem.from_declarations(CrsDeclaration(crs=default.crs), *declarations, default)
    lacks_vertical_crs = declared.has_same_crs(completed) and default.crs.is_compound and not declared.crs.is_compound
    return with_coordinate_system(layout, completed) if declared.crs is None or lacks_vertical_crs else layout


def _declares_system(declaration: CrsDeclaration, system: CoordinateSystem) -> bool:
    declared = CoordinateSystem.from_declarations(declaration)
    if declared.is_assumed or not declared.shares_coordinates(system):
        return False
    return system.crs is None or declared.crs.is_compound or not system.crs.is_compound


def _create_geo_keys(system: CoordinateSystem) -> GeoKeys:
    keys: GeoKeys
    if system.crs is not None:
        keys = convert_wkt_to_geo_keys(system.to_horizontal_wkt())
    elif system.horizontal == DEGREES:
        keys = {GeoKey.MODEL_TYPE: ModelType.GEOGRAPHIC}
    else:
        keys = {GeoKey.MODEL_TYPE: ModelType.PROJECTED, GeoKey.LINEAR_UNIT: _find_unit_code(system.map_unit)}
        if keys[GeoKey.LINEAR_UNIT] == USER_DEFINED:
            keys[GeoKey.LINEAR_UNIT_SIZE] = (system.map_unit,)
    if system.crs is not None and system.crs.is_compound:
        vertical_crs = get_crs_components(system.crs)[1]
        if geoid_name := get_geoid_name(vertical_crs):
            keys[GeoKey.VERTICAL_CITATION] = f"{vertical_crs.name} - {geoid_name}"
        code = vertical_crs.to_epsg()
        if code is not None and code < USER_DEFINED:
            keys[GeoKey.VERTICAL_CRS] = code
    keys[GeoKey.VERTICAL_UNIT] = _find_unit_code(system.vertical)
    return keys


def _find_unit_code(unit_meters: float) -> int:
    codes = [
        code for code, length in get_epsg_units().items() if math.isclose(length, unit_meters, rel_tol=UNIT_TOLERANCE)
    ]
    return min(codes, default=USER_DEFINED)
