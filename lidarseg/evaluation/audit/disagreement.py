"""Objects on which the model confidently contradicts the delivered class."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.audit.water import label_water_bodies
from lidarseg.evaluation.findings.grouping import Evidence
from lidarseg.evaluation.findings.records import FindingKey, FindingKind
from lidarseg.evaluation.findings.window import find_runs
from lidarseg.schema.codes import LOW_VEGETATION, MEDIUM_VEGETATION

MIN_POINTS_PER_KEY = 4
MIN_PIXEL_SCORE = 0.15  # weaker pixels are speckle, which would chain unrelated objects together
VOXEL_HEIGHT_METERS = 1.5
MAX_AREA_FACTOR = 4.0  # by which the area of a sparse class is scaled up
FULL_WEIGHT_HEIGHT_METERS = 1.5  # a false ground point this far above the terrain has its full weight
# Real water lies below its shore. Weights rise from 0 to 1 between these fractions of an area that does not.
UNENCLOSED_WATER_FRACTIONS = (0.25, 0.55)
MIN_SHORE_HEIGHT_METERS = 0.05
MAX_GROUND_DISTANCE_METERS = 8.0  # beyond it, a height above the confirmed ground means little

# Severity per square meter, by (delivered, predicted) category. It combines the harm of the error, which is greatest
# for objects in the DTM, with how seldom the model makes that confusion itself.
DEFAULT_WEIGHT = 0.25
PAIR_WEIGHTS = {
    (Category.GROUND, Category.BUILDING): 1.5,
    (Category.GROUND, Category.VEGETATION): 1.5,
    (Category.GROUND, Category.BRIDGE): 1.0,
    (Category.GROUND, Category.UNASSIGNED): 1.0,
    (Category.GROUND, Category.WIRE): 1.5,
    (Category.GROUND, Category.TOWER): 1.5,
    (Category.GROUND, Category.WATER): 0.05,
    (Category.BUILDING, Category.VEGETATION): 1.0,
    (Category.BUILDING, Category.UNASSIGNED): 0.1,
    (Category.BUILDING, Category.BRIDGE): 0.05,
    (Category.VEGETATION, Category.BUILDING): 1.0,
    (Category.VEGETATION, Category.GROUND): 0.5,
    (Category.VEGETATION, Category.UNASSIGNED): 0.1,
    (Category.WATER, Category.GROUND): 1.0,
    (Category.WATER, Category.BUILDING): 1.0,
    (Category.WATER, Category.VEGETATION): 1.0,
    (Category.BRIDGE, Category.GROUND): 0.05,
    (Category.BRIDGE, Category.BUILDING): 0.05,
}


def detect_disagreement(cell: AuditCell) -> Iterator[Evidence]:
    """Yield the evidence for each pair of delivered and predicted class.

    A point's severity is its part of a pixel's area, scaled by the model's confidence, by the disputed fraction of the
    points around it, and by the weight of the class pair. Compact objects therefore outrank the fringes and walls on
    which two classifications always differ.
    """
    disputed_indices = _select_disputed_points(cell)
    if not len(disputed_indices):
        return
    scorer = _AreaScorer(cell)
    for key, key_indices in _split_by_key(cell, disputed_indices):
        indices, areas = scorer.compute_areas(key_indices)
        if len(indices) < MIN_POINTS_PER_KEY:
            continue
        heights = cell.confirmed_ground.compute_heights(cell.window, indices)
        severities = areas * _compute_weights(cell, indices, heights)
        is_supported = severities > 0
        dz_meters = None if np.isnan(heights[0]) else heights[is_supported]
        yield Evidence(key, indices[is_supported], severities[is_supported], dz_meters)


class _AreaScorer:
    """Measures the area that disputed points cover, in relation to the points that have a class of the model."""

    def __init__(self, cell: AuditCell) -> None:
        window = cell.window
        self.cell = cell
        layers = ((window.z - window.z.min()) / VOXEL_HEIGHT_METERS).astype(np.int32)
        is_new_voxel = (np.diff(window.pixels, prepend=-1) != 0) | (np.diff(layers, prepend=-1) != 0)
        self.voxel_indices = np.cumsum(is_new_voxel, dtype=np.int32) - 1
        # Unassigned points, such as the rest of a thinned ground, say nothing about the classified ones among them.
        delivered = cell.categories.comparable.take(window.delivered_codes)
        self.is_assigned = (delivered != Category.UNASSIGNED) & (delivered != Category.UNKNOWN)
        self.occupancy = _smooth_raster(window.create_raster(window.pixels, 1.0, 0.0))
        self.assigned_occupancy = _smooth_raster(window.create_raster(window.pixels[self.is_assigned], 1.0, 0.0))
        self.voxel_counts = np.bincount(self.voxel_indices)
        self.assigned_voxel_counts = np.bincount(self.voxel_indices[self.is_assigned], minlength=len(self.voxel_counts))
        self.column_counts: dict[tuple[int, bool], np.ndarray] = {}

    def compute_areas(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those `indices`, which have one key, that are not speckle, and their effective square meters."""
        window, is_assigned = self.cell.window, bool(self.is_assigned[indices[0]])
        voxel_counts = self.assigned_voxel_counts if is_assigned else self.voxel_counts
        _, disputed_counts = find_runs(self.voxel_indices[indices])
        voxel_fractions = np.repeat(disputed_counts, disputed_counts) / voxel_counts[self.voxel_indices[indices]]
        point_counts, pixels = window.sum_by_pixel(indices).ravel(), window.pixels[indices]
        column_fractions = (
            point_counts[pixels] / self._count_column(self.cell.predicted[indices[0]], is_assigned)[pixels]
        )
        point_scores = np.minimum(voxel_fractions, column_fractions) * (self.cell.confidence[indices] / 100) ** 2

        occupancy = np.maximum(self.assigned_occupancy if is_assigned else self.occupancy, 1e-3)
        scores = window.sum_by_pixel(indices, point_scores / point_counts[pixels])
        scores = (scores * _smooth_raster(scores) / occupancy).ravel()
        pixel_areas = (window.pixel_area * np.minimum(self.occupancy / occupancy, MAX_AREA_FACTOR)).ravel()
        indices = indices[scores[pixels] >= MIN_PIXEL_SCORE]
        pixels = window.pixels[indices]
        return indices, pixel_areas[pixels] * scores[pixels] / point_counts[pixels]

    def _count_column(self, category: int, only_assigned: bool) -> np.ndarray:
        """Return the number of points in each pixel that the model gives `category`, as a flat raster."""
        if (category, only_assigned) not in self.column_counts:
            mask = self.cell.predicted == category
            indices = np.flatnonzero(mask & self.is_assigned if only_assigned else mask)
            self.column_counts[category, only_assigned] = self.cell.window.sum_by_pixel(indices).ravel()
        return self.column_counts[category, only_assigned]


