"""Divide the samples of a survey into sites: groups of points in one CRS that fit on one map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lidarseg.evaluation.sampling import PointSample, SampledPoints
from lidarseg.io.crs import CoordinateSystem

MIN_SITE_GAP_METERS = 200.0  # an empty band this wide separates two sites
MAX_GAP_BINS = 100_000
MIN_SITE_POINTS = 51  # fewer are outliers, unless their CRS has no other site


@dataclass(frozen=True)
class Site:
    points: SampledPoints
    coordinate_system: CoordinateSystem
    file_names: list[str]


def find_sites(samples: Sequence[PointSample], max_count: int) -> tuple[list[Site], int]:
    """Return the `max_count` sites with the most points, and the number of all sites."""
    candidates = []
    for group in _group_by_crs(samples):
        points = SampledPoints.from_parts([sample.points for sample in group])
        sample_indices = np.repeat(np.arange(len(group)), [len(sample.points) for sample in group])
        largest, *others = sorted(_split_at_gaps(points.x, points.y, np.arange(len(points))), key=len, reverse=True)
        for indices in (largest, *(other for other in others if len(other) >= MIN_SITE_POINTS)):
            candidates.append((indices, points, sample_indices, group))

    sites = []
    for indices, points, sample_indices, group in sorted(candidates, key=lambda site: -len(site[0]))[:max_count]:
        file_names = [group[index].name for index in np.flatnonzero(np.bincount(sample_indices[indices]))]
        site_points = points if len(indices) == len(points) else points[indices]
        sites.append(Site(site_points, group[0].coordinate_system, file_names))
    return sites, len(candidates)


def _group_by_crs(samples: Sequence[PointSample]) -> list[list[PointSample]]:
    groups: list[list[PointSample]] = []
    for sample in samples:
        for group in groups:
            if group[0].coordinate_system.is_same_metric_space(sample.coordinate_system):
                group.append(sample)
                break
        else:
            groups.append([sample])
    return groups


def _split_at_gaps(x: np.ndarray, y: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Split `indices` recursively at each empty band along x or y."""
    for values in (x, y):
        bin_width = max(MIN_SITE_GAP_METERS, np.ptp(values) / MAX_GAP_BINS)
        bin_indices = ((values - values.min()) / bin_width).astype(np.intp)
        is_empty = np.bincount(bin_indices) == 0
        if is_empty.any():
            part_ids = np.cumsum(is_empty)[bin_indices]
            order = np.argsort(part_ids, kind="stable")
            for part in np.split(order, np.flatnonzero(np.diff(part_ids[order])) + 1):
                yield from _split_at_gaps(x[part], y[part], indices[part])
            return
    yield indices
