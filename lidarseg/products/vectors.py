"""The vector products of a survey: from its classified points to layers whose geometry is in meters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import TypeVar

import numpy as np
import shapely

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.errors import FileError
from lidarseg.core.parallel import map_parallel
from lidarseg.core.progress import ProgressCallback, scale_progress
from lidarseg.io.cloud import Cloud
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.vector_layers import VectorLayer
from lidarseg.products import roof_masks
from lidarseg.products.buildings import assemble_buildings
from lidarseg.products.clearance import ChunkClearances, ClearanceMeter, Encroachments, Obstacle
from lidarseg.products.roof_masks import RoofPart, trace_roof_parts
from lidarseg.products.spans import ConductorSpan, extract_spans
from lidarseg.schema import codes
from lidarseg.terrain.classes import TERRAIN_FIELDS, get_terrain_codes, match_codes
from lidarseg.tiling.grid import CellKey, Grid, append_halos, extract_halo

T = TypeVar("T")

WIRE_CODES = (codes.WIRE_GUARD, codes.WIRE)
VEGETATION_CODES = (codes.LOW_VEGETATION, codes.MEDIUM_VEGETATION, codes.HIGH_VEGETATION)
IS_ROOF_COLUMN = 3
MAX_PENDING_CHUNKS = 2
# Spans are extracted a block at a time, with a halo that holds the rest of any span whose midpoint is in the block.
WIRE_CELL_METERS = 1024.0
WIRE_BLOCK_CELLS = 4
VERTEX_SPACING_METERS = 2.0
DECIMALS = 3


@dataclass(frozen=True)
class PointChunk:
    """The valid points of one chunk of a survey."""

    cloud_index: int
    xyz: np.ndarray  # (3, point_count), in meters
    classification: np.ndarray
    is_terrain: np.ndarray


class ClassifiedSurvey:
    """Clouds in one CRS, read in the meters of the first."""

    def __init__(self, clouds: Sequence[Cloud]) -> None:
        self.clouds = [cloud for cloud in clouds if cloud.point_count]
        self.name = clouds[0].name if len(clouds) == 1 else f"{clouds[0].name} and {len(clouds) - 1} more"
        self.point_count = sum(cloud.point_count for cloud in clouds)
        first = (self.clouds or clouds)[0]
        self.coordinate_system = first.coordinate_system
        self._coordinate_systems = [self._select_coordinate_system(cloud, first) for cloud in self.clouds]

    def map_chunks(self, function: Callable[[PointChunk], T], progress: ProgressCallback) -> Iterator[T]:
        """Yield `function(chunk)` for each chunk of each cloud, computed in parallel."""

        def read_chunk(task: tuple[int, np.ndarray]) -> tuple[int, T]:
            cloud_index, records = task
            cloud = self.clouds[cloud_index]
            valid_records = records[cloud.get_valid_mask(records)]
            xyz = self._coordinate_systems[cloud_index].get_xyz_meters(cloud.layout, valid_records)
            classification = cloud.get_field_values(valid_records, "classification")
            is_terrain = match_codes(classification, get_terrain_codes(cloud))
            return len(records), function(PointChunk(cloud_index, xyz, classification, is_terrain))

        tasks = ((i, records) for i, cloud in enumerate(self.clouds) for records in cloud.iter_chunks(TERRAIN_FIELDS))
        completed_count = 0
        for point_count, result in map_parallel(read_chunk, tasks, MAX_PENDING_CHUNKS):
            completed_count += point_count
            progress(completed_count / self.point_count)
            yield result

    def require_points(self, point_count: int, description: str) -> None:
        """Refuse the survey if `point_count`, its number of points of a needed class, is zero."""
        if not point_count:
            raise FileError(self.name, f"has no {description}; classify the points first with 'lidarseg predict'")

    @staticmethod
    def _select_coordinate_system(cloud: Cloud, first: Cloud) -> CoordinateSystem:
        if cloud.coordinate_system.is_same_metric_space(first.coordinate_system):
            return cloud.coordinate_system
        if cloud.coordinate_system.shares_coordinates(first.coordinate_system):  # degrees in another UTM zone
            return first.coordinate_system
        raise FileError(cloud.name, f"is in another CRS than {first.name}; vectorize them separately")


def create_building_layers(
    survey: ClassifiedSurvey, min_area: float, store: ArrayStore, progress: ProgressCallback
) -> list[VectorLayer]:
    """Return the layer `buildings`, with the footprints of at least `min_area` m2."""
    grid = Grid(store, roof_masks.CELL_SIZE_METERS)
    grid.has_duplicates = True

    def sort_chunk(chunk: PointChunk) -> tuple:
        is_roof = chunk.classification == codes.BUILDING
        points = grid.sort_points(chunk.xyz, [is_roof], is_roof | chunk.is_terrain)
        return chunk.cloud_index, points, int(is_roof.sum()), int(chunk.is_terrain.sum())

    roof_count = terrain_count = 0
    for cloud_index, points, chunk_roof_count, chunk_terrain_count in survey.map_chunks(
        sort_chunk, scale_progress(progress, 0, 0.4)
    ):
        grid.add_sorted_points(points, cloud_index)
        roof_count += chunk_roof_count
        terrain_count += chunk_terrain_count
    survey.require_points(roof_count, f"building points (class {codes.BUILDING})")
    survey.require_points(terrain_count, f"ground points (class {codes.GROUND})")

    buildings = assemble_buildings(_trace_cells(grid, scale_progress(progress, 0.4, 1)), min_area)
    vertical_unit = survey.coordinate_system.vertical
    attributes = {
        "area_m2": _round_values([building.footprint.area for building in buildings]),
        "ground_z": _round_values([building.ground_z / vertical_unit for building in buildings]),
        "height_m": _round_values([building.height for building in buildings]),
        "point_count": np.array([building.point_count for building in buildings], np.int64),
    }
    footprints = [shapely.geometry.polygon.orient(building.footprint) for building in buildings]
    return [VectorLayer("buildings", "Polygon", footprints, attributes)]


def create_wire_layers(
    survey: ClassifiedSurvey, clearance: float, store: ArrayStore, progress: ProgressCallback
) -> list[VectorLayer]:
    """Return the layers `wires` and `encroachments`: the vegetation points within `clearance` meters of a wire."""
    grid = Grid(store, WIRE_CELL_METERS, dtype=np.float64)

    def sort_chunk(chunk: PointChunk) -> tuple:
        is_wire = match_codes(chunk.classification, WIRE_CODES)
        return grid.sort_points(chunk.xyz, [], is_wire), int(chunk.is_terrain.sum())

    terrain_count = 0
    for points, chunk_terrain_count in survey.map_chunks(sort_chunk, scale_progress(progress, 0, 0.3)):
        grid.add_sorted_points(points)
        terrain_count += chunk_terrain_count
    survey.require_points(len(grid.cells), f"wire points (class {codes.WIRE} or {codes.WIRE_GUARD})")
    survey.require_points(terrain_count, f"ground points (class {codes.GROUND})")

    blocks = sorted({(i // WIRE_BLOCK_CELLS, j // WIRE_BLOCK_CELLS) for i, j in grid.cells})
    block_spans, unfitted_points = zip(*(_extract_block_spans(grid, block) for block in blocks))
    spans = sorted(chain.from_iterable(block_spans), key=lambda span: span.curve.origin.tolist())
    meter = ClearanceMeter(spans, np.concatenate(unfitted_points), clearance)

    def measure_chunk(chunk: PointChunk) -> ChunkClearances | None:
        is_vegetation = match_codes(chunk.classification, VEGETATION_CODES)
        conditions = [chunk.is_terrain, is_vegetation, chunk.classification == codes.BUILDING]
        obstacles = np.select(conditions, [Obstacle.GROUND, Obstacle.VEGETATION, Obstacle.BUILDING], -1)
        return meter.measure_chunk(chunk.xyz.T[obstacles >= 0], obstacles[obstacles >= 0])

    chunks = list(filter(None, survey.map_chunks(measure_chunk, scale_progress(progress, 0.5, 1))))
    clearances, encroachments = meter.merge_chunks(chunks)
    return [_create_span_layer(spans, clearances), _create_encroachment_layer(encroachments)]


def _trace_cells(grid: Grid, progress: ProgressCallback) -> Iterator[list[RoofPart]]:
    def store_halo(key: CellKey) -> StoredArray:
        return grid.store.store_array(extract_halo(grid.get_rows(key), grid.cell_size, roof_masks.HALO_METERS))

    def trace_cell(key: CellKey) -> list[RoofPart]:
        rows = append_halos(grid.get_rows(key), grid.get_neighbors(key, halos), roof_masks.HALO_METERS)
        is_roof = rows[:, IS_ROOF_COLUMN] > 0
        return trace_roof_parts(rows[is_roof, :3], rows[~is_roof, :3], np.array(key) * grid.cell_size)

    halos = grid.compute_cells(store_halo, grid.target_keys)
    return grid.map_cells(trace_cell, progress)


def _extract_block_spans(grid: Grid, block: CellKey) -> tuple[list[ConductorSpan], np.ndarray]:
    """Return the spans whose origin, the centroid of their points, lies in `block`, and its unfitted wire points."""

    def is_in_block(xyz: np.ndarray) -> np.ndarray:
        return np.all(xyz[..., :2] // (WIRE_BLOCK_CELLS * WIRE_CELL_METERS) == block, axis=-1)

    ranges = [range(index * WIRE_BLOCK_CELLS - 1, (index + 1) * WIRE_BLOCK_CELLS + 1) for index in block]
    parts = [grid.get_rows(key) + np.append(key, 0) * WIRE_CELL_METERS for key in product(*ranges) if key in grid.cells]
    spans, unfitted_xyz = extract_spans(np.concatenate(parts).round(4))  # rounding makes buffers' copies equal
    return [span for span in spans if is_in_block(span.curve.origin)], unfitted_xyz[is_in_block(unfitted_xyz)]


def _create_span_layer(spans: list[ConductorSpan], clearances: np.ndarray) -> VectorLayer:
    attributes = {
        "span_id": np.arange(1, len(spans) + 1),
        "span_m": _round_values([span.curve.length for span in spans]),
        "sag_m": _round_values([span.curve.sag for span in spans]),
        **{f"{kind.name.lower()}_clearance_m": _round_values(clearances[:, kind]) for kind in Obstacle},
        "catenary_constant_m": _round_values([1 / span.curve.curvature for span in spans]),
        "support_count": np.array([span.support_count for span in spans], np.int64),
        "point_count": np.array([span.point_count for span in spans], np.int64),
        "rms_m": _round_values([span.rms_residual for span in spans]),
    }
    lines = [shapely.LineString(span.curve.sample_points(VERTEX_SPACING_METERS)) for span in spans]
    return VectorLayer("wires", "LineString Z", lines, attributes)


def _create_encroachment_layer(vegetation: Encroachments) -> VectorLayer:
    attributes = {"span_id": vegetation.span_indices + 1, "distance_m": _round_values(vegetation.distances)}
    return VectorLayer("encroachments", "Point Z", shapely.points(vegetation.xyz), attributes)


def _round_values(values: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array(values, float).round(DECIMALS)
