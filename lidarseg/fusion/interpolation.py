"""Each point's value in every band, from the nearest points of that band's channel."""

from dataclasses import dataclass

import numpy as np

from lidarseg.core.array_store import StoredArray
from lidarseg.core.errors import UsageError
from lidarseg.geometry.jit import kernel, to_unsigned
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.tiling.grid import NeighborSummaries, append_halos

CELL_SIZE_METERS = 64.0
MAX_RADIUS_METERS = CELL_SIZE_METERS / 2
RADIUS_TOLERANCE_METERS = 1e-7  # so that a neighbor at exactly the radius counts
METHODS = ("idw", "nearest", "median")
CHANNEL_COUNT = 3
NEIGHBOR_COUNT = 5
MIN_SQUARED_DISTANCE = 1e-14  # square meters; a coincident neighbor takes nearly all the weight
# The columns of a row. A negative channel marks a point, such as noise, whose intensity no other point may use.
X, Y, Z, CHANNEL, INTENSITY = range(5)


@dataclass(frozen=True)
class Interpolation:
    radius: float = 1.0  # meters, in 3-D
    method: str = "idw"

    def __post_init__(self) -> None:
        if not 0 < self.radius <= MAX_RADIUS_METERS:
            raise UsageError(f"--radius is {self.radius:g}, expected above 0 and at most {MAX_RADIUS_METERS:g} meters")
        if self.method not in METHODS:
            raise UsageError(f"--method is '{self.method}', expected one of {', '.join(METHODS)}")

    def compute_bands(self, rows: np.ndarray, neighbors: NeighborSummaries[StoredArray]) -> np.ndarray:
        """Return MIR, NIR and Green for a cell's rows, shape (row_count, 3); NaN where none is within the radius."""
        return interpolate_bands(
            append_halos(rows, neighbors, self.radius),
            len(rows),
            self.radius + RADIUS_TOLERANCE_METERS,
            1 if self.method == "nearest" else NEIGHBOR_COUNT,
            self.method == "median",
        )


def interpolate_bands(rows: np.ndarray, query_count: int, radius: float, k: int, use_median: bool) -> np.ndarray:
    """Return the bands of the first `query_count` of `rows`, from the `k` nearest of all rows within `radius`.

    The search is exact. Ties go to the lower row index.
    """
    bands = np.empty((query_count, CHANNEL_COUNT), np.float32)
    for channel in range(1, CHANNEL_COUNT + 1):
        sources, intensities, queries, query_rows = _split_by_channel(rows, channel, bands)
        neighbors, squared_distances = find_nearest_neighbors(sources, queries, k, radius)
        _combine_neighbors(intensities, neighbors, squared_distances, use_median, query_rows, bands[:, channel - 1])
    return bands


@kernel
def _split_by_channel(rows: np.ndarray, channel: int, bands: np.ndarray) -> tuple[np.ndarray, ...]:
    """Copy the intensity of the channel's own points into its column of `bands`, which covers the first rows.

    Returns the positions and intensities of the channel's usable points, and the positions and row indices of the
    points of other channels that need a value.
    """
    sources, intensities = np.empty((len(rows) + 1, 3)), np.empty(len(rows) + 1)
    queries, query_rows = np.empty((len(bands) + 1, 3)), np.empty(len(bands) + 1, np.uint32)
    source_count = query_count = 0
    for row in range(len(rows)):  # each row is written, and kept only if it is counted, which needs no branch
        for axis in range(3):
            sources[source_count, axis] = queries[query_count, axis] = rows[row, axis]
        intensities[source_count], query_rows[query_count] = rows[row, INTENSITY], row
        source_count += rows[row, CHANNEL] == channel
        if row < len(bands):
            bands[row, channel - 1] = rows[row, INTENSITY]
            query_count += abs(rows[row, CHANNEL]) != channel
    return sources[:source_count], intensities[:source_count], queries[:query_count], query_rows[:query_count]


@kernel
def _combine_neighbors(
    intensities: np.ndarray,
    neighbors: np.ndarray,
    squared_distances: np.ndarray,
    use_median: bool,
    query_rows: np.ndarray,
    band: np.ndarray,
) -> None:
    """Set `band` to the median of each query's neighbors, or their mean weighted by inverse squared distance."""
    values = np.empty(neighbors.shape[1])
    for query in range(len(query_rows)):
        count, weighted_sum, weight_sum = 0, 0.0, 0.0
        while count < len(values) and squared_distances[query, count] < np.inf:
            value = intensities[to_unsigned(neighbors[query, count])]
            weight = 1 / max(np.float64(squared_distances[query, count]), MIN_SQUARED_DISTANCE)
            weighted_sum, weight_sum = weighted_sum + weight * value, weight_sum + weight
            if use_median:
                for rank in range(count):
                    value, values[rank] = max(value, values[rank]), min(value, values[rank])
                values[count] = value
            count += 1
        if use_median and count:
            band[query_rows[query]] = (values[(count - 1) // 2] + values[count // 2]) / 2
        else:
            band[query_rows[query]] = weighted_sum / weight_sum  # NaN without a neighbor
