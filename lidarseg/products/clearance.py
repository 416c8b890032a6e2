"""The distances from conductor spans to the ground, vegetation and buildings. Lengths are in meters."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import shapely
from scipy.spatial import KDTree

from lidarseg.products.spans import ConductorSpan

MAX_DISTANCE_METERS = 100.0  # a greater clearance is not reported
SAMPLE_SPACING_METERS = 0.5
# A point within this distance of a curve is a misclassified return of the conductor, also a little past an end.
ON_WIRE_RMS_FACTOR = 4.0
MIN_ON_WIRE_METERS, MAX_ON_WIRE_METERS = 0.3, 0.6
END_EXTENSION_METERS = 6.0
CONTACT_RADIUS_METERS = 0.8  # unless other vegetation is this near, and so touches the conductor
# A conductor that was too short or sparse to fit has no curve. Beside its points, only isolated vegetation is its own.
UNFITTED_WIRE_RADIUS_METERS = 3.0
ISOLATION_RADIUS_METERS = 2.0
MIN_VEGETATION_NEIGHBORS = 2


class Obstacle(IntEnum):
    """The columns of a clearance table."""

    GROUND = 0
    VEGETATION = 1
    BUILDING = 2


@dataclass(frozen=True)
class Encroachments:
    """Vegetation points, each with its nearest span and its distance from it."""

    xyz: np.ndarray  # (n, 3)
    span_indices: np.ndarray
    distances: np.ndarray


@dataclass(frozen=True)
class ChunkClearances:
    """What one chunk of points contributes."""

    span_indices: np.ndarray
    clearances: np.ndarray  # (len(span_indices), len(Obstacle)); infinite where no point is near
    nearby_vegetation: np.ndarray  # (n, 3); not yet measured, since telling it from wire needs all chunks


class ClearanceMeter:
    """Measures chunks of points against `spans`. Vegetation within `limit` meters of a span is an encroachment.

    `unfitted_xyz`, shape (n, 3), are the wire points that are on no span.
    """

    def __init__(self, spans: Sequence[ConductorSpan], unfitted_xyz: np.ndarray, limit: float) -> None:
        self.spans = spans
        self.limit = limit
        self._unfitted_tree = KDTree(unfitted_xyz)
        self._plan_tree = shapely.STRtree([shapely.LineString(span.curve.sample_points(np.inf)) for span in spans])

    def measure_chunk(self, xyz: np.ndarray, obstacles: np.ndarray) -> ChunkClearances | None:
        """Measure points, shape (n, 3), whose `Obstacle` values are `obstacles`. Thread-safe."""
        span_indices = self._query_spans(xyz)
        if not len(span_indices):
            return None
        _, distances, is_on_wire = self._find_nearest_spans(xyz, span_indices)
        is_nearby = obstacles == Obstacle.VEGETATION
        is_nearby[is_nearby] = (
            is_on_wire[is_nearby]
            | (distances[is_nearby] <= self.limit + CONTACT_RADIUS_METERS)
            | self._is_near_unfitted_wire(xyz[is_nearby], UNFITTED_WIRE_RADIUS_METERS + ISOLATION_RADIUS_METERS)
        )
        is_measured = ~is_on_wire & ~is_nearby
        columns = [
            self._measure_least_distances(xyz[is_measured & (obstacles == kind)], span_indices) for kind in Obstacle
        ]
        return ChunkClearances(span_indices, np.column_stack(columns), xyz[is_nearby])

    def merge_chunks(self, chunks: Sequence[ChunkClearances]) -> tuple[np.ndarray, Encroachments]:
        """Return each span's clearances, shape (span_count, len(Obstacle)) with NaN for none, and the encroachments."""
        clearances = np.full((len(self.spans), len(Obstacle)), np.inf)
        for chunk in chunks:
            clearances[chunk.span_indices] = np.minimum(clearances[chunk.span_indices], chunk.clearances)
        xyz = np.concatenate([np.zeros((0, 3)), *(chunk.nearby_vegetation for chunk in chunks)])
        xyz = np.unique(xyz.round(4), axis=0)  # rounding makes the copies in tiles' buffers equal
        all_spans = np.arange(len(self.spans))
        nearest_spans, distances, is_on_wire = self._find_nearest_spans(xyz, all_spans)
        is_vegetation = self._confirm_vegetation(xyz, is_on_wire)
        least_distances = self._measure_least_distances(xyz[is_vegetation], all_spans)
        clearances[:, Obstacle.VEGETATION] = np.minimum(clearances[:, Obstacle.VEGETATION], least_distances)
        clearances[clearances > MAX_DISTANCE_METERS] = np.nan
        is_encroaching = is_vegetation & (distances <= self.limit)
        return clearances, Encroachments(xyz[is_encroaching], nearest_spans[is_encroaching], distances[is_encroaching])

    def _query_spans(self, xyz: np.ndarray) -> np.ndarray:
        if not len(xyz):
            return np.zeros(0, np.int64)
        box = shapely.box(*xyz[:, :2].min(axis=0), *xyz[:, :2].max(axis=0))
        return np.sort(self._plan_tree.query(box, "dwithin", MAX_DISTANCE_METERS))

    def _is_near_unfitted_wire(self, xyz: np.ndarray, radius: float) -> np.ndarray:
        return np.isfinite(self._unfitted_tree.query(xyz, distance_upper_bound=radius)[0])

    def _confirm_vegetation(self, xyz: np.ndarray, is_on_wire: np.ndarray) -> np.ndarray:
        """Return which points classified as vegetation are not returns of a conductor."""
        is_vegetation = ~is_on_wire
        is_suspect = is_vegetation & self._is_near_unfitted_wire(xyz, UNFITTED_WIRE_RADIUS_METERS)
        tree = KDTree(xyz[is_vegetation])
        neighbor_distances = tree.query(xyz[is_suspect], [1 + MIN_VEGETATION_NEIGHBORS])[0][:, 0]
        is_vegetation[is_suspect] = neighbor_distances < ISOLATION_RADIUS_METERS
        is_vegetation[is_on_wire] = KDTree(xyz[is_vegetation]).query(xyz[is_on_wire])[0] < CONTACT_RADIUS_METERS
        return is_vegetation

    def _find_nearest_spans(self, xyz: np.ndarray, span_indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each point's nearest span, its distance (infinite if far), and whether it lies on the conductor."""
        samples = [np.zeros((0, 3))]
        for span_index in span_indices:
            curve = self.spans[span_index].curve
            extension = 0.0 if self.spans[span_index].support_count == 2 else END_EXTENSION_METERS
            stations = np.arange(curve.start - extension, curve.end + extension, SAMPLE_SPACING_METERS)
            samples.append(curve.compute_points(stations))
        sample_spans = np.repeat(span_indices, [len(points) for points in samples[1:]])
        radius = self.limit + CONTACT_RADIUS_METERS + SAMPLE_SPACING_METERS
        sample_distances, nearest_samples = KDTree(np.concatenate(samples)).query(xyz, distance_upper_bound=radius)

        near_indices = np.flatnonzero(np.isfinite(sample_distances))
        nearest_spans = np.zeros(len(xyz), np.int64)
        nearest_spans[near_indices] = sample_spans[nearest_samples[near_indices]]
        distances, is_on_wire = np.full(len(xyz), np.inf), np.zeros(len(xyz), bool)
        for span_index in np.unique(nearest_spans[near_indices]):
            span, indices = self.spans[span_index], near_indices[nearest_spans[near_indices] == span_index]
            distances[indices] = span.curve.measure_distances(xyz[indices])
            wire_radius = np.clip(ON_WIRE_RMS_FACTOR * span.rms_residual, MIN_ON_WIRE_METERS, MAX_ON_WIRE_METERS)
            is_on_wire[indices] = span.curve.measure_residuals(xyz[indices]) < wire_radius
        return nearest_spans, distances, is_on_wire

    def _measure_least_distances(self, xyz: np.ndarray, span_indices: np.ndarray) -> np.ndarray:
        """Return the distance from each span to the nearest of `xyz`."""
        result = np.full(len(span_indices), np.inf)
        tree = KDTree(xyz, leafsize=32, balanced_tree=False, compact_nodes=False)
        for position, span_index in enumerate(span_indices if len(xyz) else ()):
            curve = self.spans[span_index].curve
            samples = curve.sample_points(SAMPLE_SPACING_METERS)
            nearest = tree.query(samples, distance_upper_bound=MAX_DISTANCE_METERS)[1]
            result[position] = curve.measure_distances(xyz[nearest[nearest < len(xyz)]]).min(initial=np.inf)
        return result
