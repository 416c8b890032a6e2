"""`rasterize`: a DTM, DSM, CHM, land cover or band raster of classified clouds."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lidarseg.commands.batches import open_batch
from lidarseg.core.errors import UsageError, format_suggestion
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, scale_progress
from lidarseg.io.discovery import find_clouds, get_output_name, is_batch
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.formats import LAS_SUFFIXES, PIPE_PATH
from lidarseg.io.outputs import validate_output_directory, validate_output_path, validate_output_paths
from lidarseg.io.reading import Reading
from lidarseg.products.raster_output import RasterTarget, get_preview_path, write_mosaic
from lidarseg.products.raster_tiles import RasterTile, compute_context_distance, prepare_survey, rasterize_job
from lidarseg.products.rasters import RASTER_PRODUCTS, CanopyRaster, RasterProduct
from lidarseg.schema.codes import MAX_CLASS_CODE
from lidarseg.tiling.batch import BatchOptions
from lidarseg.tiling.results import BatchSummary, FileResult

RASTER_SUFFIXES = (".tif", ".tiff")
MIN_RESOLUTION_METERS, MAX_RESOLUTION_METERS = 0.01, 100.0
SCAN_FRACTION = 0.4  # of the time, for progress bars


def rasterize(
    product: Literal["dtm", "dsm", "chm", "landcover", "bands"],
    inputs: Source | Iterable[Source],
    output: Source,
    *,
    resolution: float = 1.0,
    terrain: Sequence[int] = (),
    classes: Sequence[int] = (),
    preview: bool = False,
    independent: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchSummary[Any]:
    """Write Cloud Optimized GeoTIFFs of classified clouds.

    Args:
        product: The kind of raster.
        inputs: Files, directories or patterns.
        output: A `.tif` for one raster of all inputs, or a directory for `NAME.tif` of each.
        resolution: The pixel size in meters.
        terrain: The class codes of the terrain. Default: water, and those that the model marked or else 2 and 11.
        classes: The class codes of a CHM's vegetation. Default: 3 to 5.
        preview: Also write a PNG beside each raster.
        independent, resume, scheduler: As for `predict`. They need a raster for each input.

    Returns:
        One result for each raster. With one raster a failure is raised; in a batch, the summary lists it.
    """
    raster = _create_product(product, resolution, terrain, classes)
    inputs, output = to_path_list(inputs), Path(output)
    sources = find_clouds(inputs)
    is_one_file = output == PIPE_PATH or (output.suffix.lower() in RASTER_SUFFIXES and not output.is_dir())
    has_batch_options = independent or resume or bool(scheduler)
    if is_one_file and has_batch_options and len(sources) > 1:
        raise UsageError("--independent, --resume and --scheduler need a directory as the output, not one .tif")
    if preview and output == PIPE_PATH:
        raise UsageError("--preview needs a file name as the output, not -")
    outputs = _resolve_outputs(output, sources, is_one_file, is_batch(inputs), preview, overwrite or resume)
    details = {"product": raster.name, "resolution": resolution}

    if is_one_file and not has_batch_options:
        with CloudStore(reading) as files:
            clouds = [files.open_cloud(source) for source in sources]
            written = write_mosaic(raster, clouds, RasterTarget(output, overwrite, preview), files, progress)
        point_count = sum(cloud.point_count for cloud in clouds)
        result = FileResult[None](", ".join(map(str, inputs)), str(output), "done", point_count, details=written)
        return BatchSummary([result], details)

    with open_batch("rasterize", BatchOptions(independent, resume, overwrite, scheduler), reading) as batch:
        tiles = batch.open_tiles(sources, outputs, partial(RasterTile, product=raster))
        tiles = batch.scan_tiles(tiles, scale_progress(progress, 0, SCAN_FRACTION))
        batch.run_jobs(
            [prepare_survey(survey, batch) for survey in batch.group_items(tiles)],
            partial(rasterize_job, preview),
            context_meters=compute_context_distance(raster),
            settings=[repr(raster), preview],
            progress=scale_progress(progress, SCAN_FRACTION, 1),
        )
        return batch.summarize_results(is_batch(inputs), **details)


def _create_product(
    name: str, resolution: float, terrain_codes: Sequence[int], vegetation_codes: Sequence[int]
) -> RasterProduct:
    product_type = RASTER_PRODUCTS.get(name.lower())
    if not product_type:
        raise UsageError(f"unknown raster '{name}'; {format_suggestion(name, RASTER_PRODUCTS)}")
    if not MIN_RESOLUTION_METERS <= resolution <= MAX_RESOLUTION_METERS:
        limits = f"{MIN_RESOLUTION_METERS:g} to {MAX_RESOLUTION_METERS:g} meters"
        raise UsageError(f"--resolution takes {limits}, not {resolution:g}")
    if not all(0 <= code <= MAX_CLASS_CODE for code in (*terrain_codes, *vegetation_codes)):
        raise UsageError("--terrain and --classes take class codes from 0 to 255")
    if vegetation_codes and product_type is not CanopyRaster:
        raise UsageError(f"--classes names the vegetation of a chm, and has no meaning for {product_type.name}")
    return product_type(float(resolution), tuple(terrain_codes), tuple(vegetation_codes))


def _resolve_outputs(
    output: Path, sources: Sequence[Path], is_one_file: bool, has_many_inputs: bool, preview: bool, overwrite: bool
) -> list[Path]:
    """Return the paths of the rasters, after validating them and their previews."""
    is_file_name = output.suffix.lower() in LAS_SUFFIXES or (output.suffix and not has_many_inputs)
    if is_one_file or (is_file_name and not output.is_dir()):
        outputs = [output]
        validate_output_path(output, sources, overwrite, RASTER_SUFFIXES)
    else:
        outputs = [output / Path(get_output_name(source)).with_suffix(".tif") for source in sources]
        validate_output_directory(output, create=True)
        validate_output_paths(outputs, sources, overwrite, RASTER_SUFFIXES)
    if preview:
        validate_output_paths([get_preview_path(path) for path in outputs], sources, overwrite, (".png",))
    return outputs
