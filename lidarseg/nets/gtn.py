"""3DGTN (Lu et al., IEEE TGRS 2024): equations 1 to 13, in the paper's names.

B is the batch, N the points of the previous level, s the sampled points, k their neighbors and d the channels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lidarseg.geometry.pyramid import Level
from lidarseg.nets.ops import (
    LBR,
    apply_linear,
    attend_to_patches,
    build_mlp,
    compute_edge_max,
    compute_edges,
    compute_pair_bias,
    gather_rows,
    interpolate_features,
    max_pool,
)
from lidarseg.schema.architecture import Architecture, EncoderStage


class GraphConvolution(nn.Module):
    """Equations 1 and 2 at one scale. A point's features F include its position.

    The first layer is linear in concat(F_j - F_i, F_i), so it is applied once to each point and not to each edge.
    """

    def __init__(
        self, input_count: int, d: int, k: int, spacing: float, depth: int = 1, use_differences: bool = True
    ) -> None:
        super().__init__()
        self.k, self.spacing = k, spacing
        self.difference = nn.Linear(input_count, d, bias=False)
        self.centre = nn.Linear(input_count, d) if use_differences else None
        self.position = nn.Parameter(torch.randn(3, d) * 0.4)
        self.deeper = build_mlp(*[d] * depth)

    def forward(
        self, F: Tensor, F_i: Tensor, xyz: Tensor, neighbors: Tensor, keep_edges: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The local feature l (B, s, d) and, with `keep_edges`, the neighborhood map N (B, s, k, d)."""
        center = (self.centre or self.difference)(F_i)  # W(F_j - F_i) + W F_i leaves the plain W F_j
        terms = self.difference(F), center, self.position / self.spacing, xyz, neighbors, self.k
        if not (keep_edges or self.deeper):
            return compute_edge_max(*terms), None
        N = self.deeper(compute_edges(*terms))
        return max_pool(N) if self.deeper else compute_edge_max(*terms), N


class LFA(nn.Module):
    """Local feature aggregation: equation 3 over the scales."""

    def __init__(self, input_count: int, stage: EncoderStage, depth: int = 1, use_differences: bool = True) -> None:
        super().__init__()
        spacing = math.sqrt(stage.stride)
        self.scales = nn.ModuleList(
            GraphConvolution(input_count, d, k, spacing, depth, use_differences) for k, d in zip(stage.k, stage.widths)
        )

    def forward(self, F: Tensor, xyz: Tensor, neighbors: Tensor, keep_edges: bool) -> tuple[Tensor, Sequence[Tensor]]:
        F_i = gather_rows(F, neighbors[:, :, 0])
        local, N = zip(*(scale(F, F_i, xyz, neighbors, keep_edges) for scale in self.scales))
        return torch.cat(local, -1), N


class PPSA(nn.Module):
    """Point-patch self-attention: equations 4 to 7."""

    def __init__(self, d: int, spacing: float) -> None:
        super().__init__()
        self.spacing = spacing
        self.W_QP, self.W_KP = nn.Linear(d, d, bias=False), nn.Linear(d, d, bias=False)
        # B is an MLP of the two points' offset. It starts as minus their distance along the axes.
        axes = torch.cat([torch.eye(3), -torch.eye(3)], 0).T
        self.B_in, self.B_bias = nn.Parameter(axes.contiguous()), nn.Parameter(torch.zeros(6))
        self.B_out = nn.Parameter(-torch.ones(6))

    def forward(self, F_L: Tensor, xyz: Tensor, values: Sequence[Tensor]) -> Tensor:
        Q, K = self.W_QP(F_L), self.W_KP(F_L)  # (4)
        projected = (xyz[:, None] * (self.B_in.T / self.spacing)[:, None]).sum(-1)  # (B, 6, s), in float32
        B = compute_pair_bias(projected, self.B_bias, self.B_out)
        M_P = apply_linear(Q * Q.shape[-1] ** -0.5, K.mT, None, B).softmax(-1)  # (5): (B, s, s)
        return torch.cat([attend_to_patches(M_P, V) for V in values], -1)  # (6), (7)


