"""Bounding boxes. NumPy's reductions are slow along the long axis of an array with three columns."""

import numpy as np

from lidarseg.geometry.jit import kernel

Corner = tuple[float, float, float]


@kernel
def compute_bounds(points: np.ndarray) -> tuple[Corner, Corner]:
    """Return the minima and the maxima of x, y and z of `points` (n, 3), which must not be empty."""
    min_x = max_x = points[0, 0]
    min_y = max_y = points[0, 1]
    min_z = max_z = points[0, 2]
    for point in range(len(points)):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        min_x, min_y, min_z = x if x < min_x else min_x, y if y < min_y else min_y, z if z < min_z else min_z
        max_x, max_y, max_z = x if x > max_x else max_x, y if y > max_y else max_y, z if z > max_z else max_z
    return (min_x, min_y, min_z), (max_x, max_y, max_z)


@kernel
def list_points_near_box(points: np.ndarray, box: tuple[Corner, Corner], distance: float) -> np.ndarray:
    """Return the indices of the `points` (n, 3) that are within `distance` of `box` along each axis."""
    indices, count = np.empty(len(points) + 1, np.int64), 0
    lower, upper = box
    for point in range(len(points)):
        is_near = True
        for axis in range(3):
            is_near &= (lower[axis] - distance <= points[point, axis]) & (points[point, axis] <= upper[axis] + distance)
        indices[count] = point
        count += is_near
    return indices[:count]
