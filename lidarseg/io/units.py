"""Units of length, and `--units`."""

from dataclasses import dataclass
from typing import Any

from lidarseg.core.errors import UsageError, format_suggestion

DEGREES = 0.0  # takes the place of a unit's length where coordinates are angles
METERS_PER_UNIT = {"m": 1.0, "ft": 0.3048, "us-ft": 1200 / 3937, "degrees": DEGREES}
UNIT_TOLERANCE = 1e-7  # relative: WKT often has only 7 digits, and the two feet differ by 2e-6


@dataclass(frozen=True)
class CrsDeclaration:
    """What one source (WKT, GeoTIFF keys or `--units`) declares. A value is None where the source is silent.

    Attributes:
        horizontal: Meters per unit of X and Y, or `DEGREES`.
        vertical: Meters per unit of Z.
        crs: A `pyproj.CRS`.
        is_geocentric: Whether the coordinates are Earth-centered.
    """

    horizontal: float | None = None
    vertical: float | None = None
    crs: Any = None
    is_geocentric: bool = False


def parse_units(units: str) -> CrsDeclaration:
    """Parse `--units`: one unit, or a horizontal and a vertical one separated by a comma."""
    names = [name.strip().lower() for name in units.split(",")]
    for name in names:
        if name not in METERS_PER_UNIT:
            raise UsageError(f"unknown unit '{name}'; {format_suggestion(name, METERS_PER_UNIT)}")
    if len(names) > 2 or names[1:] == ["degrees"]:
        raise UsageError("--units takes a horizontal unit and, after a comma, a vertical one, such as m,ft")
    vertical_name = "m" if names[-1] == "degrees" else names[-1]
    return CrsDeclaration(METERS_PER_UNIT[names[0]], METERS_PER_UNIT[vertical_name])
