"""Intensity leveling: one gain for each channel of each flight line, from the ground that lines share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from lidarseg.fusion.sampling import SLOT_METERS, StripSample
from lidarseg.io.strips import MIN_LINE_GAP_SECONDS, Strip

PIXEL_METERS = 2
MAX_HEIGHT_DIFFERENCE_METERS = 1.0  # of two strips in one pixel that are taken to see the same surface
MIN_SHARED_PIXELS = 30


@dataclass(frozen=True)
class StripRatio:
    """The brightness of one strip relative to another of its channel. Indices refer to the area's strips."""

    first_index: int
    second_index: int
    log_ratio: float  # of the first to the second
    pixel_count: int


def measure_strip_ratios(samples: Sequence[StripSample], strips: Sequence[Strip]) -> list[StripRatio]:
    """Compare the single returns of overlapping flight lines. `strips` has the offsets of `samples`."""
    pixel_means = {
        index: _average_pixels(sample, strip)
        for index, (sample, strip) in enumerate(zip(samples, strips))
        if strip.point_source_id is not None
    }
    ratios = []
    for first_index, second_index in combinations(pixel_means, 2):
        if strips[first_index].channel != strips[second_index].channel:
            continue
        (first_pixels, first_means), (second_pixels, second_means) = pixel_means[first_index], pixel_means[second_index]
        _, first_rows, second_rows = np.intersect1d(first_pixels, second_pixels, True, return_indices=True)
        height_differences, log_ratios = first_means[:, first_rows] - second_means[:, second_rows]
        log_ratios = log_ratios[np.abs(height_differences) < MAX_HEIGHT_DIFFERENCE_METERS]
        if len(log_ratios) >= MIN_SHARED_PIXELS:
            ratios.append(StripRatio(first_index, second_index, float(np.median(log_ratios)), len(log_ratios)))
    return ratios


def _average_pixels(sample: StripSample, strip: Strip) -> tuple[np.ndarray, np.ndarray]:
    """Return the occupied pixels, and their mean height and mean log intensity, shape (2, pixel_count)."""
    is_usable = sample.intensity > 0
    xyz = sample.xyz[is_usable] - np.array(strip.offset_m if strip.offset_applied else 0.0)
    columns, rows = (xyz[:, :2] // PIXEL_METERS).astype(np.int64).T
    pixels, pixel_indices, counts = np.unique(columns * SLOT_METERS + rows, return_inverse=True, return_counts=True)
    sums = [np.bincount(pixel_indices, values) for values in (xyz[:, 2], np.log(sample.intensity[is_usable]))]
    return pixels, np.array(sums) / counts


def level_strips(areas: Sequence[tuple[Sequence[Strip], Sequence[StripRatio]]]) -> list[list[Strip]]:
    """Return the strips of each area with their gains. A flight line has one gain in all areas, so tiles have no seam.

    The gains are the weighted least-squares solution, with a geometric mean of 1 over each set of overlapping lines.
    """
    line_indices = _identify_flight_lines([strips for strips, _ in areas])
    line_count = 1 + max((index for indices in line_indices for index in indices), default=0)
    normal_matrix, normal_vector = np.zeros((line_count, line_count)), np.zeros(line_count)
    for (_, ratios), indices in zip(areas, line_indices):
        for ratio in ratios:
            pair, signs = [indices[ratio.first_index], indices[ratio.second_index]], np.array([1, -1])
            np.add.at(normal_matrix, np.ix_(pair, pair), ratio.pixel_count * np.outer(signs, signs))
            np.add.at(normal_vector, pair, -ratio.pixel_count * ratio.log_ratio * signs)
    gains = np.exp(np.linalg.lstsq(normal_matrix, normal_vector, rcond=1e-10)[0]).round(3).tolist()
    return [
        [replace(strip, gain=gains[index]) for strip, index in zip(strips, indices)]
        for (strips, _), indices in zip(areas, line_indices)
    ]


def _identify_flight_lines(area_strips: Sequence[Sequence[Strip]]) -> list[list[int]]:
    """Number the strips so that those which continue each other across areas share a number. Pooled strips get 0."""
    entries = sorted(
        (strip.channel, strip.point_source_id, strip.gps_time, area_index, strip_index)
        for area_index, strips in enumerate(area_strips)
        for strip_index, strip in enumerate(strips)
        if strip.point_source_id is not None
    )
    line_indices = [[0] * len(strips) for strips in area_strips]
    line_index, line_source, line_end = 0, None, -np.inf
    for channel, source_id, (start, end), area_index, strip_index in entries:
        if (channel, source_id) != line_source or start - line_end > MIN_LINE_GAP_SECONDS:
            line_index, line_source, line_end = line_index + 1, (channel, source_id), end
        line_end = max(line_end, end)
        line_indices[area_index][strip_index] = line_index
    return line_indices
