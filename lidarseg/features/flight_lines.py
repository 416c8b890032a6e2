"""Differences in height and intensity scale between the flight lines of one cell. Lengths are in voxels."""

from dataclasses import dataclass

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.voxels import FLIGHT_LINE, X, Y, Z

MAX_LINE_COUNT = 24  # with more distinct values, the field does not identify flight lines
PIXEL_VOXELS = 2
MAX_FLAT_RANGE = 0.5  # of one line's z in a pixel that is used for comparison
MIN_SHARED_PIXELS = 40
MAX_HEIGHT_OFFSET, MAX_HEIGHT_DEVIATION = 4.0, 0.2  # the median difference, and the median deviation from it
MIN_DISJOINT_LOG_GAIN = np.log(8)  # without an overlap, a smaller factor may be due to land cover
NO_COLUMN = -1
# Layers of the per-line rasters.
POINT_COUNT, SUM_Z, MIN_Z, MAX_Z, INTENSITY_COUNT, SUM_INTENSITY = range(6)


@dataclass(frozen=True)
class FlightLineCorrections:
    """What to subtract from the z and the log intensity of each line, so that the lines of a cell agree."""

    line_ids: np.ndarray
    height_offsets: np.ndarray
    log_gains: np.ndarray
    intensity_column: int

    @classmethod
    def from_points(cls, rows: np.ndarray, cell_size: int, intensity_column: int) -> "FlightLineCorrections":
        """Estimate the corrections from point rows. `intensity_column` holds log intensity, or is NO_COLUMN."""
        line_ids = _list_line_ids(rows)
        offsets = np.zeros((2, len(line_ids)), np.float32)
        if len(line_ids) > 1:
            rasters = _rasterize_lines(rows, line_ids, cell_size // PIXEL_VOXELS, intensity_column)
            offsets[:] = _align_lines(rasters)
        return cls(line_ids, offsets[0], offsets[1], intensity_column)

    def correct_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return corrected point rows; `rows` itself if there is nothing to correct."""
        if not (self.height_offsets.any() or self.log_gains.any()):
            return rows
        return _subtract_offsets(rows, self.line_ids, self.height_offsets, self.log_gains, self.intensity_column)

    def compute_gain_step(self, other: "FlightLineCorrections") -> float:
        """Return what to add to the corrected log intensity of the cell `other` to bring it to this cell's scale."""
        _, own_indices, other_indices = np.intersect1d(self.line_ids, other.line_ids, return_indices=True)
        return float(np.mean(other.log_gains[other_indices] - self.log_gains[own_indices])) if len(own_indices) else 0.0


def _align_lines(rasters: np.ndarray) -> np.ndarray:
    """Return height offsets and log gains, shape (2, line_count), with a weighted mean of zero.

    Each line, from the largest down, is compared with the surface of those before it.
    """
    point_counts = rasters[:, :, POINT_COUNT].sum(1)
    is_flat = rasters[:, :, MAX_Z] - rasters[:, :, MIN_Z] < MAX_FLAT_RANGE
    with np.errstate(invalid="ignore"):  # empty pixels become NaN
        heights = np.where(is_flat, rasters[:, :, SUM_Z] / rasters[:, :, POINT_COUNT], np.nan)
        intensities = rasters[:, :, SUM_INTENSITY] / rasters[:, :, INTENSITY_COUNT]
    first, *others = np.argsort(-point_counts, kind="stable")
    reference_heights, reference_intensities = heights[first], intensities[first]
    offsets = np.zeros((2, len(rasters)))
    for line in others:
        offsets[0, line] = _estimate_height_offset(heights[line] - reference_heights)
        offsets[1, line] = _estimate_log_gain(intensities[line], reference_intensities)
        reference_heights = np.where(np.isnan(reference_heights), heights[line] - offsets[0, line], reference_heights)
        corrected = intensities[line] - offsets[1, line]
        reference_intensities = np.where(np.isnan(reference_intensities), corrected, reference_intensities)
    return offsets - np.average(offsets, 1, point_counts)[:, None]


def _drop_nan(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _estimate_height_offset(differences: np.ndarray) -> float:
    differences = _drop_nan(differences)
    if len(differences) < MIN_SHARED_PIXELS:
        return 0.0
    offset = float(np.median(differences))
    is_consistent = np.median(np.abs(differences - offset)) < MAX_HEIGHT_DEVIATION
    return offset if is_consistent and abs(offset) < MAX_HEIGHT_OFFSET else 0.0


def _estimate_log_gain(intensities: np.ndarray, reference: np.ndarray) -> float:
    differences = _drop_nan(intensities - reference)
    if len(differences) >= MIN_SHARED_PIXELS:
        return float(np.median(differences))
    intensities, reference = _drop_nan(intensities), _drop_nan(reference)
    if not (len(intensities) and len(reference)):
        return 0.0
    log_gain = float(np.median(intensities) - np.median(reference))
    return log_gain if abs(log_gain) > MIN_DISJOINT_LOG_GAIN else 0.0


@kernel
def _find_line(line_ids: np.ndarray, line_id: float) -> int:
    """Return the index of `line_id`, or the length of `line_ids` if it is absent."""
    index = 0
    while index < len(line_ids) and line_ids[index] != line_id:
        index += 1
    return index


@kernel
def _list_line_ids(rows: np.ndarray) -> np.ndarray:
    """Return the distinct flight line ids in ascending order, or none if there are more than MAX_LINE_COUNT."""
    line_ids = np.empty(MAX_LINE_COUNT, np.float32)
    line_count = 0
    for point in range(len(rows)):
        line_id = rows[point, FLIGHT_LINE]
        if (point and line_id == rows[point - 1, FLIGHT_LINE]) or _find_line(
            line_ids[:line_count], line_id
        ) < line_count:
            continue
        if line_count == MAX_LINE_COUNT:
            return line_ids[:0]
        slot = line_count
        while slot and line_ids[slot - 1] > line_id:
            line_ids[slot] = line_ids[slot - 1]
            slot -= 1
        line_ids[slot] = line_id
        line_count += 1
    return line_ids[:line_count]


@kernel
def _rasterize_lines(rows: np.ndarray, line_ids: np.ndarray, width: int, intensity_column: int) -> np.ndarray:
    """Return the statistics of each line in each pixel, shape (line_count, width * width, 6)."""
    rasters = np.zeros((len(line_ids), width * width, 6))
    for row in rows:
        i, j = min(int(row[X] / PIXEL_VOXELS), width - 1), min(int(row[Y] / PIXEL_VOXELS), width - 1)
        pixel = rasters[_find_line(line_ids, row[FLIGHT_LINE]), i * width + j]
        pixel[MIN_Z] = min(pixel[MIN_Z], row[Z]) if pixel[POINT_COUNT] else row[Z]
        pixel[MAX_Z] = max(pixel[MAX_Z], row[Z]) if pixel[POINT_COUNT] else row[Z]
        pixel[POINT_COUNT] += 1
        pixel[SUM_Z] += row[Z]
        if intensity_column != NO_COLUMN and not np.isnan(row[intensity_column]):
            pixel[INTENSITY_COUNT] += 1
            pixel[SUM_INTENSITY] += row[intensity_column]
    return rasters


@kernel
def _subtract_offsets(
    rows: np.ndarray, line_ids: np.ndarray, height_offsets: np.ndarray, log_gains: np.ndarray, intensity_column: int
) -> np.ndarray:
    corrected = rows.copy()
    for row in corrected:
        line = _find_line(line_ids, row[FLIGHT_LINE])
        row[Z] -= height_offsets[line]
        if intensity_column != NO_COLUMN:
            row[intensity_column] -= log_gains[line]
    return corrected
