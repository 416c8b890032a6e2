"""Augmentations that add small houses, and the hedges and shrubs that resemble them. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import Z
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, GROUND, HIGH_VEGETATION, WATER
from lidarseg.training.augmentation.fields import draw_log_uniform, draw_waves
from lidarseg.training.augmentation.lots import Lots
from lidarseg.training.augmentation.window import RETURNS_CAME_BEFORE, Window
from lidarseg.training.windows import WINDOW_RADIUS_VOXELS

MIN_ROOF_HEIGHT, MIN_BRANCH_CLEARANCE = 0.7, 0.4
MIN_SHRUB_HEIGHT = 0.35
GABLED, HIPPED, SHED = range(3)


def _create_lots(window: Window, width: float, rng: np.random.Generator) -> Lots:
    return Lots(width * rng.uniform(1, 1.8), width, 1.5 * WINDOW_RADIUS_VOXELS * window.voxel_meters, rng)


def add_houses(window: Window, rng: np.random.Generator) -> None:
    """Build on some empty lots. Roofs are level on any slope, and some lie under the trees that stood there."""
    if not (terrain := window.fit_terrain()):
        return
    lots = _create_lots(window, draw_log_uniform(rng, 9, 30), rng)
    indices, u, v = lots.locate_points(window.rows)
    is_built = lots.draw_mask(rng.uniform(0.15, 0.9), rng)
    is_built[indices[window.get_class_mask(BUILDING, BRIDGE_DECK, WATER)]] = False
    half_lengths, half_widths = (lots.draw_values(1.5, side / 2, rng) for side in (lots.length, lots.width))
    end_distances, side_distances = half_lengths[indices] - np.abs(u), half_widths[indices] - np.abs(v)
    inside = np.flatnonzero(is_built[indices] & (end_distances > 0) & (side_distances > 0))
    rows, indices = window.rows.take(inside, 0), indices[inside]

    shapes = rng.choice([GABLED, HIPPED, SHED], len(lots), p=[0.45, 0.25, 0.3])[indices]
    eaves_distances = np.select(
        [shapes == GABLED, shapes == HIPPED],
        [side_distances[inside], np.minimum(side_distances, end_distances)[inside]],
        0.3 * (v[inside] + half_widths[indices]),
    )
    pitches = rng.uniform(-0.15, 1, len(lots)).clip(0)
    eaves_z = terrain(lots.centers) + lots.draw_values(2, rng.uniform(3, 12), rng)
    roof_z = eaves_z[indices] + pitches[indices] * eaves_distances
    roof_z += rng.normal(0, draw_log_uniform(rng, 0.01, 0.07), len(inside))

    is_cleared = lots.draw_mask(rng.uniform(0.3, 1), rng)[indices]
    is_replaced = (is_cleared | (rows[:, Z] < roof_z + MIN_BRANCH_CLEARANCE)) & (
        roof_z > terrain(rows) + MIN_ROOF_HEIGHT
    )
    is_roof = is_replaced & window.get_last_return_mask()[inside]
    rows[:, Z] = roof_z
    log_gains = rng.normal(-0.1, 0.6, len(lots))[indices[is_roof]]
    roofs = window.create_rows(rows[is_roof], BUILDING, rng, log_gains, rng.uniform(0.15, 0.9))
    if window.has_returns:
        roofs[:, RETURNS_CAME_BEFORE] = (rows[:, RETURNS_CAME_BEFORE] * ~is_cleared)[is_roof]
    window.replace_rows(inside[is_replaced], roofs)


def add_shrubs(window: Window, rng: np.random.Generator) -> None:
    """Cover parts of the ground with clipped hedges and dense crowns, which few pulses pass."""
    lots = _create_lots(window, draw_log_uniform(rng, 4, 22), rng)
    ground = np.flatnonzero(window.get_class_mask(GROUND))
    rows = window.rows.take(ground, 0)
    indices, u, v = lots.locate_points(rows)
    is_hedge = lots.draw_mask(rng.random() ** 2, rng)
    radii = lots.draw_values(0.8, 0.6 * lots.width, rng)
    half_lengths = np.where(is_hedge, lots.length / 2, radii * lots.draw_values(1, 1.6, rng))
    half_widths = np.where(is_hedge, lots.draw_values(0.4, 1.8, rng), radii)
    top_heights = np.where(is_hedge, lots.draw_values(1, 5, rng), radii * lots.draw_values(0.5, 2.5, rng))
    top_heights *= lots.draw_mask(rng.uniform(0.15, 1), rng)

    # A superellipsoid is a dome for an exponent of 2, and a box for a large one.
    exponents = np.where(is_hedge, lots.draw_values(3, 12, rng), lots.draw_values(1.6, 3, rng))[indices]
    lobes = 1 + np.where(is_hedge, 0.05, 0.2)[indices] * draw_waves(rng, rng.uniform(2, 7), 4)(rows)
    radial = (np.abs(u) / half_lengths[indices]) ** exponents + (np.abs(v) / half_widths[indices]) ** exponents
    heights = top_heights[indices] * (lobes - radial).clip(0) ** (1 / exponents)
    heights -= rng.exponential(draw_log_uniform(rng, 0.08, 0.6), len(heights))
    is_hit = (heights > MIN_SHRUB_HEIGHT) & (rng.random(len(heights)) < rng.uniform(0.8, 1.1))
    rows[:, Z] += heights
    transparency = 0.5 * rng.random() ** 2
    shrubs = window.create_rows(rows[is_hit], HIGH_VEGETATION, rng, rng.normal(0, 0.4), transparency=transparency)
    window.replace_rows(ground[is_hit], shrubs)
