"""Pair the points of a prediction with those of its ground truth, by order or by position."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.errors import FileError
from lidarseg.core.progress import ignore_progress
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.inference.output_records import find_confidence_field
from lidarseg.io.cloud import Cloud
from lidarseg.labels.dimensions import LABEL_CODE_COUNT, LabelReader
from lidarseg.schema.features import FUSED_FIELDS
from lidarseg.tiling.grid import Grid, NeighborSummaries, append_halos, extract_halo

CELL_SIZE_METERS = 64.0
METERS_PER_DEGREE = 111_000
MAX_COINCIDENT_POINTS = 4  # at one position, that their signatures can tell apart
# A point's signature is this weighted sum. The weights are unrelated, so that differences seldom cancel.
SIGNATURE_WEIGHTS = {"gps_time": 1.0, "intensity": 1.37, "return_number": 0.113}
# The columns of a grid row after x, y and z. PREDICTION is code + 256 * confidence, or NO_PREDICTION.
PREDICTION, SIGNATURE = 3, 4
NO_PREDICTION = -1


class MatchedChunk(NamedTuple):
    """A chunk of the ground truth, and arrays with one entry per record."""

    records: np.ndarray
    label_keys: np.ndarray  # see `LabelReader.read_label_keys`
    predicted_codes: np.ndarray
    confidence: np.ndarray  # percent


class PointOrderMismatch(Exception):
    """The two clouds do not have the same points in the same order."""


def read_predictions(cloud: Cloud, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the class code and the confidence of `records`. The confidence is 0 if `cloud` has no such field."""
    field = find_confidence_field(cloud)
    confidence = cloud.get_field_values(records, field) if field else np.zeros(len(records), np.uint8)
    return cloud.get_field_values(records, "classification"), confidence


def match_by_order(predicted: Cloud, labels: LabelReader) -> Iterator[MatchedChunk]:
    """Pair records of equal index. Raise `PointOrderMismatch` at the first chunk whose positions differ."""
    truth = labels.cloud
    if predicted.point_count != truth.point_count:
        raise PointOrderMismatch
    predicted_chunks = predicted.iter_chunks(only=("Z", "classification", find_confidence_field(predicted) or "Z"))
    truth_fields = ("Z", "classification", "withheld", "channel", labels.field, *FUSED_FIELDS)
    remainder = np.empty(0, predicted.layout.dtype)
    for records in truth.iter_chunks(only=truth_fields):
        parts = [remainder] if len(remainder) else []
        while sum(map(len, parts)) < len(records):
            parts.append(next(predicted_chunks))
        predicted_records, remainder = np.split(_concatenate_records(parts), [len(records)])
        if not _have_equal_positions(truth, records, predicted, predicted_records):
            raise PointOrderMismatch
        yield MatchedChunk(records, labels.read_label_keys(records), *read_predictions(predicted, predicted_records))


def match_by_position(predicted: Cloud, labels: LabelReader, store: ArrayStore) -> Iterator[MatchedChunk]:
    """Pair each labeled point of the ground truth with a predicted point at its position, or raise `FileError`.

    The prediction may have more points.
    """
    truth, grid = labels.cloud, Grid(store, CELL_SIZE_METERS, dtype=np.float64)
    tolerance = _compute_tolerance(truth, predicted)
    shared_fields = [
        name for name in SIGNATURE_WEIGHTS if truth.layout.find_field(name) and predicted.layout.find_field(name)
    ]
    for records in predicted.iter_chunks():
        codes, confidence = read_predictions(predicted, records)
        columns = [codes + 256.0 * confidence, _compute_signatures(predicted, records, shared_fields)]
        grid.add_points(predicted.get_xyz_meters(records), columns, np.ones(len(records), bool), is_context=True)
    is_labeled = np.array([bool(allowed) for allowed in labels.allowed_codes])
    sorted_chunks = []
    for records in truth.iter_chunks():
        columns = [np.full(len(records), NO_PREDICTION), _compute_signatures(truth, records, shared_fields)]
        mask = is_labeled[labels.read_label_keys(records) % LABEL_CODE_COUNT]
        sorted_chunks.append(grid.add_points(truth.get_xyz_meters(records), columns, mask))

    grid.solve_cells(
        lambda rows: store.store_array(extract_halo(rows, CELL_SIZE_METERS, tolerance)),
        partial(_match_cell, tolerance),
        ignore_progress,
    )
    for records, sorted_chunk in zip(truth.iter_chunks(), sorted_chunks):
        predictions = sorted_chunk.gather_results(np.zeros(len(records), np.int32))
        if (predictions == NO_PREDICTION).any():
            raise FileError(predicted.name, f"lacks points that {truth.name} labels; they are not the same cloud")
        confidence, codes = np.divmod(predictions, 256)
        label_keys = labels.read_label_keys(records)
        yield MatchedChunk(records, label_keys, codes.astype(np.uint8), confidence.astype(np.uint8))


def _match_cell(tolerance: float, rows: np.ndarray, neighbors: NeighborSummaries[StoredArray]) -> np.ndarray:
    """Return the PREDICTION of the nearest predicted row. The signature decides between equally near ones."""
    candidates = append_halos(rows, neighbors, tolerance)
    candidates = candidates[candidates[:, PREDICTION] != NO_PREDICTION]
    indices, distances = find_nearest_neighbors(
        candidates[:, :3].copy(), rows[:, :3].copy(), MAX_COINCIDENT_POINTS, tolerance
    )
    # A row without a neighbor has the index -1, which selects the appended values.
    signatures, predictions = (
        np.append(candidates[:, SIGNATURE], 0),
        np.append(candidates[:, PREDICTION], NO_PREDICTION),
    )
    differences = np.abs(signatures[indices] - rows[:, SIGNATURE, None])
    best_columns = np.where(distances <= distances[:, :1], differences, np.inf).argmin(1)
    return predictions[indices[np.arange(len(rows)), best_columns]].astype(np.int32)


def _compute_signatures(cloud: Cloud, records: np.ndarray, field_names: Sequence[str]) -> np.ndarray:
    signatures = np.zeros(len(records))
    for name in field_names:
        signatures += cloud.get_field_values(records, name) * SIGNATURE_WEIGHTS[name]
    return np.nan_to_num(signatures)


def _compute_tolerance(first: Cloud, second: Cloud) -> float:
    """Return how far rounding to the scales of both files can move a point, in meters."""
    steps = np.zeros(3)
    for cloud in (first, second):
        horizontal_unit = cloud.coordinate_system.horizontal or METERS_PER_DEGREE
        units = horizontal_unit, horizontal_unit, cloud.coordinate_system.vertical
        steps += np.abs(cloud.layout.header["scale"] * units)
    return min(float(np.linalg.norm(steps)) / 2 + 1e-6, CELL_SIZE_METERS / 4)


def _have_equal_positions(first: Cloud, first_records: np.ndarray, second: Cloud, second_records: np.ndarray) -> bool:
    if all(np.array_equal(first.layout.header[key], second.layout.header[key]) for key in ("scale", "offset")):
        return all(np.array_equal(first_records[axis], second_records[axis]) for axis in "XYZ")
    differences = first.get_xyz_meters(first_records) - second.get_xyz_meters(second_records)
    return bool(np.abs(differences).max() <= _compute_tolerance(first, second))


def _concatenate_records(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate structured arrays as opaque bytes, which is several times faster than field by field."""
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype
    return np.concatenate([part.view(f"V{dtype.itemsize}") for part in parts]).view(dtype)
