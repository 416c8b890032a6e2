"""Write a modified LAZ file by copying the compressed layers that do not change.

In point formats 6 to 8, a LAZ chunk stores each field as a separately coded layer. No layer depends on the class, the
flags or an extra byte, so those can be replaced while all others are copied from the input without being decoded.
"""

import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import lazrs
import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.parallel import map_parallel
from lidarseg.io.cloud import Cloud
from lidarseg.io.formats import is_plain_laz_path
from lidarseg.io.las.header import FIRST_EXTENDED_FORMAT
from lidarseg.io.las.laszip_vlr import FIRST_LAYERED_WAVEFORM_FORMAT, VARIABLE_CHUNK_SIZE, LaszipVlr
from lidarseg.io.las.layout import LasLayout, count_extra_bytes
from lidarseg.io.las.laz import CHUNK_TABLE_OFFSET, LazDecoder, create_layer_sizes_struct
from lidarseg.io.las.reader import FLAG_FIELDS, LasFile

CLASSIFICATION_LAYER, FLAGS_LAYER = 2, 3
LAYER_BY_FIELD = {"classification": CLASSIFICATION_LAYER, **dict.fromkeys(FLAG_FIELDS, FLAGS_LAYER)}

ExtraByteMap = list[int | None]
"""For each extra byte of the output, its index among those of an input, or None if it must be encoded."""


@dataclass(frozen=True)
class LayeredChunk:
    """One LAZ chunk of the layered compressor."""

    first_point: memoryview
    point_count: int
    layers: list[memoryview]

    @classmethod
    def from_bytes(cls, data: memoryview, record_size: int, layer_count: int) -> "LayeredChunk":
        """Split the chunk at the start of `data`."""
        sizes_struct = create_layer_sizes_struct(layer_count)
        point_count, *layer_sizes = sizes_struct.unpack_from(data, record_size)
        offset = record_size + sizes_struct.size
        layers = []
        for size in layer_sizes:
            layers.append(data[offset : offset + size])
            offset += size
        return cls(data[:record_size], point_count, layers)

    @property
    def byte_count(self) -> int:
        return len(self.first_point) + create_layer_sizes_struct(len(self.layers)).size + sum(map(len, self.layers))

    def write_to(self, stream: IO[bytes]) -> None:
        sizes = create_layer_sizes_struct(len(self.layers)).pack(self.point_count, *map(len, self.layers))
        stream.writelines([self.first_point, sizes, *self.layers])


class LayerCopy:
    """A plan for writing the points of `sources`, one file after another. `plan_layer_copy` creates it.

    Attributes:
        required_fields: The fields that the caller must decode, for `Cloud.iter_chunks`.
        laszip: The compression settings of the output.
    """

    def __init__(self, sources: Sequence[LasFile], target: LasLayout, changed_fields: Collection[str]) -> None:
        self._sources = sources
        self._target = target
        self._changed_fields = changed_fields
        self.required_fields = ("Z", "classification", "withheld", *changed_fields)  # Z is for the header's bounds
        chunk_size = _get_decoder(sources[0]).laszip.chunk_size if len(sources) == 1 else VARIABLE_CHUNK_SIZE
        self.laszip = LaszipVlr.from_layout(target).with_chunk_size(chunk_size)

    def write_points(self, stream: IO[bytes], chunks: Iterable[np.ndarray]) -> None:
        """Write the LAZ chunks and their table. `chunks` are all points of the sources, in the target layout."""
        table_offset_position = stream.tell()
        stream.write(bytes(CHUNK_TABLE_OFFSET.size))
        chunk_table = []
        for chunk in map_parallel(lambda task: self._replace_layers(*task), self._pair_with_source_chunks(chunks)):
            chunk.write_to(stream)
            chunk_table.append((chunk.point_count, chunk.byte_count))
        table_offset = stream.tell()
        table = io.BytesIO()
        lazrs.write_chunk_table(table, chunk_table, self.laszip.to_lazrs())
        stream.write(table.getvalue())
        stream.seek(table_offset_position)
        stream.write(CHUNK_TABLE_OFFSET.pack(table_offset))

    def _pair_with_source_chunks(
        self, chunks: Iterable[np.ndarray]
    ) -> Iterator[tuple[LayeredChunk, ExtraByteMap, np.ndarray]]:
        """Yield each LAZ chunk of the sources with the output records of its points, as rows of bytes."""
        record_size = self._target.dtype.itemsize
        record_arrays = (points.view(np.uint8).reshape(-1, record_size) for points in chunks)
        pending = np.empty((0, record_size), np.uint8)
        for source in self._sources:
            byte_map = _map_extra_bytes(source.layout, self._target, self._changed_fields)
            for original in _read_layered_chunks(source):
                while len(pending) < original.point_count:
                    pending = np.concatenate([pending, next(record_arrays)]) if len(pending) else next(record_arrays)
                yield original, byte_map, pending[: original.point_count]
                pending = pending[original.point_count :]
        surplus_count = len(pending) + sum(map(len, record_arrays))
        assert not surplus_count, "the output has more points than the sources"

    def _replace_layers(self, original: LayeredChunk, byte_map: ExtraByteMap, records: np.ndarray) -> LayeredChunk:
        # Importing Numba takes longer than opening a file does.
        from lidarseg.io.las.layer_encoder import CLASSIFICATION_OFFSET, FLAGS_OFFSET, encode_layer

        standard_size = self._target.standard_format.size
        standard_layer_count = self.laszip.layer_count - len(byte_map)
        first_point = bytearray(original.first_point[:standard_size])
        layers = original.layers[:standard_layer_count]
        changed_layers = {LAYER_BY_FIELD.get(name) for name in self._changed_fields}
        for layer, offset in ((CLASSIFICATION_LAYER, CLASSIFICATION_OFFSET), (FLAGS_LAYER, FLAGS_OFFSET)):
            if layer in changed_layers:
                first_point[offset] = records[0, offset]
                layers[layer] = encode_layer(records, offset).data
        for offset, source_index in enumerate(byte_map, standard_size):
            if source_index is None:
                first_point.append(records[0, offset])
                layers.append(encode_layer(records, offset).data)
            else:
                first_point.append(original.first_point[standard_size + source_index])
                layers.append(original.layers[standard_layer_count + source_index])
        return LayeredChunk(memoryview(first_point), original.point_count, layers)


