"""Distribute points over the nodes of a COPC octree, in bounded memory.

A node keeps one point from each occupied cell of a regular grid over its cube, and passes the rest to its children.
Each input chunk is sorted by Morton code and stored as a run, so that the points of any cube are one slice of each
run. Cubes are subdivided until their points fit in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.io.las.layout import LasLayout

MAX_LEVEL = 21  # the bits of each axis in a Morton code
SAMPLING_LEVELS = 7  # a node's sampling grid has 2**7 cells on each axis
MAX_LEAF_POINTS = 50_000  # a node with no more points than this keeps them all
MAX_SUBTREE_BYTES = 32 << 20  # of the point records that are loaded together
CHILD_COUNT = 8
TABLE_BITS = 11
# Each 11-bit number, with two zero bits inserted after each of its bits.
SPREAD_TABLE = sum(((np.arange(1 << TABLE_BITS, dtype=np.int64) >> bit) & 1) << 3 * bit for bit in range(TABLE_BITS))


class OctreeCube(NamedTuple):
    """The cube of a node: its level, and the leading bits that the Morton codes of its points share."""

    level: int
    prefix: int

    @property
    def key(self) -> tuple[int, ...]:
        """The COPC voxel key: level, x, y, z."""
        indices = [0, 0, 0]
        for bit in range(self.level):
            for axis in range(3):
                indices[axis] |= (self.prefix >> (3 * bit + axis) & 1) << bit
        return self.level, *indices


OctreeNode = tuple[OctreeCube, np.ndarray]
"""A cube, and its point records in their input order, which is the order of scanning and compresses best."""


@dataclass(frozen=True)
class SortedRun:
    """One input chunk, sorted by Morton code. `input_indices` are the points' former positions in the chunk."""

    codes: StoredArray
    input_indices: StoredArray
    records: StoredArray


RunSlice = tuple[SortedRun, slice]


def sort_chunk(points: np.ndarray, layout: LasLayout, corner: np.ndarray, side: float, store: ArrayStore) -> SortedRun:
    """Store the records `points` as a run. The root cube has its minimum at `corner`; both are in the file's units."""
    codes = np.zeros(len(points), np.int64)
    for index, axis in enumerate("XYZ"):
        position = points[axis] * layout.header["scale"][index] + layout.header["offset"][index] - corner[index]
        cells = (position * (2**MAX_LEVEL / side)).astype(np.int64).clip(0, 2**MAX_LEVEL - 1)
        low_bits, high_bits = cells & ((1 << TABLE_BITS) - 1), cells >> TABLE_BITS
        codes |= (np.take(SPREAD_TABLE, low_bits) | np.take(SPREAD_TABLE, high_bits) << 3 * TABLE_BITS) << index
    order = np.argsort(codes)
    records = points.view(f"V{points.itemsize}").take(order)  # much faster than taking structured records
    return SortedRun(
        store.store_array(codes[order]), store.store_array(order.astype(np.uint32)), store.store_array(records)
    )


def iter_octree_nodes(runs: Sequence[SortedRun], record_size: int) -> Iterator[OctreeNode]:
    """Yield the non-empty nodes, with records as opaque values of `record_size` bytes. Parents may follow children."""
    slices = [(run, slice(0, len(run.codes))) for run in runs]
    max_subtree_points = max(MAX_SUBTREE_BYTES // record_size, MAX_LEAF_POINTS)
    return _iter_cube_nodes(OctreeCube(0, 0), slices, [], max_subtree_points)


def _iter_cube_nodes(
    cube: OctreeCube, slices: list[RunSlice], ancestor_samples: list[list[np.ndarray]], max_subtree_points: int
) -> Iterator[OctreeNode]:
    """`ancestor_samples[level]` collects the points of the ancestor at that level."""
    point_count = sum(rows.stop - rows.start for _, rows in slices)
    if not point_count:
        return
    if point_count <= max_subtree_points or cube.level == MAX_LEVEL:
        yield from _iter_subtree_nodes(cube, *_load_slices(slices), ancestor_samples)
        return
    own_samples: list[np.ndarray] = []
    for child, child_slices in _split_cube(cube, slices):
        yield from _iter_cube_nodes(child, child_slices, [*ancestor_samples, own_samples], max_subtree_points)
    yield cube, np.concatenate(own_samples)


def _split_cube(cube: OctreeCube, slices: list[RunSlice]) -> list[tuple[OctreeCube, list[RunSlice]]]:
    children = [OctreeCube(cube.level + 1, cube.prefix * CHILD_COUNT + index) for index in range(CHILD_COUNT)]
    first_codes = np.array([child.prefix << _get_shift(child.level) for child in children], np.int64)
    child_slices: list[list[RunSlice]] = [[] for _ in children]
    for run, rows in slices:
        edges = [*(rows.start + np.searchsorted(run.codes[rows], first_codes)).tolist(), rows.stop]
        for index in np.flatnonzero(np.diff(edges)):
            child_slices[index].append((run, slice(edges[index], edges[index + 1])))
    return list(zip(children, child_slices))


def _load_slices(slices: list[RunSlice]) -> tuple[np.ndarray, np.ndarray]:
    """Return the Morton codes and the records, in input order."""
    codes, records = [], []
    for run, rows in slices:
        order = np.argsort(run.input_indices[rows])
        codes.append(run.codes[rows].take(order))
        records.append(run.records[rows].take(order))
    return np.concatenate(codes), np.concatenate(records)


def _iter_subtree_nodes(
    root: OctreeCube, codes: np.ndarray, records: np.ndarray, ancestor_samples: list[list[np.ndarray]]
) -> Iterator[OctreeNode]:
    """Assign the points of one cube, level by level: first to its ancestors, then to itself and its descendants."""
    indices = np.argsort(codes)
    codes = codes[indices]
    for level in range(MAX_LEVEL + 1):
        is_taken = np.zeros(len(codes), bool)
        cell_starts, cell_sizes = _find_groups(codes, min(level + SAMPLING_LEVELS, MAX_LEVEL))
        is_taken[cell_starts + cell_sizes // 2] = True
        if level < root.level:
            ancestor_samples[level].append(records.take(np.sort(indices[is_taken])))
        else:
            node_starts, node_sizes = _find_groups(codes, level)
            is_taken |= np.repeat((node_sizes <= MAX_LEAF_POINTS) | (level == MAX_LEVEL), node_sizes)
            for start, size in zip(node_starts.tolist(), node_sizes.tolist()):
                rows = slice(start, start + size)
                cube = OctreeCube(level, int(codes[start]) >> _get_shift(level))
                yield cube, records.take(np.sort(indices[rows][is_taken[rows]]))
        indices, codes = indices[~is_taken], codes[~is_taken]
        if not len(codes):
            return


def _find_groups(sorted_codes: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the size of each group of codes that lie in the same cube at `level`."""
    prefixes = sorted_codes >> _get_shift(level)
    starts = np.flatnonzero(np.r_[True, prefixes[1:] != prefixes[:-1]])
    return starts, np.diff(starts, append=len(prefixes))


def _get_shift(level: int) -> int:
    """Return the number of bits of a Morton code that follow the prefix of a cube at `level`."""
    return 3 * (MAX_LEVEL - level)
