"""The training task that learns from labels where there are any, and from the starting model everywhere else."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg.core.parallel import map_parallel
from lidarseg.inference.device import Device
from lidarseg.io.model_file import Model, Tensors
from lidarseg.nets.weights import export_weights, load_weights
from lidarseg.schema.class_map import AllowedClassCodes, ClassMap
from lidarseg.schema.codes import UNCLASSIFIED
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.batches import TrainingExample
from lidarseg.training.finetuning.distillation import MIN_PROTECTED_PROBABILITY, DistillationLoss
from lidarseg.training.finetuning.propagation import BandDiscriminant, average_neighbor_values
from lidarseg.training.finetuning.relations import ClassRelations
from lidarseg.training.finetuning.replay import create_replay_sampler
from lidarseg.training.finetuning.teacher import RelabeledTeacher, Teacher
from lidarseg.training.loader import TrainingBatch
from lidarseg.training.sampler import BlockSampler
from lidarseg.training.samples import TrainingSample
from lidarseg.training.segmentation import SegmentationTask
from lidarseg.training.settings import TrainingSettings
from lidarseg.training.windows import UNLABELED, TrainingArea

MAX_STATISTICS_BLOCKS = 48  # from which parent classes and discriminants are estimated
SMOOTHING_NEIGHBOR_COUNT = 5  # voxels over which the discriminants' bands are averaged
MIN_LABELED_POINTS = 64  # in a block; fewer weigh proportionally less
REPLAY_SEED = 1 << 20  # beyond the indices of the windows, which also extend a seed
MAX_SEED = 1 << 62


class DrawnBlock(NamedTuple):
    sample: TrainingSample
    seed: int  # of its augmentation
    is_replay: bool


class FineTuningTask(SegmentationTask):
    def __init__(
        self,
        areas: list[TrainingArea],
        label_sets: list[AllowedClassCodes],
        metadata: ModelMetadata,
        settings: TrainingSettings,
        device: Device,
        start: Model,
        class_map: ClassMap,
        uses_las_codes: bool,
    ) -> None:
        super().__init__(areas, label_sets, metadata, settings, device)
        self.start_metadata = start.metadata
        self.teacher = Teacher(start, metadata.inputs, device)
        self.distillation_sampler = BlockSampler(areas, label_sets, metadata, settings.augment, includes_unlabeled=True)
        self.replay_sampler = None
        if settings.replay:
            self.replay_sampler = create_replay_sampler(metadata, self._count_replay_blocks(), areas[0].grid.store)

        self.labeled_codes = {code for label_set in label_sets for code in label_set}
        has_new_classes = not uses_las_codes or self.labeled_codes - {item.code for item in start.metadata.classes}
        samples = self.distillation_sampler.cut_cell_samples(False, MAX_STATISTICS_BLOCKS) if has_new_classes else []
        self.relations, self.discriminants = self._analyze_subclasses(samples, class_map, uses_las_codes)
        self.distillation = DistillationLoss(self.relations, metadata.architecture.voxel, device.torch_device)

        # The starting model has no weights for new classes and inputs, so interpolating would only weaken them.
        has_new_inputs = set(metadata.inputs.names) != set(start.metadata.inputs.names)
        self.interpolation = 0.0 if has_new_classes or has_new_inputs else settings.interpolation or 0.0
        self.initial_weights: Tensors = {}  # set when the network is built
        self.is_unclassified_label = np.array(
            [uses_las_codes and item == (UNCLASSIFIED,) for item in self.sampler.label_sets]
        )
        self.teacher_terrain_indices = [index for index, item in enumerate(start.metadata.classes) if item.terrain]

    def interpolate_weights(self, weights: Tensors) -> Tensors:
        """Move `weights` back towards the initial ones by the fraction `interpolation` (Wortsman et al. 2022)."""
        return {
            name: np.asarray(array + self.interpolation * (self.initial_weights[name] - array), array.dtype)
            for name, array in weights.items()
        }

    def generate_batches(self, seed: tuple[int, ...], size: int, steps: int) -> Iterator[list[DrawnBlock]]:
        """Yield batches without end, in which the fraction `replay` of the blocks is simulated on average."""
        rng = np.random.default_rng(seed)
        replay_per_step = size * (self.settings.replay or 0)
        samples = self.distillation_sampler.generate_samples(seed, int((size - replay_per_step) * steps) // 2, rng)
        replay_samples: Iterator[TrainingSample] = iter(())
        if self.replay_sampler:
            replay_seed = (*seed, REPLAY_SEED)
            replay_samples = self.replay_sampler.generate_samples(replay_seed, int(replay_per_step * steps) // 2, rng)
        for step in count():
            replay_count = int(replay_per_step * (step + 1)) - int(replay_per_step * step)
            batch = [(sample, False) for sample in islice(samples, size - replay_count)]
            batch += [(sample, True) for sample in islice(replay_samples, replay_count)]
            yield [DrawnBlock(sample, int(rng.integers(MAX_SEED)), is_replay) for sample, is_replay in batch]

    def compute_loss(self, network: nn.Module, blocks: Sequence[DrawnBlock]) -> Tensor:  # type: ignore[override]
        spec, augmentation = self.metadata.inputs, self.settings.augment
        examples = [
            TrainingExample.from_augmented_sample(block.sample, spec, augmentation, np.random.default_rng(block.seed))
            for block in blocks
        ]
        inputs = TrainingBatch.from_examples(examples).inputs.move_to(self.device)
        with self.device.enable_autocast():
            teacher_probabilities = self.teacher(*inputs).unbind(1)
            logits = network(*inputs).permute(2, 0, 1).unbind(1)
        return torch.stack(list(map(self._compute_block_loss, blocks, logits, teacher_probabilities))).mean()

    def validate_network(self, network: nn.Module) -> dict[str, Any]:
        """Score the interpolated weights, which are the ones that are saved.

        With kept classes the temperature is at least 1, since the labels cannot justify more confidence in them.
        """
        if self.interpolation:
            network = copy.deepcopy(network)
            load_weights(network, self.interpolate_weights(export_weights(network)))
        scores = super().validate_network(network)
        if len(self.labeled_codes) < len(self.metadata.classes):
            scores["temperature"] = max(scores["temperature"], 1.0)
        return scores

    def validate_teacher(self) -> dict[str, Any]:
        """Return the starting model's scores on the validation points, among its classes that were not left out."""
        scores = super().validate_network(RelabeledTeacher(self.teacher, self.relations.successors))
        return {key: value for key, value in scores.items() if key not in ("loss", "temperature")}

    def _compute_block_loss(self, block: DrawnBlock, logits: Tensor, teacher_probabilities: Tensor) -> Tensor:
        """The labeled points weigh as much as a whole block, however few they are."""
        sample, device = block.sample, logits.device
        labels = torch.from_numpy(sample.labels).to(device)
        heights = torch.from_numpy(sample.heights).to(device)
        is_labeled = torch.zeros_like(labels, dtype=torch.bool) if block.is_replay else labels != UNLABELED
        # Producers often thin their ground class and leave the rest unclassified, which says nothing against ground.
        is_terrain = teacher_probabilities[self.teacher_terrain_indices].sum(0) >= MIN_PROTECTED_PROBABILITY
        if not block.is_replay:
            is_labeled &= ~(is_terrain & torch.from_numpy(self.is_unclassified_label[sample.labels]).to(device))

        probabilities = logits.softmax(0)
        if self.discriminants and not block.is_replay:
            probabilities = probabilities * torch.from_numpy(self._compute_likelihood_ratios(sample)).to(device)
        point_losses = self.distillation.compute_point_losses(probabilities, teacher_probabilities, heights)
        loss = (self.settings.distillation or 0) * (point_losses * ~is_labeled).mean()

        if labeled_count := int(is_labeled.sum()):
            min_credits = self.distillation.find_protected_classes(teacher_probabilities[:, is_labeled])
            label_loss = self.loss.compute_mean(
                logits[:, is_labeled], labels[is_labeled], heights[is_labeled], min_credits
            )
            loss = loss + label_loss * min(labeled_count / MIN_LABELED_POINTS, 1)
        return loss

    def _count_replay_blocks(self) -> float:
        settings = self.settings
        step_count = settings.epochs * (settings.steps or self.steps) if settings.epochs else math.inf
        return step_count * (settings.batch or 1) * (settings.replay or 0)

    def _predict_with_teacher(self, sample: TrainingSample) -> np.ndarray:
        """Return the probabilities for the distinct points of `sample`, (teacher_class_count, point_count)."""
        batch = TrainingBatch.from_examples([TrainingExample.from_sample(sample, self.metadata.inputs)])
        with self.device.enable_autocast():
            return self.teacher(*batch.inputs.move_to(self.device))[:, 0, : sample.point_count].cpu().numpy()

    def _analyze_subclasses(
        self, samples: Sequence[TrainingSample], class_map: ClassMap, uses_las_codes: bool
    ) -> tuple[ClassRelations, list[BandDiscriminant]]:
        """Find from `samples`, if any, which old classes the new ones divide, and fit their discriminants."""
        teacher_class_count, band_count = len(self.start_metadata.classes), len(self.metadata.inputs.bands)
        labels, bands = [np.empty(0, np.int64)], [np.empty((0, band_count))]
        for sample in samples:
            labels.append(sample.labels[: sample.point_count])
            bands.append(self._compute_local_bands(sample)[sample.features.voxel_indices[: sample.point_count]])
        predictions = [np.empty((teacher_class_count, 0)), *map_parallel(self._predict_with_teacher, samples)]
        point_labels, band_values, probabilities = np.concatenate(labels), np.concatenate(bands), np.hstack(predictions)

        is_allowed, is_labeled = self.loss.is_allowed, point_labels != UNLABELED
        sums = probabilities[:, is_labeled] @ is_allowed[point_labels[is_labeled]]
        mean_probabilities = sums / np.where(sums.any(axis=0), sums.sum(axis=0), np.nan)
        relations = ClassRelations.from_models(
            self.start_metadata, self.metadata, class_map, self.labeled_codes, mean_probabilities, uses_las_codes
        )

        # A kept class has no labels, so the unlabeled points that the teacher gives it stand in for them.
        is_kept = np.array([definition.code not in self.labeled_codes for definition in self.metadata.classes])
        class_by_label = _find_only_columns(is_allowed)
        class_by_teacher_class = _find_only_columns(relations.successors & is_kept)
        teacher_classes = probabilities.argmax(axis=0)
        point_classes = np.where(is_labeled, class_by_label[point_labels], class_by_teacher_class[teacher_classes])
        groups = relations.list_subclass_groups()
        discriminants = [BandDiscriminant.from_samples(band_values, point_classes, group.tolist()) for group in groups]
        return relations, [discriminant for discriminant in discriminants if discriminant]

    def _compute_local_bands(self, sample: TrainingSample) -> np.ndarray:
        """Return the unaugmented bands around each voxel of `sample`, (voxel_count, band_count)."""
        spec, features = self.metadata.inputs, sample.features
        values = features.voxel_values - spec.compute_offsets(features.voxel_values)
        neighbor_indices = features.levels[0].neighbors[:, :SMOOTHING_NEIGHBOR_COUNT]
        return average_neighbor_values(values[:, spec.first_band_column :], neighbor_indices)

    def _compute_likelihood_ratios(self, sample: TrainingSample) -> np.ndarray:
        """Return the factor on each class's probability at each point of `sample`, (class_count, point_count)."""
        band_values = self._compute_local_bands(sample)
        ratios = np.ones((len(self.metadata.classes), len(band_values)), np.float32)
        for discriminant in self.discriminants:
            ratios[discriminant.class_indices] = discriminant.compute_likelihood_ratios(band_values)
        return ratios.take(sample.features.voxel_indices, axis=1)


def _find_only_columns(mask: np.ndarray) -> np.ndarray:
    """Return the column of each row's only true value, or -1 for a row with none or several."""
    return np.where(mask.sum(axis=1) == 1, mask.argmax(axis=1), -1)
