"""Augmentations that imitate other scanners, flights and tilings. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import POINT_VALUES, X, Y, Z
from lidarseg.schema.codes import WATER
from lidarseg.training.augmentation.fields import draw_axis, draw_log_uniform
from lidarseg.training.augmentation.lots import Lots
from lidarseg.training.augmentation.window import MORE_RETURNS_FOLLOW, RETURNS_CAME_BEFORE, Window
from lidarseg.training.windows import WINDOW_RADIUS_VOXELS

REFERENCE_VOXEL_METERS = 0.75  # distances that matter relative to the voxel size are given for this one
EARLY_DENSITY_RANGE = (0.12, 2.5)  # points per square meter
CANDIDATES_PER_PULSE = 4


def _thin_to_density(window: Window, density: float, fraction: float, rng: np.random.Generator) -> None:
    window.keep_rows(rng.random(len(window.rows), np.float32) < fraction)
    context_pixel_area = (2 * window.voxel_meters) ** 2
    occupied_fraction = 1 - np.exp(-density * fraction * context_pixel_area)
    window.context = window.context[rng.random(len(window.context)) < occupied_fraction]


def thin_points(window: Window, rng: np.random.Generator) -> None:
    """Lower the density, to no less than about one point in five voxel columns."""
    density, min_density = window.measure_density(), 0.35 * (REFERENCE_VOXEL_METERS / window.voxel_meters) ** 2
    if density > min_density:
        _thin_to_density(window, density, draw_log_uniform(rng, min_density, density) / density, rng)


def imitate_early_scanner(window: Window, rng: np.random.Generator) -> None:
    """Keep one point in each cell of a coarse scan pattern, with coordinates and nothing else."""
    if rng.random() < 0.7:
        window.keep_rows(window.get_last_return_mask())
    density, target_density = window.measure_density(), draw_log_uniform(rng, *EARLY_DENSITY_RANGE)
    if density > target_density:
        _thin_to_density(window, density, min(CANDIDATES_PER_PULSE * target_density / density, 1), rng)
        aspect_ratio = draw_log_uniform(rng, 1, 4)
        width = (target_density * aspect_ratio) ** -0.5
        pattern = Lots(width * aspect_ratio, width, 1.5 * WINDOW_RADIUS_VOXELS * window.voxel_meters, rng)
        indices, u, v = pattern.locate_points(window.rows)
        order = np.argsort(u * u + v * v)
        window.rows = window.rows.take(order[np.unique(indices[order], return_index=True)[1]], 0)
    # Without intensity, only its voids tell water from a level field.
    window.keep_rows(~window.get_class_mask(WATER) | (rng.random(len(window.rows)) < rng.uniform(0, 0.3)))
    window.rows[:, POINT_VALUES : window.first_band_column] = 0
    window.rows[:, window.first_band_column :] = np.nan
    window.has_returns = False


def thin_to_isolated_points(window: Window, rng: np.random.Generator) -> None:
    """Thin so far that every point stands alone, as the points of a wire do."""
    density = window.measure_density()
    target_density = draw_log_uniform(rng, 0.01, 0.5) * (REFERENCE_VOXEL_METERS / window.voxel_meters) ** 2
    _thin_to_density(window, density, max(target_density / density, 20 / len(window.rows)), rng)


def drop_later_returns(window: Window, rng: np.random.Generator) -> None:
    """Imitate denser leaves, or a scanner that records fewer returns."""
    is_first = window.rows[:, RETURNS_CAME_BEFORE] == 0
    window.keep_rows(is_first | (rng.random(len(is_first)) < rng.random() ** 2))
    window.rows[rng.random(len(window.rows)) < rng.random(), MORE_RETURNS_FOLLOW] = 0


def thicken_surfaces(window: Window, rng: np.random.Generator) -> None:
    """Add ranging noise, or the vertical offset between two flight lines."""
    scale, row_count = window.voxel_meters / REFERENCE_VOXEL_METERS, len(window.rows)
    if rng.random() < 0.75:
        window.rows[:, Z] += scale * rng.uniform(0.01, 0.13) * rng.standard_normal(row_count, np.float32)
    else:
        is_second_line = rng.random(row_count) < rng.uniform(0.2, 0.8)
        is_second_line &= draw_axis(rng, rng.uniform(0, 2 * np.pi), 50)(window.rows) < 30
        window.rows[is_second_line, Z] += scale * rng.uniform(-0.25, 0.25)


def cut_tile_edge(window: Window, rng: np.random.Generator) -> None:
    """Remove all points beyond a line."""
    axis, sign = rng.integers(2), rng.choice([-1, 1])
    limit = rng.uniform(10, 70) * window.voxel_meters
    window.keep_rows(sign * window.rows[:, axis] < limit)
    window.context = window.context[sign * window.context[:, axis] < limit]


def rotate_and_scale(window: Window, rng: np.random.Generator) -> None:
    """Rotate about the vertical, scale, and shift by a fraction of a voxel."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else rng.integers(4) * np.pi / 2
    scale = float(np.exp(rng.uniform(-0.2, 0.2)))
    vertical_scale = scale * float(np.exp(rng.uniform(-0.15, 0.15)))
    cos, sin = scale * float(np.cos(angle)), scale * float(np.sin(angle))
    shift = (rng.random(3) * window.voxel_meters).tolist()
    for points in (window.rows, window.context):
        x, y = points[:, X].copy(), points[:, Y].copy()
        points[:, X], points[:, Y] = cos * x - sin * y + shift[X], sin * x + cos * y + shift[Y]
        points[:, Z] = vertical_scale * points[:, Z] + shift[Z]
