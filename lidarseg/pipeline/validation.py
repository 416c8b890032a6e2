"""The checks of a stage that are made before any point is read."""

from pathlib import Path

from lidarseg.core.errors import LidarsegError, UsageError
from lidarseg.io.model_file import select_model
from lidarseg.io.pdal import execute_pdal_stages, require_driver
from lidarseg.io.scratch import open_scratch_directory
from lidarseg.pipeline.graph import LAS_DRIVERS, PIPE_NAMES, PipelineStage, StageKind, is_local_file
from lidarseg.pipeline.readers import expand_reader_files, is_native_reader
from lidarseg.pipeline.stages import PREDICT, get_stage_definition, parse_stage_options
from lidarseg.pipeline.writers import is_native_writer

SENTINEL_OPTION = "lidarseg_sentinel"
# PDAL has one exception type. Its other errors at this point may be due to the missing points.
PDAL_OPTION_ERRORS = ("Unexpected argument", "Missing value", "Invalid value")


def validate_stage(stage: PipelineStage) -> None:
    """Refuse a stage with missing inputs or files, or an invalid type or option. Expands a reader's files."""
    if stage.kind is not StageKind.READER and not stage.inputs:
        raise UsageError(f"{stage} has no input; name a file after the pipeline, or begin it with a reader")
    needs_file = stage.is_lidarseg_stage or stage.type in ("", *LAS_DRIVERS)
    if stage.kind is not StageKind.FILTER and needs_file and not stage.files:
        position = "after the pipeline" if stage.kind is StageKind.READER else "with -o"
        raise UsageError(f"{stage} has no filename; name a file {position}")

    if stage.is_lidarseg_stage:
        _validate_lidarseg_stage(stage)
    elif stage.kind is StageKind.READER:
        expand_reader_files(stage)
        if not is_native_reader(stage):
            require_driver(stage.driver)
    elif stage.kind is StageKind.FILTER or not is_native_writer(stage):
        require_driver(stage.driver)
        _validate_pdal_options(stage)


def _validate_lidarseg_stage(stage: PipelineStage) -> None:
    arguments = parse_stage_options(stage.type, stage.options)
    if stage.type == PREDICT or "model" in arguments:
        select_model(arguments.get("model"))
    if stage.kind is StageKind.WRITER:
        file_name, suffixes = stage.files[0], get_stage_definition(stage.type).suffixes
        if not is_local_file(file_name):
            raise UsageError(f"{file_name}: {stage.type} writes only local files")
        if not file_name.lower().endswith(suffixes) and file_name.lower() not in PIPE_NAMES:
            raise UsageError(f"{file_name}: the output of {stage.type} must end in {' or '.join(suffixes)}")


def _validate_pdal_options(stage: PipelineStage) -> None:
    """Have PDAL parse the options. An invalid option on a later stage stops it before it executes anything."""
    options = {name: value for name, value in stage.options.items() if name != "log"}  # which would create a file
    source, sentinel = {"type": "readers.faux", "count": 1}, {"type": "filters.head", SENTINEL_OPTION: 1}
    with open_scratch_directory(None) as directory:
        if stage.files and is_local_file(stage.files[0]):  # writers.e57 creates its file even this early
            options["filename"] = str(directory / Path(stage.files[0]).name)
        try:
            execute_pdal_stages([source, {"type": stage.driver, **options}, sentinel])
        except LidarsegError as error:
            if SENTINEL_OPTION not in str(error) and any(phrase in str(error) for phrase in PDAL_OPTION_ERRORS):
                raise
