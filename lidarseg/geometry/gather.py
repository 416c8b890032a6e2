"""The networks' gathering steps and their gradients on the CPU.

Arrays are (batch, points, channels). Features are float32, or bfloat16 as its bits in int16, which NumPy can hold.
"""

import numpy as np

from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.simd import LANE_COUNT, fill_vector, select_greater, select_max
from lidarseg.geometry.simd_memory import load_vector, store_vector

NO_SLOT = -1


@kernel
def _add_positions(source: np.ndarray, xyz: np.ndarray, position: np.ndarray, b: int, located: np.ndarray) -> None:
    """Set `located` to source[b] + xyz[b] @ position, so that an edge's term is the difference of two of its rows."""
    for c in range(0, located.shape[1], LANE_COUNT):
        wx, wy, wz = load_vector(position, (0, c)), load_vector(position, (1, c)), load_vector(position, (2, c))
        for p in range(len(located)):
            value = load_vector(source, (b, p, c)) + wx * xyz[b, p, 0] + wy * xyz[b, p, 1] + wz * xyz[b, p, 2]
            store_vector(located, (p, c), value)


@kernel
def compute_edges(
    source: np.ndarray, center: np.ndarray, position: np.ndarray, xyz: np.ndarray, neighbors: np.ndarray, k: int
) -> np.ndarray:
    """edges[i, j] = relu(center[i] + source[j] - source[i] + (xyz[j] - xyz[i]) @ position): (batch, s, k, channels).

    j runs over the first `k` neighbors, and i is the first.
    """
    batch_size, sample_count, channel_count = center.shape
    edges = np.empty((batch_size, sample_count, k, channel_count), center.dtype)
    located = np.empty(source.shape[1:], np.float32)
    for b in range(batch_size):
        _add_positions(source, xyz, position, b, located)
        for s in range(sample_count):
            for c in range(0, channel_count, LANE_COUNT):
                base = load_vector(center, (b, s, c)) - load_vector(located, (neighbors[b, s, 0], c))
                for slot in range(k):
                    edge = base + load_vector(located, (neighbors[b, s, slot], c))
                    store_vector(edges, (b, s, slot, c), select_max(edge, 0))
    return edges


