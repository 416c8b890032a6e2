"""The arrays that the network takes for one block. Prediction, training and `explain` all assemble them here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lidarseg.features.blocks import Block, rotate_block
from lidarseg.features.neighborhood import CellNeighborhood
from lidarseg.features.values import append_value_features
from lidarseg.geometry.pyramid import Level, pad_pyramid, repeat_rows
from lidarseg.geometry.voxels import expand_voxels
from lidarseg.schema.architecture import Architecture
from lidarseg.schema.metadata import ModelMetadata


class BlockInputs(NamedTuple):
    """The arguments of `Segmenter.forward`, without the batch axis."""

    voxel_features: np.ndarray  # (voxel_count, input_count)
    levels: list[Level]
    voxel_indices: np.ndarray  # (point_count,): the voxel of this block that each point lies in
    point_features: np.ndarray  # (point_count, point_input_count)


class BlockFeatures(NamedTuple):
    """A block and some of its points, before rotation and before the values are scaled."""

    levels: list[Level]
    voxel_geometry: np.ndarray
    voxel_values: np.ndarray
    voxel_indices: np.ndarray
    point_geometry: np.ndarray
    point_values: np.ndarray

    @classmethod
    def from_block(cls, block: Block, rows: np.ndarray, voxel_indices: np.ndarray) -> "BlockFeatures":
        """`rows` are point rows, and `voxel_indices` their voxels in `block`."""
        point_geometry, point_values = block.compute_point_features(rows, voxel_indices)
        return cls(block.levels, block.geometry, block.values, voxel_indices, point_geometry, point_values)

    def pad_voxels(self, architecture: Architecture) -> "BlockFeatures":
        """Repeat the voxels of a small block up to the architecture's block size."""
        return self._replace(
            levels=pad_pyramid(self.levels, architecture.points, architecture.strides),
            voxel_geometry=repeat_rows(self.voxel_geometry, architecture.points),
            voxel_values=repeat_rows(self.voxel_values, architecture.points),
        )

    def assemble_inputs(
        self, offsets: np.ndarray, scale: np.ndarray, pairs: np.ndarray, angle: float = 0.0, mirror: bool = False
    ) -> BlockInputs:
        """Rotate by `angle` radians, and append the values; see `append_value_features` for the scaling arguments."""
        levels, point_geometry = self.levels, self.point_geometry
        if angle or mirror:
            levels, point_geometry = rotate_block(levels, point_geometry, angle, mirror)
        voxel_features = append_value_features(self.voxel_geometry, self.voxel_values, offsets, scale, pairs)
        point_features = append_value_features(point_geometry, self.point_values, offsets, scale, pairs)
        return BlockInputs(voxel_features, levels, self.voxel_indices, point_features)


def build_blocks(
    metadata: ModelMetadata, cell: CellNeighborhood, angle: float = 0.0
) -> Iterator[tuple[BlockInputs, np.ndarray]]:
    """Yield the inputs of each block of a cell, and the indices into `cell.rows` of the points that it classifies."""
    architecture, spec = metadata.architecture, metadata.inputs
    has_fixed_size = architecture.csa == "learned"  # its mix along the point axis takes a full block
    for core, block_voxel_indices in cell.partition_blocks(architecture.points, angle, has_fixed_size):
        assert cell.features
        block = Block.from_voxels(cell.features, block_voxel_indices, architecture)
        ranks, core_indices = expand_voxels(cell.starts, cell.inliers[core])
        point_indices = cell.order[ranks]
        voxel_indices = np.searchsorted(block_voxel_indices, core).astype(np.int32)[core_indices]
        features = BlockFeatures.from_block(block, cell.rows.take(point_indices, 0), voxel_indices)
        offsets = spec.compute_offsets(features.voxel_values)
        if has_fixed_size:
            features = features.pad_voxels(architecture)
        yield features.assemble_inputs(offsets, spec.scale, spec.pairs, angle), point_indices
