"""The parts of an output file around its points: the header, the VLRs and the EVLRs."""

import io
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.header import COMPRESSED_BIT, HEADER_SIZES
from lidarseg.io.las.laszip_vlr import LaszipVlr
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.vlr import (
    COPC_USER_ID,
    EVLR_HEADER,
    EXTRA_BYTES_KEY,
    LASTOOLS_INDEX_KEY,
    LASZIP_KEY,
    MAX_VLR_BYTES,
    VLR_HEADER,
    Vlr,
)

MAX_RETURN_NUMBER, MAX_LEGACY_RETURN_NUMBER = 15, 5
MAX_LEGACY_POINT_COUNT = 0xFFFFFFFF
STORAGE_VLR_KEYS = (EXTRA_BYTES_KEY, LASZIP_KEY, LASTOOLS_INDEX_KEY)


class PointStatistics:
    """The values in a header that depend on the points, accumulated over chunks."""

    def __init__(self, layout: LasLayout, tracks_gps_time: bool) -> None:
        self._layout = layout
        self._tracks_gps_time = tracks_gps_time and "gps_time" in layout.standard_format.dimension_names
        self._extreme_xyz: list[list[int]] = []
        self._extreme_times: list[float] = []
        self.return_counts = np.zeros(1 + MAX_RETURN_NUMBER, np.int64)  # by return number, including 0

    def add_points(self, points: np.ndarray) -> None:
        """Include a non-empty chunk of records."""
        return_numbers = self._layout.get_field_values(points, "return_number")
        self.return_counts += np.bincount(return_numbers, minlength=len(self.return_counts))
        columns = [points[axis].copy() for axis in "XYZ"]  # reductions are much faster on contiguous arrays
        self._extreme_xyz += [[column.min() for column in columns], [column.max() for column in columns]]
        if self._tracks_gps_time:
            times = points["gps_time"].copy()
            times = times[np.isfinite(times) & (times != 0)]
            self._extreme_times += [times.min(), times.max()] if len(times) else []

    @property
    def point_count(self) -> int:
        return int(self.return_counts.sum())

    @property
    def bounds(self) -> np.ndarray:
        """The maximum and the minimum of each axis in the file's units, shape (3, 2). Zero without points."""
        if not self._extreme_xyz:
            return np.zeros((3, 2))
        corners = self._layout.scale_coordinates(np.array(self._extreme_xyz))
        return np.stack([corners.max(axis=0), corners.min(axis=0)], axis=1)

    @property
    def gps_time_range(self) -> tuple[float, float]:
        """The lowest and the highest non-zero GPS time, or zeros."""
        return min(self._extreme_times, default=0.0), max(self._extreme_times, default=0.0)


def drop_storage_vlrs(vlrs: Iterable[Vlr]) -> list[Vlr]:
    """Remove the records that describe how an input was stored, which would be false of an output."""
    return [vlr for vlr in vlrs if vlr.key not in STORAGE_VLR_KEYS and vlr.key[0] != COPC_USER_ID]


def write_vlrs(
    stream: IO[bytes], layout: LasLayout, laszip: LaszipVlr | None, leading_vlrs: Sequence[Vlr] = ()
) -> np.ndarray:
    """Write everything before the points, with a blank header. Return the header for `finish_file`."""
    vlrs = [*leading_vlrs, *drop_storage_vlrs(layout.vlrs)]
    if layout.extras:
        descriptors = b"".join(extra.descriptor for extra in layout.extras)
        vlrs.append(Vlr.from_key(EXTRA_BYTES_KEY, descriptors, "Extra Bytes"))
    if laszip:
        vlrs.append(Vlr.from_key(LASZIP_KEY, laszip.data, "lazrs"))
    if any(len(vlr.data) > MAX_VLR_BYTES for vlr in vlrs):
        raise LidarsegError(f"would need a record larger than the {MAX_VLR_BYTES:,} bytes that LAS allows")

    header_size = HEADER_SIZES[int(layout.header["minor"])] + len(layout.header_padding)
    stream.write(layout.header_padding.rjust(header_size, b"\0"))
    stream.writelines(vlr.pack_header(VLR_HEADER) + vlr.data for vlr in vlrs)
    stream.write(layout.vlr_padding)
    return layout.with_header(
        size=header_size,
        points_start=stream.tell(),
        vlr_count=len(vlrs),
        format=layout.point_format | COMPRESSED_BIT if laszip else layout.point_format,
        point_size=layout.dtype.itemsize,
    ).header


def finish_file(
    stream: IO[bytes],
    layout: LasLayout,
    header: np.ndarray,
    statistics: PointStatistics,
    leading_evlrs: Sequence[Vlr] = (),
) -> None:
    """Append the EVLRs, then complete and write `header`. The stream is left at the end of the header."""
    evlrs = [*leading_evlrs, *drop_storage_vlrs(layout.evlrs)]
    points_end = stream.seek(0, io.SEEK_END)
    header["evlr_start"] = points_end if evlrs else 0
    header["evlr_count"] = len(evlrs)
    header["waveform_start"] = 0
    for evlr in evlrs:
        if evlr.has_waveforms:
            header["waveform_start"] = stream.tell()
        stream.writelines((evlr.pack_header(EVLR_HEADER), evlr.data))

    minor, point_count = int(header["minor"]), statistics.point_count
    header["count"] = point_count
    header["returns"] = statistics.return_counts[1:]
    header["bounds"] = statistics.bounds
    if not layout.has_extended_format and point_count <= MAX_LEGACY_POINT_COUNT:
        header["legacy_count"] = point_count
        header["legacy_returns"] = statistics.return_counts[1 : 1 + MAX_LEGACY_RETURN_NUMBER]
    elif minor >= 4:
        header["legacy_count"] = header["legacy_returns"] = 0
    else:
        raise LidarsegError(f"would hold {point_count:,} points, more than LAS 1.{minor} can count")
    stream.seek(0)
    stream.write(header.tobytes()[: HEADER_SIZES[minor]])
