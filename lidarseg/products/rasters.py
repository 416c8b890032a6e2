"""The raster products: which points each one needs, and how it turns them into pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.io.cloud import Cloud
from lidarseg.io.geotiff import BandFormat
from lidarseg.io.units import DEGREES, METERS_PER_UNIT
from lidarseg.products.pixels import PixelWindow, fill_by_copy, fill_by_mean, fill_holes, remove_pits
from lidarseg.schema.class_colors import assign_class_colors
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import (
    HIGH_VEGETATION,
    LOW_VEGETATION,
    MAX_CLASS_CODE,
    MEDIUM_VEGETATION,
    NEVER_CLASSIFIED,
    UNCLASSIFIED,
    WIRE,
    WIRE_CONNECTOR,
    WIRE_GUARD,
)
from lidarseg.schema.features import FUSED_FIELDS
from lidarseg.terrain.cell import TerrainCell
from lidarseg.terrain.classes import get_terrain_codes, match_codes

NO_DATA = -9999.0
VEGETATION_CODES = (LOW_VEGETATION, MEDIUM_VEGETATION, HIGH_VEGETATION)
WIRE_CODES = (WIRE_GUARD, WIRE, WIRE_CONNECTOR)
UNCLASSIFIED_CODES = {NEVER_CLASSIFIED, UNCLASSIFIED}
MIN_UNCLASSIFIED_TILE_POINTS = 10_000  # a smaller tile may be a sliver that happens to hold no ground
NOT_VEGETATION_Z = -1e6  # meters; marks a return that shows its pixel was scanned, and loses to any vegetation
UNIT_NAMES = {"m": "metre", "ft": "foot", "us-ft": "US survey foot"}  # as in the EPSG registry
NORMALIZED_DIFFERENCES = (("nir", "mir"), ("nir", "green"), ("mir", "green"))
CLASSIFY_ADVICE = "classify it first with 'lidarseg predict'"


@dataclass(frozen=True)
class PixelSamples:
    """The highest selected point of each bin in a window. A pixel has `bins_per_pixel` squared bins."""

    window: PixelWindow
    pixel_indices: np.ndarray  # into the flattened window, shape (point_count,)
    xyz: np.ndarray  # meters, shape (3, point_count)
    values: np.ndarray  # shape (value_count, point_count)

    def compute_maximum(self, values: np.ndarray) -> np.ndarray:
        """Return the greatest of the points' `values` in each pixel, or NaN."""
        maxima = np.full(math.prod(self.window.shape), np.nan)
        np.fmax.at(maxima, self.pixel_indices, values)
        return maxima.reshape(self.window.shape)

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of the points' `values` in each pixel, ignoring NaN, or NaN."""
        is_known = ~np.isnan(values)
        indices, size = self.pixel_indices[is_known], math.prod(self.window.shape)
        with np.errstate(invalid="ignore"):
            means = np.bincount(indices, values[is_known], size) / np.bincount(indices, minlength=size)
        return means.reshape(self.window.shape)


@dataclass(frozen=True)
class RasterProduct(ABC):
    """A kind of raster, with the user's options.

    Args:
        resolution: The pixel size in meters.
        terrain_codes: The terrain classes; empty for those of `get_terrain_codes`.
        vegetation_codes: The classes of a CHM; empty for 3 to 5, unless they are terrain.
    """

    resolution: float = 1.0
    terrain_codes: tuple[int, ...] = ()
    vegetation_codes: tuple[int, ...] = ()

    name: ClassVar[str]
    is_elevation: ClassVar[bool] = True  # it uses the terrain, and its pixels are lengths in the unit of Z
    needs_terrain: ClassVar[bool] = False  # it is refused without terrain points
    extra_fields: ClassVar[tuple[str, ...]] = ()  # to decode, besides coordinates and classes
    value_count: ClassVar[int] = 0  # of each selected point

    @property
    def bins_per_pixel(self) -> int:
        return 1

    def validate_header(self, cloud: Cloud) -> None:
        """Raise `FileError` if the header of `cloud` shows that it cannot give this product."""
        if cloud.coordinate_system.horizontal == DEGREES:
            raise FileError(cloud.name, "is in degrees, and a raster needs lengths; use 'lidarseg run reproject' first")

    def validate_tile(self, cloud: Cloud, tile_codes: Collection[int]) -> None:
        """Raise `FileError` if `cloud` is an unclassified tile, whose terrain would be invented from its neighbors."""
        is_unclassified = set(tile_codes) <= UNCLASSIFIED_CODES and cloud.point_count >= MIN_UNCLASSIFIED_TILE_POINTS
        if self.needs_terrain and is_unclassified:
            self._require_terrain(cloud, tile_codes)

    def validate_classes(self, cloud: Cloud, present_codes: Collection[int]) -> None:
        """Raise `FileError` if `present_codes`, the classes in the survey of `cloud`, lack one that is needed."""
        if self.needs_terrain:
            self._require_terrain(cloud, present_codes)

    def select_points(
        self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Sequence[np.ndarray]] | None:
        """Return the coordinates, the mask and the values of the points to sample; None if the terrain suffices."""
        return None

    @abstractmethod
    def render_pixels(self, samples: PixelSamples, terrain: TerrainCell) -> np.ndarray:
        """Return the bands over `samples.window`, shape (band_count, height, width). NaN is no data; lengths are m."""

    def describe_bands(self, cloud: Cloud, present_codes: Collection[int]) -> BandFormat:
        """Return the format of the output for `cloud`, whose survey has the classes `present_codes`."""
        meters = cloud.coordinate_system.vertical
        names = [name for unit, name in UNIT_NAMES.items() if math.isclose(METERS_PER_UNIT[unit], meters)]
        return BandFormat((self.name,), "float32", NO_DATA, names[0] if names else f"{meters:g} m")

    def _require_terrain(self, cloud: Cloud, present_codes: Collection[int]) -> None:
        codes = get_terrain_codes(cloud, self.terrain_codes)
        if not set(codes) & set(present_codes):
            raise FileError(cloud.name, f"has no terrain points (class {_join_codes(codes)}); {CLASSIFY_ADVICE}")


