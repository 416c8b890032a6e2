"""Reflectance in the three Titan bands (MIR, NIR, Green), with the variation that makes land cover ambiguous.

Constants marked as measured come from benchmarks/titan_statistics.py on real forest plots. The others are assumed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from lidarseg.simulation.landscape import GRASS, PIXEL_METERS, ROAD, SOIL, Landscape

GREEN_GRASS, DRY_GRASS = (0.26, 0.54, 0.11), (0.38, 0.46, 0.15)
DRY_SOIL, MOIST_SOIL = (0.54, 0.44, 0.22), (0.38, 0.32, 0.15)
ASPHALT, GRAVEL = (0.26, 0.22, 0.17), (0.44, 0.37, 0.25)
FOLIAGE = (0.135, 0.2, 0.07)  # reproduces the measured canopy intensity, and in Green its return count

# How much a material differs from one area to the next: in all bands together, and in each band.
AREA_BRIGHTNESS_LOG_SIGMA, AREA_BAND_LOG_SIGMA = 0.08, 0.05
SOIL_FRACTION_RANGE = (0.13, 0.25)  # of the unpaved terrain
GRASS_TRANSITION_WIDTH = 0.26  # in standard deviations of the vegetation field
LABEL_BOUNDARY_SIGMA = 0.10  # likewise: a labeled boundary does not follow 50% grass cover exactly
ROAD_EDGE_SIGMA_METERS = 0.4
MAX_ROAD_DUST_FRACTION = 0.45


@dataclass(frozen=True)
class Texture:
    """Log-normal variation of a surface over a few meters."""

    wavelength_meters: float
    log_sigmas: tuple[float, float, float]
    correlations: tuple[float, float, float]  # MIR with NIR, MIR with Green, NIR with Green


# Measured. Each sigma is the total of single returns, less the point-to-point noise.
GROUND_TEXTURE = Texture(2.5, (0.15, 0.12, 0.13), (-0.14, 0.25, 0.13))
CANOPY_TEXTURE = Texture(2.5, (0.36, 0.38, 0.26), (0.26, 0.0, 0.15))
BUILT_TEXTURE = Texture(2.5, (0.07, 0.07, 0.07), (0.7, 0.7, 0.7))


def assign_titan_materials(landscape: Landscape) -> np.ndarray:
    """Redraw soil and grass as a gradual mixture, and set the terrain's and the solids' reflectance, in place.

    Returns:
        The reflectance of foliage, shape (x_count, y_count, 3).
    """
    rng = landscape.rng
    vegetation = _standardize_raster(
        landscape.sample_noise(22) + 0.5 * landscape.sample_noise(6) + 0.25 * landscape.sample_noise(2)
    )
    vegetation -= np.quantile(vegetation, rng.uniform(*SOIL_FRACTION_RANGE))
    is_road = landscape.terrain_class == ROAD
    is_grass = vegetation + LABEL_BOUNDARY_SIGMA * _standardize_raster(landscape.sample_noise(5)) > 0
    landscape.terrain_class[~is_road] = np.where(is_grass, GRASS, SOIL)[~is_road]

    grass = _sample_mixture(landscape, GREEN_GRASS, DRY_GRASS, wavelength_meters=18)
    soil = _sample_mixture(landscape, DRY_SOIL, MOIST_SOIL, wavelength_meters=25)
    unpaved = _mix_materials(soil, grass, expit(vegetation / GRASS_TRANSITION_WIDTH))
    unpaved *= _sample_texture(landscape, GROUND_TEXTURE)
    built_texture = _sample_texture(landscape, BUILT_TEXTURE)
    pavement = _sample_mixture(landscape, ASPHALT, GRAVEL, wavelength_meters=30) * built_texture
    pavement = _mix_materials(pavement, soil, MAX_ROAD_DUST_FRACTION * landscape.sample_noise(7).clip(0, 1))
    paved_fraction = gaussian_filter(is_road.astype(float), ROAD_EDGE_SIGMA_METERS / PIXEL_METERS)
    landscape.terrain_reflectance = _mix_materials(unpaved, pavement, paved_fraction)
    landscape.solid_reflectance *= built_texture
    return _sample_area_material(FOLIAGE, rng) * _sample_texture(landscape, CANOPY_TEXTURE)


def _standardize_raster(raster: np.ndarray) -> np.ndarray:
    return (raster - raster.mean()) / raster.std()


def _mix_materials(first: np.ndarray, second: np.ndarray, second_fraction: np.ndarray) -> np.ndarray:
    return first + (second - first) * second_fraction[..., None]


def _sample_area_material(nominal: tuple[float, ...], rng: np.random.Generator) -> np.ndarray:
    return np.array(nominal) * np.exp(rng.normal(0, AREA_BRIGHTNESS_LOG_SIGMA) + rng.normal(0, AREA_BAND_LOG_SIGMA, 3))


def _sample_mixture(
    landscape: Landscape, common: tuple[float, ...], rare: tuple[float, ...], wavelength_meters: float
) -> np.ndarray:
    """Return a raster that varies between two materials, with patches about `wavelength_meters` across."""
    rng = landscape.rng
    rare_fraction = expit(3 * landscape.sample_noise(wavelength_meters) + rng.normal(-0.8, 0.5))
    return _mix_materials(_sample_area_material(common, rng), _sample_area_material(rare, rng), rare_fraction)


def _sample_texture(landscape: Landscape, texture: Texture) -> np.ndarray:
    """Return reflectance factors, shape (x_count, y_count, 3)."""
    mir_nir, mir_green, nir_green = texture.correlations
    correlation = [[1, mir_nir, mir_green], [mir_nir, 1, nir_green], [mir_green, nir_green, 1]]
    fields = [_standardize_raster(landscape.sample_noise(texture.wavelength_meters)) for _ in range(3)]
    return np.exp(np.stack(fields, -1) @ np.linalg.cholesky(correlation).T * texture.log_sigmas)
