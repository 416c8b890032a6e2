"""Augmentations that add buildings, greenhouses and solar panels. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import Z
from lidarseg.schema.codes import BUILDING, GROUND, UNCLASSIFIED
from lidarseg.training.augmentation.fields import Field, draw_axis, draw_log_uniform
from lidarseg.training.augmentation.relief import mirror_surroundings
from lidarseg.training.augmentation.window import Window

MAX_ROOF_SIDE = 550.0
MAX_COVERED_FRACTION = 0.8  # of the context; with no ground around it, nothing distinguishes a roof from a field


def _draw_roof_profile(u: Field, v: Field, half_width: float, is_greenhouse: bool, rng: np.random.Generator) -> Field:
    """Return the height above the eaves of a flat, gabled, vaulted or ridged roof, with equipment on it."""
    shape = "ridged" if is_greenhouse else rng.choice(["flat", "flat", "gabled", "gabled", "vaulted", "ridged"])
    rise = min(half_width * rng.uniform(0.02, 0.8), rng.uniform(1, 9))
    period, ridge_height = rng.uniform(3, 14), rng.uniform(0.3, 2)
    box_size, box_fraction, box_seed = draw_log_uniform(rng, 2, 40), rng.choice([0, 0.03, 0.2]), rng.uniform(0, 100)

    def compute_profile(points: np.ndarray) -> np.ndarray:
        across = np.abs(v(points)) / half_width
        profile = np.zeros(len(points))
        if shape == "gabled":
            profile = rise * (1 - across)
        elif shape == "vaulted":
            profile = rise * (1 - across**2)
        elif shape == "ridged":
            profile = 2 * ridge_height * np.abs(v(points) / period % 1 - 0.5)
        box_hashes = np.sin(np.floor(u(points) / box_size) * 12.99 + np.floor(v(points) / box_size) * 78.23 + box_seed)
        box_numbers = box_hashes.astype(float) * 4375.85 % 1
        return profile + np.where(box_numbers < box_fraction, 1 + 4 * box_numbers / 0.2, 0)

    return compute_profile


def add_building(window: Window, rng: np.random.Generator) -> None:
    """Raise a rectangle, which may be far wider than the window, into a roof. Few real tiles have one that wide."""
    if not (terrain := window.fit_terrain()):
        return
    is_wide = rng.random() < 0.55
    half_length = draw_log_uniform(rng, *((70, MAX_ROOF_SIDE) if is_wide else (8, 70))) / 2
    half_width = max(half_length * rng.uniform(0.25, 1), 3)
    angle = rng.uniform(0, np.pi) if rng.random() < 0.7 else 0.0
    u, v = draw_axis(rng, angle, half_length + 10), draw_axis(rng, angle + np.pi / 2, half_width + 10)

    def get_inside_mask(points: np.ndarray) -> np.ndarray:
        return (np.abs(u(points)) < half_length) & (np.abs(v(points)) < half_width)

    if is_wide:
        mirror_surroundings(window)
    is_inside, is_context_inside = get_inside_mask(window.rows), get_inside_mask(window.context)
    covered_fraction = is_context_inside.mean() if len(window.context) else is_inside.mean()
    pulses = window.rows.compress(is_inside & window.get_last_return_mask(), 0)
    if len(pulses) < 10 or covered_fraction > MAX_COVERED_FRACTION:
        return
    is_greenhouse = rng.random() < 0.12
    footprint_z = np.concatenate([terrain(pulses[::20]), window.context[is_context_inside, Z][::4]])
    if np.ptp(np.quantile(footprint_z, [0.1, 0.6])) > 12:  # too steep a site for this building
        return
    eaves_z = np.quantile(footprint_z, 0.75) + (rng.uniform(3, 7) if is_greenhouse else draw_log_uniform(rng, 3, 30))
    profile = _draw_roof_profile(u, v, half_width, is_greenhouse, rng)
    pulses[:, Z] = eaves_z + profile(pulses) + rng.normal(0, rng.uniform(0.01, 0.04), len(pulses))
    window.context[is_context_inside, Z] = eaves_z + profile(window.context[is_context_inside])

    if rng.random() < 0.5:  # returns from the walls
        is_on_wall = np.minimum(half_length - np.abs(u(pulses)), half_width - np.abs(v(pulses))) < rng.uniform(0, 0.4)
        wall_heights = pulses[is_on_wall, Z] - terrain(pulses[is_on_wall])
        pulses[is_on_wall, Z] -= wall_heights * rng.uniform(0, 0.9, len(wall_heights))
    transparency = rng.uniform(0, 0.6) if is_greenhouse else 0.0
    roof = window.create_rows(pulses, BUILDING, rng, rng.normal(0, 0.5), rng.uniform(0.1, 0.7), transparency)
    is_seen_through_glass = window.get_class_mask(GROUND) & (rng.random(len(is_inside)) < transparency)
    window.keep_rows(~is_inside | is_seen_through_glass)
    window.append_rows(roof)


def add_solar_panels(window: Window, rng: np.random.Generator) -> None:
    """Raise strips of ground into rows of tilted panels, which are neither ground nor building."""
    if not window.has_classes(UNCLASSIFIED):
        return
    angle, half_side = rng.uniform(0, np.pi), rng.uniform(15, 70)
    u, v = (draw_axis(rng, angle + turn, 25)(window.rows) for turn in (0, np.pi / 2))
    panel_width = rng.uniform(2, 5)
    position = v % (panel_width * rng.uniform(1.4, 2.5))
    is_panel = (np.maximum(np.abs(u), np.abs(v)) < half_side) & (position < panel_width) & window.get_class_mask(GROUND)
    xyz = window.rows[is_panel, : Z + 1]
    xyz[:, Z] += rng.uniform(0.6, 1.2) + position[is_panel] * rng.uniform(0.15, 0.55)
    window.rows[is_panel] = window.create_rows(xyz, UNCLASSIFIED, rng, rng.uniform(-1.5, 0), 0.5)
