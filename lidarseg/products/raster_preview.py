"""PNG previews of rasters."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from lidarseg.io.geotiff import BandFormat, read_reduced

MAX_PREVIEW_PIXELS = 1600
SUN_DIRECTION = np.array([-0.5, 0.5, np.sqrt(0.5)])  # (east, north, up): from the north-west, 45 degrees high
STRETCH_PERCENTILES = (2, 98)


def draw_raster_preview(path: Path, bands: BandFormat, pixel_size_in_z_unit: float) -> bytes:
    """Return a PNG of the GeoTIFF at `path`: class colors, a false-color composite, or else a hillshade.

    No-data is transparent.
    """
    pixels, reduction = read_reduced(path, MAX_PREVIEW_PIXELS)
    if bands.colors:
        rgb = color_classes(pixels[0].filled(0), bands)
    elif len(pixels) > 1:
        rgb = np.stack([_stretch_band(band) for band in pixels[:3]], axis=-1)
    else:
        shade = compute_hillshade(pixels[0].filled(np.nan), pixel_size_in_z_unit * reduction)
        rgb = np.repeat(255 * shade[..., None], 3, axis=-1)
    alpha = np.where(np.ma.getmaskarray(pixels).all(axis=0), 0, 255)
    stream = io.BytesIO()
    Image.fromarray(np.dstack([rgb, alpha]).round().astype(np.uint8)).save(stream, "PNG")
    return stream.getvalue()


def compute_hillshade(elevations: np.ndarray, pixel_size: float) -> np.ndarray:
    """Return the illumination, 0 to 1, of north-up `elevations`. `pixel_size` is in their unit. NaN is flat."""
    southward_slope, eastward_slope = np.gradient(np.pad(elevations, 1, mode="edge"), pixel_size)
    normals = np.nan_to_num(np.dstack([-eastward_slope, southward_slope, np.ones_like(eastward_slope)]))[1:-1, 1:-1]
    return (normals @ SUN_DIRECTION / np.linalg.norm(normals, axis=-1)).clip(0, 1)


def color_classes(codes: np.ndarray, bands: BandFormat) -> np.ndarray:
    """Return the RGB colors, shape (height, width, 3), of a categorical raster."""
    table = np.zeros((256, 3), np.uint8)
    for code, color in bands.colors.items():
        table[code] = list(bytes.fromhex(color[1:]))
    return table[codes]


def _stretch_band(band: np.ma.MaskedArray) -> np.ndarray:
    if not band.count():
        return np.zeros(band.shape)
    return np.interp(band.filled(-np.inf), np.percentile(band.compressed(), STRETCH_PERCENTILES), (0, 255))
