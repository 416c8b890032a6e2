"""Which of the points under a feature it labels, judged from the bundled model's classes. Lengths are in meters."""

from enum import Enum

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from lidarseg.labels.class_values import list_class_names, normalize_value
from lidarseg.schema.class_map import ClassMap
from lidarseg.schema.codes import (
    BRIDGE_DECK,
    BUILDING,
    CLASS_CODE_COUNT,
    GROUND,
    HIGH_VEGETATION,
    LOW_VEGETATION,
    MEDIUM_VEGETATION,
    RAIL,
    ROAD,
    TOWER,
    UNCLASSIFIED,
    WATER,
    WIRE,
    WIRE_CONNECTOR,
    WIRE_GUARD,
)

# Roofs that the model missed are recognized by their geometry.
CELL_SIZE_METERS = 64.0
HALO_METERS = 48.0
PIXEL_METERS = 0.5
MAX_SURFACE_OFFSET_METERS = 0.7  # above the lowest point in 3 x 3 pixels; more means that pulses pass through
MIN_ROOF_HEIGHT_METERS = 2.0
GROUND_WINDOW_PIXELS = 9  # the reference is the lowest ground in this window, so not eaves taken for ground
GROUND_SLOPE_ALLOWANCE = 0.05  # added to MIN_ROOF_HEIGHT_METERS for each meter to the reference ground
MAX_SLOPE_ALLOWANCE_METERS = 1.0
X, Y, Z, PREDICTED_CODE, IS_LAST_RETURN, IS_IN_FOOTPRINT = range(6)  # the columns that `find_missed_roofs` reads


class Stratum(Enum):
    """The part of the vertical column that a class occupies. The values are those of `--stratum`."""

    TERRAIN = "terrain"
    VEGETATION = "vegetation"
    STRUCTURE = "structure"
    WIRE = "wire"
    CLUTTER = "clutter"
    ELEVATED = "elevated"
    ALL = "all"


# The predicted classes that a feature of each stratum may label.
PREDICTED_CODES = {
    Stratum.TERRAIN: (GROUND, LOW_VEGETATION, WATER),
    Stratum.VEGETATION: (MEDIUM_VEGETATION, HIGH_VEGETATION),
    Stratum.STRUCTURE: (BUILDING, BRIDGE_DECK),
    Stratum.WIRE: (WIRE,),
    Stratum.CLUTTER: (UNCLASSIFIED, TOWER),
    Stratum.ELEVATED: (UNCLASSIFIED, MEDIUM_VEGETATION, HIGH_VEGETATION, BUILDING, TOWER, BRIDGE_DECK),
    Stratum.ALL: tuple(range(CLASS_CODE_COUNT)),
}
STANDARD_STRATA = {
    UNCLASSIFIED: Stratum.CLUTTER,
    **dict.fromkeys((GROUND, LOW_VEGETATION, WATER, RAIL, ROAD), Stratum.TERRAIN),
    **dict.fromkeys((MEDIUM_VEGETATION, HIGH_VEGETATION), Stratum.VEGETATION),
    **dict.fromkeys((BUILDING, BRIDGE_DECK), Stratum.STRUCTURE),
    **dict.fromkeys((WIRE_GUARD, WIRE, WIRE_CONNECTOR), Stratum.WIRE),
}


def select_stratum(code: int, class_map: ClassMap) -> Stratum:
    """Return the stratum of a class: by its standard name if it has one, else by its `terrain` flag or its code."""
    definition = class_map.get_class_definition(class_map.map_predicted_code(code))
    standard_code = list_class_names(ClassMap()).get(normalize_value(definition.name))
    if standard_code in STANDARD_STRATA:
        return STANDARD_STRATA[standard_code]
    return Stratum.TERRAIN if definition.terrain else STANDARD_STRATA.get(definition.code, Stratum.ELEVATED)


def find_missed_roofs(rows: np.ndarray, target_count: int) -> np.ndarray:
    """Return which of the first `target_count` rows lie on a roof inside a footprint, whatever the model predicted.

    Such a point is on an opaque surface, at least `MIN_ROOF_HEIGHT_METERS` above the nearest ground outside all
    footprints. `rows` are a cell's points and then its halo, with X and Y relative to the cell's corner.
    """
    targets = rows[:target_count]
    is_candidate = (targets[:, IS_IN_FOOTPRINT] > 0) & (targets[:, PREDICTED_CODE] != BUILDING)
    if not is_candidate.any():
        return is_candidate
    is_terrain = np.isin(rows[:, PREDICTED_CODE], (GROUND, WATER))
    pixel_count = round((CELL_SIZE_METERS + 2 * HALO_METERS) / PIXEL_METERS)
    pixels = ((rows[:, [X, Y]] + HALO_METERS) / PIXEL_METERS).astype(np.int32).clip(0, pixel_count - 1)

    lowest_surface = ndimage.minimum_filter(_rasterize_minimum(pixels, rows[:, Z], pixel_count), 3)
    is_lowest = targets[:, Z] - lowest_surface[tuple(pixels[:target_count].T)] < MAX_SURFACE_OFFSET_METERS
    is_candidate &= is_terrain[:target_count] | (is_lowest & (targets[:, IS_LAST_RETURN] > 0))

    is_open_ground = is_terrain & (rows[:, IS_IN_FOOTPRINT] == 0)
    if not is_open_ground.any():  # the footprint is wider than the cell and its halo
        return is_candidate
    ground = _rasterize_minimum(pixels[is_open_ground], rows[is_open_ground, Z], pixel_count)
    ground_pixels = np.argwhere(np.isfinite(ground))
    ground_tree = KDTree(ground_pixels, balanced_tree=False, compact_nodes=False)
    pixel_distances, nearest = ground_tree.query(pixels[:target_count][is_candidate])
    reference = ndimage.minimum_filter(ground, GROUND_WINDOW_PIXELS)[tuple(ground_pixels[nearest].T)]
    allowance = np.minimum(GROUND_SLOPE_ALLOWANCE * PIXEL_METERS * pixel_distances, MAX_SLOPE_ALLOWANCE_METERS)
    is_candidate[is_candidate] = targets[is_candidate, Z] - reference > MIN_ROOF_HEIGHT_METERS + allowance
    return is_candidate


def _rasterize_minimum(pixels: np.ndarray, elevations: np.ndarray, pixel_count: int) -> np.ndarray:
    raster = np.full(pixel_count * pixel_count, np.inf, elevations.dtype)
    np.minimum.at(raster, pixels[:, 0] * pixel_count + pixels[:, 1], elevations)
    return raster.reshape(pixel_count, pixel_count)
