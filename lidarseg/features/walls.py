"""Walls in a minimum raster, which distinguish roofs and decks from hills and cliffs. Lengths are in voxels."""

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.simd import LANE_COUNT, select_greater, select_max, select_min
from lidarseg.geometry.simd_memory import load_vector, store_vector

CLIMB_SWEEP_COUNT = 8
RAY_COUNT = 8
MIN_RAY_WALL_HEIGHT = 2.4
VOID_RISE_PER_PIXEL = 0.3  # terrain may change by this much for each empty pixel that a ray crosses
DROP_HALF_HEIGHT = 8.0
# Layers of the result of `cast_rays`.
DROP_FRACTION, RISE_FRACTION, OPPOSITE_DROP_FRACTION, DROP_HEIGHT = range(4)
# The state of a line: the last height, the empty pixels since, the last wall, and the pixels since that.
NEXT_Z, VOID_STEPS, WALL, WALL_STEPS = range(4)


@kernel
def subtract_walls(surface: np.ndarray, base: np.ndarray, min_wall_height: float) -> np.ndarray:
    """Lower `surface` by the walls that must be climbed to reach each pixel from where it touches `base`.

    A wall is a rise of more than `min_wall_height` between adjacent pixels. A hill is reached without one, however
    high it is, and a roof is not.
    """
    width, height = surface.shape
    climb = np.full((width, height), np.inf, np.float32)
    for i in range(width):
        for j in range(height):
            if surface[i, j] > -np.inf:
                climb[i, j] = max(surface[i, j] - base[i, j], 0)
    for sweep in range(CLIMB_SWEEP_COUNT):
        step_i, step_j = (1, -1, 1, -1)[sweep % 4], (1, -1, -1, 1)[sweep % 4]
        for i in range(width) if step_i > 0 else range(width - 1, -1, -1):
            for j in range(height) if step_j > 0 else range(height - 1, -1, -1):
                if not 0 < climb[i, j] < np.inf:
                    continue
                for a, b in ((i - step_i, j), (i, j - step_j)):
                    if 0 <= a < width and 0 <= b < height:
                        rise = surface[i, j] - surface[a, b]
                        wall_height = rise if rise > min_wall_height else 0
                        climb[i, j] = min(climb[i, j], climb[a, b] + wall_height)
    for i in range(width):
        for j in range(height):
            climb[i, j] = surface[i, j] - climb[i, j]
    return climb


def cast_rays(surface: np.ndarray, max_pixels: int) -> np.ndarray:
    """Find the first wall within `max_pixels` in eight directions from each pixel. Empty pixels are infinite.

    Returns shape (4, width, height): the fractions of the rays that meet a drop and a rise, the fraction of opposite
    pairs that both meet a drop, and the mean scaled height of the drops. A roof has drops on all sides, a deck on
    two opposite sides, and a cliff top on one.
    """
    result = np.zeros((4, *surface.shape), np.float32)
    padded = _pad_surface(surface)
    for step_j in (-1, 0, 1):
        max_steps = max_pixels / np.hypot(1, step_j)
        _add_opposite_rays(result, *(_find_first_walls(padded, sign, sign * step_j, max_steps) for sign in (1, -1)))
    padded = _pad_surface(surface.T.copy())
    _add_opposite_rays(result, *(_find_first_walls(padded, sign, 0, float(max_pixels)).T.copy() for sign in (1, -1)))
    return result


def _pad_surface(surface: np.ndarray) -> np.ndarray:
    """Add one empty pixel on each side, and room for a whole vector after each row."""
    padded = np.full((surface.shape[0] + 2, surface.shape[1] + 2 + LANE_COUNT), np.inf, np.float32)
    padded[1:-1, 1 : -1 - LANE_COUNT] = surface
    return padded


@kernel
def _add_opposite_rays(result: np.ndarray, walls: np.ndarray, opposite_walls: np.ndarray) -> None:
    for i in range(walls.shape[0]):
        for j in range(0, walls.shape[1], LANE_COUNT):
            first, second = load_vector(walls, (i, j)), load_vector(opposite_walls, (i, j))
            first_drop, second_drop = select_max(0 - first, 0), select_max(0 - second, 0)
            drop_heights = first_drop / (first_drop + DROP_HALF_HEIGHT) + second_drop / (second_drop + DROP_HALF_HEIGHT)
            for layer, total in (
                (DROP_FRACTION, select_greater(0, first, 1, 0) + select_greater(0, second, 1, 0)),
                (RISE_FRACTION, select_greater(first, 0, 1, 0) + select_greater(second, 0, 1, 0)),
                (OPPOSITE_DROP_FRACTION, select_greater(0, select_max(first, second), 2, 0)),
                (DROP_HEIGHT, drop_heights),
            ):
                store_vector(result, (layer, i, j), load_vector(result, (layer, i, j)) + total * (1 / RAY_COUNT))


@kernel
def _find_first_walls(padded: np.ndarray, step_i: int, step_j: int, max_steps: float) -> np.ndarray:
    """Return the signed height of the first wall from each pixel, or zero if there is none. `step_i` is 1 or -1.

    All lines of that direction are walked backwards together, so that every pixel inherits the wall ahead of it.
    """
    width, height = padded.shape[0] - 2, padded.shape[1] - 2 - LANE_COUNT
    walls = np.empty((width, height), np.float32)
    states = np.zeros((4, 2 * width + height + LANE_COUNT), np.float32)
    states[NEXT_Z].fill(np.inf)
    for row_count in range(width):
        i = width - 1 - row_count if step_i > 0 else row_count
        for j in range(0, height, LANE_COUNT):
            line = width + j + step_j * row_count
            z, back_z = load_vector(padded, (i + 1, j + 1)), load_vector(padded, (i + 1 - step_i, j + 1 - step_j))
            next_z, void_steps = load_vector(states, (NEXT_Z, line)), load_vector(states, (VOID_STEPS, line))
            rise, min_rise = next_z - z, MIN_RAY_WALL_HEIGHT + VOID_RISE_PER_PIXEL * void_steps
            bend = rise - select_greater(np.inf, back_z, z - back_z, 0)  # a steep slope continues, and a wall does not
            step_height = select_min(select_max(rise, 0 - rise), select_max(bend, 0 - bend))
            step_height = select_greater(np.inf, select_max(z, next_z), step_height, 0)
            wall = select_greater(step_height, min_rise, rise, load_vector(states, (WALL, line)))
            wall_steps = select_greater(step_height, min_rise, 0, load_vector(states, (WALL_STEPS, line)) + 1)
            store_vector(states, (WALL, line), wall)
            store_vector(states, (WALL_STEPS, line), wall_steps)
            store_vector(states, (NEXT_Z, line), select_greater(np.inf, z, z, next_z))
            store_vector(states, (VOID_STEPS, line), select_greater(np.inf, z, 0, void_steps + 1))
            store_vector(walls, (i, j), select_greater(np.inf, z, select_greater(wall_steps, max_steps, 0, wall), 0))
    return walls
