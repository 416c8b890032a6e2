"""Measure the radiometry of three-channel scans: the figures from which the simulator takes its constants.

With no arguments, it measures the five public forest plots. With a directory written by `lidarseg simulate`, it
measures that survey in the same way. Each figure is the median over the plots, followed by their range.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import laspy
import numpy as np
from inputs import CORPUS
from scipy.spatial import KDTree

BANDS = {1: "MIR", 2: "NIR", 3: "Green"}
MIN_SAMPLE_COUNT = 100
MIN_LINE_GAP_SECONDS = 30.0
MAX_PAIR_DISTANCE_METERS = 0.5
MAX_GROUND_HEIGHT_METERS = 0.3
MIN_CANOPY_HEIGHT_METERS = 3.0
GROUND_SEARCH_RADIUS_METERS = 1.5
CELL_SIZE_METERS, MIN_CELL_POINTS, MIN_CELL_COUNT = 3.0, 3, 30
MAD_TO_SIGMA = 1.4826
SIMULATED_CANOPY_CODE, SIMULATED_GROUND_CODES = 5, (2, 3)

Figures = Iterator[tuple[str, str, float]]
"""Rows of quantity, band or band pair, and value."""


@dataclass
class Plot:
    """All channels of one plot. Each array has one row per point."""

    xyz: np.ndarray
    channel: np.ndarray
    line: np.ndarray
    gps_time: np.ndarray
    intensity: np.ndarray
    return_count: np.ndarray
    is_ground: np.ndarray
    is_canopy: np.ndarray


def read_plot(paths: list[Path], is_simulated: bool) -> Plot:
    """Read one file per channel, or one merged file with the channel in `user_data`."""
    clouds = [laspy.read(path) for path in paths]

    def read_field(name: str) -> np.ndarray:
        return np.concatenate([np.asarray(getattr(cloud, name)) for cloud in clouds])

    if len(clouds) > 1:
        channel = np.repeat(list(BANDS), [len(cloud) for cloud in clouds])
    else:
        # Where user_data is 255, point_source_id 100 and 101 have the beam timing of channels 1 and 2.
        channel = np.where(read_field("user_data") == 255, read_field("point_source_id") - 99, read_field("user_data"))
    xyz, gps_time = read_field("xyz"), read_field("gps_time")
    sorted_times = np.sort(gps_time)
    line_starts = sorted_times[1:][np.diff(sorted_times) > MIN_LINE_GAP_SECONDS]
    if is_simulated:
        is_ground = np.isin(read_field("classification"), SIMULATED_GROUND_CODES)
        is_canopy = read_field("classification") == SIMULATED_CANOPY_CODE
    else:
        neighborhoods = KDTree(xyz[:, :2]).query_ball_point(xyz[:, :2], GROUND_SEARCH_RADIUS_METERS)
        height = xyz[:, 2] - [xyz[indices, 2].min() for indices in neighborhoods]
        is_ground, is_canopy = height < MAX_GROUND_HEIGHT_METERS, height > MIN_CANOPY_HEIGHT_METERS
    line = np.searchsorted(line_starts, gps_time, side="right")
    intensity = read_field("intensity").clip(1).astype(float)
    return Plot(xyz, channel, line, gps_time, intensity, read_field("number_of_returns"), is_ground, is_canopy)


def pair_log_intensities(plot: Plot, first_mask: np.ndarray, second_mask: np.ndarray) -> np.ndarray:
    """Return the log intensities, shape (pair_count, 2), of first points and their nearest other second points."""
    first_indices, second_indices = np.flatnonzero(first_mask), np.flatnonzero(second_mask)
    if not len(first_indices) or not len(second_indices):
        return np.empty((0, 2))
    rank = 2 if np.array_equal(first_mask, second_mask) else 1
    distances, neighbors = KDTree(plot.xyz[second_indices]).query(plot.xyz[first_indices], [rank])
    is_close = distances[:, 0] < MAX_PAIR_DISTANCE_METERS
    pairs = np.c_[first_indices[is_close], second_indices[neighbors[is_close, 0]]]
    return np.log(plot.intensity[pairs])


def average_log_intensities(plot: Plot, *masks: np.ndarray) -> np.ndarray:
    """Return each mask's mean log intensity, less its flight line's median, in the cells that all masks cover."""
    _, cell_indices = np.unique(plot.xyz[:, :2] // CELL_SIZE_METERS, axis=0, return_inverse=True)
    counts, sums = np.zeros((2, cell_indices.max() + 1, len(masks)))
    for column, mask in enumerate(masks):
        for line in np.unique(plot.line[mask]):
            indices = np.flatnonzero(mask & (plot.line == line))
            values = np.log(plot.intensity[indices])
            np.add.at(counts[:, column], cell_indices[indices], 1)
            np.add.at(sums[:, column], cell_indices[indices], values - np.median(values))
    is_covered = (counts >= MIN_CELL_POINTS).all(axis=1)
    return sums[is_covered] / counts[is_covered]


def compute_robust_sigma(values: np.ndarray) -> float:
    return float(MAD_TO_SIGMA * np.median(np.abs(values - np.median(values))))


def measure_surfaces(plot: Plot) -> Figures:
    """Level, variation and noise of single returns, and the correlation between bands."""
    for surface, on_surface in (("ground", plot.is_ground), ("canopy", plot.is_canopy)):
        masks = {channel: on_surface & (plot.return_count == 1) & (plot.channel == channel) for channel in BANDS}
        for channel, mask in masks.items():
            if mask.sum() < MIN_SAMPLE_COUNT:
                continue
            yield f"Median intensity, {surface}", BANDS[channel], np.median(plot.intensity[mask])
            yield f"Total log sigma, {surface}", BANDS[channel], compute_robust_sigma(np.log(plot.intensity[mask]))
            line_masks = (mask & (plot.line == line) for line in np.unique(plot.line))
            pairs = np.concatenate([pair_log_intensities(plot, line_mask, line_mask) for line_mask in line_masks])
            if len(pairs) >= MIN_SAMPLE_COUNT:
                sigma = compute_robust_sigma(pairs[:, 0] - pairs[:, 1]) / np.sqrt(2)
                yield f"Point-to-point log sigma, {surface}", BANDS[channel], sigma
        for first, second in combinations(BANDS, 2):
            cells = average_log_intensities(plot, masks[first], masks[second])
            if len(cells) >= MIN_CELL_COUNT:
                yield f"Band correlation, {surface}", f"{BANDS[first]}-{BANDS[second]}", np.corrcoef(cells.T)[0, 1]


def measure_flight_lines(plot: Plot) -> Figures:
    """The brightness ratio of two flight lines on the same spots."""
    for channel, band in BANDS.items():
        mask = (plot.return_count == 1) & (plot.channel == channel)
        for first, second in combinations(np.unique(plot.line), 2):
            pairs = pair_log_intensities(plot, mask & (plot.line == first), mask & (plot.line == second))
            if len(pairs) >= MIN_SAMPLE_COUNT:
                yield "Log ratio of two flight lines", band, abs(np.median(pairs[:, 0] - pairs[:, 1]))


def measure_returns(plot: Plot) -> Figures:
    """The detection threshold, and the energy and spacing of split returns."""
    for channel, band in BANDS.items():
        mask = plot.channel == channel
        if mask.sum() < MIN_SAMPLE_COUNT:
            continue
        yield "Lowest intensities (1st percentile)", band, np.quantile(plot.intensity[mask], 0.01)
        is_single = mask & plot.is_canopy & (plot.return_count == 1)
        indices = np.flatnonzero(mask & (plot.return_count == 2))
        indices = indices[np.argsort(plot.gps_time[indices], kind="stable")]
        is_same_pulse = np.diff(plot.gps_time[indices]) == 0
        pulses = np.c_[indices[:-1], indices[1:]][is_same_pulse]
        if len(pulses) >= MIN_SAMPLE_COUNT:
            spacing = np.linalg.norm(plot.xyz[pulses[:, 0]] - plot.xyz[pulses[:, 1]], axis=1)
            yield "Return spacing in meters (1st percentile)", band, np.quantile(spacing, 0.01)
        pulses = pulses[plot.is_canopy[pulses].all(axis=1)]
        if min(len(pulses), is_single.sum()) >= MIN_SAMPLE_COUNT:
            ratio = np.median(plot.intensity[pulses].sum(axis=1)) / np.median(plot.intensity[is_single])
            yield "Two canopy returns summed, over a single one", band, ratio
    canopy_counts = np.bincount(plot.channel[plot.is_canopy], minlength=4)
    yield "Canopy returns, over those of NIR", "Green", canopy_counts[3] / canopy_counts[2]


def main() -> None:
    is_simulated = len(sys.argv) > 1
    directory = Path(sys.argv[1]) if is_simulated else CORPUS / "titan"
    groups = [
        [path.with_name(path.name.replace("_c1", f"_c{channel}")) for channel in BANDS]
        for path in sorted(directory.glob("*_c1*.laz"))
    ]
    groups += [[path] for path in sorted(directory.glob("LPine*.laz"))]
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for paths in groups:
        plot = read_plot(paths, is_simulated)
        for measure in (measure_surfaces, measure_flight_lines, measure_returns):
            for quantity, band, value in measure(plot):
                table[quantity][band].append(value)
    for quantity, bands in table.items():
        cells = [f"{band} {np.median(row):.3g} ({min(row):.3g} to {max(row):.3g})" for band, row in bands.items()]
        print(f"{quantity}: {'; '.join(cells)}")


if __name__ == "__main__":
    main()
