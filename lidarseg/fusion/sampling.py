"""A bounded sample of an area for comparing its strips: all points in a few square patches, split by strip."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.sorting import hash_rows
from lidarseg.io.cloud import Cloud
from lidarseg.io.strips import MIN_LINE_GAP_SECONDS, Strip, compute_strip_keys, get_standard_times

PATCH_METERS = 32.0
METERS_PER_DEGREE = 111_320.0  # at most
# Patches are moved into a row of square slots, so that rasters of the sample are dense.
SLOT_METERS, SLOT_MARGIN_METERS = 64, 12
POINTS_PER_PATCH, MIN_PATCH_COUNT, MAX_PATCH_COUNT = 400_000, 16, 96  # points of the area, for each sampled patch
MAX_SAMPLE_POINTS = 1_000_000
MIN_STRIP_POINTS = 300
MAX_STRIP_COUNT = 200  # their record must fit in a VLR
MAX_HASH = np.iinfo(np.uint64).max

SAMPLE_DTYPE = np.dtype(
    [
        ("xyz", "f8", 3),
        ("patch_hash", "u8"),
        ("point_hash", "u8"),
        ("channel", "u1"),
        ("source_id", "u2"),
        ("time", "f8"),
        ("intensity", "f4"),  # NaN unless the point is its pulse's only return
    ]
)


@dataclass(frozen=True)
class StripSample:
    strip: Strip
    xyz: np.ndarray  # meters in the row of slots, shape (point_count, 3)
    intensity: np.ndarray  # NaN for split returns, whose intensity depends on the other returns


class PatchRuns(NamedTuple):
    """The runs of consecutive points that share a patch."""

    hashes: np.ndarray  # of each run's patch
    lengths: np.ndarray


def find_patch_runs(cloud: Cloud, stored_x: np.ndarray, stored_y: np.ndarray) -> PatchRuns:
    """Return the runs of a chunk, given its X and Y as stored. Patches are aligned to world coordinates."""
    header = cloud.layout.header
    patch_size = PATCH_METERS / (cloud.coordinate_system.horizontal or METERS_PER_DEGREE)
    patches, lengths = _encode_runs(stored_x, stored_y, header["scale"] / patch_size, header["offset"] / patch_size)
    return PatchRuns(hash_rows(patches), lengths)


@kernel
def _encode_runs(x: np.ndarray, y: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    patches, lengths, count = np.empty((len(x), 2)), np.empty(len(x), np.int64), 0
    for index in range(len(x)):
        i, j = np.floor(x[index] * scale[0] + offset[0]), np.floor(y[index] * scale[1] + offset[1])
        if count == 0 or i != patches[count - 1, 0] or j != patches[count - 1, 1]:
            patches[count, 0], patches[count, 1], lengths[count] = i, j, 0
            count += 1
        lengths[count - 1] += 1
    return patches[:count], lengths[:count]


class PatchSampler:
    """Keeps the patches with the lowest hashes, which does not depend on the order or the channel of the points."""

    def __init__(self, area_point_count: int) -> None:
        self.patch_count = int(np.clip(area_point_count // POINTS_PER_PATCH, MIN_PATCH_COUNT, MAX_PATCH_COUNT))
        self._patch_hashes = np.zeros(0, np.uint64)
        self._max_patch_hash = np.uint64(MAX_HASH)
        self._max_point_hash = np.uint64(MAX_HASH)  # thins very dense patches
        self._parts: list[np.ndarray] = []

    def select_points(self, runs: PatchRuns) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of a chunk's points that lie in sampled patches, and their patches' hashes."""
        new_hashes = runs.hashes[runs.hashes <= self._max_patch_hash]
        self._patch_hashes = np.union1d(self._patch_hashes, new_hashes)[: self.patch_count]
        if len(self._patch_hashes) == self.patch_count:
            self._max_patch_hash = self._patch_hashes[-1]
        is_sampled = runs.hashes <= self._max_patch_hash
        indices = np.flatnonzero(np.repeat(is_sampled, runs.lengths))
        return indices, np.repeat(runs.hashes[is_sampled], runs.lengths[is_sampled])

    def add_points(
        self,
        cloud: Cloud,
        records: np.ndarray,
        xyz: np.ndarray,
        patch_hashes: np.ndarray,
        channels: np.ndarray,
        intensity: np.ndarray,
    ) -> None:
        """Add the records that `select_points` chose, except noise. `xyz` has shape (3, point_count), in meters."""
        points = np.empty(len(records), SAMPLE_DTYPE)
        points["xyz"] = xyz = np.ascontiguousarray(xyz.T)
        points["patch_hash"], points["point_hash"] = patch_hashes, hash_rows(xyz)
        points["channel"], points["source_id"] = channels, records["point_source_id"]
        points["time"] = get_standard_times(cloud, records)
        is_single = cloud.get_field_values(records, "number_of_returns") <= 1
        points["intensity"] = np.where(is_single, intensity, np.nan)
        self._parts.append(points.compress(cloud.get_valid_mask(records) & (channels > 0)))
        if sum(map(len, self._parts)) > 2 * MAX_SAMPLE_POINTS:
            self._prune_points()

    def _prune_points(self) -> np.ndarray:
        points = np.concatenate([np.zeros(0, SAMPLE_DTYPE), *self._parts])
        is_kept = points["patch_hash"] <= self._max_patch_hash
        while np.count_nonzero(is_kept := is_kept & (points["point_hash"] <= self._max_point_hash)) > MAX_SAMPLE_POINTS:
            self._max_point_hash //= np.uint64(2)
        self._parts = [points.compress(is_kept)]
        return self._parts[0]

    def split_strips(self) -> list[StripSample]:
        """Return each strip's points. Small strips are pooled in the strip that stands for the rest of the channel."""
        points = self._prune_points()
        xyz = _move_into_slots(points["xyz"], np.searchsorted(self._patch_hashes, points["patch_hash"]))
        keys = compute_strip_keys(points["channel"], points["source_id"], points["time"])
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-np.inf) > MIN_LINE_GAP_SECONDS)
        counts = np.diff(starts, append=len(order))
        largest = np.argsort(-counts, kind="stable")[:MAX_STRIP_COUNT]
        samples, is_pooled = [], np.ones(len(points), bool)
        for run in np.sort(largest[counts[largest] >= MIN_STRIP_POINTS]):
            indices = order[starts[run] : starts[run] + counts[run]]
            first, last = points[indices[0]], points[indices[-1]]
            time_range = round(float(first["time"]), 1), round(float(last["time"]), 1)
            strip = Strip(int(first["channel"]), int(first["source_id"]), time_range)
            samples.append(StripSample(strip, xyz[indices], points["intensity"][indices]))
            is_pooled[indices] = False
        for channel in np.flatnonzero(np.bincount(points["channel"])).tolist():
            indices = np.flatnonzero(is_pooled & (points["channel"] == channel))
            samples.append(StripSample(Strip(channel), xyz[indices], points["intensity"][indices]))
        return samples


def _move_into_slots(xyz: np.ndarray, slot_indices: np.ndarray) -> np.ndarray:
    moved = xyz.copy()
    for axis in range(2):
        minima = np.full(slot_indices.max(initial=0) + 1, np.inf)
        np.minimum.at(minima, slot_indices, xyz[:, axis])
        moved[:, axis] += SLOT_MARGIN_METERS - minima[slot_indices]
    moved[:, 0] += slot_indices * SLOT_METERS
    return moved
