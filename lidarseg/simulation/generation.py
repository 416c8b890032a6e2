"""Generation of a random landscape: terrain, water, roads, buildings, clutter and vegetation, in that order."""

import numpy as np

from lidarseg.simulation.landscape import GRASS, REFLECTANCES, ROAD, SOIL, WATER, Landscape, LandscapeStyle
from lidarseg.simulation.structures import add_clutter, add_hall, add_house, add_road
from lidarseg.simulation.vegetation import add_vegetation

MIN_TERRACE_HEIGHT_METERS = 0.5
ATTEMPTS_PER_BUILDING = 3  # most random positions are occupied already
MIN_TOWN_HOUSES_PER_HECTARE, MIN_TOWN_HOUSE_ATTEMPTS = 5, 10  # so that a small town scene still has a house


def generate_landscape(size: float, style: LandscapeStyle, rng: np.random.Generator) -> Landscape:
    """Return a random square landscape with sides of `size` meters."""
    landscape = Landscape(size, style, rng)
    _shape_terrain(landscape)
    is_soil = landscape.sample_noise(22) + 0.4 * landscape.sample_noise(6) > 0.35
    landscape.terrain_class[is_soil] = SOIL
    if style.water_fraction > 0:
        _add_water(landscape)
    is_forest = _sample_forest_mask(landscape)
    for _ in range(landscape.count_objects(style.roads_per_hectare, 1 if style.roads_per_hectare > 1 else 0)):
        add_road(landscape)
    for _ in range(landscape.count_objects(ATTEMPTS_PER_BUILDING * style.halls_per_hectare)):
        add_hall(landscape)
    min_attempts = MIN_TOWN_HOUSE_ATTEMPTS if style.houses_per_hectare > MIN_TOWN_HOUSES_PER_HECTARE else 0
    for _ in range(landscape.count_objects(ATTEMPTS_PER_BUILDING * style.houses_per_hectare, min_attempts)):
        add_house(landscape)
    for _ in range(landscape.count_objects(style.clutter_per_hectare)):
        add_clutter(landscape)
    add_vegetation(landscape, is_forest)
    roughness = landscape.sample_noise(1.2) * 0.025 * (1 + 8 * style.relief)
    landscape.terrain += np.where(np.isin(landscape.terrain_class, (SOIL, GRASS)), roughness, 0)
    _assign_terrain_reflectance(landscape)
    return landscape


def _shape_terrain(landscape: Landscape) -> None:
    style, sample_noise = landscape.style, landscape.sample_noise
    terrain = style.relief * (80 * sample_noise(160) + 9 * sample_noise(45) + 0.6 * sample_noise(9))
    if style.terrace_height > MIN_TERRACE_HEIGHT_METERS:
        level = terrain / style.terrace_height
        riser = np.clip((level % 1 - 0.5) * 14 + 0.5, 0, 1)
        terraced = (np.floor(level) + riser) * style.terrace_height
        terrain = terrain + (terraced - terrain) * np.clip(sample_noise(60) * 3, 0, 1)
    landscape.terrain = terrain


def _add_water(landscape: Landscape) -> None:
    water_level = np.quantile(landscape.terrain, landscape.style.water_fraction)
    landscape.is_occupied = landscape.terrain < water_level
    landscape.terrain_class[landscape.is_occupied] = WATER
    landscape.terrain = np.maximum(landscape.terrain, water_level)


def _sample_forest_mask(landscape: Landscape) -> np.ndarray:
    fraction = landscape.style.forest_fraction
    if not fraction:
        return np.zeros(landscape.terrain.shape, bool)
    return landscape.sample_noise(70) > 1.1 - 2.2 * min(fraction, 1) ** 0.9


def _assign_terrain_reflectance(landscape: Landscape) -> None:
    reflectance_by_code = np.array([REFLECTANCES.get(code, (0, 0, 0)) for code in range(ROAD + 1)])
    band_variation = np.stack([landscape.sample_noise(14) for _ in range(3)], -1)
    common_variation = landscape.sample_noise(25)[..., None]
    factors = np.exp(0.14 * (band_variation + common_variation))
    landscape.terrain_reflectance = reflectance_by_code[landscape.terrain_class] * factors