@kernel
def compute_edges_gradient(
    gradient: np.ndarray, edges: np.ndarray, neighbors: np.ndarray, source_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of `compute_edges` by `source` and `center`."""
    batch_size, sample_count, k, channel_count = edges.shape
    by_source = np.zeros((batch_size, source_count, channel_count), np.float32)
    by_center = np.empty((batch_size, sample_count, channel_count), np.float32)
    for b in range(batch_size):
        for s in range(sample_count):
            for c in range(0, channel_count, LANE_COUNT):
                total = fill_vector(np.float32(0))
                for slot in range(k):
                    edge_index, source_index = (b, s, slot, c), (b, neighbors[b, s, slot], c)
                    upstream = select_greater(load_vector(edges, edge_index), 0, load_vector(gradient, edge_index), 0)
                    store_vector(by_source, source_index, load_vector(by_source, source_index) + upstream)
                    total += upstream
                own_index = b, neighbors[b, s, 0], c
                store_vector(by_source, own_index, load_vector(by_source, own_index) - total)
                store_vector(by_center, (b, s, c), total)
    return by_source, by_center


@kernel
def compute_edge_max(
    source: np.ndarray,
    center: np.ndarray,
    position: np.ndarray,
    xyz: np.ndarray,
    neighbors: np.ndarray,
    k: int,
    slots: np.ndarray,
) -> np.ndarray:
    """The maximum over j of `compute_edges`, which are not stored.

    `slots`, unless empty, gets the rank of each channel's best neighbor as float32, or NO_SLOT where the result is 0.
    """
    batch_size, sample_count, channel_count = center.shape
    result, located = np.empty_like(center), np.empty(source.shape[1:], np.float32)
    for b in range(batch_size):
        _add_positions(source, xyz, position, b, located)
        for s in range(sample_count):
            for c in range(0, channel_count, LANE_COUNT):
                own = best = load_vector(located, (neighbors[b, s, 0], c))
                best_slot = fill_vector(np.float32(0))
                for slot in range(1, k):
                    value = load_vector(located, (neighbors[b, s, slot], c))
                    if slots.size:
                        best_slot = select_greater(value, best, slot, best_slot)
                    best = select_max(value, best)
                edge = load_vector(center, (b, s, c)) + (best - own)
                store_vector(result, (b, s, c), select_max(edge, 0))
                if slots.size:
                    store_vector(slots, (b, s, c), select_greater(edge, 0, best_slot, NO_SLOT))
    return result


@kernel
def compute_edge_max_gradient(
    gradient: np.ndarray, slots: np.ndarray, neighbors: np.ndarray, k: int, source_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of `compute_edge_max` by `source` and `center`."""
    batch_size, sample_count, channel_count = slots.shape
    by_source, by_center = np.zeros((batch_size, source_count, channel_count), np.float32), np.empty_like(slots)
    for b in range(batch_size):
        for s in range(sample_count):
            for c in range(0, channel_count, LANE_COUNT):
                best_slot, upstream = load_vector(slots, (b, s, c)), load_vector(gradient, (b, s, c))
                store_vector(by_center, (b, s, c), select_greater(best_slot, NO_SLOT, upstream, 0))
                remaining = select_greater(best_slot, 0, upstream, 0)  # of the channels whose slot is still to come
                own_index = b, neighbors[b, s, 0], c
                store_vector(by_source, own_index, load_vector(by_source, own_index) - remaining)
                for slot in range(1, k):
                    later, index = select_greater(best_slot, slot, upstream, 0), (b, neighbors[b, s, slot], c)
                    store_vector(by_source, index, load_vector(by_source, index) + (remaining - later))
                    remaining = later
    return by_source, by_center


@kernel
def interpolate_rows(source: np.ndarray, parents: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each point's weighted sum of its three parents."""
    result = np.empty((len(parents), parents.shape[1], source.shape[2]), source.dtype)
    for b in range(len(parents)):
        for p in range(parents.shape[1]):
            for c in range(0, source.shape[2], LANE_COUNT):
                total = fill_vector(np.float32(0))
                for slot in range(3):
                    total += weights[b, p, slot] * load_vector(source, (b, parents[b, p, slot], c))
                store_vector(result, (b, p, c), total)
    return result


@kernel
def scatter_rows(gradient: np.ndarray, parents: np.ndarray, weights: np.ndarray, source_count: int) -> np.ndarray:
    """The gradient of a weighted gather by its source: each row is added to its parents."""
    result = np.zeros((len(parents), source_count, gradient.shape[2]), np.float32)
    for b in range(len(parents)):
        for p in range(parents.shape[1]):
            for c in range(0, gradient.shape[2], LANE_COUNT):
                upstream = load_vector(gradient, (b, p, c))
                for slot in range(parents.shape[2]):
                    index = b, parents[b, p, slot], c
                    store_vector(result, index, load_vector(result, index) + weights[b, p, slot] * upstream)
    return result


@kernel
def compute_max(values: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The maximum over the middle axis. `slots`, unless empty, gets the index of the first that equals it."""
    result = np.empty((len(values), values.shape[2]), values.dtype)
    for s in range(len(values)):
        for c in range(0, values.shape[2], LANE_COUNT):
            best, best_slot = load_vector(values, (s, 0, c)), fill_vector(np.float32(0))
            for slot in range(1, values.shape[1]):
                value = load_vector(values, (s, slot, c))
                if slots.size:
                    best_slot = select_greater(value, best, slot, best_slot)
                best = select_max(value, best)
            store_vector(result, (s, c), best)
            if slots.size:
                store_vector(slots, (s, c), best_slot)
    return result


@kernel
def compute_max_gradient(gradient: np.ndarray, slots: np.ndarray, slot_count: int) -> np.ndarray:
    """The gradient of `compute_max` by `values`."""
    result = np.zeros((len(gradient), slot_count, gradient.shape[1]), gradient.dtype)
    for s in range(len(gradient)):
        for c in range(gradient.shape[1]):
            result[s, to_unsigned(slots[s, c]), c] = gradient[s, c]
    return result