def _smooth_raster(raster: np.ndarray) -> np.ndarray:
    return ndimage.uniform_filter(raster, 3, mode="constant")


def _select_disputed_points(cell: AuditCell) -> np.ndarray:
    window = cell.window
    indices = np.flatnonzero(cell.is_confident & (cell.delivered != cell.predicted))
    delivered, predicted = cell.categories.comparable.take(window.delivered_codes[indices]), cell.predicted[indices]
    is_comparable = (delivered != Category.UNKNOWN) & (predicted != Category.UNKNOWN) & (predicted != Category.NOISE)
    # Vegetation this low cannot be told from the ground or from clutter.
    is_low = (window.suggested_codes[indices] == LOW_VEGETATION) & (predicted == Category.VEGETATION)
    is_low &= (delivered == Category.GROUND) | (delivered == Category.UNASSIGNED)
    indices = indices[is_comparable & ~is_low]

    # Ground points that lie on the confirmed terrain do no harm, whatever the model calls them.
    surface = cell.confirmed_ground
    is_on_terrain = surface.compute_heights(window, indices) < surface.get_tolerances(window, indices)
    is_harmless = is_on_terrain & (cell.delivered[indices] == Category.GROUND)
    return indices[~is_harmless | (cell.predicted[indices] == Category.WATER)]


