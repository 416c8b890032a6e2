"""One raster for each tile of a survey, with the same pixel values as one raster of all of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.progress import ProgressCallback, scale_progress
from lidarseg.geometry.binning import compute_bin_indices, snap_coordinates
from lidarseg.products.raster_output import RasterTarget, write_raster
from lidarseg.products.raster_renderer import PointExtent, RasterRenderer, read_product_masks
from lidarseg.products.rasters import RasterProduct
from lidarseg.terrain.bins import BIN_METERS, compute_bin_statistics, merge_bin_statistics, pack_bin_keys, select_bins
from lidarseg.terrain.cell import BUFFER_METERS
from lidarseg.terrain.classes import TERRAIN_FIELDS
from lidarseg.terrain.model import CELL_METERS
from lidarseg.terrain.overview import OVERVIEW_DTYPE, build_overview
from lidarseg.tiling.batch import BatchDriver, JobWorkspace
from lidarseg.tiling.items import TileItem
from lidarseg.tiling.jobs import Job, write_targets
from lidarseg.tiling.results import FileResult


@dataclass(eq=False)
class RasterTile(TileItem):
    """A tile with what the scan finds in it. After `prepare_survey`, `extent.codes` are those of its survey."""

    product: RasterProduct
    extent: PointExtent = field(default_factory=PointExtent)
    bin_statistics: list[np.ndarray] = field(default_factory=list)
    overview: np.ndarray = field(default_factory=lambda: np.zeros(0, OVERVIEW_DTYPE))  # of the survey, near this tile

    def __post_init__(self) -> None:
        super().__post_init__()
        self.product.validate_header(self.cloud)

    @property
    def scan_fields(self) -> Sequence[str]:
        return TERRAIN_FIELDS

    def scan_chunk(self, records: np.ndarray) -> None:
        xyz = snap_coordinates(self.cloud.get_xyz_meters(records))
        is_valid, is_terrain, is_water = read_product_masks(self.product, self.cloud, records)
        classification = self.cloud.get_field_values(records, "classification")
        self.extent = self.extent.merge_with(PointExtent.from_points(xyz, classification, is_valid))
        statistics = compute_bin_statistics(xyz, is_valid, is_terrain, is_water)
        self.bin_statistics = [merge_bin_statistics([*self.bin_statistics, statistics])]


def compute_context_distance(product: RasterProduct) -> float:
    """Return how far from a tile, in meters, the cells of its pixels and their buffers can reach."""
    return CELL_METERS + BUFFER_METERS + product.resolution


def prepare_survey(tiles: Sequence[RasterTile], batch: BatchDriver) -> list[RasterTile]:
    """Give each scanned tile of one survey its part of the overview. Returns the tiles that can have a raster."""
    survey_codes = frozenset().union(*(tile.extent.codes for tile in tiles))
    valid_tiles = []
    for tile in tiles:
        if not tile.extent.point_count:
            batch.results.append(FileResult(tile.name, None, "skipped", message="has no points to make a raster of"))
            continue
        try:
            tile.product.validate_tile(tile.cloud, tile.extent.codes)
            tile.product.validate_classes(tile.cloud, survey_codes)
            valid_tiles.append(tile)
        except FileError as error:
            batch.record_failure(tile.name, error)

    overview = build_overview(merge_bin_statistics([part for tile in valid_tiles for part in tile.bin_statistics]))
    for tile in valid_tiles:
        bounds = tile.extent.bounds + compute_context_distance(tile.product) * np.array([-1, -1, 1, 1])
        lower, upper = compute_bin_indices(bounds, BIN_METERS).reshape(2, 2)
        tile.overview = select_bins(overview, lower, upper + 1)
        tile.extent = replace(tile.extent, codes=survey_codes)
        tile.bin_statistics = []
        # A far tile can change a lake's level or the color table, and --resume must then write this tile again.
        tile.digest += hashlib.sha256(tile.overview.tobytes() + bytes(sorted(survey_codes))).hexdigest()
    return valid_tiles


def rasterize_job(
    preview: bool, job: Job[RasterTile], workspace: JobWorkspace, progress: ProgressCallback
) -> list[FileResult[None]]:
    """Write the rasters of a job's targets."""
    overview = np.concatenate([tile.overview for tile in job.targets])
    _, distinct_indices = np.unique(pack_bin_keys(overview["column"], overview["row"]), return_index=True)
    renderer = RasterRenderer(job.targets[0].product, workspace.store, overview[distinct_indices])
    for tile in job.targets:
        renderer.add_cloud(tile.cloud)
    for tile in job.context:
        renderer.add_cloud(tile.cloud, job.get_context_mask)

    def write_tile(index: int, tile: RasterTile) -> FileResult[None]:
        assert tile.output
        target = RasterTarget(tile.output, job.check_overwrite(tile), preview, job.get_stamp(tile))
        tile_progress = scale_progress(progress, index / len(job.targets), (index + 1) / len(job.targets))
        details = write_raster(renderer, tile.cloud, tile.extent, target, workspace.files, tile_progress)
        return FileResult(tile.name, str(tile.output), "done", tile.cloud.point_count, details=details)

    return write_targets(job, write_tile)
