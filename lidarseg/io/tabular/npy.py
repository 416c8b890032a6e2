""".npy files of shape (points, columns) or (blocks, points, columns). Nothing is ever unpickled."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from lidarseg.core.errors import LidarsegError
from lidarseg.io.tabular.columns import AXES
from lidarseg.io.tabular.mosaic import SOURCE_COORDINATE_FIELDS, merge_blocks

CHUNK_ROWS = 1 << 18
MAX_BLOCK_FILE_ROWS = 30_000_000  # merging blocks takes up to 150 bytes of memory for each row
MAX_COLUMNS = 256
MAX_TRAILER_BYTES = 1 << 20
TRAILER_SIGNATURE = b"\nlidarseg "  # starts the JSON after the array, which NumPy ignores


def write_npy_blocks(
    stream: IO[bytes], blocks: Iterable[np.ndarray], block_size: int, columns: Sequence[str], classes: list[Any]
) -> int:
    """Write `blocks`, each of shape (block_size, len(columns)), to a seekable stream, and return their count.

    The column names and the JSON-serializable `classes` go into a trailer.
    """

    def write_header(block_count: int) -> None:
        # NumPy pads the header so that its length does not change when the first axis grows.
        shape = (block_count, block_size, len(columns))
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": shape})

    block_count = 0
    write_header(block_count)
    for block in blocks:
        stream.write(block.astype("<f8").tobytes())
        block_count += 1
    stream.write(TRAILER_SIGNATURE + json.dumps({"columns": columns, "classes": classes}).encode())
    stream.seek(0)
    write_header(block_count)
    return block_count


class NpyTable:
    """A memory-mapped array of points or blocks.

    `header` has the column names from the trailer or the dtype, if any. `trailer` is empty unless `write_npy_blocks`
    wrote the file.
    """

    def __init__(self, path: Path) -> None:
        try:
            array = np.lib.format.open_memmap(path, "r")
        except Exception as error:  # NumPy's header parser raises many types
            if _has_object_dtype(path):
                raise LidarsegError("holds pickled objects, which could run code; save it as plain numbers") from None
            raise LidarsegError(f"is truncated, or not a .npy file ({error})") from None
        self._array: np.ndarray = np.asarray(array)
        self.header = list(array.dtype.names or ())
        kinds = {array.dtype[name].kind for name in self.header} or {array.dtype.kind}
        shape = (*array.shape, len(self.header)) if self.header else array.shape
        if len(shape) not in (2, 3) or not len(AXES) <= shape[-1] <= MAX_COLUMNS or not kinds <= set("biuf"):
            raise LidarsegError(
                f"holds {array.dtype} of shape {list(array.shape)}; it must hold numbers as [points, columns] or"
                f" [blocks, points, columns], with {len(AXES)} to {MAX_COLUMNS} columns"
            )
        self.column_count = shape[-1]
        self.trailer: dict[str, Any] = {}
        with path.open("rb") as stream, suppress(ValueError, KeyError, TypeError):
            stream.seek(array.offset + array.nbytes)
            if stream.read(len(TRAILER_SIGNATURE)) == TRAILER_SIGNATURE:
                trailer = json.loads(stream.read(MAX_TRAILER_BYTES))
                self.header = [str(name) for name in trailer["columns"]]
                self.trailer = trailer

    def read_rows(
        self, fields: Sequence[str], name: str, has_known_scale: bool
    ) -> tuple[list[str], Iterator[np.ndarray]]:
        """Return the fields that are read, and float64 chunks of shape (row_count, field_count).

        `fields` has one entry for each column, "" for a skipped one. Blocks are merged into one cloud that has each
        point once. `name` names the file in warnings. `has_known_scale` says that blocks are not normalized.
        """
        array = structured_to_unstructured(self._array) if self._array.dtype.names else self._array
        indices = [index for index, field in enumerate(fields) if field]
        read_fields = [fields[index] for index in indices]
        if array.ndim == 2 or not array.size:
            rows = array.reshape(-1, self.column_count)
            starts = range(0, len(rows), CHUNK_ROWS)
            return read_fields, (rows[start : start + CHUNK_ROWS, indices].astype(float) for start in starts)
        if array.shape[0] * array.shape[1] > MAX_BLOCK_FILE_ROWS:
            raise LidarsegError(f"has more than {MAX_BLOCK_FILE_ROWS:,} rows; split it into several files")

        axis_indices = [fields.index(axis) for axis in AXES]
        other_indices = [index for index in indices if index not in axis_indices]
        is_own_file = bool(self.trailer)
        unique_rows, merged_xyz = merge_blocks(
            array,
            axis_indices,
            other_indices,
            name,
            shares_coordinates=is_own_file,
            has_known_scale=is_own_file or has_known_scale,
        )

        def iter_chunks() -> Iterator[np.ndarray]:
            for start in range(0, len(unique_rows), CHUNK_ROWS):
                chunk = slice(start, start + CHUNK_ROWS)
                block_indices, point_indices = np.divmod(unique_rows[chunk], array.shape[1])
                values = array[block_indices, point_indices].astype(float)
                if merged_xyz is None:
                    yield values[:, indices]
                    continue
                source_xyz = values[:, axis_indices]
                values[:, axis_indices] = merged_xyz[chunk]
                yield np.column_stack([values[:, indices], source_xyz, block_indices])

        return read_fields if merged_xyz is None else [*read_fields, *SOURCE_COORDINATE_FIELDS], iter_chunks()


def _has_object_dtype(path: Path) -> bool:
    """Return whether the file has a valid header that declares Python objects."""
    with suppress(Exception), path.open("rb") as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        return read_header(stream)[2].hasobject
    return False
