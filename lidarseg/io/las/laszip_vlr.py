"""The LASzip VLR, which says how the points of a LAZ file are compressed."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import lazrs

from lidarseg.io.las.layout import LasLayout

VARIABLE_CHUNK_SIZE = 0xFFFFFFFF
FIRST_LAYERED_WAVEFORM_FORMAT = 9
FIXED_FIELDS = struct.Struct("<H10xI16xH")  # compressor, chunk size, item count
CHUNK_SIZE_SLICE = slice(12, 16)
ITEM = struct.Struct("<3H")  # type, size, version


class Compressor(IntEnum):
    POINTWISE = 1  # LASzip 1: one chunk, and no chunk table
    CHUNKED = 2
    LAYERED = 3  # point formats 6 to 10


class ItemType(IntEnum):
    WAVE_PACKET_13 = 9
    POINT_14 = 10
    RGB_14 = 11
    RGB_NIR_14 = 12
    WAVE_PACKET_14 = 13


LAYER_COUNTS: dict[int, int] = {
    ItemType.POINT_14: 9,
    ItemType.RGB_14: 1,
    ItemType.RGB_NIR_14: 2,
    ItemType.WAVE_PACKET_14: 1,
}
WAVE_PACKET_BYTES = 29


class LaszipItem(NamedTuple):
    """A group of fields with its own coder."""

    type: int
    size: int
    version: int


@dataclass(frozen=True)
class LaszipVlr:
    """The payload of the VLR. Check `items` before any other property, since it is empty if `data` is truncated."""

    data: bytes

    @classmethod
    def from_layout(cls, layout: LasLayout, variable_chunks: bool = False) -> "LaszipVlr":
        """Return the settings with which lidarseg compresses points of `layout`."""
        extra_byte_count = layout.dtype.itemsize - layout.standard_format.size
        variable_chunks = variable_chunks or layout.point_format >= FIRST_LAYERED_WAVEFORM_FORMAT
        vlr = lazrs.LazVlr.new_for_compression(layout.point_format, extra_byte_count, variable_chunks)
        # lazrs marks the wave packets of formats 4 and 5 as version 2, which LASzip rejects.
        rejected, accepted = (ITEM.pack(ItemType.WAVE_PACKET_13, WAVE_PACKET_BYTES, version) for version in (2, 1))
        return cls(bytes(vlr.record_data()).replace(rejected, accepted))

    @property
    def items(self) -> list[LaszipItem]:
        if len(self.data) < FIXED_FIELDS.size:
            return []
        _, _, item_count = FIXED_FIELDS.unpack_from(self.data)
        item_bytes = self.data[FIXED_FIELDS.size :][: item_count * ITEM.size]
        if len(item_bytes) < item_count * ITEM.size:
            return []
        return [LaszipItem(*values) for values in ITEM.iter_unpack(item_bytes)]

    @property
    def compressor(self) -> int:
        return FIXED_FIELDS.unpack_from(self.data)[0]

    @property
    def chunk_size(self) -> int:
        """The points in each chunk, or `VARIABLE_CHUNK_SIZE`."""
        return FIXED_FIELDS.unpack_from(self.data)[1]

    @property
    def layer_count(self) -> int:
        """The layers in a chunk of the layered compressor. Each extra byte is a layer of its own."""
        return sum(LAYER_COUNTS.get(item.type, item.size) for item in self.items)

    def with_chunk_size(self, chunk_size: int) -> "LaszipVlr":
        data = bytearray(self.data)
        data[CHUNK_SIZE_SLICE] = struct.pack("<I", chunk_size)
        return LaszipVlr(bytes(data))

    def to_lazrs(self) -> lazrs.LazVlr:
        return lazrs.LazVlr(self.data)
