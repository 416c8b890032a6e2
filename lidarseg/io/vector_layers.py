"""Writing vector layers as GeoPackage or GeoJSON."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# rasterio locates PROJ's data in a conda environment that is not activated, where pyogrio alone prints an error.
import rasterio  # noqa: F401

# isort: split
import numpy as np
import pyogrio.errors
import pyogrio.raw
import pyproj
import shapely

from lidarseg.core.errors import FileError
from lidarseg.core.progress import logger
from lidarseg.io.atomic import atomic_output_path
from lidarseg.io.crs import CoordinateSystem

VECTOR_SUFFIXES = (".gpkg", ".geojson")
GEOPACKAGE_VERSION = "1.3"  # GDAL before 3.7, and so older QGIS, warns about version 1.4


@dataclass(frozen=True)
class VectorLayer:
    """Features of one geometry type. Each attribute has one value per geometry, with NaN or a mask for null."""

    name: str
    geometry_type: str  # as OGR names it: "Polygon", "LineString Z", "Point Z"
    geometries: Sequence[shapely.Geometry] | np.ndarray
    attributes: Mapping[str, Sequence[Any] | np.ndarray]
    crs_wkt: str | None = None  # overrides the CRS of the file


def list_vector_outputs(path: Path, layer_names: Sequence[str]) -> list[Path]:
    """Return the files that `write_vector_layers` writes.

    GeoJSON holds one layer, so each layer after the first goes to `STEM_LAYER.geojson`.
    """
    if not _is_geojson(path):
        return [path]
    return [path, *(path.with_stem(f"{path.stem}_{name}") for name in layer_names[1:])]


def write_vector_layers(path: Path, layers: Sequence[VectorLayer], crs_wkt: str, *, overwrite: bool = False) -> None:
    """Write `layers` atomically to a .gpkg or .geojson `path`. `crs_wkt` is the geometries' CRS, or empty."""
    output_paths = list_vector_outputs(path, [layer.name for layer in layers])
    layers = [replace(layer, crs_wkt=crs_wkt) if layer.crs_wkt is None else layer for layer in layers]
    if _is_geojson(path):
        layers = [_adapt_to_geojson_crs(layer) for layer in layers]
    with ExitStack() as stack:
        draft_paths = [stack.enter_context(atomic_output_path(output, overwrite=overwrite)) for output in output_paths]
        try:
            for index, layer in enumerate(layers):
                _write_layer(draft_paths[index if _is_geojson(path) else 0], layer)
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise FileError(path, f"could not be written: {error}") from None


def convert_to_file_coordinates(
    geometries: Sequence[shapely.Geometry] | np.ndarray, coordinate_system: CoordinateSystem
) -> np.ndarray:
    """Convert geometries from the meters of `Cloud.get_xyz_meters` to the coordinates of the cloud's file."""

    def convert_coordinates(xyz: np.ndarray) -> np.ndarray:
        xy = convert_xy_from_meters(xyz[:, :2], coordinate_system)
        return np.column_stack([xy, xyz[:, 2] / coordinate_system.vertical])

    return shapely.transform(np.array(geometries, object), convert_coordinates, include_z=True)


def convert_xy_from_meters(xy: np.ndarray, coordinate_system: CoordinateSystem) -> np.ndarray:
    """Convert points, shape (n, 2), from the meters of `Cloud.get_xyz_meters` to the coordinates of the file."""
    if coordinate_system.horizontal:
        return xy / coordinate_system.horizontal
    return np.column_stack(_create_utm_projection(coordinate_system)(xy[:, 0], xy[:, 1], inverse=True))


def convert_xy_to_meters(xy: np.ndarray, coordinate_system: CoordinateSystem) -> np.ndarray:
    """The inverse of `convert_xy_from_meters`."""
    if coordinate_system.horizontal:
        return xy * coordinate_system.horizontal
    return np.column_stack(_create_utm_projection(coordinate_system)(xy[:, 0], xy[:, 1]))


def get_horizontal_crs(crs_wkt: str) -> pyproj.CRS:
    """Return the two-dimensional part of a CRS."""
    crs = pyproj.CRS(crs_wkt)
    return crs.sub_crs_list[0] if crs.is_compound else crs.to_2d()


def _create_utm_projection(coordinate_system: CoordinateSystem) -> pyproj.Proj:
    return pyproj.Proj(proj="utm", zone=coordinate_system.utm_zone, ellps="WGS84")


def _is_geojson(path: Path) -> bool:
    return path.suffix.lower() == ".geojson"


def _adapt_to_geojson_crs(layer: VectorLayer) -> VectorLayer:
    """GeoJSON names a CRS only by its EPSG code, and readers assume WGS 84 without one."""
    if not layer.crs_wkt:
        return layer
    crs = get_horizontal_crs(layer.crs_wkt)
    epsg_code = (crs.source_crs or crs).to_epsg() if crs.is_bound else crs.to_epsg()
    if epsg_code:
        return replace(layer, crs_wkt=f"EPSG:{epsg_code}")
    logger.info(f"The CRS '{crs.name}' has no EPSG code, so the GeoJSON is in WGS 84. A .gpkg output keeps the CRS.")
    transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)

    def reproject_coordinates(xyz: np.ndarray) -> np.ndarray:
        return np.column_stack([*transformer.transform(xyz[:, 0], xyz[:, 1]), xyz[:, 2]])

    geometries = shapely.transform(np.array(layer.geometries, object), reproject_coordinates, include_z=True)
    return replace(layer, geometries=geometries, crs_wkt="EPSG:4326")


def _write_layer(path: Path, layer: VectorLayer) -> None:
    columns = [np.asarray(values) for values in layer.attributes.values()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        # WKT 1 omits a northing-first axis order, which GDAL reports. It stores the definition as given.
        warnings.filterwarnings("ignore", "Passed SRS uses .* identification")
        pyogrio.raw.write(
            str(path),
            shapely.to_wkb(np.array(layer.geometries, object)),
            [column.astype(object) if column.dtype.kind == "U" else column for column in columns],
            list(layer.attributes),
            field_mask=[np.ma.getmaskarray(values) for values in layer.attributes.values()],
            layer=layer.name,
            driver="GeoJSON" if _is_geojson(path) else "GPKG",
            geometry_type=layer.geometry_type,
            crs=layer.crs_wkt or None,
            dataset_options={} if _is_geojson(path) else {"VERSION": GEOPACKAGE_VERSION},
        )
