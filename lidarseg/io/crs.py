"""`CoordinateSystem`: the CRS and the units of a cloud, and the conversion of its coordinates to meters.

pyproj is imported on demand, since a file without a CRS does not need it.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lidarseg.core.errors import LidarsegError, UsageError
from lidarseg.io.las.crs_records import describe_crs, get_crs_components, get_geoid_name, read_crs_declarations
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.units import DEGREES, METERS_PER_UNIT, UNIT_TOLERANCE, CrsDeclaration, parse_units

WEB_MERCATOR_RADIUS_METERS = 6_378_137.0
UTM_ZONE_DEGREES, UTM_ZONE_COUNT = 6, 60
MAX_LATITUDE, MAX_SIGNED_LONGITUDE, MAX_LONGITUDE = 90, 180, 360
MAX_DEGREE_SCALE = 1.001e-5  # degrees are stored at least this finely
MAX_DEGREE_SPAN = 1.0  # of a tile
MIN_EARTH_RADIUS_METERS, MAX_EARTH_RADIUS_METERS = 6_350_000, 6_390_000
MAX_ELEVATION = 30_000  # above any terrain, in meters or in feet
UNKNOWN_VERTICAL_WKT = 'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'
WKT_UNIT_NAMES = {"metre": 1.0, "foot": METERS_PER_UNIT["ft"], "US survey foot": METERS_PER_UNIT["us-ft"]}


@dataclass(frozen=True)
class CoordinateSystem:
    """How to interpret a cloud's coordinates.

    Attributes:
        horizontal: Ground meters per unit of X and Y, or `DEGREES`.
        vertical: Meters per unit of Z.
        crs: A `pyproj.CRS`, or None. Its units may differ from the two above, which take precedence.
        is_assumed: Whether meters are assumed because the file declares no horizontal unit.
        utm_zone: The zone to which degrees are projected, or 0.
        mercator_scale: The factor in `horizontal` that undoes the distortion of Web Mercator.
        is_geocentric: Whether the coordinates are Earth-centered. They can be copied but not converted.
    """

    horizontal: float = 1.0
    vertical: float = 1.0
    crs: Any = None
    is_assumed: bool = False
    utm_zone: int = 0
    mercator_scale: float = 1.0
    is_geocentric: bool = False

    @classmethod
    def from_declarations(cls, *declarations: CrsDeclaration) -> "CoordinateSystem":
        """Take each property from the first declaration that has it."""
        horizontal = next((d.horizontal for d in declarations if d.horizontal is not None), None)
        vertical = next((d.vertical for d in declarations if d.vertical), horizontal or 1.0)
        primary = next((d for d in declarations if d.crs is not None or d.is_geocentric), CrsDeclaration())
        return cls(
            1.0 if horizontal is None else horizontal,
            vertical,
            primary.crs,
            is_assumed=horizontal is None,
            is_geocentric=primary.is_geocentric,
        )

    @property
    def name(self) -> str | None:
        return self.crs.name if self.crs else None

    @property
    def map_unit(self) -> float:
        """The nominal length in meters of the horizontal unit, or `DEGREES`."""
        return self.horizontal / self.mercator_scale

    def to_wkt(self) -> str:
        """Return the CRS with the units in effect, as WKT 1 if that can express it. Empty if there is no CRS.

        Every output that states a CRS takes it from here.
        """
        if self.crs is None:
            return ""
        import pyproj

        horizontal_wkt = self.to_horizontal_wkt()
        vertical_crs = self.crs.sub_crs_list[1] if self.crs.is_compound else None
        if vertical_crs is None:
            if math.isclose(self.vertical, self.map_unit or 1.0, rel_tol=UNIT_TOLERANCE) or self.is_geocentric:
                return horizontal_wkt
            vertical_crs = pyproj.CRS.from_wkt(UNKNOWN_VERTICAL_WKT)
        name = self.crs.name.replace('"', "'")
        return f'COMPD_CS["{name}",{horizontal_wkt},{_format_vertical_wkt(vertical_crs, self.vertical)}]'

    def to_horizontal_wkt(self) -> str:
        """Return `to_wkt` without its vertical part."""
        if self.crs is None:
            return ""
        return _format_wkt_in_unit(self.crs.sub_crs_list[0] if self.crs.is_compound else self.crs, self.map_unit)

    def is_same_metric_space(self, other: "CoordinateSystem") -> bool:
        """Return whether equal results of `get_xyz_meters` denote the same location in both systems."""
        return (self.utm_zone, self.mercator_scale) == (other.utm_zone, other.mercator_scale) and self.has_same_crs(
            other
        )

    def shares_coordinates(self, other: "CoordinateSystem") -> bool:
        """Return whether equal coordinates, in the files' own units, denote the same location in both systems."""
        units, other_units = (self.map_unit, self.vertical), (other.map_unit, other.vertical)
        return np.allclose(units, other_units, rtol=UNIT_TOLERANCE) and self.has_same_crs(other)

    def has_same_crs(self, other: "CoordinateSystem") -> bool:
        """Return whether both have an equivalent CRS, or none. Vertical parts are compared only if both have one."""
        if self.crs is None or other.crs is None:
            return self.crs is None and other.crs is None
        if self.crs.srs == other.crs.srs:
            return True
        return all(map(_is_equivalent_crs, get_crs_components(self.crs), get_crs_components(other.crs)))

    def require_vertical_z(self) -> None:
        """Refuse geocentric coordinates."""
        if self.is_geocentric:
            raise LidarsegError("has geocentric coordinates, in which Z is not up; reproject it first")

    def get_xyz_meters(self, layout: LasLayout, points: np.ndarray) -> np.ndarray:
        """Return the coordinates of the records `points` in meters: float64, shape (3, point_count)."""
        self.require_vertical_z()
        horizontal = 1.0 if self.horizontal == DEGREES else self.horizontal
        scales, offsets = layout.header["scale"], layout.header["offset"]
        xyz = np.empty((3, len(points)))
        for index, (axis, unit) in enumerate(zip("XYZ", (horizontal, horizontal, self.vertical))):
            np.multiply(points[axis], scales[index] * unit, out=xyz[index])
            xyz[index] += offsets[index] * unit
        if self.horizontal == DEGREES and len(points):
            from pyproj import Proj

            is_in_range = np.abs(xyz[0]).max() <= MAX_LONGITUDE and np.abs(xyz[1]).max() <= MAX_LATITUDE
            xyz[0], xyz[1] = Proj(proj="utm", zone=self.utm_zone, ellps="WGS84")(xyz[0], xyz[1])
            if not (is_in_range and np.isfinite(xyz).all()):
                raise LidarsegError("is declared to be in degrees, but its coordinates are not; give --units")
        return xyz


