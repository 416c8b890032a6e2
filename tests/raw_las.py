"""LAS at the level of bytes, written from the specification, so that tests do not rely on the reader under test."""

import io
import struct
from dataclasses import dataclass, field
from pathlib import Path

import laspy
import lazrs
import numpy as np
from support import SCENE_ORIGIN

# The byte offset and the struct format of each header field (LAS 1.5 R00).
HEADER_FIELDS = {
    "encoding": (6, "H"),
    "major": (24, "B"),
    "minor": (25, "B"),
    "size": (94, "H"),
    "points_start": (96, "I"),
    "records": (100, "I"),
    "format": (104, "B"),
    "point_size": (105, "H"),
    "legacy_count": (107, "I"),
    "scale": (131, "3d"),
    "offset": (155, "3d"),
    "bounds": (179, "6d"),
    "waveform_start": (227, "Q"),
    "extended_start": (235, "Q"),
    "extended_records": (243, "I"),
    "count": (247, "Q"),
    "gps_time_range": (375, "2d"),  # maximum, minimum
    "time_offset": (391, "H"),
}
HEADER_SIZES = (227, 227, 227, 235, 375, 393)  # by minor version
VLR_HEADER, EVLR_HEADER = struct.Struct("<2x16sHH32x"), struct.Struct("<2x16sHQ32x")
COMPRESSED_BIT, WKT_BIT, ADJUSTED_GPS_TIME_BIT, TIME_OFFSET_BIT = 0x80, 0x10, 0x01, 0x40
DESCRIPTOR_BYTES = 192
POINT_FORMAT_COUNTS = (2, 2, 4, 6, 11)  # by minor version
EXTRA_BYTES, CLASS_NAMES, WAVEFORMS = (b"LASF_Spec", 4), (b"LASF_Spec", 0), (b"LASF_Spec", 65535)
WKT, GEO_KEYS, GEO_DOUBLES = ((b"LASF_Projection", record_id) for record_id in (2112, 34735, 34736))
LASZIP = (b"laszip encoded", 22204)
TYPE_SIZES = (1, 1, 2, 2, 4, 4, 8, 8, 4, 8)


def get_header_field(data, name):
    values = struct.unpack_from("<" + HEADER_FIELDS[name][1], data, HEADER_FIELDS[name][0])
    return values if len(values) > 1 else values[0]


def set_header_fields(data, **fields):
    for name, value in fields.items():
        struct.pack_into("<" + HEADER_FIELDS[name][1], data, HEADER_FIELDS[name][0], *np.atleast_1d(value).tolist())
    return data


def patch_file_header(path, **fields):
    Path(path).write_bytes(set_header_fields(bytearray(Path(path).read_bytes()), **fields))
    return path


def pack_descriptor(name, code, options=0, no_data=b"", scale=0.0, offset=0.0):
    """Return an extra-bytes descriptor with the data type `code`."""
    return struct.pack("<2xBB32s4x24s48xd16xd16x32s", code, options, name.encode(), no_data, scale, offset, b"theirs")


def get_data_type_size(code):
    """Return the bytes of an extra field of data type 1 to 30. Types above 10 are pairs and triples."""
    further_elements, type_index = divmod(code - 1, len(TYPE_SIZES))
    return TYPE_SIZES[type_index] * (1 + further_elements)


def make_geo_key_vlr(keys):
    """Return the key directory for a dictionary of GeoTIFF keys with integer values."""
    return make_geo_key_vlrs(keys)[0]


def make_geo_key_vlrs(keys):
    """Return the key directory and the record of doubles, for keys with integer or float values."""
    rows, doubles = [(1, 1, 0, len(keys))], []
    for key, value in sorted(keys.items()):
        if isinstance(value, float):
            rows.append((key, GEO_DOUBLES[1], 1, len(doubles)))
            doubles.append(value)
        else:
            rows.append((key, 0, 1, value))
    return [(GEO_KEYS, np.array(rows, "<u2").tobytes()), (GEO_DOUBLES, np.array(doubles, "<f8").tobytes())]


