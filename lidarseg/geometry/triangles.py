"""Kernels that interpolate in Delaunay triangles. Small ones are found from nearby vertices, without a triangulation.

Vertices are rows (x, y, z), sorted into unit buckets: `starts[column * row_count + row]` is the first vertex of a
bucket. X and Y are in buckets. Every vertex and query lies at least `MAX_SEARCH_BUCKETS` inside the bucket grid.
"""

import numpy as np

from lidarseg.geometry.jit import kernel

MAX_SEARCH_BUCKETS = 4
SEARCH_RADII_BUCKETS = (1, 2, MAX_SEARCH_BUCKETS)
# An empty circle of diameter d through a vertex covers one of its 45-degree sectors out to d * cos(45 degrees).
SECTOR_RADIUS_SQUARED = MAX_SEARCH_BUCKETS**2 / 2
# Pairs of a column offset and a radius in rows. Most vertices have all their sectors after the first few.
SECTOR_SEARCH_ORDER = ((0, 1), (-1, 2), (1, 2), (-2, 2), (2, 2), (0, 3), (-1, 3), (1, 3), (-3, 2), (3, 2))
ALL_SECTORS = 0b11111111
TOLERANCE = 1e-12  # in squared buckets
MAX_PIVOT_COUNT = 100


@kernel
def interpolate_small_triangles(
    vertices: np.ndarray, starts: np.ndarray, row_count: int, x: np.ndarray, y: np.ndarray, snap_distance: float
) -> np.ndarray:
    """Interpolate Z linearly in the Delaunay triangle around each query (x, y).

    A query within `snap_distance` of a vertex takes its Z. The result is NaN only outside the convex hull, or where
    the triangle's circumcircle is wider than `MAX_SEARCH_BUCKETS`.
    """
    elevations = np.full(len(x), np.nan)
    candidates = np.empty((4, len(vertices)))  # X and Y relative to the query, their squared norm, and Z
    for query in range(len(x)):
        column, row = int(x[query]), int(y[query])
        for radius in SEARCH_RADII_BUCKETS:
            count = 0
            for neighbor_column in range(column - radius, column + radius + 1):
                bucket = neighbor_column * row_count + row
                for vertex in range(starts[bucket - radius], starts[bucket + radius + 1]):
                    dx, dy = vertices[vertex, 0] - x[query], vertices[vertex, 1] - y[query]
                    candidates[0, count], candidates[1, count] = dx, dy
                    candidates[2, count], candidates[3, count] = dx * dx + dy * dy, vertices[vertex, 2]
                    if candidates[2, count] < snap_distance * snap_distance:
                        elevations[query] = vertices[vertex, 2]
                    count += 1
            if not np.isnan(elevations[query]):
                break
            if count < 3:
                continue
            elevation, center_x, center_y, circumradius = _find_enclosing_triangle(candidates, count)
            # The circle is known to be empty only if it lies within the searched buckets.
            offset = max(abs(x[query] + center_x - column - 0.5), abs(y[query] + center_y - row - 0.5))
            if offset + circumradius <= radius + 0.5:
                elevations[query] = elevation
                break
    return elevations


