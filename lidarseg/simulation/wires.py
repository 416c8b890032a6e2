"""Returns from overhead power lines: sagging wires on poles or pylons. Lengths are in meters."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lidarseg.simulation.landscape import get_unit_vectors

UP = np.array([0, 0, 1])
CROSSARM_POSITIONS = ([0], [-1, 1], [-1, 0, 1], [-1, -0.4, 0.4, 1])  # of a pole's wires, in crossarm half-lengths
PYLON_LEG_COUNT = 8

HeightFunction = Callable[[np.ndarray], np.ndarray]
"""Maps positions of shape (count, 2) to terrain heights of shape (count,)."""


@dataclass(frozen=True)
class Span:
    """One conductor between two supports: a parabola that hangs `sag` below its chord at the middle."""

    start: np.ndarray
    end: np.ndarray
    sag: float


@dataclass(frozen=True)
class PowerLine:
    xyz: np.ndarray  # the returns, shape (count, 3)
    is_wire: np.ndarray  # false for the returns from supports
    spans: list[Span]  # without the service drops


def sample_power_line(
    through: np.ndarray,
    angle: float,
    reach: float,
    terrain: HeightFunction,
    density: float,
    rng: np.random.Generator,
    pylons: bool = False,
) -> PowerLine:
    """Return a random straight power line.

    Args:
        through: A position (x, y) on the line.
        angle: The line's direction, in radians from the x axis.
        reach: The minimum extent of the line on either side of `through`.
        terrain: The terrain height under the supports.
        density: The scanner's pulses per square meter.
        rng: The source of randomness.
        pylons: True for a high-voltage line on lattice pylons; false for a street line on poles.
    """
    along, across = get_unit_vectors(angle)
    span_length = rng.uniform(120, 300) if pylons else rng.uniform(25, 55)
    height = rng.uniform(20, 45) if pylons else rng.uniform(6.5, 14)
    stations = np.arange(-reach - rng.uniform(0, span_length), reach + span_length, span_length)
    bases = through + stations[:, None] * along + rng.normal(0, 0.5, (len(stations), 1)) * across
    bases = np.c_[bases, terrain(bases)]
    attachments = _sample_attachments(height, pylons, rng)
    hits_per_meter = np.sqrt(density) * rng.uniform(0.15, 0.8)

    wires, supports, spans = [], [], []
    for lateral_offset, attachment_height in attachments:
        ends = bases + np.r_[lateral_offset * across, attachment_height]
        wire_hits_per_meter = hits_per_meter * rng.uniform(0.4, 1.2)
        sag = min(span_length * rng.uniform(0.008, 0.035), 0.4 * attachment_height)
        for start, end in pairwise(ends):
            spans.append(Span(start, end, sag))
            wires.append(_sample_hits(spans[-1], wire_hits_per_meter, 0.03, rng))
        for base, end in zip(bases, ends):
            crossarm = Span(base + attachment_height * UP, end, sag=0)
            supports.append(_sample_hits(crossarm, 2 * hits_per_meter, 0.4 if pylons else 0.05, rng))
    for base in bases:
        leg_offsets = rng.uniform(-3.5, 3.5, (PYLON_LEG_COUNT, 3)) * [1, 1, 0] if pylons else np.zeros((1, 3))
        for leg_offset in leg_offsets:
            leg = Span(base + leg_offset, base + 1.05 * height * UP, sag=0)
            supports.append(_sample_hits(leg, 0.1 * density**0.75, 0.1, rng))
        for _ in range(0 if pylons else rng.poisson(0.8)):
            house = base[:2] + (rng.choice([-1, 1]) * rng.uniform(8, 22) * across + rng.normal(0, 7) * along)
            house_end = np.r_[house, terrain(house[None])[0] + rng.uniform(3.5, 6)]
            service_drop = Span(base + 0.75 * height * UP, house_end, sag=0.3)
            wires.append(_sample_hits(service_drop, 0.6 * hits_per_meter, 0.03, rng))
    xyz = np.concatenate([*wires, *supports])
    return PowerLine(xyz, np.arange(len(xyz)) < sum(map(len, wires)), spans)


def _sample_attachments(height: float, pylons: bool, rng: np.random.Generator) -> list[tuple[float, float]]:
    """Return the lateral offset and the height at which each wire meets a support."""
    if pylons:
        half_length, tier_count = rng.uniform(3, 9), rng.integers(1, 4)
        phases = [(side * half_length, height * (1 - 0.17 * tier)) for tier in range(tier_count) for side in (-1, 1)]
        shield_wire = (0, height * 1.1)
        return [*phases, shield_wire]
    half_length = rng.uniform(0.5, 1.4)
    phases = [(side * half_length, height) for side in CROSSARM_POSITIONS[rng.integers(len(CROSSARM_POSITIONS))]]
    cables = [(rng.normal(0, 0.15), height * rng.uniform(0.6, 0.9)) for _ in range(rng.integers(4))]
    return phases + cables


def _sample_hits(span: Span, hits_per_meter: float, noise_meters: float, rng: np.random.Generator) -> np.ndarray:
    chord = span.end - span.start
    fractions = rng.random((rng.poisson(hits_per_meter * np.linalg.norm(chord)), 1))
    xyz = span.start + fractions * chord - 4 * span.sag * fractions * (1 - fractions) * UP
    return xyz + rng.normal(0, noise_meters, xyz.shape)
