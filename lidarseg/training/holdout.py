"""The choice of validation data: whole files, whole regions of sparse labels, or squares."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lidarseg.core.errors import LidarsegError
from lidarseg.io.strips import get_aligned_xyz_meters
from lidarseg.schema.class_map import AllowedClassCodes
from lidarseg.training.labeled_files import LabeledFile, count_labels

MIN_FILE_COUNT = 6  # for holding out whole files
VALIDATION_FRACTION = 0.12  # of the labeled points
MAX_VALIDATION_FRACTION = 0.18
MIN_LABEL_FRACTION = 0.03  # of each label's points, held out if possible
MAX_LABEL_FRACTION = 0.35

MAX_SPARSE_FRACTION = 0.5  # of all points: with fewer labeled, regions are held out
MAX_SPARSE_POINT_COUNT = 5_000_000  # bounds the memory for finding regions
PIXEL_METERS = 3.0  # labeled pixels that touch form one region
MAX_REGION_PIXELS = 24  # along x or y; longer regions, such as road networks, are cut into squares
SQUARE_PIXELS = 8
CONTEXT_PIXELS = 24  # at least this far around held-out regions, points are loaded as their context
KEY_ROW = 1 << 32  # a pixel's key is x * KEY_ROW + y
NEIGHBOR_KEY_OFFSETS = np.array([x * KEY_ROW + y for x in (-1, 0, 1) for y in (-1, 0, 1)])


@dataclass(frozen=True)
class ValidationRegions:
    """The held-out regions of one survey."""

    pixels: np.ndarray  # (pixel_count, 2): x and y in units of PIXEL_METERS
    region_count: int

    def get_mask(self, xyz: np.ndarray) -> np.ndarray:
        """Return whether each point of `xyz`, (3, point_count) in meters, is in a held-out region."""
        return np.isin(_to_keys(_to_pixels(xyz)), _to_keys(self.pixels))

    def get_context_mask(self, xyz: np.ndarray) -> np.ndarray:
        """Return whether each point of `xyz`, (3, point_count) in meters, is near a held-out region."""
        near_keys = np.unique(_to_keys(self.pixels // CONTEXT_PIXELS))[:, None] + NEIGHBOR_KEY_OFFSETS
        return np.isin(_to_keys(_to_pixels(xyz) // CONTEXT_PIXELS), near_keys)


def select_validation_indices(counts: np.ndarray, min_label_fraction: float = MIN_LABEL_FRACTION) -> np.ndarray:
    """Return which units to hold out, as a mask, given `counts` of shape (unit_count, label_count).

    Units are taken in a fixed random order: first for each label, the rarest first, until `min_label_fraction` of it
    is held out, and then until VALIDATION_FRACTION of all points is.
    """
    label_fractions = counts / np.maximum(counts.sum(axis=0), 1)
    point_fractions = counts.sum(axis=1) / counts.sum()
    is_validation = np.zeros(len(counts), bool)
    held_out_fractions = np.zeros(counts.shape[1])
    order = np.random.default_rng(0).permutation(len(counts))

    def hold_out_unit(index: int) -> None:
        if not is_validation[index] and (held_out_fractions + label_fractions[index]).max() <= MAX_LABEL_FRACTION:
            is_validation[index] = True
            held_out_fractions[:] += label_fractions[index]

    for label_index in np.argsort(counts.sum(axis=0)):
        for index in order[counts[order, label_index] > 0]:
            if held_out_fractions[label_index] >= min_label_fraction:
                break
            hold_out_unit(index)
    label_weights = counts.sum(axis=0) / counts.sum()
    for index in order:
        held_out_fraction = held_out_fractions @ label_weights
        if held_out_fraction >= VALIDATION_FRACTION:
            break
        if held_out_fraction + point_fractions[index] <= MAX_VALIDATION_FRACTION:
            hold_out_unit(index)
    return is_validation


def select_validation_files(files: Sequence[LabeledFile], requested_files: Collection[LabeledFile] | None) -> None:
    """Set `is_validation` on `requested_files`, or else on some of the `files` if there are enough."""
    if requested_files is not None:
        for file in files:
            file.is_validation = file in requested_files
    elif len(files) >= MIN_FILE_COUNT:
        labels = sorted(count_labels(files))
        counts = np.array([[file.label_counts[label] for label in labels] for file in files])
        for file, is_validation in zip(files, select_validation_indices(counts)):
            file.is_validation = bool(is_validation)
    if all(file.is_validation for file in files):
        raise LidarsegError("every labelled file is held out; change --val or --test")


def select_validation_squares(counts: np.ndarray) -> np.ndarray:
    """Return which squares to hold out, at least one, given `counts` of shape (square_count, label_count)."""
    is_validation = select_validation_indices(counts)
    if not counts[is_validation].any():  # each square has much of some label, so take the one with the least
        label_fractions = counts / np.maximum(counts.sum(axis=0), 1)
        max_fractions = np.where(counts.any(axis=1), label_fractions.max(axis=1), np.inf)
        if max_fractions.min() >= 1:
            raise LidarsegError("the labelled area is too small to hold out a part of it for validation")
        is_validation[max_fractions.argmin()] = True
    return is_validation


def select_validation_regions(
    surveys: Sequence[Sequence[LabeledFile]], labels: Sequence[AllowedClassCodes]
) -> list[ValidationRegions] | None:
    """Hold out whole connected regions of labeled points, such as polygons. Returns one entry for each survey.

    A square would cut a polygon in two, and score the network on the half next to the one that it has learned.
    Returns None if the labels are not sparse, or if no region can be held out.
    """
    files = [file for survey in surveys for file in survey]
    labeled_count = count_labels(files).total()
    point_count = sum(file.cloud.point_count for file in files)
    if labeled_count > min(MAX_SPARSE_FRACTION * point_count, MAX_SPARSE_POINT_COUNT):
        return None

    survey_regions = [_find_regions(survey, labels) for survey in surveys]
    counts = np.concatenate([region_counts for _, _, region_counts in survey_regions])
    is_validation = select_validation_indices(counts, min_label_fraction=VALIDATION_FRACTION)
    if not is_validation.any():
        return None
    results = []
    for pixels, region_indices, region_counts in survey_regions:
        survey_mask, is_validation = np.split(is_validation, [len(region_counts)])
        results.append(ValidationRegions(pixels[survey_mask[region_indices]], int(survey_mask.sum())))
    return results


def _find_regions(
    files: Sequence[LabeledFile], labels: Sequence[AllowedClassCodes]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labeled pixels, each one's region index, and point counts of shape (region_count, label_count)."""
    pixel_chunks, label_chunks = [], []
    for file in files:
        index_by_key = np.array([labels.index(label) if label in labels else -1 for label in file.labels_by_key])
        for points in file.cloud.iter_chunks():
            label_indices = index_by_key[file.reader.read_label_keys(points)]
            is_labeled = label_indices >= 0
            pixel_chunks.append(_to_pixels(get_aligned_xyz_meters(file.cloud, points)[:, is_labeled]))
            label_chunks.append(label_indices[is_labeled])
    point_pixels = np.concatenate(pixel_chunks)
    keys, first_indices, pixel_indices = np.unique(_to_keys(point_pixels), return_index=True, return_inverse=True)
    pixels = point_pixels[first_indices]

    region_indices = _cut_long_regions(pixels, _label_connected_pixels(keys))
    counts = np.zeros((region_indices.max() + 1, len(labels)), np.int64)
    np.add.at(counts, (region_indices[pixel_indices], np.concatenate(label_chunks)), 1)
    return pixels, region_indices, counts


