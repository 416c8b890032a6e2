"""Which tiles belong to one survey, and so may provide context for each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lidarseg.geometry.bisection import split_to_capacity
from lidarseg.geometry.sorting import hash_rows, sort_into_cells
from lidarseg.io.cloud import Cloud

FOOTPRINT_FIELDS = ("Z", "intensity", "gps_time")  # the fields that `TileFootprint.add_points` reads
PIXEL_SIZE_METERS = 8.0  # of the occupancy raster
MAX_GAP_METERS = 12.0  # between the bounds of adjacent tiles
MAX_STEP_METERS = 4.0  # the median height difference between the lowest surfaces of adjacent tiles
MIN_CONFLICT_OVERLAP_METERS = 1.0  # bounds that overlap less cannot conflict
MIN_BUFFER_OVERLAP_METERS = 0.01  # bounds that overlap more may hold the same points
MAX_SHARED_PIXEL_FRACTION = 0.8  # tiles that share more of the smaller one's pixels cover the same area
MIN_IDENTICAL_PIXEL_FRACTION = 0.05  # of the shared pixels; above it, the overlap is a buffer
MAX_GPS_TIME_SECONDS = 1e12
SECONDS_PER_DAY = 86_400
PIXEL_ID_STRIDE = 1 << 32  # a pixel's id is its x index times this, plus its y index
NEIGHBOR_ID_OFFSETS = np.array([i * PIXEL_ID_STRIDE + j for i in (-1, 0, 1) for j in (-1, 0, 1)])


class Occupancy(NamedTuple):
    """The occupied pixels of a tile."""

    pixel_ids: np.ndarray
    min_hashes: np.ndarray  # the smallest hash of each pixel's points, which is equal where tiles share points
    min_heights: np.ndarray  # meters


@dataclass(eq=False)
class TileFootprint:
    """Where the points of a file, or of one area's channels, lie. It is measured, since headers can be wrong."""

    cloud: Cloud
    # Meters: min x, min y, max x, max y.
    bounds: np.ndarray = field(default_factory=lambda: np.array([np.inf, np.inf, -np.inf, -np.inf]))
    gps_time: float = 0.0  # of any one point
    point_count: int = 0
    _chunk_occupancies: list[Occupancy] = field(default_factory=list)

    def add_points(self, records: np.ndarray, xyz: np.ndarray) -> None:
        """Extend the footprint by point records, whose coordinates `xyz` are in meters, shape (3, point_count)."""
        self.point_count += len(records)
        lower = np.minimum(self.bounds[:2], xyz[:2].min(axis=1))
        upper = np.maximum(self.bounds[2:], xyz[:2].max(axis=1))
        self.bounds = np.concatenate([lower, upper])
        if "gps_time" in (records.dtype.names or ()) and abs(records["gps_time"][0]) < MAX_GPS_TIME_SECONDS:
            self.gps_time = float(records["gps_time"][0])
        intensity = records["intensity"].astype(np.float64)[None]
        rows, _, keys, starts = sort_into_cells(xyz, intensity, np.ones(len(records), bool), PIXEL_SIZE_METERS, 1.0)
        pixel_ids = keys[:, 0] * PIXEL_ID_STRIDE + keys[:, 1]
        min_hashes = np.minimum.reduceat(hash_rows(rows), starts[:-1])
        min_heights = np.minimum.reduceat(rows[:, 2], starts[:-1])
        self._chunk_occupancies.append(Occupancy(pixel_ids, min_hashes, min_heights))

    def add_footprint(self, other: "TileFootprint") -> None:
        """Extend the footprint by the points that were added to `other`, as another thread may have done."""
        self.point_count += other.point_count
        lower = np.minimum(self.bounds[:2], other.bounds[:2])
        upper = np.maximum(self.bounds[2:], other.bounds[2:])
        self.bounds = np.concatenate([lower, upper])
        self.gps_time = other.gps_time or self.gps_time
        self._chunk_occupancies += other._chunk_occupancies

    @cached_property
    def occupancy(self) -> Occupancy:
        """The pixels of all chunks, sorted by id. No points may be added afterwards."""
        pixel_ids, hashes, heights = map(np.concatenate, zip(*self._chunk_occupancies))
        self._chunk_occupancies = []
        order = np.argsort(pixel_ids)
        unique_ids, starts = np.unique(pixel_ids[order], return_index=True)
        min_hashes = np.minimum.reduceat(hashes[order], starts)
        return Occupancy(unique_ids, min_hashes, np.minimum.reduceat(heights[order], starts))


