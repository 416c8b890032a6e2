"""From clouds to a raster product, cell by cell, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product as cartesian_product

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.parallel import get_thread_count, map_parallel
from lidarseg.core.progress import ProgressCallback, ignore_progress
from lidarseg.geometry.binning import compute_bin_indices
from lidarseg.io.cloud import Cloud
from lidarseg.io.geotiff import BandFormat, RasterBlock
from lidarseg.products.pixels import MAX_FILL_METERS, PixelWindow, compute_pit_radius, count_fill_steps
from lidarseg.products.rasters import PixelSamples, RasterProduct
from lidarseg.terrain.bins import BIN_METERS, pack_bin_keys, select_bins
from lidarseg.terrain.classes import TERRAIN_FIELDS, read_terrain_masks
from lidarseg.terrain.model import CELL_METERS, TerrainBuilder, TerrainModel
from lidarseg.tiling.binned_points import BinnedPoints, score_highest

MAX_CELL_PIXELS = 1024  # along a side


@dataclass(frozen=True)
class PointExtent:
    """The bounds (west, south, east, north) in meters, the classes and the number of some points."""

    bounds: np.ndarray = field(default_factory=lambda: np.array([np.inf, np.inf, -np.inf, -np.inf]))
    codes: frozenset[int] = frozenset()
    point_count: int = 0

    @classmethod
    def from_points(cls, xyz: np.ndarray, classification: np.ndarray, mask: np.ndarray) -> "PointExtent":
        """Return the extent of the points in `mask`. `xyz` has shape (3, point_count)."""
        xy = xyz[:2] if mask.all() else xyz[:2].compress(mask, axis=1)
        bounds = np.concatenate([xy.min(axis=1, initial=np.inf), xy.max(axis=1, initial=-np.inf)])
        codes = np.flatnonzero(np.bincount(classification[mask]))
        return cls(bounds, frozenset(codes.tolist()), xy.shape[1])

    def merge_with(self, other: "PointExtent") -> "PointExtent":
        """Return the extent of both sets of points."""
        lower, upper = np.minimum(self.bounds, other.bounds)[:2], np.maximum(self.bounds, other.bounds)[2:]
        return PointExtent(
            np.concatenate([lower, upper]), self.codes | other.codes, self.point_count + other.point_count
        )


def read_product_masks(
    product: RasterProduct, cloud: Cloud, records: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the masks of `read_terrain_masks`. A product that does not use the terrain gets no terrain points."""
    if product.is_elevation:
        return read_terrain_masks(cloud, records, product.terrain_codes)
    no_points = np.zeros(len(records), bool)
    return cloud.get_valid_mask(records), no_points, no_points


