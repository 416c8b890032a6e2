"""Parse the header and the VLRs of a LAS file. Every size that the file claims is validated before it is used."""

import struct

import laspy
import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.las.extra_bytes import DESCRIPTOR, OFFSET_BIT, SCALE_BIT, ExtraBytesDescriptor
from lidarseg.io.las.header import (
    FIRST_EXTENDED_FORMAT,
    HEADER_SIZES,
    MAX_POINT_FORMAT,
    POINT_FORMAT_MASK,
    SIGNATURE,
    decode_header,
)
from lidarseg.io.las.layout import MAX_EXTRA_FIELDS, LasLayout, count_extra_bytes
from lidarseg.io.las.vlr import EVLR_HEADER, EXTRA_BYTES_KEY, VLR_HEADER, Vlr

MAX_VLR_COUNT = 1_000_000
MAX_COPIED_VLR_BYTES = 1 << 24  # a larger payload, such as waveforms, stays in the mapped file
MIN_SCALE, MAX_SCALE = 1e-15, 1e5
MAX_OFFSET = 1e12
MAX_UNDOCUMENTED_BYTES = 0xFF  # in one descriptor
SAFE_UNDOCUMENTED_BYTES = SCALE_BIT - 1


def parse_layout(file: memoryview) -> LasLayout:
    """Return the layout of a memory-mapped LAS or LAZ file."""
    header = _parse_header(file)
    header_size, points_start = int(header["size"]), int(header["points_start"])
    point_format = int(header["format"]) & POINT_FORMAT_MASK
    vlrs, vlrs_end = _parse_vlrs(file[:points_start], header_size, int(header["vlr_count"]), VLR_HEADER)

    evlrs: list[Vlr] = []
    if header["evlr_count"]:
        if header["evlr_start"] < points_start:
            raise LidarsegError("has a damaged header: its extended records begin before its points")
        evlrs, _ = _parse_vlrs(file, int(header["evlr_start"]), int(header["evlr_count"]), EVLR_HEADER)
    elif waveform_evlr := _find_waveform_evlr(file, header):
        header["evlr_start"] = header["waveform_start"]
        evlrs = [waveform_evlr]

    extra_byte_count = int(header["point_size"]) - laspy.PointFormat(point_format).size
    if extra_byte_count < 0:
        raise LidarsegError(f"has points of {header['point_size']} bytes, too few for point format {point_format}")
    extras = _parse_extra_fields([*vlrs, *evlrs], extra_byte_count)
    header_padding = bytes(file[HEADER_SIZES[int(header["minor"])] : header_size])
    vlr_padding = bytes(file[vlrs_end:points_start])
    return LasLayout(header, point_format, extras, tuple(vlrs), tuple(evlrs), header_padding, vlr_padding)


def _parse_header(file: memoryview) -> np.ndarray:
    if file[: len(SIGNATURE)] != SIGNATURE:
        raise LidarsegError("is not a LAS or LAZ file: it does not begin with 'LASF'")
    if len(file) < HEADER_SIZES[0]:
        raise LidarsegError("is truncated inside its header")
    common_fields = decode_header(bytes(file[: HEADER_SIZES[0]]))
    major, minor = int(common_fields["major"]), int(common_fields["minor"])
    if major != 1 or minor >= len(HEADER_SIZES):
        raise LidarsegError(f"claims the unknown LAS version {major}.{minor}")

    header = decode_header(bytes(file[: HEADER_SIZES[minor]]))
    size, points_start = int(header["size"]), int(header["points_start"])
    if not HEADER_SIZES[minor] <= size <= points_start <= len(file):
        raise LidarsegError(
            f"has a damaged header: {size} bytes long, with points at byte {points_start} of {len(file)}"
        )
    point_format = int(header["format"]) & POINT_FORMAT_MASK
    if point_format > MAX_POINT_FORMAT or (point_format >= FIRST_EXTENDED_FORMAT and minor < 4):
        raise LidarsegError(f"claims point format {point_format}, which LAS 1.{minor} does not have")
    scale, offset = np.abs(header["scale"]), np.abs(header["offset"])
    if not np.all((scale > MIN_SCALE) & (scale < MAX_SCALE) & (offset < MAX_OFFSET)):
        raise LidarsegError(f"has a damaged header: scale {header['scale']}, offset {header['offset']}")
    return header


