"""Conductor spans from wire points: traced pieces are merged, refitted and extended to their supports.

Lengths are in meters.
"""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.spatial import KDTree

from lidarseg.products.catenary import Catenary
from lidarseg.products.wire_tracing import (
    MAX_TOLERANCE_METERS,
    WirePiece,
    find_points_near_curve,
    find_support_station,
    split_piece,
    trace_wire_pieces,
)

THINNING_VOXEL_METERS = 0.15  # gives seeds a usable length in very dense scans
MIN_SPAN_POINTS = 8
MIN_SPAN_LENGTH_METERS = 8.0
REFINEMENT_ROUNDS = 2

MAX_MERGE_GAP_METERS = 150.0
MAX_MERGE_OFFSET_METERS = 1.0  # horizontally, between a piece and the extension of a longer one
MAX_MERGE_GAP_RATIO = 1.5  # to the two pieces' total length
MAX_MERGE_DRIFT = 0.04  # meters by which an extrapolated curve may miss, for each meter of gap
MAX_MERGE_RESIDUAL_RATIO = 1.2
MERGE_RESIDUAL_MARGIN_METERS = 0.03
MAX_SHARED_FRACTION = 0.6  # of a piece's points that larger pieces explain

MAX_SUPPORT_MISS_METERS = 0.4  # between two curves that meet at a support
MAX_EXTENSION_METERS = 40.0
MAX_EXTENSION_FRACTION = 1.0  # of the length that has points
MAX_TRIM_METERS = 6.0
MIN_TURN_COSINE = 0.4
EXTENSION_COST = 0.04  # meters of miss that one meter of extension is worth
SUPPORT_SEARCH_STEP_METERS = 0.1
SUPPORT_RADIUS_METERS = 5.0  # attachments this near each other in plan are on one support


@dataclass(frozen=True, eq=False)
class ConductorSpan:
    """One conductor between two supports, or as much of it as the points show."""

    curve: Catenary
    point_count: int
    rms_residual: float
    support_count: int  # the ends, 0 to 2, at which the next span was found


def extract_spans(xyz: np.ndarray) -> tuple[list[ConductorSpan], np.ndarray]:
    """Return the spans in wire points of shape (n, 3), and a thinned set of the points that are on none of them.

    The result does not depend on the order of the points.
    """
    if len(xyz) < MIN_SPAN_POINTS:
        return [], xyz
    xyz = np.unique(xyz, axis=0)
    voxel_keys = np.floor(xyz / THINNING_VOXEL_METERS).astype(np.int64)
    _, first_indices, point_counts = np.unique(voxel_keys, axis=0, return_index=True, return_counts=True)
    xyz = xyz[first_indices]
    tree = KDTree(xyz)

    pieces = trace_wire_pieces(tree)
    for round_index in range(REFINEMENT_ROUNDS):
        if round_index:  # a whole span shows a bundle that its short pieces did not
            pieces = [part for piece in pieces for part in split_piece(xyz, piece)]
        pieces = _reassign_points(tree, _remove_redundant_pieces(tree, _merge_pieces(xyz, pieces)))
    pieces = [piece for piece in pieces if piece.curve.length >= MIN_SPAN_LENGTH_METERS]

    curves = [piece.curve for piece in pieces]
    spans = []
    is_unfitted = np.ones(len(xyz), bool)
    for piece, (start, end) in zip(pieces, _align_supports(curves, _locate_supports(curves))):
        curve = piece.curve
        curve = replace(curve, start=curve.start if start is None else start, end=curve.end if end is None else end)
        rms_residual = _compute_rms(curve, xyz[piece.indices])
        support_count = sum(station is not None for station in (start, end))
        spans.append(ConductorSpan(curve, int(point_counts[piece.indices].sum()), rms_residual, support_count))
        is_unfitted[piece.indices] = False
    return spans, xyz[is_unfitted]


def _compute_rms(curve: Catenary, xyz: np.ndarray) -> float:
    return float(np.sqrt(np.mean(curve.measure_residuals(xyz) ** 2)))


