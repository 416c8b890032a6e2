"""The cells of lowest confidence as table rows and as GeoJSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyproj

from lidarseg.core.redaction import redact_path
from lidarseg.evaluation.locations import describe_location
from lidarseg.evaluation.uncertainty import UNCERTAIN_CELL_SIZE_METERS, UncertainCell
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.vector_layers import convert_xy_from_meters
from lidarseg.report.directory import REVIEW_FILE_NAMES

WGS84_EPSG_CODE = 4326
# A closed ring, counterclockwise as RFC 7946 requires: shape (5, 2), in meters from the cell's center.
RING_OFFSETS = UNCERTAIN_CELL_SIZE_METERS / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
# Without this member, QGIS would read the coordinates of a cloud that has no CRS as degrees.
LOCAL_CRS = {"type": "name", "properties": {"name": 'LOCAL_CS["The coordinates of the point cloud",UNIT["unit",1]]'}}


def describe_cell(cell: UncertainCell) -> dict[str, Any]:
    return {
        "file": redact_path(cell.file),
        **describe_location(cell.coordinate_system, cell.x, cell.y),
        "points": cell.point_count,
        "confidence": round(cell.mean_confidence, 1),
        "unsure": round(cell.low_confidence_fraction, 3),
    }


def format_review_layers(cells: Sequence[UncertainCell]) -> dict[str, str]:
    """Return GeoJSON text by file name. Cells with a CRS are in WGS 84, so that those without need another layer."""
    geographic_features, local_features = [], []
    get_transformer = cache(_create_wgs84_transformer)
    for rank, cell in enumerate(cells, 1):
        ring = convert_xy_from_meters(np.add(RING_OFFSETS, (cell.x, cell.y)), cell.coordinate_system)
        transformer = get_transformer(cell.coordinate_system)
        geographic_ring = np.transpose(transformer.transform(*ring.T) if transformer else np.nan)
        properties = {"rank": rank} | describe_cell(cell)
        if np.isfinite(geographic_ring).all():
            geographic_features.append(_create_feature(geographic_ring, properties))
        else:
            local_features.append(_create_feature(ring, properties))
    layers: list[dict[str, Any]] = [{"features": geographic_features}, {"crs": LOCAL_CRS, "features": local_features}]
    layers = [layer for layer in layers if layer["features"]]
    return {name: json.dumps({"type": "FeatureCollection", **layer}) for name, layer in zip(REVIEW_FILE_NAMES, layers)}


def _create_feature(ring: np.ndarray, properties: dict[str, Any]) -> dict[str, Any]:
    geometry = {"type": "Polygon", "coordinates": [ring.round(8).tolist()]}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def _create_wgs84_transformer(coordinate_system: CoordinateSystem) -> pyproj.Transformer | None:
    if coordinate_system.crs is not None:
        with suppress(pyproj.exceptions.ProjError):  # an engineering CRS has no transformation
            horizontal_crs = pyproj.CRS(coordinate_system.to_wkt()).to_2d()
            return pyproj.Transformer.from_crs(horizontal_crs, WGS84_EPSG_CODE, always_xy=True)
    return None
