"""Cutting a window of points into labeled blocks, with the features of prediction. Lengths are in voxels."""

from typing import NamedTuple

import numpy as np

from lidarseg.features.block_inputs import BlockFeatures
from lidarseg.features.blocks import Block, VoxelFeatures
from lidarseg.features.heights import COARSE_PIXEL_VOXELS, HEIGHT_ABOVE_TERRAIN
from lidarseg.features.neighborhood import CELL_SIZE_PIXELS
from lidarseg.features.noise import INLIER, detect_outliers
from lidarseg.geometry.morphology import HeightRaster, rasterize_minimum
from lidarseg.geometry.voxels import LABEL, X, Y, expand_voxels, get_lowest_points, voxelize_points
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.windows import UNLABELED

POINTS_PER_SAMPLE = 4096
CENTER_JITTER_VOXELS = 12
MAX_LOG_ASPECT_RATIO = 0.4
NEAR_RADIUS_PIXELS = 3 * CELL_SIZE_PIXELS // 2  # as in prediction, where the height features see 3 x 3 cells


class TrainingSample(NamedTuple):
    """A block of full size with POINTS_PER_SAMPLE of its points. Those after `point_count` repeat earlier ones."""

    features: BlockFeatures
    labels: np.ndarray  # indices of label sets, or UNLABELED
    heights: np.ndarray  # of the points above the estimated terrain
    point_count: int


class VoxelizedWindow:
    """The voxels and features of a window. `rows` and `context` (n, 3) are modified.

    With `includes_unlabeled`, its samples have UNLABELED points too, for a teacher to supply their targets.
    """

    def __init__(
        self, rows: np.ndarray, context: np.ndarray, metadata: ModelMetadata, includes_unlabeled: bool = False
    ) -> None:
        self.rows, self.architecture, self.includes_unlabeled = rows, metadata.architecture, includes_unlabeled
        corner = np.floor([rows[:, X].min(), rows[:, Y].min()]).astype(np.float32)
        self.center = -corner
        for points in (rows, context):
            points[:, X] -= corner[0]
            points[:, Y] -= corner[1]
        width = int(max(rows[:, X].max(), rows[:, Y].max())) + 1
        voxels, self.order, self.starts = voxelize_points(rows, width, metadata.geometry.adaptive_layers)
        lowest_points = get_lowest_points(voxels)
        self.inliers = np.flatnonzero(detect_outliers(lowest_points) == INLIER)
        surface_points = np.concatenate([lowest_points.take(self.inliers, 0), context])
        heights, _, origin = rasterize_minimum(surface_points, float(COARSE_PIXEL_VOXELS))
        far_raster = HeightRaster(heights, origin)
        middle = width // (2 * COARSE_PIXEL_VOXELS)
        radius = max(NEAR_RADIUS_PIXELS, middle + 2)
        near_raster = far_raster.crop_window((middle - radius, middle - radius), (middle + radius, middle + radius))
        self.features = VoxelFeatures.from_voxels(
            metadata.geometry, voxels.take(self.inliers, 0), near_raster, far_raster
        )

    def draw_samples(self, max_count: int, label_weights: np.ndarray, rng: np.random.Generator) -> list[TrainingSample]:
        """Cut up to `max_count` blocks around voxels that are drawn by the `label_weights` of their label sets."""
        labels = self.rows[self.order[self.starts[self.inliers]], LABEL].astype(int)
        weights = np.where(labels >= 0, label_weights[labels.clip(0)], 0)
        if not weights.any():
            return []
        count = min(max_count, 1 + len(self.inliers) // self.architecture.points)
        drawn = rng.choice(len(weights), count, p=weights / weights.sum())
        centers = np.c_[self.features.x[drawn], self.features.y[drawn]]
        centers = centers + rng.uniform(-CENTER_JITTER_VOXELS, CENTER_JITTER_VOXELS, centers.shape)
        return [sample for center in centers if (sample := self.cut_sample(center, rng))]

    def cut_sample(self, center: np.ndarray, rng: np.random.Generator) -> TrainingSample | None:
        """Cut the block around `center`, or return None if it has no point to learn from."""
        aspect_ratio = np.exp(rng.uniform(-MAX_LOG_ASPECT_RATIO, MAX_LOG_ASPECT_RATIO))
        block_voxel_indices = self.features.select_nearest(center, self.architecture.points, aspect_ratio)
        ranks, voxel_indices = expand_voxels(self.starts, self.inliers[block_voxel_indices])
        point_indices = self.order[ranks]
        selected = self._select_points(self.rows[point_indices, LABEL], rng)
        point_count = len(selected)
        if not point_count:
            return None
        selected = np.resize(selected, POINTS_PER_SAMPLE)
        rows, voxel_indices = self.rows.take(point_indices[selected], 0), voxel_indices[selected]
        block = Block.from_voxels(self.features, block_voxel_indices, self.architecture)
        features = BlockFeatures.from_block(block, rows, voxel_indices).pad_voxels(self.architecture)
        heights = block.floors[voxel_indices, HEIGHT_ABOVE_TERRAIN]
        return TrainingSample(features, rows[:, LABEL].astype(np.int64), heights, point_count)

    def _select_points(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return up to POINTS_PER_SAMPLE distinct indices into `labels`. Sparse labels get up to half of them."""
        labeled = np.flatnonzero(labels >= 0)
        unlabeled = np.flatnonzero(labels == UNLABELED) if self.includes_unlabeled else labeled[:0]
        unlabeled_count = round(POINTS_PER_SAMPLE * len(unlabeled) / max(len(labeled) + len(unlabeled), 1))
        labeled_count = min(len(labeled), max(POINTS_PER_SAMPLE - unlabeled_count, POINTS_PER_SAMPLE // 2))
        selected = rng.choice(labeled, labeled_count, replace=False)
        if unlabeled_count := min(len(unlabeled), POINTS_PER_SAMPLE - labeled_count):
            selected = np.concatenate([selected, rng.choice(unlabeled, unlabeled_count, replace=False)])
        return np.sort(selected)
