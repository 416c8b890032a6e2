"""The terrain of a classified survey, for any position, in bounded memory.

Add every chunk or cloud to a `TerrainBuilder`, call `build`, and query the `TerrainModel`. Lengths are in meters.
"""

from collections.abc import Sequence

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.parallel import map_parallel
from lidarseg.geometry.binning import compute_bin_indices, compute_center_distances, snap_coordinates
from lidarseg.io.cloud import Cloud
from lidarseg.terrain.bins import compute_bin_statistics, merge_bin_statistics, pack_bin_keys
from lidarseg.terrain.cell import OCCUPANCY_METERS, TerrainCell
from lidarseg.terrain.classes import TERRAIN_FIELDS, read_terrain_masks
from lidarseg.terrain.overview import build_overview
from lidarseg.tiling.binned_points import BinnedPoints, score_highest

CELL_METERS = 256.0
MIN_SPACING_METERS, MAX_SPACING_METERS = 0.5, 1.0


class TerrainModel:
    """A TIN of the terrain points, with voids filled and water bodies level. Its methods are thread-safe."""

    def __init__(self, terrain_points: BinnedPoints, occupancy: BinnedPoints, overview: np.ndarray) -> None:
        self._terrain_points, self._occupancy, self.overview = terrain_points, occupancy, overview

    @property
    def has_terrain(self) -> bool:
        """Whether the survey has a terrain point. Without one, every elevation is NaN."""
        return not np.isnan(self.overview["elevation"]).all()

    def load_cell(self, key: tuple[int, int], cell_size: float = CELL_METERS) -> TerrainCell:
        """Return the cell whose south-west corner is `key` times `cell_size`, a multiple of 8 m."""
        bounds = np.array([key[0], key[1], key[0] + 1, key[1] + 1]) * cell_size
        return TerrainCell(bounds, self._terrain_points, self._occupancy, self.overview)

    def interpolate_elevations(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the terrain elevation at each (x, y), shape (query_count,). Beyond the terrain it is extrapolated.

        Each call loads every 256 m cell that it touches, so pass all the queries of an area together.
        """
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        columns, rows = compute_bin_indices(x, CELL_METERS), compute_bin_indices(y, CELL_METERS)
        keys = pack_bin_keys(columns, rows)
        order = np.argsort(keys, kind="stable")
        elevations = np.empty(len(x))
        for indices in filter(len, np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)):
            cell = self.load_cell((columns[indices[0]], rows[indices[0]]))
            elevations[indices] = cell.interpolate_elevations(x[indices], y[indices])
        return elevations


class TerrainBuilder:
    """Collects the points of a survey. Chunks may be added in any order, and from several threads.

    Args:
        store: Holds the thinned points, for as long as the model is used.
        resolution: The pixel size that the terrain is sampled at, limited to 0.5 to 1 m. In each quadrant of a pixel
            only the terrain point nearest to the center is kept, since those decide the TIN there.
        overview: The overview of the whole survey, if only a part of it is added.
    """

    def __init__(self, store: ArrayStore, resolution: float = 1.0, overview: np.ndarray | None = None) -> None:
        spacing = min(max(resolution, MIN_SPACING_METERS), MAX_SPACING_METERS)
        self._terrain_points = BinnedPoints(
            store, spacing / 2, lambda xyz: compute_center_distances(xyz[0], xyz[1], spacing), value_count=1
        )
        self._occupancy = BinnedPoints(store, OCCUPANCY_METERS, score_highest)
        self._overview = overview
        self._statistics: list[np.ndarray] = []

    def add_cloud(self, cloud: Cloud, terrain_codes: Sequence[int] = ()) -> None:
        """Add a classified cloud, without its noise and withheld points. See `get_terrain_codes` for the default."""

        def add_chunk(records: np.ndarray) -> None:
            is_valid, is_terrain, is_water = read_terrain_masks(cloud, records, terrain_codes)
            self.add_points(cloud.get_xyz_meters(records), is_terrain, is_water, is_valid)

        for _ in map_parallel(add_chunk, cloud.iter_chunks(only=TERRAIN_FIELDS), max_pending=2):
            pass

    def add_points(
        self, xyz: np.ndarray, is_terrain: np.ndarray, is_water: np.ndarray, is_valid: np.ndarray | None = None
    ) -> None:
        """Add points of every class, since those off the terrain mark the footprint.

        Args:
            xyz: Float64 coordinates in meters, shape (3, point_count). They are rounded to 1/65536 m in place.
            is_terrain: Mask of the points on the ground.
            is_water: Mask of the points on water, which count as terrain too.
            is_valid: Mask of the points to use. Default: all.
        """
        snap_coordinates(xyz)
        is_valid = np.ones(xyz.shape[1], bool) if is_valid is None else is_valid
        is_water = is_water & is_valid
        is_terrain = (is_terrain & is_valid) | is_water
        self._terrain_points.add_points(xyz, is_terrain, [is_water])
        self._occupancy.add_points(xyz, is_valid)
        if self._overview is None:
            self._statistics.append(compute_bin_statistics(xyz, is_valid, is_terrain, is_water))

    def build_model(self) -> TerrainModel:
        """Return the model of the points added so far."""
        overview = build_overview(merge_bin_statistics(self._statistics)) if self._overview is None else self._overview
        return TerrainModel(self._terrain_points, self._occupancy, overview)
