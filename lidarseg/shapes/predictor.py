"""Inference on objects: the mean of a network's probabilities over several views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lidarseg.core.errors import FileError, UsageError, format_suggestion
from lidarseg.core.parallel import map_parallel
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, logger
from lidarseg.geometry.neighbors import compute_inverse_square_weights, find_nearest_neighbors
from lidarseg.inference.device import Device, limit_torch_threads, prepare_for_inference
from lidarseg.shapes.model import load_shape_model
from lidarseg.shapes.shape import Shape
from lidarseg.shapes.views import MIN_DISTINCT_POINTS, NormalizedShape, ShapeView

DEFAULT_VOTES, MAX_VOTES = 4, 64
INTERPOLATION_NEIGHBOR_COUNT = 3


@dataclass(frozen=True)
class ShapePrediction:
    """`labels` and `confidence` have one entry for an object's class index, or one for each point's part code."""

    shape: Shape
    xyz: np.ndarray
    true_parts: np.ndarray | None
    labels: np.ndarray
    confidence: np.ndarray  # 0 to 1
    was_trained_on: bool


class ShapePredictor:
    """Averages `votes` views of each object, after dropping all but `point_count` points at random if that is given."""

    def __init__(self, model: Source, device: str, votes: int, point_count: int | None = None) -> None:
        if not 1 <= votes <= MAX_VOTES or (point_count is not None and point_count < MIN_DISTINCT_POINTS):
            raise UsageError(f"--votes takes 1 to {MAX_VOTES}, and --points {MIN_DISTINCT_POINTS} or more")
        self.metadata, network, self.training_fingerprints = load_shape_model(Path(model))
        self.device = Device.from_name(device)
        self.network = prepare_for_inference(network, self.device)
        self.votes = votes
        self.point_count = point_count
        logger.info(f"Model: {model} ({self.metadata.architecture.name}, {self.metadata.task})")

    def find_class_index(self, shape: Shape, advice: str = "") -> int:
        """Return the index of `shape.category` in the model's classes, in any letter case. `advice` ends the error."""
        class_names = self.metadata.classes
        if shape.category is None:
            raise FileError(shape.path, f"has no class labels{advice}")
        if shape.category in class_names:
            return class_names.index(shape.category)
        lowercase_names = [name.lower() for name in class_names]
        if shape.category.lower() in lowercase_names:
            return lowercase_names.index(shape.category.lower())
        problem = f"is of the class '{shape.category}', which the model lacks"
        raise FileError(shape.name, f"{problem}; {format_suggestion(shape.category, class_names)}{advice}")

    def predict_shapes(self, shapes: Sequence[Shape], progress: ProgressCallback) -> Iterator[ShapePrediction]:
        """Yield the predictions in the order of `shapes`."""
        with limit_torch_threads(1):  # objects are processed in parallel
            for done_count, prediction in enumerate(map_parallel(self._predict_shape, shapes), 1):
                progress(done_count / len(shapes))
                yield prediction

    def _predict_shape(self, shape: Shape) -> ShapePrediction:
        metadata = self.metadata
        xyz, true_parts = shape.read_points()
        normalized = NormalizedShape.from_points(shape, xyz, None, metadata.detail, self.point_count)
        rng = np.random.default_rng(0)
        views = [
            ShapeView.from_shape(normalized, metadata.architecture, metadata.features, rng) for _ in range(self.votes)
        ]
        class_index = self.find_class_index(shape) if metadata.segments_parts else 0
        with torch.inference_mode():
            logits = metadata.compute_logits(self.network, self.device, views, [class_index] * len(views))
            view_probabilities = logits.softmax(-1).cpu().numpy()

        if metadata.segments_parts:
            start, stop = metadata.part_offsets[class_index : class_index + 2]
            probabilities = _interpolate_views(normalized, xyz, views, view_probabilities[:, :, start:stop])
            codes = np.array(metadata.parts[class_index])
        else:
            probabilities = view_probabilities.mean(axis=0, keepdims=True)
            codes = np.arange(len(metadata.classes))
        labels, confidence = codes[probabilities.argmax(axis=1)], probabilities.max(axis=1)
        was_trained_on = normalized.fingerprint in self.training_fingerprints
        return ShapePrediction(shape, xyz, true_parts, labels, confidence, was_trained_on)


def _interpolate_views(
    shape: NormalizedShape, xyz: np.ndarray, views: Sequence[ShapeView], view_probabilities: np.ndarray
) -> np.ndarray:
    """Return the mean over `views` of the part probabilities at each point of `xyz`, (point_count, part_count)."""
    normalized_xyz = shape.normalize_points(xyz)
    mean_probabilities = np.zeros((len(xyz), view_probabilities.shape[-1]), np.float32)
    for view, probabilities in zip(views, view_probabilities):
        view_xyz = shape.xyz[view.point_indices]
        indices, distances = find_nearest_neighbors(view_xyz, normalized_xyz, INTERPOLATION_NEIGHBOR_COUNT, np.inf)
        weights = compute_inverse_square_weights(distances)
        mean_probabilities += np.einsum("pn,pnc->pc", weights, probabilities[indices]) / len(views)
    return mean_probabilities
