"""The GIS layers that a user would have of a simulated survey: samples, footprints, center lines and land cover."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio.features
import shapely
from rasterio.transform import Affine
from scipy.ndimage import minimum_filter

from lidarseg.io.atomic import atomic_output_path
from lidarseg.io.geotiff import BandFormat, Georeference, RasterBlock, write_cog
from lidarseg.io.outputs import validate_output_paths
from lidarseg.io.vector_layers import VectorLayer, write_vector_layers
from lidarseg.schema.class_colors import assign_class_colors
from lidarseg.simulation.landscape import BUILDING, GRASS, PIXEL_METERS, ROAD, SOIL, TREE, Landscape

LAYER_FILE_NAMES = ("samples.gpkg", "footprints.gpkg", "centerlines.gpkg", "landcover.tif")
SAMPLE_CLASS_NAMES = {ROAD: "Road", GRASS: "Grass", SOIL: "Soil"}
SAMPLE_SIDE_METERS = 4
FOOTPRINT_TOLERANCE_METERS = 0.3
LAND_COVER_PIXEL_METERS = 1
LAND_COVER_NO_DATA = 0


@dataclass(frozen=True)
class AreaLayers:
    """The features of one area, in the survey's CRS."""

    origin: np.ndarray  # the southwest corner (x, y)
    samples: list[tuple[shapely.Polygon, str]]  # each with its class name
    footprints: list[shapely.Polygon]
    center_lines: list[tuple[shapely.LineString, float]]  # each with the road's width in meters
    land_cover: np.ndarray  # LAS class codes as seen from above, indexed [x, y]


class LayerWriter:
    """Collects the features of all areas, and writes them as the files of `LAYER_FILE_NAMES` in `directory`."""

    def __init__(self, directory: Path, sample_count: int, area_count: int, overwrite: bool) -> None:
        """Refuse files that exist, unless `overwrite`. `sample_count` is the total of all areas."""
        validate_output_paths([directory / name for name in LAYER_FILE_NAMES], [], overwrite, (".gpkg", ".tif"))
        self.directory, self._overwrite = directory, overwrite
        self._sample_count, self._area_count = sample_count, area_count
        self._areas: dict[int, AreaLayers] = {}

    def add_area(self, area_index: int, landscape: Landscape, origin: np.ndarray) -> None:
        """Add a landscape whose southwest corner is `origin` (x, y). Classes and areas share the samples equally."""
        codes = list(SAMPLE_CLASS_NAMES)
        sample_codes = [
            codes[index % len(codes)]
            for index in range(self._sample_count)
            if index // len(codes) % self._area_count == area_index
        ]
        self._areas[area_index] = _extract_layers(landscape, origin, sample_codes)

    def write_files(self, crs_wkt: str) -> None:
        areas = [self._areas[index] for index in sorted(self._areas)]
        *vector_paths, raster_path = (self.directory / name for name in LAYER_FILE_NAMES)
        self.directory.mkdir(exist_ok=True)
        for path, layer in zip(vector_paths, _build_vector_layers(areas)):
            write_vector_layers(path, [layer], crs_wkt, overwrite=self._overwrite)
        with atomic_output_path(raster_path, overwrite=self._overwrite) as draft_path:
            _write_land_cover(draft_path, areas, crs_wkt)


