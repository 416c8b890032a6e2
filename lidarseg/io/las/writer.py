"""Write LAS and LAZ."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import lazrs
import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.file_structure import PointStatistics, finish_file, write_vlrs
from lidarseg.io.las.laszip_vlr import FIRST_LAYERED_WAVEFORM_FORMAT, WAVE_PACKET_BYTES, LaszipVlr
from lidarseg.io.las.layer_copy import LayerCopy
from lidarseg.io.las.layout import LasLayout

MAX_VARIABLE_CHUNK_POINTS = 50_000


def write_las(
    stream: IO[bytes],
    layout: LasLayout,
    chunks: Iterable[np.ndarray],
    compress: bool,
    layer_copy: LayerCopy | None = None,
) -> None:
    """Write a complete file. Counts and bounds come from the points, never from the header of `layout`.

    Args:
        stream: Empty and seekable.
        layout: The header, VLRs and point format.
        chunks: Point records of `layout.dtype`.
        compress: Whether to write LAZ.
        layer_copy: The source of the fields that `chunks` lack; see `plan_layer_copy`.
    """
    has_time_range = int(layout.header["minor"]) >= 5 and not layer_copy  # copied times keep their range
    statistics = PointStatistics(layout, has_time_range)

    def iter_counted_chunks() -> Iterator[np.ndarray]:
        for points in filter(len, chunks):
            statistics.add_points(points)
            yield points

    if layer_copy:
        header = write_vlrs(stream, layout, layer_copy.laszip)
        with translate_encoder_errors():
            layer_copy.write_points(stream, iter_counted_chunks())
    elif compress:
        laszip = LaszipVlr.from_layout(layout)
        header = write_vlrs(stream, layout, laszip)
        with translate_encoder_errors():
            _write_compressed_points(stream, layout, laszip, iter_counted_chunks())
    else:
        header = write_vlrs(stream, layout, None)
        stream.writelines(points.view(np.uint8).data for points in iter_counted_chunks())
    if has_time_range:
        header["min_gps_time"], header["max_gps_time"] = statistics.gps_time_range
    finish_file(stream, layout, header, statistics)


@contextmanager
def translate_encoder_errors() -> Iterator[None]:
    """lazrs replaces the `OSError` of a failed write with an error of its own."""
    try:
        yield
    except lazrs.LazrsError as error:
        raise LidarsegError(f"could not be written; is the disk full? ({error})") from None


def _write_compressed_points(
    stream: IO[bytes], layout: LasLayout, laszip: LaszipVlr, chunks: Iterable[np.ndarray]
) -> None:
    compressor = lazrs.ParLasZipCompressor(stream, laszip.to_lazrs())
    for points in chunks:
        if layout.point_format >= FIRST_LAYERED_WAVEFORM_FORMAT:
            compressor.compress_chunks([part.tobytes() for part in _split_waveform_points(layout, points)])
        else:
            compressor.compress_many(points.view(np.uint8).data)
    compressor.done()


def _split_waveform_points(layout: LasLayout, points: np.ndarray) -> list[np.ndarray]:
    """In formats 9 and 10, lazrs corrupts wave packets where the scanner channel changes, so a LAZ chunk ends there."""
    starts = np.arange(MAX_VARIABLE_CHUNK_POINTS, len(points), MAX_VARIABLE_CHUNK_POINTS)
    record_bytes = points.view(np.uint8).reshape(len(points), -1)
    packet_end = layout.standard_format.size
    if record_bytes[:, packet_end - WAVE_PACKET_BYTES : packet_end].any():
        channel_changes = np.flatnonzero(np.diff(layout.get_field_values(points, "scanner_channel"))) + 1
        starts = np.union1d(starts, channel_changes)
    return np.split(points, starts)
