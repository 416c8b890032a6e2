"""One LAS layout for the points of all channels, with no field lost and no coordinate coarsened."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.progress import logger
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.conversion import upgrade_point_format
from lidarseg.io.las.extra_bytes import BAND_NO_DATA, DESCRIPTION_PREFIX, ExtraBytesDescriptor
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.quantization import ScaleAndOffset, fit_scale_and_offset
from lidarseg.schema.features import FUSED_FIELDS

CHANNEL_FIELD = "channel"
ADDED_FIELDS = (CHANNEL_FIELD, *FUSED_FIELDS)
MIN_SCALE = 1e-9
MAX_RENAMED_PREFIX_LENGTH = 24  # leaves room for a number in a 32-byte name


def unify_coordinate_systems(clouds: Sequence[Cloud]) -> Cloud:
    """Refuse clouds that cannot share a file, and give them all one coordinate system.

    Returns:
        The cloud whose coordinate system, header and VLRs the output takes: the first that declares its units.
    """
    base = min(clouds, key=lambda cloud: (cloud.coordinate_system.is_assumed, not cloud.point_count))
    base_system = base.coordinate_system
    for cloud in clouds:
        system = cloud.coordinate_system
        if not (system.is_assumed or system.shares_coordinates(base_system)):
            raise FileError(
                cloud.name,
                f"has another CRS or unit ({system.name}) than {base.name} ({base_system.name}); reproject it",
            )
        if cloud is not base and any(evlr.has_waveforms for evlr in cloud.layout.evlrs):
            raise FileError(cloud.name, "holds waveform data, which cannot be merged with another file's; remove them")
        cloud.coordinate_system = base_system
    timed_clouds = _select_timed_clouds(clouds)
    for cloud in timed_clouds:
        if (cloud.layout.gps_time_offset is None) != (timed_clouds[0].layout.gps_time_offset is None):
            raise FileError(
                cloud.name, f"has another GPS time type (week or standard) than {timed_clouds[0].name}; convert one"
            )
    return base


def _select_timed_clouds(clouds: Sequence[Cloud]) -> list[Cloud]:
    return [
        cloud for cloud in clouds if cloud.point_count and "gps_time" in cloud.layout.standard_format.dimension_names
    ]


def build_fused_layout(clouds: Sequence[Cloud], base: Cloud, channels: Sequence[int], bounds: np.ndarray) -> LasLayout:
    """Return the output's layout.

    Args:
        clouds: All inputs of the output.
        base: The result of `unify_coordinate_systems`.
        channels: The channels that get a band field.
        bounds: The minimum and the maximum coordinates of all clouds in the files' units, shape (2, 3).
    """
    layout = base.layout
    if len(clouds) > 1:
        nonempty_layouts = [cloud.layout for cloud in clouds if cloud.point_count]
        scale, offset = zip(*(_find_common_scale(nonempty_layouts, axis, *bounds[:, axis]) for axis in range(3)))
        layout = replace(layout, extras=_merge_extra_fields(clouds)).with_header(scale=scale, offset=offset)
        layout = layout.with_gps_time_type([*_select_timed_clouds(clouds), base][0].layout)
    standard_fields = [name for cloud in clouds for name in cloud.layout.standard_format.dimension_names]
    is_extended = any(cloud.layout.has_extended_format for cloud in clouds)
    layout = upgrade_point_format(layout, base.coordinate_system, standard_fields, is_extended)
    layout = layout.rename_conflicting_dimensions(ADDED_FIELDS)
    layout = replace(layout, extras=tuple(extra for extra in layout.extras if extra.name not in ADDED_FIELDS))
    added = [ExtraBytesDescriptor.from_dtype(CHANNEL_FIELD, "u1", f"{DESCRIPTION_PREFIX}1 MIR, 2 NIR, 3 Green")]
    for channel in channels:
        description = f"{DESCRIPTION_PREFIX}channel {channel}"
        added.append(ExtraBytesDescriptor.from_dtype(FUSED_FIELDS[channel - 1], "<f4", description, BAND_NO_DATA))
    return layout.with_extras(added)


def _merge_extra_fields(clouds: Sequence[Cloud]) -> tuple[ExtraBytesDescriptor, ...]:
    """A field that a later file stores in another type or scale is kept separately, as NAME_2."""
    extras: dict[tuple, ExtraBytesDescriptor] = {}
    for cloud in clouds:
        for key, extra in zip(cloud.layout.extra_columns, cloud.layout.extras):
            if key in extras:
                continue
            used_names = {other.name for other in extras.values()}
            name, number = extra.name, 1
            while name in used_names:
                number += 1
                name = f"{extra.name[:MAX_RENAMED_PREFIX_LENGTH]}_{number}"
            if name != extra.name:
                logger.info(f"{cloud.name} stores '{extra.name}' in another type or scale, so it becomes '{name}'.")
                extra = extra.with_name(name)
            extras[key] = extra.without_range()
    return tuple(extras.values())


def _find_common_scale(layouts: Sequence[LasLayout], axis: int, minimum: float, maximum: float) -> ScaleAndOffset:
    """Return the coarsest scale that represents all layouts' coordinates exactly, or the finest that 32 bits allow."""
    scales, offsets = (np.array([layout.header[key][axis] for layout in layouts]) for key in ("scale", "offset"))
    distances = np.r_[scales, offsets - offsets[0]]
    tolerance = MIN_SCALE + 1e-15 * np.abs(offsets).max()  # the second term is the rounding of float64
    scale = float(np.abs(scales).min())
    while scale > 2 * MIN_SCALE and np.abs(distances - np.rint(distances / scale) * scale).max() >= tolerance:
        scale = float(f"{scale / 10:.15g}")  # formatting removes the rounding error of the quotient
    return fit_scale_and_offset(minimum, maximum, scale, float(offsets[0]))
