"""The vertical error of the DTM at surveyed checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError
from lidarseg.core.progress import logger
from lidarseg.evaluation.findings.records import Finding, FindingKind
from lidarseg.io.checkpoint_table import CheckpointTable
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.vector_layers import convert_xy_to_meters
from lidarseg.terrain.model import CELL_METERS, TerrainBuilder
from lidarseg.tiling.items import TileItem

BOUNDS_MARGIN_METERS = 2.0  # bridges the gap between the outermost points of adjacent tiles
TERRAIN_CONTEXT_METERS = 100.0
MAX_ERROR_METERS = 0.3  # a checkpoint with a larger error is a finding
SEVERITY_PER_METER = 40.0
MARKER_RADIUS_METERS = 2.0
ERROR_PERCENTILE = 95


@dataclass(frozen=True)
class CheckpointMeasurement:
    index: int  # in the table
    file: str
    coordinate_system: CoordinateSystem
    location: tuple[float, float]  # meters
    error_meters: float  # the DTM's elevation minus the checkpoint's


def locate_checkpoints(table: CheckpointTable, item: TileItem, margin: float = BOUNDS_MARGIN_METERS) -> np.ndarray:
    """Return the indices of the checkpoints within `margin` meters of the scanned bounds of `item`."""
    xy, bounds = convert_xy_to_meters(table.xyz[:2].T, item.cloud.coordinate_system), item.tile.bounds
    return np.flatnonzero(((xy >= bounds[:2] - margin) & (xy <= bounds[2:] + margin)).all(1))


def resolve_axis_order(table: CheckpointTable, items: Sequence[TileItem]) -> CheckpointTable:
    """Return `table` with x first, or raise a `FileError` if none of its checkpoints lies within `items`.

    Surveyors often list the northing first. That is recognized only in a table without a header.
    """
    swapped = replace(table, xyz=table.xyz[[1, 0, 2]])
    count, swapped_count = (sum(len(locate_checkpoints(order, item)) for item in items) for order in (table, swapped))
    if count and swapped_count and not table.has_header:
        raise FileError(table.path, "fits the clouds in both axis orders; add a header such as name,x,y,z")
    if count:
        return table
    if not swapped_count:
        x, y, _ = table.xyz[:, 0]
        cause = f"has no checkpoint within the clouds (the first is at {x:.12g}, {y:.12g})"
        raise FileError(table.path, f"{cause}; give them in the clouds' CRS and units")
    if table.has_header:
        raise FileError(table.path, "has x and y exchanged; name the columns easting and northing")
    logger.info(f"{table.path}: the northing is read first, since only that order lies within the clouds.")
    return swapped


def measure_checkpoints(
    table: CheckpointTable, targets: Sequence[TileItem], context: Sequence[TileItem], store: ArrayStore
) -> list[CheckpointMeasurement]:
    """Compare the checkpoints within `targets` with the terrain that `rasterize dtm` samples."""
    target_indices = [(item, indices) for item in targets if len(indices := locate_checkpoints(table, item))]
    if not target_indices:
        return []
    builder = TerrainBuilder(store)
    for item in (*targets, *context):
        if len(locate_checkpoints(table, item, TERRAIN_CONTEXT_METERS)):
            builder.add_cloud(item.cloud)
    terrain = builder.build_model()

    measurements = []
    for item, indices in target_indices:
        coordinate_system = item.cloud.coordinate_system
        xy = convert_xy_to_meters(table.xyz[:2, indices].T, coordinate_system)
        z = table.xyz[2, indices] * (table.vertical_unit_meters or coordinate_system.vertical)
        errors = np.full(len(indices), np.nan)
        cell_keys = np.floor(xy / CELL_METERS).astype(int)
        for cell_key in np.unique(cell_keys, axis=0):
            cell, is_in_cell = terrain.load_cell(tuple(cell_key)), (cell_keys == cell_key).all(1)
            x, y = xy[is_in_cell].T
            errors[is_in_cell] = np.where(
                cell.get_footprint_mask(x, y), cell.interpolate_elevations(x, y) - z[is_in_cell], np.nan
            )
        for index, location, error in zip(indices.tolist(), xy.tolist(), errors.tolist()):
            if np.isfinite(error):
                measurements.append(CheckpointMeasurement(index, item.name, coordinate_system, tuple(location), error))
    return measurements


@dataclass(frozen=True)
class CheckpointAccuracy:
    table: CheckpointTable
    measurements: Mapping[int, CheckpointMeasurement]  # by index in `table`; the others lie outside the data

    def list_findings(self) -> list[Finding]:
        return [
            Finding(
                kind=FindingKind.CHECKPOINT_ERROR,
                severity=SEVERITY_PER_METER * abs(measurement.error_meters),
                polygon=shapely.Point(measurement.location).buffer(MARKER_RADIUS_METERS, quad_segs=4),
                location=measurement.location,
                coordinate_system=measurement.coordinate_system,
                file=measurement.file,
                dz_meters=measurement.error_meters,
                detail=self.table.names[index],
            )
            for index, measurement in self.measurements.items()
            if abs(measurement.error_meters) > MAX_ERROR_METERS
        ]

    def as_dict(self) -> dict[str, Any]:
        """Return the statistics of all checkpoints and of each land cover category, and each checkpoint's error."""
        table = self.table
        errors = {index: measurement.error_meters for index, measurement in sorted(self.measurements.items())}
        covers = [
            {
                "cover": cover,
                **_summarize_errors([error for index, error in errors.items() if table.covers[index] == cover]),
            }
            for cover in sorted(set(table.covers) - {""})
        ]
        points = [
            {"name": name, "cover": cover or None, **dict(zip("xyz", xyz)), "error_m": _round_length(errors.get(index))}
            for index, (name, cover, xyz) in enumerate(zip(table.names, table.covers, table.xyz.T.tolist()))
        ]
        outside_count = len(table.names) - len(errors)
        return _summarize_errors(list(errors.values())) | {
            "outside_count": outside_count,
            "covers": covers,
            "points": points,
        }


def _summarize_errors(errors: Sequence[float]) -> dict[str, Any]:
    if not errors:
        return {"count": 0, "mean_m": None, "rmse_m": None, "p95_m": None}
    return {
        "count": len(errors),
        "mean_m": _round_length(float(np.mean(errors))),
        "rmse_m": _round_length(float(np.sqrt(np.mean(np.square(errors))))),
        "p95_m": _round_length(float(np.percentile(np.abs(errors), ERROR_PERCENTILE))),
    }


def _round_length(meters: float | None) -> float | None:
    return None if meters is None else round(meters, 4)