class TerrainRaster(RasterProduct):
    """DTM: the TIN of the terrain at each pixel center."""

    name = "dtm"
    needs_terrain = True

    def render_pixels(self, samples: PixelSamples, terrain: TerrainCell) -> np.ndarray:
        return _fill_with_terrain(np.full(samples.window.shape, np.nan), samples.window, terrain)[None]


class SurfaceRaster(RasterProduct):
    """DSM: the highest point that is not a wire. Wide areas without returns, such as water, take the terrain."""

    name = "dsm"

    def select_points(
        self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Sequence[np.ndarray]]:
        wire_codes = () if cloud.layout.provenance.get("own_codes") else WIRE_CODES
        return xyz, ~match_codes(cloud.get_field_values(records, "classification"), wire_codes), ()

    def render_pixels(self, samples: PixelSamples, terrain: TerrainCell) -> np.ndarray:
        highest = samples.compute_maximum(samples.xyz[2])
        in_footprint = terrain.get_footprint_mask(*samples.window.compute_centers())
        surface = np.where(in_footprint, fill_by_mean(highest, self.resolution), highest)
        return _fill_with_terrain(surface, samples.window, terrain)[None]


class CanopyRaster(RasterProduct):
    """CHM: the greatest height of vegetation above the terrain, without pits, and 0 where there is none."""

    name = "chm"
    needs_terrain = True

    @property
    def bins_per_pixel(self) -> int:
        """On a slope, the highest point of a large pixel need not be the highest above the terrain."""
        return math.ceil(self.resolution)

    def _get_vegetation_codes(self, cloud: Cloud) -> Sequence[int]:
        terrain_codes = get_terrain_codes(cloud, self.terrain_codes)
        return self.vegetation_codes or [code for code in VEGETATION_CODES if code not in terrain_codes]

    def validate_classes(self, cloud: Cloud, present_codes: Collection[int]) -> None:
        super().validate_classes(cloud, present_codes)
        codes = self._get_vegetation_codes(cloud)
        known_codes = {*present_codes, *(definition.code for definition in cloud.classes), *self.vegetation_codes}
        if not known_codes & set(codes):
            advice = f"{CLASSIFY_ADVICE}, or name the vegetation with --classes"
            raise FileError(cloud.name, f"has no vegetation points (class {_join_codes(codes)}); {advice}")

    def select_points(
        self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Sequence[np.ndarray]]:
        classification = cloud.get_field_values(records, "classification")
        z = np.where(match_codes(classification, self._get_vegetation_codes(cloud)), xyz[2], NOT_VEGETATION_Z)
        return np.vstack([xyz[:2], z]), np.ones(len(records), bool), ()

    def render_pixels(self, samples: PixelSamples, terrain: TerrainCell) -> np.ndarray:
        is_vegetation = samples.xyz[2] != NOT_VEGETATION_Z
        x, y, z = samples.xyz[:, is_vegetation]
        heights = np.zeros(len(is_vegetation))
        heights[is_vegetation] = np.maximum(z - terrain.interpolate_elevations(x, y), 0)
        highest = samples.compute_maximum(heights)
        canopy = remove_pits(np.nan_to_num(fill_by_mean(highest, self.resolution)), self.resolution)
        has_data = terrain.get_footprint_mask(*samples.window.compute_centers()) | ~np.isnan(highest)
        return np.where(has_data, canopy, np.nan)[None]


