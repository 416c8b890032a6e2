"""Spikes and pits: ground points far from the plane through the ground around them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import SURFACE_TOLERANCE_METERS, AuditCell
from lidarseg.evaluation.findings.grouping import Evidence
from lidarseg.evaluation.findings.records import FindingKey, FindingKind
from lidarseg.evaluation.findings.window import CellWindow
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.schema.codes import LOW_NOISE

MIN_RESIDUAL_METERS = 0.8
MIN_RESIDUAL_TO_RMS = 8.0  # rock, walls and cliff edges fit no plane, so that their residuals are not significant
NEIGHBOR_COUNT = 24  # pixels that the plane is fitted to
MIN_NEIGHBOR_COUNT = 8
WIDE_NEIGHBOR_COUNT = 96
MAX_SIMILAR_NEIGHBORS = 5  # among the wide ones; more at the point's level are a terrace, a channel or a cliff top
TRIMMED_NEIGHBOR_COUNT = 4  # the worst-fitting neighbors, which may belong to the same defect
MAX_NEIGHBOR_DISTANCE_METERS = 12.0
MAX_CENTROID_OFFSET = 0.5  # of the neighbors' RMS distance; beyond it the plane would be extrapolated
PREFILTER_WINDOW_PIXELS = 7  # only points that differ from the mean of this window get a plane fit
INTERCEPT, X_SLOPE, Y_SLOPE = range(3)  # the columns of a plane's coefficients
SEVERITY_PER_METER = 4.0
MAX_PIXEL_SEVERITY = 25.0


class _Neighbors(NamedTuple):
    """Arrays of shape (query_count, neighbor_count). Differences are meters from the query point."""

    dx: np.ndarray
    dy: np.ndarray
    dz: np.ndarray
    is_used: np.ndarray

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        return (values * self.is_used).sum(1) / np.maximum(self.is_used.sum(1), 1)

    def compute_residuals(self, planes: np.ndarray) -> np.ndarray:
        """Return each used neighbor's height above its query's plane, and 0 for the others."""
        fitted = planes[:, INTERCEPT, None] + planes[:, X_SLOPE, None] * self.dx + planes[:, Y_SLOPE, None] * self.dy
        return np.where(self.is_used, self.dz - fitted, 0)

    def solve_planes(self) -> np.ndarray:
        """Return the least-squares planes, shape (query_count, 3). The closed form is faster than LAPACK here."""
        mean_x, mean_y, mean_z = map(self.compute_means, (self.dx, self.dy, self.dz))
        x, y = self.dx - mean_x[:, None], self.dy - mean_y[:, None]
        xx, xy, yy, xz, yz = map(self.compute_means, (x * x, x * y, y * y, x * self.dz, y * self.dz))
        determinants = np.maximum(xx * yy - xy * xy, 1e-6)  # collinear neighbors make it zero
        x_slopes, y_slopes = (xz * yy - yz * xy) / determinants, (yz * xx - xz * xy) / determinants
        return np.column_stack([mean_z - x_slopes * mean_x - y_slopes * mean_y, x_slopes, y_slopes])


def detect_ground_outliers(cell: AuditCell) -> Iterator[Evidence]:
    """Yield the spikes and the pits among the delivered ground points. Each pixel gives at most one of each."""
    window = cell.window
    ground = window.summarize_pixels(cell.ground_indices)
    if len(ground.pixels) <= NEIGHBOR_COUNT:
        return
    slope_allowances = cell.delivered_ground.tolerances.ravel()[ground.pixels] - SURFACE_TOLERANCE_METERS
    smoothed = ndimage.uniform_filter(cell.delivered_ground.elevations, PREFILTER_WINDOW_PIXELS).ravel()[ground.pixels]
    checks = (
        (FindingKey(FindingKind.GROUND_SPIKE, Category.GROUND.value, Category.UNASSIGNED.value), ground.highest, 1),
        (FindingKey(FindingKind.GROUND_PIT, Category.GROUND.value, LOW_NOISE), ground.lowest, -1),
    )
    for key, extremes, sign in checks:
        candidates = extremes[sign * (window.z[extremes] - smoothed) > MIN_RESIDUAL_METERS / 2 + slope_allowances]
        if not len(candidates):
            continue
        planes, rms = _fit_local_planes(window, ground.median, candidates)
        is_outlier = -sign * planes[:, INTERCEPT] > np.maximum(MIN_RESIDUAL_METERS, MIN_RESIDUAL_TO_RMS * rms)
        candidates, planes = candidates[is_outlier], planes[is_outlier]
        if not len(candidates):
            continue
        surface = window.summarize_pixels(np.flatnonzero(np.isin(cell.delivered, (Category.GROUND, Category.WATER))))
        is_outlier = _count_similar_neighbors(window, surface.median, candidates, planes) <= MAX_SIMILAR_NEIGHBORS
        residuals = -planes[is_outlier, INTERCEPT]
        severities = np.minimum(SEVERITY_PER_METER * np.abs(residuals), MAX_PIXEL_SEVERITY)
        yield Evidence(key, candidates[is_outlier], severities, residuals)


def _find_neighbors(
    window: CellWindow, surface_indices: np.ndarray, query_indices: np.ndarray, count: int
) -> _Neighbors:
    """Find the `count` horizontally nearest points at `surface_indices`. Those in a query's own pixel are unused."""
    surface, queries = (
        np.column_stack([window.x[indices], window.y[indices], np.zeros(len(indices), np.float32)])
        for indices in (surface_indices, query_indices)
    )
    neighbors, squared_distances = find_nearest_neighbors(surface, queries, count, MAX_NEIGHBOR_DISTANCE_METERS)
    neighbors, queries = surface_indices[neighbors], query_indices[:, None]
    is_used = np.isfinite(squared_distances) & (window.pixels[neighbors] != window.pixels[queries])
    dx, dy, dz = (values[neighbors] - values[queries] for values in (window.x, window.y, window.z))
    return _Neighbors(dx, dy, dz, is_used)