def _make_plan_line(curve: Catenary, extension: float = 0.0) -> shapely.LineString:
    return shapely.LineString(curve.compute_points(np.linspace(curve.start - extension, curve.end + extension, 5)))


def _merge_pieces(xyz: np.ndarray, pieces: list[WirePiece]) -> list[WirePiece]:
    """Join pieces that one catenary fits as well as their own do. The largest pieces absorb the others."""
    pieces = sorted(pieces, key=lambda piece: -len(piece.indices))
    plan_tree = shapely.STRtree([_make_plan_line(piece.curve) for piece in pieces])
    is_used = np.zeros(len(pieces), bool)
    merged_pieces = []
    for index, piece in enumerate(pieces):
        if is_used[index]:
            continue
        is_used[index] = True
        extension = min(2 * piece.curve.length, MAX_MERGE_GAP_METERS)
        candidates = plan_tree.query(_make_plan_line(piece.curve, extension), "dwithin", MAX_MERGE_OFFSET_METERS)
        for other_index in np.sort(candidates[~is_used[candidates]]):
            merged = _merge_pair(xyz, piece, pieces[other_index])
            if merged is not None:
                piece = merged
                is_used[other_index] = True
        merged_pieces.append(piece)
    return merged_pieces


def _merge_pair(xyz: np.ndarray, first: WirePiece, second: WirePiece) -> WirePiece | None:
    """Return the union of `first` and the smaller piece `second`, or None if they are not on one catenary."""
    stations, residuals = first.curve.project_points(xyz[second.indices])
    gap = max(stations.min() - first.curve.end, first.curve.start - stations.max(), 0.0)
    max_miss = MAX_TOLERANCE_METERS + MAX_MERGE_DRIFT * gap
    if (
        gap > MAX_MERGE_GAP_RATIO * (first.curve.length + second.curve.length)
        or np.hypot(*residuals.T).min() > max_miss
    ):
        return None
    merged = WirePiece.from_points(xyz, np.concatenate([first.indices, second.indices]))
    for piece in (first, second):
        points = xyz[piece.indices]
        max_residual = MAX_MERGE_RESIDUAL_RATIO * _compute_rms(piece.curve, points) + MERGE_RESIDUAL_MARGIN_METERS
        if _compute_rms(merged.curve, points) > max_residual:
            return None
    return merged if find_support_station(xyz[merged.indices], merged.curve) is None else None


