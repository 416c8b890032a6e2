"""The second pass over the training files, which sorts their points into the areas that windows are drawn from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.patterns import matches_file_patterns
from lidarseg.features.bands import read_value_columns
from lidarseg.geometry.voxels import LABEL
from lidarseg.io.strips import get_aligned_xyz_meters
from lidarseg.schema.class_map import AllowedClassCodes
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.tiling.adjacency import group_adjacent_tiles, has_overlapping_tiles
from lidarseg.tiling.grid import Grid
from lidarseg.tiling.loading import GridInput, load_cloud
from lidarseg.training.holdout import ValidationRegions, select_validation_regions, select_validation_squares
from lidarseg.training.labeled_files import LabeledFile
from lidarseg.training.windows import HIDDEN_LABEL, UNLABELED, TrainingArea

CELL_SIZE_VOXELS = 32
SMALL_CORPUS_CELL_SIZES = ((48, 4), (128, 16))  # up to this side length of the whole corpus, this cell size; in voxels
SITE_RADIUS_METERS = 2000.0  # surveys within this distance are one site
SITE_SIZE_EXPONENT = 1 / 3


@dataclass(frozen=True)
class Corpus:
    areas: list[TrainingArea]
    validation_description: str  # what is held out


def load_corpus(
    files: Sequence[LabeledFile],
    labels: Sequence[AllowedClassCodes],
    metadata: ModelMetadata,
    pattern_weights: Mapping[str, float],
    store: ArrayStore,
) -> Corpus:
    """Load `files` into `store`, with each point's index in `labels`. If none is a validation file, hold out a part.

    `pattern_weights` multiply the sampling probability of the surveys whose first file they match.
    """
    cell_size = _select_cell_size(files, metadata.architecture.voxel)
    load_area = partial(_load_area, labels=labels, metadata=metadata, cell_size=cell_size, store=store)
    surveys = _group_surveys([file for file in files if not file.is_validation])
    validation_files = [file for file in files if file.is_validation]

    if validation_files:
        areas = [load_area(survey, is_validation=False) for survey in surveys]
        areas += [load_area(survey, is_validation=True) for survey in _group_surveys(validation_files)]
        corpus = Corpus(areas, ", ".join(Path(file.name).name for file in validation_files))
    elif regions := select_validation_regions(surveys, labels):
        pairs = list(zip(surveys, regions))
        areas = [load_area(survey, is_validation=False, regions=held_out) for survey, held_out in pairs]
        areas += [load_area(survey, True, held_out) for survey, held_out in pairs if held_out.region_count]
        region_count = sum(held_out.region_count for held_out in regions)
        corpus = Corpus(areas, f"{region_count} labelled regions, held out whole")
    else:
        areas = [load_area(survey, is_validation=False) for survey in surveys]
        square_count = _hold_out_squares(areas)
        corpus = Corpus(
            areas, f"{square_count} squares of {cell_size * metadata.architecture.voxel:g} m, held out whole"
        )
    _set_sampling_weights(areas[: len(surveys)], surveys, pattern_weights)
    return corpus


def build_area(grid: Grid, label_count: int, is_validation: bool) -> TrainingArea:
    """Return the area of the points in `grid`, whose first column is a label index below `label_count`, or negative."""
    keys = sorted(grid.cells)
    counts = []
    for key in keys:
        label_indices = grid.get_rows(key)[:, LABEL].astype(np.int64)
        counts.append(np.bincount(label_indices[label_indices >= 0], minlength=label_count))
    weight = 0.0 if is_validation else 1.0
    return TrainingArea(grid, np.array(keys), np.array(counts), np.full(len(keys), is_validation), weight)


def _select_cell_size(files: Sequence[LabeledFile], voxel_meters: float) -> int:
    """Cells are the unit of validation squares, so a small corpus needs small ones."""
    area_voxels = sum(np.prod(file.tile.bounds[2:] - file.tile.bounds[:2]) for file in files) / voxel_meters**2
    return next((size for max_side, size in SMALL_CORPUS_CELL_SIZES if area_voxels <= max_side**2), CELL_SIZE_VOXELS)


def _group_surveys(files: Sequence[LabeledFile]) -> list[list[LabeledFile]]:
    file_by_tile = {file.tile: file for file in files}
    return [[file_by_tile[tile] for tile in tiles] for tiles in group_adjacent_tiles(list(file_by_tile))]


def _load_area(
    files: Sequence[LabeledFile],
    is_validation: bool,
    regions: ValidationRegions | None = None,
    *,
    labels: Sequence[AllowedClassCodes],
    metadata: ModelMetadata,
    cell_size: int,
    store: ArrayStore,
) -> TrainingArea:
    """With `regions`, a validation area has only their labels and surroundings, and a training area all others."""

    def create_point_reader(file: LabeledFile) -> Callable[[np.ndarray], GridInput]:
        index_by_key = np.array([labels.index(label) if label in labels else UNLABELED for label in file.labels_by_key])
        is_kept_key = np.array([label is not None for label in file.labels_by_key])

        def read_points(records: np.ndarray) -> GridInput:
            xyz, keys = get_aligned_xyz_meters(file.cloud, records), file.reader.read_label_keys(records)
            label_indices = index_by_key[keys]
            mask = file.cloud.get_valid_mask(records) & is_kept_key[keys]
            if regions:
                is_other_split = regions.get_mask(xyz) != is_validation
                label_indices[is_other_split & (label_indices >= 0)] = HIDDEN_LABEL
            if regions and is_validation:
                mask &= regions.get_context_mask(xyz)
            return xyz, [label_indices, *read_value_columns(metadata.inputs, file.cloud, records)], mask

        return read_points

    grid = Grid(store, cell_size, metadata.architecture.voxel)
    grid.has_duplicates = has_overlapping_tiles([file.tile for file in files])
    for source_index, file in enumerate(files):
        load_cloud(grid, file.cloud, create_point_reader(file), source_index=source_index)
    return build_area(grid, len(labels), is_validation)


def _hold_out_squares(areas: Sequence[TrainingArea]) -> int:
    """Mark some cells of `areas` for validation, and return their number."""
    is_validation = select_validation_squares(np.concatenate([area.counts for area in areas]))
    offsets = np.cumsum([len(area.keys) for area in areas])[:-1]
    for area, area_mask in zip(areas, np.split(is_validation, offsets)):
        area.is_validation[:] = area_mask
    return int(is_validation.sum())


def _set_sampling_weights(
    areas: Sequence[TrainingArea], surveys: Sequence[Sequence[LabeledFile]], pattern_weights: Mapping[str, float]
) -> None:
    """Sample each site by the cube root of its size, so that one large site does not dominate."""
    voxel_counts = np.array([area.count_voxels(is_validation=False) for area in areas], float)
    corners = np.array([survey[0].tile.bounds[:2] for survey in surveys])
    for area, survey, voxel_count, corner in zip(areas, surveys, voxel_counts, corners):
        site_voxel_count = voxel_counts[np.abs(corners - corner).max(axis=1) < SITE_RADIUS_METERS].sum()
        area.weight = voxel_count / max(site_voxel_count, 1) ** (1 - SITE_SIZE_EXPONENT)
        cloud = survey[0].cloud
        for pattern, weight in pattern_weights.items():
            if matches_file_patterns(cloud.name, [pattern], cloud.input_root):
                area.weight *= weight