class CSA(nn.Module):
    """Channel-wise self-attention: equations 8 to 11. With `point_count`, the reduction to s/8 rows is learned."""

    def __init__(self, d: int, point_count: int | None) -> None:
        super().__init__()
        self.W_QC, self.W_KC, self.W_VC = (nn.Linear(d, d, bias=False) for _ in range(3))
        self.reduce = nn.Linear(point_count, -(-point_count // 8), bias=False) if point_count else None

    def forward(self, F_L: Tensor) -> Tensor:
        if self.reduce:
            rows = self.reduce(F_L.mT).mT
        else:  # points come in FPS order, so the first eighth is an even sample, of a block of any size
            rows = F_L[:, : -(-F_L.shape[1] // 8)]
            rows = rows * rows.shape[1] ** -0.5
        M_C = self.W_KC(rows).mT @ self.W_QC(rows)  # (8): (B, d, d)
        A_C = (-M_C).softmax(-1)  # (9): a softmax ignores the maximum that the paper adds to each row
        return self.W_VC(F_L) @ A_C  # (10), (11)


class GLocal(nn.Module):
    """One module of the encoder: LFA, then the GFL block of equations 12 and 13."""

    def __init__(self, input_count: int, stage: EncoderStage, architecture: Architecture) -> None:
        super().__init__()
        d = sum(stage.widths)
        self.lfa = LFA(input_count, stage, architecture.depth, architecture.graph)
        # A one-layer convolution gets its depth after the pooling, where it costs a k-th as much.
        self.mix = LBR(d, d) if architecture.depth == 1 else nn.Identity()
        self.patches = stage.attention and architecture.ppsa == "patch"
        self.ppsa = PPSA(d, math.sqrt(stage.stride)) if stage.attention and architecture.ppsa != "none" else None
        point_count = -(-architecture.points // stage.stride) if architecture.csa == "learned" else None
        self.csa = CSA(d, point_count) if stage.attention and architecture.csa != "none" else None
        self.lbr = LBR(d, d) if self.ppsa or self.csa else None

    def forward(self, F: Tensor, previous_level: Level, level: Level) -> Tensor:
        F_L, N = self.lfa(F, previous_level.xyz, level.neighbors, self.patches)
        F_L = self.mix(F_L)
        if not self.lbr:
            return F_L
        F_P = self.ppsa(F_L, level.xyz, N if self.patches else [F_L[:, :, None]]) if self.ppsa else 0
        F_C = self.csa(F_L) if self.csa else 0
        return F_L + self.lbr(F_P + F_C)  # (12), (13)


class Upsampling(nn.Module):
    """A layer over concat(interpolated, skip). Its first half is applied before interpolating, on fewer points."""

    def __init__(self, coarse_width: int, skip: int, output_count: int) -> None:
        super().__init__()
        self.coarse, self.lbr = nn.Linear(coarse_width, output_count, bias=False), LBR(skip, output_count)

    def forward(self, F: Tensor, skip: Tensor, level: Level) -> Tensor:
        coarse_term = apply_linear(F, self.lbr.scale_term(self.coarse.weight.T))
        return self.lbr(skip, interpolate_features(coarse_term, level.parents, level.weights))


class GTNEncoder(nn.Module):
    """The stem and the modules of figure 1, which its classification and segmentation networks share."""

    def __init__(self, input_count: int, architecture: Architecture) -> None:
        super().__init__()
        self.widths = [architecture.stem, *(sum(stage.widths) for stage in architecture.stages)]
        self.embed = LBR(input_count, architecture.stem)
        self.stem = GraphConvolution(
            architecture.stem, architecture.stem, architecture.stem_k, 1.0, use_differences=architecture.graph
        )
        self.encoder = nn.ModuleList(
            GLocal(d, stage, architecture) for d, stage in zip(self.widths, architecture.stages)
        )
        self.pooled = slice(1 if architecture.multilevel else -1, None)
        self.summary = build_mlp(self.widths[-1] + sum(self.widths[self.pooled]), *architecture.summary)

    def encode_levels(self, features: Tensor, levels: Sequence[Level]) -> tuple[list[Tensor], Tensor]:
        """The features of each level, and the summary of the coarsest with the multi-level global feature."""
        F = self.embed(features)
        encoded = [F + self.stem(F, F, levels[0].xyz, levels[0].neighbors, False)[0]]
        for module, previous_level, level in zip(self.encoder, levels, levels[1:]):
            encoded.append(module(encoded[-1], previous_level, level))
        global_feature = torch.cat([max_pool(F)[:, None] for F in encoded[self.pooled]], -1)
        return encoded, self.summary(torch.cat([encoded[-1], global_feature.expand(-1, encoded[-1].shape[1], -1)], -1))


class GTN(GTNEncoder):
    """The segmentation network of figure 1, from features (B, N, input_count) to (B, N, width)."""

    def __init__(self, input_count: int, architecture: Architecture) -> None:
        super().__init__(input_count, architecture)
        self.decoder = nn.ModuleList(
            Upsampling(*sizes)
            for sizes in zip(
                (architecture.summary[-1], *architecture.decoder), self.widths[-2::-1], architecture.decoder
            )
        )
        self.width = architecture.decoder[-1]

    def forward(self, features: Tensor, levels: Sequence[Level]) -> Tensor:
        encoded, F = self.encode_levels(features, levels)
        for module, skip, level in zip(self.decoder, encoded[-2::-1], levels[:0:-1]):
            F = module(F, skip, level)
        return F
