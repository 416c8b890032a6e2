"""Descriptors of extra-bytes fields (LAS 1.4 R15, table 24). Each is kept as its original 192 bytes."""

import struct
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from lidarseg.core.errors import LidarsegError

# Data type, options, name, no-data values, three scales, three offsets, description. Minimum and maximum are skipped.
DESCRIPTOR = struct.Struct("<2xBB32s4x24s48x3d3d32s")
DATA_TYPE_INDEX, OPTIONS_INDEX = 2, 3
NAME_SLICE, DESCRIPTION_SLICE = slice(4, 36), slice(160, 192)
STRING_BYTES = 32
NO_SCALES_OR_OFFSETS = (0.0,) * 6

UNDOCUMENTED_TYPE = 0  # for it, the options byte holds the size
SCALAR_TYPES = ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f4", "<f8")  # data types 1 to 10
MAX_DATA_TYPE = 30  # 11 to 30 are the deprecated pairs and triples
NO_DATA_BIT, RANGE_BITS, SCALE_BIT, OFFSET_BIT = 0x01, 0x06, 0x08, 0x10

DESCRIPTION_PREFIX = "lidarseg: "  # distinguishes the fields that lidarseg adds from others of the same name
# PDAL and others rewrite descriptors without the description and the no-data value, so bands are identified by name.
BAND_FIELD_NAMES = ("intensity_mir", "intensity_nir", "intensity_green")
BAND_NO_DATA = -9999.0


def decode_las_string(data: bytes) -> str:
    """Return the text of a null-padded LAS string."""
    return data.split(b"\0")[0].decode(errors="replace")


def _encode_las_string(text: str) -> bytes:
    """Truncate at a character boundary, leaving room for the terminating null."""
    return text.encode()[: STRING_BYTES - 1].decode(errors="ignore").encode().ljust(STRING_BYTES, b"\0")


class FieldEncoding(NamedTuple):
    """Everything that determines the values of a field's stored bytes."""

    dtype: np.dtype
    scale: float
    offset: float
    no_data: float | None


@dataclass(frozen=True)
class ExtraBytesDescriptor:
    """One extra-bytes field. `former_name` is its name in the source file, if it has been renamed since."""

    descriptor: bytes
    former_name: str | None = field(default=None, compare=False)

    @classmethod
    def from_dtype(
        cls, name: str, dtype: np.dtype | str, description: str = "", no_data: float | None = None
    ) -> "ExtraBytesDescriptor":
        """Describe an unscaled scalar field. `no_data` is for floating-point types only."""
        data_type = [np.dtype(scalar_type) for scalar_type in SCALAR_TYPES].index(np.dtype(dtype)) + 1
        options, no_data_bytes = (0, b"") if no_data is None else (NO_DATA_BIT, struct.pack("<d", no_data))
        name_bytes, description_bytes = _encode_las_string(name), _encode_las_string(description)
        return cls(
            DESCRIPTOR.pack(data_type, options, name_bytes, no_data_bytes, *NO_SCALES_OR_OFFSETS, description_bytes)
        )

    @classmethod
    def create_undocumented(cls, name: str, size: int) -> "ExtraBytesDescriptor":
        """Describe `size` bytes of unknown type."""
        return cls(DESCRIPTOR.pack(UNDOCUMENTED_TYPE, size, name.encode(), b"", *NO_SCALES_OR_OFFSETS, b""))

    @property
    def name(self) -> str:
        return decode_las_string(self.descriptor[NAME_SLICE])

    @property
    def original_name(self) -> str:
        return self.name if self.former_name is None else self.former_name

    @property
    def description(self) -> str:
        return decode_las_string(self.descriptor[DESCRIPTION_SLICE])

    @property
    def is_lidarseg_field(self) -> bool:
        return self.description.startswith(DESCRIPTION_PREFIX)

    @property
    def dtype(self) -> np.dtype:
        data_type = self.descriptor[DATA_TYPE_INDEX]
        if data_type > MAX_DATA_TYPE:
            raise LidarsegError(f"the extra-bytes field {self.name!r} has the unknown data type {data_type}")
        if data_type == UNDOCUMENTED_TYPE:
            return np.dtype(("u1", (self.descriptor[OPTIONS_INDEX],)))
        further_elements, type_index = divmod(data_type - 1, len(SCALAR_TYPES))
        if further_elements:
            return np.dtype((SCALAR_TYPES[type_index], (1 + further_elements,)))
        return np.dtype(SCALAR_TYPES[type_index])

    @property
    def encoding(self) -> FieldEncoding:
        data_type, options, _, no_data_bytes, scale, _, _, offset, *_ = DESCRIPTOR.unpack(self.descriptor)
        if data_type == UNDOCUMENTED_TYPE:
            options = 0
        no_data = None
        if options & NO_DATA_BIT:  # stored in the 8-byte type of the same kind
            no_data = np.frombuffer(no_data_bytes, f"<{self.dtype.base.kind}8")[0].item()
        elif self.original_name.lower() in BAND_FIELD_NAMES and self.dtype.kind == "f":
            no_data = BAND_NO_DATA
        scale = scale if options & SCALE_BIT else 1.0
        offset = offset if options & OFFSET_BIT else 0.0
        return FieldEncoding(self.dtype, scale, offset, no_data)

    def decode_values(self, stored: np.ndarray) -> np.ndarray:
        """Apply the scale and offset to `stored`, and replace the no-data value with NaN."""
        _, scale, offset, no_data = self.encoding
        with np.errstate(all="ignore"):
            values = stored if (scale, offset) == (1, 0) else stored * scale + offset
            return values if no_data is None else np.where(stored == no_data, np.nan, values)

    def with_name(self, name: str) -> "ExtraBytesDescriptor":
        """Return a renamed descriptor that remembers `original_name`."""
        descriptor = bytearray(self.descriptor)
        descriptor[NAME_SLICE] = _encode_las_string(name)
        return ExtraBytesDescriptor(bytes(descriptor), self.original_name)

    def without_range(self) -> "ExtraBytesDescriptor":
        """Return the descriptor without its minimum and maximum, for a file that also holds other points."""
        descriptor = bytearray(self.descriptor)
        if descriptor[DATA_TYPE_INDEX] != UNDOCUMENTED_TYPE:
            descriptor[OPTIONS_INDEX] &= ~RANGE_BITS
        return replace(self, descriptor=bytes(descriptor))
