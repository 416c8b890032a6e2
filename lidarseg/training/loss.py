"""The loss for labels that allow one class or "one of these"."""

import numpy as np
import torch
from torch import Tensor

from lidarseg.core.parallel import map_parallel
from lidarseg.inference.device import Device
from lidarseg.training.sampler import MIN_LABEL_FRACTION, BlockSampler

HEIGHT_BAND_EDGES_METERS = np.array([0.5, 1, 1.5, 2, 2.5, 3, 4, 6], np.float32)
HEIGHT_BAND_COUNT = len(HEIGHT_BAND_EDGES_METERS) + 1
STATISTICS_WINDOW_COUNT = 64
PRIOR_POINT_COUNT = 50
# Among the classes that a label allows, one that is this much rarer at a height than the commonest gets this credit.
MIN_RELATIVE_FREQUENCY, UNLIKELY_CREDIT = 0.2, 0.03
MIN_PROBABILITY = 1e-7
CLASS_WEIGHT_EXPONENT = -0.25  # rare labels weigh more, but mildly, since confidence has to stay calibrated


class LabelSetLoss:
    """Minus the log of the total probability of the classes that a label allows."""

    def __init__(self, sampler: BlockSampler, smoothing: float, device: Device) -> None:
        self.smoothing, self.device = smoothing, device.torch_device
        codes = [definition.code for definition in sampler.metadata.classes]
        self.is_allowed = np.array([[code in label_set for code in codes] for label_set in sampler.label_sets])
        band_edges = HEIGHT_BAND_EDGES_METERS / np.float32(sampler.metadata.architecture.voxel)
        credits = np.repeat(self.is_allowed[:, None], HEIGHT_BAND_COUNT, 1).astype(float)
        fractions = sampler.label_fractions
        if (self.is_allowed.sum(1) > 1).any() and (counts := _count_drawn_labels(sampler, band_edges)).any():
            credits[self._find_unlikely_classes(counts)] *= UNLIKELY_CREDIT
            fractions = counts.sum(1) / counts.sum()
        weights = np.maximum(fractions, MIN_LABEL_FRACTION) ** CLASS_WEIGHT_EXPONENT
        self._weights = torch.tensor(weights / (weights @ fractions), dtype=torch.float32, device=self.device)
        self._credits = torch.tensor(credits.reshape(-1, len(codes)).T, dtype=torch.float32, device=self.device)
        self._band_edges = torch.tensor(band_edges, device=self.device)

    def _find_unlikely_classes(self, counts: np.ndarray) -> np.ndarray:
        """Return a mask of shape (label_set_count, band_count, class_count), given `counts` of the first two.

        If "clutter or vegetation" credited both alike, the network would learn to recognize the files with that
        label, and call trees clutter wherever a scene resembles them. So it follows the single-class labels.
        """
        is_single = self.is_allowed.sum(1) == 1
        class_counts = counts[is_single].T @ self.is_allowed[is_single]
        frequencies = self.is_allowed[:, None] * (class_counts + PRIOR_POINT_COUNT)
        has_evidence = class_counts.any(0)
        return has_evidence & (frequencies < MIN_RELATIVE_FREQUENCY * frequencies.max(2, keepdims=True))

    def compute_point_losses(
        self, logits: Tensor, labels: Tensor, heights: Tensor, min_credits: Tensor | None = None
    ) -> Tensor:
        """Return the loss of each point, given `logits` of shape (class_count, point_count).

        `min_credits`, of the same shape, allows further classes where it is 1.
        """
        labels, heights = (tensor.to(self.device, non_blocking=True).flatten() for tensor in (labels, heights))
        credits = self._credits.index_select(1, labels * HEIGHT_BAND_COUNT + torch.bucketize(heights, self._band_edges))
        if min_credits is not None:
            credits = torch.maximum(credits, min_credits)
        return -torch.log((logits.softmax(0) * credits).sum(0) + MIN_PROBABILITY)

    def compute_mean(
        self, logits: Tensor, labels: Tensor, heights: Tensor, min_credits: Tensor | None = None
    ) -> Tensor:
        """Return the weighted and smoothed mean of `compute_point_losses`."""
        labels = labels.to(self.device, non_blocking=True).flatten()
        losses = self.compute_point_losses(logits, labels, heights, min_credits)
        if self.smoothing:
            losses = (1 - self.smoothing) * losses - self.smoothing * logits.log_softmax(0).mean(0)
        return (losses * self._weights[labels]).mean()


def _count_drawn_labels(sampler: BlockSampler, band_edges: np.ndarray) -> np.ndarray:
    """Return the points of some drawn blocks by label set and height band."""
    counts = np.zeros(len(sampler.label_sets) * HEIGHT_BAND_COUNT)
    for samples in map_parallel(sampler.draw_samples, [(index,) for index in range(STATISTICS_WINDOW_COUNT)]):
        for sample in samples:
            keys = sample.labels * HEIGHT_BAND_COUNT + np.searchsorted(band_edges, sample.heights)
            counts += np.bincount(keys, minlength=len(counts))
    return counts.reshape(-1, HEIGHT_BAND_COUNT)
