"""`normalize`: add the height above the terrain, and intensities scaled from 0 to 1.

Both are new fields. Z and the intensities stay unchanged, since a model needs them as they were in training.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError, UsageError, attach_file_context
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger, scale_progress
from lidarseg.features.bands import BandSamples
from lidarseg.io.cloud import Cloud
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.conversion import convert_points
from lidarseg.io.las.extra_bytes import BAND_NO_DATA, DESCRIPTION_PREFIX, ExtraBytesDescriptor
from lidarseg.io.las.layout import LasLayout, normalize_field_name
from lidarseg.io.las.reader import LasFile
from lidarseg.io.outputs import validate_output_path
from lidarseg.io.reading import Reading
from lidarseg.schema.features import FUSED_FIELDS
from lidarseg.terrain.normalization import HEIGHT_DIMENSION, compute_heights

INTENSITY_QUANTILES = (0.01, 0.99)  # the intensities that become 0 and 1
HEIGHTS_FRACTION = 0.7  # of the time, for progress bars


def normalize(
    input: Source,
    output: Source,
    *,
    height: bool = True,
    intensity: bool = True,
    terrain: Sequence[int] = (),
    overwrite: bool = False,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Copy the cloud `input` to `output`, with normalized fields added.

    Args:
        height: Add `HeightAboveGround`, in the unit of Z.
        intensity: Add `NAME_norm` for the intensity, or for each band of a fused cloud.
        terrain: The class codes of the terrain. Default: water, and those that the model marked or else 2 and 11.
            If the cloud has none of the default codes, the bundled model finds its ground; its classes stay.
    """
    input, output = Path(input), Path(output)
    if not (height or intensity):
        raise UsageError("normalize has nothing to do without height and intensity")
    validate_output_path(output, [input], overwrite)
    with CloudStore(reading) as files, ArrayStore(files.reading.scratch) as store:
        cloud = files.open_cloud(input)
        with cloud.cache_chunks(store):
            ranges = _measure_intensity_ranges(cloud) if intensity else {}
            layout = _add_fields(cloud, height, list(ranges))
            height_progress = scale_progress(progress, 0, HEIGHTS_FRACTION)
            heights = _iterate_heights(cloud, terrain, files, store, height_progress) if height else None
            files.write_cloud(output, layout, _build_chunks(cloud, layout, heights, ranges), overwrite=overwrite)
    progress(1)


def _measure_intensity_ranges(cloud: Cloud) -> dict[str, np.ndarray | None]:
    """Return the `INTENSITY_QUANTILES` of each band, or None for a band without values."""
    bands = [name for name in FUSED_FIELDS if name in cloud.layout.field_names] or ["intensity"]
    samples = BandSamples(bands)
    for records in cloud.iter_chunks():
        samples.add_points(cloud, records)
    values = {name: samples.get_values(name) for name in bands}
    return {name: np.quantile(values[name], INTENSITY_QUANTILES) if len(values[name]) else None for name in bands}


def _add_fields(cloud: Cloud, has_height: bool, bands: Sequence[str]) -> LasLayout:
    """Return the cloud's layout with the new fields, which replace any of the same names."""
    added = []
    if has_height:
        added.append(ExtraBytesDescriptor.from_dtype(HEIGHT_DIMENSION, "<f4", DESCRIPTION_PREFIX + "in the unit of Z"))
    for name in bands:
        added.append(
            ExtraBytesDescriptor.from_dtype(f"{name}_norm", "<f4", DESCRIPTION_PREFIX + "0 to 1", BAND_NO_DATA)
        )
    added_names = {normalize_field_name(extra.name) for extra in added}
    kept = tuple(extra for extra in cloud.layout.extras if normalize_field_name(extra.name) not in added_names)
    with attach_file_context(cloud.name):
        return replace(cloud.layout, extras=kept).with_extras(added)


def _iterate_heights(
    cloud: LasFile, terrain_codes: Sequence[int], files: CloudStore, store: ArrayStore, progress: ProgressCallback
) -> Iterator[np.ndarray]:
    """Yield the heights in meters, for each chunk of `cloud`."""
    loaded = compute_heights(cloud, terrain_codes, store, progress)
    if loaded is None and not terrain_codes:
        logger.info(f"{cloud.name} has no terrain class, so the bundled model finds its ground.")
        loaded = compute_heights(_classify_cloud(cloud, files, store, progress), (), store, ignore_progress)
    if loaded is None:
        raise FileError(cloud.name, "has no point on the terrain, so it has no heights above it")
    for _, heights in loaded.iterate_results(None, np.float32):
        yield heights


def _classify_cloud(cloud: LasFile, files: CloudStore, store: ArrayStore, progress: ProgressCallback) -> Cloud:
    """Return `cloud`, in the same chunks, with the classes of the bundled model."""
    from lidarseg.inference.context import PredictionContext
    from lidarseg.inference.predictor import classify_cloud

    context = PredictionContext.from_model("bundled", reading=files.reading)
    chunks = []
    for predicted in classify_cloud(context, cloud, store, progress).iterate_chunks():
        records = predicted.records.copy()
        is_valid = cloud.get_valid_mask(records)
        codes = np.where(is_valid, predicted.codes, cloud.get_field_values(records, "classification"))
        cloud.layout.get_stored_field(records, "classification")[:] = codes
        chunks.append(store.store_array(records))
    return Cloud(cloud.layout.with_provenance({}), chunks, cloud.name, files.reading.units)


def _build_chunks(
    cloud: Cloud, layout: LasLayout, heights: Iterator[np.ndarray] | None, ranges: Mapping[str, np.ndarray | None]
) -> Iterator[np.ndarray]:
    for records in cloud.iter_chunks():
        output = convert_points(records, cloud.layout, layout)
        if heights is not None:
            layout.get_stored_field(output, HEIGHT_DIMENSION)[:] = next(heights) / cloud.coordinate_system.vertical
        for name, limits in ranges.items():
            scaled = np.nan if limits is None else np.interp(cloud.get_field_values(records, name), limits, (0, 1))
            layout.get_stored_field(output, f"{name}_norm")[:] = np.nan_to_num(scaled, nan=BAND_NO_DATA)
        yield output