def _extract_layers(landscape: Landscape, origin: np.ndarray, sample_codes: Sequence[int]) -> AreaLayers:
    """Return the layers of `landscape`, whose southwest corner is `origin` (x, y), with a sample for each code."""
    visible_class = np.where(landscape.solid_class == BUILDING, BUILDING, landscape.terrain_class)
    visible_class[landscape.leaf_density > 0] = TREE
    step = round(LAND_COVER_PIXEL_METERS / PIXEL_METERS)
    return AreaLayers(
        origin=origin,
        samples=_draw_samples(visible_class, origin, sample_codes, landscape.rng),
        footprints=_trace_footprints(landscape, origin),
        center_lines=_clip_center_lines(landscape, origin),
        land_cover=visible_class[step // 2 :: step, step // 2 :: step].astype(np.uint8),
    )


def _draw_samples(
    visible_class: np.ndarray, origin: np.ndarray, codes: Sequence[int], rng: np.random.Generator
) -> list[tuple[shapely.Polygon, str]]:
    """Return disjoint random squares that each lie wholly on one class. A class with no room left gets no more."""
    side = round(SAMPLE_SIDE_METERS / PIXEL_METERS)
    is_candidate = {code: minimum_filter(visible_class == code, side, mode="constant") for code in set(codes)}
    samples = []
    for code in codes:
        candidates = np.argwhere(is_candidate[code])
        if not len(candidates):
            continue
        pixel = candidates[rng.integers(len(candidates))]
        is_candidate[code][tuple(slice(max(index - side, 0), index + side + 1) for index in pixel)] = False
        center = origin + pixel * PIXEL_METERS
        square = shapely.box(*(center - SAMPLE_SIDE_METERS / 2), *(center + SAMPLE_SIDE_METERS / 2))
        samples.append((square, SAMPLE_CLASS_NAMES[code]))
    return samples


def _trace_footprints(landscape: Landscape, origin: np.ndarray) -> list[shapely.Polygon]:
    is_roof = (landscape.solid_class == BUILDING).T
    transform = Affine(PIXEL_METERS, 0, origin[0], 0, PIXEL_METERS, origin[1])
    outlines = rasterio.features.shapes(is_roof.astype(np.uint8), is_roof, transform=transform)
    return [shapely.geometry.shape(outline).simplify(FOOTPRINT_TOLERANCE_METERS) for outline, _ in outlines]


def _clip_center_lines(landscape: Landscape, origin: np.ndarray) -> list[tuple[shapely.LineString, float]]:
    extent = shapely.box(*origin, *(origin + landscape.size))
    return [
        (part, round(width, 1))
        for vertices, width in landscape.center_lines
        for part in shapely.get_parts(shapely.LineString(origin + vertices).intersection(extent))
        if part.length > 0
    ]


def _build_vector_layers(areas: Sequence[AreaLayers]) -> list[VectorLayer]:
    samples = [sample for area in areas for sample in area.samples]
    footprints = [footprint for area in areas for footprint in area.footprints]
    center_lines = [line for area in areas for line in area.center_lines]
    line_attributes: dict[str, list] = {
        "class": ["Road"] * len(center_lines),
        "width_m": [width for _, width in center_lines],
    }
    return [
        VectorLayer("samples", "Polygon", [square for square, _ in samples], {"class": [name for _, name in samples]}),
        VectorLayer("footprints", "Polygon", footprints, {"class": ["Building"] * len(footprints)}),
        VectorLayer("centerlines", "LineString", [line for line, _ in center_lines], line_attributes),
    ]


def _write_land_cover(path: Path, areas: Sequence[AreaLayers], crs_wkt: str) -> None:
    side = len(areas[0].land_cover)
    origins = np.array([area.origin for area in areas])
    west, north = origins[:, 0].min(), origins[:, 1].max() + side * LAND_COVER_PIXEL_METERS
    columns = np.rint((origins[:, 0] - west) / LAND_COVER_PIXEL_METERS).astype(int).tolist()
    rows = np.rint((origins[:, 1].max() - origins[:, 1]) / LAND_COVER_PIXEL_METERS).astype(int).tolist()
    georeference = Georeference(crs_wkt, west, north, LAND_COVER_PIXEL_METERS, max(columns) + side, max(rows) + side)
    north_up_pixels = (np.rot90(area.land_cover)[None] for area in areas)
    colors = assign_class_colors((ROAD, GRASS, SOIL, TREE, BUILDING))
    bands = BandFormat(("class",), "uint8", LAND_COVER_NO_DATA, colors=colors)
    write_cog(path, georeference, bands, map(RasterBlock, north_up_pixels, columns, rows))
