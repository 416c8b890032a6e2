"""The points of one grid cell and its halo, sorted into the pixels of a raster."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

CELL_SIZE_METERS = 96.0
HALO_METERS = 12.0
WINDOW_SIZE_METERS = CELL_SIZE_METERS + 2 * HALO_METERS
# The first columns of a grid row. X and Y are meters from the cell's south-west corner.
X, Y, Z, DELIVERED_CODE, SUGGESTED_CODE, FILE_INDEX = range(6)

# Pixel sizes divide the cell and the halo, so that pixels are aligned between cells.
MIN_DENSITY_BY_PIXEL_SIZE = {1.0: 3.0, 2.0: 0.7, 4.0: 0.0}  # meters: points per square meter
DENSITY_PIXEL_METERS = 4.0
ELEVATION_BITS = 32  # of the sort key, which holds millimeters


class PixelPoints(NamedTuple):
    """For each occupied pixel, the indices of its lowest, median and highest point."""

    pixels: np.ndarray
    lowest: np.ndarray
    median: np.ndarray
    highest: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class CellWindow:
    """Point arrays in the order of pixel, then elevation. Rasters are indexed [x, y]."""

    origin: tuple[float, float]  # the south-west corner of the halo, in meters
    pixel_size: float
    row_indices: np.ndarray  # of each point in the rows that the window was built from
    x: np.ndarray  # meters from `origin`
    y: np.ndarray
    z: np.ndarray
    delivered_codes: np.ndarray
    suggested_codes: np.ndarray
    file_indices: np.ndarray
    is_owned: np.ndarray  # inside the cell and in a target file, so that exactly one window reports the point
    pixels: np.ndarray  # flat raster indices

    @classmethod
    def from_rows(
        cls, cell_key: tuple[int, int], rows: np.ndarray, is_owned: np.ndarray, pixel_size: float | None = None
    ) -> Self:
        """Build the window of the cell `cell_key` from `rows`, shape (point_count, 6 or more), halo included.

        Without `pixel_size` (meters), the point density selects it.
        """
        x, y = rows[:, X] + np.float32(HALO_METERS), rows[:, Y] + np.float32(HALO_METERS)
        pixel_size = pixel_size or _select_pixel_size(x, y)
        pixels = _compute_pixels(x, y, pixel_size)
        z = rows[:, Z]
        millimeters = ((z - z.min()) * 1000).clip(max=2.0 ** (ELEVATION_BITS - 1)).astype(np.int64)
        order = np.argsort(pixels.astype(np.int64) << ELEVATION_BITS | millimeters)
        return cls(
            origin=(cell_key[0] * CELL_SIZE_METERS - HALO_METERS, cell_key[1] * CELL_SIZE_METERS - HALO_METERS),
            pixel_size=pixel_size,
            row_indices=order,
            x=x[order],
            y=y[order],
            z=z[order],
            delivered_codes=rows[:, DELIVERED_CODE].astype(np.uint8)[order],
            suggested_codes=rows[:, SUGGESTED_CODE].astype(np.uint8)[order],
            file_indices=rows[:, FILE_INDEX].astype(np.int32)[order],
            is_owned=is_owned[order],
            pixels=pixels[order],
        )

    @property
    def shape(self) -> tuple[int, int]:
        width = round(WINDOW_SIZE_METERS / self.pixel_size)
        return width, width

    @property
    def pixel_area(self) -> float:
        return self.pixel_size**2

    def summarize_pixels(self, indices: np.ndarray) -> PixelPoints:
        """Group the points at the ascending `indices` by pixel."""
        pixels = self.pixels[indices]
        starts, counts = find_runs(pixels)
        lowest, median, highest = indices[starts], indices[starts + (counts - 1) // 2], indices[starts + counts - 1]
        return PixelPoints(pixels[starts], lowest, median, highest, counts)

    def create_raster(self, pixels: np.ndarray, values: np.ndarray | float, fill_value: float) -> np.ndarray:
        """Return a raster with `values` at the flat indices `pixels`, and `fill_value` elsewhere."""
        raster = np.full(self.shape, fill_value, np.asarray(values).dtype)
        raster.ravel()[pixels] = values
        return raster

    def sum_by_pixel(self, indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Return a raster of the summed `weights`, or the count, of the points at `indices`."""
        return np.bincount(self.pixels[indices], weights, self.shape[0] * self.shape[1]).reshape(self.shape)


def find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start index and the length of each run of equal `values`."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=len(values))


def _compute_pixels(x: np.ndarray, y: np.ndarray, pixel_size: float) -> np.ndarray:
    width = round(WINDOW_SIZE_METERS / pixel_size)
    x_indices = (x / pixel_size).astype(np.int32).clip(0, width - 1)
    y_indices = (y / pixel_size).astype(np.int32).clip(0, width - 1)
    return x_indices * width + y_indices


def _select_pixel_size(x: np.ndarray, y: np.ndarray) -> float:
    """Return the smallest pixel size at which nearly every covered pixel has a point."""
    counts = np.bincount(_compute_pixels(x, y, DENSITY_PIXEL_METERS))
    density = np.median(counts[counts > 0]) / DENSITY_PIXEL_METERS**2
    return next(size for size, min_density in MIN_DENSITY_BY_PIXEL_SIZE.items() if density >= min_density)
