"""`filters.reprojection`, with Z in the unit that the output's CRS declares.

PROJ converts Z only if both CRSs have a vertical axis. Otherwise it leaves the numbers as they are, so heights in feet
would be declared as meters.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.pdal import resolve_srs
from lidarseg.io.views import DEFAULT_POINT_FORMAT, read_declared_system
from lidarseg.pipeline.segment import REPROJECTION, PdalSegment, PointStream


def add_reprojection(segment: PdalSegment, options: Mapping[str, Any], stream: PointStream) -> PointStream:
    """Add the stages that reproject `stream` as the `options` of a `filters.reprojection` stage request."""
    source = _get_source_system(options, stream.coordinate_system)
    if source is None or source.crs is None or not options.get("out_srs"):
        return segment.add_stage(REPROJECTION, options, [stream])  # PDAL reports what is missing
    target = parse_srs(options["out_srs"])
    options = {**options, "in_srs": source.to_wkt()}
    if _has_vertical_axis(source) and _has_vertical_axis(target):
        stream = segment.add_stage(REPROJECTION, options, [stream])
        return replace(stream, coordinate_system=target, is_reprojected=True)

    options["in_srs"] = source.to_horizontal_wkt()
    if not _has_vertical_axis(target):
        target = replace(target, vertical=source.vertical)
    elif target.crs.is_compound:
        options["out_srs"] = target.to_horizontal_wkt()
    if source.vertical != target.vertical:
        stream = _scale_z(segment, stream, source.vertical / target.vertical)
    stream = segment.add_stage(REPROJECTION, options, [stream])
    if target.to_wkt() != target.to_horizontal_wkt():  # PDAL's writers must declare the vertical CRS too
        stream = segment.add_stage(
            "filters.projpipeline", {"coord_op": "+proj=noop", "out_srs": target.to_wkt()}, [stream]
        )
    return replace(stream, coordinate_system=target, is_reprojected=True)


def _get_source_system(options: Mapping[str, Any], declared: CoordinateSystem | None) -> CoordinateSystem | None:
    """`in_srs` overrides the file's CRS. If it is horizontal only, a Z unit that the file states separately remains."""
    if not options.get("in_srs"):
        return declared
    source = parse_srs(options["in_srs"])
    if declared is None or _has_vertical_axis(source):
        return source
    implied_vertical = declared.map_unit or 1.0
    return source if np.isclose(declared.vertical, implied_vertical) else replace(source, vertical=declared.vertical)


def parse_srs(srs: Any) -> CoordinateSystem:
    """Return the coordinate system of anything that PDAL takes as a spatial reference."""
    return read_declared_system(LasLayout.from_point_format(DEFAULT_POINT_FORMAT, 1, 0, resolve_srs(srs)))


def _has_vertical_axis(system: CoordinateSystem) -> bool:
    return system.crs is not None and len(system.crs.axis_info) > 2


def _scale_z(segment: PdalSegment, stream: PointStream, factor: float) -> PointStream:
    matrix = " ".join(map(repr, np.diag([1.0, 1.0, factor, 1.0]).ravel().tolist()))
    return segment.add_stage("filters.transformation", {"matrix": matrix}, [stream])
