"""Decode LAZ through lazrs. It aborts the process on a size that it cannot allocate, so sizes are validated first."""

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import lazrs
import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.decoder_errors import translate_decoder_errors
from lidarseg.io.las.laszip_vlr import VARIABLE_CHUNK_SIZE, Compressor, LaszipVlr
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.vlr import LASZIP_KEY

CHUNK_TABLE_OFFSET = struct.Struct("<q")  # precedes the first chunk
CHUNK_TABLE_HEADER = struct.Struct("<II")  # version, chunk count
OFFSET_AT_END_OF_FILE = -1  # written by a program that could not seek
MAX_POINTS_PER_BYTE = 1000  # the arithmetic coder cannot pack even identical points more tightly
MAX_CHUNK_TO_BATCH_RATIO = 4  # a file with larger chunks is decoded serially, which bounds memory


class LazChunk(NamedTuple):
    point_count: int
    byte_count: int


def create_layer_sizes_struct(layer_count: int) -> struct.Struct:
    """A layered chunk is one uncompressed point, this struct (point count, size of each layer), and the layers."""
    return struct.Struct(f"<{1 + layer_count}I")


class LazDecoder:
    """The compressed points of a file.

    Attributes:
        laszip: The file's compression settings.
        chunk_table: The validated non-empty chunks. Empty for LASzip 1.
        chunks_start: The byte offset of the first chunk.
    """

    def __init__(self, file: memoryview, layout: LasLayout, points_end: int, point_count: int) -> None:
        """Validate the memory-mapped `file`, whose compressed points end at byte `points_end`."""
        self._dtype = layout.dtype
        self._point_count = point_count
        self._points_start = int(layout.header["points_start"])
        self._points_end = points_end
        self._is_last_chunk_validated = False
        self.laszip = _read_laszip_vlr(layout)
        self.chunks_start = self._points_start
        self.chunk_table: list[LazChunk] = []

        byte_count = points_end - self._points_start
        if point_count > MAX_POINTS_PER_BYTE * byte_count:
            raise LidarsegError(f"claims {point_count:,} points, more than its {byte_count:,} bytes can hold")
        if self.laszip.compressor != Compressor.POINTWISE:
            self.chunks_start += CHUNK_TABLE_OFFSET.size
            if byte_count > CHUNK_TABLE_OFFSET.size:
                self.chunk_table = self._validate_chunks(file, self._read_chunk_table(file))
            if point_count and not self.chunk_table:
                raise LidarsegError("is truncated or damaged: it holds no compressed points")

    def _read_chunk_table(self, file: memoryview) -> list[tuple[int, int]]:
        (offset,) = CHUNK_TABLE_OFFSET.unpack_from(file, self._points_start)
        if offset == OFFSET_AT_END_OF_FILE:
            (offset,) = CHUNK_TABLE_OFFSET.unpack_from(file, len(file) - CHUNK_TABLE_OFFSET.size)
        if not self.chunks_start <= offset <= self._points_end - CHUNK_TABLE_HEADER.size:
            raise _create_chunk_table_error()
        version, chunk_count = CHUNK_TABLE_HEADER.unpack_from(file, offset)
        if version or chunk_count > 1 + (offset - self._points_start) // self._dtype.itemsize:
            raise _create_chunk_table_error()
        with translate_decoder_errors():
            entries = lazrs.read_chunk_table_only(io.BytesIO(file[offset : self._points_end]), self.laszip.to_lazrs())
        if sum(byte_count for _, byte_count in entries) > offset - self.chunks_start:
            raise _create_chunk_table_error()
        return entries

    def _validate_chunks(self, file: memoryview, entries: list[tuple[int, int]]) -> list[LazChunk]:
        chunks: list[LazChunk] = []
        offset, remaining_points = self.chunks_start, self._point_count
        chunk_size, is_layered = self.laszip.chunk_size, self.laszip.compressor == Compressor.LAYERED
        sizes_struct = create_layer_sizes_struct(self.laszip.layer_count)
        for point_count, byte_count in entries:
            if chunk_size != VARIABLE_CHUNK_SIZE:  # the table then holds only byte counts
                point_count = min(chunk_size, remaining_points)
            chunk = LazChunk(point_count, byte_count)
            if byte_count >= self._dtype.itemsize:
                if not 0 < point_count <= MAX_POINTS_PER_BYTE * byte_count:
                    raise _create_chunk_table_error()
                if is_layered and not self._has_valid_layers(file[offset:], chunk, sizes_struct):
                    raise _create_chunk_table_error()
                chunks.append(chunk)
                remaining_points -= point_count
            elif chunks:  # some writers end with an empty chunk
                chunks[-1] = LazChunk(chunks[-1].point_count, chunks[-1].byte_count + byte_count)
            offset += byte_count
        if remaining_points:
            raise _create_chunk_table_error()
        return chunks

    def _has_valid_layers(self, data: memoryview, chunk: LazChunk, sizes_struct: struct.Struct) -> bool:
        layers_start = self._dtype.itemsize + sizes_struct.size
        if layers_start > chunk.byte_count:
            return False
        point_count, *layer_sizes = sizes_struct.unpack_from(data, self._dtype.itemsize)
        return point_count == chunk.point_count and layers_start + sum(layer_sizes) <= chunk.byte_count

    def is_parallel(self, batch_size: int) -> bool:
        """Return whether `iter_batches` decodes whole chunks in parallel, and can skip layers."""
        largest_chunk = max((chunk.point_count for chunk in self.chunk_table), default=0)
        return 0 < largest_chunk <= MAX_CHUNK_TO_BATCH_RATIO * batch_size

    def iter_batches(self, stream: IO[bytes], batch_size: int, layers: int | None) -> Iterator[np.ndarray]:
        """Yield about `batch_size` records at a time from the open file.

        `layers` is a mask of lazrs's `SELECTIVE_DECOMPRESS_*` bits, or None for all. Formats 0 to 5 ignore it.
        """
        if not self.is_parallel(batch_size):
            yield from self._iter_serial_batches(stream, batch_size)
            return
        self._validate_last_chunk(stream)
        stream.seek(self.chunks_start)
        batch: list[LazChunk] = []
        point_count = 0
        for number, chunk in enumerate(self.chunk_table, 1):
            batch.append(chunk)
            point_count += chunk.point_count
            if point_count >= batch_size or number == len(self.chunk_table):
                yield self._decode_chunks(stream, batch, layers)
                batch, point_count = [], 0

    def _decode_chunks(self, stream: IO[bytes], chunks: list[LazChunk], layers: int | None) -> np.ndarray:
        points = np.zeros(sum(chunk.point_count for chunk in chunks), self._dtype)
        data = stream.read(sum(chunk.byte_count for chunk in chunks))
        selection = None if layers is None else lazrs.DecompressionSelection(layers)
        with translate_decoder_errors():
            lazrs.decompress_points_with_chunk_table(data, self.laszip.data, points.view(np.uint8), chunks, selection)
        return points

    def _validate_last_chunk(self, stream: IO[bytes]) -> None:
        """Chunks of formats 0 to 5 do not count their points. If the last decodes without its end, it holds more."""
        last_chunk = self.chunk_table[-1]
        byte_count = last_chunk.byte_count - 2 * self._dtype.itemsize  # it may include an empty final chunk
        is_testable = self.laszip.compressor == Compressor.CHUNKED and byte_count > self._dtype.itemsize
        if self._is_last_chunk_validated or not is_testable:
            return
        stream.seek(self.chunks_start + sum(chunk.byte_count for chunk in self.chunk_table[:-1]))
        try:
            self._decode_chunks(stream, [LazChunk(last_chunk.point_count, byte_count)], None)
        except LidarsegError:
            self._is_last_chunk_validated = True
            return
        raise LidarsegError(
            f"holds more than the {self._point_count:,} points that its header counts; repair the header"
        )

    def _iter_serial_batches(self, stream: IO[bytes], batch_size: int) -> Iterator[np.ndarray]:
        stream.seek(self._points_start)
        with translate_decoder_errors():
            decompressor = lazrs.LasZipDecompressor(stream, self.laszip.data)
        for start in range(0, self._point_count, batch_size):
            points = np.zeros(min(batch_size, self._point_count - start), self._dtype)
            with translate_decoder_errors():
                decompressor.decompress_many(points.view(np.uint8))
            yield points


