"""Layers and gathering steps that the networks share. On the CPU, the gathers run as Numba kernels."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg.geometry import attention
from lidarseg.geometry import gather as kernels


def apply_linear(
    x: Tensor, matrix: Tensor, bias: Tensor | None = None, added: Tensor | None = None, has_relu: bool = False
) -> Tensor:
    """x @ matrix + bias + added, over the last axis of `x` and, with a batch of matrices, for each of the batch."""
    if matrix.ndim > 2:
        return x @ matrix if added is None else torch.baddbmm(added, x, matrix)
    result = nn.functional.linear(x.flatten(0, -2), matrix.T, bias)  # in-place steps on a view would be slow
    if added is not None:
        result = result.add_(added.flatten(0, -2))
    return (result.relu_() if has_relu else result).unflatten(0, x.shape[:-1])


def apply_classifier(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """x @ matrix + bias. Classes come first in memory, because torch is slow along a short last axis."""
    return bias[:, None].addmm(matrix.T, x.flatten(0, -2).T).T.unflatten(0, x.shape[:-1])


class LBR(nn.Module):
    """Linear, BatchNorm and ReLU over the last axis. Running statistics are folded into the linear layer."""

    def __init__(self, input_count: int, output_count: int, negative_slope: float = 0.0) -> None:
        super().__init__()
        self.linear = nn.Linear(input_count, output_count, bias=False)
        self.norm = nn.BatchNorm1d(output_count, momentum=0.05)
        self.negative_slope = negative_slope

    def scale_term(self, term: Tensor) -> Tensor:
        """Multiply `term`, whose last axis is the outputs, by the factor of the normalization if that is folded."""
        norm: Any = self.norm
        return term if norm.training else term * (norm.weight * (norm.running_var + norm.eps) ** -0.5)

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        """`added` joins the linear layer's output, and must have passed through `scale_term`."""
        norm: Any = self.norm
        if norm.training:
            rows = norm(apply_linear(x, self.linear.weight.T, None, added).flatten(0, -2))
            return nn.functional.leaky_relu_(rows, self.negative_slope).unflatten(0, x.shape[:-1])
        matrix, bias = self.scale_term(self.linear.weight.T), norm.bias - self.scale_term(norm.running_mean)
        if self.negative_slope:
            return nn.functional.leaky_relu(apply_linear(x, matrix, bias, added), self.negative_slope)
        return apply_linear(x, matrix, bias, added, True)


def build_mlp(*widths: int, negative_slope: float = 0.0) -> nn.Sequential:
    """One LBR layer between each pair of consecutive `widths`."""
    return nn.Sequential(*(LBR(a, b, negative_slope) for a, b in pairwise(widths)))


def _to_float32_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


def _to_kernel_array(tensor: Tensor) -> np.ndarray:
    """Features as the kernels take them, with no conversion."""
    return tensor.detach().contiguous().view(torch.int16 if tensor.dtype == torch.bfloat16 else torch.float32).numpy()


def _select_rows(source: Tensor, index: Tensor) -> Tensor:
    batch_offsets = torch.arange(len(source), device=index.device, dtype=index.dtype)[:, None] * source.shape[1]
    return source.flatten(0, 1).index_select(0, (index.flatten(1) + batch_offsets).flatten()).unflatten(0, index.shape)


class _Gather(torch.autograd.Function):
    """torch's own gradient of a gather is several times slower on the CPU, and sums in bfloat16."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
        ctx.index, ctx.weights, ctx.count = index, weights, source.shape[1]
        if weights is None:
            return _select_rows(source, index)
        return torch.from_numpy(
            kernels.interpolate_rows(_to_kernel_array(source), index.numpy(), weights.numpy())
        ).view(source.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = _to_kernel_array(gradient.flatten(1, -2))
        index = ctx.index.contiguous().numpy().reshape(*rows.shape[:2], -1)
        weights = np.ones(index.shape, np.float32) if ctx.weights is None else ctx.weights.numpy()
        return torch.from_numpy(kernels.scatter_rows(rows, index, weights, ctx.count)), None, None


def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    """(B, N, C) at (B, ...) -> (B, ..., C)"""
    return _Gather.apply(source, index, None) if source.is_cpu and source.requires_grad else _select_rows(source, index)


def interpolate_features(source: Tensor, parents: Tensor, weights: Tensor) -> Tensor:
    """(B, s, C) -> (B, n, C), from each point's three parents."""
    if source.is_cpu:
        return _Gather.apply(source, parents, weights)
    return (gather_rows(source, parents) * weights[..., None]).sum(2).to(source.dtype)


def _to_edge_arrays(
    source: Tensor, center: Tensor, position: Tensor, xyz: Tensor, neighbors: Tensor
) -> tuple[Any, Any, Any, Any, Any]:
    features = _to_kernel_array(source), _to_kernel_array(center)
    return *features, _to_float32_array(position), xyz.numpy(), neighbors.numpy()


def _complete_edge_gradients(by_source: np.ndarray, by_center: np.ndarray, xyz: Tensor) -> tuple[Tensor | None, ...]:
    """Positions enter as xyz @ position added to the source, so their gradient follows from the source's."""
    source_gradient = torch.from_numpy(by_source)
    with torch.autocast("cpu", enabled=False):
        position_gradient = xyz.flatten(0, 1).T @ source_gradient.flatten(0, 1)
    return source_gradient, torch.from_numpy(by_center), position_gradient, None, None, None


