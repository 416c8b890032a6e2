"""The public header block of LAS 1.5 R00. The headers of earlier versions are prefixes of it."""

import numpy as np

SIGNATURE = b"LASF"
HEADER_DTYPE = np.dtype(
    [
        ("signature", "S4"),
        ("source_id", "<u2"),
        ("encoding", "<u2"),  # the global encoding bits
        ("guid", "V16"),
        ("major", "u1"),
        ("minor", "u1"),
        ("system", "S32"),
        ("software", "S32"),
        ("day", "<u2"),
        ("year", "<u2"),
        ("size", "<u2"),
        ("points_start", "<u4"),
        ("vlr_count", "<u4"),
        ("format", "u1"),
        ("point_size", "<u2"),
        ("legacy_count", "<u4"),
        ("legacy_returns", "<u4", 5),
        ("scale", "<f8", 3),
        ("offset", "<f8", 3),
        ("bounds", "<f8", (3, 2)),  # for each axis: maximum, minimum
        ("waveform_start", "<u8"),  # from LAS 1.3
        ("evlr_start", "<u8"),  # from LAS 1.4
        ("evlr_count", "<u4"),
        ("count", "<u8"),
        ("returns", "<u8", 15),
        ("max_gps_time", "<f8"),  # from LAS 1.5
        ("min_gps_time", "<f8"),
        ("time_offset", "<u2"),
    ]
)
HEADER_SIZES = (227, 227, 227, 235, 375, 393)  # in bytes, by minor version

# Bits of the global encoding
ADJUSTED_GPS_TIME_BIT = 0x01
WAVEFORM_BITS = 0x06
WKT_BIT = 0x10
TIME_OFFSET_BIT = 0x40

# Bits of the point format byte
POINT_FORMAT_MASK = 0x3F
COMPRESSED_BIT = 0x80

FIRST_EXTENDED_FORMAT = 6  # formats from this one on need LAS 1.4, and have 8-bit classes
MAX_POINT_FORMAT = 10
ADJUSTED_GPS_TIME_OFFSET_SECONDS = 1e9
TIME_OFFSET_UNIT_SECONDS = 1e6


def get_field_offset(name: str) -> int:
    """Return the byte offset of a header field."""
    assert HEADER_DTYPE.fields
    return HEADER_DTYPE.fields[name][1]


def decode_header(data: bytes) -> np.ndarray:
    """Return a header as a writable scalar array of `HEADER_DTYPE`. Fields beyond the end of `data` are zero."""
    return np.frombuffer(data.ljust(HEADER_DTYPE.itemsize, b"\0"), HEADER_DTYPE).reshape(()).copy()
