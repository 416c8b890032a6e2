"""The order in which a window is augmented: land cover, then relief, structures, the scanner, and noise."""

import numpy as np

from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, GROUND, HIGH_VEGETATION, WATER, WIRE
from lidarseg.training.augmentation import buildings, gardens, noise, relief, scanner, vegetation
from lidarseg.training.augmentation.bridges import add_bridge
from lidarseg.training.augmentation.settings import AugmentationSettings
from lidarseg.training.augmentation.terraces import add_terraces
from lidarseg.training.augmentation.water import add_dry_basin, add_water
from lidarseg.training.augmentation.window import Window
from lidarseg.training.augmentation.wires import add_power_lines, unlabel_isolated_wires

MIN_POINT_COUNT = 200  # smaller windows are only rotated
BARE_CLIFF_FRACTION = 0.35
MAX_TILTED_WATER_POINTS = 200


def augment_window(window: Window, settings: AugmentationSettings, rng: np.random.Generator) -> None:
    """Change `window` in place, at random."""

    def is_drawn(probability: float, *required_codes: int) -> bool:
        is_possible = len(window.rows) >= MIN_POINT_COUNT and window.has_classes(*required_codes)
        return rng.random() < probability and is_possible

    if is_drawn(settings.extend):
        relief.mirror_surroundings(window)
    if is_drawn(settings.thin):
        scanner.thin_points(window, rng)

    has_water = np.count_nonzero(window.get_class_mask(WATER)) > MAX_TILTED_WATER_POINTS  # it must stay level
    has_cliffs = is_drawn(settings.cliffs) and not has_water
    if is_drawn(BARE_CLIFF_FRACTION if has_cliffs else settings.cliffs / 2, GROUND) and not has_water:
        relief.strip_to_bare_ground(window, rng)
    elif is_drawn(settings.forests, GROUND, HIGH_VEGETATION):
        vegetation.add_closed_canopy(window, rng)
    elif is_drawn(settings.forests * 2, GROUND, HIGH_VEGETATION):
        vegetation.thin_ground_under_canopy(window, rng)
    if is_drawn(settings.halls / 6, GROUND):
        buildings.add_solar_panels(window, rng)
    if is_drawn(settings.gardens, GROUND, HIGH_VEGETATION):
        gardens.add_shrubs(window, rng)

    if is_drawn(settings.terraces, GROUND) and not (has_water or has_cliffs):
        add_terraces(window, rng)
    elif is_drawn(settings.warp) and not has_water:
        relief.add_hills(window, rng)
    if is_drawn(settings.warp / 4) and not has_water:
        relief.add_step(window, rng)
    if has_cliffs:
        relief.add_cliffs(window, rng)

    if is_drawn(settings.lakes, GROUND, WATER) and not has_water:
        add_water(window, rng)
    elif is_drawn(settings.lakes / 2, GROUND, WATER) and not has_water:
        add_dry_basin(window, rng)
    if is_drawn(settings.gardens, GROUND, BUILDING):
        gardens.add_houses(window, rng)
    if is_drawn(settings.halls, GROUND, BUILDING):
        buildings.add_building(window, rng)
    if is_drawn(settings.bridges, GROUND, BRIDGE_DECK):
        add_bridge(window, rng)
    if is_drawn(settings.wires, GROUND, WIRE):
        add_power_lines(window, rng)

    if is_drawn(settings.early_scanner):
        scanner.imitate_early_scanner(window, rng)
    elif is_drawn(settings.thin / 10):
        scanner.thin_to_isolated_points(window, rng)
    if is_drawn(settings.thin / 2) and window.has_returns:
        scanner.drop_later_returns(window, rng)
    if is_drawn(0.3):
        scanner.thicken_surfaces(window, rng)
    if is_drawn(settings.strays):
        noise.add_high_noise(window, rng)
    if is_drawn(settings.strays):
        noise.add_low_noise(window, rng)
    if is_drawn(0.25):
        scanner.cut_tile_edge(window, rng)
    unlabel_isolated_wires(window)
    scanner.rotate_and_scale(window, rng)
