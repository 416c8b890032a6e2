"""Labels from the polygons, lines and points of a vector layer."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import pyogrio.raw
import shapely

from lidarseg.core.errors import FileError, format_suggestion
from lidarseg.core.progress import logger
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.vector_layers import get_horizontal_crs
from lidarseg.labels.layers import (
    NO_FEATURE,
    CloudExtent,
    FeatureClassifier,
    LabelFeature,
    LabelLayer,
    LayerTransform,
    describe_bounds,
)
from lidarseg.labels.strata import Stratum

DEFAULT_FIELD = "class"
POLYGON_DIMENSION = 2
MAX_LONGITUDE_DEGREES = 360
TABLE_SUFFIXES = (".csv", ".tsv")
TEXT_DRIVERS = ("CSV", "GeoJSON")
CSV_OPEN_OPTIONS = {
    "GEOM_POSSIBLE_NAMES": "wkt,geometry,geom",
    "X_POSSIBLE_NAMES": "x,easting,lon,longitude",
    "Y_POSSIBLE_NAMES": "y,northing,lat,latitude",
}


@dataclass(eq=False)
class VectorLabelSource:
    """The features of one layer that lie near the inputs. See `LabelSource` for the methods."""

    name: str
    features: list[LabelFeature]
    digest: str
    parts: np.ndarray  # single geometries in the layer's coordinates, in the order of their features
    part_feature_indices: np.ndarray
    crs_wkt: str
    buffer: float
    layer_bounds: Sequence[float]

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.parts)

    def covers_extent(self, extent: CloudExtent) -> bool:
        return len(self._query_parts(extent)) > 0

    def describe_extent(self) -> str:
        return describe_bounds(self.layer_bounds, self.crs_wkt)

    def sample_features(
        self, xy: np.ndarray, coordinate_system: CoordinateSystem, is_eligible: Mapping[Stratum, np.ndarray]
    ) -> np.ndarray:
        result = np.full(len(xy), NO_FEATURE, np.int32)
        part_indices = self._query_parts(CloudExtent(coordinate_system, np.concatenate([xy.min(0), xy.max(0)])))
        if not len(part_indices):
            return result
        regions = shapely.transform(self.parts[part_indices], LayerTransform(coordinate_system, self.crs_wkt).to_meters)
        needs_buffer = shapely.get_dimensions(regions) < POLYGON_DIMENSION
        regions[needs_buffer] = shapely.buffer(regions[needs_buffer], self.buffer)
        shapely.prepare(regions)
        order = np.argsort(xy[:, 0])
        sorted_x, sorted_y = xy[order, 0], xy[order, 1]
        for region, feature_index in zip(regions, self.part_feature_indices[part_indices]):
            feature = self.features[feature_index]
            if not feature.code or feature.stratum not in is_eligible:
                continue
            min_x, min_y, max_x, max_y = region.bounds
            strip = slice(np.searchsorted(sorted_x, min_x), np.searchsorted(sorted_x, max_x, side="right"))
            indices = order[strip][(sorted_y[strip] >= min_y) & (sorted_y[strip] <= max_y)]
            indices = indices[is_eligible[feature.stratum][indices]]
            result[indices[shapely.intersects_xy(region, xy[indices])]] = feature_index
        return result

    def _query_parts(self, extent: CloudExtent) -> np.ndarray:
        bounds = extent.transform_bounds(self.crs_wkt, self.buffer)
        if np.isnan(bounds).any():
            return np.zeros(0, np.int64)
        return np.sort(self._tree.query(shapely.box(*bounds), "intersects"))


def list_vector_layers(path: Path) -> list[str]:
    """Return the names of the layers that have geometry. Raises pyogrio's errors for any other kind of file."""
    if _get_open_options(path):
        return [path.stem]
    return [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]


