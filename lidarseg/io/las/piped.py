"""Repair LAS and LAZ that PDAL wrote to a pipe.

PDAL 2.10 cannot seek there. Its first header has no size and no count, and the final header follows the points. In
LAZ, the offset of the chunk table precedes the table and not the points.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.header import COMPRESSED_BIT, HEADER_SIZES, SIGNATURE, decode_header, get_field_offset
from lidarseg.io.las.laz import CHUNK_TABLE_OFFSET

MIN_TABLE_SEARCH_BYTES = 256
FILE_BYTES_PER_TABLE_BYTE = 1000  # a chunk table is much smaller than this ratio allows
TABLE_VERSION_BYTES = bytes(4)


def repair_piped_las(path: Path, create_scratch_path: Callable[[], Path]) -> Path:
    """Return a repaired copy at `create_scratch_path()` if PDAL piped the file, and otherwise `path`."""
    with path.open("rb") as stream:
        first_bytes = stream.read(HEADER_SIZES[0])
    first_header = decode_header(first_bytes)
    is_las = len(first_bytes) == HEADER_SIZES[0] and first_bytes.startswith(SIGNATURE) and first_header["minor"] <= 4
    if not is_las or first_header["size"] or first_header["points_start"]:
        return path

    file = np.memmap(path, np.uint8, "r")
    header_size = HEADER_SIZES[int(first_header["minor"])]
    body_end = len(file) - header_size
    final_bytes = file[-header_size:].tobytes()
    if body_end < header_size or not final_bytes.startswith(first_bytes[: get_field_offset("system")]):
        raise LidarsegError("has a damaged header, with no size; if PDAL wrote it to a pipe, it was truncated")

    header = decode_header(final_bytes)
    body = [file[header_size:body_end]]
    if header["format"] & COMPRESSED_BIT:
        points_start = int(header["points_start"])
        position = _find_table_offset(file, points_start, int(header["evlr_start"]) or body_end)
        if position is not None:
            table_start = position + CHUNK_TABLE_OFFSET.size
            vlrs, points = file[header_size:points_start], file[points_start:position]
            body = [vlrs, file[position:table_start], points, file[table_start:body_end]]

    repaired_path = create_scratch_path()
    with repaired_path.open("wb") as stream:
        stream.write(final_bytes)
        stream.writelines(part.data for part in body)
    return repaired_path


def _find_table_offset(file: np.ndarray, points_start: int, points_end: int) -> int | None:
    """Return the position of the last 64-bit integer that points just past itself, to the table's version number."""
    search_bytes = MIN_TABLE_SEARCH_BYTES + len(file) // FILE_BYTES_PER_TABLE_BYTE
    search_start = max(points_start, points_end - search_bytes)
    window = file[search_start:points_end].tobytes()
    for index in reversed(range(len(window))):
        position = search_start + index
        if window.startswith(CHUNK_TABLE_OFFSET.pack(position + CHUNK_TABLE_OFFSET.size) + TABLE_VERSION_BYTES, index):
            return position
    return None
