"""Augmentations that add noise: scattered points, clusters, fog and clouds. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import Z
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE, UNCLASSIFIED
from lidarseg.training.augmentation.fields import draw_log_uniform
from lidarseg.training.augmentation.window import Window

MIN_HEIGHT_ABOVE_TOP = 3.0  # lower points could be part of a tree
MAX_NOISE_FRACTION = 0.03


def _append_noise(window: Window, xyz: np.ndarray, code: int, rng: np.random.Generator) -> None:
    code = code if window.has_classes(code) else UNCLASSIFIED
    log_gain = float(rng.choice([0.0, -rng.uniform(0, 2.5)]))
    transparency = float(rng.choice([0.0, rng.random()]))
    window.append_rows(window.create_rows(xyz, code, rng, log_gain, transparency=transparency))


def _draw_count(window: Window, rng: np.random.Generator) -> int:
    return int(draw_log_uniform(rng, 3, max(MAX_NOISE_FRACTION * len(window.rows), 4)))


def add_high_noise(window: Window, rng: np.random.Generator) -> None:
    """Add scattered points, a layer of fog, or a few clusters such as birds and clouds, above the highest points."""
    top, count = window.fit_top_surface(), _draw_count(window, rng)
    xyz = window.rows[rng.integers(len(window.rows), size=count), : Z + 1]
    pattern = rng.choice(["scattered", "scattered", "fog", "clusters"])
    if pattern == "scattered":
        xyz[:, Z] += rng.uniform(0, draw_log_uniform(rng, 30, 700), count)
    elif pattern == "fog":
        xyz[:, Z] = np.median(top(xyz)) + draw_log_uniform(rng, 10, 120) + rng.normal(0, rng.uniform(1, 10), count)
    else:
        centers = xyz[: rng.integers(1, 6)].copy()
        radius = min(draw_log_uniform(rng, 0.3, 3) * count ** (1 / 3), 25)
        centers[:, Z] = top(centers) + 10 + radius + draw_log_uniform(rng, 5, 200)
        offsets = rng.normal(0, radius, (count, 3)) * [1, 1, rng.uniform(0.3, 1)]
        xyz = (centers[rng.integers(len(centers), size=count)] + offsets).astype(np.float32)
    _append_noise(window, xyz[xyz[:, Z] > top(xyz) + MIN_HEIGHT_ABOVE_TOP], HIGH_NOISE, rng)


def add_low_noise(window: Window, rng: np.random.Generator) -> None:
    """Add scattered points, or the small clusters of multipath returns, below the ground."""
    ground = window.rows.compress(window.get_class_mask(*window.terrain_codes), 0)
    if not len(ground):
        return
    count = min(_draw_count(window, rng), len(ground) // 15 + 1)
    xyz = ground[rng.integers(len(ground), size=count), : Z + 1]
    xyz[:, Z] -= rng.uniform(rng.uniform(0.7, 2), draw_log_uniform(rng, 3, 60), count)
    if rng.random() < 0.3 and (terrain := window.fit_terrain()):
        cluster_size = round(draw_log_uniform(rng, 2, 80))
        xyz = np.repeat(xyz[: count // cluster_size + 1], cluster_size, 0)
        xyz += rng.normal(0, rng.uniform(0.1, 0.5) * cluster_size**0.5, xyz.shape) * [1, 1, rng.uniform(0.1, 1)]
        xyz = xyz[xyz[:, Z] < terrain(xyz) - 1]
    _append_noise(window, xyz, LOW_NOISE, rng)
