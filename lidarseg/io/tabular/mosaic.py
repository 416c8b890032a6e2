"""Merge the blocks of a .npy training set back into one cloud.

Blocks overlap. Unmerged, a point would be scored several times, and would be both trained and validated on.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.core.progress import logger

ASSUMED_BLOCK_WIDTH_METERS = 40.0  # the width of 4096 points at the density of the paper's survey
CELL_SIZE_METERS = 96.0  # of the default network
COMPONENT_GAP_METERS = 192.0  # the default network's receptive field
MIN_SHARED_POINTS = 8  # for one block to be registered to another
POSITION_TOLERANCE = 1e-3  # between two copies of a point, as a fraction of the block's width
SCALE_TOLERANCE = 1e-5
ORIGIN_TOLERANCE = 0.01  # as a fraction of the block's width
MAX_UNIT_COORDINATE = 1.001
STANDARD_DEVIATION_TOLERANCE = 0.01
MAX_CENTERED_DUPLICATE_FRACTION = 0.02  # blocks with more identical coordinates already share their origin
COORDINATE_DECIMALS = 4
SORT_DIRECTION = (1, 0.618, 0.414)  # oblique, so that points on a regular grid have distinct projections
HASH_MULTIPLIER, HASH_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(29)
SOURCE_COORDINATE_FIELDS = ["source_x", "source_y", "source_z", "source_block"]


@dataclass
class BlockPoints:
    """The rows of all blocks, without the repeats that pad a block. All but `block_widths` have one entry per row."""

    row_indices: np.ndarray  # counted through all blocks
    xyz: np.ndarray
    attribute_hashes: np.ndarray
    block_indices: np.ndarray
    block_widths: np.ndarray


class BlockLink(NamedTuple):
    """`scale * xyz + shift` maps coordinates of the second block to those of the first."""

    first_block: int
    second_block: int
    scale: float
    shift: np.ndarray


class BlockPlacement(NamedTuple):
    """For each block: its connected component, and its scale and shift within that component."""

    components: np.ndarray
    scales: np.ndarray
    shifts: np.ndarray


def merge_blocks(
    blocks: np.ndarray,
    axes: list[int],
    attribute_columns: list[int],
    name: str,
    shares_coordinates: bool,
    has_known_scale: bool,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Select each point of `blocks` once, and register blocks that were centered or normalized individually.

    Args:
        blocks: Shape (block_count, block_size, column_count).
        axes: The columns of x, y and z.
        attribute_columns: The columns in which all copies of a point are equal.
        name: What messages call the file.
        shares_coordinates: Whether all blocks are known to be in one coordinate system.
        has_known_scale: Whether the unit of the coordinates is known.

    Returns:
        The indices of the selected rows, counted through all blocks, and their coordinates in meters, shape
        (row_count, 3), or None if the stored coordinates are valid.
    """
    points, is_at_origin, is_unit_sized = _read_blocks(blocks, axes, attribute_columns)
    _, first_rows, group_indices = np.unique(_hash_rows(points.xyz), return_index=True, return_inverse=True)
    is_duplicate = points.block_indices[first_rows][group_indices] < points.block_indices
    has_few_duplicates = is_duplicate.mean() < MAX_CENTERED_DUPLICATE_FRACTION
    is_centered = len(blocks) > 1 and is_at_origin and has_few_duplicates and not shares_coordinates
    is_normalized = is_unit_sized and points.block_widths.any() and not has_known_scale
    if not (is_centered or is_normalized):
        return points.row_indices[~is_duplicate], None

    components, widths = np.zeros(len(blocks), int), points.block_widths
    if is_centered:
        components, scales, shifts = _place_blocks(len(blocks), _find_links(points))
        points.xyz = points.xyz * scales[points.block_indices, None] + shifts[points.block_indices]
        widths = widths * scales
        is_duplicate = _find_registered_duplicates(points, components, POSITION_TOLERANCE * widths)
    xyz, point_components = points.xyz[~is_duplicate], components[points.block_indices[~is_duplicate]]

    if is_normalized:
        logger.warning(
            f"{name}: its blocks are normalized, so their size is lost; they are taken as"
            f" {ASSUMED_BLOCK_WIDTH_METERS:g} m wide."
        )
        mean_widths = np.bincount(components, widths) / np.bincount(components)
        xyz *= (ASSUMED_BLOCK_WIDTH_METERS / np.where(mean_widths > 0, mean_widths, 1))[point_components, None]
    if components.any():
        logger.warning(
            f"{name}: its blocks are centered one by one, and fit together only as {components.max() + 1} pieces, which"
            " are set apart. If those overlap, validate on other files (--val)."
        )
        _separate_components(xyz, point_components, components.max() + 1)
    return points.row_indices[~is_duplicate], xyz.round(COORDINATE_DECIMALS)


