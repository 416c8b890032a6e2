"""Detection of outliers that are certain from geometry alone. Lengths are in voxels.

These are removed before any height is computed. Doubtful points, such as sparse ground under a canopy or a sparse
wire, are left to the network.
"""

import numpy as np

from lidarseg.geometry.covariance import compute_neighborhood_extents
from lidarseg.geometry.jit import kernel
from lidarseg.geometry.morphology import compute_pixel_index, compute_raster_extent, rasterize_minimum
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.geometry.planes import fit_robust_plane
from lidarseg.geometry.sorting import counting_sort, make_indices

INLIER, LOW_OUTLIER, HIGH_OUTLIER = 0, -1, 1
NOISE_CONTEXT_VOXELS = 20  # a decision depends on the voxels within this horizontal distance

# A voxel's support is the number of voxels in the 3 x 3 x 3 bins around it.
BIN_SIZE = 4.0
MAX_ISOLATED_SUPPORT, MIN_SURFACE_SUPPORT = 2, 8
# The surface of a window of 3 x 3 squares is its lowest substantial run of supported bins.
SQUARE_BINS = 4
MIN_RUN_GAP = 80.0
MIN_RUN_FRACTION = 0.02
MIN_ISOLATED_HEIGHT = 32.0  # above the surface's top; in a sparse cloud, treetops are isolated too
MIN_OPAQUE_CLOUD_HEIGHT = 300.0  # lower objects with nothing beneath them may stand on a cliff
MIN_ISOLATED_DEPTH = 100.0  # below the surface's bottom; more than the tallest trees
# Roofs, decks and wires far above the surface are thin, and clouds are not.
STRUCTURE_NEIGHBOR_COUNT, STRUCTURE_RADIUS, MAX_STRUCTURE_THICKNESS_RATIO = 12, 16.0, 0.08

# A sheet is a plane through the lowest points of most columns around a voxel. No pulse passes through one.
SHEET_RADIUS_COLUMNS = 3
SHEET_TOLERANCE = 0.3
MIN_SHEET_POINTS, MIN_SHEET_FRACTION = 7, 0.5
MIN_DEPTH_BELOW_SHEET = 1.0
LEVEL_TOLERANCE, MAX_LEVEL_NEIGHBORS = 0.7, 3  # a point with more neighbors at its own height is on a surface
PLANE_FIT_SCALES = (2.0, 0.8, 0.3, 0.2)


