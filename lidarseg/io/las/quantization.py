"""The scale and offset with which LAS stores one axis as 32-bit integers."""

from typing import NamedTuple

MAX_STORED_COORDINATE = 2**31 - 2
MAX_ABSOLUTE_COORDINATE = 1e11  # larger offsets are refused as a damaged header


class ScaleAndOffset(NamedTuple):
    """A coordinate is `stored * scale + offset`."""

    scale: float
    offset: float


def fits_int32(minimum: float, maximum: float, scale: float, offset: float) -> bool:
    """Return whether `scale` and `offset` can store every coordinate from `minimum` to `maximum`."""
    return max(abs(minimum - offset), abs(maximum - offset)) / abs(scale) < MAX_STORED_COORDINATE


def fit_scale_and_offset(minimum: float, maximum: float, scale: float, preferred_offset: float) -> ScaleAndOffset:
    """Return the nearest scale and offset that can store every coordinate from `minimum` to `maximum`.

    `preferred_offset` moves only if it must, and then to the center of the range by a whole number of steps, so that
    coordinates that were exact remain exact. If the range is still too wide, `scale` grows by factors of ten.
    """
    center = (minimum + maximum) / 2
    offset = preferred_offset
    while not fits_int32(minimum, maximum, scale, offset):
        offset = preferred_offset + round((center - preferred_offset) / scale) * scale
        if not fits_int32(minimum, maximum, scale, offset):
            scale = float(f"{scale * 10:.15g}")  # formatting removes the rounding error of the product
    return ScaleAndOffset(scale, offset)
