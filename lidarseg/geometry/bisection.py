"""Dividing weighted positions into compact groups of bounded weight."""

from collections.abc import Iterator

import numpy as np

from lidarseg.geometry.partition import split_at_medians


def split_to_capacity(xy: np.ndarray, weights: np.ndarray, max_weight: float) -> Iterator[np.ndarray]:
    """Yield groups of indices, halved at medians until each weighs at most `max_weight` or has one member.

    `xy` has shape (2, count), and `weights` shape (count,).
    """
    pending = [np.arange(len(weights))] if len(weights) else []
    while pending:
        indices = pending.pop()
        if len(indices) == 1 or weights[indices].sum() <= max_weight:
            yield indices
        else:
            first_half, second_half = split_at_medians(xy[0], xy[1], indices, 2)
            pending += [second_half, first_half]
