"""Write COPC 1.0. PDAL's writer would drop the scale, no-data value and description of extra fields."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import IO

import laspy
import lazrs
import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.io.crs import read_declared_coordinate_system
from lidarseg.io.las.conversion import convert_points, upgrade_point_format
from lidarseg.io.las.extra_bytes import ExtraBytesDescriptor
from lidarseg.io.las.file_structure import PointStatistics, finish_file, write_vlrs
from lidarseg.io.las.header import WAVEFORM_BITS
from lidarseg.io.las.laszip_vlr import LaszipVlr
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.laz import CHUNK_TABLE_OFFSET
from lidarseg.io.las.octree import SAMPLING_LEVELS, OctreeCube, OctreeNode, iter_octree_nodes, sort_chunk
from lidarseg.io.las.projection import with_coordinate_system
from lidarseg.io.las.reader import CHUNK_BYTES
from lidarseg.io.las.vlr import COPC_USER_ID, EVLR_HEADER, VLR_HEADER, Vlr
from lidarseg.io.las.writer import translate_encoder_errors

COPC_INFO_KEY, COPC_HIERARCHY_KEY = (COPC_USER_ID, 1), (COPC_USER_ID, 1000)
INFO = struct.Struct("<5d2Q2d88x")  # center, half size, spacing; offset and size of the root page; GPS time range
HIERARCHY_ENTRY = struct.Struct("<4iQ2i")  # level, x, y, z; offset and size of the chunk; point count
FORMATS_WITHOUT_WAVE_PACKETS = {9: 6, 10: 8}
MAX_BUFFER_BYTES = 32 << 20  # of each of the two copies of the points; the rest goes to scratch files


def write_copc(stream: IO[bytes], layout: LasLayout, chunks: Iterable[np.ndarray], scratch: Path | None) -> None:
    """Write a complete file that keeps every field of every point.

    Args:
        stream: Empty, readable and seekable.
        layout: Any layout. The output is LAS 1.4 in point format 6, 7 or 8.
        chunks: Point records of `layout.dtype`.
        scratch: The directory for two unnamed, uncompressed copies of the points.
    """
    source_layout = layout
    first_points, chunks = _peek_first_point(source_layout, chunks)
    layout = _convert_layout(source_layout, first_points)
    statistics = PointStatistics(layout, tracks_gps_time=True)
    with ArrayStore(scratch, MAX_BUFFER_BYTES) as run_store:
        with ArrayStore(scratch, MAX_BUFFER_BYTES) as input_store:  # sorting needs the bounds of all points
            stored_chunks = []
            for source_points in chunks:
                points = convert_points(source_points, source_layout, layout)
                statistics.add_points(points)
                stored_chunks.append(input_store.store_array(points))
            maximum, minimum = statistics.bounds.T
            margin = np.abs(layout.header["scale"])
            corner, side = minimum - margin, float(np.max(maximum - minimum + 2 * margin))
            runs = [sort_chunk(points[:], layout, corner, side, run_store) for points in stored_chunks]
            del stored_chunks

        layout = _move_wave_packets_to_extra_bytes(layout)
        laszip = LaszipVlr.from_layout(layout, variable_chunks=True)
        info_vlr = Vlr.from_key(COPC_INFO_KEY, bytes(INFO.size), "COPC info")  # must be the first VLR
        header = write_vlrs(stream, layout, laszip, [info_vlr])
        with translate_encoder_errors():
            hierarchy = _write_nodes(stream, laszip, iter_octree_nodes(runs, layout.dtype.itemsize))

    finish_file(stream, layout, header, statistics, [Vlr.from_key(COPC_HIERARCHY_KEY, hierarchy, "COPC hierarchy")])
    center, spacing = corner + side / 2, side / 2**SAMPLING_LEVELS
    hierarchy_offset = int(header["evlr_start"]) + EVLR_HEADER.size
    stream.seek(int(header["size"]) + VLR_HEADER.size)
    stream.write(INFO.pack(*center, side / 2, spacing, hierarchy_offset, len(hierarchy), *statistics.gps_time_range))


def _peek_first_point(layout: LasLayout, chunks: Iterable[np.ndarray]) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Return the first point's coordinates, shape (1, 3) or (0, 3), and all non-empty chunks."""
    remaining = filter(len, chunks)
    first_chunk = next(remaining, None)
    if first_chunk is None:
        return np.empty((0, 3)), remaining
    stored_xyz = np.array([[first_chunk[axis][0] for axis in "XYZ"]])
    return layout.scale_coordinates(stored_xyz), chain([first_chunk], remaining)


def _convert_layout(layout: LasLayout, first_points: np.ndarray) -> LasLayout:
    """Return `layout` as LAS 1.4 without padding, in point format 6 or above, with its CRS as WKT."""
    system = read_declared_coordinate_system(layout, first_points)
    converted = upgrade_point_format(layout, system, (), extended=True)
    converted = replace(converted, header_padding=b"", vlr_padding=b"").with_header(minor=4)
    return with_coordinate_system(converted.with_gps_time_type(layout), system)


def _move_wave_packets_to_extra_bytes(layout: LasLayout) -> LasLayout:
    """COPC allows formats 6 to 8. Formats 9 and 10 are 6 and 8 followed by a wave packet, so no byte moves."""
    if layout.point_format not in FORMATS_WITHOUT_WAVE_PACKETS:
        return layout
    point_format = FORMATS_WITHOUT_WAVE_PACKETS[layout.point_format]
    dtype = layout.standard_format.dtype()
    packet_names = dtype.names[len(laspy.PointFormat(point_format).dtype()) :]
    packet_fields = [ExtraBytesDescriptor.from_dtype(name, dtype[name]) for name in packet_names]
    layout = replace(layout, point_format=point_format, extras=(*packet_fields, *layout.extras))
    return layout.with_header(encoding=int(layout.header["encoding"]) & ~WAVEFORM_BITS)


def _write_nodes(stream: IO[bytes], laszip: LaszipVlr, nodes: Iterable[OctreeNode]) -> bytes:
    """Compress each node as one LAZ chunk, and return the hierarchy as a single page."""
    points_start = stream.tell()
    compressor = lazrs.ParLasZipCompressor(stream, laszip.to_lazrs())
    compressor.reserve_offset_to_chunk_table()
    written: list[tuple[OctreeCube, int]] = []
    batch: list[np.ndarray] = []
    for cube, records in nodes:
        written.append((cube, len(records)))
        batch.append(records.view(np.uint8))
        if sum(map(len, batch)) > CHUNK_BYTES:
            compressor.compress_chunks(batch)
            batch = []
    if batch:
        compressor.compress_chunks(batch)
    compressor.done()

    stream.seek(points_start)
    byte_counts = [byte_count for _, byte_count in lazrs.read_chunk_table(stream, laszip.to_lazrs())]
    offsets = accumulate(byte_counts, initial=points_start + CHUNK_TABLE_OFFSET.size)
    page = io.BytesIO()
    for (cube, point_count), offset, byte_count in zip(written, offsets, byte_counts):
        page.write(HIERARCHY_ENTRY.pack(*cube.key, offset, byte_count, point_count))
    return page.getvalue() or bytes(HIERARCHY_ENTRY.size)  # an empty file has an empty root node
