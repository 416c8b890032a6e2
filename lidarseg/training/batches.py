"""Batches of training samples, as the arrays that the network takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lidarseg.features.block_inputs import BlockInputs
from lidarseg.schema.features import FeatureSpec
from lidarseg.training.augmentation.bands import augment_bands
from lidarseg.training.augmentation.settings import AugmentationSettings
from lidarseg.training.samples import TrainingSample

SAMPLE_REUSE_COUNT = 3  # each block is shown this often, rotated differently


@dataclass(frozen=True)
class TrainingExample:
    """One block as the network takes it, with the labels and heights of its points."""

    inputs: BlockInputs
    labels: np.ndarray
    heights: np.ndarray

    @classmethod
    def from_sample(cls, sample: TrainingSample, spec: FeatureSpec) -> "TrainingExample":
        offsets = spec.compute_offsets(sample.features.voxel_values)
        return cls(sample.features.assemble_inputs(offsets, spec.scale, spec.pairs), sample.labels, sample.heights)

    @classmethod
    def from_augmented_sample(
        cls, sample: TrainingSample, spec: FeatureSpec, settings: AugmentationSettings, rng: np.random.Generator
    ) -> "TrainingExample":
        """Rotate and mirror the block at random, vary its gains, and hide some of its values."""
        offsets, scale = augment_bands(spec.compute_offsets(sample.features.voxel_values), spec, settings, rng)
        angle, mirror = rng.uniform(0, 2 * np.pi), rng.random() < 0.5
        inputs = sample.features.assemble_inputs(offsets, scale, spec.pairs, angle, mirror)
        return cls(inputs, sample.labels, sample.heights)


def shuffle_samples(
    windows: Iterator[Sequence[TrainingSample]], buffer_size: int, rng: np.random.Generator
) -> Iterator[TrainingSample]:
    """Yield each sample of an endless stream SAMPLE_REUSE_COUNT times, in random order from a buffer."""
    buffer: list[TrainingSample] = []
    while True:
        while len(buffer) < buffer_size:
            buffer += list(next(windows)) * SAMPLE_REUSE_COUNT
        yield buffer.pop(rng.integers(len(buffer)))
