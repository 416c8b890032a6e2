"""Three-channel scans of a suburb, with the six classes of the 3DGTN paper's Titan survey.

Constants marked as measured come from benchmarks/titan_statistics.py on real forest plots. The others are assumed.
"""

from dataclasses import dataclass

import numpy as np

from lidarseg.simulation.generation import generate_landscape
from lidarseg.simulation.landscape import PIXEL_METERS, TOP, WIRE, Landscape, LandscapeStyle
from lidarseg.simulation.materials import assign_titan_materials
from lidarseg.simulation.scanner import (
    FOLIAGE_TARGET,
    SLOPE_X,
    SLOPE_Y,
    aim_pulses,
    get_reflectance,
    merge_line_echoes,
    sample_scan_pattern,
    scan_power_lines,
    trace_pulses,
)


@dataclass(frozen=True)
class Beam:
    tilt_degrees: float  # ahead of nadir; from the sensor's specification
    gain: float  # the intensity of reflectance 1; reproduces the measured intensity of the ground
    ground_log_sigma: float  # measured: point-to-point noise on the ground
    canopy_log_sigma: float  # measured: likewise in the canopy


BEAMS = (Beam(3.5, 2000, 0.11, 0.13), Beam(0.0, 530, 0.09, 0.25), Beam(7.0, 280, 0.09, 0.11))  # MIR, NIR, Green
DETECTION_THRESHOLD, DETECTION_LOG_SIGMA = 16, 0.15  # measured: the lowest intensities of the plot PR1107
MIN_RETURN_SPACING_METERS = 1.0  # measured
# The gain of a flight line: in all channels together, and in each. They reproduce the measured ratio of two lines.
LINE_LOG_SIGMA, LINE_CHANNEL_LOG_SIGMA = 0.05, 0.03

DENSITY = 3.5  # pulses per square meter in each channel, from two flight lines
FLYING_HEIGHT_METERS = 700
LINE_SPACING_METERS = 250  # half of the swath, so the scan angle reaches 20 degrees
MIN_INCIDENCE_COSINE = 0.3  # on walls, and at edges that intercept part of the footprint
WIRE_REFLECTANCE = 0.07  # as a fraction of the whole pulse
WIRE_DENSITY_FACTOR = 9  # the hits on a wire grow with the root of the density, and three channels share them
POSITION_SIGMAS_METERS = (0.04, 0.04, 0.025)
STRIP_OFFSET_SIGMAS_METERS = (0.04, 0.04, 0.015)  # of one channel in one flight line


@dataclass(frozen=True)
class _FlightLine:
    track_distance: float  # of the ground track, to the left of the area's center, in meters
    direction: int  # 1 along the heading, -1 against it
    gains: np.ndarray  # of each channel


@dataclass(frozen=True)
class _Flight:
    heading: float
    lines: list[_FlightLine]


