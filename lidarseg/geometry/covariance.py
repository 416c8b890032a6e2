"""Principal axes of many 3 x 3 covariances at once, in closed form."""

from typing import Any

import numpy as np

from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.simd import (
    FLOAT64_LANE_COUNT,
    compute_square_root,
    fill_vector,
    select_greater,
    select_max,
    select_min,
)
from lidarseg.geometry.simd_memory import load_vector, store_vector

# Rows of the covariances, and of their decomposition: the standard deviations along the axes, and the shortest axis.
XX, YY, ZZ, XY, XZ, YZ = range(6)
LENGTH, WIDTH, THICKNESS, NORMAL_X, NORMAL_Y, NORMAL_Z = range(6)
MIN_EIGENVALUE_SPREAD = 1e-9
# A least-squares polynomial for (1 - cos(2/3 arccos t)) / (1 - t) on [0, 1], highest power first. Its error is 1e-8.
TRISECTION_COEFFICIENTS = (
    -0.0004905274994, 0.002604817105, -0.006693430909, 0.01208137393,
    -0.01944011433, 0.03373127543, -0.07734894711, 0.4999999903,
)  # fmt: skip


@kernel
def apply_softsign(length: float, half_length: float) -> float:
    """Map `length` into (-1, 1), with `half_length` at 0.5: sensitive near zero, and bounded for any input."""
    return length / (abs(length) + half_length)


@kernel
def _compute_eigenvalues(xx: Any, yy: Any, zz: Any, xy: Any, xz: Any, yz: Any) -> tuple[Any, Any, Any]:
    """Return the eigenvalues, largest first, by the trigonometric solution of the cubic. All values are vectors."""
    mean = (xx + yy + zz) * (1 / 3)
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    spread = compute_square_root((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) * (1 / 6))
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    cosine = select_greater(spread, MIN_EIGENVALUE_SPREAD, determinant / (2 * spread * spread * spread), 0)
    half_angle_cosine = compute_square_root(select_min(select_max(0.5 + 0.5 * cosine, 0), 1))
    polynomial = fill_vector(0.0)
    for coefficient in TRISECTION_COEFFICIENTS:
        polynomial = polynomial * half_angle_cosine + coefficient
    third_angle_cosine = 1 - (1 - half_angle_cosine) * polynomial
    largest = mean + 2 * spread * third_angle_cosine
    smallest = mean - spread * (
        third_angle_cosine + compute_square_root(3 - 3 * third_angle_cosine * third_angle_cosine)
    )
    return largest, 3 * mean - largest - smallest, smallest


@kernel
def _compute_null_vector(xx: Any, yy: Any, zz: Any, xy: Any, xz: Any, yz: Any) -> tuple[Any, Any, Any]:
    """Return the longest cross product of two rows as a unit vector with z >= 0, or the vertical if all vanish."""
    x, y, z, longest = fill_vector(0.0), fill_vector(0.0), fill_vector(1.0), fill_vector(1e-20)
    for u, v, w in (
        (xy * yz - xz * yy, xz * xy - xx * yz, xx * yy - xy * xy),
        (xy * zz - xz * yz, xz * xz - xx * zz, xx * yz - xy * xz),
        (yy * zz - yz * yz, yz * xz - xy * zz, xy * yz - yy * xz),
    ):
        squared_length = u * u + v * v + w * w
        x, y = select_greater(squared_length, longest, u, x), select_greater(squared_length, longest, v, y)
        z, longest = select_greater(squared_length, longest, w, z), select_max(squared_length, longest)
    scale = select_greater(0, z, -1, 1) / compute_square_root(x * x + y * y + z * z)
    return x * scale, y * scale, z * scale


@kernel
def decompose_covariances(covariances: np.ndarray) -> np.ndarray:
    """Return the rows LENGTH to NORMAL_Z for the float64 rows XX to YZ. Both have shape (6, n)."""
    axes = np.empty_like(covariances)
    for first in range(0, covariances.shape[1], FLOAT64_LANE_COUNT):
        xx, yy = load_vector(covariances, (XX, first)), load_vector(covariances, (YY, first))
        zz, xy = load_vector(covariances, (ZZ, first)), load_vector(covariances, (XY, first))
        xz, yz = load_vector(covariances, (XZ, first)), load_vector(covariances, (YZ, first))
        largest, middle, smallest = _compute_eigenvalues(xx, yy, zz, xy, xz, yz)
        x, y, z = _compute_null_vector(xx - smallest, yy - smallest, zz - smallest, xy, xz, yz)
        store_vector(axes, (LENGTH, first), compute_square_root(select_max(largest, 0)))
        store_vector(axes, (WIDTH, first), compute_square_root(select_max(middle, 0)))
        store_vector(axes, (THICKNESS, first), compute_square_root(select_max(smallest, 0)))
        store_vector(axes, (NORMAL_X, first), x)
        store_vector(axes, (NORMAL_Y, first), y)
        store_vector(axes, (NORMAL_Z, first), z)
    return axes


@kernel
def compute_neighborhood_covariances(points: np.ndarray, neighbors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariances (6, n) of each row of `neighbors`, and the offsets (3, n) of their means from the first.

    The first three columns of `points` are x, y and z.
    """
    covariances, offsets = np.empty((6, len(neighbors))), np.empty((3, len(neighbors)))
    weight = 1 / neighbors.shape[1]
    for index in range(len(neighbors)):
        first = to_unsigned(neighbors[index, 0])
        sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
        for slot in range(1, neighbors.shape[1]):
            other = to_unsigned(neighbors[index, slot])
            x, y = np.float64(points[other, 0] - points[first, 0]), np.float64(points[other, 1] - points[first, 1])
            z = np.float64(points[other, 2] - points[first, 2])
            sx, sy, sz, xx, yy, zz = sx + x, sy + y, sz + z, xx + x * x, yy + y * y, zz + z * z
            xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
        sx, sy, sz = weight * sx, weight * sy, weight * sz
        offsets[0, index], offsets[1, index], offsets[2, index] = sx, sy, sz
        covariances[XX, index], covariances[YY, index] = weight * xx - sx * sx, weight * yy - sy * sy
        covariances[ZZ, index], covariances[XY, index] = weight * zz - sz * sz, weight * xy - sx * sy
        covariances[XZ, index], covariances[YZ, index] = weight * xz - sx * sz, weight * yz - sy * sz
    return covariances, offsets


def compute_neighborhood_extents(points: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the standard deviations along the principal axes, largest first, of each row of `neighbors`: (n, 3)."""
    return decompose_covariances(compute_neighborhood_covariances(points, neighbors)[0])[: THICKNESS + 1].T
