"""Vertical offsets between overlapping flight lines, measured on smooth ground."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.findings.grouping import Evidence
from lidarseg.evaluation.findings.records import FindingKey, FindingKind
from lidarseg.evaluation.findings.window import find_runs

MAX_OFFSET_METERS = 0.08  # the swath overlap limit of USGS quality levels 1 and 2
BLOCK_SIZE_METERS = 12.0  # divides the cell and its halo
MIN_BLOCK_SAMPLES = 6
MIN_OFFSET_TO_SPREAD = 3.0  # a systematic offset is large against the median absolute deviation of its samples
MAX_ROUGHNESS_METERS = 0.15  # the elevation range of one line's points in a pixel
MAX_GROUND_DISTANCE_METERS = 1.5  # an offset line is often not classified as ground
MIN_LINE_GAP_SECONDS = 10  # separates lines in files whose point source IDs are all equal
MAX_LINE_COUNT = 8  # per cell; the lines with the most points are compared
SEVERITY_PER_CUBIC_METER = 0.2


@dataclass(frozen=True)
class LineOverlap:
    """The comparison of two flight lines, in blocks of `BLOCK_SIZE_METERS`."""

    block_offsets: np.ndarray  # meters, for each block of the cell that both lines cover
    evidence: Evidence


def compare_flight_lines(cell: AuditCell) -> Iterator[LineOverlap]:
    """Yield the comparison of each pair of flight lines in the cell."""
    window = cell.window
    line_ids, has_source_ids = _identify_lines(cell)
    if line_ids.min() == line_ids.max():
        return
    surface = cell.delivered_ground
    is_near_ground = np.abs(window.z - surface.elevations.ravel()[window.pixels]) <= MAX_GROUND_DISTANCE_METERS
    is_open = (surface.distances == 0) & (window.sum_by_pixel(np.flatnonzero(cell.delivered == Category.WATER)) == 0)
    indices = np.flatnonzero(is_near_ground & is_open.ravel()[window.pixels])
    candidate_ids, counts = np.unique(line_ids[indices], return_counts=True)
    samples = {}
    for line_id in np.sort(candidate_ids[np.argsort(-counts, kind="stable")[:MAX_LINE_COUNT]]).tolist():
        points = window.summarize_pixels(indices[line_ids[indices] == line_id])
        is_smooth = window.z[points.highest] - window.z[points.lowest] <= MAX_ROUGHNESS_METERS
        samples[line_id] = window.create_raster(points.pixels[is_smooth], points.median[is_smooth], -1).ravel()
    for first_id, second_id in combinations(samples, 2):
        shared = np.flatnonzero((samples[first_id] >= 0) & (samples[second_id] >= 0))
        detail = f"point source IDs {first_id} and {second_id}" if has_source_ids else "lines separated by GPS time"
        if len(shared) >= MIN_BLOCK_SAMPLES:
            yield _compare_samples(cell, samples[first_id][shared], samples[second_id][shared], detail)


def _identify_lines(cell: AuditCell) -> tuple[np.ndarray, bool]:
    """Return a line ID for each point, and whether these are the point source IDs."""
    if cell.point_source_ids.min() != cell.point_source_ids.max():
        return cell.point_source_ids, True
    seconds = np.unique(cell.gps_seconds)
    line_starts = seconds[1:][np.diff(seconds) > MIN_LINE_GAP_SECONDS]
    return np.searchsorted(line_starts, cell.gps_seconds, side="right"), False


def _compare_samples(
    cell: AuditCell, first_indices: np.ndarray, second_indices: np.ndarray, detail: str
) -> LineOverlap:
    """The two index arrays hold one point of each line for each pixel that the lines share."""
    window = cell.window
    blocks_per_side = round(window.shape[0] * window.pixel_size / BLOCK_SIZE_METERS)
    block_x, block_y = (values[first_indices] // BLOCK_SIZE_METERS for values in (window.x, window.y))
    blocks = (block_x * blocks_per_side + block_y).astype(np.intp)
    differences = window.z[second_indices] - window.z[first_indices]

    order = np.lexsort((differences, blocks))
    starts, counts = find_runs(blocks[order])
    sorted_differences = differences[order]
    offsets = sorted_differences[starts + counts // 2]
    spreads = (sorted_differences[starts + 3 * counts // 4] - sorted_differences[starts + counts // 4]) / 2
    is_measured = counts >= MIN_BLOCK_SAMPLES
    is_offset = is_measured & (np.abs(offsets) > np.maximum(MAX_OFFSET_METERS, MIN_OFFSET_TO_SPREAD * spreads))

    is_flagged = np.repeat(is_offset, counts)
    point_offsets = np.repeat(np.abs(offsets), counts)[is_flagged]
    severities = SEVERITY_PER_CUBIC_METER * window.pixel_area * point_offsets
    key = FindingKey(FindingKind.FLIGHT_LINE_OFFSET)
    evidence = Evidence(key, second_indices[order][is_flagged], severities, point_offsets, detail, buffer_pixels=3)
    is_owned = window.is_owned[first_indices[order][starts]]
    return LineOverlap(offsets[is_measured & is_owned], evidence)