def simulate_titan_area(size: float, rng: np.random.Generator) -> tuple[Landscape, list[np.ndarray]]:
    """Return a random suburb with sides of `size` meters, and its echoes (`ECHO_DTYPE`) in MIR, NIR and Green."""
    style = LandscapeStyle(relief=rng.uniform(0.01, 0.08), trees_per_hectare=rng.uniform(20, 45))
    landscape = generate_landscape(size, style, rng)
    foliage_reflectance = assign_titan_materials(landscape)
    flight = _plan_flight(size, rng)
    wires = scan_power_lines(landscape, 1 + int(size // 100), WIRE_DENSITY_FACTOR * DENSITY, rng)
    wires = wires[wires["code"] == WIRE]  # the six classes have none for poles
    wire_bands = rng.integers(len(BEAMS), size=len(wires))

    channels = []
    for band_index, beam in enumerate(BEAMS):
        echoes = _scan_channel(landscape, foliage_reflectance, flight, band_index, rng)
        echoes = merge_line_echoes(echoes, wires[wire_bands == band_index], WIRE_REFLECTANCE, rng)
        line_indices = echoes["line"] - 1
        line_gains = np.array([line.gains[band_index] for line in flight.lines])
        echoes["strength"] *= beam.gain * line_gains[line_indices]
        echoes["xyz"] += rng.normal(0, STRIP_OFFSET_SIGMAS_METERS, (len(flight.lines), 3))[line_indices]
        echoes["xyz"] += rng.normal(0, POSITION_SIGMAS_METERS, (len(echoes), 3))
        thresholds = DETECTION_THRESHOLD * np.exp(rng.normal(0, DETECTION_LOG_SIGMA, len(echoes)))
        channels.append(echoes[echoes["strength"] > thresholds])
    return landscape, channels


def _plan_flight(size: float, rng: np.random.Generator) -> _Flight:
    """Return parallel flight lines with 50% sidelap. One crosses the area, so two others' swaths meet there."""
    heading, middle_track = rng.uniform(0, np.pi), rng.uniform(-0.3, 0.3) * size
    lines: list[_FlightLine] = []
    for number in range(-3, 4):
        track_distance = middle_track + number * LINE_SPACING_METERS
        if abs(track_distance) < LINE_SPACING_METERS + size / np.sqrt(2):
            gains = np.exp(rng.normal(0, LINE_LOG_SIGMA) + rng.normal(0, LINE_CHANNEL_LOG_SIGMA, len(BEAMS)))
            lines.append(_FlightLine(track_distance, -1 if number % 2 else 1, gains))
    return _Flight(heading, lines)


def _scan_channel(
    landscape: Landscape, foliage_reflectance: np.ndarray, flight: _Flight, band_index: int, rng: np.random.Generator
) -> np.ndarray:
    """Return one channel's echoes from all flight lines, with `strength` before the receiver's gain."""
    beam = BEAMS[band_index]
    line_pulses, line_tangents = [], []
    for line in flight.lines:
        xy, across_distances = sample_scan_pattern(landscape, flight.heading, DENSITY / 2, rng)
        track_distances = across_distances - line.track_distance
        in_swath = np.flatnonzero(np.abs(track_distances) < LINE_SPACING_METERS)[:: line.direction]
        line_tangents.append(track_distances[in_swath] / FLYING_HEIGHT_METERS)
        tilt_degrees = line.direction * beam.tilt_degrees
        line_pulses.append(aim_pulses(landscape, xy[in_swath], flight.heading, line_tangents[-1], tilt_degrees))
    pulses = np.concatenate(line_pulses)
    echoes, targets = trace_pulses(landscape, pulses, MIN_RETURN_SPACING_METERS, rng)
    pulse_indices = echoes["pulse"]
    echoes["angle"] = np.degrees(np.arctan(np.concatenate(line_tangents)))[pulse_indices]
    echoes["line"] = 1 + np.searchsorted(np.cumsum([len(part) for part in line_pulses]), pulse_indices, side="right")

    pixels = landscape.locate_pixels(echoes["xyz"][:, :2])
    reflectance = get_reflectance(landscape, foliage_reflectance, echoes, targets, band_index)
    beam_slopes = pulses[pulse_indices][:, [SLOPE_X, SLOPE_Y]]
    squared_range_ratio = 1 + (beam_slopes**2).sum(1)  # to the flying height
    is_foliage = targets == FOLIAGE_TARGET
    incidence = np.where(is_foliage, 1, _compute_incidence_cosines(landscape, pixels, beam_slopes))
    noise = np.exp(rng.normal(0, np.where(is_foliage, beam.canopy_log_sigma, beam.ground_log_sigma)))
    echoes["strength"] *= reflectance * incidence * noise / squared_range_ratio
    return echoes


def _compute_incidence_cosines(
    landscape: Landscape, pixels: tuple[np.ndarray, ...], beam_slopes: np.ndarray
) -> np.ndarray:
    """Return the cosine between each beam and the surface normal, by which a Lambertian surface's return weakens."""
    surface = np.maximum(landscape.terrain, landscape.solid[TOP])
    gradients = np.stack([gradient[pixels] for gradient in np.gradient(surface, PIXEL_METERS)], 1)
    lengths = np.sqrt((1 + (gradients**2).sum(1)) * (1 + (beam_slopes**2).sum(1)))
    return np.maximum((1 + (gradients * beam_slopes).sum(1)) / lengths, MIN_INCIDENCE_COSINE)
