"""Single-channel scans with ASPRS classes, in widely varied landscapes and densities."""

import numpy as np

from lidarseg.simulation.generation import generate_landscape
from lidarseg.simulation.landscape import GRASS, REFLECTANCES, ROAD, SOIL, TREE, WATER, Landscape, LandscapeStyle
from lidarseg.simulation.scanner import (
    aim_pulses,
    get_reflectance,
    merge_line_echoes,
    sample_scan_pattern,
    scan_power_lines,
    trace_pulses,
)

MIN_DENSITY, MAX_DENSITY = 2, 18  # pulses per square meter
TILT_CHOICES_DEGREES = [0, 0, 10, 18]
MIR_INDEX, NIR_INDEX = 0, 1
FLYING_HEIGHT_METERS = 900
MAX_TRACK_DISTANCE_METERS = 250
MIN_RETURN_SPACING_METERS = 1.2
INTENSITY_LOG_SIGMA = 0.16
WIRE_REFLECTANCE = 0.07  # as a fraction of the whole pulse
MAX_POWER_LINE_FOREST_FRACTION = 0.4
HIGH_VOLTAGE_PROBABILITY = 0.4


def simulate_single_channel_area(area_index: int, size: float, rng: np.random.Generator) -> np.ndarray:
    """Return the echoes (`ECHO_DTYPE`) of `scan_single_channel` over a new landscape with sides of `size` meters.

    With `area_index`, the landscape is in turn a suburb, a wooded mountain, an industrial estate, a hill village and
    a town.
    """
    style = sample_landscape_style(area_index, rng)
    density = np.exp(rng.uniform(np.log(MIN_DENSITY), np.log(MAX_DENSITY)))
    return scan_single_channel(generate_landscape(size, style, rng), density, rng)


def scan_single_channel(landscape: Landscape, density: float, rng: np.random.Generator) -> np.ndarray:
    """Return the echoes of a random scanner with `density` pulses per square meter, with random power lines."""
    tilt_degrees = float(rng.choice(TILT_CHOICES_DEGREES))
    band_index = NIR_INDEX if rng.random() < 0.7 else MIR_INDEX
    echoes = _scan_two_flight_lines(landscape, density, tilt_degrees, band_index, rng)
    echoes["code"][np.isin(echoes["code"], (GRASS, ROAD))] = SOIL  # all terrain is ASPRS ground

    allows_power_lines = landscape.style.forest_fraction < MAX_POWER_LINE_FOREST_FRACTION
    street_line_count = int(rng.integers(3))
    street_lines = scan_power_lines(landscape, street_line_count if allows_power_lines else 0, density, rng)
    echoes = merge_line_echoes(echoes, street_lines, WIRE_REFLECTANCE, rng)
    gain = np.exp(rng.uniform(5, 9))
    echoes["strength"] *= gain
    echoes["xyz"] += rng.normal(0, np.array([2, 2, 1]) * rng.uniform(0.01, 0.04), (len(echoes), 3))
    if allows_power_lines and rng.random() < HIGH_VOLTAGE_PROBABILITY:
        high_voltage_line = scan_power_lines(landscape, 1, density, rng, pylons=True)
        echoes = merge_line_echoes(echoes, high_voltage_line, WIRE_REFLECTANCE * gain, rng)
    return echoes


def _scan_two_flight_lines(
    landscape: Landscape, density: float, tilt_degrees: float, band_index: int, rng: np.random.Generator
) -> np.ndarray:
    heading = rng.uniform(0, np.pi)
    pulses, scan_tangents = [], []
    for direction in (1, -1):
        xy, across_distances = sample_scan_pattern(landscape, heading, density / 2, rng)
        track_distances = across_distances + direction * rng.uniform(0, MAX_TRACK_DISTANCE_METERS)
        scan_tangents.append(track_distances / FLYING_HEIGHT_METERS)
        pulses.append(aim_pulses(landscape, xy, heading, scan_tangents[-1], direction * tilt_degrees))
    echoes, targets = trace_pulses(landscape, np.concatenate(pulses), MIN_RETURN_SPACING_METERS, rng)
    echoes["angle"] = np.degrees(np.arctan(np.concatenate(scan_tangents)))[echoes["pulse"]]

    foliage_reflectance = np.broadcast_to(REFLECTANCES[TREE], landscape.terrain_reflectance.shape)
    echoes["strength"] *= get_reflectance(landscape, foliage_reflectance, echoes, targets, band_index)
    echoes["strength"] *= np.exp(rng.normal(0, INTENSITY_LOG_SIGMA, len(echoes)))
    # Water reflects most pulses away from the receiver, and the others return very weak or very strong.
    is_water = echoes["code"] == WATER
    echoes["strength"][is_water] *= np.exp(rng.normal(0, 1, is_water.sum()))
    returns_from_water = rng.random(len(echoes)) < rng.uniform(0.03, 0.7)
    return echoes[~is_water | returns_from_water]


def sample_landscape_style(area_index: int, rng: np.random.Generator) -> LandscapeStyle:
    """Return random parameters for the landscape type that `area_index` selects."""
    uniform = rng.uniform
    suburb = LandscapeStyle(
        relief=uniform(0, 0.1),
        roads_per_hectare=1.6,
        houses_per_hectare=uniform(10, 30),
        halls_per_hectare=0.2,
        max_hall_length=40,
        trees_per_hectare=uniform(20, 90),
        tree_height=uniform(7, 18),
        forest_fraction=uniform(0, 0.2),
        shrubs_per_hectare=uniform(20, 120),
        clutter_per_hectare=30,
        water_fraction=uniform(-0.1, 0.1),
    )
    wooded_mountain = LandscapeStyle(
        relief=uniform(0.15, 0.8),
        terrace_height=uniform(-4, 7),
        roads_per_hectare=0.2,
        houses_per_hectare=uniform(0, 1),
        halls_per_hectare=0,
        tree_height=uniform(14, 36),
        forest_fraction=uniform(0.4, 1.1),
        shrubs_per_hectare=uniform(30, 300),
        water_fraction=uniform(-0.2, 0.15),
    )
    industrial_estate = LandscapeStyle(
        relief=uniform(0, 0.05),
        terrace_height=uniform(-2, 2),
        roads_per_hectare=1.0,
        houses_per_hectare=2,
        halls_per_hectare=1.5,
        max_hall_length=uniform(90, 170),
        trees_per_hectare=uniform(3, 25),
        tree_height=12,
        shrubs_per_hectare=15,
        clutter_per_hectare=40,
        water_fraction=uniform(-0.2, 0.1),
    )
    hill_village = LandscapeStyle(
        relief=uniform(0.15, 0.5),
        terrace_height=uniform(0, 3.5),
        roads_per_hectare=1.0,
        houses_per_hectare=uniform(6, 22),
        halls_per_hectare=0,
        trees_per_hectare=uniform(40, 160),
        tree_height=uniform(4, 10),
        forest_fraction=uniform(0, 0.4),
        shrubs_per_hectare=uniform(100, 400),
        clutter_per_hectare=20,
    )
    town = LandscapeStyle(
        relief=uniform(0, 0.12),
        terrace_height=uniform(-2, 2),
        roads_per_hectare=2.0,
        houses_per_hectare=22,
        halls_per_hectare=4,
        max_hall_length=uniform(30, 70),
        trees_per_hectare=uniform(15, 50),
        tree_height=uniform(9, 22),
        shrubs_per_hectare=30,
        clutter_per_hectare=45,
        water_fraction=uniform(-0.1, 0.1),
    )
    styles = [suburb, wooded_mountain, industrial_estate, hill_village, town]
    return styles[area_index % len(styles)]
