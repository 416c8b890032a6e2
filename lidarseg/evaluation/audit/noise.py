"""Noise that is neither classified as noise nor withheld."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.findings.grouping import Evidence
from lidarseg.evaluation.findings.records import FindingKey, FindingKind
from lidarseg.evaluation.findings.window import CellWindow
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE

MIN_HEIGHT_METERS = 15.0  # above the highest surface in the search window
MIN_DEPTH_METERS = 2.0  # below the lowest surface in the search window
SEARCH_WINDOW_PIXELS = 11
MAX_SURFACE_GAP_METERS = 1.0  # two points of a pixel this close in elevation are evidence of a surface
MIN_SURFACE_PIXELS = 4  # in a 3 x 3 neighborhood
MAX_GAP_POINTS = 4  # more points between a candidate and the surface show a sparse crown or a wall
MAX_POINT_SEVERITY = 6.0
CONNECTION_PIXELS = 3
# Thin structures are isolated by nature, and a producer may flag noise with a code of its own.
EXEMPT_CATEGORIES = (Category.WIRE, Category.TOWER, Category.UNKNOWN)


def detect_unflagged_noise(cell: AuditCell) -> Iterator[Evidence]:
    """Yield the points far above or below every surface around them."""
    window = cell.window
    lowest, highest = _compute_surface_envelope(cell)
    checks = (
        (HIGH_NOISE, highest, 1, MIN_HEIGHT_METERS),
        (LOW_NOISE, lowest, -1, MIN_DEPTH_METERS),
    )
    for noise_code, envelope, sign, min_distance in checks:
        dz = window.z - envelope.ravel()[window.pixels]
        indices = np.flatnonzero(sign * dz > min_distance)
        is_exempt = np.isin(cell.delivered[indices], EXEMPT_CATEGORIES)
        is_exempt |= np.isin(cell.predicted[indices], EXEMPT_CATEGORIES)
        indices = indices[~is_exempt]
        if not len(indices):
            continue
        gap_indices = np.flatnonzero((sign * dz > min_distance / 2) & (sign * dz <= min_distance))
        indices = indices[_count_nearby_points(window, gap_indices, indices) <= MAX_GAP_POINTS]
        # A cluster's severity grows with the square root of its size, so that haze does not displace other findings.
        key = FindingKey(FindingKind.UNFLAGGED_NOISE, Category.UNASSIGNED.value, noise_code)
        severities = MAX_POINT_SEVERITY / np.sqrt(_count_nearby_points(window, indices, indices))
        yield Evidence(key, indices, severities, dz[indices], buffer_pixels=CONNECTION_PIXELS)


def _count_nearby_points(window: CellWindow, counted_indices: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
    """Return how many of the points at `counted_indices` lie in the search window around each query point."""
    means = ndimage.uniform_filter(window.sum_by_pixel(counted_indices), SEARCH_WINDOW_PIXELS, float, "constant")
    return np.rint(means.ravel()[window.pixels[query_indices]] * SEARCH_WINDOW_PIXELS**2)


def _compute_surface_envelope(cell: AuditCell) -> tuple[np.ndarray, np.ndarray]:
    """Return rasters of the lowest and the highest surface near each pixel, NaN where there is none.

    A surface needs pairs of close points in several adjacent pixels, which scattered noise does not have. Delivered
    ground always counts as a lower surface, since it is sparse under a canopy.
    """
    window = cell.window
    is_paired = (np.diff(window.pixels) == 0) & (np.diff(window.z) <= MAX_SURFACE_GAP_METERS)
    paired = window.summarize_pixels(np.flatnonzero(is_paired))
    tops = window.create_raster(paired.pixels, window.z[paired.highest], -np.inf)
    tops = ndimage.rank_filter(tops, -MIN_SURFACE_PIXELS, size=3, mode="constant", cval=-np.inf)
    bottoms = window.create_raster(paired.pixels, window.z[paired.lowest], np.inf)
    bottoms = ndimage.rank_filter(bottoms, MIN_SURFACE_PIXELS - 1, size=3, mode="constant", cval=np.inf)
    ground = cell.delivered_ground
    bottoms = np.fmin(bottoms, ground.elevations)
    highest = ndimage.maximum_filter(tops, SEARCH_WINDOW_PIXELS)
    lowest = ndimage.minimum_filter(bottoms, SEARCH_WINDOW_PIXELS)
    return np.where(np.isfinite(lowest), lowest, np.nan), np.where(np.isfinite(highest), highest, np.nan)
