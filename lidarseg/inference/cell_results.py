"""The network's results for each cell, summarized by voxel, and joined with those of a halo."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.features.heights import HEIGHT_ABOVE_TERRAIN
from lidarseg.features.neighborhood import CellNeighborhood, VoxelizedGrid, select_halo
from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.simd import LANE_COUNT, fill_vector, find_first_equal, reduce_max
from lidarseg.geometry.simd_memory import load_vector, store_vector
from lidarseg.geometry.voxels import get_lowest_points, shift_points
from lidarseg.tiling.grid import CellKey

CONSTRAINT_HALO_VOXELS = 32
# Layers of a voxel's class summary.
MEAN_PROBABILITY, LOWEST_PROBABILITY, HAS_POINT = range(3)


@dataclass(frozen=True)
class CellPrediction:
    probabilities: StoredArray  # of the points, quantized
    # The others describe the n inlier voxels.
    lowest_points: StoredArray  # (n, 3)
    rough_heights: StoredArray  # above the morphological estimate of the terrain
    class_summary: StoredArray  # uint8, (3, n, class_count)

    @classmethod
    def from_probabilities(
        cls, cell: CellNeighborhood, probabilities: np.ndarray, store: ArrayStore
    ) -> "CellPrediction":
        lowest_points, rough_heights = np.empty((0, 3), np.float32), np.empty(0, np.float32)
        if cell.features:
            lowest_points = get_lowest_points(cell.features.voxels[: len(cell.inliers)])
            rough_heights = cell.features.floors[: len(cell.inliers), HEIGHT_ABOVE_TERRAIN].copy()
        summary = _summarize_voxels(probabilities, cell.order, cell.starts, cell.inliers)
        return cls(*map(store.store_array, (probabilities, lowest_points, rough_heights, summary)))


@dataclass(frozen=True)
class ClassifiedVoxels:
    """The inlier voxels of one cell, followed by those of its halo. Lengths are in meters."""

    xyz: np.ndarray  # each voxel's lowest point
    rough_heights: np.ndarray
    class_summary: np.ndarray
    own_count: int
    voxel_meters: float
    lacks_bands: bool  # the model reads bands, and the cell has no values in any

    @classmethod
    def from_cells(
        cls, cells: VoxelizedGrid, predictions: Mapping[CellKey, CellPrediction], key: CellKey, lacks_bands: bool
    ) -> "ClassifiedVoxels":
        own = predictions[key]
        parts = [(own.lowest_points[:], own.rough_heights[:], own.class_summary[:])]
        for neighbor_key, shift in cells.list_neighbors(key):
            neighbor = predictions[neighbor_key]
            points = neighbor.lowest_points[:]
            halo = select_halo(points, shift, CONSTRAINT_HALO_VOXELS)
            summary = neighbor.class_summary[:].take(halo, 1)
            parts.append((shift_points(points.take(halo, 0), shift), neighbor.rough_heights[:][halo], summary))
        xyz, rough_heights, class_summary = (np.concatenate(part, axis) for part, axis in zip(zip(*parts), (0, 0, 1)))
        voxel_meters = cells.grid.unit_meters
        return cls(
            xyz * voxel_meters,
            rough_heights * voxel_meters,
            class_summary,
            len(own.lowest_points),
            voxel_meters,
            lacks_bands,
        )

    def find_members(self, *class_indices: int) -> np.ndarray:
        """Return the indices of the voxels with a point whose most probable class is one of `class_indices`."""
        has_point = np.zeros(len(self.xyz), np.uint8)
        for class_index in class_indices:
            has_point |= self.class_summary[HAS_POINT, :, class_index]
        return np.flatnonzero(has_point)


@kernel
def _summarize_voxels(
    probabilities: np.ndarray, order: np.ndarray, starts: np.ndarray, voxels: np.ndarray
) -> np.ndarray:
    class_count = probabilities.shape[1]
    summary = np.zeros((3, len(voxels), class_count), np.uint8)
    means = np.empty(class_count + LANE_COUNT, np.float32)
    for index in range(len(voxels)):
        start, stop = to_unsigned(starts[voxels[index]]), to_unsigned(starts[voxels[index] + 1])
        for rank in range(start, stop):
            best_class, best_probability = 0, np.float32(-1)
            for first in range(0, class_count, LANE_COUNT):
                values = load_vector(probabilities, (order[rank], first))
                probability = reduce_max(values)
                if probability > best_probability:
                    best_class, best_probability = first + find_first_equal(values, probability), probability
            summary[HAS_POINT, index, to_unsigned(best_class)] = 1
        for first in range(0, class_count, LANE_COUNT):
            totals = fill_vector(np.float32(0))
            for rank in range(start, stop):
                totals += load_vector(probabilities, (order[rank], first))
            store_vector(means, (first,), totals / (stop - start))
        lowest = to_unsigned(order[start])
        for column in range(class_count):
            summary[MEAN_PROBABILITY, index, column] = np.int32(means[column])
            summary[LOWEST_PROBABILITY, index, column] = probabilities[lowest, column]
    return summary
