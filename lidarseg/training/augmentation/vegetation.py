"""Augmentations that hide the ground under a canopy. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import X, Y, Z
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, GROUND, HIGH_VEGETATION, UNCLASSIFIED, WATER
from lidarseg.training.augmentation.fields import Field, draw_log_uniform, draw_outline, draw_patchy_mask, draw_waves
from lidarseg.training.augmentation.window import MORE_RETURNS_FOLLOW, RETURNS_CAME_BEFORE, Window

MIN_CANOPY_HEIGHT = 2.0
MIN_VEGETATION_HEIGHT = 0.4
GROUND_DENSITY_RANGE = (0.02, 2.0)  # points per square meter under a canopy


def _thin_floor(window: Window, is_covered: np.ndarray, heights: np.ndarray, rng: np.random.Generator) -> None:
    """Thin the covered points, the lowest ones most, as a canopy that few pulses penetrate does."""
    is_floor = is_covered & (heights < MIN_VEGETATION_HEIGHT)
    floor_density = window.measure_density() * is_floor.sum() / max(int(is_covered.sum()), 1)
    fraction = min(draw_log_uniform(rng, *GROUND_DENSITY_RANGE) / max(floor_density, 1e-3), 1.0)
    exponents = (1 - heights / rng.uniform(3, 20)).clip(0, 1)
    is_kept = np.where(
        is_floor, draw_patchy_mask(window.rows, fraction, rng), rng.random(len(heights)) < fraction**exponents
    )
    if window.has_returns and rng.random() < 0.7:
        window.rows[is_floor, RETURNS_CAME_BEFORE] = rng.random(np.count_nonzero(is_floor)) < rng.uniform(0.5, 1)
    if window.has_returns:  # pulses end in the vegetation
        window.rows[is_covered & (rng.random(len(heights)) < rng.uniform(0, 0.6)), MORE_RETURNS_FOLLOW] = 0
    window.keep_rows(is_kept | ~is_covered)


def thin_ground_under_canopy(window: Window, rng: np.random.Generator) -> None:
    """Make the window's own trees taller and denser."""
    if not (terrain := window.fit_terrain()):
        return
    ground_z = terrain(window.rows)
    heights = window.rows[:, Z] - ground_z
    is_covered = window.fit_top_surface()(window.rows) - ground_z > MIN_CANOPY_HEIGHT
    is_covered &= ~window.get_class_mask(BUILDING, BRIDGE_DECK, WATER)
    is_vegetation = window.get_class_mask(HIGH_VEGETATION)
    if is_vegetation.mean() > 0.35:  # a forest, and not a town
        window.rows[is_vegetation, Z] += rng.uniform(0, 1) * (heights[is_vegetation] - MIN_CANOPY_HEIGHT).clip(0)
    _thin_floor(window, is_covered, heights, rng)


def _draw_canopy_height(rng: np.random.Generator) -> Field:
    mean_height = draw_log_uniform(rng, 2, 50)
    crown_width = rng.uniform(4, 10) + mean_height * rng.uniform(0, 0.5)
    stands, crowns, clumps = (draw_waves(rng, scale * crown_width, 4) for scale in (5, 1, 0.3))
    stand_relief, crown_relief = (
        mean_height * rng.uniform(0, 0.4),
        min(mean_height, crown_width) * rng.uniform(0.05, 0.5),
    )

    def compute_height(points: np.ndarray) -> np.ndarray:
        relief = stand_relief * stands(points) + crown_relief * (crowns(points) + 0.3 * clumps(points))
        return np.maximum(mean_height + relief, 1)

    return compute_height


def add_closed_canopy(window: Window, rng: np.random.Generator) -> None:
    """Cover all or part of the window with a forest or with scrub, and thin what lies beneath. Roofs stay open."""
    if not (terrain := window.fit_terrain()):
        return
    is_covered = ~window.get_class_mask(BUILDING, BRIDGE_DECK, WATER)
    if rng.random() < 0.4:
        is_covered &= draw_outline(rng, 1.0)(window.rows) > 0
    pulses = window.rows.compress(is_covered & window.get_last_return_mask(), 0)
    if not len(pulses):
        return
    count = min(int(len(pulses) * rng.uniform(0.6, 1.6)), 150_000)
    xyz = pulses[rng.integers(len(pulses), size=count), : Z + 1]
    for axis in (X, Y):
        xyz[:, axis] += 0.4 * rng.standard_normal(count, np.float32)
    canopy_heights = _draw_canopy_height(rng)(xyz)
    heights = canopy_heights - rng.exponential(draw_log_uniform(rng, 0.4, 8), count)
    # The understory is a patchy layer of its own, often with more points than the ground.
    is_understory = draw_patchy_mask(xyz, draw_log_uniform(rng, 0.003, 0.2), rng) & (rng.random() < 0.8)
    layer_heights = draw_log_uniform(rng, 1, 12) * np.exp(0.6 * draw_waves(rng, rng.uniform(4, 15))(xyz))
    heights = np.where(is_understory, MIN_VEGETATION_HEIGHT + layer_heights * rng.random(count), heights)
    xyz[:, Z] = terrain(xyz) + heights
    is_valid = (heights > MIN_VEGETATION_HEIGHT) & (heights <= canopy_heights)
    canopy = window.create_rows(
        xyz[is_valid], HIGH_VEGETATION, rng, rng.normal(-0.2, 0.4), transparency=rng.uniform(0.1, 0.7)
    )
    if window.has_returns:
        depths = (canopy_heights - heights)[is_valid]
        canopy[:, RETURNS_CAME_BEFORE] = rng.random(len(depths)) < depths / (depths + 4)

    is_kept = ~is_covered | window.get_class_mask(GROUND, HIGH_VEGETATION, UNCLASSIFIED)
    window.keep_rows(is_kept)
    if len(window.rows):
        _thin_floor(window, is_covered[is_kept], window.rows[:, Z] - terrain(window.rows), rng)
    window.append_rows(canopy)
