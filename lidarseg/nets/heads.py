"""The papers' networks for single objects: classification and part segmentation, over either encoder.

Both take a `generator` in training. Dropout draws from it, so that threads do not share one random stream.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lidarseg.core.validation import require_condition
from lidarseg.geometry.pyramid import Level
from lidarseg.nets import agnet, gtn
from lidarseg.nets.ops import LBR, max_pool
from lidarseg.schema.architecture import Architecture


def apply_dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Dropout with an explicit random stream; without `generator`, the identity."""
    if generator is None or not rate:
        return x
    return x * ((torch.rand(x.shape, generator=generator, device=x.device) >= rate) / (1 - rate)).to(x.dtype)


class ShapeClassifier(nn.Module):
    """A global pooling and two fully connected layers, from (B, N, input_count) to logits (B, class_count)."""

    def __init__(self, architecture: Architecture, input_count: int, class_count: int) -> None:
        super().__init__()
        self.rate, self.with_mean = architecture.dropout, bool(architecture.agm)
        self.backbone = (
            agnet.AGNetEncoder(input_count, architecture)
            if architecture.agm
            else gtn.GTNEncoder(input_count, architecture)
        )
        pooled_width = architecture.summary[-1] * (2 if self.with_mean else 1)
        widths = pooled_width, architecture.head, math.ceil(architecture.head / 2)
        slope = agnet.LEAKY_RELU_SLOPE if architecture.agm else 0.0
        self.head = nn.ModuleList(LBR(a, b, slope) for a, b in pairwise(widths))
        self.classify = nn.Linear(widths[-1], class_count)

    def forward(self, features: Tensor, levels: Sequence[Level], generator: torch.Generator | None = None) -> Tensor:
        summary = self.backbone.encode_levels(features, levels)[1]
        x = max_pool(summary)
        if self.with_mean:  # AGNet's figure shows the maximum alone, but its parameter count needs both
            x = torch.cat([x, summary.mean(1)], -1)
        for layer in self.head:
            x = apply_dropout(layer(x), self.rate, generator)
        return self.classify(x)


class PartSegmenter(nn.Module):
    """From (B, N, input_count) and each object's category (B) to logits (B, N, part_count) of all categories."""

    def __init__(self, architecture: Architecture, input_count: int, category_count: int, part_count: int) -> None:
        super().__init__()
        require_condition(bool(architecture.decoder), "part segmentation needs a 'decoder'")
        self.rate = architecture.dropout
        self.backbone = (
            agnet.AGNet(input_count, architecture, category_count)
            if architecture.agm
            else gtn.GTN(input_count + category_count, architecture)
        )
        self.classify = nn.Linear(self.backbone.width, part_count)
        self.categories = category_count

    def forward(
        self, features: Tensor, levels: Sequence[Level], category: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        if isinstance(self.backbone, agnet.AGNet):
            x = self.backbone(features, levels, category)
        else:  # 3DGTN's paper does not say where the category enters; here it is an input of every point
            label = nn.functional.one_hot(category, self.categories).to(features.dtype)
            x = self.backbone(torch.cat([features, label[:, None].expand(-1, features.shape[1], -1)], -1), levels)
        return self.classify(apply_dropout(x, self.rate, generator))
