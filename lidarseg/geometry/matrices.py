"""Matrix products and softmax in float32, for the runtime that works without torch."""

import math
from typing import Any

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.simd import (
    LANE_COUNT,
    fill_vector,
    reduce_max,
    reduce_sum,
    select_greater,
    select_max,
    split_exponent,
)
from lidarseg.geometry.simd_memory import load_complete_vector, load_vector, store_vector

TILE_ROWS = 6  # their sums fill 12 of AVX2's 16 registers
CACHED_ROWS = 16 * TILE_ROWS
LANE_INDICES = np.arange(LANE_COUNT, dtype=np.float32)
LOG2_E, LN_2 = math.log2(math.e), math.log(2)
MIN_EXPONENT = -60  # of two; smaller weights would make subnormal products, which are slow


@kernel
def multiply_matrices(
    left: np.ndarray, right: np.ndarray, bias: np.ndarray, added: np.ndarray, minimum: float
) -> np.ndarray:
    """Return max(left @ right + bias + added, minimum). An empty `bias` or `added` is left out.

    Unlike BLAS, this makes one pass over the result, and never starts threads of its own.
    """
    (row_count, depth), column_count = left.shape, right.shape[1]
    result = np.empty((row_count, column_count), np.float32)
    panels = np.empty(((column_count + LANE_COUNT - 1) // LANE_COUNT, depth, LANE_COUNT), np.float32)
    for step in range(depth):
        for panel in range(len(panels)):
            store_vector(panels, (panel, step, 0), load_vector(right, (step, panel * LANE_COUNT)))
    for first_row in range(0, row_count, CACHED_ROWS):
        for panel in range(len(panels)):
            column = panel * LANE_COUNT
            start = load_vector(bias, (column,)) if bias.size else fill_vector(np.float32(0))
            for row in range(first_row, min(first_row + CACHED_ROWS, row_count), TILE_ROWS):
                # The last tile repeats its last row. Unsigned indices omit Numba's wraparound check.
                r0, r1, r2, r3, r4, r5 = _list_tile_rows(row, row_count - 1)
                s0 = s1 = s2 = s3 = s4 = s5 = start
                for step in range(depth):
                    weights = load_complete_vector(panels, (panel, step, 0))
                    s0, s1 = s0 + left[r0, step] * weights, s1 + left[r1, step] * weights
                    s2, s3 = s2 + left[r2, step] * weights, s3 + left[r3, step] * weights
                    s4, s5 = s4 + left[r4, step] * weights, s5 + left[r5, step] * weights
                if added.size:
                    s0, s1 = s0 + load_vector(added, (r0, column)), s1 + load_vector(added, (r1, column))
                    s2, s3 = s2 + load_vector(added, (r2, column)), s3 + load_vector(added, (r3, column))
                    s4, s5 = s4 + load_vector(added, (r4, column)), s5 + load_vector(added, (r5, column))
                store_vector(result, (r0, column), select_max(minimum, s0))
                store_vector(result, (r1, column), select_max(minimum, s1))
                store_vector(result, (r2, column), select_max(minimum, s2))
                store_vector(result, (r3, column), select_max(minimum, s3))
                store_vector(result, (r4, column), select_max(minimum, s4))
                store_vector(result, (r5, column), select_max(minimum, s5))
    return result


@kernel
def _list_tile_rows(first_row: int, last_row: int) -> tuple[Any, ...]:
    return (
        np.uint64(first_row),
        np.uint64(min(first_row + 1, last_row)),
        np.uint64(min(first_row + 2, last_row)),
        np.uint64(min(first_row + 3, last_row)),
        np.uint64(min(first_row + 4, last_row)),
        np.uint64(min(first_row + 5, last_row)),
    )


@kernel
def _compute_exponential(vector: Any) -> Any:
    """e ** `vector`, for lanes of at most 0, by a Taylor series with a relative error below 4e-6."""
    power, remainder = split_exponent(select_max(vector * LOG2_E, MIN_EXPONENT))
    x = remainder * LN_2
    return power * (1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))))


@kernel
def compute_softmax(logits: np.ndarray, scale: float) -> np.ndarray:
    """Return the softmax of each row of `logits` times `scale` > 0, then unused columns up to a whole vector."""
    row_count, column_count = logits.shape
    result = np.empty((row_count, (column_count + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT), np.float32)
    lanes = load_complete_vector(LANE_INDICES, (0,))
    for row in range(row_count):
        maxima, totals = fill_vector(np.float32(-np.inf)), fill_vector(np.float32(0))
        for column in range(0, column_count, LANE_COUNT):
            values = select_greater(column_count - column, lanes, load_vector(logits, (row, column)), -np.inf)
            maxima = select_max(values, maxima)
        maximum = reduce_max(maxima)
        for column in range(0, column_count, LANE_COUNT):
            exponents = (load_vector(logits, (row, column)) - maximum) * scale
            weights = _compute_exponential(select_greater(column_count - column, lanes, exponents, -np.inf))
            store_vector(result, (row, column), weights)
            totals += weights
        factor = np.float32(1) / reduce_sum(totals)
        for column in range(0, column_count, LANE_COUNT):
            store_vector(result, (row, column), load_complete_vector(result, (row, column)) * factor)
    return result
