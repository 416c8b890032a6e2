"""Region growing that groups wire points into pieces, each on one conductor of one span. Lengths are in meters."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from lidarseg.geometry.jit import kernel
from lidarseg.products.catenary import Catenary, fit_catenary

SEED_ROUNDS = 3  # sparse conductors get seeds once the dense ones beside them are taken
SEED_NEIGHBOR_COUNT = 48
SEED_RADIUS_METERS = 30.0
SEED_TOLERANCE_METERS = 0.15
SEED_BATCH_SIZE = 50_000
MIN_SEED_POINTS = 4
MAX_SEED_SLOPE = 1.2  # steeper lines are poles, guys and insulators

MIN_PIECE_POINTS = 6
MIN_PIECE_LENGTH_METERS = 3.0
MAX_GROWTH_STEPS = 60
# The inlier tolerance follows the median residual, from one thin conductor up to a bundle.
TOLERANCE_FACTOR = 3.2
MIN_TOLERANCE_METERS, MAX_TOLERANCE_METERS = 0.16, 0.5
# Growth stops at a gap of this many mean point spacings.
GAP_SPACING_FACTOR = 8.0
MIN_GAP_METERS, MAX_GAP_METERS = 3.0, 50.0
QUERY_SPACING_METERS = 2.0

# A support is an abrupt change of direction, in plan or in elevation.
SUPPORT_CANDIDATE_COUNT = 64
MIN_SUPPORT_ANGLE_RADIANS = 0.012
MIN_SUPPORT_T_STATISTIC = 4.5
MIN_SUPPORT_SIDE_POINTS = 3
MAX_SINGLE_SPAN_RMS_METERS = 0.06  # vertically
SUPPORT_WINDOWS = ((0, 0.6), (0.4, 1), (0, 0.35), (0.33, 0.67), (0.65, 1))  # fractions of a piece's length
MIN_WINDOW_SUPPORT_ANGLE_RADIANS = 0.04

# A bundle is split where its cross-section has two clusters, or is too wide for one line.
MIN_BUNDLE_RADIUS_METERS = 0.15
MIN_BUNDLE_SPACING_METERS = 0.18  # a smaller one may be the misregistration of two flight lines
MIN_CONDUCTOR_FRACTION = 0.1  # of the bundle's points
MIN_BUNDLE_SEPARATION_RATIO = 4.0  # spacing / standard deviation; one uniform cluster cut in half has 3.46
MAX_CONDUCTOR_RADIUS_METERS = 0.27
CLUSTER_ITERATIONS = 4


@dataclass(frozen=True, eq=False)
class WirePiece:
    """Points of one conductor and the curve fitted to them."""

    indices: np.ndarray
    curve: Catenary
    median_residual: float

    @classmethod
    def from_points(cls, xyz: np.ndarray, indices: np.ndarray) -> Self:
        """Fit the rows `indices` of `xyz`, shape (n, 3)."""
        points = xyz[indices]
        curve = fit_catenary(points)
        return cls(indices, curve, float(np.median(curve.measure_residuals(points))))

    @property
    def tolerance(self) -> float:
        """The greatest residual of an inlier."""
        return min(max(TOLERANCE_FACTOR * self.median_residual, MIN_TOLERANCE_METERS), MAX_TOLERANCE_METERS)

    @property
    def max_gap(self) -> float:
        """The longest distance between consecutive points that the point spacing explains."""
        return min(max(GAP_SPACING_FACTOR * self.curve.length / len(self.indices), MIN_GAP_METERS), MAX_GAP_METERS)


def trace_wire_pieces(tree: KDTree) -> list[WirePiece]:
    """Return disjoint pieces of the points in `tree`. A span with long gaps may be in several pieces."""
    xyz = tree.data
    is_free = np.ones(len(xyz), bool)
    pieces: list[WirePiece] = []
    for _ in range(SEED_ROUNDS):
        free_indices = np.flatnonzero(is_free)
        if len(free_indices) < MIN_PIECE_POINTS:
            break
        can_seed = is_free.copy()
        for seed_indices in _find_seeds(xyz, free_indices):
            seed_indices = seed_indices[seed_indices >= 0]
            if not can_seed[seed_indices[0]] or is_free[seed_indices].sum() < MIN_SEED_POINTS:
                continue
            grown = _grow_piece(tree, seed_indices[is_free[seed_indices]], is_free)
            can_seed[grown.indices] = False
            for piece in split_piece(xyz, grown):
                is_free[piece.indices] = False
                pieces.append(piece)
    return pieces


def find_points_near_curve(tree: KDTree, curve: Catenary, start: float, end: float) -> np.ndarray:
    """Return sorted indices that include all points within `MAX_TOLERANCE_METERS` of `curve` between two stations."""
    stations = np.linspace(start, end, int((end - start) / QUERY_SPACING_METERS) + 2)
    neighbor_lists = tree.query_ball_point(curve.compute_points(stations), QUERY_SPACING_METERS, return_sorted=False)
    return np.unique(np.concatenate(neighbor_lists)).astype(np.int64)


def find_support_station(xyz: np.ndarray, curve: Catenary) -> float | None:
    """Return the station of a support among points fitted by `curve`, if there is one.

    Several taut spans resemble one straight line, and their supports show only within parts of it.
    """
    stations, residuals = curve.project_points(xyz)
    station = _find_hinge(stations, residuals, MIN_SUPPORT_ANGLE_RADIANS)
    if station is None and np.std(residuals[:, 1]) > MAX_SINGLE_SPAN_RMS_METERS:
        fractions = (stations - curve.start) / curve.length
        for first_fraction, last_fraction in SUPPORT_WINDOWS:
            in_window = (fractions >= first_fraction) & (fractions <= last_fraction)
            station = _find_hinge(stations[in_window], residuals[in_window], MIN_WINDOW_SUPPORT_ANGLE_RADIANS)
            if station is not None:
                break
    return station


def _find_hinge(stations: np.ndarray, residuals: np.ndarray, min_angle: float) -> float | None:
    """Return the station of the most significant change of direction above `min_angle` radians, if there is one.

    Each candidate adds the term |station - candidate| to the parabolas in plan and in elevation, and is scored by
    that term's t statistic.
    """
    if len(stations) < 2 * MIN_SUPPORT_SIDE_POINTS + 2:
        return None
    inner_stations = np.sort(stations)[MIN_SUPPORT_SIDE_POINTS:-MIN_SUPPORT_SIDE_POINTS]
    candidates = np.linspace(inner_stations[0], inner_stations[-1], SUPPORT_CANDIDATE_COUNT)
    basis = np.linalg.qr(np.vander(stations, 3))[0]
    hinges = np.abs(stations[:, None] - candidates)
    hinges -= basis @ (basis.T @ hinges)
    residuals = residuals - basis @ (basis.T @ residuals)
    hinge_norms = np.linalg.norm(hinges, axis=0) + 1e-9
    explained = np.hypot(*(residuals.T @ hinges)) / hinge_norms
    best = int(explained.argmax())
    noise = np.sqrt(max(np.sum(residuals**2) - explained[best] ** 2, 1e-9) / (2 * (len(stations) - 4)))
    direction_change = 2 * explained[best] / hinge_norms[best]
    if explained[best] < MIN_SUPPORT_T_STATISTIC * noise or direction_change < min_angle:
        return None
    return float(candidates[best])


def _find_seeds(xyz: np.ndarray, free_indices: np.ndarray) -> np.ndarray:
    """Return rows of collinear points, best row first. A row starts with its center point, and is padded with -1."""
    points = xyz[free_indices]
    tree = KDTree(points)
    seeds = np.empty((len(points), SEED_NEIGHBOR_COUNT), np.int32)
    for first in range(0, len(points), SEED_BATCH_SIZE):
        batch = slice(first, first + SEED_BATCH_SIZE)
        neighbor_indices = tree.query(points[batch], SEED_NEIGHBOR_COUNT, distance_upper_bound=SEED_RADIUS_METERS)[1]
        seeds[batch] = _select_collinear_neighbors(points, neighbor_indices, free_indices)
    inlier_counts = (seeds >= 0).sum(axis=1)
    order = np.argsort(-inlier_counts, kind="stable")
    return seeds[order[inlier_counts[order] >= MIN_SEED_POINTS]]


@kernel
def _select_collinear_neighbors(points: np.ndarray, neighbor_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row of neighbors, return the `labels` of those on the best line through its first point."""
    result = np.full(neighbor_indices.shape, -1, np.int32)
    offsets = np.empty((neighbor_indices.shape[1], 3))
    inliers = np.empty(neighbor_indices.shape[1], np.int32)
    for row in range(len(neighbor_indices)):
        neighbor_count = 0
        for index in neighbor_indices[row]:
            if index < len(points):
                for axis in range(3):
                    offsets[neighbor_count, axis] = points[index, axis] - points[neighbor_indices[row, 0], axis]
                neighbor_count += 1
        best_count = 0
        for candidate in range(neighbor_count - 1, 0, -1):  # farthest first, since it gives the best direction
            dx, dy, dz = offsets[candidate, 0], offsets[candidate, 1], offsets[candidate, 2]
            if dz * dz >= MAX_SEED_SLOPE**2 * (dx * dx + dy * dy):
                continue
            inlier_count = 0
            for other in range(neighbor_count):
                x, y, z = offsets[other, 0], offsets[other, 1], offsets[other, 2]
                along_squared = (x * dx + y * dy + z * dz) ** 2 / (dx * dx + dy * dy + dz * dz)
                if x * x + y * y + z * z - along_squared < SEED_TOLERANCE_METERS**2:
                    inliers[inlier_count] = labels[neighbor_indices[row, other]]
                    inlier_count += 1
            if inlier_count > best_count:
                best_count = inlier_count
                for position in range(inlier_count):
                    result[row, position] = inliers[position]
    return result


