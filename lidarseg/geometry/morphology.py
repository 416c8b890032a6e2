"""Minimum rasters and grayscale morphology. Rasters are float32, indexed [x, y], and infinite where empty."""

from typing import NamedTuple

import numpy as np

from lidarseg.geometry.bounds import compute_bounds
from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.simd import LANE_COUNT, select_min
from lidarseg.geometry.simd_memory import load_complete_vector, store_vector

PIT_RADIUS_PIXELS = 2


class HeightRaster(NamedTuple):
    """Pixel [i, j] covers the square from (origin + (i, j)) * pixel size, so rasters of one size align."""

    heights: np.ndarray
    origin: tuple[int, int]

    def crop_window(self, first_pixel: tuple[int, int], end_pixel: tuple[int, int]) -> "HeightRaster":
        """Return the part from `first_pixel` to before `end_pixel`, which are counted like `origin`."""
        i, j = (max(first - origin, 0) for first, origin in zip(first_pixel, self.origin))
        window = self.heights[i : end_pixel[0] - self.origin[0], j : end_pixel[1] - self.origin[1]]
        return HeightRaster(np.ascontiguousarray(window), (self.origin[0] + i, self.origin[1] + j))

    def crop_empty_border(self) -> "HeightRaster":
        """Return the smallest window with all occupied pixels, of which there must be one."""
        is_occupied = self.heights < np.inf
        i, j = (np.flatnonzero(is_occupied.any(1 - axis)) + self.origin[axis] for axis in range(2))
        return self.crop_window((int(i[0]), int(j[0])), (int(i[-1]) + 1, int(j[-1]) + 1))


@kernel
def compute_pixel_index(coordinate: float, pixel_size: float) -> int:
    return int(np.floor(coordinate / pixel_size))


@kernel
def compute_raster_extent(points: np.ndarray, pixel_size: float) -> tuple[int, int, int, int]:
    """Return the first pixel in x and y, and the pixel counts in x and y, of the raster that holds `points`."""
    (min_x, min_y, _), (max_x, max_y, _) = compute_bounds(points)
    i, j = compute_pixel_index(min_x, pixel_size), compute_pixel_index(min_y, pixel_size)
    return i, j, compute_pixel_index(max_x, pixel_size) - i + 1, compute_pixel_index(max_y, pixel_size) - j + 1


