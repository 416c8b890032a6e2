"""A pipeline file as an input cloud. This module implements `io.pipeline_source.PipelineConverter`."""

import shutil
from pathlib import Path

from lidarseg.core.progress import ignore_progress
from lidarseg.io.reading import Reading
from lidarseg.pipeline.executor import PipelineExecutor
from lidarseg.pipeline.graph import find_terminal_stages, resolve_sources
from lidarseg.pipeline.run import Pipeline
from lidarseg.pipeline.workspace import open_workspace


def convert_to_las(path: Path, destination: Path) -> None:
    """Write the points that reach the end of the pipeline at `path` to the scratch file `destination`.

    Reading must write nothing, so the pipeline's writers are skipped.
    """
    stages = Pipeline(path, skip_writers=True).stages
    sources = list(dict.fromkeys(resolve_sources(find_terminal_stages(stages))))
    with open_workspace(Reading(scratch=destination.parent)) as workspace:
        view = PipelineExecutor(stages, workspace, ignore_progress).get_merged_view(sources)
        if view.is_relative_to(destination.parent):
            view.rename(destination)
        else:  # the view is one of the pipeline's inputs
            shutil.copyfile(view, destination)


def list_inputs(path: Path) -> list[Path]:
    """Return the local files that the pipeline at `path` reads."""
    return Pipeline(path, skip_writers=True).input_paths
