"""`findings.gpkg`: findings as polygons in their clouds' CRS."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lidarseg.evaluation.findings.records import Finding
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.vector_layers import VectorLayer, convert_to_file_coordinates, write_vector_layers

LAYER_NAME = "findings"
COMMON_FIELDS = {"rank": int, "kind": str, "delivered_class": int, "suggested_class": int, "point_count": int}


def encode_findings_layer(
    findings: Sequence[Finding],
    rows: Sequence[Mapping[str, Any]],
    extra_fields: Mapping[str, type],
    default_system: CoordinateSystem,
) -> bytes:
    """Return a GeoPackage of `findings`. `rows` hold their `COMMON_FIELDS` and `extra_fields`, with None for null.

    Each further CRS gets a layer `findings_2`, `findings_3` and so on. An empty layer has the CRS `default_system`.
    """
    groups: list[tuple[CoordinateSystem, list[int]]] = []
    for index, finding in enumerate(findings):
        for coordinate_system, indices in groups:
            if coordinate_system is finding.coordinate_system or coordinate_system.shares_coordinates(
                finding.coordinate_system
            ):
                indices.append(index)
                break
        else:
            groups.append((finding.coordinate_system, [index]))

    layers = []
    for number, (coordinate_system, indices) in enumerate(groups or [(default_system, [])], 1):
        polygons = [
            convert_to_file_coordinates([findings[index].polygon], findings[index].coordinate_system)[0]
            for index in indices
        ]
        attributes = {
            name: _create_column([rows[index][name] for index in indices], field_type)
            for name, field_type in (COMMON_FIELDS | dict(extra_fields)).items()
        }
        name = LAYER_NAME if number == 1 else f"{LAYER_NAME}_{number}"
        layers.append(VectorLayer(name, "MultiPolygon", polygons, attributes, coordinate_system.to_wkt()))
    with CloudStore() as scratch:
        path = scratch.create_scratch_path(".gpkg")
        write_vector_layers(path, layers, layers[0].crs_wkt or "")
        return path.read_bytes()


def _create_column(values: Sequence[Any], field_type: type) -> np.ndarray:
    if field_type is int:
        return np.ma.array([value or 0 for value in values], np.int64, mask=[value is None for value in values])
    return np.array(values, object if field_type is str else float)
