"""`fuse`: every point of every channel, with a value in each band."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from lidarseg.commands.batches import open_batch
from lidarseg.core.errors import UsageError
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger, scale_progress
from lidarseg.fusion.areas import ChannelCloud, FusionArea, FusionContext
from lidarseg.fusion.assignment import Delivery, assign_channels
from lidarseg.fusion.channel_field import ChannelField
from lidarseg.fusion.channel_names import CHANNEL_LABELS
from lidarseg.fusion.interpolation import Interpolation
from lidarseg.fusion.job import fuse_job
from lidarseg.fusion.leveling import level_strips
from lidarseg.fusion.range_correction import FlyingHeight, SensorPosition, SensorTrajectory
from lidarseg.fusion.scan import scan_areas
from lidarseg.io.outputs import resolve_output_paths
from lidarseg.io.reading import Reading
from lidarseg.tiling.batch import BatchDriver, BatchOptions
from lidarseg.tiling.results import BatchSummary, FileResult

Sources = Source | Iterable[Source]
UNASSIGNED_MESSAGE = "no channel in its name; a merged file needs --channel-from"


def fuse(
    inputs: Sources = (),
    output: Source = "",
    *,
    mir: Sources = (),
    nir: Sources = (),
    green: Sources = (),
    channel_from: str | None = None,
    channel_values: Sequence[int] = (),
    radius: float = 1.0,
    method: str = "idw",
    align: bool = True,
    max_offset: float = 3.0,
    level_intensity: bool = False,
    flying_height: float | None = None,
    trajectory: Source | None = None,
    reference_range: float | None = None,
    false_colour: bool = False,
    independent: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchSummary:
    """Fuse three files, named channels, merged files, or each area of a directory.

    The keywords are the options of `lidarseg fuse`, and lengths are in meters. `align=False` is `--no-align`.

    Returns:
        A result for each output, with each band's coverage and each strip's offset and gain.
    """
    if channel_values and not channel_from:
        raise UsageError("--channel-values needs --channel-from")
    if not max_offset > 0:
        raise UsageError(f"--max-offset is {max_offset:g}, expected above 0 meters")
    channel_field = ChannelField(channel_from, tuple(channel_values)) if channel_from else None
    sensor = _create_sensor(flying_height, trajectory, reference_range)
    max_offset_meters = max_offset if align else None
    context = FusionContext(Interpolation(radius, method), sensor, max_offset_meters, level_intensity, false_colour)
    channel_sources = dict(zip(CHANNEL_LABELS, map(to_path_list, (mir, nir, green))))
    delivery = assign_channels(to_path_list(inputs), channel_sources, channel_field is not None, Path(output))
    paths = [entry.path for entries in delivery.areas.values() for entry in entries]
    outputs = resolve_output_paths(Path(output), list(delivery.areas), delivery.is_batch, paths, overwrite or resume)

    with open_batch("fuse", BatchOptions(independent, resume, overwrite, scheduler), reading) as batch:
        areas = _open_areas(batch, delivery, outputs, channel_field, context)
        areas = scan_areas(batch, areas, scale_progress(progress, 0, 0.3))
        context = _complete_context(context, areas, reference_range)
        surveys = batch.group_items(areas)
        if level_intensity:
            _level_surveys(surveys)
        for area in areas:
            area.digest = repr([area.digest, area.output_channels, area.corrected_strips])
        batch.run_jobs(
            surveys,
            partial(fuse_job, context),
            context_meters=radius + 2 * _find_max_horizontal_offset(areas),
            settings=asdict(replace(context, sensor=None)) | {"sensor": sensor and sensor.fingerprint},
            progress=scale_progress(progress, 0.3, 1),
        )
        return batch.summarize_results(delivery.is_batch)


def _create_sensor(
    flying_height: float | None, trajectory: Source | None, reference_range: float | None
) -> SensorPosition | None:
    if flying_height is not None and trajectory:
        raise UsageError("give --flying-height or --trajectory, not both")
    has_sensor = flying_height is not None or trajectory
    if reference_range is not None and not (has_sensor and 0 < reference_range < np.inf):
        raise UsageError("--reference-range must be above 0, and needs --flying-height or --trajectory")
    if trajectory:
        return SensorTrajectory.from_file(Path(trajectory))
    return None if flying_height is None else FlyingHeight(flying_height)


def _open_areas(
    batch: BatchDriver,
    delivery: Delivery,
    outputs: Sequence[Path],
    channel_field: ChannelField | None,
    context: FusionContext,
) -> list[FusionArea]:
    for path in delivery.unassigned_paths:
        logger.warning(f"{path} is left out: {UNASSIGNED_MESSAGE}.")
        batch.results.append(FileResult(str(path), None, "skipped", message=UNASSIGNED_MESSAGE))
    area_entries = list(delivery.areas.values())
    names = [str(entries[0].path) for entries in area_entries]

    def open_area(index: int) -> FusionArea:
        inputs = [ChannelCloud(channel, batch.files.open_cloud(path)) for channel, path in area_entries[index]]
        return FusionArea(names[index], outputs[index], inputs, channel_field, context)

    return batch.open_items(names, open_area)


def _complete_context(
    context: FusionContext, areas: Sequence[FusionArea], reference_range: float | None
) -> FusionContext:
    """Add the settings that depend on all areas, so that all outputs are on one scale."""
    if context.sensor and areas:
        median_range = np.median([value for area in areas for value in area.median_ranges])
        context = replace(context, reference_range=reference_range or max(float(round(median_range)), 1.0))
        logger.info(f"Intensities are corrected to a range of {context.reference_range:g} m.")
    if context.false_color:
        white_levels = []
        for channel in CHANNEL_LABELS:
            intensities = [value for area in areas for value in area.bright_intensities.get(channel, ())]
            white_levels.append(max(float(np.median(intensities or 1)), 1.0))
        context = replace(context, white_levels=tuple(white_levels))
    return context


def _level_surveys(surveys: Sequence[Sequence[FusionArea]]) -> None:
    for areas in surveys:
        for area, strips in zip(areas, level_strips([(area.strips, area.strip_ratios) for area in areas])):
            area.strips = strips
        if not any(area.strip_ratios for area in areas):
            logger.warning(f"{areas[0].name} has no overlapping flight lines to level, so its gains stay 1.")


def _find_max_horizontal_offset(areas: Sequence[FusionArea]) -> float:
    offsets = [strip.offset_m or () for area in areas for strip in area.strips if strip.offset_applied]
    return max((abs(value) for offset in offsets for value in offset[:2]), default=0.0)
