"""Straightening of a traced building outline. Lengths are in meters.

Each ring is divided into straight walls by dynamic programming, which minimizes the squared distance from the outline
plus a cost for each wall. A wall along a dominant direction costs less than an oblique one, so a wall is aligned only
where the outline supports that.
"""

from dataclasses import dataclass

import numpy as np
import shapely

from lidarseg.geometry.jit import kernel

SAMPLE_SPACING_METERS = 0.25
MAX_WALL_SAMPLES = 1200  # bounds the quadratic search; collinear walls are joined afterward
MIN_WALL_SAMPLES = 3
OBLIQUE_COST_FACTOR = 2.2
# The cost of a wall, in m3, is that of an offset of one `tolerance` over this length.
WALL_COST_LENGTH_METERS = 3.0
MAX_RELATIVE_TOLERANCE = 0.08  # of the square root of a ring's area, so that a small ring keeps its corners
DIRECTION_BANDWIDTH_RADIANS = np.radians(6)
MAX_CORNER_DISTANCE_FACTOR = 5.0  # tolerances from the outline within which two walls may be extended to meet
MAX_ACUTE_CORNER_DISTANCE_FACTOR = 2.0  # an acute corner would become a spike
MAX_ACUTE_SINE = 0.95
MIN_CORNER_SINE = 0.15
MIN_OUTLINE_IOU = 0.75
COLLINEAR_TOLERANCE_METERS = 0.1


@dataclass(frozen=True)
class _Wall:
    center: np.ndarray
    direction: np.ndarray  # a unit vector
    last_sample: np.ndarray
    sample_count: int

    def project_point(self, point: np.ndarray) -> np.ndarray:
        return self.center + self.direction * ((point - self.center) @ self.direction)


def regularize_outline(outline: shapely.Polygon, tolerance: float) -> shapely.Polygon:
    """Return a valid polygon with straight walls that follows `outline`, whose noise is about `tolerance` meters."""
    origin = np.array(outline.bounds[:2])
    rings = [outline.exterior, *outline.interiors]
    samples = [_sample_ring(ring) - origin for ring in rings]
    tolerances = [min(tolerance, MAX_RELATIVE_TOLERANCE * np.sqrt(shapely.Polygon(ring).area)) for ring in rings]
    angle = _find_dominant_angle(_fit_walls(samples[0], tolerances[0], oblique_cost_factor=1.0, allow_aligned=False))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])

    polygons = []
    for ring, ring_samples, ring_tolerance in zip(rings, samples, tolerances):
        walls = _fit_walls(ring_samples @ rotation, ring_tolerance, OBLIQUE_COST_FACTOR, allow_aligned=True)
        corners = _intersect_walls(walls, ring_tolerance) @ rotation.T + origin
        traced = shapely.Polygon(ring)
        straightened = get_largest_polygon(shapely.make_valid(shapely.Polygon(corners if len(corners) > 2 else None)))
        if straightened.intersection(traced).area < MIN_OUTLINE_IOU * straightened.union(traced).area:
            straightened = traced.simplify(ring_tolerance)
        polygons.append(shapely.Polygon(straightened.exterior).simplify(COLLINEAR_TOLERANCE_METERS))
    return get_largest_polygon(polygons[0].difference(shapely.union_all(polygons[1:])))


