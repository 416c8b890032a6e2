"""The first pass over each area: whether its files can be fused, how its strips lie, and what planning needs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.parallel import map_parallel
from lidarseg.core.progress import ProgressCallback, logger, scale_progress
from lidarseg.fusion.alignment import AlignmentError, align_strips, describe_offset
from lidarseg.fusion.areas import MIN_OVERLAP_TEST_POINTS, FusionArea
from lidarseg.fusion.assignment import MERGED
from lidarseg.fusion.channel_names import CHANNEL_LABELS
from lidarseg.fusion.headers import unify_coordinate_systems
from lidarseg.fusion.leveling import measure_strip_ratios
from lidarseg.fusion.range_correction import compute_median_range, correct_intensity
from lidarseg.fusion.sampling import METERS_PER_DEGREE, PatchRuns, PatchSampler, find_patch_runs
from lidarseg.io.las.reader import LasFile
from lidarseg.tiling.batch import BatchDriver
from lidarseg.tiling.items import count_item_points

CHUNK_SAMPLE_COUNT = 2000  # points for the brightness and the range
WHITE_QUANTILE = 0.98
SUMMED_FIELDS = ("X", "Y", "Z", "intensity")
MIN_OVERLAP_FRACTION = 0.01  # of the smaller extent; adjoining tiles overlap less
MAX_GAP_METERS = 50.0  # between a channel of very few points and the others


@dataclass(frozen=True)
class _ChunkSummary:
    records: np.ndarray
    channels: np.ndarray
    point_counts: np.ndarray  # by channel
    sums: np.ndarray  # of SUMMED_FIELDS, as stored
    bounds: np.ndarray  # minima and maxima in the file's units, shape (2, 3)
    patch_runs: PatchRuns | None


def scan_areas(batch: BatchDriver, areas: Sequence[FusionArea], progress: ProgressCallback) -> list[FusionArea]:
    """Return the areas that can be fused, with their measurements. The others are recorded as failures in `batch`."""
    areas = batch.map_items(_validate_area, batch.cache_items(areas), scale_progress(progress, 0, 0.5))
    # A tile over water may lack a channel, so the numbering and the bands are those of all merged files together.
    merged_areas = [area for area in areas if area.is_merged]
    if merged_areas and (channel_field := merged_areas[0].channel_field):
        occurring_values = set().union(*(area.channel_field_values for area in merged_areas))
        channel_field = channel_field.resolve_values(merged_areas[0].clouds[0].name, occurring_values)
        for area in merged_areas:
            area.channel_field = channel_field
    needs_footprint = len(areas) > 1 and not batch.options.independent
    areas = batch.map_items(partial(_measure_area, needs_footprint), areas, scale_progress(progress, 0.5, 1))

    merged_channels = {c for area in areas if area.is_merged for c in CHANNEL_LABELS if area.point_counts[c]}
    named_channels = {channel for area in areas for channel, _ in area.inputs} - {MERGED}
    valid_areas = []
    for area in areas:
        own_channels = {channel for channel, _ in area.inputs} - {MERGED}
        area.output_channels = tuple(sorted(own_channels | merged_channels if area.is_merged else own_channels))
        if len(area.output_channels) < 2 or not area.point_counts[1:].any():
            batch.record_failure(area.name, _create_channel_count_error(area))
            continue
        if missing_channels := named_channels - set(area.output_channels):
            label = CHANNEL_LABELS[min(missing_channels)]
            logger.warning(f"{area.name} has no {label} file, as other areas do, so its output lacks that band.")
        _report_offsets(area)
        valid_areas.append(area)
    return valid_areas


def _create_channel_count_error(area: FusionArea) -> FileError:
    if not area.point_counts.any():
        return FileError(area.name, "has no points to fuse")
    channels = "one channel only" if area.point_counts[1:].any() else "no known channel"
    if area.is_merged:
        advice = "check --channel-from and --channel-values"
    else:
        advice = "to fuse a whole directory as one area, name a file as the output"
    return FileError(area.name, f"has points of {channels}, and fusing needs two; {advice}")


def _report_offsets(area: FusionArea) -> None:
    if offset_strips := [strip for strip in area.strips if strip.offset_applied]:
        largest = max(offset_strips, key=lambda strip: np.linalg.norm(strip.offset_m or 0))
        logger.warning(
            f"{area.get_channel_name(largest.channel)}: {describe_offset(largest)}. "
            "The bands allow for it, but the stored coordinates are unchanged."
        )


def _validate_area(area: FusionArea) -> None:
    unify_coordinate_systems(area.clouds)
    for channel, cloud in area.inputs:
        if channel == MERGED and area.channel_field and not area.channel_field.values:
            area.channel_field_values |= area.channel_field.find_default_values(cloud)


def _measure_area(needs_footprint: bool, area: FusionArea) -> None:
    area.tile.cloud = unify_coordinate_systems(area.clouds)  # again, since a Dask worker reopens the files
    context = area.context
    needs_strips = context.max_offset_meters is not None or context.level_intensity
    sampler = PatchSampler(count_item_points(area)) if needs_strips else None
    corners_by_channel: dict[int, list[np.ndarray]] = defaultdict(list)
    clouds_by_fingerprint: dict[tuple, LasFile] = {}
    for channel, cloud in area.inputs:
        sums = np.zeros(len(SUMMED_FIELDS))
        summarize_chunk = partial(_summarize_chunk, area, cloud, needs_strips)
        for chunk in map_parallel(summarize_chunk, cloud.iter_chunks(area.input_fields), max_pending=2):
            area.point_counts += chunk.point_counts
            sums += chunk.sums
            corners_by_channel[channel].extend(chunk.bounds)
            _sample_radiometry(area, cloud, chunk)
            if sampler:
                _sample_patches(sampler, area, cloud, chunk)
            if needs_footprint:
                area.tile.add_points(chunk.records, cloud.get_xyz_meters(chunk.records))
        if cloud.point_count:
            first_cloud = clouds_by_fingerprint.setdefault(_compute_fingerprint(cloud, sums), cloud)
            if first_cloud is not cloud:
                raise FileError(cloud.name, f"has the same points as {first_cloud.name}; one file was given twice")
    bounds_by_channel = {channel: _compute_bounds(corners) for channel, corners in corners_by_channel.items()}
    if bounds_by_channel:
        area.bounds = _compute_bounds(np.concatenate(list(bounds_by_channel.values())))
    _validate_overlap(area, bounds_by_channel)
    if sampler:
        _compare_strips(area, sampler)
    area.digest = repr([area.channel_field, *((channel, cloud.digest) for channel, cloud in area.inputs)])
    area.tile.point_count = int(area.point_counts.sum())


def _summarize_chunk(area: FusionArea, cloud: LasFile, needs_patches: bool, records: np.ndarray) -> _ChunkSummary:
    channels = area.read_channels(cloud, records)
    columns = [np.ascontiguousarray(records[name]) for name in SUMMED_FIELDS]
    stored_bounds = np.array([(column.min(), column.max()) for column in columns[:3]]).T
    return _ChunkSummary(
        records,
        channels,
        point_counts=np.array([np.count_nonzero(channels == channel) for channel in (0, *CHANNEL_LABELS)]),
        sums=np.array([column.sum(dtype=np.int64) for column in columns]),
        bounds=stored_bounds * cloud.layout.header["scale"] + cloud.layout.header["offset"],
        patch_runs=find_patch_runs(cloud, columns[0], columns[1]) if needs_patches else None,
    )


def _sample_radiometry(area: FusionArea, cloud: LasFile, chunk: _ChunkSummary) -> None:
    step = len(chunk.records) // CHUNK_SAMPLE_COUNT | 1  # odd, since channels and returns often alternate
    records, channels = chunk.records[::step], chunk.channels[::step]
    if area.context.false_color:
        for channel in np.unique(channels[channels > 0]).tolist():
            intensity = np.quantile(records["intensity"][channels == channel], WHITE_QUANTILE)
            area.bright_intensities.setdefault(channel, []).append(float(intensity))
    if area.context.sensor:
        area.median_ranges.append(compute_median_range(area.context.sensor, cloud, records))


def _sample_patches(sampler: PatchSampler, area: FusionArea, cloud: LasFile, chunk: _ChunkSummary) -> None:
    assert chunk.patch_runs
    indices, patch_hashes = sampler.select_points(chunk.patch_runs)
    records = chunk.records.take(indices)
    xyz = cloud.get_xyz_meters(records)
    # Only ratios of these intensities are used, so any reference range will do.
    intensity = correct_intensity(area.context.sensor, cloud, records, xyz, reference_range=1.0)
    sampler.add_points(cloud, records, xyz, patch_hashes, chunk.channels[indices], intensity)


def _compute_fingerprint(cloud: LasFile, sums: np.ndarray) -> tuple:
    """Return numbers that identify a cloud's points, whatever their order, scale or compression."""
    centroid = sums[:3] / cloud.point_count * cloud.layout.header["scale"] + cloud.layout.header["offset"]
    return cloud.point_count, sums[3], *centroid.round(7)


