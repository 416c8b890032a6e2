"""Assigning layer features to the points of a job, with the bundled model's classes as the guide to height."""

from collections.abc import Iterator, Sequence

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.progress import ignore_progress
from lidarseg.inference.predictor import ClassifiedCloud, PredictedChunk
from lidarseg.io.cloud import Cloud
from lidarseg.labels import strata
from lidarseg.labels.layer_stack import LayerStack
from lidarseg.labels.layers import NO_FEATURE
from lidarseg.labels.strata import PREDICTED_CODES, Stratum, find_missed_roofs
from lidarseg.schema.codes import BUILDING, HIGH_NOISE, LOW_NOISE, NEVER_CLASSIFIED
from lidarseg.tiling.grid import Grid, NeighborSummaries, SortedChunk, append_halos, extract_halo

GuideChunks = Iterator[tuple[np.ndarray, np.ndarray]]
"""A cloud's point records in file order, each chunk with the class codes that decide its points' strata."""


def create_guides(stack: LayerStack, clouds: Sequence[ClassifiedCloud], store: ArrayStore) -> list[GuideChunks]:
    """Return the predicted classes of each cloud, corrected for the roofs that footprints reveal."""
    if Stratum.STRUCTURE not in stack.strata:
        return [((chunk.records, chunk.codes) for chunk in cloud.iterate_chunks()) for cloud in clouds]
    grid = Grid(store, strata.CELL_SIZE_METERS)
    sorted_chunks = [[_add_chunk(grid, stack, chunk) for chunk in cloud.iterate_chunks()] for cloud in clouds]

    def store_halo(rows: np.ndarray) -> StoredArray:
        return store.store_array(extract_halo(rows, strata.CELL_SIZE_METERS, strata.HALO_METERS))

    def solve_cell(rows: np.ndarray, neighbors: NeighborSummaries[StoredArray]) -> np.ndarray:
        return find_missed_roofs(append_halos(rows, neighbors, strata.HALO_METERS), len(rows))

    grid.solve_cells(store_halo, solve_cell, ignore_progress)
    return [_iterate_corrected_chunks(cloud, chunks) for cloud, chunks in zip(clouds, sorted_chunks)]


def create_blank_guide(cloud: Cloud) -> GuideChunks:
    """Return the guide of a cloud that was not classified, with which only `Stratum.ALL` labels points."""
    return ((records, np.full(len(records), NEVER_CLASSIFIED, np.uint8)) for records in cloud.iter_chunks())


def assign_features(stack: LayerStack, cloud: Cloud, records: np.ndarray, guide_codes: np.ndarray) -> np.ndarray:
    """Return the index in `stack.features` of the feature that labels each record, or `NO_FEATURE`."""
    is_valid = cloud.get_valid_mask(records)
    is_valid &= ~np.isin(cloud.get_field_values(records, "classification"), cloud.reserved_codes)
    is_eligible = {stratum: is_valid & np.isin(guide_codes, PREDICTED_CODES[stratum]) for stratum in stack.strata}
    return stack.sample_features(cloud.get_xyz_meters(records)[:2].T, cloud.coordinate_system, is_eligible)


def _add_chunk(grid: Grid, stack: LayerStack, chunk: PredictedChunk) -> SortedChunk:
    cloud, records = chunk.cloud, chunk.records
    xyz = cloud.get_xyz_meters(records)
    is_valid = ~np.isin(chunk.codes, (NEVER_CLASSIFIED, LOW_NOISE, HIGH_NOISE))
    footprint_indices = stack.sample_features(xyz[:2].T, cloud.coordinate_system, {Stratum.STRUCTURE: is_valid})
    return_numbers = cloud.get_field_values(records, "return_number")
    is_last_return = return_numbers >= cloud.get_field_values(records, "number_of_returns")
    return grid.add_points(xyz, [chunk.codes, is_last_return, footprint_indices != NO_FEATURE], is_valid)


def _iterate_corrected_chunks(cloud: ClassifiedCloud, sorted_chunks: list[SortedChunk]) -> GuideChunks:
    for chunk, sorted_chunk in zip(cloud.iterate_chunks(), sorted_chunks):
        is_roof = sorted_chunk.gather_results(np.zeros(len(chunk.records), bool))
        yield chunk.records, np.where(is_roof, BUILDING, chunk.codes)
