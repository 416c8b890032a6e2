"""Trees, shrubs and hedges of a simulated landscape. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np

from lidarseg.simulation.landscape import BOTTOM, SQUARE_METERS_PER_HECTARE, TOP, Landscape

MAX_SHRUB_HEIGHT_METERS = 3.5
MIN_TREE_HEIGHT_METERS = 4
MIN_TREE_COUNT = 3
FOREST_SPACING_PER_HEIGHT = 0.33
HEDGE_PROBABILITY = 0.15  # of a shrub, in a landscape with clutter
HEDGE_HALF_LENGTH_METERS, HEDGE_HALF_WIDTH_METERS = 11, 0.8


@dataclass(frozen=True)
class _Foliage:
    """What all plants of a landscape have in common."""

    roughness: np.ndarray  # a raster that deforms the crowns
    conifer_fraction: float
    density: float  # low for leaf-off, high for leaf-on


def add_vegetation(landscape: Landscape, is_forest: np.ndarray) -> None:
    """Plant scattered trees and shrubs, and a closed canopy in the pixels of `is_forest`."""
    rng, style = landscape.rng, landscape.style
    roughness = landscape.sample_noise(1.6) + 0.7 * landscape.sample_noise(0.6)
    foliage = _Foliage(roughness, conifer_fraction=rng.random() ** 2, density=np.exp(rng.uniform(-1.1, 0.4)))
    forest_density = SQUARE_METERS_PER_HECTARE / (FOREST_SPACING_PER_HEIGHT * style.tree_height) ** 2
    tree_count = landscape.count_objects(style.trees_per_hectare, MIN_TREE_COUNT)
    forest_tree_count = landscape.count_objects(forest_density) if style.forest_fraction > 0 else 0
    shrub_count = landscape.count_objects(style.shrubs_per_hectare)
    plants = [(height, False) for height in style.tree_height * rng.uniform(0.45, 1.3, tree_count)]
    plants += [(height, True) for height in style.tree_height * rng.uniform(0.5, 1.2, forest_tree_count)]
    plants += [(height, False) for height in rng.uniform(0.7, MAX_SHRUB_HEIGHT_METERS, shrub_count)]
    for height, requires_forest in sorted(plants):
        center = landscape.sample_position()
        pixel = landscape.locate_pixels(center)
        if not landscape.is_occupied[pixel] and (is_forest[pixel] or not requires_forest):
            _add_crown(landscape, foliage, center, height)


def _add_crown(landscape: Landscape, foliage: _Foliage, center: np.ndarray, height: float) -> None:
    rng = landscape.rng
    is_conifer = rng.random() < foliage.conifer_fraction and height > MIN_TREE_HEIGHT_METERS
    hedge_probability = HEDGE_PROBABILITY if landscape.style.clutter_per_hectare > 0 else 0
    is_hedge = height < MAX_SHRUB_HEIGHT_METERS and rng.random() < hedge_probability
    radius = (0.5 + height * (0.17 if is_conifer else 0.3)) * rng.uniform(0.7, 1.3)
    half_side = HEDGE_HALF_LENGTH_METERS + 1 if is_hedge else 1.5 * radius
    window = landscape.get_window(center, half_side, rng.uniform(0, np.pi))
    # `distance` is 0 at the center of the crown and 1 at its outline.
    if is_hedge:
        along, across = window.along / HEDGE_HALF_LENGTH_METERS, window.across / HEDGE_HALF_WIDTH_METERS
        distance = np.maximum(np.abs(along), np.abs(across)) ** 4
        apex = landscape.terrain[window.index] + height
    else:
        distance = np.hypot(window.along, window.across * rng.uniform(0.8, 1.2)) / radius
        apex = landscape.get_terrain_height(center) + height
    roughness = foliage.roughness[window.index]
    distance = distance + 0.15 * roughness
    depth = height * (rng.uniform(0.5, 0.85) if height > MIN_TREE_HEIGHT_METERS else 0.9)
    if is_conifer:
        top = apex - depth * (1 - np.clip(1 - distance, 0, 1))
        bottom = apex - depth
    else:
        dome = np.sqrt(np.clip(1 - distance * distance, 0, 1))
        top = apex - depth * (1 - dome) * 0.65
        bottom = apex - depth * (0.65 + 0.35 * dome)
    top = top + roughness * min(0.04 * height, 0.6)

    mask = (distance < 1) & (top > landscape.solid[TOP][window.index] + 0.5)
    crown_bottom, crown_top = landscape.crown[BOTTOM][window.index], landscape.crown[TOP][window.index]
    leaf_density = landscape.leaf_density[window.index]
    crown_bottom[mask] = np.where(leaf_density > 0, np.minimum(crown_bottom, bottom), bottom)[mask]
    crown_top[mask] = np.maximum(crown_top, top)[mask]
    leaf_density[mask] = foliage.density * rng.uniform(0.6, 1.4) * (0.35 + 2.5 / height)
