"""From an object's points to a network's inputs. Training and prediction share this path."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.geometry.covariance import compute_neighborhood_covariances, decompose_covariances
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.geometry.pyramid import Level, build_pyramid, pad_pyramid, repeat_rows
from lidarseg.geometry.sampling import sample_farthest_points
from lidarseg.schema.architecture import Architecture
from lidarseg.shapes.shape import Shape

SHAPE_FEATURE_WIDTHS = {"normals": 6, "shape": 4, "size": 3}  # the columns that each feature adds to x, y and z
NORMAL_NEIGHBOR_COUNT = 12
MIN_DISTINCT_POINTS = 4
FPS_OVERSAMPLING = 8  # before farthest point sampling, objects are thinned at random to this many times its count
TRANSLATION_SIGMA = 0.02  # in radii
HIDE_SIZE_PROBABILITY = 0.5  # so that a model also classifies objects of unknown size
Y_UP_TO_Z_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]], np.float64)
NORMAL_PRODUCT_INDICES = np.triu_indices(3)

# The columns of a point's surface description. Width and thickness are relative to the neighborhood's length.
NORMAL_X, NORMAL_Y, NORMAL_Z, WIDTH, THICKNESS = range(5)


def _describe_surfaces(xyz: np.ndarray, neighbor_indices: np.ndarray) -> np.ndarray:
    """Return each point's surface description, from the covariance of its neighbors."""
    covariances, _ = compute_neighborhood_covariances(xyz, neighbor_indices)
    length, width, thickness, *normal = decompose_covariances(covariances / (covariances[:3].sum(0) + 1e-30))
    length = np.sqrt(length**2 + 1e-9)
    return np.stack([*normal, width / length, thickness / length], 1, dtype=np.float32)


@dataclass(frozen=True)
class NormalizedShape:
    """An object's distinct points in the unit sphere, with z up. It is invariant to their order and to duplicates."""

    xyz: np.ndarray
    surfaces: np.ndarray
    parts: np.ndarray | None
    radius_meters: float | None
    center: np.ndarray  # with `matrix`, the transform from the file's coordinates
    matrix: np.ndarray
    fingerprint: int

    @classmethod
    def from_points(
        cls, shape: Shape, xyz: np.ndarray, parts: np.ndarray | None, max_count: int, random_count: int | None = None
    ) -> "NormalizedShape":
        """Keep at most `max_count` evenly spread points of `xyz`, (point_count, 3), and their `parts`.

        With `random_count`, all but that many points are first dropped at random.
        """
        indices = np.lexsort(xyz.T[::-1])
        is_distinct = np.append(True, np.diff(xyz[indices], axis=0).any(axis=1))
        indices = indices[is_distinct]
        if len(indices) < MIN_DISTINCT_POINTS:
            raise FileError(shape.name, f"has fewer than {MIN_DISTINCT_POINTS} distinct points")
        canonical_xyz = xyz[indices] + 0.0  # turns -0.0 into 0.0
        fingerprint = int.from_bytes(hashlib.sha256(canonical_xyz).digest()[:7])

        random_count = random_count or FPS_OVERSAMPLING * max_count
        if len(indices) > random_count:
            indices = indices[np.sort(np.random.default_rng(0).choice(len(indices), random_count, replace=False))]
        center = xyz[indices].mean(axis=0)
        radius = float(np.linalg.norm(xyz[indices] - center, axis=1).max())
        matrix = (Y_UP_TO_Z_UP if shape.y_up else np.eye(3)) / radius
        points = ((xyz[indices] - center) @ matrix).astype(np.float32)
        if len(points) > max_count:
            sampled_indices = np.sort(sample_farthest_points(points, max_count))
            points, indices = points[sampled_indices], indices[sampled_indices]

        neighbor_indices, _ = find_nearest_neighbors(points, points, NORMAL_NEIGHBOR_COUNT, np.inf)
        surfaces = _describe_surfaces(points, neighbor_indices).astype(np.float16)
        sampled_parts = None if parts is None else parts[indices].astype(np.uint8)
        radius_meters = radius * shape.unit_meters if shape.unit_meters else None
        return cls(points, surfaces, sampled_parts, radius_meters, center, matrix, fingerprint)

    def normalize_points(self, xyz: np.ndarray) -> np.ndarray:
        """Transform `xyz`, (point_count, 3), from the file's coordinates into the unit sphere."""
        return ((xyz - self.center) @ self.matrix).astype(np.float32)


