"""GeoTIFF 1.1 keys as LAS stores them, and their translation to and from WKT.

GDAL does the translation, by way of a one-pixel GeoTIFF in memory. It is imported on demand.
"""

import io
import struct
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.vlr import GEO_ASCII_PARAMS_KEY, GEO_DOUBLE_PARAMS_KEY, GEO_KEY_DIRECTORY_KEY, Vlr

# The record IDs of the three VLRs are the numbers of the corresponding TIFF tags.
DIRECTORY_TAG, DOUBLES_TAG, ASCII_TAG = GEO_KEY_DIRECTORY_KEY[1], GEO_DOUBLE_PARAMS_KEY[1], GEO_ASCII_PARAMS_KEY[1]
INLINE_LOCATION = 0
PIXEL_SCALE_TAG, TIE_POINT_TAG = 33550, 33922
DIRECTORY_VERSION = (1, 1, 0)
DIRECTORY_ENTRY = struct.Struct("<4H")  # key, location, count, value or index; the first entry is the header
ASCII_TERMINATOR = "|"
USER_DEFINED = 32767


class GeoKey(IntEnum):
    MODEL_TYPE = 1024
    GEODETIC_CRS = 2048
    GEODETIC_DATUM = 2050
    ELLIPSOID = 2056
    PROJECTED_CRS = 3072
    PROJECTED_CITATION = 3073
    PROJECTION = 3074
    PROJECTION_METHOD = 3075
    LINEAR_UNIT = 3076
    LINEAR_UNIT_SIZE = 3077
    VERTICAL_CRS = 4096
    VERTICAL_CITATION = 4097
    VERTICAL_UNIT = 4099


class ModelType(IntEnum):
    PROJECTED = 1
    GEOGRAPHIC = 2
    GEOCENTRIC = 3


GeoKeyValue = int | tuple[float, ...] | str
GeoKeys = dict[int, GeoKeyValue]


def read_geo_keys(layout: LasLayout) -> GeoKeys:
    """Return the keys of a layout, without padding entries and without those whose values are missing."""
    directory = layout.get_vlr_data(GEO_KEY_DIRECTORY_KEY) or b""
    doubles = layout.get_vlr_data(GEO_DOUBLE_PARAMS_KEY) or b""
    text = layout.get_vlr_data(GEO_ASCII_PARAMS_KEY) or b""
    shorts = np.frombuffer(directory, "<u2", len(directory) // DIRECTORY_ENTRY.size * 4)
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8)
    return _decode_keys(shorts, tuple(numbers.tolist()), text.decode("ascii", errors="replace"))


def with_geo_keys(layout: LasLayout, keys: GeoKeys) -> LasLayout:
    """Return `layout` with `keys` in place of its own."""
    directory, doubles, text = _encode_keys(keys)
    layout = layout.without_vlrs([GEO_DOUBLE_PARAMS_KEY, GEO_ASCII_PARAMS_KEY])
    layout = layout.with_vlr(Vlr.from_key(GEO_KEY_DIRECTORY_KEY, np.array(directory, "<u2").tobytes(), "GeoTIFF keys"))
    if doubles:
        layout = layout.with_vlr(Vlr.from_key(GEO_DOUBLE_PARAMS_KEY, np.array(doubles, "<f8").tobytes()))
    if text:
        layout = layout.with_vlr(Vlr.from_key(GEO_ASCII_PARAMS_KEY, text.encode("ascii", errors="replace") + b"\0"))
    return layout


def convert_geo_keys_to_wkt(keys: Mapping[int, GeoKeyValue]) -> str:
    """Return the horizontal CRS that `keys` define, or an empty string if GDAL finds none."""
    import rasterio
    from PIL import Image

    horizontal_keys = {key: value for key, value in keys.items() if key < GeoKey.VERTICAL_CRS}
    tags = {tag: value for tag, value in zip((DIRECTORY_TAG, DOUBLES_TAG, ASCII_TAG), _encode_keys(horizontal_keys))}
    tags |= {PIXEL_SCALE_TAG: (2.0, 2.0, 0.0), TIE_POINT_TAG: (0.0,) * 6}  # rasterio warns if there is no transform
    tiff = io.BytesIO()
    Image.new("L", (1, 1)).save(tiff, "TIFF", tiffinfo={tag: value for tag, value in tags.items() if value})
    try:
        with rasterio.Env(), rasterio.MemoryFile(tiff.getvalue()) as file, file.open(driver="GTiff") as raster:
            return raster.crs.to_wkt() if raster.crs else ""
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError):
        return ""


def convert_wkt_to_geo_keys(horizontal_wkt: str) -> GeoKeys:
    """Return the keys of a horizontal CRS."""
    import rasterio
    from PIL import Image

    profile = {"driver": "GTiff", "width": 1, "height": 1, "count": 1, "dtype": "uint8"}
    with rasterio.Env(), rasterio.MemoryFile() as file:
        file.open(**profile, crs=horizontal_wkt, transform=rasterio.Affine.scale(2, -2), geotiff_version="1.0").close()
        tags = Image.open(io.BytesIO(file.read()), formats=["TIFF"]).getexif()
        doubles = tuple(np.atleast_1d(tags.get(DOUBLES_TAG, ())).tolist())
        return _decode_keys(np.array(tags.get(DIRECTORY_TAG, ()), int), doubles, tags.get(ASCII_TAG, ""))


def _decode_keys(directory: np.ndarray, doubles: tuple[float, ...], text: str) -> GeoKeys:
    keys: GeoKeys = {}
    for key, location, count, value in directory.reshape(-1, 4)[1:].tolist():
        if location == INLINE_LOCATION and key:
            keys[key] = value
        elif location == DOUBLES_TAG and value < len(doubles):
            keys[key] = doubles[value : value + max(count, 1)]
        elif location == ASCII_TAG and value < len(text):
            keys[key] = text[value : value + count].replace("\0", ASCII_TERMINATOR).rstrip(ASCII_TERMINATOR)
    return keys


def _encode_keys(keys: Mapping[int, GeoKeyValue]) -> tuple[tuple[int, ...], tuple[float, ...], str]:
    """Return the values of the directory, the doubles and the ASCII tag."""
    directory = [*DIRECTORY_VERSION, len(keys)]
    doubles: list[float] = []
    text = ""
    for key, value in sorted(keys.items()):
        if isinstance(value, str):
            directory += [int(key), ASCII_TAG, len(value) + 1, len(text)]
            text += value + ASCII_TERMINATOR
        elif isinstance(value, tuple):
            directory += [int(key), DOUBLES_TAG, len(value), len(doubles)]
            doubles += value
        else:
            directory += [int(key), INLINE_LOCATION, 1, int(value)]
    return tuple(directory), tuple(doubles), text
