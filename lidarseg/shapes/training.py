"""`shapes train`: from labeled objects to a model."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lidarseg.core.errors import FileError, LidarsegError
from lidarseg.core.parallel import map_parallel
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.core.validation import require_condition
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.reading import Reading
from lidarseg.shapes.datasets import find_shapes, select_split
from lidarseg.shapes.model import DEFAULT_SHAPE_MODEL_PATH, ShapeModelMetadata, save_shape_model
from lidarseg.shapes.settings import ShapeSettings
from lidarseg.shapes.shape import Shape
from lidarseg.shapes.task import ShapeTask
from lidarseg.shapes.views import SHAPE_FEATURE_WIDTHS, NormalizedShape
from lidarseg.training.checkpoint import RunIdentity
from lidarseg.training.driver import TrainingPlan, TrainingResult, TrainingRun, build_training_notes

OBJECTS_PER_DEFAULT_MINUTE = {"classify": 400, "parts": 100}
MIN_DEFAULT_MINUTES, MAX_DEFAULT_MINUTES = 1, 20


def train(
    data: Source | Iterable[Source],
    output: Source = DEFAULT_SHAPE_MODEL_PATH,
    *,
    config: Source | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> TrainingResult:
    """Train a model on the training split of `data`, and write it to `output` with a JSON record beside it.

    `options` are the fields of `ShapeSettings`, such as `task` and `minutes`, and override the TOML file `config`.
    """
    settings = ShapeSettings.from_config(config, options)
    run = TrainingRun.from_options(Path(output), resume, overwrite, device)
    part_field = settings.label_field or ("classification" if settings.task == "parts" else None)
    with CloudStore(reading) as store:
        shapes = find_shapes(data, store, part_field)
        run.validate_outputs({shape.path for shape in shapes})
        shapes = select_split(shapes, "train")
        normalized_shapes = _normalize_shapes(shapes, settings.detail)

    settings = _infer_settings(settings, normalized_shapes)
    metadata, class_indices = _build_metadata(shapes, normalized_shapes, settings)
    settings = run.complete_settings(settings, metadata.architecture.name)
    fingerprints = [shape.fingerprint for shape in normalized_shapes]
    is_validation = _select_validation_objects(np.array(fingerprints), class_indices, settings.holdout)
    task = ShapeTask(normalized_shapes, class_indices, is_validation, metadata, settings, run.device)
    parameter_count = _count_parameters(metadata.build_network())
    if run.is_primary:
        logger.info(
            f"{len(shapes):,} objects in {len(metadata.classes)} classes, of which {is_validation.sum():,} are held "
            f"out.\nInputs: {metadata.architecture.points} points with {', '.join(['xyz', *metadata.features])}\n"
            f"Training {metadata.architecture.name} ({parameter_count:,} parameters) for {settings.format_budget()}."
        )

    identity = RunIdentity(settings, metadata, {"data": [sum(fingerprints), class_indices.tolist()]})
    state = run.fit_plan(TrainingPlan(identity, task, metadata.build_network), progress)
    result = TrainingResult(run.output, asdict(settings), state.history, state.best)
    if run.is_primary:
        metadata = replace(metadata, training=build_training_notes(settings, state) | {"parameters": parameter_count})
        save_shape_model(run.output, metadata, state.get_tensors("best."), fingerprints, run.overwrite)
        run.remove_checkpoint()
        run.write_record(result, settings)
    return result


def _normalize_shapes(shapes: Sequence[Shape], max_point_count: int) -> list[NormalizedShape]:
    def normalize_shape(shape: Shape) -> NormalizedShape:
        return NormalizedShape.from_points(shape, *shape.read_points(), max_point_count)

    return list(map_parallel(normalize_shape, shapes))


def _infer_settings(settings: ShapeSettings, shapes: Sequence[NormalizedShape]) -> ShapeSettings:
    """Fill in the settings whose defaults depend on the data."""
    task = settings.task or ("classify" if shapes[0].parts is None else "parts")
    settings = replace(settings, task=task)
    if settings.turn is None:
        settings = replace(settings, turn=any(shape.radius_meters for shape in shapes))
    if not settings.has_budget:
        minutes = round(len(shapes) / OBJECTS_PER_DEFAULT_MINUTE[task])
        settings = replace(settings, minutes=float(np.clip(minutes, MIN_DEFAULT_MINUTES, MAX_DEFAULT_MINUTES)))
    return settings


def _build_metadata(
    shapes: Sequence[Shape], normalized_shapes: Sequence[NormalizedShape], settings: ShapeSettings
) -> tuple[ShapeModelMetadata, np.ndarray]:
    """Return the model's metadata, and each object's index in its classes."""
    for shape, normalized_shape in zip(shapes, normalized_shapes):
        if shape.category is None:
            raise FileError(shape.path, "has no class labels")
        if settings.task == "parts" and normalized_shape.parts is None:
            raise FileError(shape.path, "has no part labels")
    class_names, class_indices = np.unique([str(shape.category) for shape in shapes], return_inverse=True)
    parts: tuple[tuple[int, ...], ...] = ()
    if settings.task == "parts":
        parts = _list_part_codes(normalized_shapes, class_indices)
    elif len(class_names) < 2:
        advice = "--data needs subdirectories, one for each class"
        raise LidarsegError(f"all objects are of the class '{class_names[0]}'; {advice}")

    feature_names = [name for name in SHAPE_FEATURE_WIDTHS if settings.features is None or name in settings.features]
    if "size" in feature_names and not any(shape.radius_meters for shape in normalized_shapes):
        feature_names.remove("size")
    metadata = ShapeModelMetadata(
        task=settings.task or "classify",
        architecture=settings.fit_architecture([len(shape.xyz) for shape in normalized_shapes]),
        features=tuple(feature_names),
        detail=settings.detail,
        classes=tuple(class_names.tolist()),
        parts=parts,
    )
    return metadata, class_indices


def _list_part_codes(shapes: Sequence[NormalizedShape], class_indices: np.ndarray) -> tuple[tuple[int, ...], ...]:
    """Return the sorted part codes of each class."""
    class_codes: list[set[int]] = [set() for _ in range(class_indices.max() + 1)]
    for shape, class_index in zip(shapes, class_indices):
        class_codes[class_index].update(np.unique(np.asarray(shape.parts)).tolist())
    has_several_parts = any(len(codes) > 1 for codes in class_codes)
    require_condition(has_several_parts, "all points have one part; name the field with the parts with --label-field")
    return tuple(tuple(sorted(codes)) for codes in class_codes)


def _select_validation_objects(fingerprints: np.ndarray, class_indices: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of `fraction` of each class. Selecting by fingerprint ignores the seed and never splits copies."""
    is_validation = np.zeros(len(fingerprints), bool)
    for class_index in np.unique(class_indices):
        is_in_class = class_indices == class_index
        distinct_fingerprints = np.unique(fingerprints[is_in_class])
        if len(distinct_fingerprints) > 1:
            validation_count = max(round(fraction * len(distinct_fingerprints)), 1)
            is_validation |= is_in_class & np.isin(fingerprints, distinct_fingerprints[:validation_count])
    problem = "training needs at least two different objects of a class, one of them to validate on"
    require_condition(bool(is_validation.any()), problem)
    return is_validation


def _count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