class _Edges(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, center: Tensor, position: Tensor, xyz: Tensor, neighbors: Tensor, k: int
    ) -> Tensor:
        arrays = _to_edge_arrays(source, center, position, xyz, neighbors)
        edges = torch.from_numpy(kernels.compute_edges(*arrays, k)).view(center.dtype)
        ctx.save_for_backward(edges, xyz, neighbors)
        return edges

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        edges, xyz, neighbors = ctx.saved_tensors
        arrays = _to_kernel_array(gradient), _to_kernel_array(edges), neighbors.numpy()
        return _complete_edge_gradients(*kernels.compute_edges_gradient(*arrays, xyz.shape[1]), xyz)


class _EdgeMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, center: Tensor, position: Tensor, xyz: Tensor, neighbors: Tensor, k: int
    ) -> Tensor:
        ctx.slots, ctx.k = np.empty(center.shape if any(ctx.needs_input_grad) else (0, 0, 0), np.float32), k
        ctx.save_for_backward(xyz, neighbors)
        arrays = _to_edge_arrays(source, center, position, xyz, neighbors)
        return torch.from_numpy(kernels.compute_edge_max(*arrays, k, ctx.slots)).view(center.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        xyz, neighbors = ctx.saved_tensors
        arrays = _to_kernel_array(gradient), ctx.slots, neighbors.numpy()
        return _complete_edge_gradients(*kernels.compute_edge_max_gradient(*arrays, ctx.k, xyz.shape[1]), xyz)


def compute_edges(source: Tensor, center: Tensor, position: Tensor, xyz: Tensor, neighbors: Tensor, k: int) -> Tensor:
    """relu(center[i] + source[j] - source[i] + (xyz[j] - xyz[i]) @ position) for k neighbors j of i: (B, s, k, C)"""
    if source.is_cpu:
        return _Edges.apply(source, center, position, xyz, neighbors, k)
    neighbors = neighbors[:, :, :k]
    neighbor_xyz = _select_rows(xyz, neighbors)
    offsets = neighbor_xyz - neighbor_xyz[:, :, :1]  # in float32: only differences are small enough for bfloat16
    center_term = center - gather_rows(source, neighbors[:, :, 0])
    return (offsets @ position).add_(gather_rows(source, neighbors)).add_(center_term[:, :, None]).relu_()


def compute_edge_max(
    source: Tensor, center: Tensor, position: Tensor, xyz: Tensor, neighbors: Tensor, k: int
) -> Tensor:
    """The largest of `compute_edges`, which a CPU does not store: (B, s, C)"""
    if source.is_cpu:
        return _EdgeMax.apply(source, center, position, xyz, neighbors, k)
    return compute_edges(source, center, position, xyz, neighbors, k).amax(2)


def _find_maxima(values: Tensor) -> tuple[Tensor, np.ndarray]:
    """Return the maximum over the last axis but one, and its index along that axis, with the other axes flattened."""
    rows = _to_kernel_array(values).reshape(-1, *values.shape[-2:])
    slots = np.empty((len(rows), rows.shape[2]), np.float32)
    return torch.from_numpy(kernels.compute_max(rows, slots)).view(values.dtype).view(*values.shape[:-2], -1), slots


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        maxima, ctx.slots = _find_maxima(values)
        ctx.shape = values.shape
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        result = kernels.compute_max_gradient(_to_kernel_array(gradient.flatten(0, -2)), ctx.slots, ctx.shape[-2])
        return torch.from_numpy(result).view(gradient.dtype).view(ctx.shape)


def max_pool(values: Tensor) -> Tensor:
    """The maximum over the last axis but one."""
    return _Pool.apply(values) if values.is_cpu and values.requires_grad else values.amax(-2)


def _weigh_patches(weights: Tensor, patches: Tensor) -> Tensor:
    return (weights @ patches.flatten(2)).view(patches.shape)


class _PatchAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, patches: Tensor) -> Tensor:
        maxima, ctx.slots = _find_maxima(_weigh_patches(weights, patches))
        ctx.save_for_backward(weights, patches)
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        weights, patches = ctx.saved_tensors
        by_weights, by_patches = attention.compute_patch_gradients(
            _to_float32_array(gradient),
            ctx.slots.reshape(gradient.shape),
            _to_float32_array(weights),
            _to_float32_array(patches.flatten(2)),
        )
        return torch.from_numpy(by_weights), torch.from_numpy(by_patches).view(patches.shape)


def attend_to_patches(weights: Tensor, patches: Tensor) -> Tensor:
    """Row i of `weights` (B, s, s) weighs whole `patches` (B, s, k, C) before the maximum over k: (B, s, C)"""
    if patches.is_cpu and patches.requires_grad:
        return _PatchAttention.apply(weights, patches)
    return _weigh_patches(weights, patches).amax(2)


class _PairBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *terms: Tensor) -> Tensor:
        ctx.arrays = tuple(map(_to_float32_array, terms))
        return torch.from_numpy(attention.compute_pair_bias(*ctx.arrays))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            map(torch.from_numpy, attention.compute_pair_bias_gradient(_to_float32_array(gradient), *ctx.arrays))
        )


def compute_pair_bias(projected: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    """An MLP of each pair's offset, given its first layer applied to the points: (B, H, s) -> (B, s, s)"""
    if projected.is_cpu:
        return _PairBias.apply(projected, bias, weight)
    hidden = ((projected + bias[:, None])[..., None] - projected[:, :, None]).relu_()
    return (hidden * weight[:, None, None]).sum(1)
