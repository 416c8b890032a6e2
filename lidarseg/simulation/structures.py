"""Roads, buildings, vehicles and walls of a simulated landscape. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np

from lidarseg.simulation.landscape import (
    BOTTOM,
    BUILDING,
    GRASS,
    OTHER,
    REFLECTANCES,
    ROAD,
    SOIL,
    TOP,
    WATER,
    Landscape,
    RasterWindow,
    get_unit_vectors,
)

ROAD_HALF_LENGTH_METERS = 150
HALL_ROOF_SHAPES = ["flat", "flat", "gable", "sawtooth", "vault"]
HOUSE_ROOF_SHAPES = ["flat", "shed", "gable", "hip", "gable", "hip"]
SOLID_MATERIALS = (ROAD, ROAD, SOIL, GRASS)  # a roof can resemble any terrain, so reflectance alone cannot identify it
WALL_BOTTOM_METERS = -1e4  # below any terrain
OPEN_SIDED_PROBABILITY = 0.08  # of a roof that stands on posts
CAR_LENGTH_METERS, CAR_HEIGHT_METERS, PARKING_PITCH_METERS = 4.4, 1.5, 2.8
MAX_PARKING_ATTEMPTS = 20


@dataclass(frozen=True)
class _Wing:
    """One rectangular part of a building, with each window pixel's coordinates along and across it."""

    along: np.ndarray
    across: np.ndarray
    length: float
    width: float
    height: float

    @property
    def inset(self) -> np.ndarray:
        """The distance from the nearest wall; negative outside."""
        return np.minimum(self.length / 2 - np.abs(self.along), self.width / 2 - np.abs(self.across))


def add_road(landscape: Landscape) -> None:
    """Pave a winding road, and record its center line."""
    rng = landscape.rng
    center = landscape.sample_position() * 0.8 + 0.1 * landscape.size
    angle, amplitude = rng.uniform(0, np.pi), rng.uniform(0, 12)
    bend_length, half_width = rng.uniform(25, 70), rng.uniform(2.5, 5)
    window = landscape.get_window(center, ROAD_HALF_LENGTH_METERS, angle)
    is_road = np.abs(window.across + amplitude * np.sin(window.along / bend_length)) < half_width
    is_road &= landscape.terrain_class[window.index] != WATER
    landscape.terrain_class[window.index][is_road] = ROAD
    landscape.is_occupied[window.index][is_road] = True

    along, across = get_unit_vectors(angle)
    stations = np.arange(-ROAD_HALF_LENGTH_METERS + amplitude, ROAD_HALF_LENGTH_METERS - amplitude, 2.0)[:, None]
    vertices = center + stations * along - amplitude * np.sin(stations / bend_length) * across
    landscape.center_lines.append((vertices, 2 * half_width))


def add_hall(landscape: Landscape) -> None:
    """Build an industrial or commercial hall at a random position, unless that is occupied."""
    length, width = landscape.rng.uniform(0.3, 1, 2) * landscape.style.max_hall_length
    _add_building(landscape, length, width, landscape.rng.uniform(5, 22), is_hall=True)


def add_house(landscape: Landscape) -> None:
    """Build a house or a shed at a random position, unless that is occupied."""
    rng = landscape.rng
    if rng.random() < 0.25:
        (length, width), height = rng.uniform(2.5, 7, 2), rng.uniform(2.1, 3)
    else:
        length, width, height = rng.uniform(9, 24), rng.uniform(7, 13), rng.uniform(2.6, 8)
    _add_building(landscape, length, width, height, is_hall=False)


def _add_building(landscape: Landscape, length: float, width: float, height: float, is_hall: bool) -> None:
    rng = landscape.rng
    window = landscape.get_window(landscape.sample_position(), 0.9 * max(length, width) + 12, rng.uniform(0, np.pi))
    wing = _Wing(window.along, window.across, length, width, height)
    max_occupied_fraction = 0.15 if max(length, width) > 60 else 0.02
    if landscape.is_occupied[window.index][wing.inset > -1].mean() > max_occupied_fraction:
        return
    floor_height = _prepare_site(landscape, window, wing, is_hall)
    eaves_width = rng.uniform(0, 0.8)
    if is_hall:
        eaves_width, pitch, roof_shape = 0.0, rng.uniform(0.02, 0.2), rng.choice(HALL_ROOF_SHAPES)
    else:
        pitch, roof_shape = rng.uniform(0.15, 1), rng.choice(HOUSE_ROOF_SHAPES)
    for wing_index in range(rng.integers(1, 4) if width > 6 else 1):
        if wing_index:
            wing = _sample_next_wing(wing, rng)
        roof = _sample_roof_profiles(wing, pitch, rng)[str(roof_shape)] + (floor_height + wing.height)
        _add_roof_fixtures(roof, wing, is_hall, rng)
        has_walls = (wing.inset > 0) & (rng.random() > OPEN_SIDED_PROBABILITY)
        bottom = np.where(has_walls, WALL_BOTTOM_METERS, roof - 0.3)
        _add_solid(landscape, window, wing.inset > -eaves_width, bottom, roof, BUILDING)


