"""The height of every point of a cloud above the terrain."""

from collections.abc import Sequence

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.progress import ProgressCallback
from lidarseg.io.cloud import Cloud
from lidarseg.terrain.classes import TERRAIN_FIELDS, read_terrain_masks
from lidarseg.terrain.model import TerrainBuilder
from lidarseg.tiling.grid import CellKey, Grid
from lidarseg.tiling.loading import GridInput, LoadedCloud, load_cloud

HEIGHT_DIMENSION = "HeightAboveGround"  # PDAL's name, so that its stages find it
CELL_METERS = 128.0  # smaller than a raster's cell, since this one holds every point


def compute_heights(
    cloud: Cloud, terrain_codes: Sequence[int], store: ArrayStore, progress: ProgressCallback
) -> LoadedCloud | None:
    """Compute the heights above the DTM's terrain, in meters. As in PDAL, a terrain point has height 0.

    Args:
        cloud: A classified cloud.
        terrain_codes: As for `get_terrain_codes`.
        store: Holds the heights until they have been read.
        progress: Receives the fraction of points that have their height.

    Returns:
        The cloud, whose `iterate_results(None, np.float32)` yields the heights; None if it has no terrain point.
    """
    builder, grid = TerrainBuilder(store), Grid(store, CELL_METERS)

    def read_points(records: np.ndarray) -> GridInput:
        xyz = cloud.get_xyz_meters(records)
        is_valid, is_terrain, is_water = read_terrain_masks(cloud, records, terrain_codes)
        builder.add_points(xyz, is_terrain, is_water, is_valid)
        return xyz, (), ~is_terrain

    def solve_cell(key: CellKey) -> None:
        rows = grid.get_rows(key)
        x, y = (rows[:, axis].astype(np.float64) + key[axis] * CELL_METERS for axis in (0, 1))
        elevations = terrain.load_cell(key, CELL_METERS).interpolate_elevations(x, y)
        grid.set_result(key, (rows[:, 2] - elevations).astype(np.float32))

    loaded = load_cloud(grid, cloud, read_points, TERRAIN_FIELDS)
    terrain = builder.build_model()
    if not terrain.has_terrain:
        return None
    grid.compute_cells(solve_cell, grid.target_keys, progress)
    return loaded
