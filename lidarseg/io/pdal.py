"""The adapter for PDAL, which is optional. No other module imports it."""

import ctypes
import glob
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.core.errors import LidarsegError, format_suggestion
from lidarseg.core.progress import logger
from lidarseg.io.view_fields import drop_invalid_points, standardize_dimension_names
from lidarseg.io.views import save_view

INSTALL_COMMAND = "conda install -c conda-forge python-pdal libpdal-e57"
WARNING_LOG_LEVEL = 30
MIN_MISSPELLING_SIMILARITY = 0.85  # all driver names share a prefix, so the usual threshold would always match
METRIC_READERS = ("readers.e57",)  # formats whose specification fixes the unit as meters
_DTYPE_KINDS = {"floating": "f", "signed": "i", "unsigned": "u"}


@cache
def load() -> Any:
    """Import and return python-pdal. It finds PROJ's database even in a conda environment that is not activated."""
    try:
        import pdal
    except ImportError:
        raise LidarsegError(f"needs PDAL, which has no wheels; install it with: {INSTALL_COMMAND}") from None
    _set_proj_search_path(pdal.pipeline.libpdalpython.__file__)
    return pdal


def _set_proj_search_path(extension_path: str) -> None:
    """Do what conda's activation does through PROJ_DATA, without changing the environment of child processes."""
    data_directory = Path(sys.prefix, "share", "proj")
    if "PROJ_DATA" in os.environ or "PROJ_LIB" in os.environ or not data_directory.is_dir():
        return
    search_paths = (ctypes.c_char_p * 2)(os.fsencode(data_directory), None)
    # The symbols resolve to the PROJ and GDAL that the extension links. On Windows, PROJ finds its data beside its DLL.
    with suppress(AttributeError):
        extension = ctypes.CDLL(extension_path)
        extension.proj_context_set_search_paths(None, 1, search_paths)  # the context that new ones are copied from
        extension.OSRSetPROJSearchPaths(search_paths)


def infer_driver(file_name: str, kind: str) -> str:
    """Return PDAL's driver for `file_name`. `kind` is "readers" or "writers"."""
    pdal = load()
    stage_class = {"readers": pdal.Reader, "writers": pdal.Writer}[kind]
    if not (driver := stage_class(file_name).type):
        raise LidarsegError(f"PDAL has no {kind.removesuffix('s')} for a file with this name; check its extension")
    return str(driver)


def require_driver(driver: str) -> None:
    """Refuse a stage type that the installed PDAL lacks."""
    installed_drivers = [entry["name"] for entry in load().pipeline.libpdalpython.getDrivers()]
    if driver in installed_drivers:
        return
    advice = f"install its plugin, such as libpdal-{driver.partition('.')[2]} from conda-forge"
    if get_close_matches(driver, installed_drivers, cutoff=MIN_MISSPELLING_SIMILARITY):
        advice = f"{format_suggestion(driver, installed_drivers)} Otherwise, {advice}"
    raise LidarsegError(f"this PDAL has no {driver}; {advice}")


def escape_reader_path(path: Path) -> str:
    """Return `path` as a reader's filename. PDAL expands patterns, and gives some leading characters a meaning."""
    return glob.escape(str(path.absolute()))


def execute_pdal_stages(
    stages: Sequence[dict[str, Any]], arrays: Sequence[np.ndarray] = (), keep_points: bool = True
) -> Any:
    """Run `stages`, with `arrays` as input, and return the executed `pdal.Pipeline`.

    Without `keep_points`, the pipeline streams if its stages allow that. PDAL's warnings are logged.
    """
    pdal = load()
    pipeline = None
    try:
        pipeline = pdal.Pipeline(json.dumps(stages), arrays, loglevel=WARNING_LOG_LEVEL)
        if keep_points or not pipeline.streamable:
            pipeline.execute()
        else:
            pipeline.execute_streaming()
    except (RuntimeError, ValueError) as error:
        if pipeline is not None and stages[-1].get("type") == "writers.e57":
            # After a failed write, this writer's destructor throws and aborts the process, so it must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        raise LidarsegError(f"PDAL: {str(error).strip()}") from None
    for line in dict.fromkeys(filter(None, pipeline.log.splitlines())):
        message = line.partition(") ")[2] or line  # after a prefix such as "(pypipeline readers.las Warning)"
        logger.warning(f"PDAL: {message}")
    return pipeline


def get_point_views(pipeline: Any) -> list[np.ndarray]:
    """Return the views of an executed pipeline. If a filter has left none, return one without points."""
    if views := pipeline.arrays:
        return list(views)
    dimensions = pipeline.schema["schema"]["dimensions"]
    return [np.zeros(0, [(entry["name"], f"{_DTYPE_KINDS[entry['type']]}{entry['size']}") for entry in dimensions])]


def resolve_srs(srs: Any) -> str:
    """Return the WKT of anything that PDAL takes as a spatial reference, such as an EPSG code or a file name."""
    return str(execute_pdal_stages([{"type": "readers.faux", "count": 1, "override_srs": srs}]).srswkt2)


def prepare_foreign_view(view: np.ndarray, name: str) -> np.ndarray:
    """Return the valid points of a view that did not come from LAS, with LAS fields under PDAL's names."""
    valid_points = drop_invalid_points(view)
    if invalid_count := len(view) - len(valid_points):
        logger.warning(f"{name}: {invalid_count:,} of {len(view):,} records have no valid position and are left out.")
    return standardize_dimension_names(valid_points)


def convert_pdal_source_to_las(path: Path, destination: Path, name: str | None = None) -> None:
    """Write a file of any format that PDAL reads as the LAS file `destination`. `name` names it in warnings."""
    driver = infer_driver(path.name.lower(), "readers")
    require_driver(driver)
    pipeline = execute_pdal_stages([{"type": driver, "filename": escape_reader_path(path)}, {"type": "filters.merge"}])
    view = prepare_foreign_view(get_point_views(pipeline)[0], name or str(path))
    save_view(view, destination, wkt=pipeline.srswkt2, is_metric=driver in METRIC_READERS)
