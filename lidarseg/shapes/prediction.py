"""`shapes predict` and `shapes evaluate`."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from lidarseg.core.errors import FileError, UsageError
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.io.atomic import open_atomic_output
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.outputs import validate_output_path
from lidarseg.io.reading import Reading
from lidarseg.shapes.datasets import find_shapes, select_split
from lidarseg.shapes.model import DEFAULT_SHAPE_MODEL_PATH, ShapeModelMetadata
from lidarseg.shapes.predictor import DEFAULT_VOTES, ShapePrediction, ShapePredictor
from lidarseg.shapes.scores import compute_class_scores, compute_part_confusion, compute_part_scores
from lidarseg.shapes.shape import Shape

CLASS_COLUMNS = ("object", "class", "confidence")
PART_COLUMNS = ("x", "y", "z", "part", "confidence", "object")
COORDINATE_DECIMALS = 6
FORMULA_PREFIXES = ("=", "+", "-", "@")


def predict(
    data: Source | Iterable[Source],
    output: Source | None = None,
    *,
    model: Source = DEFAULT_SHAPE_MODEL_PATH,
    split: str = "all",
    category: str | None = None,
    votes: int = DEFAULT_VOTES,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[dict[str, Any]]:
    """Return each object's class and confidence (0 to 1), or with a part model its point count in each part.

    `output` is a CSV file with a row for each object, or for each point. `category` gives a part model the objects'
    class, if their directories do not.
    """
    predictor = ShapePredictor(model, device, votes)
    metadata = predictor.metadata
    if category and not metadata.segments_parts:
        raise UsageError("--category is for models that segment parts, and this one classifies")
    summaries = []
    with CloudStore(reading) as store, ExitStack() as stack:
        shapes = find_shapes(data, store)
        if output:
            validate_output_path(Path(output), {shape.path for shape in shapes}, overwrite, [".csv"])
        shapes = select_split(shapes, split)
        if metadata.segments_parts:
            shapes = [_assign_category(shape, category, predictor) for shape in shapes]
        stream = stack.enter_context(open_atomic_output(Path(output), overwrite=overwrite)) if output else None
        if stream:
            _write_csv_rows(stream, [PART_COLUMNS if metadata.segments_parts else CLASS_COLUMNS])
        for prediction in predictor.predict_shapes(shapes, progress):
            summaries.append(_summarize_prediction(prediction, metadata))
            if stream:
                _write_csv_rows(stream, _build_csv_rows(prediction, metadata))
    return summaries


def evaluate(
    data: Source | Iterable[Source],
    *,
    model: Source = DEFAULT_SHAPE_MODEL_PATH,
    split: str | None = None,
    label_field: str | None = None,
    points: int | None = None,
    votes: int = DEFAULT_VOTES,
    device: str = "auto",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Return a model's scores on the test split of `data`, or on all of it if it has none.

    With `points`, all but that many points of each object are first dropped at random.
    """
    predictor = ShapePredictor(model, device, votes, points)
    metadata = predictor.metadata
    part_field = None
    if metadata.segments_parts:
        part_field = label_field or metadata.training.get("settings", {}).get("label_field") or "classification"

    predicted_indices, matrices, trained_on_count = [], [], 0
    with CloudStore(reading) as store:
        shapes = select_split(find_shapes(data, store, part_field), split)
        class_indices = [predictor.find_class_index(shape) for shape in shapes]
        for prediction, class_index in zip(predictor.predict_shapes(shapes, progress), class_indices):
            trained_on_count += prediction.was_trained_on
            if not metadata.segments_parts:
                predicted_indices.append(prediction.labels[0])
            elif prediction.true_parts is None:
                raise FileError(prediction.shape.path, "has no part labels")
            else:
                matrices.append(
                    compute_part_confusion(metadata.parts[class_index], prediction.true_parts, prediction.labels)
                )
    if trained_on_count:
        logger.warning(
            f"{trained_on_count:,} of these {len(shapes):,} objects were in the model's training data, so the scores "
            "overestimate its accuracy."
        )
    if metadata.segments_parts:
        scores = compute_part_scores(metadata.classes, class_indices, matrices)
    else:
        scores = compute_class_scores(metadata.classes, class_indices, predicted_indices)
    return scores | {"seen_in_training": trained_on_count}


def _assign_category(shape: Shape, category: str | None, predictor: ShapePredictor) -> Shape:
    """Return `shape` with its class as the model spells it: `category`, the model's only class, or else its own."""
    class_names = predictor.metadata.classes
    only_class = class_names[0] if len(class_names) == 1 else None
    shape = replace(shape, category=category or only_class or shape.category)
    return replace(shape, category=class_names[predictor.find_class_index(shape, " (--category names it)")])


def _summarize_prediction(prediction: ShapePrediction, metadata: ShapeModelMetadata) -> dict[str, Any]:
    shape = prediction.shape
    if metadata.segments_parts:
        codes, counts = np.unique(prediction.labels, return_counts=True)
        return {"object": shape.name, "class": shape.category, "parts": dict(zip(codes.tolist(), counts.tolist()))}
    class_name = metadata.classes[prediction.labels[0]]
    return {"object": shape.name, "class": class_name, "confidence": float(prediction.confidence[0])}


def _build_csv_rows(prediction: ShapePrediction, metadata: ShapeModelMetadata) -> Iterable[Sequence[Any]]:
    object_name = _escape_formula(prediction.shape.name)
    percentages = np.rint(100 * prediction.confidence).astype(int).tolist()
    if metadata.segments_parts:
        x, y, z = prediction.xyz.round(COORDINATE_DECIMALS).T.tolist()
        return zip(x, y, z, prediction.labels.tolist(), percentages, [object_name] * len(percentages))
    return [(object_name, _escape_formula(metadata.classes[prediction.labels[0]]), percentages[0])]


def _write_csv_rows(stream: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    stream.write(text.getvalue().encode(errors="replace"))


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) else cell
