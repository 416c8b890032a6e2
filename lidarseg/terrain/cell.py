"""The terrain of one world-aligned cell: the vertices of its TIN, and the footprint of the data."""

from functools import cached_property

import numpy as np
from scipy import ndimage

from lidarseg.geometry.binning import compute_bin_indices
from lidarseg.terrain.bins import BIN_METERS, scatter_bins, select_bins
from lidarseg.terrain.overview import find_nearest_bin
from lidarseg.terrain.triangulation import interpolate_tin
from lidarseg.terrain.water import spread_levels
from lidarseg.tiling.binned_points import BinnedPoints

# Void vertices leave no empty circle wider than 4 * sqrt(2) bins (45 m) inside the footprint, so with this buffer
# adjacent cells have the same triangles along their edge.
BUFFER_METERS = 48.0
OCCUPANCY_METERS = 2.0
OCCUPANCY_PER_BIN = int(BIN_METERS / OCCUPANCY_METERS)
MAX_WATER_DEVIATION_METERS = 1.0  # a water point farther from its body's level keeps its elevation
SHORE_STEP_COUNT = 6  # occupancy pixels by which a water level extends into the area without returns around it
MIN_OPEN_WATER_PIXELS = 2  # the side of the smallest square without returns that can be water


class TerrainCell:
    """Elevations and the footprint within `bounds`.

    Args:
        bounds: (west, south, east, north) in meters, multiples of `BIN_METERS`.
        terrain_points: Terrain points, with one value: 1 for water, else 0.
        occupancy: One valid point of any class for each `OCCUPANCY_METERS` bin.
        overview: The result of `build_overview`, at least within `BUFFER_METERS` of `bounds`.
    """

    def __init__(
        self, bounds: np.ndarray, terrain_points: BinnedPoints, occupancy: BinnedPoints, overview: np.ndarray
    ) -> None:
        self._window = bounds + BUFFER_METERS * np.array([-1, -1, 1, 1])
        self._terrain_points, self._occupancy, self._overview = terrain_points, occupancy, overview
        self._lower, self._upper = compute_bin_indices(self._window, BIN_METERS).reshape(2, 2)
        self._bins = select_bins(overview, self._lower, self._upper)

    def interpolate_elevations(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the terrain elevation at each (x, y), in meters. It is NaN only if the survey has no terrain."""
        if not len(x):
            return np.zeros(0)
        if self._vertices.size:
            return interpolate_tin(self._vertices, x, y)
        nearest = find_nearest_bin(self._overview, (self._lower + self._upper) // 2)
        return np.full(len(x), nearest["elevation"][0] if len(nearest) else np.nan, np.float64)

    def get_footprint_mask(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return which (x, y) lie among the survey's points, or in a void between them. The inputs broadcast."""
        return self._footprint[self._locate_pixels(x, y)]

    def _locate_pixels(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return indices into the occupancy arrays, which are indexed [column, row]."""
        last_column, last_row = (self._upper - self._lower) * OCCUPANCY_PER_BIN - 1
        columns = compute_bin_indices(x - self._window[0], OCCUPANCY_METERS).clip(0, last_column)
        return columns, compute_bin_indices(y - self._window[1], OCCUPANCY_METERS).clip(0, last_row)

    def _scatter_values(self, values: np.ndarray, fill: float) -> np.ndarray:
        """Return one value for each overview bin as a dense array over the window."""
        return scatter_bins(self._bins, values, self._lower, self._upper, fill)

    @cached_property
    def _has_points(self) -> np.ndarray:
        has_points = np.zeros((self._upper - self._lower) * OCCUPANCY_PER_BIN, bool)
        has_points[self._locate_pixels(*self._occupancy.read_points(self._window)[:2])] = True
        return has_points

    @cached_property
    def _in_empty_bin(self) -> np.ndarray:
        """The occupancy pixels in bins of the footprint that have no points."""
        return _upsample_bins(self._scatter_values(~self._bins["has_points"], False))

    @cached_property
    def _footprint(self) -> np.ndarray:
        """A closing that fills every void without a whole bin in it, with a margin of one pixel."""
        size = 2 * OCCUPANCY_PER_BIN + 1
        return ndimage.minimum_filter(ndimage.maximum_filter(self._has_points | self._in_empty_bin, size + 2), size)

    @cached_property
    def _vertices(self) -> np.ndarray:
        """Terrain points, and artificial vertices on open water and in wide voids, shape (3, vertex_count)."""
        points = self._terrain_points.read_points(self._window)
        vertices, is_water = points[:3], points[3] > 0
        has_terrain = self._scatter_values(self._bins["has_terrain"], False)
        if not np.isnan(self._bins["water_level"]).all():
            water_vertices = self._level_water(vertices, np.flatnonzero(is_water))
            has_terrain[tuple(compute_bin_indices(water_vertices[:2], BIN_METERS) - self._lower[:, None])] = True
            vertices = np.hstack([vertices, water_vertices])
        void_elevations = self._scatter_values(self._bins["elevation"], np.nan)
        void_elevations[ndimage.maximum_filter(has_terrain, 3)] = np.nan
        return np.hstack([vertices, self._create_vertices(void_elevations, BIN_METERS)])

    def _level_water(self, vertices: np.ndarray, water_indices: np.ndarray) -> np.ndarray:
        """Set the water `vertices` to their body's level, in place, and return vertices for water without returns."""
        levels = _upsample_bins(self._scatter_values(self._bins["water_level"], np.nan))
        columns, rows = self._locate_pixels(*vertices[:2, water_indices])
        is_level = np.abs(vertices[2, water_indices] - levels[columns, rows]) <= MAX_WATER_DEVIATION_METERS
        level_pixels = columns[is_level], rows[is_level]
        vertices[2, water_indices[is_level]] = levels[level_pixels]

        is_seed = self._in_empty_bin.copy()
        is_seed[level_pixels] = True
        is_open = ndimage.binary_opening(~self._has_points, np.ones((MIN_OPEN_WATER_PIXELS,) * 2)) & self._footprint
        levels = spread_levels(np.where(is_seed, levels, np.nan), is_open, SHORE_STEP_COUNT)
        return self._create_vertices(np.where(is_open, levels, np.nan), OCCUPANCY_METERS)

    def _create_vertices(self, elevations: np.ndarray, pixel_size: float) -> np.ndarray:
        """Return a vertex at the center of each pixel of the window whose elevation is not NaN."""
        columns, rows = np.nonzero(~np.isnan(elevations))
        x, y = self._window[0] + (columns + 0.5) * pixel_size, self._window[1] + (rows + 0.5) * pixel_size
        return np.stack([x, y, elevations[columns, rows]])


def _upsample_bins(raster: np.ndarray) -> np.ndarray:
    return raster.repeat(OCCUPANCY_PER_BIN, axis=0).repeat(OCCUPANCY_PER_BIN, axis=1)
