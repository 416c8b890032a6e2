"""The translation between a strip and a reference, from the surfaces that they share. Lengths are in meters.

A search over 1 m rasters finds it roughly, and a fit of points to local planes refines it. Points are arrays of shape
(point_count, 3) in the sample's row of slots.
"""

from typing import NamedTuple

import numpy as np

from lidarseg.fusion.sampling import SLOT_MARGIN_METERS, SLOT_METERS
from lidarseg.geometry.neighbors import find_nearest_neighbors

MAX_QUERY_COUNT = 2000  # of the pixels or points that are compared
MIN_MATCH_COUNT = 50  # of shared pixels, and of points on shared planes

MAX_SHIFT_PIXELS = 8
MAX_HORIZONTAL_OFFSET_METERS = SLOT_MARGIN_METERS - 2  # keeps aligned points inside their slots
MAX_HEIGHT_COST_METERS = 2.0  # a larger difference between two surface models counts as this much
# A shift must improve on no shift: significantly, by a fraction of the cost, and over a fraction of the pixels.
MIN_SHIFT_T_STATISTIC, MIN_SHIFT_GAIN_FRACTION, MIN_SHARED_FRACTION = 5.0, 0.2, 0.25
PEAK_HALF_WIDTH_METERS = 0.25  # in the distribution of height differences
MIN_ZERO_PEAK_FRACTION = 0.15  # of the highest peak

PLANE_NEIGHBOR_COUNT, PLANE_RADIUS_METERS, MAX_PLANE_RMS_METERS = 8, 3.0, 0.1
MIN_PLANE_SPREAD = 0.05  # 0.25 for a round neighborhood, and 0 for one scan line, which fits many planes
MIN_PLANE_SLOPE = 0.2  # a smaller slope is mostly noise, and would pull the horizontal offset toward zero
MAX_HEIGHT_ABOVE_BOTTOM_METERS = 0.5  # of the points that are fitted to planes
OUTLIER_SCALES_METERS = (1.0, 0.6, 0.4, 0.3, 0.3)  # Tukey's biweight, in successive iterations
MIN_INLIER_FRACTION = 1 / 3
MAX_MATCHING_ROUNDS, CONVERGED_STEP_METERS = 5, 0.15
MIN_AGREEMENT_DIFFERENCE = 0.05
RIDGE_WEIGHTS = (1.0, 1.0, 1e-6)  # level or evenly sloping terrain does not determine x and y

HOLDOUT_STEP = 16  # every so many reference points stay out of its rasters, to calibrate the mismatch test
WINDOW_POINT_COUNT, MIN_WINDOW_POINT_COUNT, MAX_WINDOW_RADIUS_PIXELS = 30, 10, 4
MIN_PROTRUSION_METERS = 1.0
MAX_PROTRUDING_FRACTION, CHANCE_FACTOR = 0.05, 2.0
MIN_PROTRUDING_PIXELS = 100  # vehicles cover less


class _PlaneFit(NamedTuple):
    offset: np.ndarray | None
    agreement: float  # the fraction of the points over reference planes that lie on them


class HeightRasters:
    """The highest and the lowest point, and the point count, in each 1 m pixel. Pixels have flat indices."""

    def __init__(self, slot_count: int) -> None:
        self.tops = np.full(slot_count * SLOT_METERS**2, -np.inf)
        self.bottoms = np.full(len(self.tops), np.inf)
        self.counts = np.zeros(len(self.tops), np.int64)

    def add_points(self, xyz: np.ndarray) -> None:
        pixels, heights = locate_pixels(xyz), np.ascontiguousarray(xyz[:, 2])
        np.maximum.at(self.tops, pixels, heights)
        np.minimum.at(self.bottoms, pixels, heights)
        self.counts += np.bincount(pixels, minlength=len(self.counts))


