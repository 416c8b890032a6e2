"""Tracing laser pulses through a landscape. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.simulation.landscape import (
    BOTTOM,
    OTHER,
    PIXEL_METERS,
    PYLON,
    TOP,
    TREE,
    WIRE,
    Landscape,
    get_unit_vectors,
)
from lidarseg.simulation.wires import sample_power_line

STEP_METERS = 0.12  # of the ray marching, vertically
MAX_DEPTH_METERS = 100  # below the terrain at a pulse's aim point
MAX_RETURN_COUNT = 4
MIN_PULSE_ENERGY = 0.1  # the fraction below which a pulse is traced no further
MIN_WIRE_CLEARANCE_METERS = 0.5

# The columns of a pulse: the terrain point that it is aimed at, and its horizontal travel per meter of descent.
AIM_X, AIM_Y, AIM_Z, SLOPE_X, SLOPE_Y = range(5)
# The columns of a hit after x, y and z, and the values of HIT_TARGET.
HIT_ENERGY, HIT_PULSE, HIT_TARGET = 3, 4, 5
TERRAIN_TARGET, SOLID_TARGET, FOLIAGE_TARGET = range(3)

ECHO_DTYPE = np.dtype(
    [
        ("xyz", "f8", 3),
        ("code", "u1"),  # the true LAS class
        ("strength", "f8"),  # initially the fraction of the pulse's energy that hit; finally the intensity
        ("pulse", "i8"),
        ("angle", "f8"),  # the scan angle in degrees
        ("line", "u2"),  # the flight line from 1, or 0 if the survey does not record it
    ]
)


def sample_scan_pattern(
    landscape: Landscape, heading: float, density: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the aim points of one flight line with `density` pulses per square meter, in the order of flight.

    Returns:
        The positions, shape (pulse_count, 2), and their distances to the left of the landscape's center.
    """
    spacing, aspect = np.sqrt(1 / density), np.exp(rng.uniform(-0.4, 0.4))
    extent = 0.75 * landscape.size  # covers the square at any heading
    axes = (np.arange(-extent, extent, spacing * factor) for factor in (aspect, 1 / aspect))
    grid = np.meshgrid(*axes, indexing="ij")
    along_distances, across_distances = (axis.ravel() + rng.normal(0, 0.15 * spacing, axis.size) for axis in grid)
    along, across = get_unit_vectors(heading)
    xy = landscape.size / 2 + along_distances[:, None] * along + across_distances[:, None] * across
    is_inside = landscape.get_inside_mask(xy)
    return xy[is_inside], across_distances[is_inside]


def aim_pulses(
    landscape: Landscape, xy: np.ndarray, heading: float, scan_tangents: np.ndarray, tilt_degrees: float
) -> np.ndarray:
    """Return pulses, shape (pulse_count, 5), that lean sideways by `scan_tangents` and ahead by `tilt_degrees`."""
    along, across = get_unit_vectors(heading)
    slopes = scan_tangents[:, None] * across + np.tan(np.radians(tilt_degrees)) * along
    return np.c_[xy, landscape.get_terrain_height(xy), slopes]


