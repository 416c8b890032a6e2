"""The files of a pipeline's readers."""

import glob
from pathlib import Path
from typing import Any

from lidarseg.io.discovery import find_clouds
from lidarseg.io.formats import LAS_SUFFIXES, PIPE_PATH, TABLE_SUFFIXES
from lidarseg.pipeline.graph import LAS_DRIVERS, PipelineStage, StageKind, is_local_file


def expand_reader_files(reader: PipelineStage) -> None:
    """Replace the local files, directories and patterns in `reader.files` with the `Path` of each cloud."""
    files: list[Any] = []
    for name in reader.files:
        if not is_local_file(name):
            files.append(name)
        elif reader.type not in ("", *LAS_DRIVERS) and not glob.glob(name) and not Path(name).exists():
            files.append(name)  # some readers take the name of a table or a layer
        else:
            files += find_clouds(PIPE_PATH if name.upper() == "STDIN" else name)
    reader.files = files


def is_native_reader(stage: PipelineStage) -> bool:
    """Return whether `stage` is a reader without options, whose files lidarseg reads without PDAL."""
    if stage.kind is not StageKind.READER or stage.options or stage.type not in ("", *LAS_DRIVERS):
        return False
    suffixes = LAS_SUFFIXES if stage.type else (*LAS_SUFFIXES, *TABLE_SUFFIXES)
    return all(
        isinstance(file, Path) and (file.suffix.lower() in suffixes or not file.is_file()) for file in stage.files
    )


def is_local_las(reader: PipelineStage, file_name: Any) -> bool:
    """Return whether `reader` reads `file_name` as a LAS file whose header lidarseg can parse too."""
    return isinstance(file_name, Path) and reader.get_driver(file_name) in LAS_DRIVERS