class ReferenceSurface:
    """The strips that are already aligned."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self.rasters = HeightRasters(slot_count)
        self._xyz = np.empty((0, 3))
        self._holdout = np.empty((0, 3))

    def add_points(self, xyz: np.ndarray) -> None:
        self.rasters.add_points(np.delete(xyz, slice(None, None, HOLDOUT_STEP), axis=0))
        self._holdout = np.concatenate([self._holdout, xyz[::HOLDOUT_STEP]])
        self._xyz = np.concatenate([self._xyz, xyz])

    def count_overlap(self, xyz: np.ndarray) -> float:
        """Estimate how many points of `xyz` lie in pixels that the reference occupies."""
        queries = _thin_queries(xyz)
        return np.count_nonzero(self.rasters.counts[locate_pixels(queries)]) * len(xyz) / max(len(queries), 1)

    def estimate_offset(self, xyz: np.ndarray) -> np.ndarray | None:
        """Return the position of `xyz` relative to the reference, or None if they share too little hard surface."""
        own = HeightRasters(self.slot_count)
        own.add_points(xyz)
        shared_pixels = np.flatnonzero((own.counts > 0) & (self.rasters.counts > 0))
        if len(shared_pixels) < MIN_MATCH_COUNT:
            return None
        is_low = xyz[:, 2] <= own.bottoms[locate_pixels(xyz)] + MAX_HEIGHT_ABOVE_BOTTOM_METERS
        low_points = xyz.compress(is_low, axis=0)
        unshifted = self._fit_from_shift(own, low_points, np.zeros(2, np.int64))
        shift = _search_shift(own.tops, self.rasters.tops, _thin_queries(shared_pixels))
        if not shift.any():
            return unshifted.offset
        # Foliage of different seasons can match by chance, so the hard surfaces may overrule the shift.
        shifted = self._fit_from_shift(own, low_points, shift)
        if unshifted.agreement > shifted.agreement + MIN_AGREEMENT_DIFFERENCE:
            return unshifted.offset
        is_at_search_limit = np.abs(shift).max() == MAX_SHIFT_PIXELS
        return None if is_at_search_limit else shifted.offset

    def _fit_from_shift(self, own: HeightRasters, low_points: np.ndarray, shift: np.ndarray) -> _PlaneFit:
        """Find the vertical offset at a horizontal `shift` in pixels, and refine both on planes."""
        pixels = np.flatnonzero(own.counts)
        differences = own.bottoms[pixels] - self.rasters.bottoms[pixels - _flatten_shifts(shift)]
        offset = np.r_[shift, _find_height_peak(differences[np.isfinite(differences)])]
        for _ in range(MAX_MATCHING_ROUNDS):
            queries = low_points - offset
            is_inside = self.rasters.counts[locate_pixels(queries)] > 0
            queries = _thin_queries(queries.compress(is_inside, axis=0))
            normals, distances = _measure_plane_distances(self._get_points_near(queries), queries)
            correction = _fit_translation(normals, distances)
            if correction is None or np.abs(offset + correction)[:2].max() > MAX_HORIZONTAL_OFFSET_METERS:
                return _PlaneFit(None, 0.0)
            offset = offset + correction
            if np.hypot(*correction[:2]) < CONVERGED_STEP_METERS:
                break
        agreement = np.mean(np.abs(distances - normals @ correction) < MAX_PLANE_RMS_METERS)
        return _PlaneFit(offset, float(agreement))

    def _get_points_near(self, queries: np.ndarray) -> np.ndarray:
        return self._xyz.compress(np.isin(_locate_slots(self._xyz), _locate_slots(queries), kind="table"), axis=0)

    def measure_mismatch(self, xyz: np.ndarray) -> float:
        """Return the fraction of `xyz` that stands above the reference, if chance cannot explain it, and otherwise 0.

        Points below the reference do not count: one beam may penetrate water or foliage where another does not.
        """
        queries = _thin_queries(xyz)
        is_covered, is_protruding = self._find_protrusions(queries)
        fraction = is_protruding.sum() / max(int(is_covered.sum()), 1)
        is_covered_holdout, is_protruding_holdout = self._find_protrusions(_thin_queries(self._holdout))
        chance = is_protruding_holdout.sum() / max(int(is_covered_holdout.sum()), 1)
        if fraction <= MAX_PROTRUDING_FRACTION + CHANCE_FACTOR * chance:
            return 0.0
        protruding_pixel_count = len(np.unique(locate_pixels(xyz))) * np.mean(is_protruding)
        return fraction if protruding_pixel_count >= MIN_PROTRUDING_PIXELS else 0.0

    def _find_protrusions(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which queries have enough reference points around them, and which of those lie above them all."""
        counts = self.rasters.counts
        # Of a Poisson process, the mean count of the occupied pixels exceeds the density by less than 1.
        density = max(counts.sum() / max(int(np.count_nonzero(counts)), 1) - 1, 0.1)
        radius = int(np.clip(np.ceil((np.sqrt(WINDOW_POINT_COUNT / density) - 1) / 2), 1, MAX_WINDOW_RADIUS_PIXELS))
        windows = locate_pixels(queries)[:, None] + _flatten_shifts(_list_shifts(radius))
        is_covered = counts.take(windows, mode="clip").sum(axis=1) >= MIN_WINDOW_POINT_COUNT
        window_tops = self.rasters.tops.take(windows, mode="clip").max(axis=1)
        return is_covered, is_covered & (queries[:, 2] > window_tops + MIN_PROTRUSION_METERS)


def locate_pixels(xyz: np.ndarray) -> np.ndarray:
    """Return the flat index of each point's 1 m pixel."""
    return xyz[:, 0].astype(np.int64) * SLOT_METERS + xyz[:, 1].astype(np.int64)


def _locate_slots(xyz: np.ndarray) -> np.ndarray:
    return xyz[:, 0].astype(np.int64) // SLOT_METERS


