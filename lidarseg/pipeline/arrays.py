"""lidarseg's filters on points in memory.

A cloud is an executed `pdal.Pipeline`, its `arrays` or one of them, a `laspy.LasData`, or a floating-point array of
shape (point_count, 3). Every function takes the options of its stage, and returns a structured array with PDAL's
dimension names. `srs` is an EPSG code or WKT. It defaults to the CRS of a pipeline or a `LasData`, and else to meters.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import laspy
import numpy as np

from lidarseg.core.errors import LidarsegError, UsageError, attach_file_context
from lidarseg.core.progress import ignore_progress
from lidarseg.io.las.reader import LasFile
from lidarseg.io.view_fields import COORDINATE_DIMENSIONS, create_view, list_dimensions, standardize_dimension_names
from lidarseg.io.views import load_view, save_view
from lidarseg.pipeline.filters import TaggedView, apply_filter
from lidarseg.pipeline.stages import BLOCKS, CHANNEL_TAGS, FUSE, NORMALIZE, PREDICT, parse_stage_options
from lidarseg.pipeline.workspace import PipelineWorkspace, open_workspace

ORDER_PRESERVING_FILTERS = (NORMALIZE, PREDICT)
ACCEPTED_CLOUDS = "an executed pdal.Pipeline, its arrays, a laspy.LasData, or a floating-point array of shape (N, 3)"


def fuse(*channels: Any, srs: Any = None, **options: Any) -> np.ndarray:
    """Fuse three clouds (MIR, NIR, Green), any two as `mir=`, `nir=` and `green=`, or one with `channel_from=`."""
    named_channels = [(tag, cloud) for tag in CHANNEL_TAGS if (cloud := options.pop(tag, None)) is not None]
    if named_channels and channels:
        raise UsageError("give the channels in order or by name, not both")
    return _apply_to_clouds(FUSE, named_channels or [("", cloud) for cloud in channels], srs, options)


def normalize(cloud: Any, *, srs: Any = None, **options: Any) -> np.ndarray:
    """Add `HeightAboveGround` and normalized intensities. Give `terrain=` if the terrain classes are not 2 and 11."""
    return _apply_to_clouds(NORMALIZE, [("", cloud)], srs, options)


def blocks(cloud: Any, *, srs: Any = None, **options: Any) -> np.ndarray:
    """Return the points of each block in turn, with the dimension `block`."""
    return _apply_to_clouds(BLOCKS, [("", cloud)], srs, options)


def predict(cloud: Any, *, srs: Any = None, **options: Any) -> np.ndarray:
    """Return the same points in the same order, with a new `Classification` and with `confidence`."""
    return _apply_to_clouds(PREDICT, [("", cloud)], srs, options)


def _apply_to_clouds(
    stage_type: str, tagged_clouds: Sequence[tuple[str, Any]], srs: Any, options: Mapping[str, Any]
) -> np.ndarray:
    arguments = parse_stage_options(stage_type, options)
    if not tagged_clouds:
        raise UsageError("no array was given")
    with open_workspace(None) as workspace:
        views = []
        for number, (tag, cloud) in enumerate(tagged_clouds, 1):
            name = f"array {tag or number}"
            path = workspace.store.create_scratch_path()
            workspace.set_name(path, name)
            with attach_file_context(name):
                points = _save_cloud(workspace, cloud, path, srs)
            views.append(TaggedView(tag, path))
        (output_path,) = apply_filter(workspace, stage_type, arguments, views, ignore_progress)
        output = LasFile(output_path)
        result = load_view(output)
    if stage_type not in ORDER_PRESERVING_FILTERS:
        return result

    # The dimensions that the filter does not set are returned as given, without LAS's rounding.
    changed_names = [extra.name for extra in output.layout.extras if extra.is_lidarseg_field]
    if stage_type == PREDICT:
        changed_names.append("Classification")
    if "profile" in arguments:
        changed_names += ["Withheld", "Overlap"]
    columns = {name: points[name] for name in list_dimensions(points)}
    return create_view(columns | {name: result[name] for name in changed_names if name in list_dimensions(result)})


def _save_cloud(workspace: PipelineWorkspace, cloud: Any, destination: Path, srs: Any) -> np.ndarray:
    """Write `cloud` as the LAS file `destination`, and return it as a structured array."""
    wkt = _convert_to_wkt(srs) if srs else None
    if isinstance(cloud, laspy.LasData):
        cloud.write(destination)
        las_file = LasFile(destination)
        points = load_view(las_file)
        if wkt:
            save_view(points, copy_path := workspace.store.create_scratch_path(), [las_file.layout], wkt)
            copy_path.replace(destination)
        return points
    if hasattr(type(cloud), "srswkt2"):
        cloud, pipeline_wkt = _get_pipeline_result(cloud)
        wkt = wkt or pipeline_wkt
    points = _convert_to_structured_array(cloud)
    save_view(standardize_dimension_names(points), destination, wkt=wkt)
    return points


def _get_pipeline_result(pipeline: Any) -> tuple[list[np.ndarray], str | None]:
    try:
        return pipeline.arrays, pipeline.srswkt2 or None
    except RuntimeError:
        raise LidarsegError("is a pipeline that has no points in memory; call its execute() first") from None


def _convert_to_structured_array(cloud: Any) -> np.ndarray:
    is_view_list = isinstance(cloud, list | tuple) and all(isinstance(view, np.ndarray) for view in cloud)
    if is_view_list and len({view.dtype for view in cloud}) == 1 and cloud[0].dtype.names:
        cloud = np.concatenate(cloud)
    if not isinstance(cloud, np.ndarray):
        raise LidarsegError(f"is a {type(cloud).__name__}; give {ACCEPTED_CLOUDS}")
    if not cloud.dtype.names and cloud.shape[1:] == (len(COORDINATE_DIMENSIONS),):
        cloud = create_view(dict(zip(COORDINATE_DIMENSIONS, cloud.T)))
    if not cloud.dtype.names or cloud.ndim != 1:
        raise LidarsegError(f"has the shape {cloud.shape}; give {ACCEPTED_CLOUDS}")
    if any(name.upper() in COORDINATE_DIMENSIONS and cloud.dtype[name].kind != "f" for name in cloud.dtype.names):
        raise LidarsegError(
            "has integer coordinates, as LAS stores them before its scale and offset are applied; give the"
            " laspy.LasData itself, or floating-point coordinates such as las.xyz"
        )
    return cloud


def _convert_to_wkt(srs: Any) -> str:
    import pyproj

    try:
        return pyproj.CRS(srs).to_wkt()
    except pyproj.exceptions.CRSError:
        raise UsageError(f"srs: {srs!r} is not a CRS; give an EPSG code or WKT") from None
