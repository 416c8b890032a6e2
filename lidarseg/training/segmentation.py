"""The task of classifying a survey, as the training loop needs it: batches, a loss and a score."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg.core.errors import LidarsegError
from lidarseg.core.parallel import get_thread_count, map_parallel
from lidarseg.evaluation.metrics import Scores, compute_confusion_matrix
from lidarseg.inference.device import Device
from lidarseg.schema.class_map import AllowedClassCodes
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.batches import TrainingExample
from lidarseg.training.loader import TrainingBatch, load_batches
from lidarseg.training.loss import LabelSetLoss
from lidarseg.training.sampler import BlockSampler
from lidarseg.training.settings import TrainingSettings
from lidarseg.training.windows import TrainingArea

MIN_EPOCH_STEPS, MAX_EPOCH_STEPS = 64, 512
MAX_VALIDATION_BLOCKS = 64
VALIDATION_BATCH_SIZE = 4
CALIBRATION_STRIDE = 7  # the temperature is fitted on every seventh point
TEMPERATURES = [2 ** (step / 8) for step in range(-16, 13)]


class SegmentationTask:
    def __init__(
        self,
        areas: list[TrainingArea],
        label_sets: list[AllowedClassCodes],
        metadata: ModelMetadata,
        settings: TrainingSettings,
        device: Device,
    ) -> None:
        self.metadata, self.settings, self.device = metadata, settings, device
        self.sampler = BlockSampler(areas, label_sets, metadata, settings.augment)
        self.loss = LabelSetLoss(self.sampler, settings.smoothing or 0.0, device)
        self.validation_samples = self.sampler.cut_cell_samples(is_validation=True, max_count=MAX_VALIDATION_BLOCKS)
        if not self.validation_samples:
            raise LidarsegError("the validation areas have no labeled points; change --val")

    @property
    def steps(self) -> int:
        """The steps in which an epoch shows about as many voxels as the training areas have."""
        voxel_count = sum(area.count_voxels(is_validation=False) for area in self.sampler.areas)
        block_count = voxel_count / self.metadata.architecture.points
        return int(np.clip(block_count / (self.settings.batch or 1), MIN_EPOCH_STEPS, MAX_EPOCH_STEPS))

    def generate_batches(self, seed: tuple[int, ...], size: int, steps: int) -> Iterator[Any]:
        """Yield lists of examples, or on a CUDA device whole `TrainingBatch`es from worker processes."""
        if self.device.torch_device.type == "cuda" and sys.platform == "linux":
            return load_batches(self.sampler, seed, size, steps, max(get_thread_count() - 1, 1))
        return self.sampler.generate_batches(seed, size, steps)

    def compute_logits(self, network: nn.Module, batch: TrainingBatch) -> Tensor:
        """Return the logits of all points of `batch`, shape (class_count, point_count)."""
        with self.device.enable_autocast():
            return network(*batch.inputs.move_to(self.device)).flatten(0, 1).T

    def compute_loss(self, network: nn.Module, batch: TrainingBatch | Sequence[TrainingExample]) -> Tensor:
        if not isinstance(batch, TrainingBatch):
            batch = TrainingBatch.from_examples(batch)
        return self.loss.compute_mean(self.compute_logits(network, batch), batch.labels, batch.heights)

    def _join_validation_points(self, name: str) -> np.ndarray:
        return np.concatenate([getattr(sample, name)[: sample.point_count] for sample in self.validation_samples])

    def validate_network(self, network: nn.Module) -> dict[str, Any]:
        """Return the scores on the validation blocks, and the temperature that maximizes their likelihood."""

        def predict_logits(first: int) -> Tensor:
            samples = self.validation_samples[first : first + VALIDATION_BATCH_SIZE]
            examples = [TrainingExample.from_sample(sample, self.metadata.inputs) for sample in samples]
            with torch.no_grad():
                logits = self.compute_logits(network, TrainingBatch.from_examples(examples))
            blocks = logits.chunk(len(samples), 1)
            return torch.cat([block[:, : sample.point_count] for block, sample in zip(blocks, samples)], 1)

        firsts = range(0, len(self.validation_samples), VALIDATION_BATCH_SIZE)
        logits = torch.cat(list(map_parallel(predict_logits, firsts)), 1)
        labels, heights = self._join_validation_points("labels"), self._join_validation_points("heights")
        predicted = logits.max(0).indices.cpu().numpy()
        is_allowed = self.loss.is_allowed
        truth = np.where(is_allowed[labels, predicted], predicted, is_allowed.argmax(1)[labels])
        classes = self.metadata.classes
        codes, names = [definition.code for definition in classes], [definition.name for definition in classes]
        scores = Scores(codes, names, compute_confusion_matrix(truth, predicted, len(classes)))

        logits = logits[:, ::CALIBRATION_STRIDE].contiguous()
        targets = [torch.from_numpy(array[::CALIBRATION_STRIDE].copy()) for array in (labels, heights)]
        losses = {t: float(self.loss.compute_point_losses(logits / t, *targets).mean()) for t in TEMPERATURES}
        temperature = min(losses, key=losses.__getitem__)
        return {"score": scores.miou, "loss": losses[1.0], "temperature": temperature, **scores.as_dict()}

    def compute_median_heights(self) -> dict[AllowedClassCodes, float]:
        """Return each label set's height above the terrain in meters, which shows whether the codes are as expected."""
        labels, heights = self._join_validation_points("labels"), self._join_validation_points("heights")
        voxel_meters = self.metadata.architecture.voxel
        return {
            self.sampler.label_sets[label]: float(np.median(heights[labels == label])) * voxel_meters
            for label in np.unique(labels)
        }
