"""The cells of a survey as voxels, and each cell with its halo, ready to be divided into blocks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from lidarseg.core.array_store import StoredArray
from lidarseg.features.blocks import VoxelFeatures
from lidarseg.features.flight_lines import NO_COLUMN, FlightLineCorrections
from lidarseg.features.heights import COARSE_PIXEL_VOXELS
from lidarseg.features.noise import INLIER, NOISE_CONTEXT_VOXELS, detect_outliers
from lidarseg.geometry.bounds import list_points_near_box
from lidarseg.geometry.morphology import HeightRaster, rasterize_minimum
from lidarseg.geometry.voxels import (
    POINT_VALUES,
    VALUES,
    get_lowest_points,
    shift_points,
    shift_voxels,
    voxelize_points,
)
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.tiling.grid import CellKey, Grid

CELL_SIZE_VOXELS = 128
HALO_VOXELS = 12  # around a cell, from which its blocks take context
NEAR_RINGS, FAR_RINGS = 1, 3  # of cells that the height features and the context features see
CONTEXT_CELLS = FAR_RINGS + 1  # of neighboring tiles that a job loads
CELL_SIZE_PIXELS = CELL_SIZE_VOXELS // COARSE_PIXEL_VOXELS


@dataclass(frozen=True)
class CellVoxels:
    """The results of `voxelize_points` for one cell."""

    table: StoredArray
    lowest_points: StoredArray
    order: StoredArray
    starts: StoredArray
    corrections: FlightLineCorrections


@dataclass(frozen=True)
class CellSurface:
    outliers: StoredArray  # the result of `detect_outliers` for each voxel
    minimum: StoredArray  # the minimum raster of the inliers, shape (CELL_SIZE_PIXELS, CELL_SIZE_PIXELS)


@dataclass(frozen=True)
class CellNeighborhood:
    """One cell's points and voxels, and the features of its inliers and those of its halo."""

    rows: np.ndarray  # with the flight lines aligned
    order: np.ndarray  # point indices in voxel order
    starts: np.ndarray  # each voxel's offset in `order`
    inliers: np.ndarray  # the indices of the voxels that are the first rows of `features`
    halo_sources: list[tuple[CellKey, np.ndarray]]  # the cells and voxel indices of the other rows of `features`
    features: VoxelFeatures | None  # None if the cell has only outliers

    def partition_blocks(
        self, block_size: int, angle: float = 0.0, fills_blocks: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices into `features` of each core and of its block. The cores cover the inliers once."""
        if self.features:
            yield from self.features.partition_blocks(len(self.inliers), block_size, angle, fills_blocks)


class VoxelizedGrid:
    """Voxelizes the cells `keys` of a grid and the cells around them, and flags their outliers.

    The grid has cells of CELL_SIZE_VOXELS, and its rows are point rows with a flight line id.
    """

    def __init__(self, grid: Grid, metadata: ModelMetadata, keys: Collection[CellKey]) -> None:
        self.grid, self.geometry = grid, metadata.geometry
        self._intensity_column = NO_COLUMN
        for column, band in enumerate(metadata.inputs.bands, POINT_VALUES + metadata.inputs.first_band_column):
            if band.kind == "relative":
                self._intensity_column = column
        self._ring_count = FAR_RINGS if self.geometry.uses_context_features else NEAR_RINGS
        surface_keys = grid.dilate_keys(keys, self._ring_count)
        self.voxels = grid.compute_cells(self._voxelize_cell, grid.dilate_keys(surface_keys))
        self.surfaces = grid.compute_cells(self._find_surface, surface_keys)

    def _voxelize_cell(self, key: CellKey) -> CellVoxels:
        rows = self.grid.get_rows(key)
        corrections = FlightLineCorrections.from_points(rows, CELL_SIZE_VOXELS, self._intensity_column)
        rows = corrections.correct_rows(rows)
        table, order, starts = voxelize_points(rows, CELL_SIZE_VOXELS, self.geometry.adaptive_layers)
        store = self.grid.store.store_array
        return CellVoxels(store(table), store(get_lowest_points(table)), store(order), store(starts), corrections)

    def _find_surface(self, key: CellKey) -> CellSurface:
        own_points = self.voxels[key].lowest_points[:]
        parts = [own_points]
        for neighbor, shift in self.list_neighbors(key):
            points = self.voxels[neighbor].lowest_points[:]
            parts.append(shift_points(points.take(select_halo(points, shift, NOISE_CONTEXT_VOXELS), 0), shift))
        outliers = detect_outliers(np.concatenate(parts), len(own_points))
        minimum = np.full((CELL_SIZE_PIXELS, CELL_SIZE_PIXELS), np.inf, np.float32)
        if len(inliers := own_points.compress(outliers == INLIER, 0)):
            for coordinates in inliers.T[:2]:
                coordinates.clip(0, np.nextafter(np.float32(CELL_SIZE_VOXELS), 0), out=coordinates)
            heights, _, (i, j) = rasterize_minimum(inliers, float(COARSE_PIXEL_VOXELS))
            minimum[i : i + heights.shape[0], j : j + heights.shape[1]] = heights
        return CellSurface(self.grid.store.store_array(outliers), self.grid.store.store_array(minimum))

    def list_neighbors(self, key: CellKey) -> list[tuple[CellKey, np.ndarray]]:
        """Return the occupied cells adjacent to `key`, each with the shift (x, y, 0) into the coordinates of `key`."""
        steps = [step for step in product((-1, 0, 1), repeat=2) if step != (0, 0)]
        cells = [((key[0] + i, key[1] + j), np.array([i, j, 0], np.float32) * CELL_SIZE_VOXELS) for i, j in steps]
        return [(neighbor, shift) for neighbor, shift in cells if neighbor in self.voxels]

    def get_rows(self, key: CellKey) -> np.ndarray:
        """Return the point rows of a cell, with the flight lines aligned."""
        return self.voxels[key].corrections.correct_rows(self.grid.get_rows(key))

    def build_neighborhood(self, key: CellKey) -> CellNeighborhood:
        """Add the halo to the cell `key`, and compute its features."""
        cell, outliers = self.voxels[key], self.surfaces[key].outliers[:]
        inliers = np.flatnonzero(outliers == INLIER)
        halo_sources, features = [], None
        if len(inliers):
            tables = [cell.table[:].take(inliers, 0)]
            for neighbor, shift in self.list_neighbors(key):
                indices, table = self._read_halo(key, neighbor, shift)
                halo_sources.append((neighbor, indices))
                tables.append(table)
            voxels = np.concatenate(tables)
            far_raster = self._merge_rasters(key, voxels)
            first, end = -NEAR_RINGS * CELL_SIZE_PIXELS, (NEAR_RINGS + 1) * CELL_SIZE_PIXELS
            near_raster = far_raster.crop_window((first, first), (end, end)).crop_empty_border()
            features = VoxelFeatures.from_voxels(self.geometry, voxels, near_raster, far_raster)
        return CellNeighborhood(self.get_rows(key), cell.order[:], cell.starts[:], inliers, halo_sources, features)

    def _read_halo(self, key: CellKey, neighbor: CellKey, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cell = self.voxels[neighbor]
        indices = select_halo(cell.lowest_points[:], shift, HALO_VOXELS)
        indices = indices[self.surfaces[neighbor].outliers[:][indices] == INLIER]
        first, end = (indices[0], indices[-1] + 1) if len(indices) else (0, 0)
        voxels = shift_voxels(cell.table[first:end].take(indices - first, 0), shift)
        if self._intensity_column != NO_COLUMN:
            gain_step = self.voxels[key].corrections.compute_gain_step(cell.corrections)
            voxels[:, VALUES + self._intensity_column - POINT_VALUES] += gain_step
        return indices, voxels

    def _merge_rasters(self, key: CellKey, voxels: np.ndarray) -> HeightRaster:
        """Return the minimum raster of the cells that the features of `key` see, cropped to the occupied pixels."""
        ring_count = self._ring_count
        size, first_pixel = CELL_SIZE_PIXELS, -ring_count * CELL_SIZE_PIXELS
        heights = np.full(((2 * ring_count + 1) * size,) * 2, np.inf, np.float32)
        for i, j in product(range(2 * ring_count + 1), repeat=2):
            if surface := self.surfaces.get((key[0] + i - ring_count, key[1] + j - ring_count)):
                heights[i * size : (i + 1) * size, j * size : (j + 1) * size] = surface.minimum[:]
        # Rounding can move a voxel on a cell's border into the next pixel, which must not be empty.
        own_heights, _, (i, j) = rasterize_minimum(get_lowest_points(voxels), float(COARSE_PIXEL_VOXELS))
        window = heights[i - first_pixel :, j - first_pixel :][: own_heights.shape[0], : own_heights.shape[1]]
        np.minimum(window, own_heights, out=window)
        return HeightRaster(heights, (first_pixel, first_pixel)).crop_empty_border()


def select_halo(points: np.ndarray, shift: np.ndarray, width: int) -> np.ndarray:
    """Return the indices of a neighboring cell's `points` that, moved by `shift`, are within `width` of the cell."""
    x, y = -float(shift[0]), -float(shift[1])
    box = (x, y, -np.inf), (x + CELL_SIZE_VOXELS, y + CELL_SIZE_VOXELS, np.inf)
    return list_points_near_box(points, box, float(width))
