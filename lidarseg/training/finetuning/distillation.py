"""The loss that keeps a network's predictions consistent with its starting model's."""

import torch
from torch import Tensor

from lidarseg.training.finetuning.relations import ClassRelations
from lidarseg.training.loss import CLASS_WEIGHT_EXPONENT, MIN_PROBABILITY
from lidarseg.training.sampler import MIN_LABEL_FRACTION

MIN_PROTECTED_PROBABILITY = 0.8


class DistillationLoss:
    """Cross entropy between the teacher's classes and the total probability of the classes that each has become.

    Probabilities have shape (class_count, point_count), with the teacher's classes or the network's.
    """

    def __init__(self, relations: ClassRelations, voxel_meters: float, device: torch.device) -> None:
        self.credits, self.near_terrain_credits, self.protected_successors = (
            torch.tensor(matrix, dtype=torch.float32, device=device)
            for matrix in (
                relations.credits,
                relations.near_terrain_credits,
                relations.successors & relations.is_protected[:, None],
            )
        )
        self.is_represented = self.credits.any(dim=1, keepdim=True)
        self.near_terrain_voxels = relations.near_terrain_meters / voxel_meters

    def compute_point_losses(self, probabilities: Tensor, teacher_probabilities: Tensor, heights: Tensor) -> Tensor:
        """Return each point's loss, weighted by the rarity of the teacher's class among these points.

        `heights` are above the terrain, in voxels. The teacher's classes that were left out constrain nothing.
        """
        is_near_terrain = heights < self.near_terrain_voxels
        totals = torch.where(is_near_terrain, self.near_terrain_credits @ probabilities, self.credits @ probabilities)
        losses = -(teacher_probabilities * self.is_represented * torch.log(totals + MIN_PROBABILITY)).sum(0)
        teacher_classes = teacher_probabilities.max(0).indices
        fractions = torch.bincount(teacher_classes) / len(teacher_classes)
        weights = (fractions.clamp_min(MIN_LABEL_FRACTION) ** CLASS_WEIGHT_EXPONENT)[teacher_classes]
        return losses * weights / weights.mean()

    def find_protected_classes(self, teacher_probabilities: Tensor) -> Tensor:
        """Return 1 for each class and point where the teacher is confident of a class that the labels lack, else 0.

        Data with no wire class calls its wires something else, and must not teach the network to do so.
        """
        return self.protected_successors.T @ (teacher_probabilities >= MIN_PROTECTED_PROBABILITY).float()
