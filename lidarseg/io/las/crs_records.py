"""Interpret the WKT and GeoTIFF-key VLRs of a LAS file, including the defects that producers are known to write."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from lidarseg.io.las.extra_bytes import decode_las_string
from lidarseg.io.las.geo_keys import (
    USER_DEFINED,
    GeoKey,
    GeoKeys,
    GeoKeyValue,
    ModelType,
    convert_geo_keys_to_wkt,
    read_geo_keys,
)
from lidarseg.io.las.header import WKT_BIT
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.vlr import LIBLAS_WKT_KEY, WKT_KEY
from lidarseg.io.units import DEGREES, METERS_PER_UNIT, CrsDeclaration

MIN_UNIT_METERS, MAX_UNIT_METERS = 1e-3, 1e4
MIN_EPSG_CODE = 1024
DEGREE_IN_RADIANS_PREFIX = "0.01745"
WKT_UNIT_PATTERN = re.compile(r'UNIT\s*\[\s*"([^"]*)"\s*,\s*(\d+\.?\d*)')
GEOID_PATTERN = re.compile(r"GEOID ?(\d\d[A-Z]?)\b", re.IGNORECASE)  # as in "NAVD88 - Geoid12B (Meters)"
# Without an EPSG code, one of these keys is needed to define a CRS. A citation may hold Esri's WKT.
PROJECTED_DEFINITION_KEYS = {GeoKey.PROJECTION, GeoKey.PROJECTION_METHOD, GeoKey.PROJECTED_CITATION}
GEOGRAPHIC_DEFINITION_KEYS = {GeoKey.GEODETIC_DATUM, GeoKey.ELLIPSOID}


def read_crs_declarations(layout: LasLayout, is_in_degree_range: bool) -> tuple[CrsDeclaration, CrsDeclaration]:
    """Return what the WKT and the GeoTIFF keys declare, the one that takes precedence first.

    `is_in_degree_range` decides between keys that declare both a geographic and a projected CRS.
    """
    wkt_texts = [decode_las_string(layout.get_vlr_data(key) or b"").strip() for key in (WKT_KEY, LIBLAS_WKT_KEY)]
    from_wkt = parse_wkt(wkt_texts[0] or wkt_texts[1])
    from_keys = parse_geo_keys(read_geo_keys(layout), is_in_degree_range)
    if layout.header["encoding"] & WKT_BIT or layout.has_extended_format:
        return from_wkt, from_keys
    return from_keys, from_wkt


def get_crs_components(crs: Any) -> list[Any]:
    """Return the horizontal part of a `pyproj.CRS` and any vertical part, without datum transformations."""
    return [component.source_crs if component.is_bound else component for component in crs.sub_crs_list or [crs]]


def get_geoid_name(vertical_crs: Any) -> str:
    """Return the name of the geoid model of a vertical `pyproj.CRS`, or an empty string."""
    return get_crs_components(vertical_crs)[0].to_json_dict().get("geoid_model", {}).get("name", "")


def describe_crs(crs: Any) -> CrsDeclaration:
    """Return a `pyproj.CRS` with the units of its axes."""
    horizontal = vertical = None
    for component in get_crs_components(crs):
        for axis in component.axis_info:
            unit_meters = _get_unit_length(axis.unit_name, axis.unit_conversion_factor)
            if axis.direction in ("up", "down"):
                vertical = unit_meters
            else:
                horizontal = DEGREES if component.is_geographic else unit_meters
    return CrsDeclaration(horizontal, vertical, crs, crs.is_geocentric)


@cache
def parse_wkt(wkt: str) -> CrsDeclaration:
    """Interpret a WKT record. It may also hold an EPSG code or a PROJ string."""
    if not wkt:
        return CrsDeclaration()
    import pyproj

    # PROJ rejects much WKT that is only slightly malformed, and ignores a vertical CRS inside the horizontal one.
    horizontal_text, _, vertical_text = re.sub(r"VERT_?CR?S", "VERTCS", wkt).partition("VERTCS")
    with suppress(pyproj.exceptions.CRSError):
        crs = pyproj.CRS(wkt) if re.match(r"EPSG:\d|\+proj=", wkt, re.IGNORECASE) else pyproj.CRS.from_wkt(wkt)
        declaration = describe_crs(crs)
        return replace(declaration, vertical=declaration.vertical or _find_last_unit(vertical_text))
    return CrsDeclaration(_find_last_unit(horizontal_text), _find_last_unit(vertical_text))


def parse_geo_keys(keys: GeoKeys, is_in_degree_range: bool) -> CrsDeclaration:
    """Interpret GeoTIFF keys. `is_in_degree_range` is as in `read_crs_declarations`."""
    if not keys:
        return CrsDeclaration()
    model_type = keys.get(GeoKey.MODEL_TYPE)
    projected = _parse_epsg_code(keys.get(GeoKey.PROJECTED_CRS))
    if model_type == ModelType.GEOCENTRIC and projected.crs is None:
        geodetic = _parse_epsg_code(keys.get(GeoKey.GEODETIC_CRS))
        return geodetic if geodetic.is_geocentric else CrsDeclaration(1.0, is_geocentric=True)

    has_projected_keys = GeoKey.PROJECTED_CRS in keys or GeoKey.LINEAR_UNIT in keys
    claims_geographic = not has_projected_keys if model_type is None else model_type == ModelType.GEOGRAPHIC
    is_geographic = claims_geographic and (is_in_degree_range or projected.crs is None)
    base = _parse_epsg_code(keys.get(GeoKey.GEODETIC_CRS)) if is_geographic else projected
    if base.crs is None and keys.keys() & (GEOGRAPHIC_DEFINITION_KEYS if is_geographic else PROJECTED_DEFINITION_KEYS):
        base = _parse_user_defined_crs(tuple(keys.items()), is_geographic)

    horizontal = base.horizontal
    if is_geographic and model_type == ModelType.GEOGRAPHIC and base.crs is None:
        horizontal = DEGREES
    if horizontal != DEGREES:  # a unit key overrides the unit of a CRS code: producers pair metric codes with feet
        horizontal = _read_linear_unit(keys) or horizontal
    heights = _parse_epsg_code(keys.get(GeoKey.VERTICAL_CRS))
    vertical = get_epsg_units().get(keys[GeoKey.VERTICAL_UNIT]) if GeoKey.VERTICAL_UNIT in keys else None

    is_two_dimensional = base.horizontal is not None and not base.vertical
    has_vertical_crs = heights.vertical and heights.horizontal is None
    crs = base.crs
    if is_two_dimensional and has_vertical_crs:
        crs = _create_compound_crs(base.crs, heights.crs, str(keys.get(GeoKey.VERTICAL_CITATION, "")))
    return CrsDeclaration(horizontal, vertical or heights.vertical or base.vertical, crs, base.is_geocentric)


@cache
def get_epsg_units() -> dict[Any, float]:
    """Return the length in meters of each plausible linear unit, by its EPSG code."""
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values()
    return {int(unit.code): unit.conv_factor for unit in units if _is_plausible_unit(unit.conv_factor)}


def _read_linear_unit(keys: GeoKeys) -> float | None:
    code = keys.get(GeoKey.LINEAR_UNIT)
    if code != USER_DEFINED:
        return get_epsg_units().get(code) if code else None
    size = keys.get(GeoKey.LINEAR_UNIT_SIZE)
    unit_meters = size[0] if isinstance(size, tuple) else size
    return unit_meters if isinstance(unit_meters, int | float) and _is_plausible_unit(unit_meters) else None


@cache
def _parse_epsg_code(code: GeoKeyValue | None) -> CrsDeclaration:
    if not isinstance(code, int) or not MIN_EPSG_CODE <= code < USER_DEFINED:
        return CrsDeclaration()
    import pyproj

    with suppress(pyproj.exceptions.CRSError):
        return describe_crs(pyproj.CRS.from_epsg(code))
    return CrsDeclaration()


@cache
def _parse_user_defined_crs(key_items: tuple[tuple[int, GeoKeyValue], ...], is_geographic: bool) -> CrsDeclaration:
    """For incomplete keys, GDAL returns a local engineering CRS, which is discarded."""
    model_type = ModelType.GEOGRAPHIC if is_geographic else ModelType.PROJECTED
    declaration = parse_wkt(convert_geo_keys_to_wkt(dict(key_items) | {GeoKey.MODEL_TYPE: model_type}))
    crs = declaration.crs
    is_complete = crs is not None and (crs.is_geographic if is_geographic else crs.is_projected)
    return declaration if is_complete else CrsDeclaration()


@cache
def _create_compound_crs(horizontal_crs: Any, vertical_crs: Any, vertical_citation: str) -> Any:
    """GeoTIFF has no key for the geoid model, so producers name it in the citation."""
    import pyproj

    if match := GEOID_PATTERN.search(vertical_citation):
        geoid_model = {"name": f"GEOID{match[1].upper()}"}
        vertical_crs = pyproj.CRS.from_json_dict(vertical_crs.to_json_dict() | {"geoid_model": geoid_model})
    name = f"{horizontal_crs.name} + {vertical_crs.name}"
    with suppress(pyproj.exceptions.CRSError):
        return pyproj.CRS(pyproj.crs.CompoundCRS(name, [horizontal_crs, vertical_crs]).to_wkt())
    return horizontal_crs


def _find_last_unit(wkt_fragment: str) -> float | None:
    """Return the length in meters of the last UNIT entry, unless it is the degree."""
    matches = WKT_UNIT_PATTERN.findall(wkt_fragment)
    if not matches:
        return None
    name, factor = matches[-1]
    return None if factor.startswith(DEGREE_IN_RADIANS_PREFIX) else _get_unit_length(name, float(factor))


def _get_unit_length(name: str, factor: float) -> float | None:
    """Some producers write UNIT["US survey foot",1.0], where the name is right and the factor is not."""
    if factor == 1 and re.search("f[eo]{2}t", name, re.IGNORECASE):
        return METERS_PER_UNIT["us-ft" if re.search("us|survey", name, re.IGNORECASE) else "ft"]
    return factor if _is_plausible_unit(factor) else None


def _is_plausible_unit(unit_meters: float) -> bool:
    return MIN_UNIT_METERS <= unit_meters <= MAX_UNIT_METERS