def get_largest_polygon(geometry: shapely.Geometry) -> shapely.Polygon:
    """Return the largest polygon in any geometry, or an empty polygon."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    polygons = [part for part in parts if isinstance(part, shapely.Polygon)]
    return max(polygons, key=lambda polygon: polygon.area, default=shapely.Polygon())


def _sample_ring(ring: shapely.LinearRing) -> np.ndarray:
    """Return evenly spaced points, shape (n, 2), starting at the one farthest from their mean, which is a corner."""
    vertices = shapely.get_coordinates(ring.normalize().simplify(0))
    distances = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(vertices, axis=0).T))])
    positions = np.arange(SAMPLE_SPACING_METERS / 2, distances[-1], SAMPLE_SPACING_METERS)
    samples = np.column_stack([np.interp(positions, distances, values) for values in vertices.T])
    return np.roll(samples, -int(np.hypot(*(samples - samples.mean(axis=0)).T).argmax()), axis=0)


def _fit_walls(samples: np.ndarray, tolerance: float, oblique_cost_factor: float, allow_aligned: bool) -> list[_Wall]:
    wall_cost = tolerance**2 * WALL_COST_LENGTH_METERS / SAMPLE_SPACING_METERS
    aligned_cost = wall_cost if allow_aligned else np.inf
    previous_breaks, angles = _partition_samples(samples, aligned_cost, oblique_cost_factor * wall_cost)
    walls = []
    stop = len(samples)
    while stop > 0:
        start = previous_breaks[stop]
        direction = np.array([np.cos(angles[stop]), np.sin(angles[stop])])
        walls.append(_Wall(samples[start:stop].mean(axis=0), direction, samples[stop - 1], stop - start))
        stop = start
    return walls[::-1]


@kernel
def _partition_samples(samples: np.ndarray, aligned_cost: float, oblique_cost: float) -> tuple[np.ndarray, np.ndarray]:
    """For each prefix length, return where the last wall of its cheapest partition starts, and that wall's angle."""
    sample_count = len(samples)
    costs = np.full(sample_count + 1, np.inf)
    costs[0] = 0.0
    previous_breaks = np.zeros(sample_count + 1, np.int64)
    angles = np.zeros(sample_count + 1)
    for stop in range(1, sample_count + 1):
        sum_x = sum_y = sum_xx = sum_yy = sum_xy = 0.0
        for start in range(stop - 1, max(stop - MAX_WALL_SAMPLES, 0) - 1, -1):
            x, y = samples[start, 0] - samples[stop - 1, 0], samples[start, 1] - samples[stop - 1, 1]
            sum_x += x
            sum_y += y
            sum_xx += x * x
            sum_yy += y * y
            sum_xy += x * y
            count = stop - start
            if count < MIN_WALL_SAMPLES:
                continue
            scatter_x = sum_xx - sum_x * sum_x / count
            scatter_y = sum_yy - sum_y * sum_y / count
            scatter_xy = sum_xy - sum_x * sum_y / count
            oblique_error = (scatter_x + scatter_y) / 2 - np.sqrt(((scatter_x - scatter_y) / 2) ** 2 + scatter_xy**2)
            oblique_total = costs[start] + oblique_error + oblique_cost
            aligned_total = costs[start] + min(scatter_x, scatter_y) + aligned_cost
            if min(aligned_total, oblique_total) < costs[stop]:
                costs[stop] = min(aligned_total, oblique_total)
                previous_breaks[stop] = start
                if oblique_total < aligned_total:
                    angles[stop] = np.arctan2(2 * scatter_xy, scatter_x - scatter_y) / 2
                else:
                    angles[stop] = 0.0 if scatter_x > scatter_y else np.pi / 2
    return previous_breaks, angles


def _find_dominant_angle(walls: list[_Wall]) -> float:
    """Return the mode, modulo 90 degrees, of the walls' angles. Long walls weigh more, being measured better."""
    angles = np.array([np.arctan2(wall.direction[1], wall.direction[0]) for wall in walls])
    lengths = np.array([wall.sample_count for wall in walls], float)
    differences = (angles[None, :] - angles[:, None] + np.pi / 4) % (np.pi / 2) - np.pi / 4
    similarities = np.exp(-((differences / DIRECTION_BANDWIDTH_RADIANS) ** 2) / 2)
    best = int((similarities @ lengths).argmax())
    return float(angles[best] + np.average(differences[best], weights=similarities[best] * lengths**2))


def _intersect_walls(walls: list[_Wall], tolerance: float) -> np.ndarray:
    """Return the corners, shape (n, 2). Consecutive walls that do not meet near the outline get a connecting edge."""
    corners = []
    for wall, next_wall in zip(walls, [*walls[1:], walls[0]]):
        sine = _compute_cross_product(wall.direction, next_wall.direction)
        if abs(sine) > MIN_CORNER_SINE:
            distance = _compute_cross_product(next_wall.center - wall.center, next_wall.direction) / sine
            corner = wall.center + distance * wall.direction
            is_acute = abs(sine) < MAX_ACUTE_SINE and (wall.center - corner) @ (next_wall.center - corner) > 0
            factor = MAX_ACUTE_CORNER_DISTANCE_FACTOR if is_acute else MAX_CORNER_DISTANCE_FACTOR
            if np.hypot(*(corner - wall.last_sample)) < factor * tolerance:
                corners.append(corner)
                continue
        step = [wall.project_point(wall.last_sample), next_wall.project_point(wall.last_sample)]
        is_negligible = np.hypot(*(step[0] - step[1])) < tolerance
        corners.extend([np.mean(step, axis=0)] if is_negligible else step)
    return np.array(corners)


def _compute_cross_product(first: np.ndarray, second: np.ndarray) -> float:
    return float(first[0] * second[1] - first[1] * second[0])
