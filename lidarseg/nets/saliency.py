"""Grad-CAM (Selvaraju et al., ICCV 2017) at the last layer of any backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lidarseg.geometry.pyramid import Level
from lidarseg.nets.segmenter import Segmenter


def compute_grad_cam(
    network: Segmenter,
    features: Tensor,
    levels: Sequence[Level],
    voxel_indices: Tensor,
    point_features: Tensor,
    target: int,
) -> tuple[Tensor, Tensor]:
    """The saliency (B, N) of each voxel for the class `target`, and the logits (B, P, classes).

    A block has one logit for each point, where Grad-CAM needs one score. It is the mean of the class's logit over
    the points that are likely to have that class. Being a mean, it puts all blocks on one scale.
    """
    with torch.no_grad():
        A = network.backbone(features, levels)  # (B, N, channels)
    with torch.enable_grad():
        logits = network.classify_points(network.from_voxel(A.requires_grad_()), voxel_indices, point_features)
        probabilities = logits.detach().softmax(-1)[..., target]
        margin = logits[..., target] - logits.mean(-1)  # what all classes' logits share decides nothing
        score = (probabilities * margin).sum(1) / probabilities.sum(1).clamp(min=1)
        alpha = torch.autograd.grad(score.sum(), A)[0].sum(1, keepdim=True)
    return (A.detach() * alpha).sum(-1).relu(), logits.detach()
