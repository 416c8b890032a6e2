"""The network inputs that are derived from return flags and bands."""

import numpy as np

from lidarseg.geometry.covariance import apply_softsign
from lidarseg.geometry.jit import kernel

MAX_SCALED_VALUE = 5
RATIO_SCALE = 3


@kernel
def append_value_features(
    geometry: np.ndarray, values: np.ndarray, offsets: np.ndarray, scale: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """Return the columns of `geometry`, then the scaled `values`, a missing flag for each, and the ratios of `pairs`.

    The values are logarithms, so the bounded difference of two resembles a normalized-difference index.
    """
    first_value, value_count = geometry.shape[1], values.shape[1]
    first_flag, first_ratio = first_value + value_count, first_value + 2 * value_count
    features = np.empty((len(values), first_ratio + len(pairs)), np.float32)
    for row in range(len(values)):
        for column in range(first_value):
            features[row, column] = geometry[row, column]
        for column in range(value_count):
            value = (values[row, column] - offsets[column]) * scale[column]
            is_missing = np.isnan(value)
            features[row, first_value + column] = (
                0 if is_missing else min(max(value, -MAX_SCALED_VALUE), MAX_SCALED_VALUE)
            )
            features[row, first_flag + column] = is_missing
        for pair in range(len(pairs)):
            first, second = pairs[pair, 0], pairs[pair, 1]
            difference = values[row, first] - offsets[first] - values[row, second] + offsets[second]
            features[row, first_ratio + pair] = (
                0 if np.isnan(difference) else RATIO_SCALE * apply_softsign(difference, 1.0)
            )
    return features
