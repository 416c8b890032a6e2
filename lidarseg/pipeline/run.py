"""`run`: execute a PDAL pipeline in which lidarseg's stages mix with PDAL's."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lidarseg.core.errors import UsageError, attach_file_context
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.reading import Reading
from lidarseg.pipeline.document import locate_pipeline, read_pipeline_document
from lidarseg.pipeline.executor import PipelineExecutor
from lidarseg.pipeline.graph import StageKind, parse_stages
from lidarseg.pipeline.overrides import apply_overrides, assign_files
from lidarseg.pipeline.segment import CRS_CHANGING_FILTERS
from lidarseg.pipeline.validation import validate_stage
from lidarseg.pipeline.workspace import open_workspace
from lidarseg.pipeline.writers import (
    execute_writer,
    expand_uuid_placeholders,
    get_output_path,
    publish_outputs,
    validate_outputs,
)

PipelineDocument = Sequence[Any] | Mapping[str, Any]


def run(
    pipeline: Source | PipelineDocument,
    inputs: Source | Iterable[Source] = (),
    output: Source | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Run a pipeline, and return its name and the files that it wrote.

    Args:
        pipeline: A JSON file, the name of a shipped pipeline, or the parsed JSON.
        inputs: Files for the readers, in order.
        output: The file of the last writer.
        overrides: Options by the keys of the command line, such as `{"filters.range.limits": "Z[0:100]"}`.
        overwrite: Replace outputs that exist.
    """
    return Pipeline(pipeline, inputs, output, overrides).run_writers(overwrite, reading, progress)


class Pipeline:
    """A pipeline whose stages, options and inputs have been validated. The arguments are those of `run`.

    With `skip_writers`, the writers are neither validated nor executed.

    Attributes:
        input_paths: The local files that it reads, including its own.
        output_paths: The local files that its writers name.
    """

    def __init__(
        self,
        pipeline: Source | PipelineDocument,
        inputs: Source | Iterable[Source] = (),
        output: Source | None = None,
        overrides: Mapping[str, Any] | None = None,
        skip_writers: bool = False,
    ) -> None:
        path = locate_pipeline(pipeline) if isinstance(pipeline, str | os.PathLike) else None
        self.name = "the pipeline" if path in (None, PIPE_PATH) else str(pipeline)
        # Inputs remain strings, since Path would collapse the two slashes of a URL.
        input_names = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        with attach_file_context(self.name):
            stages = parse_stages(read_pipeline_document(path) if path else pipeline)
            self.stages = assign_files(stages, input_names, output)
            apply_overrides(self.stages, overrides or {})
            self.writers = [] if skip_writers else [stage for stage in self.stages if stage.kind is StageKind.WRITER]
            for writer in self.writers:
                expand_uuid_placeholders(writer)
            for stage in self.stages:
                if stage.kind is not StageKind.WRITER or not skip_writers:
                    validate_stage(stage)
        if not self.writers and not skip_writers:
            raise UsageError(f"{self.name} has no writer; name an output with -o")

        files = [file for stage in self.stages if stage.kind is StageKind.READER for file in stage.files]
        self.input_paths = [file for file in (*files, path) if isinstance(file, Path)]
        if self.input_paths.count(PIPE_PATH) > 1:
            raise UsageError("standard input can be read only once")
        self.output_paths = [output_path for output_path in map(get_output_path, self.writers) if output_path]

    def run_writers(self, overwrite: bool, reading: Reading | None, progress: ProgressCallback) -> dict[str, Any]:
        """Run every writer, and publish the outputs once all have succeeded. Returns what `run` returns."""
        validate_outputs(self.output_paths, self.input_paths, overwrite)
        if reading and reading.units and any(stage.type in CRS_CHANGING_FILTERS for stage in self.stages):
            raise UsageError("--units cannot apply both before and after a reprojection; give that stage an in_srs")
        with open_workspace(reading) as workspace:
            executor = PipelineExecutor(self.stages, workspace, progress)
            with attach_file_context(self.name):
                outputs = [output for writer in self.writers for output in execute_writer(executor, writer)]
            publish_outputs(outputs, self.input_paths, overwrite)
        progress(1)
        files = [{"output": str(output.destination), "points": output.point_count} for output in outputs]
        return {"pipeline": self.name, "files": files}
