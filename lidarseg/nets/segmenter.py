"""A backbone over voxels with a head over points."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lidarseg.core.validation import require_condition
from lidarseg.geometry.pyramid import Level
from lidarseg.nets.agnet import AGNet
from lidarseg.nets.gtn import GTN
from lidarseg.nets.ops import apply_classifier, apply_linear, gather_rows
from lidarseg.schema.architecture import Architecture
from lidarseg.schema.metadata import ModelMetadata


class Segmenter(nn.Module):
    """Each point is labeled from its voxel's features and its own, so that one voxel can hold two classes."""

    def __init__(self, architecture: Architecture, input_count: int, point_input_count: int, class_count: int) -> None:
        super().__init__()
        require_condition(
            bool(architecture.decoder) and architecture.points >= 256,
            "a survey's network needs a 'decoder' and 256 'points'",
        )
        self.backbone = AGNet(input_count, architecture) if architecture.agm else GTN(input_count, architecture)
        self.from_voxel = nn.Linear(self.backbone.width, architecture.head)
        self.from_point = nn.Linear(point_input_count, architecture.head, bias=False)
        self.classify = nn.Linear(architecture.head, class_count)

    def encode_voxels(self, features: Tensor, levels: Sequence[Level]) -> Tensor:
        """(B, N, input_count) -> (B, N, head)"""
        return self.from_voxel(self.backbone(features, levels))

    def classify_points(self, voxels: Tensor, voxel_indices: Tensor, features: Tensor) -> Tensor:
        """Logits (B, P, class_count) of points with these `features`, in the voxels that `voxel_indices` (B, P) names.

        This stays in float32, because in bfloat16 a CPU compiles and keeps a kernel for each new P.
        """
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            voxel_terms = gather_rows(voxels.float(), voxel_indices)
            hidden = apply_linear(features, self.from_point.weight.T, None, voxel_terms, True)
            return apply_classifier(hidden, self.classify.weight.T, self.classify.bias)

    def forward(
        self, features: Tensor, levels: Sequence[Level], voxel_indices: Tensor, point_features: Tensor
    ) -> Tensor:
        return self.classify_points(self.encode_voxels(features, levels), voxel_indices, point_features)


def create_segmenter(metadata: ModelMetadata) -> Segmenter:
    """Return a randomly initialized network with the inputs and classes that `metadata` describes."""
    return Segmenter(metadata.architecture, *metadata.get_network_sizes())