def make_wkt_vlr(text):
    return WKT, text.encode() + b"\0"


@dataclass
class RawLas:
    """A LAS file. `records` and `extended` are its VLRs and EVLRs, as pairs of a key and a payload."""

    points: np.ndarray  # uint8, one row for each point
    format: int = 6
    minor: int = 4
    scale: tuple = (0.001,) * 3
    offset: tuple = SCENE_ORIGIN
    records: list = field(default_factory=list)
    extended: list = field(default_factory=list)
    encoding: int = 0
    padding: bytes = b""
    # The file source ID, the GUID, the system, the software and the date.
    identity: bytes = b"\x07\0" + b"guid" * 4 + b"a scanner".ljust(32, b"\0") + b"a program".ljust(32, b"\0") + b"1234"
    time_offset: int = 0  # LAS 1.5, in millions of seconds

    @classmethod
    def from_scene(cls, scene, format=6, scale=(0.001,) * 3, **attributes):
        record = laspy.PackedPointRecord.zeros(len(scene["xyz"]), laspy.PointFormat(format))
        stored_xyz = np.rint(scene["xyz"] / scale).T.astype(np.int32)
        for name, values in (*zip("XYZ", stored_xyz), *scene.items()):
            if name != "xyz":
                record[name] = np.broadcast_to(values, len(record))
        return cls(record.array.view(np.uint8).reshape(-1, record.array.itemsize), format, scale=scale, **attributes)

    @property
    def standard(self):
        """A copy of the standard fields, by name."""
        point_format = laspy.PointFormat(self.format)
        records = self.points[:, : point_format.size].copy().view(point_format.dtype())[:, 0]
        return laspy.PackedPointRecord(records, point_format)

    @property
    def extra(self):
        return self.points[:, laspy.PointFormat(self.format).size :]

    @property
    def xyz(self):
        return self.points[:, :12].copy().view("<i4") * np.array(self.scale) + self.offset

    @property
    def bounds(self):
        """In the header's order: the maximum and the minimum of each axis."""
        return np.c_[self.xyz.max(0), self.xyz.min(0)].ravel() if len(self.points) else np.zeros(6)

    @property
    def descriptors(self):
        data = b"".join(payload for key, payload in self.records + self.extended if key == EXTRA_BYTES)
        return [data[offset : offset + DESCRIPTOR_BYTES] for offset in range(0, len(data), DESCRIPTOR_BYTES)]

    def with_extra(self, columns, *descriptors):
        """Append extra bytes in place, and a VLR with their `descriptors` if there are any."""
        self.points = np.c_[self.points, columns.reshape(len(self.points), -1).view(np.uint8)]
        if descriptors:
            self.records = [*self.records, (EXTRA_BYTES, b"".join(descriptors))]
        return self

    def to_bytes(self, compress=False, chunk=50_000):
        """Return the file's content. `chunk` is the number of points in a LAZ chunk."""
        header_size, vlrs = HEADER_SIZES[self.minor], list(self.records)
        if compress:
            laszip = bytearray(lazrs.LazVlr.new_for_compression(self.format, self.extra.shape[1]).record_data())
            struct.pack_into("<I", laszip, 12, chunk)
            vlrs.append((LASZIP, bytes(laszip)))
        stream = io.BytesIO()
        stream.write(bytes(header_size) + _pack_vlrs(vlrs, VLR_HEADER) + self.padding)
        points_start = stream.tell()
        if compress:
            compressor = lazrs.LasZipCompressor(stream, lazrs.LazVlr(bytes(laszip)))
            compressor.compress_many(self.points.tobytes())
            compressor.done()
        else:
            stream.write(self.points.tobytes())
        points_end = stream.seek(0, io.SEEK_END)
        stream.write(_pack_vlrs(self.extended, EVLR_HEADER))

        header, identity = bytearray(HEADER_SIZES[-1]), self.identity
        header[:94] = b"LASF" + identity[:2] + bytes(2) + identity[2:18] + bytes([1, self.minor]) + identity[18:]
        set_header_fields(
            header,
            encoding=self.encoding,
            size=header_size,
            points_start=points_start,
            records=len(vlrs),
            format=self.format | COMPRESSED_BIT if compress else self.format,
            point_size=self.points.shape[1],
            count=len(self.points),
            legacy_count=len(self.points) if self.format < 6 else 0,
            scale=self.scale,
            offset=self.offset,
            bounds=self.bounds,
            time_offset=self.time_offset,
        )
        if self.extended:
            set_header_fields(header, extended_start=points_end, extended_records=len(self.extended))
            if self.extended[0][0] == WAVEFORMS:
                set_header_fields(header, waveform_start=points_end)
        return bytes(header[:header_size]) + stream.getvalue()[header_size:]

    def write_file(self, path, **options):
        if self.format > 8:  # lazrs keeps the wave packets of several scanner channels only in separate chunks
            options["chunk"] = 1
        Path(path).write_bytes(self.to_bytes(str(path).lower().endswith(".laz"), **options))
        return path

    @classmethod
    def from_file(cls, path):
        data = Path(path).read_bytes()
        minor = get_header_field(data, "minor")
        header_bytes = data[: HEADER_SIZES[minor]].ljust(HEADER_SIZES[-1], b"\0")
        header = {name: get_header_field(header_bytes, name) for name in HEADER_FIELDS}
        points_start = header["points_start"]
        vlrs, vlrs_end = _unpack_vlrs(data, header["size"], header["records"], VLR_HEADER)
        evlrs, _ = _unpack_vlrs(data, header["extended_start"], header["extended_records"], EVLR_HEADER)
        if minor == 3 and header["waveform_start"]:
            evlrs, _ = _unpack_vlrs(data, header["waveform_start"], 1, EVLR_HEADER)

        points = np.zeros((header["count" if minor >= 4 else "legacy_count"], header["point_size"]), np.uint8)
        if header["format"] & COMPRESSED_BIT and len(points):
            stream = io.BytesIO(data)
            stream.seek(points_start)
            lazrs.LasZipDecompressor(stream, dict(vlrs)[LASZIP]).decompress_many(points.reshape(-1))
        else:
            points[:] = np.frombuffer(data[points_start : points_start + points.size], np.uint8).reshape(points.shape)
        return cls(
            points,
            format=header["format"] & 0x3F,
            minor=minor,
            scale=header["scale"],
            offset=header["offset"],
            records=[vlr for vlr in vlrs if vlr[0] != LASZIP],
            extended=evlrs,
            encoding=header["encoding"],
            padding=data[vlrs_end:points_start],
            identity=data[4:6] + data[8:24] + data[26:94],
            time_offset=header["time_offset"],
        )