def _parse_vlrs(file: memoryview, offset: int, count: int, header_struct: struct.Struct) -> tuple[list[Vlr], int]:
    """Return the `count` records that start at byte `offset`, and the offset of their end."""
    if count > MAX_VLR_COUNT:
        raise LidarsegError(f"has a damaged header: it claims {count:,} variable-length records")
    overrun_error = LidarsegError(f"is damaged or truncated: its {count} variable-length records do not fit in it")
    vlrs: list[Vlr] = []
    for index in range(count):
        if offset == len(file) and index == count - 1 and header_struct is VLR_HEADER:
            break  # some tools remove a VLR, usually that of LASzip, without updating the count
        if offset + header_struct.size > len(file):
            raise overrun_error
        reserved, user_id, record_id, length, description = header_struct.unpack_from(file, offset)
        offset += header_struct.size + length
        if offset > len(file):
            raise overrun_error
        view = file[offset - length : offset]
        data = bytes(view) if length < MAX_COPIED_VLR_BYTES else view
        vlrs.append(Vlr(user_id, record_id, data, description, reserved))
    return vlrs, offset


def _find_waveform_evlr(file: memoryview, header: np.ndarray) -> Vlr | None:
    """Return the single EVLR of LAS 1.3. Tools that remove it often leave its offset in the header."""
    offset = int(header["waveform_start"])
    if not int(header["points_start"]) <= offset <= len(file) - EVLR_HEADER.size:
        return None
    reserved, user_id, record_id, _, description = EVLR_HEADER.unpack_from(file, offset)
    evlr = Vlr(user_id, record_id, file[offset + EVLR_HEADER.size :], description, reserved)
    return evlr if evlr.has_waveforms else None


def _parse_extra_fields(vlrs: list[Vlr], byte_count: int) -> tuple[ExtraBytesDescriptor, ...]:
    """Return descriptors that cover exactly the `byte_count` extra bytes of each point."""
    if not byte_count:  # any descriptors were left by a tool that removed the fields
        return ()
    groups = [_split_descriptors(bytes(vlr.data)) for vlr in vlrs if vlr.key == EXTRA_BYTES_KEY]
    extras = [extra for group in groups for extra in group]
    if count_extra_bytes(extras) > byte_count:  # a later VLR may repeat the first one and not continue it
        extras = next((group for group in reversed(groups) if count_extra_bytes(group) == byte_count), extras)
    if count_extra_bytes(extras) > byte_count:
        raise LidarsegError(f"describes {count_extra_bytes(extras)} extra bytes, but its points have {byte_count}")

    while size := byte_count - count_extra_bytes(extras):
        # The size is stored in the options byte, where other readers interpret the scale and offset bits.
        if size & (SCALE_BIT | OFFSET_BIT) or size > MAX_UNDOCUMENTED_BYTES:
            size = SAFE_UNDOCUMENTED_BYTES
        number = sum(extra.name.startswith("ExtraBytes") for extra in extras)
        extras.append(ExtraBytesDescriptor.create_undocumented(f"ExtraBytes{number or ''}", size))
        if len(extras) > MAX_EXTRA_FIELDS:
            raise LidarsegError(f"has {byte_count} extra bytes in each point, more than LAS can describe")
    return tuple(extras)


def _split_descriptors(data: bytes) -> list[ExtraBytesDescriptor]:
    if len(data) % DESCRIPTOR.size:
        raise LidarsegError("has a damaged extra-bytes record")
    offsets = range(0, len(data), DESCRIPTOR.size)
    return [ExtraBytesDescriptor(data[offset : offset + DESCRIPTOR.size]) for offset in offsets]
