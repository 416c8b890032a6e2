"""What all label layers share: their options, their features' classes, and the way they are sampled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import pyproj

from lidarseg.core.errors import FileError, LidarsegError, UsageError
from lidarseg.core.patterns import Source
from lidarseg.core.progress import logger
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.vector_layers import convert_xy_from_meters, convert_xy_to_meters, get_horizontal_crs
from lidarseg.labels.class_values import UNLABELED, list_class_names, normalize_value, parse_class, read_lookup_table
from lidarseg.labels.strata import Stratum, select_stratum
from lidarseg.schema.class_map import ClassMap

NO_FEATURE = -1
MAX_BUFFER_METERS = 1000.0
MAX_LISTED_VALUES = 10
BOUNDS_EDGE_SAMPLES = 21


@dataclass(frozen=True)
class LabelLayer:
    """A vector or raster file, and how to read it. Options that are None take the value given to `label`."""

    path: Source  # "FILE:NAME" selects one layer of a file
    field: str | None = None  # the attribute with the classes, or a raster's band number
    class_code: int | str | None = None  # one class, by code or name, for all features
    buffer: float | None = None  # meters around lines and points
    lookup: Source | None = None
    stratum: str | None = None


@dataclass(frozen=True)
class LabelFeature:
    """One feature of a vector layer, or one value of a raster."""

    identifier: int | float  # the FID, or the pixel value
    code: int
    stratum: Stratum


@dataclass(frozen=True)
class CloudExtent:
    """Where an input's points lie."""

    coordinate_system: CoordinateSystem
    bounds: np.ndarray  # min X, min Y, max X, max Y, in the meters of `Cloud.get_xyz_meters`

    def transform_bounds(self, layer_crs_wkt: str, margin: float = 0.0) -> np.ndarray:
        """Return the bounds, widened by `margin` meters, in a layer's coordinates; NaN outside its CRS's domain."""
        x, y = (
            np.linspace(low - margin, high + margin, BOUNDS_EDGE_SAMPLES) for low, high in self.bounds.reshape(2, 2).T
        )
        grid = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        xy = LayerTransform(self.coordinate_system, layer_crs_wkt).to_layer(grid)
        return np.concatenate([xy.min(axis=0), xy.max(axis=0)]) if np.isfinite(xy).all() else np.full(4, np.nan)


class LabelSource(Protocol):
    """A layer that has been read and validated."""

    name: str
    features: list[LabelFeature]
    digest: str  # changes whenever the labels could

    def covers_extent(self, extent: CloudExtent) -> bool:
        """Return whether a feature may lie within `extent`."""

    def describe_extent(self) -> str:
        """Return the layer's bounds and CRS, for a message."""

    def sample_features(
        self, xy: np.ndarray, coordinate_system: CoordinateSystem, is_eligible: Mapping[Stratum, np.ndarray]
    ) -> np.ndarray:
        """Return for each of `xy`, shape (n, 2) in meters, the index of the last feature that labels it.

        A feature labels the points that it covers and that `is_eligible` marks for its stratum. A stratum that is not
        in `is_eligible` labels nothing. Other points get `NO_FEATURE`.
        """


class LayerTransform:
    """Between a cloud's metric coordinates and a layer's. If either has no CRS, they share their coordinates."""

    def __init__(self, coordinate_system: CoordinateSystem, layer_crs_wkt: str) -> None:
        self.coordinate_system = coordinate_system
        cloud_crs_wkt = coordinate_system.to_wkt()
        has_both = bool(cloud_crs_wkt and layer_crs_wkt)
        self.transformer = _create_transformer(cloud_crs_wkt, layer_crs_wkt) if has_both else None

    def to_layer(self, xy: np.ndarray) -> np.ndarray:
        """Convert points, shape (n, 2), from the cloud's meters to the layer's coordinates."""
        xy = convert_xy_from_meters(xy, self.coordinate_system)
        return np.column_stack(self.transformer.transform(*xy.T)) if self.transformer else xy

    def to_meters(self, xy: np.ndarray) -> np.ndarray:
        """Convert points, shape (n, 2), from the layer's coordinates to the cloud's meters."""
        if self.transformer:
            xy = np.column_stack(self.transformer.transform(xy[:, 0], xy[:, 1], direction="INVERSE"))
        return convert_xy_to_meters(xy, self.coordinate_system)


