"""Object classification and part segmentation as training tasks: batches, a loss and validation scores."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg.core.parallel import map_parallel
from lidarseg.inference.device import Device
from lidarseg.shapes.model import ShapeModelMetadata
from lidarseg.shapes.scores import compute_class_scores, compute_part_confusion, compute_part_scores
from lidarseg.shapes.settings import ShapeSettings
from lidarseg.shapes.views import NormalizedShape, ShapeAugmentation, ShapeView

MIN_EPOCH_STEPS = 32  # so that validation and checkpoints do not dominate a run on a small dataset
VALIDATION_BATCH_SIZE = 8
MAX_SEED = 1 << 62

IndexedView = tuple[int, ShapeView]  # an object's index, and a view of it


class ShapeTask:
    """`class_indices` and `is_validation` have one entry for each of the `shapes`."""

    def __init__(
        self,
        shapes: Sequence[NormalizedShape],
        class_indices: np.ndarray,
        is_validation: np.ndarray,
        metadata: ShapeModelMetadata,
        settings: ShapeSettings,
        device: Device,
    ) -> None:
        self.shapes = shapes
        self.class_indices = class_indices
        self.metadata = metadata
        self.settings = settings
        self.device = device
        self.augmentation = ShapeAugmentation(bool(settings.turn), settings.stretch, settings.jitter)

        self.training_indices = np.flatnonzero(~is_validation)
        training_classes = class_indices[self.training_indices]
        weights = np.bincount(training_classes)[training_classes] ** -settings.balance
        self.cumulative_weights = np.cumsum(weights) / weights.sum()
        views = [self._build_view(index, seed=0, augmentation=None) for index in np.flatnonzero(is_validation).tolist()]
        self.validation_views = sorted(views, key=_count_view_points)

    @property
    def steps(self) -> int:
        return max(len(self.training_indices) // (self.settings.batch or 1), MIN_EPOCH_STEPS)

    def generate_batches(self, seed: tuple[int, ...], batch_size: int, step_count: int) -> Iterator[list[Any]]:
        """Yield lists of object indices with augmentation seeds. Systematic sampling keeps counts near the weights."""
        rng = np.random.default_rng(seed)
        sample_count = batch_size * step_count
        positions = (np.arange(sample_count) + rng.random()) / sample_count
        sampled_indices = self.training_indices[np.searchsorted(self.cumulative_weights[:-1], positions)]
        for batch in rng.permutation(sampled_indices).reshape(step_count, batch_size):
            yield [(index, int(rng.integers(MAX_SEED))) for index in batch]

    def compute_loss(self, network: nn.Module, batch: Sequence[Any]) -> Tensor:
        views = [self._build_view(index, seed, self.augmentation) for index, seed in batch]
        _, first_seed = batch[0]
        generator = torch.Generator(self.device.torch_device).manual_seed(first_seed)
        logits, targets = self._compute_logits_and_targets(network, views, generator)
        return _compute_cross_entropy(logits, targets, self.settings.smoothing or 0)

    def validate_network(self, network: nn.Module) -> dict[str, Any]:
        """Return the scores on one view of each validation object."""

        def predict_batch(views: list[IndexedView]) -> list[tuple[float, np.ndarray, np.ndarray]]:
            with torch.no_grad():
                logits, targets = self._compute_logits_and_targets(network, views)
            loss = float(_compute_cross_entropy(logits, targets, smoothing=0))
            return [(loss, *pair) for pair in zip(targets.cpu().numpy(), logits.argmax(-1).cpu().numpy())]

        batches = []
        for _, group in groupby(self.validation_views, _count_view_points):
            views = list(group)
            starts = range(0, len(views), VALIDATION_BATCH_SIZE)
            batches += [views[start : start + VALIDATION_BATCH_SIZE] for start in starts]
        losses, targets, predictions = zip(*(row for rows in map_parallel(predict_batch, batches) for row in rows))

        if self.metadata.segments_parts:
            class_indices = [int(self.class_indices[index]) for index, _ in self.validation_views]
            offsets = self.metadata.part_offsets
            output_indices = [range(offsets[index], offsets[index + 1]) for index in class_indices]
            matrices = list(map(compute_part_confusion, output_indices, targets, predictions))
            scores = compute_part_scores(self.metadata.classes, class_indices, matrices)
            score = scores["instance_miou"]
        else:
            scores = compute_class_scores(self.metadata.classes, targets, predictions)
            score = scores["macc"]
        return {"score": score, "loss": float(np.mean(losses)), **scores}

    def _build_view(self, index: int, seed: int, augmentation: ShapeAugmentation | None) -> IndexedView:
        architecture, feature_names = self.metadata.architecture, self.metadata.features
        rng = np.random.default_rng(seed)
        return index, ShapeView.from_shape(self.shapes[index], architecture, feature_names, rng, augmentation)

    def _compute_logits_and_targets(
        self, network: nn.Module, batch: Sequence[IndexedView], generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """The targets are indices of network outputs: one for each object, or for parts one for each point."""
        metadata = self.metadata
        class_indices = [int(self.class_indices[index]) for index, _ in batch]
        logits = metadata.compute_logits(network, self.device, [view for _, view in batch], class_indices, generator)
        if not metadata.segments_parts:
            return logits, torch.tensor(class_indices, device=logits.device)
        targets = []
        for (index, view), class_index in zip(batch, class_indices):
            part_codes = np.asarray(self.shapes[index].parts)[view.point_indices]
            part_indices = np.searchsorted(metadata.parts[class_index], part_codes)
            targets.append(metadata.part_offsets[class_index] + part_indices)
        return logits, self.device.stack_arrays(targets)


def _count_view_points(indexed_view: IndexedView) -> int:
    return len(indexed_view[1].point_indices)


def _compute_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Label `smoothing` spreads only over the outputs with finite logits, which excludes other classes' parts."""
    log_probabilities = logits.log_softmax(-1)
    loss = -log_probabilities.gather(-1, targets[..., None]).mean()
    if not smoothing:
        return loss
    is_allowed = log_probabilities.isfinite()
    uniform_losses = -log_probabilities.where(is_allowed, 0).sum(-1) / is_allowed.sum(-1)
    return (1 - smoothing) * loss + smoothing * uniform_losses.mean()
