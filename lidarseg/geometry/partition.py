"""Dividing points into blocks."""

from collections.abc import Iterator

import numpy as np


def select_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` smallest values, in ascending order of index. Ties go to the lower index."""
    if len(values) <= count:
        return np.arange(len(values))
    threshold = np.partition(values, count - 1)[count - 1]
    is_selected = values < threshold
    tie_count = count - np.count_nonzero(is_selected)
    is_selected[np.flatnonzero(values == threshold)[:tie_count]] = True
    return np.flatnonzero(is_selected)


def split_at_medians(x: np.ndarray, y: np.ndarray, indices: np.ndarray, part_count: int) -> Iterator[np.ndarray]:
    """Divide `indices` into `part_count` compact parts of equal size, by cutting the longer axis recursively."""
    if part_count == 1:
        yield indices
        return
    coordinates = max(x[indices], y[indices], key=np.ptp)
    first_part_count = part_count // 2
    is_first = np.zeros(len(indices), bool)
    is_first[select_smallest(coordinates, len(indices) * first_part_count // part_count)] = True
    yield from split_at_medians(x, y, indices[is_first], first_part_count)
    yield from split_at_medians(x, y, indices[~is_first], part_count - first_part_count)


def generate_covering_samples(xyz: np.ndarray, sample_size: int) -> Iterator[np.ndarray]:
    """Yield the paper's FPS-kNN samples: the nearest points of each farthest-point seed, until all are covered."""
    is_covered = np.zeros(len(xyz), bool)
    seed_distances = np.full(len(xyz), np.inf, np.float32)
    columns = np.ascontiguousarray(xyz.T)
    seed = 0
    while not is_covered.all():
        squared_distances = sum((column - column[seed]) ** 2 for column in columns)
        seed_distances = np.minimum(seed_distances, squared_distances)
        squared_distances[seed] = -1  # the seed is in its sample even among duplicates
        sample = select_smallest(squared_distances, sample_size)
        is_covered[sample] = True
        yield sample
        seed = int(np.where(is_covered, -1, seed_distances).argmax())
