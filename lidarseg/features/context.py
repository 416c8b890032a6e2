"""Features of the terrain around a voxel: its trend, relief and enclosing walls. Lengths are in voxels."""

import numpy as np

from lidarseg.features.heights import COARSE_PIXEL_VOXELS
from lidarseg.features.walls import (
    DROP_FRACTION,
    DROP_HEIGHT,
    OPPOSITE_DROP_FRACTION,
    RISE_FRACTION,
    cast_rays,
    subtract_walls,
)
from lidarseg.geometry.jit import kernel
from lidarseg.geometry.morphology import (
    HeightRaster,
    close_raster,
    compute_raster_extent,
    dilate_raster,
    erode_raster,
    fill_pits,
    open_raster,
    sum_window,
)
from lidarseg.geometry.voxels import LOW_X, LOW_Y, LOW_Z, X, Y, Z, get_lowest_points
from lidarseg.schema.geometry_features import CONTEXT_FEATURES

NEAR_RAY_PIXELS = 24
FAR_PIXEL_VOXELS = 2 * COARSE_PIXEL_VOXELS
FAR_RAY_PIXELS = 96  # from the center of a 500 m roof to its walls
FAR_OPENING_RADIUS_PIXELS = 3  # removes trees and rooftop equipment
FAR_MIN_WALL_HEIGHT = 3.2
TREND_RADIUS_PIXELS = 3
RELIEF_RADIUS_PIXELS = 4
MAX_TREND_SLOPE = 2.0


def compute_context_features(voxels: np.ndarray, surroundings: HeightRaster) -> np.ndarray:
    """Return CONTEXT_FEATURES, shape (voxel_count, 14).

    `surroundings` is the minimum raster, with pixels of COARSE_PIXEL_VOXELS, out to the length of the far rays.
    """
    lowest_points = get_lowest_points(voxels)
    i, j, width, height = compute_raster_extent(lowest_points, float(COARSE_PIXEL_VOXELS))
    margin = NEAR_RAY_PIXELS
    near = surroundings.crop_window((i - margin, j - margin), (i + width + margin, j + height + margin))
    far = _halve_resolution(surroundings)
    near_pixels = _locate_pixels(lowest_points, near, COARSE_PIXEL_VOXELS)
    far_pixels = _locate_pixels(lowest_points, far, FAR_PIXEL_VOXELS)
    z = np.ascontiguousarray(voxels[:, Z])
    features = _describe_near_terrain(voxels, z, near, near_pixels) | _describe_far_terrain(z, far.heights, far_pixels)
    return np.stack([features[name] for name in CONTEXT_FEATURES], 1)


def _describe_near_terrain(
    voxels: np.ndarray, z: np.ndarray, raster: HeightRaster, pixels: np.ndarray
) -> dict[str, np.ndarray]:
    surface = fill_pits(raster.heights)
    is_occupied = surface < np.inf
    trend = _smooth_raster(open_raster(surface, TREND_RADIUS_PIXELS)[1], is_occupied)
    residuals, slopes, min_residuals = _subtract_trend(voxels, pixels, trend, raster.origin)
    opening = _open_occupied(surface, 1)
    relief = dilate_raster(opening, is_occupied, RELIEF_RADIUS_PIXELS) - erode_raster(opening, RELIEF_RADIUS_PIXELS)
    coverage = sum_window(is_occupied.astype(np.float32), RELIEF_RADIUS_PIXELS) / (2 * RELIEF_RADIUS_PIXELS + 1) ** 2
    rays = cast_rays(opening, NEAR_RAY_PIXELS)
    return {
        "trend_slope": slopes,
        "above_detrended_erosion_4m": _apply_softsign(residuals - erode_raster(min_residuals, 1).take(pixels), 0.5),
        "above_detrended_erosion_10m": _apply_softsign(residuals - erode_raster(min_residuals, 3).take(pixels), 1.0),
        "above_detrended_opening_7m": _apply_softsign(residuals - open_raster(min_residuals, 2)[1].take(pixels), 0.5),
        "above_closing_4m": _apply_softsign(z - close_raster(raster.heights, 1).take(pixels), 1.0),
        "relief_14m": _apply_softsign(relief.take(pixels), 0.4),
        "coverage_14m": coverage.take(pixels),
        "near_drop_fraction": rays[DROP_FRACTION].take(pixels),
        "near_rise_fraction": rays[RISE_FRACTION].take(pixels),
        "near_opposite_drops": rays[OPPOSITE_DROP_FRACTION].take(pixels),
    }


