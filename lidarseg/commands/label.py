"""`label`: set the classes of clouds from vector and raster layers."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.commands.batches import open_batch
from lidarseg.core.errors import UsageError
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger, scale_progress
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.predictor import classify_job
from lidarseg.io.discovery import find_clouds, get_output_name, is_batch
from lidarseg.io.outputs import resolve_output_paths
from lidarseg.io.reading import Reading
from lidarseg.labels.assignment import GuideChunks, assign_features, create_blank_guide, create_guides
from lidarseg.labels.labeled_records import build_labeled_records, create_labeled_layout
from lidarseg.labels.layer_stack import LayerStack, locate_layer, read_layer_stack
from lidarseg.labels.layers import NO_FEATURE, CloudExtent, FeatureClassifier, LabelLayer
from lidarseg.labels.strata import Stratum
from lidarseg.schema.class_map import ClassDefinition, ClassMap
from lidarseg.schema.codes import CLASS_CODE_COUNT, NEVER_CLASSIFIED
from lidarseg.tiling.batch import BatchOptions, JobWorkspace
from lidarseg.tiling.items import TileItem
from lidarseg.tiling.jobs import Job, write_targets
from lidarseg.tiling.results import BatchSummary, FileResult
from lidarseg.tiling.resume import seal_output

SCAN_PROGRESS, PREDICTION_PROGRESS = 0.1, 0.8  # where these stages end, in the run and in a job

FeatureCounts = Counter[int]
"""The number of labeled points, by index in `LayerStack.features`."""


def label(
    inputs: Source | Iterable[Source],
    output: Source,
    *,
    layer: Source | LabelLayer | Sequence[Source | LabelLayer],
    field: str | None = None,
    class_code: int | str | None = None,
    buffer: float | None = None,
    lookup: Source | None = None,
    stratum: str | None = None,
    classes: Source | None = None,
    independent: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    device: str = "auto",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchSummary[FeatureCounts]:
    """Label one file into `output`, or a directory or several files into the directory `output`.

    `layer` is one or more files; later ones win. `field`, `class_code` (`--class`), `buffer` (meters), `lookup` and
    `stratum` apply to every layer, except where a `LabelLayer` has its own. Points that no feature labels get class 0.
    The summary's details have the points for each class (`classes`) and for each feature (`features`).
    """
    inputs = to_path_list(inputs)
    class_map = ClassMap.from_source(classes)
    layers = _resolve_layers(layer, LabelLayer("", field, class_code, buffer, lookup, stratum))
    layer_files = [*(locate_layer(item)[0] for item in layers), *(Path(item.lookup) for item in layers if item.lookup)]
    classifiers = [(item, FeatureClassifier(item, class_map)) for item in layers]
    sources, has_many = find_clouds(inputs), is_batch(inputs)
    names = [get_output_name(source) for source in sources]
    outputs = resolve_output_paths(Path(output), names, has_many, [*sources, *layer_files], overwrite or resume)
    context = PredictionContext.from_model("bundled", device=device, reading=reading)

    with open_batch("label", BatchOptions(independent, resume, overwrite, scheduler), reading) as batch:
        items = batch.open_tiles(sources, outputs, context.create_item)
        items = batch.scan_tiles(items, scale_progress(progress, 0, SCAN_PROGRESS), needs_bounds=True)
        extents = [_get_extent(item) for item in items if item.cloud.point_count]
        stack = read_layer_stack(classifiers, extents) if extents else LayerStack([])
        codes = {feature.code for feature in stack.features} | {entry.code for entry in class_map.classes}
        definitions = [class_map.get_class_definition(code) for code in sorted(codes - {NEVER_CLASSIFIED})]
        results = batch.run_jobs(
            batch.group_items(items),
            _JobLabeler(stack, definitions, context),
            context_meters=context.context_meters,
            settings=[
                context.model_digest,
                [source.digest for source in stack.sources],
                list(map(asdict, definitions)),
            ],
            progress=scale_progress(progress, SCAN_PROGRESS, 1),
        )
        return batch.summarize_results(has_many, **_summarize_counts(stack, definitions, results))


@dataclass(frozen=True)
class _JobLabeler:
    """Labels and writes the targets of one job."""

    stack: LayerStack
    classes: list[ClassDefinition]
    context: PredictionContext

    def __call__(
        self, job: Job[Any], workspace: JobWorkspace, progress: ProgressCallback
    ) -> list[FileResult[FeatureCounts]]:
        guides = {item.name: create_blank_guide(item.cloud) for item in job.targets}
        covered = [
            item for item in job.targets if item.cloud.point_count and self.stack.covers_extent(_get_extent(item))
        ]
        if covered and self.stack.strata != {Stratum.ALL}:
            others = [item for item in job.targets if item not in covered]
            model_job = replace(job, targets=covered, context=[*job.context, *others])
            model_progress = scale_progress(progress, 0, PREDICTION_PROGRESS)
            classified = classify_job(self.context, model_job, workspace.store, model_progress)
            guides.update(zip((item.name for item in covered), create_guides(self.stack, classified, workspace.store)))
        return write_targets(job, lambda _, item: self._write_item(job, workspace, item, guides[item.name]))

    def _write_item(
        self, job: Job[Any], workspace: JobWorkspace, item: TileItem, guide: GuideChunks
    ) -> FileResult[FeatureCounts]:
        cloud = item.cloud
        layout = create_labeled_layout(cloud, self.classes, job.get_stamp(item))
        # The last entry is the one that NO_FEATURE selects.
        feature_codes = np.array([*(feature.code for feature in self.stack.features), NEVER_CLASSIFIED], np.uint8)
        feature_counts = FeatureCounts()
        class_counts = np.zeros(CLASS_CODE_COUNT, np.int64)

        def iterate_records() -> Iterator[np.ndarray]:
            for records, guide_codes in guide:
                feature_indices = assign_features(self.stack, cloud, records, guide_codes)
                indices, counts = np.unique(feature_indices[feature_indices != NO_FEATURE], return_counts=True)
                feature_counts.update(dict(zip(indices.tolist(), counts.tolist())))
                np.add.at(class_counts, feature_codes[indices], counts)
                yield build_labeled_records(cloud, records, layout, feature_codes[feature_indices])

        assert item.output
        overwrite = job.check_overwrite(item)
        workspace.files.write_cloud(item.output, layout, iterate_records(), overwrite=overwrite, finalize=seal_output)
        details = {"classes": {str(code): int(class_counts[code]) for code in np.flatnonzero(class_counts)}}
        return FileResult(item.name, str(item.output), "done", cloud.point_count, None, details, feature_counts)


def _resolve_layers(
    layers: Source | LabelLayer | Sequence[Source | LabelLayer], defaults: LabelLayer
) -> list[LabelLayer]:
    """Return each layer with `defaults` for the options that it leaves out."""
    resolved = []
    for layer in [layers] if isinstance(layers, str | os.PathLike | LabelLayer) else layers:
        layer = layer if isinstance(layer, LabelLayer) else LabelLayer(layer)
        given = {option.name: value for option in fields(layer) if (value := getattr(layer, option.name)) is not None}
        if layer.field is not None:  # a layer's own field overrides a default class
            given.setdefault("class_code", None)
        if layer.field is not None and layer.class_code is not None and not layer.field.isdecimal():
            raise UsageError(f"{layer.path}: --field and --class exclude each other")
        resolved.append(replace(defaults, **given))
    if not resolved:
        raise UsageError("no --layer was given")
    return resolved


def _get_extent(item: TileItem) -> CloudExtent:
    return CloudExtent(item.cloud.coordinate_system, item.tile.bounds)


def _summarize_counts(
    stack: LayerStack, classes: list[ClassDefinition], results: list[FileResult[FeatureCounts]]
) -> dict[str, Any]:
    """Return the summary's details, and warn of the classes that got no point."""
    feature_counts = FeatureCounts()
    for result in results:
        feature_counts.update(result.payload or {})
    layer_names = [source.name for source in stack.sources for _ in source.features]
    features, class_counts = [], Counter[int]()
    for index, (layer_name, feature) in enumerate(zip(layer_names, stack.features)):
        if feature.code != NEVER_CLASSIFIED:
            point_count = feature_counts[index]
            features.append(
                {"layer": layer_name, "feature": feature.identifier, "class": feature.code, "points": point_count}
            )
            class_counts[feature.code] += point_count
    for definition in classes if all(result.status == "done" for result in results) else ():
        if class_counts.get(definition.code) == 0:
            logger.warning(
                f"no point was labelled {definition.name}: its features cover no point at that class's height, "
                "or later ones override them; see --stratum"
            )
    return {
        "class_names": {str(definition.code): definition.name for definition in classes},
        "classes": {str(code): class_counts[code] for code in sorted(class_counts)},
        "features": features,
    }
