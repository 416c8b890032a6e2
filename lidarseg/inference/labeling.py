"""Selecting each point's class, so that the terrain classes form one surface. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.simd import LANE_COUNT, find_first_equal, reduce_max, select_greater
from lidarseg.geometry.simd_memory import load_vector
from lidarseg.geometry.voxels import X, Y, Z
from lidarseg.inference.decoding import PROBABILITY_SCALE
from lidarseg.terrain.refinement import (
    CENTER_X,
    CENTER_Y,
    HEIGHT,
    ROUGHNESS,
    SLOPE_X,
    SLOPE_Y,
    SUPPORT_DISTANCE,
    LocalPlanes,
)

# Roles of classes, as bits. A structure, such as a roof or a deck, is never added to the terrain.
OTHER_ROLE, STRUCTURE_ROLE, TERRAIN_ROLE, WATER_ROLE = 1, 2, 4, 8
SURFACE_ROLES, OFF_SURFACE_ROLES = TERRAIN_ROLE | WATER_ROLE, OTHER_ROLE | STRUCTURE_ROLE
ANY_ROLE = SURFACE_ROLES | OFF_SURFACE_ROLES

MIN_SCORE = np.float32(0.01)  # so that weights order the classes whose quantized probability is zero

# A point is off the terrain if it is farther from the surface than the sum of these terms.
MIN_TOLERANCE = 0.8
TOLERANCE_PER_ROUGHNESS = 3.0
TOLERANCE_PER_SLOPE = 1.5
TOLERANCE_PER_DISTANCE = 0.1  # from the nearest terrain point
# A point of another class is added to the terrain if it is on the surface, and has this probability of a terrain class.
MAX_ADDED_HEIGHT, MIN_ADDED_PROBABILITY = 0.1, 0.25


@kernel
def _tabulate_roles(roles: np.ndarray) -> np.ndarray:
    """Return, for each mask of roles, 1 for the classes that it includes and 0 for the others."""
    table = np.empty((ANY_ROLE + 1, len(roles)), np.float32)
    for role_mask in range(len(table)):
        for class_index in range(len(roles)):
            table[role_mask, class_index] = (roles[class_index] & role_mask) > 0
    return table


@kernel
def _select_class(
    probabilities: np.ndarray, row: int, weights: np.ndarray, weight_row: int, role_table: np.ndarray, role_mask: int
) -> int:
    """Return the class with the greatest weighted probability, among those whose role is in `role_mask`.

    Classes with a weight of zero lose against all others. Ties go to the first class.
    """
    best_class, best_score = 0, np.float32(-1)
    for first in range(0, probabilities.shape[1], LANE_COUNT):
        scores = (load_vector(probabilities, (row, first)) + MIN_SCORE) * load_vector(weights, (weight_row, first))
        scores = select_greater(load_vector(role_table, (role_mask, first)), 0, scores, -1)
        score = reduce_max(scores)
        if score > best_score:
            best_class, best_score = first + find_first_equal(scores, score), score
    return best_class


@kernel
def select_classes(probabilities: np.ndarray, weights: np.ndarray, roles: np.ndarray, role_mask: int) -> np.ndarray:
    """Return the class of each row of quantized `probabilities`, given `weights` of the same shape."""
    class_indices, role_table = np.empty(len(probabilities), np.int32), _tabulate_roles(roles)
    for row in range(len(probabilities)):
        class_indices[row] = _select_class(probabilities, row, weights, row, role_table, role_mask)
    return class_indices


@kernel
def select_point_classes(
    rows: np.ndarray,
    probabilities: np.ndarray,
    voxel_indices: np.ndarray,
    weights: np.ndarray,
    roles: np.ndarray,
    surface: LocalPlanes,
    has_terrain: bool,
    pit_class: int,
    voxel_meters: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index and the height above the terrain of each of the point `rows` (in voxels).

    Each point has the class `weights` of its entry of `voxel_indices`, or is skipped if that is negative. With
    `has_terrain`, terrain points off the `surface` get another class, which is `pit_class` below it unless that is
    negative, and missed points are added.
    """
    class_indices, heights = np.zeros(len(rows), np.int32), np.full(len(rows), np.inf, np.float32)
    planes, plane_indices = surface
    role_table = _tabulate_roles(roles)
    has_other_class = role_table[OFF_SURFACE_ROLES].any()
    for point in range(len(rows)):
        if voxel_indices[point] < 0:
            continue
        voxel = to_unsigned(voxel_indices[point])
        class_index = _select_class(probabilities, point, weights, voxel, role_table, ANY_ROLE)
        x, y, z = rows[point, X] * voxel_meters, rows[point, Y] * voxel_meters, rows[point, Z] * voxel_meters
        plane = to_unsigned(plane_indices[voxel])
        dx, dy = x - planes[plane, CENTER_X], y - planes[plane, CENTER_Y]
        height = z - planes[plane, HEIGHT] - planes[plane, SLOPE_X] * dx - planes[plane, SLOPE_Y] * dy
        if has_terrain and roles[class_index] & SURFACE_ROLES:
            if has_other_class and abs(height) > MIN_TOLERANCE and abs(height) > _compute_tolerance(planes[plane]):
                is_pit = height < 0 and pit_class >= 0
                class_index = (
                    pit_class
                    if is_pit
                    else _select_class(probabilities, point, weights, voxel, role_table, OFF_SURFACE_ROLES)
                )
        elif has_terrain and roles[class_index] == OTHER_ROLE and -MIN_TOLERANCE < height < MAX_ADDED_HEIGHT:
            terrain_probability = 0
            for other in range(len(roles)):
                terrain_probability += probabilities[point, other] if roles[other] == TERRAIN_ROLE else 0
            if terrain_probability >= MIN_ADDED_PROBABILITY * PROBABILITY_SCALE:
                class_index = _select_class(probabilities, point, weights, voxel, role_table, TERRAIN_ROLE)
        class_indices[point], heights[point] = class_index, height
    return class_indices, heights


@kernel
def _compute_tolerance(plane: np.ndarray) -> float:
    slope = np.sqrt(plane[SLOPE_X] ** 2 + plane[SLOPE_Y] ** 2)
    relief = TOLERANCE_PER_ROUGHNESS * plane[ROUGHNESS] + TOLERANCE_PER_SLOPE * slope
    return MIN_TOLERANCE + relief + TOLERANCE_PER_DISTANCE * plane[SUPPORT_DISTANCE]