def parse_crs(text: str) -> CrsDeclaration:
    """Parse `--crs`: anything that pyproj accepts, such as "EPSG:6346+5703", WKT or a PROJ string."""
    import pyproj

    try:
        declaration = describe_crs(pyproj.CRS(text))
    except pyproj.exceptions.CRSError:
        raise UsageError(f"--crs '{text}' is not a known CRS; give a code such as EPSG:6346+5703, or WKT") from None
    if declaration.horizontal is None:
        raise UsageError(f"--crs '{text}' has no horizontal part; give both, such as EPSG:6346+5703")
    return declaration


def read_declared_coordinate_system(layout: LasLayout, first_points: np.ndarray) -> CoordinateSystem:
    """Return what the VLRs declare, without validating it. `first_points` is as in `read_coordinate_system`."""
    is_in_degree_range = _is_in_degree_range(layout, first_points)
    return CoordinateSystem.from_declarations(*read_crs_declarations(layout, is_in_degree_range))


def read_coordinate_system(layout: LasLayout, first_points: np.ndarray, units: str | None = None) -> CoordinateSystem:
    """Return the coordinate system of a cloud, or refuse coordinates that contradict it.

    Args:
        layout: The cloud's header and VLRs.
        first_points: The first point in the file's units, shape (1, 3); shape (0, 3) if there is none.
        units: The value of `--units`, which overrides the declared units and is not validated.
    """
    is_in_degree_range = _is_in_degree_range(layout, first_points)
    overrides = [parse_units(units)] if units else []
    system = CoordinateSystem.from_declarations(*overrides, *read_crs_declarations(layout, is_in_degree_range))
    if not len(first_points):
        return system

    x, y, _ = first_points[0]
    if not units:
        if is_in_degree_range:
            _refuse_undeclared_degrees(layout, system)
        if _is_on_earth_surface(first_points[0]):
            system = replace(system, is_geocentric=True)
    if system.horizontal == DEGREES:
        zone_index = (x + MAX_SIGNED_LONGITUDE) // UTM_ZONE_DEGREES % UTM_ZONE_COUNT
        return replace(system, utm_zone=int(zone_index) + 1)
    if _is_web_mercator(system.crs):
        scale = _compute_mercator_scale(y * system.horizontal)
        return replace(system, horizontal=system.horizontal * scale, mercator_scale=scale)
    return system


