"""The rasters that describe a simulated landscape: terrain, solids on it, and foliage. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np

from lidarseg.schema import codes

PIXEL_METERS = 0.25
SQUARE_METERS_PER_HECTARE = 1e4
# The class codes of what a pulse can hit. Soil, grass and trees have those of the Titan class map.
SOIL, GRASS, TREE = codes.GROUND, codes.LOW_VEGETATION, codes.HIGH_VEGETATION
OTHER, BUILDING, WATER, ROAD = codes.UNCLASSIFIED, codes.BUILDING, codes.WATER, codes.ROAD
WIRE, PYLON = codes.WIRE, codes.TOWER
BOTTOM, TOP = 0, 1  # the layers of `Landscape.solid` and `Landscape.crown`

# Nominal reflectance in MIR, NIR and Green.
REFLECTANCES = {
    ROAD: (0.27, 0.24, 0.22),
    GRASS: (0.28, 0.52, 0.12),
    SOIL: (0.52, 0.48, 0.21),
    TREE: (0.24, 0.50, 0.10),
    WATER: (0.05, 0.08, 0.10),
}


@dataclass(frozen=True)
class LandscapeStyle:
    """The parameters of a landscape. The defaults describe a suburb."""

    relief: float = 0.04  # the typical terrain slope
    terrace_height: float = 0.0  # of terraces and cliffs
    roads_per_hectare: float = 1.3
    houses_per_hectare: float = 14
    halls_per_hectare: float = 0.4
    max_hall_length: float = 45
    trees_per_hectare: float = 30
    tree_height: float = 13
    forest_fraction: float = 0.0  # of the area under closed canopy
    shrubs_per_hectare: float = 0
    clutter_per_hectare: float = 0  # cars, fences and walls
    water_fraction: float = 0.0


@dataclass(frozen=True)
class RasterWindow:
    """The pixels around a center, with their coordinates along and across a direction."""

    index: tuple[slice, ...]
    along: np.ndarray
    across: np.ndarray


class Landscape:
    """A square of side `size`, initially flat and empty. Rasters are indexed [x, y].

    A solid or a crown fills the space between its BOTTOM and TOP layers, which are -inf where there is none.
    """

    def __init__(self, size: float, style: LandscapeStyle, rng: np.random.Generator) -> None:
        self.size, self.style, self.rng = size, style, rng
        self.pixel_centers = (np.arange(int(np.ceil(size / PIXEL_METERS))) + 0.5) * PIXEL_METERS
        shape = len(self.pixel_centers), len(self.pixel_centers)
        self.terrain: np.ndarray = np.zeros(shape)
        self.terrain_class: np.ndarray = np.full(shape, GRASS, np.uint8)
        self.terrain_reflectance: np.ndarray = np.zeros((*shape, 3))
        self.solid = np.full((2, *shape), -np.inf)
        self.solid_class = np.zeros(shape, np.uint8)
        self.solid_reflectance = np.zeros((*shape, 3))
        self.crown = np.full((2, *shape), -np.inf)
        self.leaf_density = np.zeros(shape)  # the probability of a hit per meter of beam
        self.is_occupied: np.ndarray = np.zeros(shape, bool)  # by water, a road or a building
        self.center_lines: list[tuple[np.ndarray, float]] = []  # each road's vertices, shape (count, 2), and width

    def sample_noise(self, wavelength: float) -> np.ndarray:
        """Return a smooth random raster, mostly within -1 to 1, with features about `wavelength` across."""
        knots = np.arange(-2, self.size / wavelength + 3) + self.rng.random()
        weights = np.exp(-((self.pixel_centers[:, None] / wavelength - knots) ** 2) / 0.7)
        weights /= weights.sum(1, keepdims=True)
        return weights @ self.rng.normal(0, 1.2, (len(knots), len(knots))) @ weights.T

    def sample_position(self) -> np.ndarray:
        return self.rng.uniform(0, self.size, 2)

    def count_objects(self, per_hectare: float, min_count: int = 0) -> int:
        return max(round(per_hectare * self.size**2 / SQUARE_METERS_PER_HECTARE), min_count)

    def locate_pixels(self, xy: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the raster index of positions of shape (count, 2) or (2,), clipped to the landscape."""
        return tuple((xy / PIXEL_METERS).astype(int).clip(0, len(self.pixel_centers) - 1).T)

    def get_terrain_height(self, xy: np.ndarray) -> np.ndarray:
        return self.terrain[self.locate_pixels(xy)]

    def get_inside_mask(self, xy: np.ndarray) -> np.ndarray:
        return ((xy >= 0) & (xy < self.size)).all(1)

    def get_window(self, center: np.ndarray, half_side: float, angle: float) -> RasterWindow:
        """Return the pixels within `half_side` of `center` in x and y, in axes rotated by `angle` radians."""
        corners = np.array([center - half_side, center + half_side])
        index = tuple(slice(first, last + 1) for first, last in self.locate_pixels(corners))
        x = self.pixel_centers[index[0], None] - center[0]
        y = self.pixel_centers[None, index[1]] - center[1]
        return RasterWindow(index, x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle))


def get_unit_vectors(angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the horizontal unit vectors along and to the left of the direction `angle`, in radians from the x axis."""
    return np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
