"""Nearest neighbors.

The points are sorted into 2-D bins. A group of adjacent queries is searched at once, one in each SIMD lane: all lanes
test the same candidates, without branching, in growing shells around the group.
"""

import numpy as np

from lidarseg.geometry.bounds import compute_bounds, list_points_near_box
from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.simd import FLOAT64_LANE_COUNT, fill_vector, reduce_max, replace_low_bits, select_max, select_min
from lidarseg.geometry.simd_memory import load_complete_vector, store_vector
from lidarseg.geometry.sorting import counting_sort, make_indices

GROUP_SIZE = FLOAT64_LANE_COUNT
POINTS_PER_BIN = 2.0
QUERY_STRIPE_SHIFT = 1  # a stripe of two bins is about as wide as a group is long
FIRST_SHELL_FACTOR = 1.2  # of the radius that holds k points at their mean density
SHELL_GROWTH_FACTOR, SHELL_SAFETY_FACTOR = 1.6, 1.0001  # the second covers the truncation of keys
# A key is a float64 squared distance, with the point's index in the mantissa bits that a float32 lacks.
INDEX_MASK = (1 << 29) - 1
MIN_KEY, MAX_KEY = 2.0**-100, 2.0**120  # the first is added to all keys, so that none is subnormal

Bins = tuple[float, float, float, int, int]
"""The minimum x and y, the side of a bin, and the bin counts along x and y."""