def _prepare_site(landscape: Landscape, window: RasterWindow, wing: _Wing, is_hall: bool) -> float:
    """Grade the terrain, pave a yard at random and mark the site as occupied. Returns the floor height."""
    rng, inset = landscape.rng, wing.inset
    terrain, terrain_class = landscape.terrain[window.index], landscape.terrain_class[window.index]
    floor_height = float(np.median(terrain[inset > 0]))
    grading = np.clip(1 - (-inset - rng.uniform(0, 2)) / rng.uniform(0.5, 6), 0, 1)
    grading[landscape.is_occupied[window.index]] = 0
    if is_hall or rng.random() < 0.7:
        terrain += (floor_height - terrain) * grading
    if rng.random() < 0.5:
        is_yard = np.abs(wing.along - rng.normal(0, 4)) < wing.length * 0.4
        is_yard &= np.abs(wing.across - wing.width * 0.6) < rng.uniform(3, 9)
        terrain_class[is_yard & (terrain_class != WATER)] = ROAD
    landscape.is_occupied[window.index] |= inset > -1
    return max(floor_height, terrain[inset > 0].max() - wing.height + 1.5)


def _sample_next_wing(wing: _Wing, rng: np.random.Generator) -> _Wing:
    """Return a wing at right angles to `wing` that overlaps it."""
    return _Wing(
        along=wing.across + rng.uniform(-0.5, 0.5) * wing.width,
        across=wing.along + rng.uniform(-0.5, 0.5) * wing.length,
        length=wing.width * rng.uniform(0.7, 1.3),
        width=min(wing.length, wing.width) * rng.uniform(0.5, 0.9),
        height=max(wing.height * rng.uniform(0.5, 1.2), 2.5),
    )


def _sample_roof_profiles(wing: _Wing, pitch: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the height above the eaves for each roof shape."""
    parapet = np.where(wing.inset < 0.4, rng.uniform(0, 0.8), 0)
    return {
        "flat": 0.01 * wing.along + parapet,
        "shed": pitch * 0.4 * (wing.across + wing.width / 2),
        "gable": pitch * (wing.width / 2 - np.abs(wing.across)),
        "hip": pitch * wing.inset,
        "sawtooth": 0.35 * (wing.across % rng.uniform(4, 9)),
        "vault": pitch * wing.width * (1 - (2 * wing.across / wing.width) ** 2),
    }


def _add_roof_fixtures(roof: np.ndarray, wing: _Wing, is_hall: bool, rng: np.random.Generator) -> None:
    """Raise chimneys or ventilation units on `roof`, in place."""
    mean_count, max_radius = (wing.length * wing.width / 400, 2) if is_hall else (0.7, 0.7)
    for _ in range(rng.poisson(mean_count)):
        along_distance = np.abs(wing.along - rng.uniform(-0.4, 0.4) * wing.length)
        across_distance = np.abs(wing.across - rng.uniform(-0.4, 0.4) * wing.width)
        distance = np.maximum(along_distance, across_distance * rng.uniform(0.5, 2))
        is_fixture = distance < rng.uniform(0.3, max_radius)
        roof[is_fixture] += rng.uniform(0.4, 2)


def add_clutter(landscape: Landscape) -> None:
    """Add a vehicle, preferably on a road, or a fence or wall."""
    rng, center = landscape.rng, landscape.sample_position()
    is_vehicle = rng.random() < 0.65
    for _ in range(MAX_PARKING_ATTEMPTS if is_vehicle else 0):
        if landscape.terrain_class[landscape.locate_pixels(center)] == ROAD:
            break
        center = landscape.sample_position()
    window = landscape.get_window(center, 16, rng.uniform(0, np.pi))
    if is_vehicle:
        (mask, height), clearance = _sample_vehicle(window, rng), 0.3
    else:
        mask = (np.abs(window.along) < rng.uniform(4, 15)) & (np.abs(window.across) < 0.14)
        height, clearance = np.full(mask.shape, rng.uniform(0.9, 2)), 0.0
    mask &= (landscape.solid_class[window.index] == 0) & (landscape.terrain_class[window.index] != WATER)
    terrain = landscape.terrain[window.index]
    _add_solid(landscape, window, mask, terrain + clearance, terrain + height, OTHER)


def _sample_vehicle(window: RasterWindow, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask and the heights of a truck, a car or a row of parked cars."""
    is_truck = rng.random() < 0.1
    length, height = (rng.uniform(5, 13), rng.uniform(2, 3.6)) if is_truck else (CAR_LENGTH_METERS, CAR_HEIGHT_METERS)
    across = window.across
    if rng.random() < 0.05 and not is_truck:
        across = (across + PARKING_PITCH_METERS / 2) % PARKING_PITCH_METERS - PARKING_PITCH_METERS / 2
    mask = (np.abs(window.along) < length / 2) & (np.abs(across) < 0.6 + 0.2 * height)
    profile = 1.0 if is_truck else np.clip(1.5 - np.abs(window.along + 0.3) / 1.7, 0.6, 1)
    return mask, height * profile - 0.15 * across**2


def _add_solid(
    landscape: Landscape, window: RasterWindow, mask: np.ndarray, bottom: np.ndarray, top: np.ndarray, code: int
) -> None:
    """Fill `bottom` to `top` in the pixels of `mask` where no higher solid stands, in a random material."""
    rng = landscape.rng
    solid_bottom, solid_top = landscape.solid[BOTTOM][window.index], landscape.solid[TOP][window.index]
    solid_class = landscape.solid_class[window.index]
    mask = mask & (top > solid_top)
    solid_bottom[mask] = np.where(solid_class > 0, np.minimum(solid_bottom, bottom), bottom)[mask]
    solid_top[mask] = top[mask]
    solid_class[mask] = code
    material = REFLECTANCES[SOLID_MATERIALS[rng.integers(len(SOLID_MATERIALS))]]
    landscape.solid_reflectance[window.index][mask] = material * np.exp(rng.normal(0, 0.25, 3) + rng.normal(0, 0.3))
