"""`explain`: where a model finds the evidence for a class."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import UsageError, attach_file_context, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.evaluation.sampling import MAX_SAMPLE_POINTS, PointSampler, SampleBudget
from lidarseg.features.bands import BandSamples
from lidarseg.features.gain import Gain, check_band_scale, estimate_gains, get_checked_fields, require_fields
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.saliency import CloudSaliency, SaliencyModel
from lidarseg.io.atomic import write_atomic_output
from lidarseg.io.cloud import Cloud
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.las.conversion import convert_points
from lidarseg.io.las.extra_bytes import DESCRIPTION_PREFIX, ExtraBytesDescriptor
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.model_file import ModelOrigin
from lidarseg.io.outputs import validate_output_path
from lidarseg.io.reading import Reading
from lidarseg.report.saliency import draw_saliency_sheet
from lidarseg.schema.codes import BUILDING
from lidarseg.schema.metadata import ModelMetadata


@dataclass(frozen=True)
class ExplainResult:
    """What `explain` wrote. The field names are keys of the JSON output."""

    output: Path
    picture: Path | None
    model: str
    code: int  # of the class
    name: str  # of the class
    field: str
    points: int


def explain(
    input: Source,
    output: Source,
    *,
    target: str | int | None = None,
    picture: Source | None = None,
    model: Source | None = None,
    gain: Gain = None,
    device: str = "auto",
    overwrite: bool = False,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ExplainResult:
    """Copy the cloud `input` to `output` with the field `saliency` (Grad-CAM, in percent) added, and draw it.

    Args:
        target: The name or code of the class. Default: class 6, or else the model's first.
        picture: A .png file. Default: beside `output`, with its name; none if `output` is a pipe.
        model, gain, device: As for `predict`.
    """
    source, output = Path(input), Path(output)
    context = PredictionContext.from_model(model, gain=gain, device=device, precision="float32", reading=reading)
    metadata = context.model.metadata
    class_index = _find_class_index(metadata, target)
    definition = metadata.classes[class_index]
    validate_output_path(output, [source, context.model.path], overwrite)
    picture_path = _resolve_picture_path(picture, source, output, overwrite)
    if source.is_dir():
        raise UsageError(f"{source}: is a directory, and explain takes one file")
    logger.info(f"Model: {context.model.name} ({context.model_origin})")
    saliency_model = SaliencyModel(context.model, class_index, device)

    with CloudStore(reading) as files, ArrayStore(files.reading.scratch) as store:
        cloud = files.open_cloud(source)
        require_fields(metadata.inputs, cloud, is_fallback_model=context.model_origin is ModelOrigin.BUNDLED)
        field = cloud.layout.find_available_name("saliency", "u1")
        descriptor = ExtraBytesDescriptor.from_dtype(field, "u1", DESCRIPTION_PREFIX + "Grad-CAM, per cent")
        with attach_file_context(cloud.name):
            layout = cloud.layout.with_extras([descriptor])
        with cloud.cache_chunks(store):
            _settle_gains(context, cloud)
            saliency = saliency_model.compute_saliency(context, cloud, store, progress)
            sampler = PointSampler(cloud, SampleBudget(MAX_SAMPLE_POINTS))
            with attach_file_context(output):
                files.write_cloud(output, layout, _build_chunks(saliency, layout, field, sampler), overwrite=overwrite)
    if picture_path and (sample := sampler.build_sample()):
        caption = f"Grad-CAM of {Path(context.model.name).name} on {Path(cloud.name).name}"
        sheet = draw_saliency_sheet(sample, metadata.classes, definition.name, caption)
        write_atomic_output(picture_path, sheet, overwrite=overwrite)
    model_name = context.model.name
    return ExplainResult(output, picture_path, model_name, definition.code, definition.name, field, cloud.point_count)


def _find_class_index(metadata: ModelMetadata, target: str | int | None) -> int:
    """Return the index among the model's classes of the name or code `target`."""
    index_by_name, index_by_code = {}, {}
    for index, definition in enumerate(metadata.classes):
        index_by_name[definition.name.lower()] = index
        index_by_code[str(definition.code)] = index
        for layer in definition.layers:
            index_by_code.setdefault(str(layer.code), index)
    if target is None:
        return index_by_code.get(str(BUILDING), 0)
    indices, key = index_by_name | index_by_code, str(target).strip().lower()
    if key not in indices:
        raise UsageError(f"the model has no class '{target}'; {format_suggestion(key, index_by_name)}")
    return indices[key]


def _resolve_picture_path(picture: Source | None, source: Path, output: Path, overwrite: bool) -> Path | None:
    if not picture and output == PIPE_PATH:
        return None
    path = Path(picture) if picture else output.with_suffix(".png")
    if path == PIPE_PATH:
        raise UsageError("--picture needs a file name")
    validate_output_path(path, [source], overwrite, [".png"])
    return path


def _settle_gains(context: PredictionContext, cloud: Cloud) -> None:
    """Estimate `context.gains` if they are automatic, and check that the bands are then on the model's scale."""
    feature_spec = context.model.metadata.inputs
    samples = BandSamples(get_checked_fields(feature_spec))
    for records in cloud.iter_chunks():
        samples.add_points(cloud, records)
    if context.needs_gain_estimate:
        context.gains = estimate_gains(feature_spec, samples)
    check_band_scale(feature_spec, context.gains, cloud.name, samples, samples)


def _build_chunks(
    saliency: CloudSaliency, layout: LasLayout, field: str, sampler: PointSampler
) -> Iterator[np.ndarray]:
    """Yield the output records, and add them to `sampler` for the picture."""
    for chunk in saliency.iterate_chunks():
        records = convert_points(chunk.records, saliency.loaded.cloud.layout, layout)
        layout.get_stored_field(records, field)[:] = chunk.percent
        sampler.add_chunk(
            chunk.records, chunk.is_classified, chunk.predicted_codes, chunk.predicted_codes, chunk.percent
        )
        yield records