def detect_outliers(points: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return LOW_OUTLIER, HIGH_OUTLIER or INLIER, as int8, for the lowest point of each voxel, shape (n, 3).

    With `count`, only that many points are judged, and the others are their context.
    """
    if len(points) < MIN_SURFACE_SUPPORT:
        return np.zeros(len(points), np.int8)[:count]
    (support, above_top, below_bottom, above_lowest), point_bins = _measure_against_surface(points)
    is_isolated = (support <= MAX_ISOLATED_SUPPORT) & (above_top > MIN_ISOLATED_HEIGHT)
    bin_outliers = np.where(below_bottom > MIN_ISOLATED_DEPTH, LOW_OUTLIER, np.where(is_isolated, HIGH_OUTLIER, INLIER))
    outliers = bin_outliers.astype(np.int8).take(point_bins)

    has_surface_beneath = above_lowest > MIN_RUN_GAP
    is_unsupported = has_surface_beneath | (support < MIN_SURFACE_SUPPORT) | (above_top > MIN_OPAQUE_CLOUD_HEIGHT)
    is_airborne = (above_top > MIN_RUN_GAP) & is_unsupported & (bin_outliers == INLIER)
    airborne = np.flatnonzero(is_airborne.take(point_bins))
    if len(airborne):
        outliers[airborne[~_is_thin_structure(points[airborne])]] = HIGH_OUTLIER

    _mark_points_below_sheets(points, *rasterize_minimum(points, 1.0), outliers, len(points[:count]))
    return outliers[:count]


def _is_thin_structure(points: np.ndarray) -> np.ndarray:
    neighbors, distances = find_nearest_neighbors(points, points, STRUCTURE_NEIGHBOR_COUNT, STRUCTURE_RADIUS)
    length, _, thickness = compute_neighborhood_extents(points, neighbors).T
    return np.isfinite(distances[:, -1]) & (thickness < MAX_STRUCTURE_THICKNESS_RATIO * length)


@kernel
def _count_bins(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, int, int, int]:
    """Group the points into cubes of BIN_SIZE, which are listed by vertical column and upwards.

    Returns each point's bin, each bin's layer and point count, each column's first bin, and the raster's extent.
    """
    first_i, first_j, width, height = compute_raster_extent(points, BIN_SIZE)
    columns, layers = np.empty(len(points), np.int32), np.empty(len(points), np.int32)
    for point in range(len(points)):
        i, j = compute_pixel_index(points[point, 0], BIN_SIZE), compute_pixel_index(points[point, 1], BIN_SIZE)
        columns[point] = (i - first_i) * height + j - first_j
    # Layers are counted from a point of the cloud, so that its absolute height has no effect.
    max_layer, reference_z = 1 << 13, np.median(points[:: len(points) // 101 + 1, 2])
    for point in range(len(points)):
        layers[point] = int(min(max((points[point, 2] - reference_z) / BIN_SIZE + max_layer // 2, 0), max_layer))
    order, _ = counting_sort(layers, max_layer + 1, make_indices(len(points)))
    order, point_starts = counting_sort(columns, width * height, order)
    point_bins = np.empty(len(points), np.int32)
    bin_layers, bin_counts = np.empty(len(points), np.int32), np.zeros(len(points), np.int32)
    bin_starts = np.zeros(width * height + 1, np.int32)
    bin_count = 0
    for column in range(width * height):
        for rank in range(point_starts[column], point_starts[column + 1]):
            if rank == point_starts[column] or layers[order[rank]] != layers[order[rank - 1]]:
                bin_layers[bin_count] = layers[order[rank]]
                bin_count += 1
            point_bins[order[rank]] = bin_count - 1
            bin_counts[bin_count - 1] += 1
        bin_starts[column + 1] = bin_count
    return point_bins, bin_layers[:bin_count], bin_counts[:bin_count], bin_starts, first_i, first_j, width, height


@kernel
def _find_surface_run(layers: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Return the first and last layer of the lowest run that holds MIN_RUN_FRACTION of `counts`."""
    first, last = layers.min(), layers.max()
    if (last - first) * BIN_SIZE <= MIN_RUN_GAP:
        return first, last
    min_count, last, run_count = MIN_RUN_FRACTION * counts.sum(), first, 0
    for index in np.argsort(layers):
        if (layers[index] - last) * BIN_SIZE > MIN_RUN_GAP:
            if run_count >= min_count:
                break
            first, run_count = layers[index], 0
        last = layers[index]
        run_count += counts[index]
    return first, last


@kernel
def _measure_against_surface(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return four rows: each bin's support, height above the top and depth below the bottom of its window's
    surface (zero if it has none), and height above the lowest point in the adjacent bin columns. Also returns each
    point's bin.
    """
    point_bins, layers, counts, starts, first_i, first_j, width, height = _count_bins(points)
    measures = np.zeros((4, len(layers)), np.float32)
    support, above_top, below_bottom, above_lowest = measures[0], measures[1], measures[2], measures[3]
    for i in range(width):
        for j in range(height):
            for own in range(starts[i * height + j], starts[i * height + j + 1]):
                for a in range(max(i - 1, 0), min(i + 2, width)):
                    for other in range(starts[a * height + max(j - 1, 0)], starts[a * height + min(j + 2, height)]):
                        above_lowest[own] = max(above_lowest[own], (layers[own] - layers[other]) * BIN_SIZE)
                        if abs(layers[own] - layers[other]) <= 1:
                            support[own] += counts[other]
    surface_bins = np.empty(len(layers), np.int32)
    for square_i in range(-(first_i % SQUARE_BINS), width, SQUARE_BINS):
        for square_j in range(-(first_j % SQUARE_BINS), height, SQUARE_BINS):
            surface_count = 0
            first, end = max(square_j - SQUARE_BINS, 0), min(square_j + 2 * SQUARE_BINS, height)
            for i in range(max(square_i - SQUARE_BINS, 0), min(square_i + 2 * SQUARE_BINS, width)):
                for other in range(starts[i * height + first], starts[i * height + end]):
                    if support[other] >= MIN_SURFACE_SUPPORT:
                        surface_bins[surface_count] = other
                        surface_count += 1
            if not surface_count:
                continue
            bottom, top = _find_surface_run(layers[surface_bins[:surface_count]], counts[surface_bins[:surface_count]])
            first, end = max(square_j, 0), min(square_j + SQUARE_BINS, height)
            for i in range(max(square_i, 0), min(square_i + SQUARE_BINS, width)):
                for own in range(starts[i * height + first], starts[i * height + end]):
                    above_top[own], below_bottom[own] = (
                        (layers[own] - top) * BIN_SIZE,
                        (bottom - layers[own]) * BIN_SIZE,
                    )
    return measures, point_bins


@kernel
def _mark_points_below_sheets(
    points: np.ndarray,
    minimum: np.ndarray,
    lowest_points: np.ndarray,
    origin: tuple[int, int],
    outliers: np.ndarray,
    count: int,
) -> None:
    """Set `outliers` to LOW_OUTLIER for points with few neighbors at their height that lie below a sheet."""
    width, height = minimum.shape
    offsets = np.empty(((2 * SHEET_RADIUS_COLUMNS + 1) ** 2, 3))
    for point in range(count):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        i, j = compute_pixel_index(x, 1.0) - origin[0], compute_pixel_index(y, 1.0) - origin[1]
        lowest = lowest_points[i, j]
        if lowest != point and outliers[lowest] != LOW_OUTLIER:
            continue
        if _count_level_columns(minimum, i, j, z) > MAX_LEVEL_NEIGHBORS:  # settles most points quickly
            continue
        neighbor_count = level_count = higher_count = 0
        for a in range(max(i - SHEET_RADIUS_COLUMNS, 0), min(i + SHEET_RADIUS_COLUMNS + 1, width)):
            for b in range(max(j - SHEET_RADIUS_COLUMNS, 0), min(j + SHEET_RADIUS_COLUMNS + 1, height)):
                other = lowest_points[a, b]
                if other >= 0 and (a != i or b != j):
                    rise = minimum[a, b] - z
                    offsets[neighbor_count, 0], offsets[neighbor_count, 1] = points[other, 0] - x, points[other, 1] - y
                    offsets[neighbor_count, 2] = rise
                    neighbor_count += 1
                    level_count += abs(rise) <= LEVEL_TOLERANCE
                    higher_count += rise > LEVEL_TOLERANCE
            if level_count > MAX_LEVEL_NEIGHBORS:
                break
        min_count = max(MIN_SHEET_POINTS, MIN_SHEET_FRACTION * neighbor_count)
        is_candidate = level_count <= MAX_LEVEL_NEIGHBORS and higher_count >= min_count
        if is_candidate and _measure_sheet_height(offsets[:neighbor_count], min_count) > MIN_DEPTH_BELOW_SHEET:
            outliers[point] = LOW_OUTLIER


@kernel
def _count_level_columns(minimum: np.ndarray, i: int, j: int, z: float) -> int:
    """Return the number of columns within two of (i, j) whose lowest point is level with `z`, not counting (i, j)."""
    count = -1 if abs(minimum[i, j] - z) <= LEVEL_TOLERANCE else 0
    for a in range(max(i - 2, 0), min(i + 3, minimum.shape[0])):
        for b in range(max(j - 2, 0), min(j + 3, minimum.shape[1])):
            count += abs(minimum[a, b] - z) <= LEVEL_TOLERANCE
    return count


@kernel
def _measure_sheet_height(offsets: np.ndarray, min_count: float) -> float:
    """Return the height at the origin of a plane with `min_count` of `offsets` (n, 3) on all sides, or else zero."""
    intercept, slope_x, slope_y = fit_robust_plane(offsets, PLANE_FIT_SCALES)
    inlier_count = quadrants = 0
    for x, y, z in offsets:
        if abs(z - intercept - slope_x * x - slope_y * y) < SHEET_TOLERANCE:
            inlier_count += 1
            quadrants |= 1 << (2 * (x > 0) + (y > 0))
    return intercept if inlier_count >= min_count and quadrants == 0b1111 else 0.0