class FeatureClassifier:
    """Gives the features of one layer their class and stratum, according to the layer's options."""

    def __init__(self, layer: LabelLayer, class_map: ClassMap) -> None:
        self.class_map = class_map
        self.class_names = list_class_names(class_map)
        if layer.buffer is not None and not 0 < layer.buffer <= MAX_BUFFER_METERS:
            raise UsageError(f"--buffer must be above 0 and at most {MAX_BUFFER_METERS:g} meters, not {layer.buffer:g}")
        try:
            self.stratum = Stratum(layer.stratum.lower()) if layer.stratum else None
        except ValueError:
            raise UsageError(f"--stratum takes {', '.join(s.value for s in Stratum)}, not '{layer.stratum}'") from None
        try:
            self.fixed_code = None if layer.class_code is None else parse_class(layer.class_code, self.class_names)
        except LidarsegError as error:
            raise UsageError(f"--class: {error}") from None
        self.lookup = read_lookup_table(Path(layer.lookup), self.class_names) if layer.lookup else None

    def classify_features(
        self, layer_name: str, identifiers: Sequence[int | float], values: Sequence[object]
    ) -> list[LabelFeature]:
        """Return a feature for each identifier. One whose value is empty or not in the lookup table gets class 0."""
        codes = {value: self._find_code(layer_name, value) for value in dict.fromkeys(values)}
        if unmapped := [normalize_value(value) or "(empty)" for value, code in codes.items() if code is None]:
            logger.warning(f"{layer_name}: these values have no class and label nothing: {_join_values(unmapped)}")
        used_codes = sorted({code for code in codes.values() if code})
        foreign = [
            code for code in used_codes if not self.class_map.defines_class(self.class_map.map_predicted_code(code))
        ]
        if self.class_map.classes and foreign:
            logger.warning(
                f"{layer_name}: the codes {_join_values(foreign)} are not in --classes; "
                "if the layer's values are not LAS classes, give --lookup"
            )
        strata = {code: self.stratum or select_stratum(code, self.class_map) for code in (UNLABELED, *used_codes)}
        feature_codes = [codes[value] or UNLABELED for value in values]
        return [LabelFeature(identifier, code, strata[code]) for identifier, code in zip(identifiers, feature_codes)]

    def _find_code(self, layer_name: str, value: object) -> int | None:
        if self.fixed_code is not None:
            return self.fixed_code
        key = normalize_value(value)
        if self.lookup:  # a number that the table omits belongs to the layer's own legend, and is no LAS code
            code = self.lookup.find_code(value)
            return self.class_names.get(key) if code is None else code
        try:
            return parse_class(value, self.class_names) if key else None
        except LidarsegError as error:
            raise FileError(layer_name, f"{error} (--lookup maps other values)") from None


def describe_bounds(bounds: Sequence[float] | np.ndarray, crs_wkt: str) -> str:
    """Return bounds (min X, min Y, max X, max Y) and their CRS as text."""
    decimals = 5 if np.abs(bounds).max() <= 360 else 0
    min_x, min_y, max_x, max_y = (f"{value:.{decimals}f}" for value in bounds)
    return f"x {min_x} to {max_x}, y {min_y} to {max_y} ({get_horizontal_crs(crs_wkt).name if crs_wkt else 'no CRS'})"


def _join_values(values: Iterable[object]) -> str:
    texts = list(dict.fromkeys(map(str, values)))
    return ", ".join(texts[:MAX_LISTED_VALUES] + (["..."] if len(texts) > MAX_LISTED_VALUES else []))


@cache
def _create_transformer(cloud_crs_wkt: str, layer_crs_wkt: str) -> pyproj.Transformer | None:
    """Return None where no reprojection is needed, or a local engineering CRS allows none."""
    cloud_crs, layer_crs = get_horizontal_crs(cloud_crs_wkt), get_horizontal_crs(layer_crs_wkt)
    if cloud_crs.is_engineering or layer_crs.is_engineering or cloud_crs.equals(layer_crs, ignore_axis_order=True):
        return None
    try:
        return pyproj.Transformer.from_crs(cloud_crs, layer_crs, always_xy=True)
    except pyproj.exceptions.ProjError:
        raise LidarsegError(f"cannot be reprojected from '{layer_crs.name}' to '{cloud_crs.name}'") from None
