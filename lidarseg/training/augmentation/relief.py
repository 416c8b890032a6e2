"""Augmentations of the terrain: hills, steps, cliffs and quarries. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import LABEL, X, Y, Z
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, GROUND, HIGH_VEGETATION, UNCLASSIFIED
from lidarseg.training.augmentation.fields import draw_axis, draw_hills, draw_log_uniform, draw_outline, draw_waves
from lidarseg.training.augmentation.window import Window
from lidarseg.training.windows import CONTEXT_RADIUS_VOXELS, UNLABELED

MIRRORED_POINT_STRIDE = 2
MIN_BARE_GROUND_POINTS = 300


def mirror_surroundings(window: Window) -> None:
    """Fill the context out to its full radius, by reflecting the points at the edges of their bounding box."""
    radius = CONTEXT_RADIUS_VOXELS * window.voxel_meters
    last_returns = window.rows.compress(window.get_last_return_mask(), 0)
    points = np.concatenate([window.context, last_returns[:: len(last_returns) // 10_000 + 1, : Z + 1]])
    points, additions = points[::MIRRORED_POINT_STRIDE], [window.context]
    for axis in (X, Y):
        for sign in (-1, 1, -1, 1):
            edge = sign * (sign * points[:, axis]).max()
            reflected = points.copy()
            reflected[:, axis] = 2 * edge - reflected[:, axis]
            additions.append(reflected[np.abs(reflected[:, axis]) < radius])
            points = np.concatenate([points, additions[-1]])
    window.context = np.concatenate(additions)


def strip_to_bare_ground(window: Window, rng: np.random.Generator) -> None:
    """Keep only the ground, with voids where objects stood, or replace it by a plane without voids."""
    is_ground = window.get_class_mask(GROUND)
    if np.count_nonzero(is_ground) < MIN_BARE_GROUND_POINTS:
        return
    if rng.random() < 0.6:
        window.keep_rows(is_ground)
        window.context = window.context[:0]
        if rng.random() < 0.5:
            mirror_surroundings(window)
        return
    pulses = window.rows.compress(window.get_last_return_mask(), 0)
    window.rows = window.create_rows(pulses, GROUND, rng, contrast=rng.uniform(0.1, 0.6))
    if rng.random() < 0.5:  # without intensity, a plane with returns all over it is ground and not water
        window.rows[:, window.first_band_column :] = np.nan
    roughness = draw_log_uniform(rng, 0.01, 0.06)
    for points in (window.rows, window.context):
        points[:, Z] = rng.normal(0, roughness, len(points))


def add_hills(window: Window, rng: np.random.Generator) -> None:
    """Add a tilt of up to 48 degrees, with ridges, gullies and rough ground in proportion."""
    window.add_heights(draw_hills(rng, 1.1 * rng.random() ** 1.7, min(window.voxel_meters / 0.75, 1)))


def _unlabel_broken_structures(window: Window, is_on_face: np.ndarray) -> None:
    window.rows[is_on_face & window.get_class_mask(BUILDING, BRIDGE_DECK), LABEL] = UNLABELED


def add_step(window: Window, rng: np.random.Generator) -> None:
    """Add a bank or a retaining wall, since not all that stands above a wall is a roof."""
    edge, bends = draw_axis(rng, rng.uniform(0, 2 * np.pi), 40), draw_waves(rng, rng.uniform(40, 200), 1)
    amplitude, width = rng.choice([0, rng.uniform(0, 12)]).item(), draw_log_uniform(rng, 0.2, 4)
    height = rng.uniform(-6, 6) * min(window.voxel_meters / 0.75, 1)
    window.add_heights(lambda points: height * ((edge(points) + amplitude * bends(points)) / width).clip(0, 1))


def add_cliffs(window: Window, rng: np.random.Generator) -> None:
    """Add one cliff or several benches along an outline: an escarpment, a gorge, a ridge, a quarry or a mesa."""
    is_raised_inside = rng.random() < 0.4
    # A raised area with a regular outline and vertical sides would be a building.
    distance = draw_outline(rng, rng.uniform(0.4, 1) if is_raised_inside else rng.random() ** 2)
    bench_count = rng.integers(2, 7) if rng.random() < 0.45 else 1
    height = draw_log_uniform(rng, 2, 60 if bench_count == 1 else 18)
    face_width = height / np.tan(np.radians(rng.uniform(40, 75 if is_raised_inside else 87)))
    bench_width = face_width + draw_log_uniform(rng, 3, 25)
    ledges, ledge_depth = draw_waves(rng, rng.uniform(3, 15)), rng.choice([0, rng.uniform(0, 0.25)]).item() * face_width

    def compute_rise(points: np.ndarray) -> np.ndarray:
        benches = (distance(points) + ledge_depth * ledges(points)) / bench_width + bench_count // 2
        benches = benches.clip(0, bench_count)
        return (np.floor(benches) + np.minimum(benches % 1 * (bench_width / face_width), 1)).astype(np.float32)

    rises = compute_rise(window.rows)
    is_on_face = rises % 1 > 0
    _unlabel_broken_structures(window, is_on_face)
    signed_height = -height if is_raised_inside else height
    window.rows[:, Z] += signed_height * rises
    window.context[:, Z] += signed_height * compute_rise(window.context)
    if rng.random() < 0.5:  # bare rock
        window.keep_rows(~(is_on_face & window.get_class_mask(HIGH_VEGETATION, UNCLASSIFIED)))
