"""Open any input format as a `LasFile`, and write LAS, LAZ or COPC. Other input formats are converted to LAS first."""

import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.core.patterns import Source, find_input_root
from lidarseg.core.progress import logger
from lidarseg.io.atomic import Finalizer, open_atomic_output
from lidarseg.io.crs import CoordinateSystem, parse_crs
from lidarseg.io.formats import LAS_SUFFIXES, PIPE_PATH, TABLE_SUFFIXES, is_copc_path, is_pipeline_path
from lidarseg.io.las.copc import write_copc
from lidarseg.io.las.header import SIGNATURE
from lidarseg.io.las.layer_copy import LayerCopy
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.piped import repair_piped_las
from lidarseg.io.las.reader import LasFile
from lidarseg.io.las.writer import write_las
from lidarseg.io.pipeline_source import load_pipeline_converter
from lidarseg.io.reading import Reading
from lidarseg.io.scratch import open_scratch_directory, remove_stale_directories
from lidarseg.io.tabular.s3dis_rooms import is_s3dis_room

# A pipe has no file name, so its first four bytes identify its format. An empty one is reported as an empty LAS file.
SUFFIX_BY_SIGNATURE = {
    b"": ".las",
    SIGNATURE: ".las",
    b"\x93NUM": ".npy",
    b"ply\n": ".ply",
    b"ply\r": ".ply",
    b"ASTM": ".e57",
}


class CloudStore:
    """Opens and writes clouds. It owns the converted copies of inputs, which last until the `with` block ends."""

    def __init__(self, reading: Reading | None = None) -> None:
        self.reading = reading or Reading()
        self._exit_stack = ExitStack()
        self._scratch_directory: Path | None = None
        self._has_reported_assumed_units = False

    def __enter__(self) -> Self:
        remove_stale_directories(self.reading.scratch)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def create_scratch_path(self, suffix: str = ".las") -> Path:
        """Return an unused path with `suffix`, alone in a new scratch directory."""
        if self._scratch_directory is None:
            self._scratch_directory = self._exit_stack.enter_context(open_scratch_directory(self.reading.scratch))
        return Path(tempfile.mkdtemp(dir=self._scratch_directory)) / f"cloud{suffix}"

    def open_cloud(self, path: Path, inputs: Source | Iterable[Source] = ()) -> LasFile:
        """Open and validate a cloud.

        Args:
            path: A file of any supported format, an S3DIS room, or `-` for standard input.
            inputs: The sources among which `path` was found. They determine `Cloud.input_root`.
        """
        name = self.reading.display_names.get(path, "standard input" if path == PIPE_PATH else str(path))
        with attach_file_context(name):
            las_path = repair_piped_las(self._convert_to_las(path, name), self.create_scratch_path)
            cloud = LasFile(las_path, self.reading.units, name, self.reading.crs, find_input_root(name, inputs))
            cloud.coordinate_system.require_vertical_z()
        self._report_coordinate_system(cloud)
        return cloud

    def write_cloud(
        self,
        path: Path,
        layout: LasLayout,
        chunks: Iterable[np.ndarray],
        *,
        overwrite: bool,
        finalize: Finalizer | None = None,
        layer_copy: LayerCopy | None = None,
    ) -> None:
        """Write a cloud atomically.

        Args:
            path: Its name selects the format: .las, .laz or .copc.laz. `-` writes LAS to standard output.
            layout: The header, VLRs and point format.
            chunks: Point records of `layout.dtype`.
            overwrite, finalize: As in `open_atomic_output`.
            layer_copy: The result of `plan_layer_copy` for this path and layout.
        """
        with open_atomic_output(path, self.reading.scratch, overwrite=overwrite, finalize=finalize) as stream:
            if is_copc_path(path):
                write_copc(stream, layout, chunks, self.reading.scratch)
            else:
                write_las(stream, layout, chunks, compress=path.suffix.lower() == ".laz", layer_copy=layer_copy)

    def _report_coordinate_system(self, cloud: LasFile) -> None:
        system = cloud.coordinate_system
        if system.is_assumed and not self._has_reported_assumed_units:
            self._has_reported_assumed_units = True
            logger.info("%s declares no units, so meters are assumed; --units overrides that.", cloud.name)
        if self.reading.crs and not system.has_same_crs(
            CoordinateSystem.from_declarations(parse_crs(self.reading.crs))
        ):
            logger.warning("%s declares %s, so --crs does not apply to it.", cloud.name, system.name)

    def _convert_to_las(self, path: Path, name: str) -> Path:
        """Return `path` if it is LAS or LAZ, and otherwise a converted copy. Converters are imported on demand."""
        reading = self.reading
        if path != PIPE_PATH and is_s3dis_room(path):
            from lidarseg.io.tabular.s3dis import convert_room_to_las

            las_path = self.create_scratch_path()
            convert_room_to_las(path, las_path, units=reading.units, scratch=reading.scratch)
            return las_path
        if path == PIPE_PATH or not path.is_file():
            path = self._copy_pipe(path)
        if path.suffix.lower() in LAS_SUFFIXES:
            return path
        if not path.stat().st_size:
            raise FileError(path, "is empty")

        las_path = self.create_scratch_path()
        if is_pipeline_path(path):
            load_pipeline_converter().convert_to_las(path, las_path)
        elif path.suffix.lower() in TABLE_SUFFIXES:
            from lidarseg.io.tabular.tables import convert_table_to_las

            convert_table_to_las(
                path, las_path, name=name, units=reading.units, columns=reading.columns, scratch=reading.scratch
            )
        else:
            from lidarseg.io.pdal import convert_pdal_source_to_las

            convert_pdal_source_to_las(path, las_path, name)
        return las_path

    def _copy_pipe(self, path: Path) -> Path:
        """Copy a pipe, which can be read only once, to a scratch file with the suffix of its format."""
        copy_path = self.create_scratch_path()
        with copy_path.open("w+b") as copy, sys.stdin.buffer if path == PIPE_PATH else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.seek(0)
            signature = copy.read(len(SIGNATURE))
        text_suffix = ".pts" if path.suffix == ".pts" else ".txt"
        return copy_path.replace(copy_path.with_suffix(SUFFIX_BY_SIGNATURE.get(signature, text_suffix)))
