"""Cloud Optimized GeoTIFFs (COG), written block by block and read back reduced, through rasterio."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.enums import Resampling
from rasterio.errors import RasterioError
from rasterio.transform import Affine
from rasterio.windows import Window

from lidarseg.core.errors import LidarsegError
from lidarseg.core.parallel import get_thread_count

GDAL_CACHE_BYTES = 64 << 20
DEFLATE_LEVEL = 2


@dataclass(frozen=True)
class BandFormat:
    """What the pixels of a raster mean."""

    names: tuple[str, ...]
    dtype: str
    no_data: float
    unit: str = ""
    colors: Mapping[int, str] = field(default_factory=dict)  # "#rrggbb" for each value of a categorical raster
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Georeference:
    """A north-up grid of square pixels. Lengths are in the unit of the CRS."""

    wkt: str
    west: float
    north: float
    pixel_size: float
    width: int
    height: int


@dataclass(frozen=True)
class RasterBlock:
    """Pixels, shape (band_count, height, width), and the offset of the first one from the north-west corner."""

    pixels: np.ndarray
    column_offset: int
    row_offset: int


def write_cog(path: Path, georeference: Georeference, bands: BandFormat, blocks: Iterable[RasterBlock]) -> None:
    """Write `blocks` to the scratch file `path`. Pixels in no block are no-data.

    GDAL can only copy into the COG layout, so the blocks go to a sparse, uncompressed file beside `path` first.
    """
    draft_path = path.with_suffix(".draft.tif")
    size = georeference.pixel_size
    with _configure_gdal():
        with rasterio.open(
            draft_path,
            "w",
            driver="GTiff",
            width=georeference.width,
            height=georeference.height,
            count=len(bands.names),
            dtype=bands.dtype,
            nodata=bands.no_data,
            crs=georeference.wkt or None,
            transform=Affine(size, 0, georeference.west, 0, -size, georeference.north),
            tiled=True,
            sparse_ok=True,
            bigtiff="IF_SAFER",
        ) as draft:
            draft.descriptions = bands.names
            draft.units = (bands.unit,) * len(bands.names)
            draft.update_tags(**bands.tags)
            if bands.colors:
                draft.write_colormap(1, {code: tuple(bytes.fromhex(rgb[1:])) for code, rgb in bands.colors.items()})
            for block in blocks:
                _, height, width = block.pixels.shape
                draft.write(block.pixels, window=Window(block.column_offset, block.row_offset, width, height))
        rasterio.shutil.copy(
            draft_path,
            path,
            driver="COG",
            compress="DEFLATE",
            level=DEFLATE_LEVEL,
            predictor="NO" if bands.colors else "YES",
            overview_resampling="NEAREST" if bands.colors else "AVERAGE",
            bigtiff="IF_SAFER",
            sparse_ok=True,
            num_threads=get_thread_count(),
        )
    draft_path.unlink()


def read_reduced(path: Path, max_side: int) -> tuple[np.ma.MaskedArray, float]:
    """Return a raster's bands, at most `max_side` pixels wide and high, and the factor by which they were reduced."""
    with _configure_gdal(), rasterio.open(path) as raster:
        factor = max(1.0, max(raster.shape) / max_side)
        shape = [max(1, round(side / factor)) for side in raster.shape]
        return raster.read(out_shape=(raster.count, *shape), masked=True, resampling=Resampling.nearest), factor


@contextmanager
def _configure_gdal() -> Iterator[None]:
    """Bound GDAL's cache, which defaults to 5% of the RAM, forbid sidecar files, and convert its errors."""
    try:
        with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES, GDAL_PAM_ENABLED=False):
            yield
    except (RasterioError, CPLE_BaseError) as error:
        raise LidarsegError(f"could not be written; is the scratch disk full? ({error.__cause__ or error})") from None
