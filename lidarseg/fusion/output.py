"""Writing a fused cloud: the points of all inputs, each with its channel and its bands."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.parallel import map_parallel
from lidarseg.core.version import __version__
from lidarseg.fusion.areas import MIN_OVERLAP_TEST_POINTS, FusionArea, FusionContext
from lidarseg.fusion.assignment import MERGED
from lidarseg.fusion.channel_names import CHANNEL_LABELS
from lidarseg.fusion.headers import ADDED_FIELDS, CHANNEL_FIELD, build_fused_layout, unify_coordinate_systems
from lidarseg.fusion.interpolation import CHANNEL_COUNT
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.conversion import convert_points, upgrade_point_format
from lidarseg.io.las.extra_bytes import BAND_NO_DATA
from lidarseg.io.las.layer_copy import plan_layer_copy
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.strips import FUSION_KEY, FusionRecord
from lidarseg.schema.features import CHANNEL_NAMES, FUSED_FIELDS
from lidarseg.tiling.batch import JobWorkspace
from lidarseg.tiling.jobs import Job
from lidarseg.tiling.loading import LoadedCloud
from lidarseg.tiling.results import FileResult
from lidarseg.tiling.resume import seal_output

RGB_FIELDS = ("red", "green", "blue")
MAX_COLOR_VALUE = 65535


def write_fused_cloud(
    context: FusionContext,
    job: Job[FusionArea],
    area: FusionArea,
    loaded_clouds: Sequence[LoadedCloud],
    workspace: JobWorkspace,
) -> FileResult[None]:
    """Write `area.output` atomically. `loaded_clouds` are the area's clouds in a solved grid."""
    layout = _build_output_layout(context, area, job.get_stamp(area))
    changed_fields = [name for name in ADDED_FIELDS if name in layout.field_names]
    changed_fields += RGB_FIELDS if context.false_color else ()
    layer_copy = plan_layer_copy(area.clouds, layout, area.output, changed_fields)
    decoded_fields = area.input_fields if layer_copy else None
    covered_counts = np.zeros(CHANNEL_COUNT + 1, np.int64)  # by channel: the points with a value in its band

    def generate_chunks() -> Iterator[np.ndarray]:
        for loaded in loaded_clouds:
            results = loaded.iterate_results(CHANNEL_COUNT, np.float32, fields=decoded_fields)
            build_records = partial(_build_records, context, area, layout, loaded.cloud)
            for records, counts in map_parallel(build_records, results, max_pending=1):
                covered_counts[1:] += counts
                yield records
        _validate_coverage(area, covered_counts)  # before the output appears

    overwrite = job.check_overwrite(area)
    workspace.files.write_cloud(
        area.output, layout, generate_chunks(), overwrite=overwrite, finalize=seal_output, layer_copy=layer_copy
    )
    point_count = int(area.point_counts.sum())
    return FileResult(area.name, str(area.output), "done", point_count, details=_describe_area(area, covered_counts))


def _build_output_layout(context: FusionContext, area: FusionArea, stamp: str) -> LasLayout:
    base = unify_coordinate_systems(area.clouds)
    layout = build_fused_layout(area.clouds, base, area.output_channels, area.bounds)
    if context.false_color:
        layout = upgrade_point_format(layout, base.coordinate_system, RGB_FIELDS, extended=False)
    record = FusionRecord(context.level_intensity, tuple(area.corrected_strips))
    provenance = {"version": __version__, "stamp": stamp, FUSION_KEY: asdict(record)}
    return layout.with_provenance(base.layout.provenance | provenance)


def _build_records(
    context: FusionContext, area: FusionArea, layout: LasLayout, cloud: Cloud, chunk: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, list[int]]:
    """Return the output records for a chunk's input records and bands, and how many have a value in each band."""
    input_records, bands = chunk
    records = convert_points(input_records, cloud.layout, layout)
    layout.get_stored_field(records, CHANNEL_FIELD)[:] = area.read_channels(cloud, input_records)
    for field, band, white_level in zip(RGB_FIELDS, bands.T, context.white_levels):
        records[field] = np.nan_to_num(band / white_level).clip(0, 1) * MAX_COLOR_VALUE
    is_missing = np.isnan(bands)
    bands[is_missing] = BAND_NO_DATA
    for channel in area.output_channels:
        layout.get_stored_field(records, FUSED_FIELDS[channel - 1])[:] = bands[:, channel - 1]
    return records, [len(column) - int(np.count_nonzero(column)) for column in is_missing.T]


def _validate_coverage(area: FusionArea, covered_counts: np.ndarray) -> None:
    """Refuse a channel whose band reached no point of another channel."""
    for channel, cloud in area.inputs:
        own_count = area.point_counts[channel]
        is_testable = min(own_count, area.point_counts.sum() - own_count) >= MIN_OVERLAP_TEST_POINTS
        if channel != MERGED and is_testable and covered_counts[channel] == own_count:
            raise FileError(
                cloud.name,
                f"its {CHANNEL_LABELS[channel]} points do not overlap the others within "
                f"{area.context.interpolation.radius:g} m; check that they share their heights and their CRS",
            )


def _describe_area(area: FusionArea, covered_counts: np.ndarray) -> dict[str, Any]:
    channels = {
        CHANNEL_NAMES[channel]: {
            "points": int(area.point_counts[channel]),
            "coverage": float(covered_counts[channel] / area.point_counts.sum()),
        }
        for channel in area.output_channels
    }
    return {
        "inputs": [cloud.name for cloud in area.clouds],
        "channels": channels,
        "unknown_channel": int(area.point_counts[0]),
        "strips": [asdict(strip) for strip in area.strips],
    }
