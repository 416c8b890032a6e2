"""`LasFile`: a validated LAS, LAZ or COPC file, read in chunks."""

import hashlib
import mmap
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import lazrs
import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import LidarsegError, attach_file_context
from lidarseg.io.cloud import Cloud
from lidarseg.io.crs import parse_crs
from lidarseg.io.las.header import POINT_FORMAT_MASK, get_field_offset
from lidarseg.io.las.layout import GENERATING_SOFTWARE
from lidarseg.io.las.laz import LazDecoder
from lidarseg.io.las.parser import parse_layout
from lidarseg.io.las.projection import with_default_crs

CHUNK_BYTES = 24 << 20  # read at a time: enough LAZ chunks for all cores, and small enough to stay in cache
CHUNK_POINT_MULTIPLE = 100_000  # an even number of the usual LAZ chunks
DIGEST_LENGTH = 20  # hexadecimal digits
BASE_LAYER = lazrs.SELECTIVE_DECOMPRESS_XY_RETURNS_CHANNEL  # always decoded
FLAG_FIELDS = ("synthetic", "key_point", "withheld", "overlap", "scan_direction_flag", "edge_of_flight_line")
FIELD_LAYERS = {
    **dict.fromkeys(("X", "Y", "return_number", "number_of_returns", "scanner_channel"), BASE_LAYER),
    **dict.fromkeys(FLAG_FIELDS, lazrs.SELECTIVE_DECOMPRESS_FLAGS),
    "Z": lazrs.SELECTIVE_DECOMPRESS_Z,
    "classification": lazrs.SELECTIVE_DECOMPRESS_CLASSIFICATION,
    "intensity": lazrs.SELECTIVE_DECOMPRESS_INTENSITY,
    "scan_angle": lazrs.SELECTIVE_DECOMPRESS_SCAN_ANGLE,
    "user_data": lazrs.SELECTIVE_DECOMPRESS_USER_DATA,
    "point_source_id": lazrs.SELECTIVE_DECOMPRESS_POINT_SOURCE_ID,
    "gps_time": lazrs.SELECTIVE_DECOMPRESS_GPS_TIME,
}