@kernel
def _find_enclosing_triangle(candidates: np.ndarray, count: int) -> tuple[float, float, float, float]:
    """Return Z at the origin, and the circumcenter and circumradius of the Delaunay triangle around the origin.

    This is the simplex method on the points lifted to a paraboloid. It starts from a triangle far outside the
    candidates, and swaps in the candidate deepest inside the circumcircle, so that the origin stays enclosed.
    """
    far = 4.0 * MAX_SEARCH_BUCKETS
    ax, ay, az, bx, by, bz, cx, cy, cz = -far, -far, 0.0, far, -far, 0.0, 0.0, far, 0.0
    for _ in range(MAX_PIVOT_COUNT):
        # Barycentric weights of the origin, times twice the triangle's area.
        weight_a, weight_b, weight_c = bx * cy - by * cx, cx * ay - cy * ax, ax * by - ay * bx
        area = weight_a + weight_b + weight_c
        lift_a, lift_b, lift_c = ax * ax + ay * ay, bx * bx + by * by, cx * cx + cy * cy
        center_x = (lift_a * (by - cy) + lift_b * (cy - ay) + lift_c * (ay - by)) / (2 * area)
        center_y = (lift_a * (cx - bx) + lift_b * (ax - cx) + lift_c * (bx - ax)) / (2 * area)
        circle_power = lift_a - 2 * (ax * center_x + ay * center_y)

        deepest, lowest_power = -1, circle_power - TOLERANCE
        for index in range(count):
            power = candidates[2, index] - 2 * (candidates[0, index] * center_x + candidates[1, index] * center_y)
            if power < lowest_power:
                deepest, lowest_power = index, power
        if deepest < 0:
            break
        px, py, pz = candidates[0, deepest], candidates[1, deepest], candidates[3, deepest]
        if (px == ax and py == ay) or (px == bx and py == by) or (px == cx and py == cy):
            break  # rounding error placed a corner inside its own circle

        # The line from the new vertex through the origin leaves by the edge that stays.
        side_a, side_b, side_c = px * ay - py * ax, px * by - py * bx, px * cy - py * cx
        if side_b >= 0 and side_c < 0:
            ax, ay, az = px, py, pz
        elif side_c >= 0 and side_a < 0:
            bx, by, bz = px, py, pz
        else:
            cx, cy, cz = px, py, pz
    elevation = (weight_a * az + weight_b * bz + weight_c * cz) / area
    return elevation, center_x, center_y, np.sqrt((ax - center_x) ** 2 + (ay - center_y) ** 2)


@kernel
def find_void_boundary(vertices: np.ndarray, starts: np.ndarray, row_count: int) -> np.ndarray:
    """Return a mask that includes every corner of a triangle too wide for `interpolate_small_triangles`.

    A vertex with a near neighbor in each of eight sectors lies on no wide empty circle, and is excluded.
    """
    is_boundary = np.ones(len(vertices), np.bool_)
    for vertex in range(len(vertices)):
        x, y = vertices[vertex, 0], vertices[vertex, 1]
        occupied_sectors = 0
        for column_offset, row_radius in SECTOR_SEARCH_ORDER:
            bucket = (int(x) + column_offset) * row_count + int(y)
            for neighbor in range(starts[bucket - row_radius], starts[bucket + row_radius + 1]):
                dx, dy = vertices[neighbor, 0] - x, vertices[neighbor, 1] - y
                if 0 < dx * dx + dy * dy < SECTOR_RADIUS_SQUARED:
                    sector = int(dx > 0) | int(dy > 0) << 1 | int(abs(dx) > abs(dy)) << 2
                    occupied_sectors |= 1 << sector
            if occupied_sectors == ALL_SECTORS:
                is_boundary[vertex] = False
                break
    return is_boundary


@kernel
def interpolate_triangles(
    vertices: np.ndarray, triangles: np.ndarray, neighbors: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Interpolate Z linearly in a Delaunay triangulation at `queries`, shape (query_count, 2); NaN outside it.

    `triangles` and `neighbors` are SciPy's `simplices` and `neighbors`. Each query is located by walking from the
    previous one, which saves the matrix inversion for every triangle that SciPy's own search begins with.
    """
    elevations = np.full(len(queries), np.nan)
    weights = np.empty(3)
    triangle = 0
    for query in range(len(queries)):
        x, y = queries[query, 0], queries[query, 1]
        for _ in range(len(triangles)):
            corners = triangles[triangle]
            for corner in range(3):
                first, second = vertices[corners[(corner + 1) % 3]], vertices[corners[(corner + 2) % 3]]
                weights[corner] = (first[0] - x) * (second[1] - y) - (first[1] - y) * (second[0] - x)
            exit_corner = weights.argmin()
            if weights[exit_corner] >= -TOLERANCE:
                total = 0.0
                for corner in range(3):
                    total += weights[corner] * vertices[corners[corner], 2]
                elevations[query] = total / weights.sum()
                break
            if neighbors[triangle, exit_corner] < 0:
                break
            triangle = neighbors[triangle, exit_corner]
    return elevations