def _split_by_key(cell: AuditCell, indices: np.ndarray) -> Iterator[tuple[FindingKey, np.ndarray]]:
    """Yield the ascending indices of each key.

    Keys hold categories, so that a tree is one object. Where a convention may apply to one code of a category but
    not to another (unassigned codes, vegetation bands), they hold the code.
    """
    window = cell.window
    delivered, predicted = cell.delivered[indices], cell.predicted[indices]
    delivered_codes, predicted_codes = window.delivered_codes[indices], window.suggested_codes[indices]
    is_unassigned = delivered == Category.UNASSIGNED
    may_be_thinned = is_unassigned | np.isin(delivered_codes, (LOW_VEGETATION, MEDIUM_VEGETATION))
    may_be_thinned &= predicted == Category.GROUND
    surface = cell.delivered_ground
    is_on_ground = np.abs(surface.compute_heights(window, indices)) <= surface.get_tolerances(window, indices)
    key_shape = (256, 256, 2)
    key_columns = (
        np.where(is_unassigned | may_be_thinned, delivered_codes, delivered),
        np.where(is_unassigned & (predicted != Category.GROUND), predicted_codes, predicted),
        may_be_thinned & is_on_ground,
    )
    key_ids = np.ravel_multi_index(key_columns, key_shape)
    for key_id in np.flatnonzero(np.bincount(key_ids) >= MIN_POINTS_PER_KEY):
        delivered_class, suggested_class, ground_flag = map(int, np.unravel_index(key_id, key_shape))
        key = FindingKey(FindingKind.MISCLASSIFICATION, delivered_class, suggested_class, bool(ground_flag))
        yield key, indices[key_ids == key_id]


def _compute_weights(cell: AuditCell, indices: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return the severity per square meter of each point at `indices`, which have one key.

    The geometry checks the model independently, through the points' `heights` above the confirmed ground.
    """
    delivered, predicted = Category(cell.delivered[indices[0]]), Category(cell.predicted[indices[0]])
    clearances = (heights - cell.confirmed_ground.get_tolerances(cell.window, indices)) / FULL_WEIGHT_HEIGHT_METERS
    support = np.ones(len(indices))
    if delivered == Category.WATER and predicted in (Category.GROUND, Category.UNASSIGNED):
        support = _compute_dry_land_support(cell, indices)
    elif delivered == Category.GROUND and predicted != Category.WATER:
        support = np.nan_to_num(clearances, nan=1.0)
    elif predicted == Category.GROUND and delivered in (Category.BUILDING, Category.BRIDGE):
        # The model takes wide roofs and decks for ground, so it counts only at the level of the confirmed ground.
        is_near = cell.confirmed_ground.distances.ravel()[cell.window.pixels[indices]] <= MAX_GROUND_DISTANCE_METERS
        support = np.where(is_near, 1 - 2 * np.nan_to_num(clearances), 0)
    return PAIR_WEIGHTS.get((delivered, predicted), DEFAULT_WEIGHT) * support.clip(0, 1)


def _compute_dry_land_support(cell: AuditCell, indices: np.ndarray) -> np.ndarray:
    """Return, for the water points at `indices`, from 0 to 1 how far their water body fails to lie below its shore."""
    window = cell.window
    water = window.summarize_pixels(np.flatnonzero(cell.delivered == Category.WATER))
    bodies = label_water_bodies(window, water.pixels)
    is_unenclosed = cell.delivered_ground.compute_heights(window, water.median) > -MIN_SHORE_HEIGHT_METERS
    fractions = np.bincount(bodies, is_unenclosed) / np.maximum(np.bincount(bodies), 1)
    point_bodies = bodies[np.searchsorted(water.pixels, window.pixels[indices])]
    return np.interp(fractions[point_bodies], UNENCLOSED_WATER_FRACTIONS, (0, 1))