@dataclass(frozen=True)
class ShapeAugmentation:
    rotate: bool  # about the vertical, and mirror
    max_stretch: float  # the fraction by which each axis may grow or shrink
    jitter_sigma: float  # in radii

    def transform_points(
        self, xyz: np.ndarray, normals: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `xyz` and its unit `normals`, both (point_count, 3), after a random transform."""
        matrix = np.diag((1 + self.max_stretch) ** rng.uniform(-1, 1, 3))
        if self.rotate:
            angle, mirror_sign = rng.uniform(0, 2 * np.pi), rng.choice((-1, 1))
            cos, sin = np.cos(angle), np.sin(angle)
            matrix = matrix @ [[mirror_sign * cos, mirror_sign * sin, 0], [-sin, cos, 0], [0, 0, 1]]
        xyz = xyz @ matrix + rng.normal(0, self.jitter_sigma, xyz.shape) + rng.normal(0, TRANSLATION_SIGMA, 3)
        normals = normals @ np.linalg.inv(matrix).T
        return xyz.astype(np.float32), normals / np.linalg.norm(normals, axis=1, keepdims=True)


@dataclass(frozen=True)
class ShapeView:
    """A network's inputs for one sample of an object's points."""

    point_indices: np.ndarray  # in the `NormalizedShape`
    features: np.ndarray  # (point_count, feature_count)
    levels: list[Level]

    @classmethod
    def from_shape(
        cls,
        shape: NormalizedShape,
        architecture: Architecture,
        feature_names: Sequence[str],
        rng: np.random.Generator,
        augmentation: ShapeAugmentation | None = None,
    ) -> "ShapeView":
        """Sample a random half of the points evenly, so that views of one object differ."""
        count = min(architecture.points, len(shape.xyz))
        candidate_indices = rng.permutation(len(shape.xyz))[: max(count, len(shape.xyz) // 2)]
        indices = candidate_indices[sample_farthest_points(shape.xyz[candidate_indices], count)]
        xyz, surfaces = shape.xyz[indices], shape.surfaces[indices].astype(np.float32)
        normals, radius_meters = surfaces[:, :WIDTH], shape.radius_meters
        if augmentation:
            xyz, normals = augmentation.transform_points(xyz, normals, rng)
            if rng.random() >= 1 - HIDE_SIZE_PROBABILITY:
                radius_meters = None
        features = _build_features(xyz, normals, surfaces[:, WIDTH:], radius_meters, feature_names)

        scaled_xyz = xyz * np.float32(architecture.points**0.5 / 2)  # neighbors are about 1 apart, as voxels are
        stages = [(stage.stride, max(stage.k)) for stage in architecture.stages]
        levels = build_pyramid(scaled_xyz, architecture.stem_k, stages, architecture.sampling == "fps")
        needs_fixed_size = augmentation or architecture.csa == "learned"  # for batching, or for CSA's learned mix
        if count < architecture.points and needs_fixed_size:
            levels = pad_pyramid(levels, architecture.points, architecture.strides)
            indices, features = repeat_rows(indices, architecture.points), repeat_rows(features, architecture.points)
        return cls(indices, features, levels)


def _build_features(
    xyz: np.ndarray,
    normals: np.ndarray,
    proportions: np.ndarray,
    radius_meters: float | None,
    feature_names: Sequence[str],
) -> np.ndarray:
    """Return the columns of SHAPE_FEATURE_WIDTHS that `feature_names` select. Factors of 2 give them unit scale."""
    columns = [2 * xyz]
    if "normals" in feature_names:  # products of components, since an estimated normal has no sign
        first_indices, second_indices = NORMAL_PRODUCT_INDICES
        columns.append(2 * normals[:, first_indices] * normals[:, second_indices])
    if "shape" in feature_names:
        axis_distances = np.hypot(xyz[:, :1], xyz[:, 1:2])
        heights = xyz[:, 2:] - xyz[:, 2].min()
        columns += [2 * proportions, 2 * axis_distances, heights]
    if "size" in feature_names:
        size_features = [0.0, 0.0, 0.0]  # whether the size is known, and the logarithms of the radius and the height
        if radius_meters:
            height_meters = radius_meters * np.ptp(xyz[:, 2])
            size_features = [1.0, np.log(radius_meters), np.log(height_meters + 0.01)]
        columns.append(np.broadcast_to(size_features, (len(xyz), len(size_features))))
    return np.concatenate(columns, axis=1, dtype=np.float32)
