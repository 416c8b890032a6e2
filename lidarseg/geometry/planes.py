"""Fitting planes z = intercept + slope_x * x + slope_y * y."""

import numpy as np

from lidarseg.geometry.jit import kernel

ROBUST_FIT_RIDGE = 0.05


@kernel
def fit_weighted_plane(points: np.ndarray, weights: np.ndarray, ridge: float) -> tuple[float, float, float]:
    """Return the intercept and slopes of the least-squares plane through `points` (n, 3).

    `ridge` is added to the horizontal variances, so that collinear points give no slope across their line.
    """
    n = sx = sy = sz = xx = yy = xy = xz = yz = 0.0
    for index in range(len(points)):
        x, y, z, w = points[index, 0], points[index, 1], points[index, 2], weights[index]
        n, sx, sy, sz = n + w, sx + w * x, sy + w * y, sz + w * z
        xx, yy, xy = xx + w * x * x, yy + w * y * y, xy + w * x * y
        xz, yz = xz + w * x * z, yz + w * y * z
    sx, sy, sz = sx / n, sy / n, sz / n
    xx, yy, xy = xx / n - sx * sx + ridge, yy / n - sy * sy + ridge, xy / n - sx * sy
    xz, yz = xz / n - sx * sz, yz / n - sy * sz
    determinant = xx * yy - xy * xy
    slope_x, slope_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    return sz - slope_x * sx - slope_y * sy, slope_x, slope_y


@kernel
def fit_robust_plane(points: np.ndarray, scales: tuple[float, ...]) -> tuple[float, float, float]:
    """Fit a plane to float64 `points` (n, 3) by reweighted least squares, from a level plane at their median height.

    In each step, a point whose residual equals that step's entry of `scales` gets half the weight of one on the plane.
    """
    intercept, slope_x, slope_y = np.median(points[:, 2]), 0.0, 0.0
    weights = np.empty(len(points))
    for scale in scales:
        for index in range(len(points)):
            residual = points[index, 2] - intercept - slope_x * points[index, 0] - slope_y * points[index, 1]
            weights[index] = 1 / (1 + (residual / scale) ** 4) + 1e-12
        intercept, slope_x, slope_y = fit_weighted_plane(points, weights, ROBUST_FIT_RIDGE)
    return intercept, slope_x, slope_y
