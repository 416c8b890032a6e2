"""A run of PDAL's own stages, and the coordinate system of the points that pass through it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.core.errors import FileError, LidarsegError
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las.reader import LasFile
from lidarseg.io.pdal import METRIC_READERS, escape_reader_path
from lidarseg.io.units import UNIT_TOLERANCE
from lidarseg.io.views import read_declared_system

REPROJECTION = "filters.reprojection"
CRS_CHANGING_FILTERS = (REPROJECTION, "filters.projpipeline", "filters.georeference")
CRS_OPTIONS = ("override_srs", "default_srs", "spatialreference", "nosrs", "srs_vlr_order")


@dataclass(frozen=True)
class PointStream:
    """The output of one stage of a segment.

    Attributes:
        source_name: The first file that its points come from, for messages.
        coordinate_system: None if it is known only once PDAL has run.
        is_reprojected: The coordinate system is no longer that of the LAS files that were read.
    """

    tag: str
    source_name: str
    coordinate_system: CoordinateSystem | None
    is_reprojected: bool = False


class PdalSegment:
    """Builds the JSON stages of one PDAL pipeline. `origins` are the LAS files that it reads."""

    def __init__(self) -> None:
        self.stages: list[dict[str, Any]] = []
        self.origins: list[LasFile] = []
        self.foreign_drivers: list[str] = []  # of the readers of other formats

    @property
    def is_metric(self) -> bool:
        """Whether every source has a format whose unit is the meter."""
        return not self.origins and set(self.foreign_drivers) <= set(METRIC_READERS)

    def add_las_reader(
        self, cloud: LasFile, driver: str = "readers.las", options: Mapping[str, Any] | None = None
    ) -> PointStream:
        """Read `cloud`. Unless `options` set its CRS, PDAL gets the CRS that `lidarseg info` reports."""
        self.origins.append(cloud)
        options = {**(options or {}), "filename": escape_reader_path(cloud.path)}
        if driver == "readers.las":
            options.setdefault("use_eb_vlr", True)  # otherwise PDAL drops extra bytes before LAS 1.4
        system = None if changes_crs(driver, options) else get_declared_system(cloud)
        if system is not None and (wkt := system.to_wkt()):
            options["override_srs"] = wkt
        return PointStream(self._append_stage(driver, options), cloud.name, system)

    def add_foreign_reader(self, driver: str, options: Mapping[str, Any], file_name: Any) -> PointStream:
        """Read a source other than a local LAS file. `file_name` is None for a reader that takes none."""
        self.foreign_drivers.append(driver)
        if file_name is not None:
            is_path = isinstance(file_name, Path)
            options = {**options, "filename": escape_reader_path(file_name) if is_path else file_name}
        source_name = str(file_name) if isinstance(file_name, str | Path) else driver
        return PointStream(self._append_stage(driver, options), source_name, None)

    def add_stage(self, driver: str, options: Mapping[str, Any], inputs: Sequence[PointStream]) -> PointStream:
        """Add a filter or a writer, and refuse `inputs` that are in different coordinate systems."""
        reference = require_common_system(inputs)
        tag = self._append_stage(driver, {**options, "inputs": [stream.tag for stream in inputs]})
        is_unknown = changes_crs(driver, options) or any(stream.coordinate_system is None for stream in inputs)
        return replace(
            reference,
            tag=tag,
            coordinate_system=None if is_unknown else reference.coordinate_system,
            is_reprojected=any(stream.is_reprojected for stream in inputs),
        )

    def _append_stage(self, driver: str, options: Mapping[str, Any]) -> str:
        tag = f"stage{len(self.stages)}"
        self.stages.append({**options, "type": driver, "tag": tag})
        return tag


def changes_crs(driver: str, options: Mapping[str, Any]) -> bool:
    """Return whether a stage assigns a CRS to its points."""
    return driver in CRS_CHANGING_FILTERS or any(option in options for option in CRS_OPTIONS)


def get_declared_system(cloud: LasFile) -> CoordinateSystem:
    """Return the coordinate system of `cloud`, even if its coordinates contradict it: a stage may correct that."""
    with suppress(LidarsegError):
        return cloud.coordinate_system
    return read_declared_system(cloud.layout)


def find_crs_conflict(streams: Sequence[PointStream]) -> tuple[PointStream, PointStream | None]:
    """Return the first stream that has a CRS, or else the first; and any stream that cannot be merged with it."""
    declared = (stream for stream in streams if stream.coordinate_system and stream.coordinate_system.crs is not None)
    reference = next(declared, streams[0])
    conflicts = (
        stream for stream in streams if not _are_compatible(stream.coordinate_system, reference.coordinate_system)
    )
    return reference, next(conflicts, None)


def require_common_system(streams: Sequence[PointStream]) -> PointStream:
    """Return the stream whose coordinate system applies to all `streams`, or refuse to merge them."""
    reference, conflict = find_crs_conflict(streams)
    if conflict:
        has_crs = conflict.coordinate_system and conflict.coordinate_system.crs is not None
        advice = "reproject it" if has_crs else "it declares no CRS, so give --crs or --units"
        raise FileError(conflict.source_name, f"has another CRS or unit than {reference.source_name}; {advice}")
    return reference


def _are_compatible(first: CoordinateSystem | None, second: CoordinateSystem | None) -> bool:
    """A file without a CRS is taken to share the other's, if their units agree."""
    if first is None or second is None or first is second:
        return True
    if first.crs is not None and second.crs is not None:
        return first.shares_coordinates(second)
    units = [(system.map_unit, system.vertical) for system in (first, second)]
    return np.allclose(units[0], units[1], UNIT_TOLERANCE)