def _grow_piece(tree: KDTree, seed_indices: np.ndarray, is_free: np.ndarray) -> WirePiece:
    """Alternately fit a curve and take the free points along its extension, until their number stops rising."""
    xyz = tree.data
    piece = WirePiece.from_points(xyz, seed_indices)
    for _ in range(MAX_GROWTH_STEPS):
        curve = piece.curve
        extension = max(curve.length / 2, piece.max_gap)
        candidates = find_points_near_curve(tree, curve, curve.start - extension, curve.end + extension)
        candidates = candidates[is_free[candidates]]
        stations, residuals = curve.project_points(xyz[candidates])
        is_inlier = np.hypot(*residuals.T) < piece.tolerance
        indices = candidates[is_inlier][_select_longest_run(stations[is_inlier], piece.max_gap)]
        if len(indices) < MIN_SEED_POINTS:
            break
        previous_count = len(piece.indices)
        piece = WirePiece.from_points(xyz, indices)
        if len(indices) <= previous_count:
            break
    return piece


def _select_longest_run(stations: np.ndarray, max_gap: float) -> np.ndarray:
    """Return the indices of the largest group of `stations` with no gap above `max_gap`."""
    order = np.argsort(stations)
    return max(np.split(order, np.flatnonzero(np.diff(stations[order]) > max_gap) + 1), key=len)


