"""The strict form of CRS records that delivery specifications require: one record of OGC WKT 1 (2001), on one line."""

import re

from lidarseg.io.las.projection import TEXT_CRS_KEYS
from lidarseg.io.las.vlr import Vlr

PROJECTION_USER_ID = "LASF_Projection"
WKT1_KEYWORDS = ("COMPD_CS[", "PROJCS[", "GEOGCS[")
_QUOTED_TEXT = re.compile(r'"[^"]*"')
_QUOTED_TEXT_OR_WHITESPACE = re.compile(r'("[^"]*")|\s+')
_GEOID_EXTENSION = re.compile(r',EXTENSION\["PROJ4_GRIDS","[^"]*"\]')
_COMPOUND_AUTHORITY = re.compile(r"^(COMPD_CS\[.*\]),AUTHORITY\[[^\]]*\]\]$")
_ESRI_DATUM = re.compile(r'DATUM\["D_|VERTCS\[')


def is_crs_vlr(vlr: Vlr) -> bool:
    """Return whether `vlr` holds WKT or GeoTIFF keys, and is not marked as superseded."""
    user_id, _ = vlr.key
    return user_id == PROJECTION_USER_ID or vlr.key in TEXT_CRS_KEYS


def normalize_wkt(wkt: str) -> str:
    """Return `wkt` without unquoted whitespace, GDAL's geoid extension, or an authority on the compound CRS."""
    wkt = _QUOTED_TEXT_OR_WHITESPACE.sub(lambda match: match[1] or "", wkt)
    wkt = _GEOID_EXTENSION.sub("", wkt)
    return _COMPOUND_AUTHORITY.sub(r"\1]", wkt)


def find_wkt_defect(wkt: str) -> str | None:
    """Return how `wkt` departs from the strict form, as the predicate of a sentence, or None if it does not."""
    if not wkt.lstrip().startswith(WKT1_KEYWORDS):
        return "is not OGC WKT 1"
    if _ESRI_DATUM.search(wkt):
        return "is in Esri's dialect"
    if not wkt.isprintable() or " " in _QUOTED_TEXT.sub("", wkt):
        return "has whitespace outside quotes, or control characters"
    if _GEOID_EXTENSION.search(wkt):
        return "has an EXTENSION tag for the geoid"
    if _COMPOUND_AUTHORITY.match(wkt):
        return "has an AUTHORITY tag on the compound CRS"
    return None
