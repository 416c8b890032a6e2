"""Execution of the `filters.lidarseg.*` stages on LAS files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lidarseg.core.errors import UsageError
from lidarseg.core.progress import ProgressCallback
from lidarseg.pipeline.stages import CHANNEL_TAGS, FUSE, PREDICT, load_stage_function
from lidarseg.pipeline.workspace import PipelineWorkspace

MULTI_VIEW_FILTERS = (FUSE, PREDICT)  # the other filters take their inputs merged


class TaggedView(NamedTuple):
    """A view, and the tag of the stage that it comes from."""

    tag: str
    path: Path


def apply_filter(
    workspace: PipelineWorkspace,
    stage_type: str,
    arguments: Mapping[str, Any],
    views: Sequence[TaggedView],
    progress: ProgressCallback,
) -> list[Path]:
    """Run the filter `stage_type` with the result of `parse_stage_options`, and return its output views."""
    arguments = {**arguments, "reading": workspace.reading, "progress": progress}
    if stage_type == FUSE:
        return [_fuse_views(workspace, arguments, views)]
    if len(views) > 1:
        return _classify_survey(workspace, arguments, [view.path for view in views])
    output = workspace.create_view_path(workspace.get_name(views[0].path))
    load_stage_function(stage_type)(views[0].path, output, **arguments)
    return [output]


def _fuse_views(workspace: PipelineWorkspace, arguments: Mapping[str, Any], views: Sequence[TaggedView]) -> Path:
    fuse, output = load_stage_function(FUSE), workspace.create_view_path("the fused cloud")
    has_merged_channels = "channel_from" in arguments
    if not has_merged_channels and all(view.tag.lower() in CHANNEL_TAGS for view in views):
        channels = {tag: [view.path for view in views if view.tag.lower() == tag] for tag in CHANNEL_TAGS}
        fuse(output=output, **channels, **arguments)
    elif has_merged_channels or len(views) >= len(CHANNEL_TAGS):
        fuse([view.path for view in views], output, **arguments)
    else:
        raise UsageError(
            f"{FUSE} takes three inputs (MIR, NIR, Green), inputs tagged mir, nir and green, or channel_from"
        )
    return output


def _classify_survey(workspace: PipelineWorkspace, arguments: Mapping[str, Any], views: Sequence[Path]) -> list[Path]:
    """Classify the views as adjacent tiles. Outputs are named after inputs, so links give the inputs unique names."""
    link_directory, output_directory = workspace.create_directory(), workspace.create_directory()
    links = [link_directory / f"{index:06}.las" for index in range(len(views))]
    for link, view in zip(links, views):
        link.symlink_to(view.absolute())
        workspace.set_name(link, workspace.get_name(view))
        workspace.set_name(output_directory / link.name, workspace.get_name(view))
    load_stage_function(PREDICT)(link_directory, output_directory, **arguments).raise_first_failure()
    return [output_directory / link.name for link in links]
