"""Conversion of an S3DIS room to one labeled LAS file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError, LidarsegError, attach_file_context, format_suggestion
from lidarseg.io.tabular.rows import MAX_MEMORY_BYTES, PointRows, write_rows_as_las
from lidarseg.io.tabular.s3dis_rooms import (
    S3DIS_CLASS_CODES,
    S3DIS_CLASS_NAMES,
    get_annotation_class_name,
    list_annotation_files,
)
from lidarseg.io.tabular.text import ColumnSelection, TextTable

ANNOTATION_FIELDS = ("x", "y", "z", "red", "green", "blue")
ROOM_FIELDS = (*ANNOTATION_FIELDS, "label", "room_x", "room_y", "room_z")
MIN_ROOM_SIZE = 1e-9  # avoids a division by zero


def convert_room_to_las(
    room: Path, destination: Path, *, units: str | None = None, scratch: Path | None = None
) -> None:
    """Write the directory `room` as the LAS file `destination`, with `ROOM_FIELDS`.

    `room_x`, `room_y` and `room_z` run from 0 to 1 across the room. `units` and `scratch` are the values of the
    options of these names.
    """
    with ArrayStore(scratch, MAX_MEMORY_BYTES) as store:
        stored_chunks = []
        minimum, maximum = np.full(3, np.inf), np.full(3, -np.inf)
        for chunk in filter(len, _iter_labeled_rows(room)):
            minimum = np.minimum(minimum, chunk[:, :3].min(axis=0))
            maximum = np.maximum(maximum, chunk[:, :3].max(axis=0))
            stored_chunks.append(store.store_array(chunk))
        room_size = np.maximum(maximum - minimum, MIN_ROOM_SIZE)

        def iter_room_rows() -> Iterator[np.ndarray]:
            for stored_chunk in stored_chunks:
                chunk = stored_chunk[:]
                yield np.column_stack([chunk, (chunk[:, :3] - minimum) / room_size])

        provenance = {"classes": [{"code": code, "name": name} for code, name in enumerate(S3DIS_CLASS_NAMES)]}
        rows = PointRows(str(room), ROOM_FIELDS, iter_room_rows(), units, is_cartesian=True, provenance=provenance)
        write_rows_as_las(rows, destination, scratch)


def _iter_labeled_rows(room: Path) -> Iterator[np.ndarray]:
    """Yield chunks with the columns `ANNOTATION_FIELDS` and the class code."""
    indices = range(len(ANNOTATION_FIELDS))
    for path in list_annotation_files(room):
        class_name = get_annotation_class_name(path)
        if class_name not in S3DIS_CLASS_CODES:
            suggestion = format_suggestion(class_name, S3DIS_CLASS_CODES)
            raise FileError(path, f"is not named CLASS_N.txt after a class of S3DIS; {suggestion}")
        if not path.stat().st_size:
            continue
        with attach_file_context(path):
            table = TextTable(path)
            if table.column_count != len(ANNOTATION_FIELDS):
                raise LidarsegError(f"has {table.column_count} columns, and S3DIS has x, y, z, r, g and b")
            for chunk in table.iter_rows(ColumnSelection(ANNOTATION_FIELDS, indices, required_indices=indices)):
                yield np.column_stack([chunk, np.full(len(chunk), S3DIS_CLASS_CODES[class_name])])