class LandCoverRaster(RasterProduct):
    """The class of each pixel's highest labelled point, with a color table and the class names."""

    name = "landcover"
    is_elevation = False
    value_count = 1

    @staticmethod
    def _get_no_data_code(cloud: Cloud) -> int:
        """In a table's own labels, 0 is a class."""
        return MAX_CLASS_CODE if cloud.layout.provenance.get("own_codes") else NEVER_CLASSIFIED

    def _get_unlabeled_codes(self, cloud: Cloud) -> list[int]:
        return [self._get_no_data_code(cloud), *cloud.reserved_codes]

    def validate_classes(self, cloud: Cloud, present_codes: Collection[int]) -> None:
        if not set(present_codes) - set(self._get_unlabeled_codes(cloud)):
            raise FileError(cloud.name, f"has no classes; {CLASSIFY_ADVICE}")

    def select_points(
        self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Sequence[np.ndarray]]:
        classification = cloud.get_field_values(records, "classification")
        return xyz, ~match_codes(classification, self._get_unlabeled_codes(cloud)), [classification]

    def render_pixels(self, samples: PixelSamples, terrain: TerrainCell) -> np.ndarray:
        return fill_by_copy(samples.compute_maximum(samples.values[0]), self.resolution)[None]

    def describe_bands(self, cloud: Cloud, present_codes: Collection[int]) -> BandFormat:
        codes = set(present_codes) - set(self._get_unlabeled_codes(cloud))
        definitions = {code: ClassDefinition.from_standard_code(code) for code in codes}
        definitions |= {definition.code: definition for definition in cloud.classes}
        colors = assign_class_colors(sorted(definitions))
        tags = {f"CLASS_{code}": definitions[code].name for code in sorted(definitions)}
        return BandFormat((self.name,), "uint8", self._get_no_data_code(cloud), colors=colors, tags=tags)


class BandsRaster(RasterProduct):
    """The three intensities of a fused cloud as seen from above, and their normalized differences."""

    name = "bands"
    is_elevation = False
    extra_fields = FUSED_FIELDS
    value_count = len(FUSED_FIELDS)

    @property
    def bins_per_pixel(self) -> int:
        """The mean of several top points is less noisy than one, and leaves out the ground under a crown."""
        return max(2, math.ceil(self.resolution))

    def validate_header(self, cloud: Cloud) -> None:
        super().validate_header(cloud)
        if missing := [name for name in FUSED_FIELDS if not cloud.layout.find_field(name)]:
            raise FileError(cloud.name, f"lacks {', '.join(missing)}; fuse its channels first with 'lidarseg fuse'")

    def select_points(
        self, cloud: Cloud, records: np.ndarray, xyz: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Sequence[np.ndarray]]:
        return xyz, np.ones(len(records), bool), [cloud.get_field_values(records, name) for name in FUSED_FIELDS]

    def render_pixels(self, samples: PixelSamples, terrain: TerrainCell) -> np.ndarray:
        bands = {
            name: fill_holes(samples.compute_mean(values), self.resolution)
            for name, values in zip(FUSED_FIELDS, samples.values)
        }
        pairs = [
            (bands[f"intensity_{first}"], bands[f"intensity_{second}"]) for first, second in NORMALIZED_DIFFERENCES
        ]
        with np.errstate(invalid="ignore", divide="ignore"):
            differences = [(first - second) / (first + second) for first, second in pairs]
        return np.stack([*bands.values(), *differences])

    def describe_bands(self, cloud: Cloud, present_codes: Collection[int]) -> BandFormat:
        difference_names = [f"nd_{first}_{second}" for first, second in NORMALIZED_DIFFERENCES]
        return BandFormat((*FUSED_FIELDS, *difference_names), "float32", NO_DATA)


RASTER_PRODUCTS: dict[str, type[RasterProduct]] = {
    "dtm": TerrainRaster,
    "dsm": SurfaceRaster,
    "chm": CanopyRaster,
    "landcover": LandCoverRaster,
    "bands": BandsRaster,
}


def _fill_with_terrain(elevations: np.ndarray, window: PixelWindow, terrain: TerrainCell) -> np.ndarray:
    """Set the NaN pixels of `elevations` inside the footprint to the terrain, in place, and return the array."""
    x, y = window.compute_centers()
    is_missing = np.isnan(elevations) & terrain.get_footprint_mask(x, y)
    elevations[is_missing] = terrain.interpolate_elevations(x[is_missing], y[is_missing])
    return elevations


def _join_codes(codes: Sequence[int]) -> str:
    return ", ".join(map(str, codes))
