"""Writing a rendered raster, and its preview."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.core.progress import ProgressCallback, scale_progress
from lidarseg.io.atomic import open_atomic_output, write_atomic_output
from lidarseg.io.cloud import Cloud
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.geotiff import Georeference, write_cog
from lidarseg.products.pixels import PixelWindow
from lidarseg.products.raster_preview import draw_raster_preview
from lidarseg.products.raster_renderer import PointExtent, RasterRenderer
from lidarseg.products.rasters import RasterProduct
from lidarseg.tiling.resume import seal_output

MAX_RASTER_PIXELS = 2_000_000_000  # no-data included: GDAL compresses every pixel of the bounding box
STAMP_TAG = "LIDARSEG_STAMP"
LOADING_FRACTION = 0.6  # of the time, for progress bars


@dataclass(frozen=True)
class RasterTarget:
    """An output GeoTIFF, and how to write it."""

    path: Path
    overwrite: bool
    preview: bool
    stamp: str | None = None  # for --resume


def get_preview_path(raster_path: Path) -> Path:
    """Return the path of the PNG beside a raster."""
    return raster_path.with_suffix(".png")


def write_mosaic(
    product: RasterProduct, clouds: Sequence[Cloud], target: RasterTarget, files: CloudStore, progress: ProgressCallback
) -> dict[str, Any]:
    """Write one raster of all `clouds`, decoding each of them once. Returns the details of `write_raster`."""
    clouds = [cloud for cloud in clouds if cloud.point_count] or clouds
    first_system = clouds[0].coordinate_system
    for cloud in clouds:
        product.validate_header(cloud)
        system = cloud.coordinate_system
        if not (system.shares_coordinates(first_system) and system.is_same_metric_space(first_system)):
            advice = "reproject it, or give a directory as the output"
            raise FileError(cloud.name, f"has another CRS or unit than {clouds[0].name}; {advice}")

    with ArrayStore(files.reading.scratch) as store:
        renderer, extents = RasterRenderer(product, store), []
        step = LOADING_FRACTION / len(clouds)
        for index, cloud in enumerate(clouds):
            extents.append(
                renderer.add_cloud(cloud, progress=scale_progress(progress, index * step, (index + 1) * step))
            )
            product.validate_tile(cloud, extents[-1].codes)
        extent = reduce(PointExtent.merge_with, extents)
        if not extent.point_count:
            raise FileError(clouds[0].name, "has no points to make a raster of")
        product.validate_classes(clouds[0], extent.codes)
        return write_raster(renderer, clouds[0], extent, target, files, scale_progress(progress, LOADING_FRACTION, 1))


def write_raster(
    renderer: RasterRenderer,
    cloud: Cloud,
    extent: PointExtent,
    target: RasterTarget,
    files: CloudStore,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Render the pixels that cover `extent`, and write them in the CRS and units of `cloud`.

    Returns:
        JSON details: `width` and `height` in pixels, and the path of the `preview` or None.
    """
    window = PixelWindow.from_point_bounds(extent.bounds, renderer.product.resolution)
    height, width = window.shape
    if math.prod(window.shape) > MAX_RASTER_PIXELS:
        size = f"{width:,} by {height:,} pixels, and the limit is {MAX_RASTER_PIXELS:,}"
        raise FileError(cloud.name, f"would need {size}; write a raster for each tile, or use a coarser --resolution")
    system = cloud.coordinate_system
    pixel_size = window.resolution / system.horizontal
    georeference = Georeference(
        system.to_wkt(), window.west * pixel_size, window.north * pixel_size, pixel_size, width, height
    )
    bands = renderer.product.describe_bands(cloud, extent.codes)
    if target.stamp:
        bands = replace(bands, tags={**bands.tags, STAMP_TAG: target.stamp})

    scratch_path = files.create_scratch_path(".tif")
    with attach_file_context(target.path):
        write_cog(scratch_path, georeference, bands, renderer.render_blocks(window, bands, system.vertical, progress))
    preview_path = get_preview_path(target.path) if target.preview else None
    if preview_path:  # first, since the raster's stamp marks both files as finished
        picture = draw_raster_preview(scratch_path, bands, window.resolution / system.vertical)
        write_atomic_output(preview_path, picture, overwrite=target.overwrite)
    finalize = seal_output if target.stamp else None
    with (
        open_atomic_output(target.path, files.reading.scratch, overwrite=target.overwrite, finalize=finalize) as stream,
        scratch_path.open("rb") as finished,
    ):
        shutil.copyfileobj(finished, stream)
    scratch_path.unlink()
    return {"width": width, "height": height, "preview": preview_path and str(preview_path)}
