"""Writing a classified cloud: the input's points in the input's order, with their provenance, as one atomic file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import attach_file_context
from lidarseg.core.version import __version__
from lidarseg.inference.context import ModelItem, PredictionContext
from lidarseg.inference.output_records import OutputRecordBuilder
from lidarseg.inference.predictor import ClassifiedCloud, list_model_fields
from lidarseg.io.cloud import Cloud, compute_point_fingerprint
from lidarseg.io.las.layer_copy import LayerCopy, plan_layer_copy
from lidarseg.schema.codes import NEVER_CLASSIFIED, UNCLASSIFIED
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.tiling.batch import JobWorkspace
from lidarseg.tiling.jobs import Job
from lidarseg.tiling.results import FileResult
from lidarseg.tiling.resume import seal_output

OutputInspector = Callable[[PredictionContext, Cloud, Cloud], Any]
"""Receives the classified cloud and its input before the output is written. Its result becomes the payload."""


@dataclass(eq=False)
class PredictionItem(ModelItem):
    """A tile that `predict` classifies and writes."""

    inspect_output: OutputInspector | None = None


def prepare_output(context: PredictionContext, item: PredictionItem) -> None:
    """Refuse an item whose output cannot be written, and limit decoding to the fields that its prediction needs."""
    builder = OutputRecordBuilder(item.cloud, context.model.metadata, context.options, {})
    if layer_copy := _plan_layer_copy(item, builder):
        item.cached_fields = [*list_model_fields(context, [item.cloud]), *layer_copy.required_fields]


def _plan_layer_copy(item: PredictionItem, builder: OutputRecordBuilder) -> LayerCopy | None:
    assert item.output
    if item.inspect_output:  # it may read any field
        return None
    return plan_layer_copy(item.cloud, builder.layout, item.output, builder.changed_fields)


def write_classified_cloud(
    context: PredictionContext,
    job: Job[PredictionItem],
    item: PredictionItem,
    classified: ClassifiedCloud,
    workspace: JobWorkspace,
) -> FileResult[Any]:
    """Apply `--keep`, `--only` and the profile to the results of one of `job.targets`, and write its output."""
    assert item.output
    context = context.with_item_gains(item)
    provenance = _build_provenance(context, item.cloud, job.get_stamp(item))
    builder = OutputRecordBuilder(item.cloud, context.model.metadata, context.options, provenance)
    layer_copy = _plan_layer_copy(item, builder)
    fields = layer_copy.required_fields if layer_copy else None
    chunks: Iterable[np.ndarray] = classified.map_results(builder.build_chunk, fields)
    payload = None
    with attach_file_context(item.output), ArrayStore(context.reading.scratch) as store:
        if item.inspect_output:  # before writing, so that an error in it leaves no output
            stored_chunks = [store.store_array(chunk) for chunk in chunks]
            output_cloud = Cloud(builder.layout, stored_chunks, item.name, context.reading.units)
            payload = item.inspect_output(context, output_cloud, item.cloud)
            chunks = output_cloud.iter_chunks()
        workspace.files.write_cloud(
            item.output,
            builder.layout,
            chunks,
            overwrite=job.check_overwrite(item),
            finalize=seal_output,
            layer_copy=layer_copy,
        )
    expected_codes = [NEVER_CLASSIFIED, UNCLASSIFIED, *context.options.only, *builder.output_codes]
    replaced_counts = builder.changed_counts.copy()
    replaced_counts[expected_codes] = 0
    details = {"classes": _format_counts(builder.class_counts), "replaced_classes": _format_counts(replaced_counts)}
    return FileResult(item.name, str(item.output), "done", item.cloud.point_count, details=details, payload=payload)


def _build_provenance(context: PredictionContext, cloud: Cloud, stamp: str) -> dict[str, Any]:
    """Outputs are shared with others, so this holds file names and never paths."""
    provenance = {
        "version": __version__,
        "model": context.model.path.name,
        "stamp": stamp,
        "model_digest": context.model_digest,
        "gains": context.gains,
        "trained_on": _is_training_file(context.model.metadata, cloud),
    }
    if context.options.profile:
        provenance["profile"] = context.options.profile.name
    return provenance


def _is_training_file(metadata: ModelMetadata, cloud: Cloud) -> bool:
    # A fingerprint begins with the point count, which rules out most files without reading them.
    fingerprints = [record.fingerprint for record in metadata.trained_on]
    if not any(fingerprint[:1] == (cloud.point_count,) for fingerprint in fingerprints):
        return False
    chunk_fingerprints = [compute_point_fingerprint(records) for records in cloud.iter_chunks(only=())]
    return bool(chunk_fingerprints) and tuple(np.sum(chunk_fingerprints, axis=0).tolist()) in fingerprints


def _format_counts(counts: np.ndarray) -> dict[str, int]:
    """Return the nonzero counts by class code, in their JSON form."""
    return {str(code): int(counts[code]) for code in np.flatnonzero(counts)}
