"""AGNet's graph: nearest neighbors in feature space, and the lengths of its edges. Numba kernels on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lidarseg.geometry.jit import kernel
from lidarseg.nets.ops import gather_rows

MAX_TABLE_ENTRIES = 1 << 18  # distances computed at a time on a CPU, so that they stay in cache


@kernel
def _select_nearest_columns(table: np.ndarray, first_row: int, neighbors: np.ndarray) -> None:
    """For row i, select column first_row + i, then those of its smallest other values. Ties go to the lower column."""
    count, k = table.shape[1], neighbors.shape[1]
    lane_count = (2 * k + 15) // 16 * 16
    lane_minima, candidates, best = (
        np.empty(lane_count, np.float32),
        np.empty(count + 1, np.int32),
        np.empty(k, np.float32),
    )
    for i in range(len(table)):
        row, row_neighbors = table[i], neighbors[i]
        row[first_row + i] = -np.inf
        # At least k values are within the k-th smallest of the lanes' minima, and few more are. All of this vectorizes.
        lane_minima[:] = np.inf
        for start in range(0, count, lane_count):
            part = row[start : start + lane_count]
            for lane in range(len(part)):
                lane_minima[lane] = part[lane] if part[lane] < lane_minima[lane] else lane_minima[lane]
        bound = np.float32(-np.inf)
        for lane in range(lane_count):
            value, smaller_count = lane_minima[lane], np.int32(0)
            for other in range(lane_count):
                smaller_count = np.int32(smaller_count + np.int32(lane_minima[other] < value))
            bound = value if smaller_count < k and value > bound else bound
        candidate_count = 0
        for column in range(count):
            candidates[np.uint32(candidate_count)] = column
            candidate_count += row[column] <= bound
        best[:], row_neighbors[:] = np.inf, first_row + i
        for candidate in range(candidate_count):
            value, slot = row[candidates[candidate]], min(candidate, k - 1)
            if value < best[slot]:
                while slot and value < best[slot - 1]:
                    best[slot], row_neighbors[slot] = best[slot - 1], row_neighbors[slot - 1]
                    slot -= 1
                best[slot], row_neighbors[slot] = value, candidates[candidate]


@torch.no_grad()
def find_feature_neighbors(p: Tensor, k: int) -> Tensor:
    """(B, N, d) -> (B, N, k), each point first among its own neighbors. With fewer than k points, all of them."""
    p, count = p.float(), p.shape[1]
    neighbors = torch.empty((len(p), count, min(k, count)), dtype=torch.int32, device=p.device)
    rows = max(MAX_TABLE_ENTRIES // count, 1) if p.is_cpu else 4096
    with torch.autocast(p.device.type, enabled=False):  # bfloat16 cannot tell near neighbors apart
        for points, result in zip(p - p.mean(1, keepdim=True), neighbors):
            squared_norms = points.square().sum(1)
            for first_row in range(0, count, rows):
                table = torch.addmm(
                    squared_norms, points[first_row : first_row + rows], points.T, alpha=-2
                )  # omits |p_i|²
                if p.is_cpu:
                    _select_nearest_columns(table.numpy(), first_row, result[first_row : first_row + rows].numpy())
                else:
                    table.diagonal(first_row).fill_(-torch.inf)
                    result[first_row : first_row + rows] = table.topk(result.shape[1], largest=False).indices
    return neighbors


@kernel
def _compute_lengths(p: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    result = np.empty(neighbors.shape, np.float32)
    for b in range(len(p)):
        for i in range(p.shape[1]):
            for slot in range(neighbors.shape[2]):
                j, total = np.uint32(neighbors[b, i, slot]), np.float32(0)
                for c in range(p.shape[2]):
                    total += (p[b, j, c] - p[b, i, c]) * (p[b, j, c] - p[b, i, c])
                result[b, i, slot] = np.sqrt(total)
    return result


@kernel
def _compute_length_gradient(p: np.ndarray, neighbors: np.ndarray, edge_gradients: np.ndarray) -> np.ndarray:
    """The gradient of `_compute_lengths`: each edge moves its two ends apart, along itself."""
    result, point_gradient = np.zeros(p.shape, np.float32), np.empty(p.shape[2], np.float32)
    for b in range(len(p)):
        for i in range(p.shape[1]):
            point_gradient[:] = 0
            for slot in range(neighbors.shape[2]):
                j, edge_gradient = np.uint32(neighbors[b, i, slot]), edge_gradients[b, i, slot]
                for c in range(len(point_gradient)):
                    step = edge_gradient * (p[b, j, c] - p[b, i, c])
                    result[b, j, c] += step
                    point_gradient[c] -= step
            for c in range(len(point_gradient)):
                result[b, i, c] += point_gradient[c]
    return result


class _Lengths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Tensor, neighbors: Tensor) -> Tensor:
        ctx.graph = p.detach().float().contiguous().numpy(), neighbors.contiguous().numpy()
        result = torch.from_numpy(_compute_lengths(*ctx.graph))
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (result,), (p, neighbors) = ctx.saved_tensors, ctx.graph
        edge_gradients = (gradient / result).masked_fill_(result == 0, 0).contiguous()
        return torch.from_numpy(_compute_length_gradient(p, neighbors, edge_gradients.numpy())), None


def compute_edge_lengths(p: Tensor, neighbors: Tensor) -> Tensor:
    """|p_j - p_i| for all neighbors j of i: (B, N, k)"""
    if p.is_cpu:
        return _Lengths.apply(p, neighbors)
    return torch.linalg.vector_norm(gather_rows(p, neighbors) - p[:, :, None], dim=-1)
