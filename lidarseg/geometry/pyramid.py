"""The graph that a network runs on: levels of fewer and fewer points, and the neighbors that connect them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lidarseg.geometry.neighbors import compute_inverse_square_weights, find_nearest_neighbors
from lidarseg.geometry.sampling import sample_farthest_points

PARENT_COUNT = 3


class Level(NamedTuple):
    """Arrays for one block, or tensors with a leading batch axis. Level 0 holds every point and is its own source."""

    xyz: Any  # (s, 3)
    neighbors: Any  # (s, k) indices into the previous level, nearest first, so that the first is the point itself
    parents: Any  # (n, 3): for each point of the previous level, the nearest points of this level
    weights: Any  # (n, 3): their interpolation weights


def build_pyramid(
    xyz: np.ndarray, stem_k: int, levels: Sequence[tuple[int, int]], use_farthest_points: bool = True
) -> list[Level]:
    """Build the levels over the float32 points `xyz` (n, 3).

    `levels` gives each level's stride (points of level 0 for each of its own) and its neighbor count.
    """
    no_weights = np.empty((0, PARENT_COUNT), np.float32)
    pyramid = [Level(xyz, find_nearest_neighbors(xyz, xyz, stem_k, np.inf)[0], no_weights.astype(np.int32), no_weights)]
    if not levels:
        return pyramid
    if use_farthest_points:
        order = sample_farthest_points(xyz, math.ceil(len(xyz) / levels[0][0]))
    else:
        order = np.random.default_rng(len(xyz)).permutation(len(xyz))
    for stride, k in levels:
        source, sample = pyramid[-1].xyz, xyz[order[: math.ceil(len(xyz) / stride)]]
        neighbors, _ = find_nearest_neighbors(source, sample, k, np.inf)
        parents, squared_distances = find_nearest_neighbors(sample, source, PARENT_COUNT, np.inf)
        pyramid.append(Level(sample, neighbors, parents, compute_inverse_square_weights(squared_distances)))
    return pyramid


def repeat_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Repeat the rows of a non-empty array cyclically up to `row_count`."""
    return array if len(array) in (0, row_count) else array[np.arange(row_count) % len(array)]


def pad_pyramid(levels: list[Level], point_count: int, strides: Sequence[int]) -> list[Level]:
    """Pad a small block to `point_count` points. No index refers to a copy, so local features do not change."""
    sizes = [point_count, *(math.ceil(point_count / stride) for stride in strides)]
    return [
        Level(*map(repeat_rows, level, (size, size, previous_size, previous_size)))
        for level, size, previous_size in zip(levels, sizes, [0, *sizes])
    ]
