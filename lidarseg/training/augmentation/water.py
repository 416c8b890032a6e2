"""Augmentations that add a lake, a river or a coast, or dry land of the same shape. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import LABEL, Z
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, HIGH_VEGETATION, UNCLASSIFIED, WATER
from lidarseg.training.augmentation.fields import (
    Field,
    draw_hills,
    draw_log_uniform,
    draw_outline,
    draw_patchy_mask,
    draw_waves,
)
from lidarseg.training.augmentation.window import Window
from lidarseg.training.windows import UNLABELED

SHORE_WIDTH = 5.0
MAX_OVERHANG = 6.0
STREAM_FRACTION = 0.2


def _carve_basin(window: Window, outline: Field, rng: np.random.Generator) -> float | None:
    """Lower the terrain inside `outline` to one level, and slope the land down to it. Returns that level."""
    if not (terrain := window.fit_terrain()):
        return None
    distances, ground_z = outline(window.rows), terrain(window.rows)
    is_shore = np.abs(distances) < SHORE_WIDTH
    if not is_shore.any():
        return None
    level = float(np.quantile(ground_z[is_shore], 0.05)) - draw_log_uniform(rng, 0.1, 2.5)
    bank_slope = draw_log_uniform(rng, 0.04, 3) + float(np.ptp(ground_z[is_shore])) / 40

    def compute_land_height(distances: np.ndarray, ground_z: np.ndarray) -> np.ndarray:
        return level + np.minimum(np.abs(ground_z - level), bank_slope * distances.clip(0))

    shifts = compute_land_height(distances, ground_z) - ground_z
    window.rows[:, Z] += shifts
    window.rows[(np.abs(shifts) > 1) & window.get_class_mask(BUILDING, BRIDGE_DECK), LABEL] = UNLABELED
    window.context[:, Z] = compute_land_height(outline(window.context), window.context[:, Z])
    return level


def add_dry_basin(window: Window, rng: np.random.Generator) -> None:
    """Add a meadow, a road or a yard at the foot of its banks. It keeps the ground's returns and intensity."""
    if _carve_basin(window, draw_outline(rng, rng.random(), (2, 150)), rng) is not None:
        window.add_heights(draw_hills(rng, draw_log_uniform(rng, 0.004, 0.06)))


def add_water(window: Window, rng: np.random.Generator) -> None:
    """Flood an outline. Water returns few pulses, at any intensity."""
    outline = draw_outline(rng, rng.uniform(0.2, 1), (1.5, 6) if rng.random() < STREAM_FRACTION else (6, 150))
    if (level := _carve_basin(window, outline, rng)) is None:
        return
    distances = outline(window.rows)
    has_intensity = np.isfinite(window.rows[:100, window.first_band_column :]).any()
    return_fraction = draw_log_uniform(rng, 0.03, 1.5 if has_intensity else 0.25)
    pulses = window.rows.compress((distances < 0) & window.get_last_return_mask(), 0)
    pulses = pulses[draw_patchy_mask(pulses, return_fraction, rng)]
    pulses[:, Z] = level + rng.normal(0, draw_log_uniform(rng, 0.01, 0.08), len(pulses))
    if rng.random() < 0.3:
        swell_height = draw_log_uniform(rng, 0.03, 0.4)
        pulses[:, Z] += swell_height * draw_waves(rng, max(swell_height, 0.1) * rng.uniform(30, 150))(pulses)
    log_gain = rng.normal(-1.2, 0.8) if rng.random() < 0.85 else rng.uniform(0, 1)
    water = window.create_rows(pulses, WATER, rng, log_gain, rng.uniform(0.7, 2.5))

    is_overhang = (distances > -rng.uniform(0, MAX_OVERHANG)) & (window.rows[:, Z] > level + 2)
    is_overhang &= window.get_class_mask(HIGH_VEGETATION, UNCLASSIFIED)
    window.keep_rows((distances >= 0) | is_overhang)
    window.append_rows(water)

    is_land = outline(window.context) >= 0
    window.context = window.context[is_land | draw_patchy_mask(window.context, 3 * return_fraction, rng)]
