"""AGNet (Remote Sensing 14, 1036, 2022): equations 3 to 7 and figure 2, in the paper's names.

B is the batch, N the points, k their neighbors and d the channels.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lidarseg.geometry.pyramid import Level
from lidarseg.nets.graph import compute_edge_lengths, find_feature_neighbors
from lidarseg.nets.ops import LBR, build_mlp, gather_rows, max_pool
from lidarseg.schema.architecture import Architecture

LEAKY_RELU_SLOPE = 0.2
COORDINATE_SCALE_VOXELS = 32.0  # the distance from a block's centroid that maps to an input of 1


class AGM(nn.Module):
    """The attention graph module of figure 3.

    Equation 4 is linear in p_i and p_j, so alpha and gamma are applied once to each point and not to each edge.
    """

    def __init__(self, input_count: int, d: int) -> None:
        super().__init__()
        self.alpha, self.gamma = nn.Linear(input_count, d), nn.Linear(input_count, d, bias=False)
        self.beta = nn.Parameter(torch.randn(d) * 0.5 / input_count**0.5)
        self.psi = nn.Linear(d, d, bias=False)
        self.lbr = LBR(d, d, LEAKY_RELU_SLOPE)

    def forward(self, p: Tensor, neighbors: Tensor) -> Tensor:
        """(B, N, input_count) on the graph (B, N, k) -> (B, N, d)"""
        gamma_p = self.gamma(p)
        distances = compute_edge_lengths(p, neighbors).to(gamma_p.dtype)
        k_ij = gather_rows(gamma_p, neighbors) + (self.alpha(p) - gamma_p)[:, :, None]
        k_ij = k_ij.addcmul_(distances[..., None], self.beta.to(k_ij.dtype)).relu_()  # (3), (4): (B, N, k, d)
        s = self.psi(k_ij).softmax(2)  # (6): a score for each feature of each neighbor
        return self.lbr((k_ij * s).sum(2))  # (7)


class AGNetEncoder(nn.Module):
    """The cascade of modules, which the classification and segmentation networks of figure 2 share."""

    def __init__(self, input_count: int, architecture: Architecture) -> None:
        super().__init__()
        self.k = architecture.stem_k
        self.embed = LBR(input_count, architecture.stem, LEAKY_RELU_SLOPE) if architecture.stem else nn.Identity()
        self.agm = nn.ModuleList(
            AGM(*sizes) for sizes in pairwise((architecture.stem or input_count, *architecture.agm))
        )
        self.summary = build_mlp(sum(architecture.agm), *architecture.summary, negative_slope=LEAKY_RELU_SLOPE)

    def encode_levels(self, features: Tensor, levels: Sequence[Level]) -> tuple[Tensor, Tensor]:
        """All modules' features side by side, and their summary. The first graph is in space; the rest are rebuilt."""
        outputs = [self.agm[0](self.embed(features), levels[0].neighbors)]
        for module in self.agm[1:]:
            outputs.append(module(outputs[-1], find_feature_neighbors(outputs[-1], self.k)))
        local = torch.cat(outputs, -1)
        return local, self.summary(local)


class AGNet(AGNetEncoder):
    """The segmentation network of figure 2, from input features (B, N, input_count) to (B, N, width).

    With `category_count`, the features are an object's and include its coordinates. For a survey, they are added here.
    """

    def __init__(self, input_count: int, architecture: Architecture, category_count: int = 0) -> None:
        super().__init__(input_count if category_count else input_count + 3, architecture)
        label_width = architecture.agm[-1] if category_count else 0
        self.label = nn.Embedding(category_count, label_width) if category_count else None
        # The global feature is the same for all points, so its share of the first layer is applied once.
        self.whole = nn.Linear(architecture.summary[-1] + label_width, architecture.decoder[0], bias=False)
        self.joined, self.decoder = (
            LBR(sum(architecture.agm), architecture.decoder[0], LEAKY_RELU_SLOPE),
            build_mlp(*architecture.decoder, negative_slope=LEAKY_RELU_SLOPE),
        )
        self.width = architecture.decoder[-1]

    def forward(self, features: Tensor, levels: Sequence[Level], category: Tensor | None = None) -> Tensor:
        if self.label is None:
            xyz = levels[0].xyz
            features = torch.cat([(xyz - xyz.mean(1, keepdim=True)) / COORDINATE_SCALE_VOXELS, features], -1)
        local, summary = self.encode_levels(features, levels)
        global_feature = max_pool(summary)
        if self.label is not None:
            global_feature = torch.cat([global_feature, self.label(category).to(global_feature.dtype)], -1)
        global_term = self.joined.scale_term(self.whole(global_feature))
        return self.decoder(self.joined(local, global_term[:, None].expand(-1, local.shape[1], -1)))
