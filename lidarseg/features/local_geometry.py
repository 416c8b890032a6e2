"""Covariance features of voxels, and the position of each point in its voxel. Lengths are in voxels."""

import numpy as np

from lidarseg.features.heights import HEIGHT_ABOVE_FLOOR, SLOPE_X, SLOPE_Y
from lidarseg.geometry.covariance import (
    LENGTH,
    NORMAL_X,
    NORMAL_Z,
    THICKNESS,
    WIDTH,
    ZZ,
    apply_softsign,
    compute_neighborhood_covariances,
    decompose_covariances,
)
from lidarseg.geometry.jit import kernel
from lidarseg.geometry.simd import LANE_COUNT, fill_vector
from lidarseg.geometry.simd_memory import load_vector, store_vector
from lidarseg.geometry.voxels import COUNT, COVARIANCE, LOW_Z, TOP, X, Y, Z
from lidarseg.schema.geometry_features import POINT_FEATURES, SHAPE_FEATURES

SHAPE_FEATURE_COUNT, POINT_FEATURE_COUNT = len(SHAPE_FEATURES), len(POINT_FEATURES)
MIN_PLANE_POINTS = 4
# A plane is its unit normal and the signed distance of the voxel's centroid from it. Each voxel has two.
VOXEL_PLANE, NEIGHBORHOOD_PLANE = 0, 1
CENTROID_DISTANCE = 3
FIRST_NEIGHBORHOOD_FEATURE = SHAPE_FEATURES.index("neighborhood_thickness")


def compute_shape_features(voxels: np.ndarray, neighbors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return SHAPE_FEATURES (voxel_count, 15) and planes (voxel_count, 2, 4), given each voxel's `neighbors`."""
    features = np.empty((len(voxels), SHAPE_FEATURE_COUNT), np.float32)
    planes = np.zeros((len(voxels), 2, 4), np.float32)
    _describe_voxels(voxels, features, planes)
    _describe_neighborhoods(voxels, neighbors, features, planes)
    return features, planes


@kernel
def _describe_voxels(voxels: np.ndarray, features: np.ndarray, planes: np.ndarray) -> None:
    """Fill in the `voxel_*` features, and the planes of the voxels' own points."""
    planar_voxels, planar_count = np.empty(len(voxels) + 1, np.uint32), 0
    for voxel in range(len(voxels)):
        features[voxel, 0] = np.log(voxels[voxel, COUNT]) / 3
        features[voxel, 1] = min(voxels[voxel, TOP] - voxels[voxel, LOW_Z], 1)
        for column in range(2, FIRST_NEIGHBORHOOD_FEATURE):
            features[voxel, column] = 0
        planar_voxels[planar_count] = voxel
        planar_count += voxels[voxel, COUNT] >= MIN_PLANE_POINTS
    covariances = np.empty((6, planar_count))
    for index in range(planar_count):
        for row in range(6):
            covariances[row, index] = voxels[planar_voxels[index], COVARIANCE + row]
    axes = decompose_covariances(covariances)
    for index in range(planar_count):
        planar = planar_voxels[index]
        features[planar, 2], features[planar, 3] = 1, apply_softsign(axes[THICKNESS, index], 0.04)
        features[planar, 4], features[planar, 5] = 3 * axes[WIDTH, index], 3 * axes[LENGTH, index]
        features[planar, 6] = axes[NORMAL_Z, index]
        for axis in range(3):
            planes[planar, VOXEL_PLANE, axis] = axes[NORMAL_X + axis, index]


@kernel
def _describe_neighborhoods(
    voxels: np.ndarray, neighbors: np.ndarray, features: np.ndarray, planes: np.ndarray
) -> None:
    """Fill in the `neighborhood_*` features and planes. Each voxel's own covariance adds to that of the centroids."""
    covariances, offsets = compute_neighborhood_covariances(voxels, neighbors)
    means, mean_counts = np.empty(LANE_COUNT, np.float32), np.empty(len(voxels), np.float32)
    for voxel in range(len(voxels)):
        totals = fill_vector(np.float32(0))
        for slot in range(neighbors.shape[1]):
            totals += load_vector(voxels, (neighbors[voxel, slot], 0))
        store_vector(means, (0,), totals * (1 / neighbors.shape[1]))
        mean_counts[voxel] = means[COUNT]
        for row in range(6):
            covariances[row, voxel] += means[COVARIANCE + row]
    axes, first = decompose_covariances(covariances), FIRST_NEIGHBORHOOD_FEATURE
    for voxel in range(len(voxels)):
        distance, length = 0.0, max(axes[LENGTH, voxel], 1e-4)
        for axis in range(3):
            planes[voxel, NEIGHBORHOOD_PLANE, axis] = axes[NORMAL_X + axis, voxel]
            distance -= axes[NORMAL_X + axis, voxel] * offsets[axis, voxel]
        planes[voxel, NEIGHBORHOOD_PLANE, CENTROID_DISTANCE] = distance
        features[voxel, first] = apply_softsign(axes[THICKNESS, voxel], 0.08)
        features[voxel, first + 1] = axes[WIDTH, voxel] / length
        features[voxel, first + 2] = axes[THICKNESS, voxel] / length
        features[voxel, first + 3] = apply_softsign(length, 1.0)
        features[voxel, first + 4] = axes[NORMAL_Z, voxel]
        features[voxel, first + 5] = np.sqrt(max(covariances[ZZ, voxel], 0.0)) / length
        features[voxel, first + 6] = apply_softsign(distance, 0.1)
        features[voxel, first + 7] = voxels[voxel, COUNT] / (voxels[voxel, COUNT] + mean_counts[voxel])


@kernel
def compute_point_shape_features(
    points: np.ndarray, voxel_indices: np.ndarray, voxels: np.ndarray, planes: np.ndarray, floors: np.ndarray
) -> np.ndarray:
    """Return POINT_FEATURES (point_count, 9), which distinguish the points of one voxel."""
    features = np.empty((len(points), POINT_FEATURE_COUNT), np.float32)
    for point in range(len(points)):
        voxel, row = voxel_indices[point], features[point]
        x, y = points[point, X] - voxels[voxel, X], points[point, Y] - voxels[voxel, Y]
        z = min(max(points[point, Z] - voxels[voxel, Z], np.float32(-1)), np.float32(1))
        above_floor = floors[voxel, HEIGHT_ABOVE_FLOOR] + z - floors[voxel, SLOPE_X] * x - floors[voxel, SLOPE_Y] * y
        above_bottom, below_top = points[point, Z] - voxels[voxel, LOW_Z], voxels[voxel, TOP] - points[point, Z]
        row[0], row[1], row[2] = 2 * x, 2 * y, 2 * z
        row[3], row[4] = apply_softsign(above_bottom, 0.2), apply_softsign(below_top, 0.2)
        row[5], row[6] = 2 * apply_softsign(above_floor, 0.15), apply_softsign(above_floor, 1.0)
        for scale in (VOXEL_PLANE, NEIGHBORHOOD_PLANE):
            plane = planes[voxel, scale]
            distance = plane[X] * x + plane[Y] * y + plane[Z] * z + plane[CENTROID_DISTANCE]
            row[7 + scale] = apply_softsign(distance, 0.1)
    return features