def split_piece(xyz: np.ndarray, piece: WirePiece) -> list[WirePiece]:
    """Split recursively at supports and into the conductors of a bundle. Parts that are too small are dropped."""
    if len(piece.indices) < MIN_PIECE_POINTS or piece.curve.length < MIN_PIECE_LENGTH_METERS:
        return []
    points = xyz[piece.indices]
    stations, residuals = piece.curve.project_points(points)
    support_station = find_support_station(points, piece.curve)
    in_first_part = _cluster_bundle(points, residuals) if support_station is None else stations < support_station
    if in_first_part is None:
        return [piece]
    parts = [piece.indices[in_first_part], piece.indices[~in_first_part]]
    fitted_parts = [WirePiece.from_points(xyz, part) for part in parts if len(part) >= MIN_PIECE_POINTS]
    return [result for part in fitted_parts for result in split_piece(xyz, part)]


def _cluster_bundle(points: np.ndarray, residuals: np.ndarray) -> np.ndarray | None:
    """Return the mask of one of two conductors among `points`, or None if they show only one.

    This is 2-means with curves as the centers, started by halving the `residuals` from the common curve.
    """
    radius = np.quantile(np.hypot(*residuals.T), 0.95)
    if radius < MIN_BUNDLE_RADIUS_METERS:
        return None
    in_first = residuals @ np.linalg.eigh(residuals.T @ residuals)[1][:, -1] < 0
    for _ in range(CLUSTER_ITERATIONS):
        if min(in_first.sum(), (~in_first).sum()) < max(MIN_PIECE_POINTS, MIN_CONDUCTOR_FRACTION * len(points)):
            return None
        first, second = (fit_catenary(points[mask]).project_points(points)[1] for mask in (in_first, ~in_first))
        in_first = np.hypot(*first.T) < np.hypot(*second.T)
    separations = first - second
    spacings = np.hypot(*separations.T) + 1e-9
    own_residuals = np.where(in_first[:, None], first, second)
    spread = np.sqrt(np.mean((np.sum(own_residuals * separations, axis=1) / spacings) ** 2))
    spacing = np.median(spacings)
    is_bimodal = spacing > MIN_BUNDLE_SEPARATION_RATIO * spread
    is_wide = radius > MAX_CONDUCTOR_RADIUS_METERS
    is_split = spacing > MIN_BUNDLE_SPACING_METERS and (is_bimodal or is_wide)
    return in_first if is_split and in_first.any() and not in_first.all() else None