@kernel
def find_nearest_neighbors(
    points: np.ndarray, queries: np.ndarray, k: int, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared distances, both (query_count, k), of each query's nearest points in `radius`.

    The search is exact, in 3-D. Results are nearest first, and ties go to the lower index. Missing neighbors have
    infinite distance and repeat the nearest index, or are -1 if there is none.
    """
    indices, distances = np.full((len(queries), k), -1, np.int32), np.full((len(queries), k), np.inf, np.float32)
    if len(points) == 0 or len(queries) == 0:
        return indices, distances
    bins, query_bins = _fit_bins(points), _fit_bins(queries)
    point_order, bin_starts = _sort_into_bins(points, bins, 0)
    query_order, query_starts = _sort_into_bins(queries, query_bins, QUERY_STRIPE_SHIFT)
    sorted_points = np.empty((len(points), 3))
    for rank, point in enumerate(point_order):
        for axis in range(3):
            sorted_points[rank, axis] = points[point, axis]

    missing_key = np.float64(min(radius * radius, MAX_KEY) + MIN_KEY).view(np.int64) | INDEX_MASK
    first_margin = min(FIRST_SHELL_FACTOR * bins[2] * np.sqrt(k / POINTS_PER_BIN / np.pi), radius)
    group, keys = np.empty((3, GROUP_SIZE)), np.empty((k, GROUP_SIZE))
    key_bits, candidates = keys.view(np.int64), np.empty(len(points) + 1, np.uint32)
    for first_bin in range(0, len(query_starts) - 1, query_bins[4]):
        stripe_end = query_starts[first_bin + query_bins[4]]
        for start in range(query_starts[first_bin], stripe_end, GROUP_SIZE):
            for lane in range(GROUP_SIZE):
                for axis in range(3):
                    group[axis, lane] = queries[to_unsigned(query_order[min(start + lane, stripe_end - 1)]), axis]
            for slot in range(k):
                store_vector(keys, (slot, 0), fill_vector(np.int64(missing_key).view(np.float64)))
            _search_group(sorted_points, point_order, bins, bin_starts, group, first_margin, candidates, keys)
            for lane in range(min(GROUP_SIZE, stripe_end - start)):
                query = to_unsigned(query_order[start + lane])
                for slot in range(k):
                    if key_bits[slot, lane] < missing_key:
                        indices[query, slot] = key_bits[slot, lane] & INDEX_MASK
                        distances[query, slot] = np.int64(key_bits[slot, lane] & ~INDEX_MASK).view(np.float64) - MIN_KEY
                    else:
                        indices[query, slot] = indices[query, 0]
    return indices, distances


@kernel
def _fit_bins(points: np.ndarray) -> Bins:
    (min_x, min_y, _), (max_x, max_y, _) = compute_bounds(points)
    width, depth = np.float64(max_x - min_x), np.float64(max_y - min_y)
    side = max(np.sqrt(width * depth * POINTS_PER_BIN / len(points)), max(width, depth) / len(points), 1e-6)
    return np.float64(min_x), np.float64(min_y), side, int(width / side) + 1, int(depth / side) + 1


@kernel
def _locate_position(bins: Bins, x: float, y: float) -> tuple[int, int]:
    """Return the nearest bin."""
    min_x, min_y, side, x_count, y_count = bins
    return int(min(max((x - min_x) / side, 0.0), x_count - 1.0)), int(min(max((y - min_y) / side, 0.0), y_count - 1.0))


@kernel
def _sort_into_bins(points: np.ndarray, bins: Bins, stripe_shift: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the point order by stripe of 2 ** `stripe_shift` bins in x, then by bin in y, and each bin's offset."""
    _, _, _, x_count, y_count = bins
    keys = np.empty(len(points), np.int32)
    for point in range(len(points)):
        i, j = _locate_position(bins, np.float64(points[point, 0]), np.float64(points[point, 1]))
        keys[point] = (i >> stripe_shift) * y_count + j
    return counting_sort(keys, ((x_count - 1 >> stripe_shift) + 1) * y_count, make_indices(len(points)))


@kernel
def _measure_gap(value: float, low: float, high: float) -> float:
    clamped = low if value < low else value
    return value - (high if clamped > high else clamped)


@kernel
def _search_group(
    points: np.ndarray,
    point_indices: np.ndarray,
    bins: Bins,
    bin_starts: np.ndarray,
    group: np.ndarray,
    margin: float,
    candidates: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Insert the nearest `points` into the ascending `keys` (k, GROUP_SIZE) of the queries `group` (3, GROUP_SIZE).

    The first shell reaches `margin` from the group's bounding box. `candidates` is scratch space.
    """
    _, _, side, _, y_count = bins
    x, y = load_complete_vector(group, (0, 0)), load_complete_vector(group, (1, 0))
    z = load_complete_vector(group, (2, 0))
    left, front, bottom = -reduce_max(0 - x), -reduce_max(0 - y), -reduce_max(0 - z)
    right, back, top = reduce_max(x), reduce_max(y), reduce_max(z)
    inner_bound, visited_count = -1.0, 0
    while margin * margin > inner_bound and visited_count < len(points):
        outer_bound, candidate_count = margin * margin, 0
        first_i, first_j = _locate_position(bins, left - margin, front - margin)
        last_i, last_j = _locate_position(bins, right + margin, back + margin)
        for i in range(first_i, last_i + 1):
            start, stop = bin_starts[i * y_count + first_j], bin_starts[i * y_count + last_j + 1]
            for rank in range(to_unsigned(start), to_unsigned(stop)):
                dx, dy = _measure_gap(points[rank, 0], left, right), _measure_gap(points[rank, 1], front, back)
                dz = _measure_gap(points[rank, 2], bottom, top)
                squared_gap = dx * dx + dy * dy + dz * dz
                candidates[to_unsigned(candidate_count)] = rank
                candidate_count += (inner_bound < squared_gap) & (squared_gap <= outer_bound)
        for candidate in range(candidate_count):
            rank = candidates[candidate]
            u, v, w = x - points[rank, 0], y - points[rank, 1], z - points[rank, 2]
            key = replace_low_bits(u * u + v * v + w * w + MIN_KEY, INDEX_MASK, point_indices[rank])
            previous = fill_vector(0.0)
            for slot in range(len(keys)):  # each slot becomes the key, clamped between its predecessor and itself
                current = load_complete_vector(keys, (slot, 0))
                store_vector(keys, (slot, 0), select_max(previous, select_min(key, current)))
                previous = current
        inner_bound, visited_count = outer_bound, visited_count + candidate_count
        farthest = np.sqrt(reduce_max(load_complete_vector(keys, (len(keys) - 1, 0))))
        margin = min(farthest * SHELL_SAFETY_FACTOR, SHELL_GROWTH_FACTOR * margin + side)


def find_isolated_points(points: np.ndarray, min_count: int, radius: float) -> np.ndarray:
    """Return a mask of the `points` (n, 3) with fewer than `min_count` points, themselves included, in `radius`."""
    cubes = np.floor(points.T * np.float32(np.sqrt(3) / radius)).astype(np.int64)
    keys = (cubes[0] << 40) + (cubes[1] << 20) + cubes[2]
    # Points in one cube are within `radius` of each other, which settles most of them without a search.
    _, cube_indices, cube_counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_isolated = cube_counts[cube_indices] < min_count
    _, squared_distances = find_nearest_neighbors(points, points.compress(is_isolated, 0), min_count, radius)
    is_isolated[is_isolated] = np.isinf(squared_distances[:, -1])
    return is_isolated


def select_near_points(points: np.ndarray, others: np.ndarray, distance: float) -> np.ndarray:
    """Return a mask of the `points` (n, 3) that are within `distance` of one of `others`, which must not be empty."""
    candidates = list_points_near_box(points, compute_bounds(others), distance)
    is_near = np.zeros(len(points), bool)
    is_near[candidates] = find_nearest_neighbors(others, points.take(candidates, 0), 1, distance)[0][:, 0] >= 0
    return is_near


@kernel
def compute_inverse_square_weights(squared_distances: np.ndarray) -> np.ndarray:
    """Return interpolation weights whose rows sum to one. A neighbor at distance zero takes all the weight."""
    weights = np.empty_like(squared_distances)
    for row in range(len(weights)):
        total = np.float32(1e-30)
        for slot in range(weights.shape[1]):
            weights[row, slot] = np.float32(1) / max(squared_distances[row, slot], np.float32(1e-12))
            total += weights[row, slot]
        for slot in range(weights.shape[1]):
            weights[row, slot] /= total
    return weights
