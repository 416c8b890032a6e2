"""The constraint on water: a body is level, and no higher than its shore. Lengths are in meters."""

from collections.abc import Sequence

import numpy as np

from lidarseg.geometry.components import cluster_points
from lidarseg.geometry.morphology import rasterize_minimum
from lidarseg.geometry.neighbors import select_near_points
from lidarseg.geometry.planes import fit_robust_plane
from lidarseg.inference.cell_results import MEAN_PROBABILITY, ClassifiedVoxels
from lidarseg.inference.decoding import PROBABILITY_SCALE
from lidarseg.schema.class_map import ClassDefinition

LINK_DISTANCE, MIN_BODY_VOXELS = 10.0, 20
PLANE_FIT_SCALES = (2.0, 1.0, 0.5, 0.3)
MAX_LAKE_SLOPE, MAX_STREAM_SLOPE = 0.005, 0.05
MIN_LEVEL_TOLERANCE, MAX_WAVE_HEIGHT = 0.06, 0.8
SHORE_DISTANCE = 5.0
MAX_LOW_SHORE_FRACTION = 0.15  # of the land around a body that may be lower, as below a dam
MIN_BANK_FRACTION, MIN_BANK_VOXELS = 0.6, 10  # of the land around a body that must be higher, for it to have banks
MIN_BANK_TOLERANCES = 2.0  # just above one tolerance lies any level ground that a slightly tilted fit cuts off
MIN_SURFACE_PROBABILITY = 0.35  # the mean over a level surface, for all of it to be water
SURFACE_WEIGHT = 30.0
COVERAGE_SQUARE_VOXELS, MAX_RELATIVE_COVERAGE = 4, 0.7


def constrain_water(
    voxels: ClassifiedVoxels, members: np.ndarray, class_index: int, classes: Sequence[ClassDefinition]
) -> np.ndarray:
    """Return the weight of water in each voxel, given the voxels `members` that the network calls water."""
    weights = np.zeros(len(voxels.xyz), np.float32)
    terrain_indices = [index for index, definition in enumerate(classes) if definition.terrain]
    terrain = voxels.find_members(class_index, *terrain_indices)
    probabilities = voxels.class_summary[MEAN_PROBABILITY, :, class_index] / PROBABILITY_SCALE
    for cluster in sorted(cluster_points(voxels.xyz[members], LINK_DISTANCE), key=len, reverse=True):
        body = members[cluster]
        if len(body) < MIN_BODY_VOXELS or weights[body].all():
            continue
        if voxels.lacks_bands and not _is_sparser_than_land(voxels, body):
            continue
        intercept, slope_x, slope_y = fit_robust_plane(voxels.xyz[body].astype(np.float64), PLANE_FIT_SCALES)
        slope = np.hypot(slope_x, slope_y)
        if slope > MAX_STREAM_SLOPE:
            continue
        heights = voxels.xyz @ np.array([-slope_x, -slope_y, 1], np.float32) - intercept
        tolerance = min(MIN_LEVEL_TOLERANCE + 3 * np.median(np.abs(heights[body])), MAX_WAVE_HEIGHT)
        # Level ground looks like water, unless intensity or banks say otherwise; so does an even slope.
        needs_banks = voxels.lacks_bands or slope > MAX_LAKE_SLOPE

        surface = _grow_surface(voxels.xyz, body, terrain[np.abs(heights[terrain]) < tolerance])
        is_mostly_water = probabilities[surface].mean() > MIN_SURFACE_PROBABILITY
        if is_mostly_water and _has_plausible_shore(voxels.xyz, surface, terrain, heights / tolerance, needs_banks):
            weights[surface[np.abs(heights[surface]) < MAX_WAVE_HEIGHT]] = SURFACE_WEIGHT
        elif _has_plausible_shore(voxels.xyz, body, terrain, heights / tolerance, needs_banks=True):
            weights[body[np.abs(heights[body]) < MAX_WAVE_HEIGHT]] = 1
    return weights


def _is_sparser_than_land(voxels: ClassifiedVoxels, body: np.ndarray) -> bool:
    """Without intensity, only its missing returns tell water from a level field at the foot of a slope."""

    def measure_coverage(points: np.ndarray) -> float:
        column_count, square_count = (
            np.count_nonzero(rasterize_minimum(points, size * voxels.voxel_meters)[1] >= 0)
            for size in (1, COVERAGE_SQUARE_VOXELS)
        )
        return float(column_count / square_count)

    land = np.delete(voxels.xyz, body, 0)
    return bool(len(land)) and measure_coverage(voxels.xyz[body]) < MAX_RELATIVE_COVERAGE * measure_coverage(land)


def _grow_surface(xyz: np.ndarray, body: np.ndarray, level_voxels: np.ndarray) -> np.ndarray:
    """Return the voxels of `body`, and those of `level_voxels` that are connected to it."""
    candidates = np.union1d(body, level_voxels)
    is_body = np.isin(candidates, body)
    clusters = cluster_points(xyz[candidates], LINK_DISTANCE)
    return candidates[np.concatenate([cluster for cluster in clusters if is_body[cluster].any()])]


def _has_plausible_shore(
    xyz: np.ndarray, water: np.ndarray, terrain: np.ndarray, relative_heights: np.ndarray, needs_banks: bool
) -> bool:
    """Check the `terrain` voxels around `water`. `relative_heights` are above its level, in units of the tolerance."""
    land = np.setdiff1d(terrain, water, assume_unique=True)
    shore_heights = relative_heights[land[select_near_points(xyz[land], xyz[water], SHORE_DISTANCE)]]
    # A few low points are noise or the bed, so they are counted against the body's size too.
    max_low_count = MAX_LOW_SHORE_FRACTION * max(len(shore_heights), 0.1 * len(water))
    if np.count_nonzero(shore_heights < -1) > max_low_count:
        return False
    min_bank_count = max(MIN_BANK_FRACTION * len(shore_heights), MIN_BANK_VOXELS)
    return not needs_banks or bool(np.count_nonzero(shore_heights > MIN_BANK_TOLERANCES) >= min_bank_count)
