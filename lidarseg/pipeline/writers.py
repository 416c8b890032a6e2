"""A pipeline's outputs. Writers produce drafts in scratch directories, which are published once all have run."""

import glob
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lidarseg.core.errors import UsageError
from lidarseg.io.atomic import open_atomic_output
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.las.reader import LasFile
from lidarseg.io.outputs import validate_output_path
from lidarseg.pipeline.executor import PipelineExecutor
from lidarseg.pipeline.graph import LAS_DRIVERS, PipelineStage, is_local_file, resolve_sources
from lidarseg.pipeline.las_output import has_only_preserving_options, sets_scale, write_las_draft, write_remote_las
from lidarseg.pipeline.pdal_output import write_pdal_format
from lidarseg.pipeline.products import write_product

VIEW_NUMBER_PLACEHOLDER, UUID_PLACEHOLDER = "#", "#uuid#"
STDOUT_DRAFT_NAME = "stdout"
COPY_BUFFER_BYTES = 1 << 20
MAX_OPEN_OUTPUTS = 128  # well below the usual limit on file descriptors


@dataclass(frozen=True)
class DraftOutput:
    """A complete scratch file and its destination. `point_count` is known for LAS only."""

    draft: Path
    destination: Path
    point_count: int | None


def expand_uuid_placeholders(writer: PipelineStage) -> None:
    """Replace each `#uuid#` in the writer's file name with a random UUID, as PDAL does."""
    if writer.files and isinstance(writer.files[0], str):
        writer.files[0] = re.sub(UUID_PLACEHOLDER, lambda _: str(uuid.uuid4()), writer.files[0])


def get_output_path(writer: PipelineStage) -> Path | None:
    """Return the local file that `writer` names, in which `#` stands for the number of each view."""
    if not writer.files or not is_local_file(writer.files[0]):
        return None
    return PIPE_PATH if writer.files[0].upper() == "STDOUT" else Path(writer.files[0])


def is_native_writer(writer: PipelineStage) -> bool:
    """Return whether `writer` writes LAS, LAZ or COPC without PDAL."""
    is_local_las = writer.driver in LAS_DRIVERS and get_output_path(writer) is not None
    return is_local_las and has_only_preserving_options(writer)


def validate_outputs(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """Validate `outputs`, and the existing files that a name with `#` could stand for."""
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise UsageError("two writers have the same output")
    for output in outputs:
        paths = [output]
        if VIEW_NUMBER_PLACEHOLDER in output.name:
            paths += output.parent.glob("[0-9]*".join(map(glob.escape, output.name.split(VIEW_NUMBER_PLACEHOLDER))))
        for path in paths:
            validate_output_path(path, inputs, overwrite, (path.suffix.lower(),))


def execute_writer(executor: PipelineExecutor, writer: PipelineStage) -> list[DraftOutput]:
    """Run `writer` and the stages before it. A writer without a local output writes directly, and has no drafts."""
    output = get_output_path(writer)
    if output is None:
        if writer.driver in LAS_DRIVERS:
            view = executor.get_merged_view(resolve_sources(writer.inputs), sets_scale(writer))
            write_remote_las(executor.workspace, writer, view)
        else:
            write_pdal_format(executor, writer, None)
        return []

    draft = executor.workspace.create_directory() / (STDOUT_DRAFT_NAME if output == PIPE_PATH else output.name)
    if writer.is_lidarseg_stage:
        write_product(executor, writer, draft)
    elif writer.driver in LAS_DRIVERS:
        _write_las_drafts(executor, writer, draft)
    else:
        write_pdal_format(executor, writer, draft)

    # A writer may produce several files, such as numbered views or the parts of a shapefile.
    drafts = sorted(filter(Path.is_file, draft.parent.iterdir()), key=lambda path: (len(path.name), path.name))
    if output == PIPE_PATH:
        drafts = [path for path in drafts if path.stem == STDOUT_DRAFT_NAME][:1]
    return [
        DraftOutput(
            path,
            output if output == PIPE_PATH else output.with_name(path.name),
            LasFile(path).point_count if writer.driver in LAS_DRIVERS else None,
        )
        for path in drafts
    ]


def _write_las_drafts(executor: PipelineExecutor, writer: PipelineStage, draft: Path) -> None:
    workspace, sources = executor.workspace, resolve_sources(writer.inputs)
    if VIEW_NUMBER_PLACEHOLDER not in draft.name:
        write_las_draft(workspace, writer, executor.get_merged_view(sources, sets_scale(writer)), draft)
        return
    # As in PDAL, an empty view gets neither a file nor a number.
    views = [view for view in executor.get_views(sources, sets_scale(writer)) if workspace.open_view(view).point_count]
    for number, view in enumerate(views, 1):
        numbered_draft = draft.with_name(draft.name.replace(VIEW_NUMBER_PLACEHOLDER, str(number)))
        write_las_draft(workspace, writer, view, numbered_draft)


def publish_outputs(outputs: Sequence[DraftOutput], inputs: Sequence[Path], overwrite: bool) -> None:
    """Copy the drafts to their destinations. Up to `MAX_OPEN_OUTPUTS` are copied before the first of them appears."""
    for output in outputs:  # their names may not have been known before the run
        validate_output_path(output.destination, inputs, overwrite, (output.destination.suffix.lower(),))
    for start in range(0, len(outputs), MAX_OPEN_OUTPUTS):
        with ExitStack() as open_outputs:
            for output in outputs[start : start + MAX_OPEN_OUTPUTS]:
                atomic_output = open_atomic_output(output.destination, output.draft.parent, overwrite=overwrite)
                stream = open_outputs.enter_context(atomic_output)
                with output.draft.open("rb") as draft:
                    shutil.copyfileobj(draft, stream, COPY_BUFFER_BYTES)
                stream.flush()
