"""Random numbers and functions of position, from which augmentations are built. Lengths are in meters."""

from collections.abc import Callable

import numpy as np

Field = Callable[[np.ndarray], np.ndarray]
"""Maps points, whose first two columns are x and y, to one float32 value each."""


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_axis(rng: np.random.Generator, angle: float, max_offset: float) -> Field:
    """Return the coordinate along the direction `angle`, from a random origin within `max_offset` of the center."""
    cos, sin, offset = float(np.cos(angle)), float(np.sin(angle)), rng.uniform(-max_offset, max_offset)
    return lambda points: cos * points[:, 0] + sin * points[:, 1] - offset


def draw_waves(rng: np.random.Generator, wavelength: float, wave_count: int = 3) -> Field:
    """Return a sum of plane waves of about `wavelength`, with a standard deviation of 0.7."""
    wavenumbers = 2 * np.pi / wavelength * np.exp(rng.uniform(-0.5, 0.5, wave_count))
    angles, phases = rng.uniform(0, 2 * np.pi, (2, wave_count))
    waves = np.c_[wavenumbers * np.cos(angles), wavenumbers * np.sin(angles), phases].tolist()

    def evaluate_waves(points: np.ndarray) -> np.ndarray:
        x, y = np.ascontiguousarray(points[:, :2].T, np.float32)
        return np.sum([np.sin(u * x + v * y + phase) for u, v, phase in waves], 0) * wave_count**-0.5

    return evaluate_waves


def draw_hills(rng: np.random.Generator, steepness: float, scale: float = 1.0, roughness: float = 1.0) -> Field:
    """Return a tilt of up to `steepness`, with ridges and gullies in proportion. `scale` multiplies their widths."""
    slope, tilt = steepness * rng.random() ** 0.5, draw_axis(rng, rng.uniform(0, 2 * np.pi), 0)
    layers = []
    for wavelength, max_slope in ((250, 0.8), (70, 0.5), (20, 0.3 * roughness), (6, 0.25 * roughness**2)):
        if rng.random() < 0.7:
            amplitude = steepness * rng.uniform(-max_slope, max_slope) * wavelength * scale / (2 * np.pi)
            layers.append((draw_waves(rng, wavelength * scale, 2), amplitude, rng.random() < 0.3))

    def compute_height(points: np.ndarray) -> np.ndarray:
        heights = slope * tilt(points)
        for waves, amplitude, has_creases in layers:
            heights += amplitude * (np.abs(waves(points)) if has_creases else waves(points))
        return heights

    return compute_height


def draw_outline(rng: np.random.Generator, roughness: float, radii: tuple[float, float] = (6, 150)) -> Field:
    """Return the approximate signed distance from the edge of a half-plane, a strip or a disc; negative inside.

    The edge passes near the center. `roughness` from 0 to 1 bends it. `radii` bound the half width of the shape.
    """
    angle = rng.uniform(0, 2 * np.pi)
    along, across = draw_axis(rng, angle, 30), draw_axis(rng, angle + np.pi / 2, 30)
    shape, radius = rng.choice(["half-plane", "strip", "disc"]), draw_log_uniform(rng, *radii)
    wavelength = draw_log_uniform(rng, 30, 300)
    bends, ripples = draw_waves(rng, wavelength, 2), draw_waves(rng, wavelength / 5, 2)
    amplitude = roughness * min(wavelength / 8, radius / 2)
    center_offset = max(radius - 25, 0)

    def compute_distance(points: np.ndarray) -> np.ndarray:
        distance = along(points)
        if shape == "strip":
            distance = np.abs(distance + center_offset) - radius
        elif shape == "disc":
            distance = np.sqrt((distance + center_offset) ** 2 + across(points) ** 2) - radius
        return distance + amplitude * (bends(points) + 0.25 * ripples(points))

    return compute_distance


def draw_patchy_mask(points: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask that selects about `fraction` of the points, more in some patches than in others."""
    patches = draw_waves(rng, draw_log_uniform(rng, 8, 100))(points)
    return rng.random(len(points), np.float32) < fraction * np.exp(rng.uniform(0, 2) * patches)