def _compute_bounds(corners: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    return np.array([np.min(corners, axis=0), np.max(corners, axis=0)])


def _validate_overlap(area: FusionArea, bounds_by_channel: dict[int, np.ndarray]) -> None:
    """Refuse a channel that lies elsewhere, or only touches the others as an adjoining tile does."""
    if len(bounds_by_channel) < 2 or area.is_merged:
        return
    meters_per_unit = area.tile.cloud.coordinate_system.horizontal or METERS_PER_DEGREE

    def has_overlap(first: int, second: int) -> bool:
        minima, maxima = np.stack([bounds_by_channel[first], bounds_by_channel[second]], 1)[..., :2] * meters_per_unit
        extents, overlap = (maxima - minima).min(axis=0), maxima.min(axis=0) - minima.max(axis=0)
        is_tiny = (extents == 0) | (area.point_counts[[first, second]].min() < MIN_OVERLAP_TEST_POINTS)
        return bool(np.all(overlap >= np.where(is_tiny, -MAX_GAP_METERS, MIN_OVERLAP_FRACTION * extents)))

    for channel, cloud in reversed(area.inputs):
        if cloud.point_count and not any(has_overlap(channel, other) for other in bounds_by_channel.keys() - {channel}):
            raise FileError(cloud.name, f"its {CHANNEL_LABELS[channel]} points do not overlap the other channels")


def _compare_strips(area: FusionArea, sampler: PatchSampler) -> None:
    samples = sampler.split_strips()
    area.strips = [sample.strip for sample in samples]
    if area.context.max_offset_meters is not None:
        try:
            area.strips = align_strips(samples, area.context.max_offset_meters)
        except AlignmentError as error:
            raise FileError(area.get_channel_name(error.strip.channel), str(error)) from None
    if area.context.level_intensity:
        area.strip_ratios = measure_strip_ratios(samples, area.strips)