def _pack_vlrs(vlrs, header_struct):
    return b"".join(header_struct.pack(*key, len(payload)) + payload for key, payload in vlrs)


def _unpack_vlrs(data, offset, count, header_struct):
    vlrs = []
    for _ in range(count):
        user_id, record_id, length = header_struct.unpack_from(data, offset)
        offset += header_struct.size + length
        vlrs.append(((user_id.split(b"\0")[0], record_id), data[offset - length : offset]))
    return vlrs, offset


def assert_only_classified(source, output):
    """Assert that `output` differs from `source` only by its classes, a confidence byte and lidarseg's VLRs."""
    before = source if isinstance(source, RawLas) else RawLas.from_file(source)
    after = RawLas.from_file(output)
    for name in ("format", "minor", "scale", "offset", "encoding", "padding", "identity", "time_offset"):
        assert getattr(after, name) == getattr(before, name), name
    unchanged_bits = np.full(before.points.shape[1], 0xFF, np.uint8)
    if before.format > 5:
        unchanged_bits[16], reserved_codes = 0, [7, 18]
    else:
        unchanged_bits[15], reserved_codes = 0b11100000, [7, 12, 18]
    assert np.array_equal(after.points[:, :-1] & unchanged_bits, before.points & unchanged_bits)

    old_codes, new_codes = (np.asarray(raw.standard["classification"]) for raw in (before, after))
    is_kept = np.isin(old_codes, reserved_codes) | np.asarray(before.standard["withheld"], bool)
    assert np.array_equal(new_codes[is_kept], old_codes[is_kept])
    confidence = after.points[~is_kept, -1]
    assert np.all(new_codes[~is_kept] > 0) and np.all((confidence > 0) & (confidence <= 100))

    assert after.descriptors[: len(before.descriptors)] == before.descriptors
    for old_vlrs, new_vlrs in ((before.records, after.records), (before.extended, after.extended)):
        kept_vlrs = [(key, payload) for key, payload in old_vlrs if key != EXTRA_BYTES and key[0] != b"copc"]
        assert new_vlrs[: len(kept_vlrs)] == kept_vlrs
        assert {key for key, _ in new_vlrs[len(kept_vlrs) :]} <= {EXTRA_BYTES, CLASS_NAMES, (b"lidarseg", 1)}
    assert np.allclose(get_header_field(Path(output).read_bytes(), "bounds"), after.bounds, rtol=1e-14)


