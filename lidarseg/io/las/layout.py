"""`LasLayout`: everything in a LAS file except its points.

laspy supplies the point formats. The header and the VLRs are kept as bytes, because laspy re-encodes the VLRs that it
knows, drops a second extra-bytes VLR, and allocates whatever size a header claims.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from typing import Any

import laspy
import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.extra_bytes import BAND_FIELD_NAMES, DESCRIPTOR, STRING_BYTES, ExtraBytesDescriptor
from lidarseg.io.las.header import (
    ADJUSTED_GPS_TIME_BIT,
    ADJUSTED_GPS_TIME_OFFSET_SECONDS,
    FIRST_EXTENDED_FORMAT,
    SIGNATURE,
    TIME_OFFSET_BIT,
    TIME_OFFSET_UNIT_SECONDS,
    WKT_BIT,
    decode_header,
)
from lidarseg.io.las.vlr import MAX_VLR_BYTES, PROVENANCE_KEY, WKT_KEY, Vlr, VlrKey

GENERATING_SOFTWARE = b"lidarseg"
MAX_POINT_BYTES = 0xFFFF
MAX_EXTRA_FIELDS = MAX_VLR_BYTES // DESCRIPTOR.size
FIELD_NAME_ALIASES = {"infrared": "nir", "scanchannel": "scannerchannel"}


@dataclass(frozen=True, eq=False)
class LasLayout:
    """An immutable header, VLRs and point format. The `with_*` methods return modified copies.

    Attributes:
        header: A scalar array of `HEADER_DTYPE`. Its counts, sizes and bounds are recomputed on writing.
        point_format: 0 to 10.
        extras: The extra-bytes fields. They cover every byte after the standard fields.
        header_padding: User-defined bytes at the end of the header.
        vlr_padding: User-defined bytes between the VLRs and the points.
    """

    header: np.ndarray
    point_format: int
    extras: tuple[ExtraBytesDescriptor, ...] = ()
    vlrs: tuple[Vlr, ...] = ()
    evlrs: tuple[Vlr, ...] = ()
    header_padding: bytes = b""
    vlr_padding: bytes = b""

    @classmethod
    def from_point_format(cls, point_format: int, scale: Any, offset: Any, wkt: str = "") -> "LasLayout":
        """Return the layout of a new LAS 1.4 file, dated today. `scale` and `offset` are scalars or XYZ triples."""
        today = datetime.now(UTC).timetuple()
        layout = cls(decode_header(SIGNATURE), point_format).with_wkt(wkt)
        return layout.with_header(
            major=1,
            minor=4,
            encoding=WKT_BIT,
            system=b"OTHER",
            software=GENERATING_SOFTWARE,
            day=today.tm_yday,
            year=today.tm_year,
            scale=scale,
            offset=offset,
        )

    @cached_property
    def standard_format(self) -> laspy.PointFormat:
        """The point format without extra bytes."""
        return laspy.PointFormat(self.point_format)

    @property
    def has_extended_format(self) -> bool:
        return self.point_format >= FIRST_EXTENDED_FORMAT

    @cached_property
    def dtype(self) -> np.dtype:
        """The point record. Extra fields are named by position, since files repeat names and reuse standard ones."""
        extras = [(f"extra {index}", extra.dtype) for index, extra in enumerate(self.extras)]
        return np.dtype([*self.standard_format.dtype().descr, *extras])

    @cached_property
    def extra_columns(self) -> dict[tuple, str]:
        """Each extra field's name in `dtype`, by a key that identifies it in another layout even after renaming."""
        keys = [(extra.original_name, extra.is_lidarseg_field, repr(extra.encoding)) for extra in self.extras]
        return {(*key, keys[:index].count(key)): f"extra {index}" for index, key in enumerate(keys)}

    @cached_property
    def field_names(self) -> list[str]:
        return [*self.standard_format.dimension_names, *(extra.name for extra in self.extras)]

    @property
    def is_fused(self) -> bool:
        return any(map(self.find_field, BAND_FIELD_NAMES))

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """What lidarseg recorded in a file that it wrote. Empty for any other file."""
        try:
            provenance = json.loads(self.get_vlr_data(PROVENANCE_KEY) or b"{}")
        except (ValueError, RecursionError):
            return {}
        return provenance if isinstance(provenance, dict) else {}

    @property
    def gps_time_offset(self) -> float | None:
        """The seconds to add to a stored time to get standard GPS time, or None for GPS week time."""
        encoding = int(self.header["encoding"])
        if not encoding & ADJUSTED_GPS_TIME_BIT:
            return None
        if self.header["minor"] >= 5 and encoding & TIME_OFFSET_BIT:
            return int(self.header["time_offset"]) * TIME_OFFSET_UNIT_SECONDS
        return ADJUSTED_GPS_TIME_OFFSET_SECONDS

    def find_field(self, name: str) -> str | None:
        """Return the entry of `field_names` for a name in laspy's spelling (`user_data`) or PDAL's (`UserData`)."""
        if name in self.field_names:
            return name
        normalized_name = normalize_field_name(name)
        return next((field for field in self.field_names if normalize_field_name(field) == normalized_name), None)

    def find_extra_index(self, name: str) -> int | None:
        """Return the position in `extras` of an entry of `field_names`, or None for a standard field."""
        index = self.field_names.index(name) - (len(self.field_names) - len(self.extras))
        return index if index >= 0 else None

    def find_available_name(self, name: str, dtype: str) -> str:
        """Return the name for a field that lidarseg adds: `name`, with a prefix if another program's field has it."""
        reusable = {extra.name for extra in self.extras if extra.is_lidarseg_field and extra.dtype == np.dtype(dtype)}
        candidates = (candidate[: STRING_BYTES - 1] for candidate in _generate_prefixed_names("lidarseg", name))
        return next(candidate for candidate in candidates if candidate in reusable or not self.find_field(candidate))

    def get_stored_field(self, points: np.ndarray, name: str) -> Any:
        """Return a writable view of the unscaled values of the field `name` in the records `points`."""
        index = self.find_extra_index(name)
        if index is None:
            return laspy.PackedPointRecord(points, self.standard_format)[name]
        return points[f"extra {index}"]

    def get_field_values(self, points: np.ndarray, name: str) -> np.ndarray:
        """Return a field's values, shape (point_count,). Extra fields are scaled, and NaN where they have no data."""
        stored = np.asarray(self.get_stored_field(points, name))
        if stored.ndim > 1:
            raise LidarsegError(f"the field '{name}' holds several numbers for each point, where one is needed")
        index = self.find_extra_index(name)
        return stored if index is None else self.extras[index].decode_values(stored)

    def scale_coordinates(self, stored_xyz: np.ndarray) -> np.ndarray:
        """Convert stored integers, shape (..., 3), to coordinates in the file's units."""
        return stored_xyz * self.header["scale"] + self.header["offset"]

    def get_vlr_data(self, key: VlrKey) -> bytes | None:
        """Return a record's payload. An EVLR takes precedence, since appending one is how a file is corrected."""
        return next((bytes(vlr.data) for vlr in (*self.evlrs, *self.vlrs) if vlr.key == key), None)

    def with_header(self, **changes: Any) -> "LasLayout":
        """Set fields of `HEADER_DTYPE`."""
        header = self.header.copy()
        for name, value in changes.items():
            header[name] = value
        return replace(self, header=header)

    def with_gps_time_type(self, source: "LasLayout") -> "LasLayout":
        """Take the GPS time type of `source`. Before LAS 1.5, offset time becomes adjusted standard time."""
        time_bits = ADJUSTED_GPS_TIME_BIT | TIME_OFFSET_BIT
        keeps_offset = self.header["minor"] >= 5 and source.header["minor"] >= 5
        copied_bits = int(source.header["encoding"]) & (time_bits if keeps_offset else ADJUSTED_GPS_TIME_BIT)
        encoding = int(self.header["encoding"]) & ~time_bits | copied_bits
        return self.with_header(encoding=encoding, time_offset=source.header["time_offset"] if keeps_offset else 0)

    def without_vlrs(self, keys: Collection[VlrKey]) -> "LasLayout":
        """Remove the VLRs and EVLRs that have one of `keys`."""
        vlrs = tuple(vlr for vlr in self.vlrs if vlr.key not in keys)
        evlrs = tuple(vlr for vlr in self.evlrs if vlr.key not in keys)
        return replace(self, vlrs=vlrs, evlrs=evlrs)

    def with_vlr(self, vlr: Vlr) -> "LasLayout":
        """Append `vlr`, in place of any VLR or EVLR with its key."""
        layout = self.without_vlrs([vlr.key])
        return replace(layout, vlrs=(*layout.vlrs, vlr))

    def with_provenance(self, provenance: dict[str, Any]) -> "LasLayout":
        """Store the JSON-serializable `provenance`, in place of any earlier one."""
        return self.with_vlr(
            Vlr.from_key(PROVENANCE_KEY, json.dumps(provenance).encode(), "How lidarseg made this file")
        )

    def with_wkt(self, wkt: str) -> "LasLayout":
        """Set the WKT record, unless `wkt` is empty."""
        return self.with_vlr(Vlr.from_key(WKT_KEY, wkt.encode() + b"\0", "OGC WKT")) if wkt else self

    def with_extras(self, added: Sequence[ExtraBytesDescriptor]) -> "LasLayout":
        """Append extra fields. One whose name exists is skipped, so that the existing field is reused."""
        extras = (*self.extras, *(extra for extra in added if extra.name not in self.field_names))
        if len(extras) > MAX_EXTRA_FIELDS or self.standard_format.size + count_extra_bytes(extras) > MAX_POINT_BYTES:
            raise LidarsegError("has too many extra bytes to take more fields")
        return replace(self, extras=extras)

    def rename_conflicting_dimensions(self, names: Collection[str]) -> "LasLayout":
        """Rename other programs' extra fields that have one of `names`, in any spelling, to `source_NAME`."""
        reserved_names = set(map(normalize_field_name, names))
        layout = self
        for index, extra in enumerate(self.extras):
            if not extra.is_lidarseg_field and normalize_field_name(extra.name) in reserved_names:
                candidates = _generate_prefixed_names("source", extra.name)
                new_name = next(candidate for candidate in candidates if not layout.find_field(candidate))
                extras = (*layout.extras[:index], extra.with_name(new_name), *layout.extras[index + 1 :])
                layout = replace(layout, extras=extras)
        return layout


def normalize_field_name(name: str) -> str:
    """Remove the differences between laspy's, PDAL's and CloudCompare's spellings of a field name."""
    normalized_name = "".join(character for character in name.lower() if character.isalnum())
    return FIELD_NAME_ALIASES.get(normalized_name, normalized_name)


def count_extra_bytes(extras: Iterable[ExtraBytesDescriptor]) -> int:
    """Return the bytes that `extras` take in each point record."""
    return sum(extra.dtype.itemsize for extra in extras)


def _generate_prefixed_names(prefix: str, name: str) -> Iterator[str]:
    """Yield NAME, PREFIX_NAME, PREFIX2_NAME, PREFIX3_NAME and so on."""
    yield name
    yield f"{prefix}_{name}"
    for number in count(2):
        yield f"{prefix}{number}_{name}"