def trace_pulses(
    landscape: Landscape, pulses: np.ndarray, min_return_spacing: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the echoes of `pulses` in pulse order, and each echo's target: terrain, solid or foliage.

    An echo within `min_return_spacing` below the previous one is not recorded. `angle` and `line` are left 0.
    """
    surface = np.maximum(landscape.solid[TOP], landscape.crown[TOP])
    start_height = float((surface - landscape.terrain).max(initial=0)) + 3
    rasters = landscape.terrain, landscape.solid, landscape.crown, landscape.leaf_density
    hits = _march_pulses(pulses, *rasters, start_height, min_return_spacing, int(rng.integers(1 << 31)))
    targets, pixels = hits[:, HIT_TARGET].astype(np.uint8), landscape.locate_pixels(hits[:, :2])
    echoes = np.zeros(len(hits), ECHO_DTYPE)
    echoes["xyz"], echoes["pulse"], echoes["strength"] = hits[:, :3], hits[:, HIT_PULSE], hits[:, HIT_ENERGY]
    echoes["code"] = np.choose(targets, [landscape.terrain_class[pixels], landscape.solid_class[pixels], TREE])
    return echoes, targets


@kernel
def _march_pulses(
    pulses: np.ndarray,
    terrain: np.ndarray,
    solid: np.ndarray,
    crown: np.ndarray,
    leaf_density: np.ndarray,
    start_height: float,
    min_return_spacing: float,
    seed: int,
) -> np.ndarray:
    """Return the hits, shape (hit_count, 6). Foliage intercepts part of a pulse, and a surface all that is left."""
    np.random.seed(seed)
    hits, hit_count = np.empty((len(pulses) * MAX_RETURN_COUNT, 6)), 0
    for pulse_index in range(len(pulses)):
        pulse = pulses[pulse_index]
        energy, return_count, previous_z = 1.0, 0, np.inf
        z = pulse[AIM_Z] + start_height + STEP_METERS * np.random.random()
        while energy > MIN_PULSE_ENERGY and return_count < MAX_RETURN_COUNT and z > pulse[AIM_Z] - MAX_DEPTH_METERS:
            z -= STEP_METERS
            x = pulse[AIM_X] + pulse[SLOPE_X] * (pulse[AIM_Z] - z)
            y = pulse[AIM_Y] + pulse[SLOPE_Y] * (pulse[AIM_Z] - z)
            if not (min(x, y) >= 0 and max(x, y) < len(terrain) * PIXEL_METERS):
                continue
            i, j = int(x / PIXEL_METERS), int(y / PIXEL_METERS)
            if z <= terrain[i, j]:
                target, hit_energy, hit_z = TERRAIN_TARGET, energy, min(terrain[i, j], z + STEP_METERS)
            elif solid[BOTTOM, i, j] <= z <= solid[TOP, i, j]:
                target, hit_energy, hit_z = SOLID_TARGET, energy, min(solid[TOP, i, j], z + STEP_METERS)
            elif crown[BOTTOM, i, j] <= z <= crown[TOP, i, j] and np.random.random() < STEP_METERS * leaf_density[i, j]:
                target, hit_energy, hit_z = FOLIAGE_TARGET, energy * min(np.random.uniform(0.2, 1.15), 1.0), z
            else:
                continue
            energy -= hit_energy
            if previous_z - hit_z >= min_return_spacing:
                hit = hits[hit_count]
                hit[0], hit[1], hit[2] = x, y, hit_z
                hit[HIT_ENERGY], hit[HIT_PULSE], hit[HIT_TARGET] = hit_energy, pulse_index, target
                hit_count, return_count, previous_z = hit_count + 1, return_count + 1, hit_z
    return hits[:hit_count]


def get_reflectance(
    landscape: Landscape, foliage_reflectance: np.ndarray, echoes: np.ndarray, targets: np.ndarray, band_index: int
) -> np.ndarray:
    """Return the reflectance in one band of what each echo hit, given the results of `trace_pulses`."""
    pixels = landscape.locate_pixels(echoes["xyz"][:, :2])
    rasters = landscape.terrain_reflectance, landscape.solid_reflectance, foliage_reflectance
    return np.choose(targets, [raster[..., band_index][pixels] for raster in rasters])


def scan_power_lines(
    landscape: Landscape, line_count: int, density: float, rng: np.random.Generator, pylons: bool = False
) -> np.ndarray:
    """Return the position and class of the echoes of random power lines, where nothing else is in the way."""
    parts = [np.zeros(0, ECHO_DTYPE)]
    for _ in range(line_count):
        through, angle = rng.uniform(0.25, 0.75, 2) * landscape.size, rng.uniform(0, np.pi)
        line = sample_power_line(through, angle, landscape.size, landscape.get_terrain_height, density, rng, pylons)
        pixels = landscape.locate_pixels(line.xyz[:, :2])
        tops = [landscape.terrain[pixels], landscape.solid[TOP][pixels], landscape.crown[TOP][pixels]]
        is_clear = line.xyz[:, 2] > np.maximum.reduce(tops) + MIN_WIRE_CLEARANCE_METERS
        echoes = np.zeros(len(line.xyz), ECHO_DTYPE)
        echoes["xyz"] = line.xyz
        echoes["code"] = np.where(line.is_wire, WIRE, PYLON if pylons else OTHER)
        parts.append(echoes[is_clear & landscape.get_inside_mask(line.xyz[:, :2])])
    return np.concatenate(parts)


def merge_line_echoes(
    echoes: np.ndarray, line_echoes: np.ndarray, median_strength: float, rng: np.random.Generator
) -> np.ndarray:
    """Return all echoes in pulse order. A wire intercepts little energy, so it joins the pulse that lands below it."""
    surface_echoes, horizontal = echoes[echoes["code"] != TREE], np.array([1, 1, 0])
    indices, _ = find_nearest_neighbors(surface_echoes["xyz"] * horizontal, line_echoes["xyz"] * horizontal, 1, np.inf)
    added = surface_echoes[indices[:, 0]]
    added["xyz"], added["code"] = line_echoes["xyz"], line_echoes["code"]
    added["strength"] = median_strength * np.exp(rng.normal(0, 0.4, len(added)))
    merged = np.concatenate([echoes, added])
    return merged[np.lexsort((-merged["xyz"][:, 2], merged["pulse"]))]
