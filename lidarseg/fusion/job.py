"""One job of `fuse`: load its areas into a grid, interpolate the bands cell by cell, and write the outputs."""

from functools import partial

import numpy as np

from lidarseg.core.progress import ProgressCallback, scale_progress
from lidarseg.fusion.areas import FusionArea, FusionContext
from lidarseg.fusion.headers import unify_coordinate_systems
from lidarseg.fusion.interpolation import CELL_SIZE_METERS
from lidarseg.fusion.output import write_fused_cloud
from lidarseg.fusion.range_correction import correct_intensity
from lidarseg.io.cloud import Cloud
from lidarseg.io.strips import get_applied_offsets, locate_strips
from lidarseg.tiling.batch import JobWorkspace
from lidarseg.tiling.grid import Grid, extract_halo
from lidarseg.tiling.jobs import Job, write_targets
from lidarseg.tiling.loading import GridInput, load_job
from lidarseg.tiling.results import FileResult


def fuse_job(
    context: FusionContext, job: Job[FusionArea], workspace: JobWorkspace, progress: ProgressCallback
) -> list[FileResult[None]]:
    """Fuse and write the targets of `job`."""
    for area in (*job.targets, *job.context):
        unify_coordinate_systems(area.clouds)  # again, since a Dask worker reopens the files
    grid = Grid(workspace.store, CELL_SIZE_METERS, dtype=np.float64)
    loaded_areas = load_job(grid, job, partial(_read_points, context), job.targets[0].input_fields)

    interpolation = context.interpolation
    grid.solve_cells(
        lambda rows: workspace.store.store_array(extract_halo(rows, CELL_SIZE_METERS, interpolation.radius)),
        interpolation.compute_bands,
        scale_progress(progress, 0.1, 0.5),
    )
    return write_targets(job, lambda index, area: write_fused_cloud(context, job, area, loaded_areas[index], workspace))


def _read_points(context: FusionContext, area: FusionArea, cloud: Cloud, records: np.ndarray) -> GridInput:
    """Return the aligned coordinates, and the CHANNEL and INTENSITY columns of `interpolate_bands`."""
    xyz, channels = cloud.get_xyz_meters(records), area.read_channels(cloud, records)
    intensity = correct_intensity(context.sensor, cloud, records, xyz, context.reference_range)
    if strips := area.corrected_strips:
        strip_indices = locate_strips(strips, cloud, records, channels)
        xyz = xyz - get_applied_offsets(strips, strip_indices)
        intensity = intensity * np.array([*(strip.gain for strip in strips), 1.0])[strip_indices]
    signed_channels = channels.astype(np.int8)
    np.negative(signed_channels, out=signed_channels, where=~cloud.get_valid_mask(records))
    return xyz, [signed_channels, intensity], np.ones(len(records), bool)
