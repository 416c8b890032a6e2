"""From the network's probabilities to the bytes that are written."""

import numpy as np

from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.inference.output_records import CODE_COLUMN, CONFIDENCE_COLUMN, ENTROPY_COLUMN, FIRST_PROBABILITY_COLUMN

PROBABILITY_SCALE = 255  # stored probabilities are uint8 multiples of its reciprocal
MIN_CONFIDENCE = 1  # 0 marks the points that were not classified


@kernel
def store_probabilities(probabilities: np.ndarray, point_indices: np.ndarray, quantized: np.ndarray) -> None:
    """Write each row of `probabilities` into its row `point_indices` of the uint8 array `quantized`."""
    for index, point in enumerate(point_indices):
        for column in range(quantized.shape[1]):
            scaled = np.float32(PROBABILITY_SCALE) * probabilities[index, column]
            quantized[to_unsigned(point), column] = np.int32(scaled + np.float32(0.5))


@kernel
def decode_probabilities(
    probabilities: np.ndarray, class_indices: np.ndarray, codes: np.ndarray, has_details: bool
) -> np.ndarray:
    """Return the result columns, as uint8, of points with quantized `probabilities` that were given `class_indices`.

    Confidence is the probability of the given class in percent, so it is low where a constraint overruled the network.
    With `has_details`, the entropy in percent of its maximum and every class's probability follow.
    """
    class_count = len(codes)
    column_count = FIRST_PROBABILITY_COLUMN + class_count if has_details else ENTROPY_COLUMN
    results = np.zeros((len(probabilities), column_count), np.uint8)
    for point, class_index in enumerate(class_indices):
        results[point, CODE_COLUMN] = codes[class_index]
        percent = 100 * probabilities[point, class_index] / PROBABILITY_SCALE + 0.5
        results[point, CONFIDENCE_COLUMN] = max(percent, MIN_CONFIDENCE)
        if has_details:
            entropy = 0.0
            for column in range(class_count):
                probability = probabilities[point, column] / PROBABILITY_SCALE
                entropy -= probability * np.log(probability + 1e-12)
                results[point, FIRST_PROBABILITY_COLUMN + column] = 100 * probability + 0.5
            results[point, ENTROPY_COLUMN] = min(100 * entropy / np.log(class_count) + 0.5, 100)
    return results