def _is_in_degree_range(layout: LasLayout, first_points: np.ndarray) -> bool:
    """Return whether X and Y could be a longitude and a latitude."""
    if not len(first_points):
        return False
    first_xy, step = first_points[0, :2], np.abs(layout.header["scale"][:2])
    maximum, minimum = layout.header["bounds"][:2].T
    if not np.all((minimum - step <= first_xy) & (first_xy <= maximum + step)):  # header bounds are often wrong
        maximum = minimum = first_xy
    if max(maximum[1], -minimum[1]) > MAX_LATITUDE or minimum[0] < -MAX_SIGNED_LONGITUDE:
        return False
    if maximum[0] <= MAX_SIGNED_LONGITUDE:
        return True
    # Longitudes from 0 to 360. The span distinguishes them from a local scan that is a few hundred meters long.
    return bool(maximum[0] <= MAX_LONGITUDE and np.max(maximum - minimum) < MAX_DEGREE_SPAN)


def _refuse_undeclared_degrees(layout: LasLayout, system: CoordinateSystem) -> None:
    """For a cloud in the range of degrees: refuse it if it also has their precision, and declares something else."""
    if np.abs(layout.header["scale"][:2]).max() > MAX_DEGREE_SCALE or system.horizontal == DEGREES:
        return
    advice = "its coordinates look like degrees; give --units degrees or --units m"
    if system.is_assumed:
        raise LidarsegError(f"has no CRS, and {advice}")
    span = np.ptp(layout.header["bounds"][:2], axis=1).max()
    if system.crs is not None and system.crs.is_projected and span < MAX_DEGREE_SPAN:
        raise LidarsegError(f"declares {system.crs.name}, but {advice}")


def _is_on_earth_surface(xyz: np.ndarray) -> bool:
    """Return whether a point makes sense only as geocentric coordinates. Map coordinates can have the same norm."""
    return abs(xyz[2]) > MAX_ELEVATION and MIN_EARTH_RADIUS_METERS < math.hypot(*xyz) < MAX_EARTH_RADIUS_METERS


def _is_web_mercator(crs: Any) -> bool:
    projection = None if crs is None else get_crs_components(crs)[0].coordinate_operation
    return projection is not None and ("Pseudo Mercator" in projection.method_name or "Pseudo-Mercator" in crs.name)


def _compute_mercator_scale(northing_meters: float) -> float:
    """Return the ground meters per map meter, at the center of a whole degree of latitude so that tiles agree."""
    isometric_latitude = min(abs(northing_meters) / WEB_MERCATOR_RADIUS_METERS, math.pi)
    latitude = math.degrees(math.atan(math.sinh(isometric_latitude)))
    return math.cos(math.radians(math.floor(latitude) + 0.5))


def _is_equivalent_crs(first: Any, second: Any) -> bool:
    if first.equals(second, ignore_axis_order=True):
        return True
    code = first.to_epsg()
    return code is not None and code == second.to_epsg()


def _format_vertical_wkt(crs: Any, unit_meters: float) -> str:
    """PROJ moves the geoid model out of a name such as "NAVD88 height - GEOID18", where alone WKT 1 can hold it."""
    wkt = _format_wkt_in_unit(crs, unit_meters)
    geoid_name = get_geoid_name(crs).replace('"', "'")
    if not geoid_name or geoid_name in wkt:
        return wkt
    keyword, name, remainder = wkt.split('"', 2)
    return f'{keyword}"{name} - {geoid_name}"{remainder}'


def _format_wkt_in_unit(crs: Any, unit_meters: float) -> str:
    """Return the WKT of a horizontal or vertical CRS, with its axes in a unit of this length."""
    import pyproj

    unbound_crs = get_crs_components(crs)[0]
    is_linear = unit_meters != DEGREES and not unbound_crs.is_geographic
    own_unit = unbound_crs.axis_info[0].unit_conversion_factor
    if is_linear and not math.isclose(own_unit, unit_meters, rel_tol=UNIT_TOLERANCE):
        # The authority's code would imply the old unit.
        definition = {key: value for key, value in unbound_crs.to_json_dict().items() if key not in ("id", "ids")}
        names = (
            name for name, length in WKT_UNIT_NAMES.items() if math.isclose(length, unit_meters, rel_tol=UNIT_TOLERANCE)
        )
        unit = {"type": "LinearUnit", "name": next(names, "unit"), "conversion_factor": unit_meters}
        for axis in definition["coordinate_system"]["axis"]:
            axis["unit"] = unit
        crs = pyproj.CRS.from_json_dict(definition)
    with suppress(pyproj.exceptions.CRSError):
        return crs.to_wkt("WKT1_GDAL")
    return crs.to_wkt()