class LasFile(Cloud):
    """A LAS or LAZ file whose header has been validated against its size.

    Attributes:
        path: The file. It may be a converted copy of the one that the user named.
        decoder: None for uncompressed LAS.
    """

    def __init__(
        self,
        path: Path,
        units: str | None = None,
        name: str | None = None,
        default_crs: str | None = None,
        input_root: Path | None = None,
    ) -> None:
        """Open `path`. `default_crs` is the value of `--crs`; see `Cloud` for the other parameters."""
        self.path = path.absolute()
        self.units = units
        self.name = name or str(path)
        self.input_root = input_root
        self.cached_chunks = None
        self.decoder: LazDecoder | None = None
        self._default_crs = default_crs
        self._cached_layers: int | None = None
        with attach_file_context(self.name), path.open("rb") as stream:
            if not path.stat().st_size:
                raise LidarsegError("is empty")
            file = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
            self.layout = parse_layout(file)
            header = self.layout.header
            points_end = int(header["evlr_start"]) if self.layout.evlrs else len(file)
            self.point_count = int(header["count"]) or int(header["legacy_count"])
            if int(header["format"]) & ~POINT_FORMAT_MASK:
                self.decoder = LazDecoder(file, self.layout, points_end, self.point_count)
            else:
                self.point_count = self._count_uncompressed_points(file[int(header["points_start"]) : points_end])
            if default_crs:
                self.layout = with_default_crs(self.layout, parse_crs(default_crs))

    def __reduce__(self) -> tuple[type, tuple]:
        """Another process reopens the file."""
        return LasFile, (self.path, self.units, self.name, self._default_crs, self.input_root)

    def _count_uncompressed_points(self, data: memoryview) -> int:
        record_size = self.layout.dtype.itemsize
        claimed_count, stored_count = self.point_count, len(data) // record_size
        # A writer that could not seek left the count at 0, and one that knows only LAS 1.2 updates the legacy count.
        if claimed_count == 0 or stored_count == self.layout.header["legacy_count"] > 0:
            return stored_count
        if stored_count < claimed_count:
            raise LidarsegError(
                f"is truncated: its header counts {claimed_count:,} points, and it holds {stored_count:,}"
            )
        if np.frombuffer(data[claimed_count * record_size : stored_count * record_size], np.uint8).any():
            raise LidarsegError(
                f"holds {stored_count:,} points, but its header counts {claimed_count:,}; repair the header"
            )
        return claimed_count

    @property
    def batch_size(self) -> int:
        """The approximate number of points in each array of `iter_chunks`."""
        size = CHUNK_BYTES // self.layout.dtype.itemsize
        return size - size % CHUNK_POINT_MULTIPLE or size

    @contextmanager
    def cache_chunks(self, store: ArrayStore, only: Collection[str] | None = None) -> Iterator[None]:
        """Decode a LAZ file once for all passes inside the block.

        With `only`, as in `iter_chunks`, a pass that asks for other fields decodes the file again.
        """
        if self.decoder is None or self.cached_chunks is not None:
            yield
            return
        chunks = [store.store_array(points) for points in self.iter_chunks(only)]
        self.cached_chunks, self._cached_layers = chunks, self._select_layers(only)
        try:
            yield
        finally:
            self.cached_chunks = None

    def iter_chunks(self, only: Collection[str] | None = None) -> Iterator[np.ndarray]:
        layers = self._select_layers(only)
        if self.cached_chunks is not None and _contains_layers(self._cached_layers, layers):
            yield from super().iter_chunks()
            return
        with attach_file_context(self.name), self.path.open("rb") as stream:
            if self.decoder:
                yield from self.decoder.iter_batches(stream, self.batch_size, layers)
                return
            stream.seek(int(self.layout.header["points_start"]))
            for start in range(0, self.point_count, self.batch_size):
                expected_count = min(self.batch_size, self.point_count - start)
                points = np.fromfile(stream, self.layout.dtype, expected_count)
                if len(points) < expected_count:
                    raise LidarsegError("was truncated while it was being read")
                yield points

    def _select_layers(self, fields: Collection[str] | None) -> int | None:
        """Return the mask of the LAZ layers that hold `fields`, or None for all layers."""
        if fields is None or not self.layout.has_extended_format:
            return None
        layers = BASE_LAYER
        for name in filter(None, map(self.layout.find_field, fields)):
            if self.layout.find_extra_index(name) is not None:
                layers |= lazrs.SELECTIVE_DECOMPRESS_ALL_EXTRA_BYTES
            elif name in FIELD_LAYERS:
                layers |= FIELD_LAYERS[name]
            else:
                return None
        return layers

    def _read_first_point(self) -> np.ndarray:
        """LAZ stores the first point of each chunk uncompressed."""
        offset = self.decoder.chunks_start if self.decoder else int(self.layout.header["points_start"])
        return np.resize(np.fromfile(self.path, "<i4", 3, offset=offset), 3)

    @cached_property
    def digest(self) -> str:
        """A prefix of the file's SHA-256. It ignores the date of a converted copy, which changes from run to run."""
        with attach_file_context(self.name), self.path.open("rb") as stream:
            start = bytearray(stream.read(get_field_offset("size")))
            if self.layout.header["software"] == GENERATING_SOFTWARE:
                date_offset = get_field_offset("day")
                start[date_offset:] = bytes(len(start) - date_offset)
            return hashlib.file_digest(stream, lambda: hashlib.sha256(start)).hexdigest()[:DIGEST_LENGTH]


def _contains_layers(available: int | None, requested: int | None) -> bool:
    return available is None or (requested is not None and not requested & ~available)