def _read_blocks(blocks: np.ndarray, axes: list[int], attribute_columns: list[int]) -> tuple[BlockPoints, bool, bool]:
    """Also return whether every block contains the origin, and whether every block has unit size or variance."""
    block_count, block_size = blocks.shape[:2]
    xyz = np.empty((block_count, block_size, 3))
    attribute_hashes = np.empty((block_count, block_size), np.uint64)
    is_distinct = np.zeros((block_count, block_size), bool)
    for index, stored_block in enumerate(blocks):
        block = np.asarray(stored_block, float)
        xyz[index] = block[:, axes]
        attribute_hashes[index] = _hash_rows(block[:, attribute_columns])
        _, first_rows = np.unique(_hash_rows(block[:, axes + attribute_columns]), return_index=True)
        is_distinct[index, first_rows] = True
    if not np.isfinite(xyz).all():
        raise LidarsegError("has a coordinate that is not a number")

    minima, maxima = xyz.min(axis=1), xyz.max(axis=1)
    widths = (maxima - minima)[:, :2].max(axis=1)
    margins = ORIGIN_TOLERANCE * widths[:, None]
    is_at_origin = bool(np.all((minima[:, :2] <= margins) & (maxima[:, :2] >= -margins)))
    is_unit_sized = max(-minima.min(), maxima.max()) <= MAX_UNIT_COORDINATE or all(
        np.allclose(block[:, :2].std(axis=0), 1, atol=STANDARD_DEVIATION_TOLERANCE) for block in xyz
    )
    rows = np.flatnonzero(is_distinct)
    points = BlockPoints(rows, xyz.reshape(-1, 3)[rows], attribute_hashes.ravel()[rows], rows // block_size, widths)
    return points, is_at_origin, bool(is_unit_sized)


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of a float64 array."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes = (hashes ^ (column + 0.0).view(np.uint64)) * HASH_MULTIPLIER  # adding 0.0 turns -0.0 into 0.0
        hashes ^= hashes >> HASH_SHIFT
    return hashes


def _find_links(points: BlockPoints) -> Iterator[BlockLink]:
    """Match points between blocks by their attributes, where those are unique within each of the two blocks."""
    hashes, block_indices = points.attribute_hashes, points.block_indices
    order = np.argsort(hashes, kind="stable")
    equals_next = (hashes[order[1:]] == hashes[order[:-1]]) & (block_indices[order[1:]] == block_indices[order[:-1]])
    order = order[~(np.r_[False, equals_next] | np.r_[equals_next, False])]
    is_match = hashes[order[1:]] == hashes[order[:-1]]
    first_rows, second_rows = order[:-1][is_match], order[1:][is_match]

    pair_ids = block_indices[first_rows] * len(points.block_widths) + block_indices[second_rows]
    order = np.argsort(pair_ids, kind="stable")
    _, starts, match_counts = np.unique(pair_ids[order], return_index=True, return_counts=True)
    for index in np.argsort(-match_counts)[: np.count_nonzero(match_counts >= MIN_SHARED_POINTS)]:
        matches = order[starts[index] : starts[index] + match_counts[index]]
        if link := _fit_link(points, first_rows[matches], second_rows[matches]):
            yield link


def _fit_link(points: BlockPoints, first_rows: np.ndarray, second_rows: np.ndarray) -> BlockLink | None:
    """Fit a scale and a shift to matched rows of two blocks by medians. Return None if most matches disagree."""
    first_block, second_block = int(points.block_indices[first_rows[0]]), int(points.block_indices[second_rows[0]])
    first_xyz, second_xyz = points.xyz[first_rows], points.xyz[second_rows]
    first_distances, second_distances = (
        np.linalg.norm(xyz - np.roll(xyz, len(xyz) // 2, axis=0), axis=1) for xyz in (first_xyz, second_xyz)
    )
    scale = float(np.median(first_distances / np.maximum(second_distances, np.finfo(np.float32).tiny)))
    shifts = first_xyz - scale * second_xyz
    residuals = np.abs(shifts - np.median(shifts, axis=0)).max(axis=1)
    is_inlier = residuals <= POSITION_TOLERANCE * points.block_widths[first_block]
    if not (scale > 0 and is_inlier.sum() >= max(MIN_SHARED_POINTS, len(is_inlier) / 2)):
        return None
    if abs(scale - 1) < SCALE_TOLERANCE:
        scale = 1.0
    return BlockLink(first_block, second_block, scale, (first_xyz - scale * second_xyz)[is_inlier].mean(axis=0))


def _place_blocks(block_count: int, links: Iterator[BlockLink]) -> BlockPlacement:
    """Chain the links by a breadth-first search from the first block of each connected component."""
    neighbors = defaultdict(list)
    for first_block, second_block, scale, shift in links:
        neighbors[first_block].append((second_block, scale, shift))
        neighbors[second_block].append((first_block, 1 / scale, -shift / scale))
    components, scales, shifts = np.full(block_count, -1), np.ones(block_count), np.zeros((block_count, 3))
    component_count = 0
    for root in range(block_count):
        if components[root] >= 0:
            continue
        components[root] = component_count
        component_count += 1
        queue = [root]
        for block in queue:
            for neighbor, scale, shift in neighbors[block]:
                if components[neighbor] < 0:
                    components[neighbor] = components[block]
                    scales[neighbor] = scales[block] * scale
                    shifts[neighbor] = scales[block] * shift + shifts[block]
                    queue.append(neighbor)
    return BlockPlacement(components, scales, shifts)


def _find_registered_duplicates(points: BlockPoints, components: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Return which rows repeat another block's point: in the same component, with equal attributes and position."""
    hashes, block_indices = points.attribute_hashes, points.block_indices
    point_components = components[block_indices]
    order = np.lexsort((points.xyz @ SORT_DIRECTION, hashes, point_components))
    previous, current = order[:-1], order[1:]
    is_candidate = hashes[previous] == hashes[current]
    is_candidate &= block_indices[previous] != block_indices[current]
    is_candidate &= point_components[previous] == point_components[current]
    previous, current = previous[is_candidate], current[is_candidate]
    distances = np.abs(points.xyz[previous] - points.xyz[current]).max(axis=1, initial=0)
    is_duplicate = np.zeros(len(order), bool)
    is_duplicate[current] = distances <= tolerances[block_indices[previous]]
    return is_duplicate


def _separate_components(xyz: np.ndarray, point_components: np.ndarray, component_count: int) -> None:
    """Move the components onto a square grid in place, too far apart to provide context for each other."""
    corners = np.full((component_count, 2), np.inf)
    np.minimum.at(corners, point_components, xyz[:, :2])
    xyz[:, :2] -= corners[point_components]
    spacing = CELL_SIZE_METERS * np.ceil((xyz[:, :2].max() + COMPONENT_GAP_METERS) / CELL_SIZE_METERS)
    grid_rows, grid_columns = np.divmod(point_components, int(np.ceil(np.sqrt(component_count))))
    xyz[:, :2] += np.c_[grid_columns, grid_rows] * spacing