def _describe_far_terrain(z: np.ndarray, minimum: np.ndarray, pixels: np.ndarray) -> dict[str, np.ndarray]:
    surface = close_raster(minimum, 1)  # low noise would otherwise sink whole windows of the opening
    rays = cast_rays(_open_occupied(surface, FAR_OPENING_RADIUS_PIXELS), FAR_RAY_PIXELS)
    base = open_raster(surface, FAR_RAY_PIXELS)[1]
    terrain = subtract_walls(open_raster(surface, 1)[1], base, FAR_MIN_WALL_HEIGHT)
    return {
        "far_drop_fraction": rays[DROP_FRACTION].take(pixels),
        "far_rise_fraction": rays[RISE_FRACTION].take(pixels),
        "far_drop_height": rays[DROP_HEIGHT].take(pixels),
        "above_walled_surface": _apply_softsign(z - terrain.take(pixels), 6.0),
    }


def _apply_softsign(lengths: np.ndarray, half_length: float) -> np.ndarray:
    return lengths / (np.abs(lengths) + np.float32(half_length))


def _open_occupied(surface: np.ndarray, radius: int) -> np.ndarray:
    return np.where(surface < np.inf, open_raster(surface, radius)[1], np.float32(np.inf))


def _locate_pixels(points: np.ndarray, raster: HeightRaster, pixel_size: int) -> np.ndarray:
    """Return the flat index into `raster.heights` of each point."""
    i, j = (np.floor(points[:, axis] / pixel_size).astype(np.int64) - raster.origin[axis] for axis in range(2))
    return i * raster.heights.shape[1] + j


def _halve_resolution(raster: HeightRaster) -> HeightRaster:
    padding = [(first % 2, (first + length) % 2) for first, length in zip(raster.origin, raster.heights.shape)]
    heights = np.pad(raster.heights, padding, constant_values=np.inf)
    heights = np.minimum(heights[::2], heights[1::2])
    return HeightRaster(np.minimum(heights[:, ::2], heights[:, 1::2]), (raster.origin[0] // 2, raster.origin[1] // 2))


def _smooth_raster(raster: np.ndarray, is_occupied: np.ndarray) -> np.ndarray:
    """Return the mean of the occupied pixels in a window. It is meaningful within two pixels of one."""
    totals = sum_window(np.where(is_occupied, raster, np.float32(0)), 2)
    return totals / np.maximum(sum_window(is_occupied.astype(np.float32), 2), 1)


@kernel
def _interpolate_trend(trend: np.ndarray, origin: tuple[int, int], x: float, y: float) -> tuple[float, float]:
    """Return the bilinear interpolation of `trend` at a position, and its slope."""
    u = min(max(x / COARSE_PIXEL_VOXELS - origin[0] - 0.5, 0.0), trend.shape[0] - 1.0)
    v = min(max(y / COARSE_PIXEL_VOXELS - origin[1] - 0.5, 0.0), trend.shape[1] - 1.0)
    i, j = int(u), int(v)
    next_i, next_j = min(i + 1, trend.shape[0] - 1), min(j + 1, trend.shape[1] - 1)
    first = trend[i, j] + (v - j) * (trend[i, next_j] - trend[i, j])
    second = trend[next_i, j] + (v - j) * (trend[next_i, next_j] - trend[next_i, j])
    slope = np.sqrt((second - first) ** 2 + (trend[i, next_j] - trend[i, j]) ** 2) / COARSE_PIXEL_VOXELS
    return first + (u - i) * (second - first), slope


@kernel
def _subtract_trend(
    voxels: np.ndarray, pixels: np.ndarray, trend: np.ndarray, origin: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each centroid's height above `trend`, the slope there, and the raster of the lowest points' heights.

    On a steep slope, a minimum of these heights follows the ground, where a minimum of z lies far downhill.
    """
    residuals, slopes = np.empty(len(voxels), np.float32), np.empty(len(voxels), np.float32)
    min_residuals = np.full(trend.size, np.inf, np.float32)
    for index, voxel in enumerate(voxels):
        height, slope = _interpolate_trend(trend, origin, voxel[X], voxel[Y])
        residuals[index], slopes[index] = voxel[Z] - height, min(slope, MAX_TREND_SLOPE)
        height, _ = _interpolate_trend(trend, origin, voxel[LOW_X], voxel[LOW_Y])
        min_residuals[pixels[index]] = min(min_residuals[pixels[index]], voxel[LOW_Z] - height)
    return residuals, slopes, min_residuals.reshape(trend.shape)