def _label_connected_pixels(keys: np.ndarray) -> np.ndarray:
    """Return the 8-connected component of each of the sorted pixel `keys`."""
    neighbor_keys = keys[:, None] + NEIGHBOR_KEY_OFFSETS
    neighbor_indices = np.searchsorted(keys, neighbor_keys).clip(max=len(keys) - 1)
    is_edge = keys[neighbor_indices] == neighbor_keys
    edges = np.nonzero(is_edge)[0], neighbor_indices[is_edge]
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(keys), len(keys)))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _cut_long_regions(pixels: np.ndarray, region_indices: np.ndarray) -> np.ndarray:
    """Return new region indices, in which each square of a region longer than MAX_REGION_PIXELS is a region."""
    order = np.argsort(region_indices, kind="stable")
    starts = np.flatnonzero(np.diff(region_indices[order], prepend=-1))
    extents = np.maximum.reduceat(pixels[order], starts) - np.minimum.reduceat(pixels[order], starts)
    is_long = extents.max(axis=1) > MAX_REGION_PIXELS
    square_keys = np.where(is_long[region_indices], _to_keys(pixels // SQUARE_PIXELS), 0)
    return np.unique(np.column_stack([region_indices, square_keys]), axis=0, return_inverse=True)[1].ravel()


def _to_pixels(xyz: np.ndarray) -> np.ndarray:
    return np.floor(xyz[:2].T / PIXEL_METERS).astype(np.int64)


def _to_keys(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, 0] * KEY_ROW + pixels[:, 1]