def read_vector_source(
    path: Path, layer_name: str, name: str, layer: LabelLayer, classifier: FeatureClassifier, extents: list[CloudExtent]
) -> VectorLabelSource | None:
    """Read the features of layer `layer_name` that lie near `extents`. Returns None if the layer has no geometry.

    `name` is what messages call the layer.
    """
    open_options = _get_open_options(path)
    info = pyogrio.read_info(path, layer=layer_name, force_total_bounds=True, **open_options)
    if info["total_bounds"] is None or not info["features"]:
        return None
    crs_wkt = _get_layer_crs(info)
    columns = [] if classifier.fixed_code is not None else [_find_field(name, list(info["fields"]), layer.field)]
    buffer = layer.buffer or 0.0
    all_bounds = np.array([extent.transform_bounds(crs_wkt, buffer) for extent in extents])
    all_bounds = all_bounds[~np.isnan(all_bounds).any(axis=1)]
    bbox = (*all_bounds[:, :2].min(axis=0), *all_bounds[:, 2:].max(axis=0)) if len(all_bounds) else None
    # A filter would hide the features of a text file whose coordinates GDAL could not parse.
    read_bbox = None if info["driver"] in TEXT_DRIVERS else bbox
    _, fids, wkb, field_values = pyogrio.raw.read(
        path, layer=layer_name, columns=columns, bbox=read_bbox, force_2d=True, return_fids=True, **open_options
    )
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    is_readable = np.isfinite(shapely.bounds(geometries)).all(axis=1)
    if not is_readable.all():
        logger.warning(
            f"{name}: {np.sum(~is_readable)} features have no readable geometry and label nothing; "
            f"the first is feature {fids[~is_readable][0]}"
        )
    is_near = (
        is_readable & shapely.intersects(shapely.envelope(geometries), shapely.box(*bbox)) if bbox else is_readable
    )
    order = np.flatnonzero(is_near)[np.argsort(fids[is_near])]  # a spatial index returns features in its own order
    values = [_make_hashable(value) for value in field_values[0][order].tolist()] if columns else [None] * len(order)
    features = classifier.classify_features(name, fids[order].tolist(), values)

    parts, part_feature_indices = _split_geometries(geometries[order])
    has_class = np.array([feature.code > 0 for feature in features], bool)[part_feature_indices]
    if not buffer and np.any(has_class & (shapely.get_dimensions(parts) < POLYGON_DIMENSION)):
        raise FileError(name, "has lines or points; give --buffer METERS, the distance within which they label")
    digest = hashlib.sha256(b"".join([*shapely.to_wkb(parts), repr((features, crs_wkt, buffer)).encode()])).hexdigest()
    return VectorLabelSource(name, features, digest, parts, part_feature_indices, crs_wkt, buffer, info["total_bounds"])


def _get_open_options(path: Path) -> dict[str, Any]:
    return CSV_OPEN_OPTIONS if path.suffix.lower() in TABLE_SUFFIXES else {}


def _get_layer_crs(info: dict[str, Any]) -> str:
    """GDAL reports WGS 84 for GeoJSON that names no CRS, even where the coordinates cannot be degrees."""
    if not info["crs"]:
        return ""
    crs = get_horizontal_crs(info["crs"])
    return "" if crs.is_geographic and np.abs(info["total_bounds"]).max() > MAX_LONGITUDE_DEGREES else crs.to_wkt()


def _find_field(name: str, field_names: list[str], requested: str | None) -> str:
    requested = requested or DEFAULT_FIELD
    matches = [field for field in field_names if field.strip().casefold() == requested.strip().casefold()]
    if not matches:
        hint = f" (--field; {format_suggestion(requested, field_names)})" if field_names else ""
        raise FileError(
            name, f"has no field '{requested}'{hint}; --class after its --layer gives all features one class"
        )
    return requested if requested in matches else matches[0]


def _make_hashable(value: object) -> object:
    """Nulls of a numeric field are NaN, which equals nothing, and list fields are arrays."""
    if isinstance(value, np.ndarray | list):
        return str(value)
    return None if value != value else value


def _split_geometries(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid single parts of `geometries`, and the index of each part's geometry."""
    parts, indices = geometries, np.arange(len(geometries))
    for _ in range(2):  # a collection may hold multi-part geometries
        parts, parent_indices = shapely.get_parts(parts, return_index=True)
        indices = indices[parent_indices]
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid], method="structure", keep_collapsed=False)
    has_coordinates = ~shapely.is_empty(parts)
    return parts[has_coordinates], indices[has_coordinates]
