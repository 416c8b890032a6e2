"""From voxels to the blocks that the network sees. Training and prediction share this path. Lengths are in voxels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lidarseg.features.context import compute_context_features
from lidarseg.features.heights import compute_height_features
from lidarseg.features.local_geometry import compute_point_shape_features, compute_shape_features
from lidarseg.geometry.morphology import HeightRaster
from lidarseg.geometry.partition import select_smallest, split_at_medians
from lidarseg.geometry.pyramid import Level, build_pyramid
from lidarseg.geometry.voxels import POINT_VALUES, VALUES, X, Y, Z, copy_columns
from lidarseg.schema.architecture import Architecture
from lidarseg.schema.geometry_features import VOXEL_FEATURES, GeometrySpec

# Fractions of a full block: the voxels that surround each core, and the least size to which they fill a block.
CONTEXT_FRACTION, MIN_BLOCK_FRACTION = 0.12, 0.6


@dataclass(frozen=True)
class VoxelFeatures:
    """A voxel table with the features that do not depend on the division into blocks."""

    geometry: GeometrySpec
    voxels: np.ndarray
    heights: np.ndarray  # HEIGHT_FEATURES
    context: np.ndarray  # CONTEXT_FEATURES; no columns if the model uses none
    floors: np.ndarray
    x: np.ndarray  # contiguous copies of two columns of `voxels`
    y: np.ndarray

    @classmethod
    def from_voxels(
        cls, geometry: GeometrySpec, voxels: np.ndarray, near_raster: HeightRaster, far_raster: HeightRaster
    ) -> "VoxelFeatures":
        """Compute the features. The minimum rasters cover `voxels`, and about 128 and 384 voxels around them."""
        heights, floors = compute_height_features(voxels, near_raster)
        context = compute_context_features(voxels, far_raster) if geometry.uses_context_features else heights[:, :0]
        return cls(geometry, voxels, heights, context, floors, voxels[:, X].copy(), voxels[:, Y].copy())

    def select_nearest(self, center: np.ndarray, count: int, x_scale: float = 1.0) -> np.ndarray:
        """Return the ascending indices of `count` voxels in a rectangle around `center`, narrowed by `x_scale`."""
        center_x, center_y = center.astype(np.float32)
        distances = np.maximum(np.abs(self.x - center_x) * np.float32(x_scale), np.abs(self.y - center_y))
        return select_smallest(distances, count)

    def partition_blocks(
        self, target_count: int, block_size: int, angle: float = 0.0, fills_blocks: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Divide the first `target_count` voxels into equal cores, along axes rotated by `angle` radians.

        Yields the ascending voxel indices of each core, and of its block: the core and the voxels nearest to it. With
        `fills_blocks`, each block has `block_size` voxels if there are so many.
        """
        cos, sin = np.float32(np.cos(angle)), np.float32(np.sin(angle))
        x, y = cos * self.x + sin * self.y, cos * self.y - sin * self.x
        context_count = round(CONTEXT_FRACTION * block_size)
        is_one_block = len(x) <= block_size
        core_count = 1 if is_one_block else math.ceil(target_count / (block_size - context_count))
        min_size = block_size if fills_blocks or is_one_block else round(MIN_BLOCK_FRACTION * block_size)
        for core in split_at_medians(x, y, np.arange(target_count), core_count):
            x_distances, y_distances = (np.maximum(axis[core].min() - axis, axis - axis[core].max()) for axis in (x, y))
            distances = np.maximum(x_distances, y_distances)
            distances[core] = -np.inf
            yield core, select_smallest(distances, max(len(core) + context_count, min_size))


@dataclass(frozen=True)
class Block:
    """The voxels that go through the network together."""

    voxels: np.ndarray
    floors: np.ndarray
    planes: np.ndarray
    geometry: np.ndarray  # the model's geometric features, shape (voxel_count, feature_count)
    levels: list[Level]

    @classmethod
    def from_voxels(cls, features: VoxelFeatures, voxel_indices: np.ndarray, architecture: Architecture) -> "Block":
        voxels = features.voxels.take(voxel_indices, 0)
        xyz = copy_columns(voxels, X, Z + 1)
        xyz -= xyz[len(xyz) // 2].copy()
        level_sizes = [(stage.stride, max(stage.k)) for stage in architecture.stages]
        levels = build_pyramid(xyz, architecture.stem_k, level_sizes, architecture.sampling == "fps")
        shapes, planes = compute_shape_features(voxels, levels[0].neighbors)
        groups = features.heights.take(voxel_indices, 0), shapes, features.context.take(voxel_indices, 0)
        geometry = np.concatenate(groups, 1)
        names = features.geometry.voxel_features
        if names != VOXEL_FEATURES[: geometry.shape[1]]:
            geometry = geometry.take([VOXEL_FEATURES.index(name) for name in names], 1)
        return cls(voxels, features.floors.take(voxel_indices, 0), planes, geometry, levels)

    @property
    def values(self) -> np.ndarray:
        return copy_columns(self.voxels, VALUES, self.voxels.shape[1])

    def compute_point_features(self, rows: np.ndarray, voxel_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the geometric features and the values of point `rows`, which lie in this block's `voxel_indices`."""
        geometry = compute_point_shape_features(rows, voxel_indices, self.voxels, self.planes, self.floors)
        return geometry, copy_columns(rows, POINT_VALUES, rows.shape[1])


def rotate_block(
    levels: list[Level], point_geometry: np.ndarray, angle: float, mirror: bool = False
) -> tuple[list[Level], np.ndarray]:
    """Rotate a block's levels and its points' x and y offsets about the vertical. No other feature has a direction."""
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], np.float32)
    if mirror:
        rotation[0] *= -1
    point_geometry = point_geometry.copy()
    point_geometry[:, :2] = point_geometry[:, :2] @ rotation[:2, :2]
    return [level._replace(xyz=level.xyz @ rotation) for level in levels], point_geometry