def _fit_local_planes(
    window: CellWindow, surface_indices: np.ndarray, query_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the plane through the neighbors of each query, relative to the query, and the RMS residual in meters.

    The RMS is infinite where the neighbors are too few or do not surround the query.
    """
    neighbors = _find_neighbors(window, surface_indices, query_indices, NEIGHBOR_COUNT)
    for _ in range(2):  # trimming in two steps keeps one gross outlier from hiding a second
        residuals = neighbors.compute_residuals(neighbors.solve_planes())
        worst_columns = np.argsort(-np.abs(residuals), axis=1)[:, : TRIMMED_NEIGHBOR_COUNT // 2]
        np.put_along_axis(neighbors.is_used, worst_columns, False, axis=1)
    planes = neighbors.solve_planes()
    rms = np.sqrt(neighbors.compute_means(neighbors.compute_residuals(planes) ** 2))

    centroid_offsets = np.hypot(neighbors.compute_means(neighbors.dx), neighbors.compute_means(neighbors.dy))
    rms_distances = np.sqrt(neighbors.compute_means(neighbors.dx**2 + neighbors.dy**2))
    is_supported = neighbors.is_used.sum(1) >= MIN_NEIGHBOR_COUNT
    is_supported &= centroid_offsets <= MAX_CENTROID_OFFSET * rms_distances
    return planes, np.where(is_supported, rms, np.inf)


def _count_similar_neighbors(
    window: CellWindow, surface_indices: np.ndarray, query_indices: np.ndarray, planes: np.ndarray
) -> np.ndarray:
    """Count the wide neighbors that are off each query's plane on its side, by at least half as much as it is."""
    residuals = _find_neighbors(window, surface_indices, query_indices, WIDE_NEIGHBOR_COUNT).compute_residuals(planes)
    return (residuals / -planes[:, INTERCEPT, None] > 0.5).sum(1)
