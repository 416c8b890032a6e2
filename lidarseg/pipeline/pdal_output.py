"""PDAL's writers of formats other than LAS."""

import os
from pathlib import Path
from typing import Any

from lidarseg.core.errors import LidarsegError
from lidarseg.io.pdal import execute_pdal_stages
from lidarseg.io.units import DEGREES
from lidarseg.pipeline.executor import PipelineExecutor
from lidarseg.pipeline.graph import PipelineStage, resolve_sources
from lidarseg.pipeline.segment import PdalSegment, require_common_system

FINE_DECIMAL_COUNT = 9  # 0.1 mm in degrees


def write_pdal_format(executor: PipelineExecutor, writer: PipelineStage, draft: Path | None) -> None:
    """Run `writer` into the directory of `draft`, or on its own file name if that is not local."""
    segment = PdalSegment()
    is_text = writer.driver == "writers.text"
    inputs = executor.add_sources(segment, resolve_sources(writer.inputs))
    system = require_common_system(inputs).coordinate_system
    may_be_angular = system is None or system.horizontal == DEGREES
    options = _get_precision_options(writer) | writer.options
    if is_text and may_be_angular:  # the default of 3 decimals is about 100 m in degrees
        options.setdefault("precision", FINE_DECIMAL_COUNT)
    if writer.files:
        options["filename"] = str(draft) if draft else writer.files[0]
    segment.add_stage(writer.driver, options, inputs)
    execute_pdal_writer(segment, draft.parent if draft else None)


def _get_precision_options(writer: PipelineStage) -> dict[str, Any]:
    """PDAL's defaults, 6 significant digits in ASCII PLY and float32 in E57, move UTM coordinates by up to 5 m."""
    if writer.driver == "writers.ply" and str(writer.options.get("storage_mode", "ascii")).lower() == "ascii":
        return {"precision": FINE_DECIMAL_COUNT}
    return {"double_precision": True} if writer.driver == "writers.e57" else {}


def execute_pdal_writer(segment: PdalSegment, output_directory: Path | None) -> None:
    """Run `segment`, which ends in a writer, and verify the files that it has written in `output_directory`."""
    # A streaming writer cannot measure the points, and would take 1 for an automatic scale.
    needs_all_points = "auto" in segment.stages[-1].values()
    execute_pdal_stages(segment.stages, keep_points=needs_all_points)
    for path in output_directory.iterdir() if output_directory else ():
        if path.is_file():
            _require_complete_file(path, segment.stages[-1]["type"])


def _require_complete_file(path: Path, driver: str) -> None:
    """PDAL ignores write errors. A file that a full disk, a quota or a size limit has truncated cannot grow."""
    size = path.stat().st_size
    try:
        with path.open("ab", buffering=0) as stream:
            stream.write(b"\0")
            os.fsync(stream.fileno())
            stream.truncate(size)
    except OSError as error:
        raise LidarsegError(
            f"{driver} could not write more than {size:,} bytes to the scratch directory (--scratch): {error.strerror}"
        ) from None