class RasterRenderer:
    """Collects the points that `product` needs, and renders any window of it.

    Args:
        product: The kind of raster, with its options.
        store: Holds the thinned points.
        overview: The overview of the whole survey, if only a part of it is added.
    """

    def __init__(self, product: RasterProduct, store: ArrayStore, overview: np.ndarray | None = None) -> None:
        self.product = product
        self._terrain_builder = TerrainBuilder(store, product.resolution, overview)
        bin_size = product.resolution / product.bins_per_pixel
        self._samples = BinnedPoints(store, bin_size, score_highest, product.value_count)
        self._cell_size = CELL_METERS
        while self._cell_size > MAX_CELL_PIXELS * product.resolution:
            self._cell_size /= 2

    def add_cloud(
        self,
        cloud: Cloud,
        get_mask: Callable[[np.ndarray], np.ndarray] | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> PointExtent:
        """Add the valid points of `cloud`, limited to `get_mask(xyz)` if given, and return their extent."""

        def add_chunk(records: np.ndarray) -> PointExtent:
            xyz = cloud.get_xyz_meters(records)
            is_valid, is_terrain, is_water = read_product_masks(self.product, cloud, records)
            if get_mask:
                is_valid = is_valid & get_mask(xyz)
            self._terrain_builder.add_points(xyz, is_terrain, is_water, is_valid)  # this snaps `xyz`
            if selection := self.product.select_points(cloud, records, xyz):
                sample_xyz, is_selected, values = selection
                self._samples.add_points(sample_xyz, is_selected & is_valid, values)
            return PointExtent.from_points(xyz, cloud.get_field_values(records, "classification"), is_valid)

        chunks = cloud.iter_chunks(only=(*TERRAIN_FIELDS, *self.product.extra_fields))
        extent = PointExtent()
        for chunk_extent in map_parallel(add_chunk, chunks, max_pending=2):
            extent = extent.merge_with(chunk_extent)
            progress(extent.point_count / cloud.point_count)
        return extent

    def render_blocks(
        self, window: PixelWindow, bands: BandFormat, meters_per_z_unit: float, progress: ProgressCallback
    ) -> Iterator[RasterBlock]:
        """Yield the blocks of `window` that may hold data, in the format `bands`. Add all clouds first."""
        terrain = self._terrain
        keys = self._list_cells(terrain, window)
        margin = 2 * (
            count_fill_steps(window.resolution) + compute_pit_radius(window.resolution)
        )  # filters look this far

        def render_cell(key: tuple[int, int]) -> RasterBlock | None:
            if not (block := window.clip_to_cell(key, self._cell_size)):
                return None
            samples = self._read_samples(block.add_margin(margin))
            height, width = block.shape
            pixels = self.product.render_pixels(samples, terrain.load_cell(key, self._cell_size))
            pixels = pixels[:, margin : margin + height, margin : margin + width]
            if self.product.is_elevation:
                pixels = pixels / meters_per_z_unit
            pixels = np.where(np.isfinite(pixels), pixels, bands.no_data).astype(bands.dtype)
            return RasterBlock(pixels, block.west - window.west, window.north - block.north)

        for done_count, block in enumerate(map_parallel(render_cell, keys, max_pending=2 * get_thread_count()), 1):
            progress(done_count / len(keys))
            if block:
                yield block

    @cached_property
    def _terrain(self) -> TerrainModel:
        return self._terrain_builder.build_model()

    def _list_cells(self, terrain: TerrainModel, window: PixelWindow) -> list[tuple[int, int]]:
        """Return the cells with pixels near the footprint, row by row from the north, as GeoTIFF stores them."""
        reach = window.resolution + MAX_FILL_METERS
        lower, upper = compute_bin_indices(window.bounds + reach * np.array([-1, -1, 1, 1]), BIN_METERS).reshape(2, 2)
        bins = select_bins(terrain.overview, lower, upper + 1)
        keys: set[tuple[int, int]] = set()
        for x_offset, y_offset in cartesian_product((-reach, BIN_METERS / 2, BIN_METERS + reach), repeat=2):
            columns = compute_bin_indices(bins["column"] * BIN_METERS + x_offset, self._cell_size)
            rows = compute_bin_indices(bins["row"] * BIN_METERS + y_offset, self._cell_size)
            _, first_indices = np.unique(pack_bin_keys(columns, rows), return_index=True)
            keys.update(zip(columns[first_indices].tolist(), rows[first_indices].tolist()))
        return sorted(keys, key=lambda key: (-key[1], key[0]))

    def _read_samples(self, window: PixelWindow) -> PixelSamples:
        bin_size = self._samples.bin_size
        points = self._samples.read_points(window.bounds + bin_size * np.array([-1, -1, 1, 1]))
        columns, rows = compute_bin_indices(points[:2], bin_size) // self.product.bins_per_pixel
        is_inside = (columns >= window.west) & (columns < window.east) & (rows >= window.south) & (rows < window.north)
        pixel_indices = (window.north - 1 - rows) * window.shape[1] + columns - window.west
        points = points.compress(is_inside, axis=1)
        return PixelSamples(window, pixel_indices[is_inside], points[:3], points[3:])
