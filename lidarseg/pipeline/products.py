"""The `writers.lidarseg.*` stages, which run `rasterize` and `vectorize`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.io.las.reader import LasFile
from lidarseg.io.reading import Reading
from lidarseg.pipeline.executor import PipelineExecutor
from lidarseg.pipeline.graph import PipelineStage, resolve_sources
from lidarseg.pipeline.segment import PointStream, require_common_system
from lidarseg.pipeline.stages import (
    CANOPY,
    NORMALIZE,
    TERRAIN,
    get_stage_definition,
    load_stage_function,
    parse_stage_options,
)
from lidarseg.pipeline.workspace import PipelineWorkspace
from lidarseg.terrain.classes import get_terrain_codes
from lidarseg.terrain.normalization import HEIGHT_DIMENSION

VEGETATION_CODES = (3, 4, 5)
UNCLASSIFIED_CODES = (0, 1)


def write_product(executor: PipelineExecutor, writer: PipelineStage, draft: Path) -> None:
    """Write the raster or the vector layers of `writer` to `draft`. Its input views are the tiles of one survey."""
    definition, workspace = get_stage_definition(writer.type), executor.workspace
    arguments = parse_stage_options(writer.type, writer.options)
    if writer.type in (TERRAIN, CANOPY):
        arguments.setdefault("terrain", _get_normalize_terrain_option(writer))
        views = _get_views_with_terrain(executor, writer, arguments["terrain"])
    else:
        views = executor.get_views(resolve_sources(writer.inputs))
    if writer.type == CANOPY and not any(_has_vegetation(workspace.open_view(view), arguments) for view in views):
        arguments["classes"] = UNCLASSIFIED_CODES
    if not draft.suffix:  # for standard output
        draft = draft.with_suffix(definition.suffixes[0])
    arguments |= {"reading": _get_survey_reading(workspace, views), "progress": executor.get_stage_progress(writer)}
    load_stage_function(writer.type)(definition.product, views, draft, **arguments)


def _get_survey_reading(workspace: PipelineWorkspace, views: Sequence[Path]) -> Reading:
    """Refuse views in different coordinate systems. As in a merge, a view without a CRS takes that of the others."""
    clouds = map(workspace.open_view, views)
    streams = [PointStream("", cloud.name, cloud.coordinate_system) for cloud in clouds]
    system = require_common_system(streams).coordinate_system
    lacks_crs = any(stream.coordinate_system and stream.coordinate_system.crs is None for stream in streams)
    return replace(workspace.reading, crs=system.to_wkt() or None) if system and lacks_crs else workspace.reading


def _get_normalize_terrain_option(stage: PipelineStage) -> Sequence[int]:
    """Return the `terrain` option of the nearest `normalize` stage before `stage`."""
    if stage.type == NORMALIZE:
        return parse_stage_options(stage.type, stage.options).get("terrain", ())
    return next(filter(None, map(_get_normalize_terrain_option, stage.inputs)), ())


def _get_views_with_terrain(
    executor: PipelineExecutor, writer: PipelineStage, terrain_codes: Sequence[int]
) -> list[Path]:
    """Return the writer's input views, with terrain points.

    `rasterize` needs no heights, so a `normalize` stage directly before the writer runs only if no point has a terrain
    class. The terrain is then derived from the heights above it.
    """
    workspace, sources = executor.workspace, resolve_sources(writer.inputs)
    follows_normalize = len(sources) == 1 and sources[0].type == NORMALIZE
    views = executor.get_views(resolve_sources(sources[0].inputs) if follows_normalize else sources)
    clouds = map(workspace.open_view, views)
    if any(_has_any_class(cloud, get_terrain_codes(cloud, terrain_codes)) for cloud in clouds):
        return views
    return [_add_terrain_points(workspace, view, terrain_codes) for view in executor.get_views(sources)]


def _has_vegetation(cloud: LasFile, arguments: dict[str, Any]) -> bool:
    """Return whether the options or `cloud` identify vegetation. Many producers leave it unclassified."""
    codes = set(VEGETATION_CODES).difference(get_terrain_codes(cloud, arguments["terrain"]))
    is_named = any(definition.code in codes for definition in cloud.classes)
    return bool(arguments.get("classes")) or is_named or _has_any_class(cloud, codes)


def _has_any_class(cloud: LasFile, codes: Collection[int]) -> bool:
    """Read `cloud` until a valid point of one of the classes `codes` is found."""
    for records in cloud.iter_chunks(("classification", "withheld")):
        is_match = np.isin(cloud.get_field_values(records, "classification"), list(codes))
        if (is_match & cloud.get_valid_mask(records)).any():
            return True
    return False


def _add_terrain_points(workspace: PipelineWorkspace, view: Path, terrain_codes: Sequence[int]) -> Path:
    """Return a copy of `view` with a terrain point below each point, or `view` itself if it has no heights."""
    cloud = workspace.open_view(view)
    layout, height_field = cloud.layout, cloud.layout.find_field(HEIGHT_DIMENSION)
    if height_field is None:
        return view
    terrain_code = get_terrain_codes(cloud, terrain_codes)[0]

    def iter_records() -> Iterator[np.ndarray]:
        for records in cloud.iter_chunks():
            yield records
            heights = cloud.get_field_values(records, height_field)
            is_usable = cloud.get_valid_mask(records) & np.isfinite(heights)
            terrain = records[is_usable]
            terrain["Z"] -= np.rint(heights[is_usable] / layout.header["scale"][2]).astype(np.int32)
            layout.get_stored_field(terrain, "classification")[:] = np.full(len(terrain), terrain_code, np.uint8)
            yield terrain

    path = workspace.create_view_path(cloud.name)
    workspace.store.write_cloud(path, layout, iter_records(), overwrite=False)
    return path
