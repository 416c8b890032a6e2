"""Windows of the world-aligned pixel grid, and local filters on their arrays."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from lidarseg.geometry.binning import compute_bin_indices

MAX_FILL_METERS, MAX_FILL_PIXELS = 3.0, 12  # an empty pixel takes values from this far
PIT_RADIUS_METERS, MAX_PIT_RADIUS_PIXELS = 0.75, 6
MAX_PIT_PIXEL_METERS = 2.0  # a larger pixel nearly always holds a return from the top of the canopy
MIN_PIT_DEPTH_METERS = 1.0


@dataclass(frozen=True)
class PixelWindow:
    """The pixels from (`west`, `south`) up to but excluding (`east`, `north`), counted from the CRS's origin.

    Pixel edges lie on multiples of `resolution` (meters), so the rasters of adjacent tiles line up. Arrays over a
    window have shape (height, width), with the northernmost row first.
    """

    resolution: float
    west: int
    south: int
    east: int
    north: int

    @classmethod
    def from_point_bounds(cls, bounds: np.ndarray, resolution: float) -> Self:
        """Return the smallest window that holds points within `bounds` (west, south, east, north), in meters."""
        west, south, east, north = compute_bin_indices(bounds, resolution).tolist()
        return cls(resolution, west, south, east + 1, north + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.north - self.south, self.east - self.west

    @property
    def bounds(self) -> np.ndarray:
        return np.array([self.west, self.south, self.east, self.north]) * self.resolution

    def clip_to_cell(self, key: tuple[int, int], cell_size: float) -> "PixelWindow | None":
        """Return the pixels whose centers lie in a world-aligned cell, or None if there are none."""
        edges = (key[0], key[1], key[0] + 1, key[1] + 1)
        west, south, east, north = (math.ceil(edge * cell_size / self.resolution - 0.5) for edge in edges)
        west, south = max(west, self.west), max(south, self.south)
        east, north = min(east, self.east), min(north, self.north)
        return PixelWindow(self.resolution, west, south, east, north) if west < east and south < north else None

    def add_margin(self, margin: int) -> "PixelWindow":
        """Return the window with `margin` more pixels on each side."""
        return PixelWindow(
            self.resolution, self.west - margin, self.south - margin, self.east + margin, self.north + margin
        )

    def compute_centers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return X and Y of every pixel center in meters, each with the window's shape."""
        x, y = np.meshgrid(np.arange(self.west, self.east) + 0.5, np.arange(self.north, self.south, -1) - 0.5)
        return x * self.resolution, y * self.resolution


def count_fill_steps(resolution: float) -> int:
    """Return the distance in pixels over which empty pixels are filled."""
    return min(int(MAX_FILL_METERS / resolution), MAX_FILL_PIXELS)


def compute_pit_radius(resolution: float) -> int:
    """Return the radius in pixels of the closing in `remove_pits`."""
    if resolution > MAX_PIT_PIXEL_METERS:
        return 0
    return min(max(1, round(PIT_RADIUS_METERS / resolution)), MAX_PIT_RADIUS_PIXELS)


def fill_by_mean(raster: np.ndarray, resolution: float) -> np.ndarray:
    """Return `raster` with the NaN pixels near known ones set to the mean of their known neighbors, ring by ring."""
    neighborhood = np.ones((3, 3))
    for _ in range(count_fill_steps(resolution)):
        is_known = ~np.isnan(raster)
        if is_known.all():
            break
        totals = ndimage.correlate(np.where(is_known, raster, 0), neighborhood, mode="constant")
        counts = ndimage.correlate(is_known.view(np.uint8), neighborhood, mode="constant")
        with np.errstate(invalid="ignore"):
            raster = np.where(is_known, raster, totals / counts)
    return raster


def fill_holes(raster: np.ndarray, resolution: float) -> np.ndarray:
    """Return the result of `fill_by_mean` only between known pixels, so that the outline does not grow."""
    filled = fill_by_mean(raster, resolution)
    is_enclosed = ndimage.minimum_filter(~np.isnan(filled), 2 * count_fill_steps(resolution) + 1)
    return np.where(is_enclosed, filled, raster)


def fill_by_copy(raster: np.ndarray, resolution: float) -> np.ndarray:
    """Return `raster` with the NaN pixels near known ones copied from an adjacent pixel, for categorical values."""
    for _ in range(count_fill_steps(resolution)):
        padded = np.pad(raster, 1, constant_values=np.nan)
        for neighbors in (padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2]):
            raster = np.where(np.isnan(raster), neighbors, raster)
    return raster


def remove_pits(heights: np.ndarray, resolution: float) -> np.ndarray:
    """Return canopy `heights` with narrow holes, where no pulse hit the top of a crown, raised to their rim.

    A morphological closing never raises a local maximum, so tree heights stay as measured.
    """
    radius = compute_pit_radius(resolution)
    disk = np.hypot(*(np.indices((2 * radius + 1,) * 2) - radius)) < radius + 0.5
    closed = ndimage.grey_closing(heights, footprint=disk)
    return np.where(closed - heights > MIN_PIT_DEPTH_METERS, closed, heights)