def compute_gaps(many_bounds: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the gap from each of `many_bounds`, shape (..., 4), to `bounds` along the wider axis.

    The gap is negative where the boxes overlap.
    """
    return np.maximum(many_bounds[..., :2] - bounds[2:], bounds[:2] - many_bounds[..., 2:]).max(axis=-1)


def has_conflicting_coverage(first: TileFootprint, second: TileFootprint) -> bool:
    """Return whether two tiles cover the same area with different points. Buffered tiles share the same points."""
    if compute_gaps(first.bounds, second.bounds) > -MIN_CONFLICT_OVERLAP_METERS:
        return False
    first_ids, second_ids = first.occupancy.pixel_ids, second.occupancy.pixel_ids
    shared_ids, first_indices, second_indices = np.intersect1d(
        first_ids, second_ids, assume_unique=True, return_indices=True
    )
    if len(shared_ids) > MAX_SHARED_PIXEL_FRACTION * min(len(first_ids), len(second_ids)):
        return True
    is_identical = first.occupancy.min_hashes[first_indices] == second.occupancy.min_hashes[second_indices]
    if is_identical.any() and is_identical.mean() > MIN_IDENTICAL_PIXEL_FRACTION:
        return False
    # Tiles that were cut along a diagonal share a thin line of pixels. A real overlap has interior pixels.
    is_interior = np.isin(shared_ids[:, None] + NEIGHBOR_ID_OFFSETS, shared_ids).all(axis=1)
    return bool(is_interior.any())


def _has_continuous_surface(first: TileFootprint, second: TileFootprint) -> bool:
    """Return whether the tiles come within two pixels of each other, at about the same height."""
    first_ids, _, first_heights = first.occupancy
    second_ids, _, second_heights = second.occupancy
    min_steps = np.full(len(first_ids), np.inf)
    for id_offset in np.unique(NEIGHBOR_ID_OFFSETS[:, None] + NEIGHBOR_ID_OFFSETS):
        shifted_ids = first_ids + id_offset
        indices = np.searchsorted(second_ids, shifted_ids).clip(max=len(second_ids) - 1)
        steps = np.where(second_ids[indices] == shifted_ids, np.abs(second_heights[indices] - first_heights), np.inf)
        min_steps = np.minimum(min_steps, steps)
    border_steps = min_steps[min_steps < np.inf]
    return bool(len(border_steps) and np.median(border_steps) <= MAX_STEP_METERS)


def _compute_dissimilarity(first: TileFootprint, second: TileFootprint) -> tuple[float, ...]:
    """Return the sort key of a pair, so that a tile that is adjacent to two surveys joins its own."""
    first_header, second_header = first.cloud.layout.header, second.cloud.layout.header
    header_keys = ("format", "scale", "system", "year")
    differing_key_count = sum(not np.array_equal(first_header[key], second_header[key]) for key in header_keys)
    seconds_apart = abs(first.gps_time - second.gps_time)
    name_similarity = SequenceMatcher(None, first.cloud.name, second.cloud.name).ratio()
    return differing_key_count, seconds_apart // SECONDS_PER_DAY, -name_similarity, seconds_apart


def _find_nearby_pairs(tiles: list[TileFootprint]) -> Iterator[tuple[TileFootprint, TileFootprint]]:
    """Yield the pairs of tiles in one CRS whose bounds are within `MAX_GAP_METERS`."""
    tiles = [tile for tile in tiles if tile.point_count]
    all_bounds = np.array([tile.bounds for tile in tiles])
    for index, tile in enumerate(tiles):
        for other_index in np.flatnonzero(compute_gaps(all_bounds[:index], tile.bounds) <= MAX_GAP_METERS):
            other = tiles[other_index]
            if tile.cloud.coordinate_system.is_same_metric_space(other.cloud.coordinate_system):
                yield other, tile


def group_adjacent_tiles(tiles: list[TileFootprint]) -> list[list[TileFootprint]]:
    """Return the surveys: groups of adjacent tiles in one CRS, no two of which have conflicting coverage."""
    conflicts: dict[TileFootprint, set[TileFootprint]] = {tile: set() for tile in tiles}
    adjacent_pairs = []
    for first, second in _find_nearby_pairs(tiles):
        if has_conflicting_coverage(first, second):
            conflicts[first].add(second)
            conflicts[second].add(first)
        elif _has_continuous_surface(first, second):
            adjacent_pairs.append((first, second))
    group_by_tile = {tile: {tile} for tile in tiles}
    for first, second in sorted(adjacent_pairs, key=lambda pair: _compute_dissimilarity(*pair)):
        smaller, larger = sorted((group_by_tile[first], group_by_tile[second]), key=len)
        if smaller is not larger and not any(conflicts[tile] & larger for tile in smaller):
            larger |= smaller
            group_by_tile.update(dict.fromkeys(smaller, larger))
    ordered_groups: dict[int, list[TileFootprint]] = {}
    for tile in tiles:
        ordered_groups.setdefault(id(group_by_tile[tile]), []).append(tile)
    return list(ordered_groups.values())


def has_overlapping_tiles(tiles: list[TileFootprint]) -> bool:
    """Return whether the bounds of any two tiles overlap, so that they may hold the same points."""
    gaps = (compute_gaps(first.bounds, second.bounds) for first, second in _find_nearby_pairs(tiles))
    return any(gap < -MIN_BUFFER_OVERLAP_METERS for gap in gaps)


def partition_tiles(tiles: list[TileFootprint], max_point_count: int) -> list[list[TileFootprint]]:
    """Split `tiles` at medians into compact groups of at most `max_point_count` points, or single tiles."""
    if len(tiles) == 1:  # its bounds may not have been measured
        return [tiles]
    centers = np.array([(tile.bounds[:2] + tile.bounds[2:]) / 2 for tile in tiles])
    point_counts = np.array([tile.point_count for tile in tiles])
    index_groups = split_to_capacity(centers.T.copy(), point_counts, max_point_count)
    return [[tiles[index] for index in sorted(indices)] for indices in index_groups]
