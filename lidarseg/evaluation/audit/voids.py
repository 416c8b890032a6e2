"""Data voids: areas without points that the survey surrounds.

A void can be larger than any window, so each cell records its coverage, and the voids are the gaps in their union.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.findings.grouping import PixelMask
from lidarseg.evaluation.findings.window import CELL_SIZE_METERS, HALO_METERS

# The side of the smallest empty square that counts, by pixel size: at least four times the point spacing.
MIN_VOID_PIXELS = {1.0: 5, 2.0: 3, 4.0: 3}
MIN_VOID_AREA_SQUARE_METERS = 36.0
MAX_GAP_WIDTH_METERS = 30.0  # a narrower gap is a void even if it opens to the outside, as one between flight lines
MIN_GAP_WIDTH_METERS = 4.0
MIN_WATER_SHORE_FRACTION = 0.05  # of the perimeter; water absorbs the pulse, so such a void is expected
SEVERITY_PER_METER = 0.5  # of the square root of the area


@dataclass(frozen=True)
class CellCoverage:
    """Which pixels of one cell have points."""

    file_index: int
    pixel_size: float
    packed_mask: np.ndarray | None  # `np.packbits` of the cell's raster; None if all of it is covered
    shore_points: np.ndarray  # shape (count, 2), meters: the water pixels that border on empty ones

    @classmethod
    def from_cell(cls, cell: AuditCell) -> Self:
        window = cell.window
        is_occupied = window.create_raster(window.pixels, True, False)
        size = MIN_VOID_PIXELS[window.pixel_size]
        is_empty = ~ndimage.minimum_filter(ndimage.maximum_filter(is_occupied, size), size)
        halo_pixels = round(HALO_METERS / window.pixel_size)
        core = (slice(halo_pixels, -halo_pixels),) * 2
        is_water = (cell.delivered == Category.WATER) | (cell.is_confident & (cell.predicted == Category.WATER))
        is_shore = (window.sum_by_pixel(np.flatnonzero(is_water)) > 0) & ndimage.maximum_filter(is_empty, 3)
        shore_points = window.origin + (np.argwhere(is_shore[core]) + halo_pixels + 0.5) * window.pixel_size
        packed_mask = np.packbits(~is_empty[core]) if is_empty[core].any() else None
        file_index = int(window.file_indices[window.is_owned.argmax()])
        return cls(file_index, window.pixel_size, packed_mask, shore_points)

    def to_polygon(self, cell_key: tuple[int, int]) -> shapely.Geometry:
        west, south = cell_key[0] * CELL_SIZE_METERS, cell_key[1] * CELL_SIZE_METERS
        if self.packed_mask is None:
            return shapely.box(west, south, west + CELL_SIZE_METERS, south + CELL_SIZE_METERS)
        width = round(CELL_SIZE_METERS / self.pixel_size)
        mask = np.unpackbits(self.packed_mask, count=width * width).reshape(width, width)
        return PixelMask((west, south), self.pixel_size, mask).to_polygon().simplify(0)


@dataclass(frozen=True)
class DataVoid:
    polygon: shapely.Geometry
    file_index: int  # of an adjacent tile
    is_water: bool

    @property
    def severity(self) -> float:
        return SEVERITY_PER_METER * float(np.sqrt(self.polygon.area))


def find_voids(coverage: Mapping[tuple[int, int], CellCoverage]) -> list[DataVoid]:
    """Return the voids of one survey, given the coverage of each of its cells."""
    if not coverage:
        return []
    cells = list(coverage.values())
    cell_polygons = [cell.to_polygon(cell_key) for cell_key, cell in coverage.items()]
    covered = shapely.union_all(cell_polygons)
    closed = _buffer_square(_buffer_square(covered, MAX_GAP_WIDTH_METERS / 2), -MAX_GAP_WIDTH_METERS / 2)
    footprint = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(shapely.get_parts(closed))))
    gaps = shapely.get_parts(footprint.difference(covered))
    # The opening removes the notches of a ragged outline.
    gaps = _buffer_square(_buffer_square(gaps, -MIN_GAP_WIDTH_METERS / 2), MIN_GAP_WIDTH_METERS / 2)
    polygons = shapely.get_parts(gaps)
    polygons = polygons[shapely.area(polygons) >= MIN_VOID_AREA_SQUARE_METERS]

    shore_tree = shapely.STRtree(shapely.points(np.concatenate([cell.shore_points for cell in cells])))
    shore_lengths = np.concatenate([np.full(len(cell.shore_points), cell.pixel_size) for cell in cells])
    cell_tree = shapely.STRtree(cell_polygons)
    voids = []
    for polygon in polygons:
        shore_indices = shore_tree.query(polygon, "dwithin", distance=MIN_GAP_WIDTH_METERS)
        is_water = shore_lengths[shore_indices].sum() >= MIN_WATER_SHORE_FRACTION * polygon.length
        voids.append(DataVoid(polygon, cells[cell_tree.nearest(polygon)].file_index, bool(is_water)))
    return voids


def _buffer_square(geometry: shapely.Geometry, distance_meters: float) -> shapely.Geometry:
    return shapely.buffer(geometry, distance_meters, join_style="mitre")