def _thin_queries(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:: len(rows) // MAX_QUERY_COUNT + 1])


def _list_shifts(radius: int) -> np.ndarray:
    """Return all (x, y) shifts up to `radius` pixels, shape (shift_count, 2). The middle one is zero."""
    return np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T


def _flatten_shifts(shifts: np.ndarray) -> np.ndarray:
    """Return the change of the flat pixel index for (x, y) shifts."""
    return shifts[..., 0] * SLOT_METERS + shifts[..., 1]


def _search_shift(tops: np.ndarray, reference_tops: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the (x, y) position in pixels of one surface model relative to another, or zero if none is better."""
    shifts = _list_shifts(MAX_SHIFT_PIXELS)
    differences = (tops[pixels] - reference_tops[pixels - _flatten_shifts(shifts)[:, None]]).astype(np.float32)
    is_shared = np.isfinite(differences)  # the others are +inf, and sort last
    shared_counts = np.count_nonzero(is_shared, axis=1)
    medians = np.sort(differences, axis=1)[np.arange(len(shifts)), shared_counts // 2]
    costs = np.minimum(np.abs(differences - np.nan_to_num(medians)[:, None]), MAX_HEIGHT_COST_METERS)
    # Each shift is compared with no shift on the same pixels, since shifts leave out different ones.
    unshifted_costs = costs[len(shifts) // 2]
    gains = np.where(is_shared, unshifted_costs - costs, 0)
    pair_counts = np.maximum(shared_counts, 1)
    mean_gains = gains.sum(axis=1) / pair_counts
    standard_errors = np.sqrt(np.einsum("ij,ij->i", gains, gains)) / pair_counts
    min_gains = np.maximum(MIN_SHIFT_T_STATISTIC * standard_errors, MIN_SHIFT_GAIN_FRACTION * unshifted_costs.mean())
    min_shared_count = max(MIN_MATCH_COUNT, MIN_SHARED_FRACTION * len(pixels))
    is_significant = (mean_gains > min_gains) & (shared_counts >= min_shared_count)
    if not is_significant.any():
        return np.zeros(2, np.int64)
    return shifts[np.where(is_significant, mean_gains, 0).argmax()]


def _find_height_peak(differences: np.ndarray) -> float:
    """Return the most prominent height difference. Hard surfaces give a sharp peak, and foliage a broad one.

    A clear peak at zero wins over a higher one, which may be a lake bed that only the green beam reaches.
    """
    differences = np.sort(differences)
    centers = np.r_[0.0, _thin_queries(differences)]
    edges = np.searchsorted(differences, centers[:, None] + PEAK_HALF_WIDTH_METERS * np.array([-3, -1, 1, 3]))
    lower_counts, peak_counts, upper_counts = np.diff(edges).T
    prominences = peak_counts - np.maximum(lower_counts, upper_counts)
    if prominences[0] >= max(MIN_ZERO_PEAK_FRACTION * prominences.max(), peak_counts[0] / 2, MIN_MATCH_COUNT):
        return 0.0
    return float(centers[prominences.argmax()])


def _measure_plane_distances(reference: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a plane to the reference points around each query.

    Returns:
        For the queries on planar surfaces, the unit normals, shape (match_count, 3), and the signed distances.
    """
    indices, squared_distances = find_nearest_neighbors(reference, queries, PLANE_NEIGHBOR_COUNT, PLANE_RADIUS_METERS)
    is_complete = np.isfinite(squared_distances[:, -1])
    neighbors = (reference[indices[is_complete]] - queries[is_complete, None]).T  # shape (3, k, query_count)
    centroids = neighbors.mean(axis=1)
    x, y, z = neighbors - centroids[:, None]
    xx, xy, yy, xz, yz = ((a * b).mean(axis=0) for a, b in ((x, x), (x, y), (y, y), (x, z), (y, z)))
    determinants = xx * yy - xy * xy
    is_spread = determinants > MIN_PLANE_SPREAD * (xx + yy) ** 2
    slopes = np.array([xz * yy - yz * xy, yz * xx - xz * xy]) / np.where(is_spread, determinants, np.inf)
    normals = np.vstack([-slopes, np.ones(len(is_spread))]) / np.sqrt(1 + (slopes**2).sum(axis=0))
    residuals = normals[0] * x + normals[1] * y + normals[2] * z
    is_planar = is_spread & ((residuals**2).mean(axis=0) < MAX_PLANE_RMS_METERS**2)
    distances = -(normals * centroids).sum(axis=0)
    normals[:2, np.hypot(*slopes) < MIN_PLANE_SLOPE] = 0
    return normals.T[is_planar], distances[is_planar]


def _fit_translation(normals: np.ndarray, distances: np.ndarray) -> np.ndarray | None:
    """Return the translation that best explains point-to-plane `distances`, or None if too few agree with it."""
    translation = np.zeros(3)
    for scale in OUTLIER_SCALES_METERS:
        weights = np.clip(1 - ((distances - normals @ translation) / scale) ** 2, 0, None) ** 2
        weighted_normals = normals.T * weights
        translation = np.linalg.solve(weighted_normals @ normals + np.diag(RIDGE_WEIGHTS), weighted_normals @ distances)
    is_supported = weights.sum() >= max(MIN_MATCH_COUNT, MIN_INLIER_FRACTION * len(distances))
    return translation if is_supported else None
