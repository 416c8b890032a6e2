"""A cloud's point records, divided into the network's blocks or into the paper's FPS-kNN samples."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.parallel import map_parallel
from lidarseg.core.progress import ProgressCallback
from lidarseg.features.neighborhood import CELL_SIZE_VOXELS, VoxelizedGrid
from lidarseg.geometry.bisection import split_to_capacity
from lidarseg.geometry.partition import generate_covering_samples
from lidarseg.geometry.voxels import X, Z, expand_voxels
from lidarseg.io.cloud import Cloud
from lidarseg.schema.features import FeatureSpec
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.tiling.grid import CellKey, Grid

MAX_SAMPLES_PER_PART = 128  # FPS runs over this many samples' worth of points at once; its time is quadratic in this
PART_CELL_METERS = 16.0  # the cells that such parts consist of
MAX_PENDING_TASKS = 2


class PointBlock(NamedTuple):
    """The point records of one block or sample."""

    records: np.ndarray
    is_core: np.ndarray  # whether each point is classified from this block, or is only context


class _GriddedCloud:
    """The valid points of a cloud in `grid`, with their records."""

    def __init__(self, cloud: Cloud, grid: Grid) -> None:
        self.cloud, self.grid = cloud, grid
        raw_dtype = np.dtype(f"V{cloud.layout.dtype.itemsize}")  # plain bytes are copied several times faster
        self._records_by_chunk: dict[int, StoredArray] = {}
        for records in cloud.iter_chunks():
            flight_lines = records["point_source_id"]
            chunk = grid.add_points(cloud.get_xyz_meters(records), [flight_lines], cloud.get_valid_mask(records))
            self._records_by_chunk[id(chunk)] = grid.store.store_array(records.view(raw_dtype).take(chunk.order[:]))
        self.keys = sorted(grid.cells)

    def read_raw_records(self, keys: Iterable[CellKey]) -> np.ndarray:
        """Return the records of the cells `keys` as plain bytes, in the order of the cells' rows."""
        pieces = (piece for key in keys for piece in self.grid.cells[key])
        return np.concatenate([self._records_by_chunk[id(chunk)][row_range] for chunk, row_range in pieces])

    def create_block(self, raw_records: np.ndarray, is_core: np.ndarray) -> PointBlock:
        return PointBlock(raw_records.view(self.cloud.layout.dtype), is_core)


def generate_network_blocks(
    cloud: Cloud,
    metadata: ModelMetadata,
    block_size: int,
    one_point_per_voxel: bool,
    store: ArrayStore,
    progress: ProgressCallback,
) -> Iterator[PointBlock]:
    """Yield the blocks that `predict` classifies with the model `metadata`.

    Args:
        block_size: The number of voxels in a block.
        one_point_per_voxel: Keep only the point nearest to each voxel's centroid, and not all of them.
    """
    gridded = _GriddedCloud(cloud, Grid(store, CELL_SIZE_VOXELS, metadata.architecture.voxel))
    cells = VoxelizedGrid(gridded.grid, replace(metadata, inputs=FeatureSpec(returns=False)), gridded.keys)
    records = gridded.grid.compute_cells(
        lambda key: _sort_records(gridded, cells, key, one_point_per_voxel), gridded.keys
    )

    def read_voxels(key: CellKey, voxel_indices: np.ndarray, is_core: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the records of some voxels of one cell, and `is_core` for each record."""
        indices = voxel_indices
        if not one_point_per_voxel:
            indices, positions = expand_voxels(cells.voxels[key].starts[:], voxel_indices)
            is_core = is_core[positions]
        first, last = int(indices.min()), int(indices.max())
        return records[key][first : last + 1].take(indices - first), is_core

    def divide_cell(key: CellKey) -> list[PointBlock]:
        cell, blocks = cells.build_neighborhood(key), []
        for core, members in cell.partition_blocks(block_size, fills_blocks=True):
            parts, start = [], 0
            for source_key, voxel_indices in [(key, cell.inliers), *cell.halo_sources]:
                selected = members[(start <= members) & (members < start + len(voxel_indices))]
                if len(selected):
                    parts.append(read_voxels(source_key, voxel_indices[selected - start], np.isin(selected, core)))
                start += len(voxel_indices)
            blocks.append(gridded.create_block(*map(np.concatenate, zip(*parts))))
        outliers = np.flatnonzero(cells.surfaces[key].outliers[:])
        if not metadata.noise:  # the model gives these points its own classes, so they are kept, in blocks of their own
            for part in np.split(outliers, range(block_size, len(outliers), block_size)) if len(outliers) else ():
                blocks.append(gridded.create_block(*read_voxels(key, part, np.ones(len(part), bool))))
        return blocks

    for done_count, blocks in enumerate(map_parallel(divide_cell, gridded.keys, MAX_PENDING_TASKS), 1):
        yield from blocks
        progress(done_count / len(gridded.keys))


def _sort_records(gridded: _GriddedCloud, cells: VoxelizedGrid, key: CellKey, one_point_per_voxel: bool) -> StoredArray:
    """Return a cell's raw records in voxel order."""
    voxels = cells.voxels[key]
    order, starts = voxels.order[:], voxels.starts[:]
    if one_point_per_voxel:
        voxel_indices = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        offsets = cells.get_rows(key)[order, X : Z + 1] - voxels.table[:][voxel_indices, X : Z + 1]
        order = order[np.lexsort((np.square(offsets).sum(axis=1), voxel_indices))[starts[:-1]]]
    return gridded.grid.store.store_array(gridded.read_raw_records([key]).take(order))


def generate_fps_knn_samples(
    cloud: Cloud, sample_size: int, store: ArrayStore, progress: ProgressCallback
) -> Iterator[PointBlock]:
    """Yield samples of `sample_size` points that cover the cloud. A point is in the core of the first that has it."""
    gridded = _GriddedCloud(cloud, Grid(store, PART_CELL_METERS))
    max_part_size = MAX_SAMPLES_PER_PART * sample_size

    def sample_cells(cell_indices: np.ndarray) -> list[PointBlock]:
        raw_records = gridded.read_raw_records(gridded.keys[index] for index in cell_indices)
        xyz = cloud.get_xyz_meters(raw_records.view(cloud.layout.dtype))
        is_covered = np.zeros(len(raw_records), bool)
        samples = []
        for part in split_to_capacity(xyz[:2], np.ones(len(raw_records)), max_part_size):  # several in a dense cell
            local_xyz = (xyz[:, part] - xyz[:, part[:1]]).T.astype(np.float32)
            for sample_indices in generate_covering_samples(local_xyz, sample_size):
                indices = part[sample_indices]
                samples.append(gridded.create_block(raw_records.take(indices), ~is_covered[indices]))
                is_covered[indices] = True
        return samples

    point_counts = np.array([gridded.grid.count_points(key) for key in gridded.keys])
    cell_groups = list(split_to_capacity(np.array(gridded.keys).T, point_counts, max_part_size))
    for done_count, samples in enumerate(map_parallel(sample_cells, cell_groups, MAX_PENDING_TASKS), 1):
        yield from samples
        progress(done_count / len(cell_groups))