def _find_inliers(tree: KDTree, piece: WirePiece, extension: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and residuals of all points within a piece's tolerance, up to `extension` past its ends."""
    start, end = piece.curve.start - extension, piece.curve.end + extension
    indices = find_points_near_curve(tree, piece.curve, start, end)
    stations, residuals = piece.curve.project_points(tree.data[indices])
    distances = np.hypot(*residuals.T)
    is_inlier = (distances < piece.tolerance) & (stations >= start) & (stations <= end)
    return indices[is_inlier], distances[is_inlier]


def _remove_redundant_pieces(tree: KDTree, pieces: list[WirePiece]) -> list[WirePiece]:
    """Drop pieces made of other conductors' points, such as a diagonal across parallel conductors."""
    is_explained = np.zeros(tree.n, bool)
    retained = []
    for piece in sorted(pieces, key=lambda piece: -len(piece.indices)):
        if is_explained[piece.indices].mean() <= MAX_SHARED_FRACTION:
            is_explained[_find_inliers(tree, piece, piece.max_gap)[0]] = True
            retained.append(piece)
    return retained


def _reassign_points(tree: KDTree, pieces: list[WirePiece]) -> list[WirePiece]:
    """Give each point to the nearest curve, and fit the curves again."""
    best_distances = np.full(tree.n, MAX_TOLERANCE_METERS)
    piece_indices = np.full(tree.n, -1)
    inlier_lists = []
    for piece_index, piece in enumerate(pieces):
        indices, distances = _find_inliers(tree, piece, piece.max_gap)
        is_nearer = distances < best_distances[indices]
        best_distances[indices[is_nearer]] = distances[is_nearer]
        piece_indices[indices[is_nearer]] = piece_index
        inlier_lists.append(indices)
    assigned = [indices[piece_indices[indices] == piece_index] for piece_index, indices in enumerate(inlier_lists)]
    return [WirePiece.from_points(tree.data, indices) for indices in assigned if len(indices) >= MIN_SPAN_POINTS]


def _locate_supports(curves: list[Catenary]) -> list[list[float | None]]:
    """Return for each curve the stations at which its start and its end meet the next span, where they do."""
    supports: list[list[float | None]] = [[None, None] for _ in curves]
    if not curves:
        return supports
    end_points = np.concatenate([curve.compute_points(np.array([curve.start, curve.end])) for curve in curves])
    matches = []
    for first_end, second_end in KDTree(end_points).query_pairs(MAX_EXTENSION_METERS, output_type="ndarray").tolist():
        (first, first_side), (second, second_side) = divmod(first_end, 2), divmod(second_end, 2)
        match = _intersect_ends(curves[first], first_side, curves[second], second_side) if first != second else None
        if match is not None:
            matches.append((*match, first, first_side, second, second_side))
    for _, first_station, second_station, first, first_side, second, second_side in sorted(matches):
        if supports[first][first_side] is None and supports[second][second_side] is None:
            supports[first][first_side] = first_station
            supports[second][second_side] = second_station
    return supports


def _align_supports(curves: list[Catenary], supports: list[list[float | None]]) -> list[list[float | None]]:
    """Move the ends at one support to their median position along the line.

    Two curves that cross at a small angle locate their support poorly, and the conductors of a line share it.
    """
    ends = [(index, side) for index, pair in enumerate(supports) for side in (0, 1) if pair[side] is not None]
    if not ends:
        return supports
    positions = np.array(
        [curves[index].compute_points(np.array([supports[index][side]]))[0, :2] for index, side in ends]
    )
    directions = np.array([curves[index].direction for index, _ in ends])
    aligned = [list(pair) for pair in supports]
    neighbor_lists = KDTree(positions).query_ball_point(positions, SUPPORT_RADIUS_METERS)
    for (index, side), position, direction, neighbors in zip(ends, positions, directions, neighbor_lists):
        alignments = directions[neighbors] @ direction
        is_same_line = np.abs(alignments) > MIN_TURN_COSINE
        bisector = np.sign(alignments[is_same_line]) @ directions[neighbors][is_same_line]  # normal to the crossarm
        offset = np.median((positions[neighbors][is_same_line] - position) @ bisector) / (direction @ bisector)
        aligned[index][side] = float(supports[index][side] + offset)
    return aligned


def _get_end_range(curve: Catenary, side: int) -> tuple[float, float, float]:
    """Return the station of the start (`side` 0) or end (1), and the least and greatest station of its support."""
    extension = min(MAX_EXTENSION_FRACTION * curve.length, MAX_EXTENSION_METERS)
    trim = min(MAX_TRIM_METERS, curve.length / 4)
    if side == 0:
        return curve.start, curve.start - extension, curve.start + trim
    return curve.end, curve.end - trim, curve.end + extension


def _intersect_ends(
    first: Catenary, first_side: int, second: Catenary, second_side: int
) -> tuple[float, float, float] | None:
    """Return a cost, and the station on each curve at which the two ends meet; None if they do not."""
    alignment = first.direction @ second.direction
    if (-alignment if first_side == second_side else alignment) < MIN_TURN_COSINE:
        return None
    first_end, first_min, first_max = _get_end_range(first, first_side)
    second_end, second_min, second_max = _get_end_range(second, second_side)
    first_stations = np.arange(first_min, first_max, SUPPORT_SEARCH_STEP_METERS)
    second_stations, residuals = second.project_points(first.compute_points(first_stations))
    misses = np.hypot(*residuals.T)
    misses[(second_stations < second_min) | (second_stations > second_max)] = np.inf
    best = int(misses.argmin())
    if misses[best] > MAX_SUPPORT_MISS_METERS:
        return None
    displacement = abs(first_stations[best] - first_end) + abs(second_stations[best] - second_end)
    return misses[best] + EXTENSION_COST * displacement, float(first_stations[best]), float(second_stations[best])
