"""Drawing augmented blocks from the training areas."""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np

from lidarseg.core.parallel import map_parallel
from lidarseg.schema.class_map import AllowedClassCodes
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.augmentation.sequence import augment_window
from lidarseg.training.augmentation.settings import AugmentationSettings
from lidarseg.training.augmentation.window import Window
from lidarseg.training.batches import TrainingExample, shuffle_samples
from lidarseg.training.samples import TrainingSample, VoxelizedWindow
from lidarseg.training.windows import TrainingArea

MAX_BLOCKS_PER_WINDOW = 6
MAX_WINDOW_POINTS = 500_000
MAX_UNAUGMENTED_WINDOW_POINTS = 2_000_000
SHUFFLE_BUFFER_SIZE = 256
MIN_LABEL_FRACTION = 2e-3  # rarer labels are favored no more than this one


class BlockSampler:
    """Draws windows by the areas' weights, favoring rare labels, and cuts them into blocks.

    With `includes_unlabeled`, the blocks still lie around labels, but their unlabeled points are sampled too.
    """

    def __init__(
        self,
        areas: Sequence[TrainingArea],
        label_sets: Sequence[AllowedClassCodes],
        metadata: ModelMetadata,
        augmentation: AugmentationSettings,
        includes_unlabeled: bool = False,
    ) -> None:
        self.areas, self.metadata, self.augmentation = areas, metadata, augmentation
        self.includes_unlabeled = includes_unlabeled
        # Augmentation can label points of a class that the files have only in "one of these" labels.
        single_classes = [(definition.code,) for definition in metadata.classes]
        self.label_sets = list(dict.fromkeys([*label_sets, *single_classes]))
        weights = np.array([area.weight for area in areas])
        self.area_probabilities = weights / weights.sum()
        self.label_fractions = np.zeros(len(self.label_sets))
        for area, probability in zip(areas, self.area_probabilities):
            counts = area.counts[~area.is_validation].sum(0)
            self.label_fractions[: len(counts)] += probability * counts / max(counts.sum(), 1)
        self.label_weights = np.maximum(self.label_fractions, MIN_LABEL_FRACTION) ** -0.5

    def compute_cell_weights(self, area: TrainingArea) -> np.ndarray:
        """Return a weight for each cell that grows with its points, and more so with those of rare labels."""
        return np.sqrt(area.counts @ self.label_weights[: area.counts.shape[1]] ** 2)

    def draw_window(self, rng: np.random.Generator) -> Window:
        """Return an augmented window of training cells."""
        area = self.areas[rng.choice(len(self.areas), p=self.area_probabilities)]
        cell_weights = np.where(area.is_validation, 0, self.compute_cell_weights(area))
        cell = rng.choice(len(cell_weights), p=cell_weights / cell_weights.sum())
        rows, context = area.extract_window(cell, MAX_WINDOW_POINTS), area.extract_context(cell)
        window = Window.from_voxel_units(rows, context, self.label_sets, self.metadata)
        augment_window(window, self.augmentation, rng)
        return window

    def draw_samples(self, seed: tuple[int, ...]) -> list[TrainingSample]:
        """Return the blocks of one window. They depend on `seed` alone."""
        rng = np.random.default_rng(seed)
        rows, context = self.draw_window(rng).to_voxel_units()
        if not len(rows):
            return []
        window = VoxelizedWindow(rows, context, self.metadata, self.includes_unlabeled)
        return window.draw_samples(MAX_BLOCKS_PER_WINDOW, self.label_weights, rng)

    def cut_cell_samples(self, is_validation: bool, max_count: int) -> list[TrainingSample]:
        """Return unaugmented blocks around up to `max_count` distinct labeled cells on one side of the split."""
        cells, weights = [], []
        for area in self.areas:
            indices = np.flatnonzero((area.is_validation == is_validation) & area.counts.any(1))
            if len(indices):
                cells += [(area, cell) for cell in indices.tolist()]
                weights += list(self.compute_cell_weights(area)[indices] / np.sqrt(area.count_voxels(is_validation)))
        if not cells:
            return []

        def cut_sample(index: int) -> TrainingSample | None:
            area, cell = cells[index]
            rows = area.extract_window(cell, MAX_UNAUGMENTED_WINDOW_POINTS)
            window = VoxelizedWindow(rows, area.extract_context(cell), self.metadata, self.includes_unlabeled)
            return window.cut_sample(window.center, np.random.default_rng(index))

        probabilities = np.array(weights) / sum(weights)
        indices = np.random.default_rng(0).choice(len(cells), min(len(cells), max_count), False, probabilities)
        return [sample for sample in map_parallel(cut_sample, indices.tolist()) if sample]

    def generate_samples(
        self, seed: tuple[int, ...], expected_count: int, rng: np.random.Generator, use_threads: bool = True
    ) -> Iterator[TrainingSample]:
        """Yield samples without end, shuffled by `rng`. `expected_count` only limits the work done ahead."""
        window_seeds = ((*seed, index) for index in count(1))
        windows = map_parallel(self.draw_samples, window_seeds) if use_threads else map(self.draw_samples, window_seeds)
        return shuffle_samples(windows, min(SHUFFLE_BUFFER_SIZE, expected_count // 2 + 1), rng)

    def generate_batches(
        self, seed: tuple[int, ...], batch_size: int, step_count: int, use_threads: bool = True
    ) -> Iterator[list[TrainingExample]]:
        """Yield batches without end. They depend on `seed` alone, and `step_count` only limits the work done ahead."""
        rng = np.random.default_rng(seed)
        samples = self.generate_samples(seed, batch_size * step_count, rng, use_threads)
        spec = self.metadata.inputs
        while True:
            batch = islice(samples, batch_size)
            yield [TrainingExample.from_augmented_sample(sample, spec, self.augmentation, rng) for sample in batch]