def can_copy_layers(cloud: Cloud, output_path: Path) -> bool:
    """Return whether `cloud` is a LAZ file whose layers can be copied to `output_path`."""
    if not (isinstance(cloud, LasFile) and cloud.decoder and is_plain_laz_path(output_path)):
        return False
    laszip = cloud.decoder.laszip
    return (
        FIRST_EXTENDED_FORMAT <= cloud.layout.point_format < FIRST_LAYERED_WAVEFORM_FORMAT
        and laszip.items == LaszipVlr.from_layout(cloud.layout).items  # the same coder versions
        and cloud.decoder.is_parallel(cloud.batch_size)
    )


def plan_layer_copy(
    clouds: Cloud | Sequence[Cloud], layout: LasLayout, output_path: Path, changed_fields: Collection[str]
) -> LayerCopy | None:
    """Return a plan for `CloudStore.write_cloud`, or None if all fields must be decoded and encoded.

    Args:
        clouds: The input, or several. The output must have all of their points, in order.
        layout: The layout of the output. It may add, remove and rename extra fields.
        output_path: The output.
        changed_fields: The fields of `layout` that the caller modifies. Changes to any other field are ignored.
    """
    changed_standard_fields = set(changed_fields) & set(layout.standard_format.dimension_names)
    if not changed_standard_fields <= LAYER_BY_FIELD.keys():
        return None
    sources = []
    for cloud in [clouds] if isinstance(clouds, Cloud) else clouds:
        if not (can_copy_layers(cloud, output_path) and _has_same_encoding(cloud.layout, layout)):
            return None
        assert isinstance(cloud, LasFile)
        sources.append(cloud)
    if len(sources) > 1 and layout.header["minor"] >= 5:  # the header needs the range of all GPS times
        return None
    return LayerCopy(sources, layout, changed_fields)


def _has_same_encoding(source: LasLayout, target: LasLayout) -> bool:
    """Return whether the standard fields are stored alike in both layouts."""
    return (
        source.point_format == target.point_format
        and source.gps_time_offset == target.gps_time_offset
        and all(np.array_equal(source.header[name], target.header[name]) for name in ("scale", "offset"))
    )


def _map_extra_bytes(source: LasLayout, target: LasLayout, changed_fields: Collection[str]) -> ExtraByteMap:
    source_keys = list(source.extra_columns)
    source_indices: ExtraByteMap = []
    for extra, key in zip(target.extras, target.extra_columns):
        if key in source_keys and extra.name not in changed_fields:
            start = count_extra_bytes(source.extras[: source_keys.index(key)])
            source_indices += range(start, start + extra.dtype.itemsize)
        else:
            source_indices += [None] * extra.dtype.itemsize
    return source_indices


def _read_layered_chunks(source: LasFile) -> Iterator[LayeredChunk]:
    decoder = _get_decoder(source)
    with source.path.open("rb") as stream:
        stream.seek(decoder.chunks_start)
        for entry in decoder.chunk_table:
            data = memoryview(stream.read(entry.byte_count))
            if len(data) < entry.byte_count:
                raise FileError(source.name, "was truncated while it was being read")
            yield LayeredChunk.from_bytes(data, source.layout.dtype.itemsize, decoder.laszip.layer_count)


def _get_decoder(source: LasFile) -> LazDecoder:
    assert source.decoder
    return source.decoder