@kernel
def rasterize_minimum(points: np.ndarray, pixel_size: float) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Return the minimum z of `points` (n, 3) in each pixel, the index of that point or -1, and the origin."""
    first_i, first_j, width, height = compute_raster_extent(points, pixel_size)
    raster = np.full((width, height), np.inf, np.float32)
    point_indices = np.full((width, height), -1, np.int32)
    for point in range(len(points)):
        i = to_unsigned(compute_pixel_index(points[point, 0], pixel_size) - first_i)
        j = to_unsigned(compute_pixel_index(points[point, 1], pixel_size) - first_j)
        z, lowest_z, lowest_point = points[point, 2], raster[i, j], point_indices[i, j]
        raster[i, j], point_indices[i, j] = z if z < lowest_z else lowest_z, point if z < lowest_z else lowest_point
    return raster, point_indices, (first_i, first_j)


@kernel
def sample_raster(raster: np.ndarray, origin: tuple[int, int], points: np.ndarray, pixel_size: float) -> np.ndarray:
    """Return the value of the pixel of each of `points`, which must lie within the raster."""
    values = np.empty(len(points), raster.dtype)
    for index in range(len(points)):
        i, j = compute_pixel_index(points[index, 0], pixel_size), compute_pixel_index(points[index, 1], pixel_size)
        values[index] = raster[i - origin[0], j - origin[1]]
    return values


@kernel
def erode_raster(raster: np.ndarray, radius: int) -> np.ndarray:
    """Return the minimum over a square window of 2 * radius + 1 pixels.

    Minima over runs of 1, 2, 4, ... pixels are built in place, so the cost grows with the logarithm of `radius`.
    """
    (width, height), side = raster.shape, 2 * radius + 1
    runs = np.full((width + 2 * radius, height + 2 * radius + LANE_COUNT), np.inf, np.float32)
    for i in range(width):
        for j in range(height):
            runs[i + radius, j + radius] = raster[i, j]
    run_length = 1
    while run_length < side:
        step = min(run_length, side - run_length)
        run_length += step
        for i in range(radius, width + radius):
            for j in range(0, height + side - run_length, LANE_COUNT):
                pair = load_complete_vector(runs, (i, j)), load_complete_vector(runs, (i, j + step))
                store_vector(runs, (i, j), select_min(pair[0], pair[1]))
    run_length = 1
    while run_length < side:
        step = min(run_length, side - run_length)
        run_length += step
        for i in range(width + side - run_length):
            for j in range(0, height, LANE_COUNT):
                pair = load_complete_vector(runs, (i, j)), load_complete_vector(runs, (i + step, j))
                store_vector(runs, (i, j), select_min(pair[0], pair[1]))
    result = np.empty((width, height), np.float32)
    for i in range(width):
        for j in range(height):
            result[i, j] = runs[i, j]
    return result


@kernel
def dilate_raster(raster: np.ndarray, is_occupied: np.ndarray, radius: int) -> np.ndarray:
    """Return the maximum over the occupied pixels of a square window, or minus infinity if it has none."""
    depths = np.empty(raster.shape, np.float32)
    for i in range(raster.shape[0]):
        for j in range(raster.shape[1]):
            depth = -raster[i, j]
            depths[i, j] = depth if is_occupied[i, j] else np.float32(np.inf)
    result = erode_raster(depths, radius)
    for i in range(raster.shape[0]):
        for j in range(raster.shape[1]):
            result[i, j] = -result[i, j]
    return result


def open_raster(raster: np.ndarray, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the erosion and the opening. An opening removes what is narrower than its window, and keeps slopes."""
    eroded = erode_raster(raster, radius)
    return eroded, dilate_raster(eroded, raster < np.inf, radius)


def close_raster(raster: np.ndarray, radius: int) -> np.ndarray:
    """Return the closing, which fills pits that are narrower than its window. Empty pixels stay empty."""
    is_occupied = raster < np.inf
    dilated = np.where(is_occupied, dilate_raster(raster, is_occupied, radius), np.float32(np.inf))
    return np.where(is_occupied, erode_raster(dilated, radius), np.float32(np.inf))


@kernel
def fill_pits(raster: np.ndarray) -> np.ndarray:
    """Raise each pixel to the lowest other pixel around it, so that one low outlier does not lower an erosion."""
    result = raster.copy()
    width, height = raster.shape
    for i in range(width):
        for j in range(height):
            if raster[i, j] == np.inf:
                continue
            lowest = np.float32(np.inf)
            for a in range(max(i - PIT_RADIUS_PIXELS, 0), min(i + PIT_RADIUS_PIXELS + 1, width)):
                for b in range(max(j - PIT_RADIUS_PIXELS, 0), min(j + PIT_RADIUS_PIXELS + 1, height)):
                    if (a != i or b != j) and raster[a, b] < lowest:
                        lowest = raster[a, b]
                if lowest <= raster[i, j]:
                    break
            if raster[i, j] < lowest < np.inf:
                result[i, j] = lowest
    return result


@kernel
def sum_window(raster: np.ndarray, radius: int) -> np.ndarray:
    """Return the sum of a finite raster over a square window, as float32."""
    width, height = raster.shape
    integral = np.zeros((width + 1, height + 1))
    for i in range(width):
        row_sum = 0.0
        for j in range(height):
            row_sum += raster[i, j]
            integral[i + 1, j + 1] = integral[i, j + 1] + row_sum
    result = np.empty((width, height), np.float32)
    for i in range(width):
        before, after = integral[max(i - radius, 0)], integral[min(i + radius + 1, width)]
        for j in range(height):
            first, end = max(j - radius, 0), min(j + radius + 1, height)
            result[i, j] = after[end] - after[first] - before[end] + before[first]
    return result
