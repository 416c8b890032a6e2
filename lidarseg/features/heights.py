"""Heights of voxels above minima and morphological openings of their surroundings. Lengths are in voxels."""

import numpy as np

from lidarseg.features.walls import subtract_walls
from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.morphology import HeightRaster, compute_pixel_index, fill_pits, open_raster, rasterize_minimum
from lidarseg.geometry.planes import fit_weighted_plane
from lidarseg.geometry.simd import select_max
from lidarseg.geometry.simd_memory import load_vector, store_vector
from lidarseg.geometry.sorting import counting_sort, make_indices
from lidarseg.geometry.voxels import LOW_X, LOW_Y, LOW_Z, TOP, X, Y, Z, get_lowest_points
from lidarseg.schema.geometry_features import HEIGHT_FEATURES

HEIGHT_FEATURE_COUNT = len(HEIGHT_FEATURES)
COARSE_PIXEL_VOXELS = 2
MIN_WALL_HEIGHT_VOXELS = 1.6  # a rise between adjacent coarse pixels that is not a slope
FLOOR_RIDGE = 0.02  # added to the horizontal variances, so that collinear points give a level floor

# Columns of `floors`. A floor is a plane through the lowest points around a voxel column.
SLOPE_X, SLOPE_Y, HEIGHT_ABOVE_FLOOR, HEIGHT_ABOVE_TERRAIN = range(4)
# Columns of the features.
ABOVE_FLOOR, BELOW_COLUMN_TOP, GAP_BELOW, ABOVE_TERRAIN, FIRST_FINE_FEATURE = range(5)
FIRST_COARSE_FEATURE = HEIGHT_FEATURES.index("above_terrain_fine")
# For each feature, the length that a softsign maps to 0.5. They fit in one vector.
HALF_HEIGHTS = np.array([0.3, 3, 2, 12, 3, 1, 0.5, 1, 2, 2, 2, 3, 3, 4, 8], np.float32)
NO_GAP = -2.0  # below the lowest voxel of a column
TERRAIN_LAYER = 0


def compute_height_features(voxels: np.ndarray, surroundings: HeightRaster) -> tuple[np.ndarray, np.ndarray]:
    """Return HEIGHT_FEATURES (voxel_count, 15) and floors (voxel_count, 4).

    `surroundings` is the minimum raster, with pixels of COARSE_PIXEL_VOXELS, of these voxels and those around them.
    """
    minimum, lowest_voxels, fine_origin = rasterize_minimum(get_lowest_points(voxels), 1.0)
    fine = np.stack([minimum, *open_raster(minimum, 1), open_raster(minimum, 3)[1]])

    surface = fill_pits(surroundings.heights)
    _, opening_8m = open_raster(surface, 2)
    erosion_20m, opening_20m = open_raster(surface, 6)
    erosion_44m, opening_44m = open_raster(surface, 14)
    _, opening_92m = open_raster(surface, 30)
    _, opening_190m = open_raster(surface, 64)
    terrain = subtract_walls(opening_8m, opening_190m, MIN_WALL_HEIGHT_VOXELS)
    coarse = np.stack([terrain, opening_8m, opening_20m, opening_44m, opening_92m, erosion_20m, erosion_44m])
    return _sample_rasters(voxels, lowest_voxels, fine, fine_origin, coarse, surroundings.origin)


@kernel
def _fit_floor(
    voxels: np.ndarray, lowest_voxels: np.ndarray, i: int, j: int, offsets: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float]:
    """Fit a plane through the lowest points of column (i, j) and of those adjacent columns that are about as low.

    Returns its intercept and slopes, relative to the column's lowest point. `offsets` (9, 3) and `weights` (9,) are
    scratch space.
    """
    lowest, count = lowest_voxels[i, j], 0
    for a in range(max(i - 1, 0), min(i + 2, lowest_voxels.shape[0])):
        for b in range(max(j - 1, 0), min(j + 2, lowest_voxels.shape[1])):
            other = lowest_voxels[to_unsigned(a), to_unsigned(b)]
            if other >= 0:
                for axis in range(3):
                    offsets[count, axis] = voxels[other, LOW_X + axis] - voxels[lowest, LOW_X + axis]
                weights[count] = 1 / (1 + (2 * offsets[count, Z] ** 2) ** 2)
                count += 1
    return fit_weighted_plane(offsets[:count], weights[:count], FLOOR_RIDGE)


@kernel
def _sample_rasters(
    voxels: np.ndarray,
    lowest_voxels: np.ndarray,
    fine: np.ndarray,
    fine_origin: tuple[int, int],
    coarse: np.ndarray,
    coarse_origin: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    voxel_count, (width, height) = len(voxels), lowest_voxels.shape
    features = np.empty((voxel_count, HEIGHT_FEATURE_COUNT), np.float32)
    floors = np.empty((voxel_count, 4), np.float32)
    columns = np.empty(voxel_count, np.int32)
    for voxel in range(voxel_count):
        i = compute_pixel_index(voxels[voxel, LOW_X], 1.0) - fine_origin[0]
        columns[voxel] = i * height + compute_pixel_index(voxels[voxel, LOW_Y], 1.0) - fine_origin[1]
    order, starts = counting_sort(columns, width * height, make_indices(voxel_count))
    offsets, weights = np.empty((9, 3)), np.empty(9)
    for column in range(width * height):
        start, stop = starts[column], starts[column + 1]
        if start == stop:
            continue
        i, j = column // height, column % height
        lowest, column_top = lowest_voxels[i, j], voxels[order[stop - 1], TOP]
        intercept, slope_x, slope_y = _fit_floor(voxels, lowest_voxels, i, j, offsets, weights)
        coarse_i = (i + fine_origin[0]) // COARSE_PIXEL_VOXELS - coarse_origin[0]
        coarse_j = (j + fine_origin[1]) // COARSE_PIXEL_VOXELS - coarse_origin[1]
        for rank in range(start, stop):
            voxel = to_unsigned(order[rank])
            x, y = voxels[voxel, X] - voxels[lowest, LOW_X], voxels[voxel, Y] - voxels[lowest, LOW_Y]
            z = voxels[voxel, Z]
            above_floor = z - voxels[lowest, LOW_Z] - intercept - slope_x * x - slope_y * y
            above_terrain = z - coarse[TERRAIN_LAYER, coarse_i, coarse_j]
            floors[voxel, SLOPE_X], floors[voxel, SLOPE_Y] = slope_x, slope_y
            floors[voxel, HEIGHT_ABOVE_FLOOR], floors[voxel, HEIGHT_ABOVE_TERRAIN] = above_floor, above_terrain
            features[voxel, ABOVE_FLOOR], features[voxel, ABOVE_TERRAIN] = above_floor, above_terrain
            features[voxel, BELOW_COLUMN_TOP] = column_top - z
            features[voxel, GAP_BELOW] = voxels[voxel, LOW_Z] - voxels[order[rank - 1], TOP] if rank > start else NO_GAP
            for layer in range(len(fine)):
                features[voxel, FIRST_FINE_FEATURE + layer] = z - fine[layer, i, j]
            for layer in range(len(coarse)):
                features[voxel, FIRST_COARSE_FEATURE + layer] = z - coarse[layer, coarse_i, coarse_j]
    half_heights = load_vector(HALF_HEIGHTS, (0,))
    for row in range(voxel_count):
        lengths = load_vector(features, (row, 0))
        store_vector(features, (row, 0), lengths / (select_max(lengths, 0 - lengths) + half_heights))
    return features, floors
