"""The steps of point-patch self-attention on the CPU that are not matrix products, and their gradients."""

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.simd import LANE_COUNT, fill_vector
from lidarseg.geometry.simd_memory import load_complete_vector, load_vector, store_vector


@kernel
def compute_pair_bias(projected: np.ndarray, bias: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """out[i, j] = sum over h of weight[h] * relu(projected[h, i] - projected[h, j] + bias[h]), for each of a batch."""
    result = np.zeros((len(projected), projected.shape[2], projected.shape[2]), np.float32)
    for b in range(len(projected)):
        for i in range(projected.shape[2]):
            out = result[b, i]
            for h in range(len(bias)):
                others, point_row, w = projected[b, h], projected[b, h, i] + bias[h], weight[h]
                for j in range(len(out)):
                    hidden = point_row - others[j]
                    out[j] += w * (hidden if hidden > 0 else np.float32(0))
    return result


@kernel
def compute_pair_bias_gradient(
    gradient: np.ndarray, projected: np.ndarray, bias: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `compute_pair_bias` by `projected`, `bias` and `weight`."""
    projected_gradient, bias_gradient, weight_gradient = (
        np.zeros_like(projected),
        np.zeros_like(bias),
        np.zeros_like(weight),
    )
    for b in range(len(projected)):
        for i in range(projected.shape[2]):
            row = gradient[b, i]
            for h in range(len(bias)):
                others, row_gradient, point_row, w = (
                    projected[b, h],
                    projected_gradient[b, h],
                    projected[b, h, i] + bias[h],
                    weight[h],
                )
                total = moment = np.float32(0)
                for j in range(len(row)):
                    hidden = point_row - others[j]
                    upstream = row[j] if hidden > 0 else np.float32(0)
                    row_gradient[j] -= w * upstream
                    total, moment = total + upstream, moment + upstream * hidden
                row_gradient[i] += w * total
                bias_gradient[h] += w * total
                weight_gradient[h] += moment
    return projected_gradient, bias_gradient, weight_gradient


@kernel
def compute_patch_gradients(
    gradient: np.ndarray, slots: np.ndarray, attention: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients by `attention` (B, s, s) and `values` (B, s, k * d) of their product's maximum over k.

    `gradient` and `slots` are (B, s, d). Only one slot of each channel has a gradient, so this is a k-th of the work
    of two matrix products.
    """
    batch_size, point_count, channel_count = gradient.shape
    column_count = values.shape[2]
    by_attention, by_values = np.empty_like(attention), np.empty_like(values)
    columns = np.empty((point_count, channel_count), np.uint32)
    # The values of LANE_COUNT points and their gradients, with the points in the lanes.
    tile, tile_gradient = (
        np.zeros((column_count, LANE_COUNT), np.float32),
        np.empty((column_count, LANE_COUNT), np.float32),
    )
    for b in range(batch_size):
        for i in range(point_count):
            for c in range(channel_count):
                columns[i, c] = slots[b, i, c] * channel_count + c
        for first in range(0, point_count, LANE_COUNT):
            lane_count = min(LANE_COUNT, point_count - first)
            for lane in range(lane_count):
                for column in range(column_count):
                    tile[column, lane] = values[b, first + lane, column]
            tile_gradient.fill(0)
            for i in range(point_count):
                weights, total = load_vector(attention, (b, i, first)), fill_vector(np.float32(0))
                for c in range(channel_count):
                    index, upstream = (columns[i, c], 0), gradient[b, i, c]
                    total += upstream * load_complete_vector(tile, index)
                    store_vector(tile_gradient, index, load_complete_vector(tile_gradient, index) + upstream * weights)
                store_vector(by_attention, (b, i, first), total)
            for lane in range(lane_count):
                for column in range(column_count):
                    by_values[b, first + lane, column] = tile_gradient[column, lane]
    return by_attention, by_values