def _read_laszip_vlr(layout: LasLayout) -> LaszipVlr:
    """Return the validated VLR, with a chunk size that lazrs interprets as LASzip does."""
    laszip = LaszipVlr(layout.get_vlr_data(LASZIP_KEY) or b"")
    expected_items = LaszipVlr.from_layout(layout).items
    if [(item.type, item.size) for item in laszip.items] != [(item.type, item.size) for item in expected_items]:
        raise LidarsegError("is marked as compressed, but its LASzip record is missing or does not match its points")
    supported = [Compressor.LAYERED] if layout.has_extended_format else [Compressor.POINTWISE, Compressor.CHUNKED]
    if laszip.compressor not in supported:
        raise LidarsegError(f"uses the unknown LASzip compressor {laszip.compressor}")
    if laszip.compressor == Compressor.POINTWISE:  # its chunk size field is undefined
        return laszip.with_chunk_size(VARIABLE_CHUNK_SIZE - 1)
    if laszip.chunk_size == 0:  # LAStools writes this for the variable-size chunks of COPC
        return laszip.with_chunk_size(VARIABLE_CHUNK_SIZE)
    return laszip


def _create_chunk_table_error() -> LidarsegError:
    return LidarsegError("is truncated or damaged: its LAZ chunk table is missing or does not match its header")