def generate_random_las(rng, count=60, minor=None, format=None):
    """Return a file with any version, format, scale, extra bytes and VLRs. All but the coordinates is random bytes."""
    minor = int(rng.choice([0, 1, 2, 3, 4, 4, 4, 4])) if minor is None else minor
    format = int(rng.integers(POINT_FORMAT_COUNTS[minor])) if format is None else format
    points = rng.integers(0, 256, (count, laspy.PointFormat(format).size), np.uint8)
    scale = tuple(rng.choice([0.1, 0.01, 0.001, 0.00025, 0.0001], 3).tolist())
    points[:, :12] = (rng.uniform(-1, 1, (count, 3)) * (5, 5, 1) / scale).astype("<i4", order="C").view(np.uint8)
    offset = tuple((SCENE_ORIGIN + rng.uniform(0, 0.2, 3).round(rng.integers(0, 7))).tolist())
    encoding = (WKT_BIT if format > 5 else 0) | (ADJUSTED_GPS_TIME_BIT if minor > 1 else 0)
    raw = RawLas(points, format, minor, scale, offset, encoding=encoding)
    raw.padding = rng.bytes(rng.choice([0, 0, 2, 31]))
    raw.records = [((b"maker", int(length)), rng.bytes(length)) for length in rng.integers(0, 90, rng.integers(3))]
    if rng.integers(2):
        raw.records.append(make_geo_key_vlr({1024: 1, 3072: 32617}))
    scale_and_offset_bits = 0x18
    for group in range(rng.integers(3)):
        codes = rng.integers(1, 31, rng.integers(1, 4)).tolist()
        descriptors = [
            pack_descriptor(f"f{group}{index}_{code}", code, 0 if code % 3 else scale_and_offset_bits, b"", 0.5, 3)
            for index, code in enumerate(codes)
        ]
        raw.with_extra(rng.integers(0, 256, (count, sum(map(get_data_type_size, codes))), np.uint8), *descriptors)
    if rng.random() < 0.25:  # bytes without a descriptor
        raw.with_extra(rng.integers(0, 256, (count, rng.integers(1, 40)), np.uint8))
    if minor > 2 and format in (4, 5, 9, 10) and rng.random() < 0.5:
        raw.extended = [(WAVEFORMS, rng.bytes(100))]
    if minor == 4 and rng.random() < 0.5:
        raw.extended.append(((b"maker", 1), rng.bytes(80)))
    return raw
