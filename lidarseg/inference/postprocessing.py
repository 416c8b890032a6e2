"""From the network's probabilities to the classes of one cell's points, under the geometric constraints."""

from collections.abc import Mapping, Sequence

import numpy as np

from lidarseg.features.heights import COARSE_PIXEL_VOXELS
from lidarseg.features.neighborhood import VoxelizedGrid
from lidarseg.features.noise import INLIER, LOW_OUTLIER
from lidarseg.geometry.neighbors import find_nearest_neighbors
from lidarseg.geometry.voxels import POINT_VALUES, Z, expand_voxels, map_points_to_voxels
from lidarseg.inference.cell_results import LOWEST_PROBABILITY, MEAN_PROBABILITY, CellPrediction, ClassifiedVoxels
from lidarseg.inference.constraints import SPAN_WEIGHT, compute_class_weights, resolve_geometry
from lidarseg.inference.continuity import SurfacePatches
from lidarseg.inference.decoding import PROBABILITY_SCALE, decode_probabilities
from lidarseg.inference.labeling import (
    ANY_ROLE,
    OFF_SURFACE_ROLES,
    OTHER_ROLE,
    STRUCTURE_ROLE,
    SURFACE_ROLES,
    TERRAIN_ROLE,
    WATER_ROLE,
    select_classes,
    select_point_classes,
)
from lidarseg.inference.output_records import CODE_COLUMN, CONFIDENCE_COLUMN
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.terrain.refinement import LocalPlanes, fit_local_planes, select_terrain_points
from lidarseg.tiling.grid import CellKey

ROUGH_TERRAIN_STRIDE = 8
BAND_SAMPLE_COUNT = 1000
NO_CLASS = -1


def postprocess_labels(
    metadata: ModelMetadata,
    cells: VoxelizedGrid,
    predictions: Mapping[CellKey, CellPrediction],
    key: CellKey,
    has_details: bool,
) -> np.ndarray:
    """Return the result columns of each point of the cell `key`. `predictions` includes the cells around it."""
    rows, probabilities = cells.get_rows(key), predictions[key].probabilities[:]
    offsets = metadata.inputs.compute_offsets(rows[:: len(rows) // BAND_SAMPLE_COUNT + 1, POINT_VALUES:])
    lacks_bands = bool(metadata.inputs.bands) and bool(np.isnan(offsets[metadata.inputs.first_band_column :]).all())
    voxels = ClassifiedVoxels.from_cells(cells, predictions, key, lacks_bands)
    order, starts, outliers = cells.voxels[key].order[:], cells.voxels[key].starts[:], cells.surfaces[key].outliers[:]
    codes = np.array([definition.code for definition in metadata.classes], np.uint8)
    roles = np.array([_get_role(definition) for definition in metadata.classes], np.uint8)

    if voxels.own_count:
        weights = compute_class_weights(voxels, metadata.classes)
        lowest_classes = select_classes(voxels.class_summary[LOWEST_PROBABILITY], weights, roles, ANY_ROLE)
        _constrain_flush_patches(voxels, metadata.classes, roles, weights, lowest_classes)
        surface, has_terrain = _fit_terrain(voxels, (roles[lowest_classes] & SURFACE_ROLES) > 0)
        voxel_indices = map_points_to_voxels(order, starts, np.flatnonzero(outliers == INLIER))
        pit_class = codes.tolist().index(LOW_NOISE) if LOW_NOISE in codes else NO_CLASS
        class_indices, heights = select_point_classes(
            rows, probabilities, voxel_indices, weights, roles, surface, has_terrain, pit_class, voxels.voxel_meters
        )
    else:
        class_indices, heights = np.zeros(len(rows), np.int32), np.full(len(rows), np.inf, np.float32)

    outlier_voxels = np.flatnonzero(outliers)
    ranks, voxel_indices = expand_voxels(starts, outlier_voxels)
    outlier_points = order[ranks]
    outlier_codes = np.where(outliers[outlier_voxels][voxel_indices] == LOW_OUTLIER, LOW_NOISE, HIGH_NOISE)
    if len(outlier_points):
        probabilities = probabilities.copy()
        if metadata.noise:
            probabilities[outlier_points] = np.where(outlier_codes[:, None] == codes, PROBABILITY_SCALE, 0)
        else:
            probabilities[outlier_points] = _copy_nearest_probabilities(rows[outlier_points, : Z + 1], voxels)
        equal_weights = np.ones((len(outlier_points), len(codes)), np.float32)
        class_indices[outlier_points] = select_classes(
            probabilities[outlier_points], equal_weights, roles, OFF_SURFACE_ROLES
        )

    results = decode_probabilities(probabilities, class_indices, codes, has_details)
    _split_into_layers(metadata, class_indices, heights, results[:, CODE_COLUMN])
    if metadata.noise:
        results[outlier_points, CODE_COLUMN], results[outlier_points, CONFIDENCE_COLUMN] = outlier_codes, 100
    return results


def _get_role(definition: ClassDefinition) -> int:
    geometry = resolve_geometry(definition)
    if geometry == "water":
        return WATER_ROLE
    if geometry == "deck" or (geometry == "roof" and not definition.terrain):
        return STRUCTURE_ROLE
    return TERRAIN_ROLE if definition.terrain else OTHER_ROLE


def _constrain_flush_patches(
    voxels: ClassifiedVoxels,
    classes: Sequence[ClassDefinition],
    roles: np.ndarray,
    weights: np.ndarray,
    lowest_classes: np.ndarray,
) -> None:
    """Apply the constraints of `continuity` to `weights`, and update each voxel's lowest class."""
    geometries = np.array([resolve_geometry(definition) for definition in classes])
    is_roof_class = (geometries == "roof") & (roles == STRUCTURE_ROLE)
    members = np.flatnonzero((is_roof_class | (roles == TERRAIN_ROLE))[lowest_classes])
    is_roof = is_roof_class[lowest_classes[members]]
    if is_roof.all() or not is_roof.any():
        return
    patches = SurfacePatches(voxels.xyz.take(members, 0), is_roof, COARSE_PIXEL_VOXELS * voxels.voxel_meters)
    own_probabilities = voxels.class_summary[LOWEST_PROBABILITY, members, lowest_classes[members]] / PROBABILITY_SCALE
    is_enclosed, is_span = patches.find_enclosed_points(own_probabilities), patches.find_span_points()
    weights[members[is_enclosed]] *= np.where(is_roof[is_enclosed, None], ~is_roof_class, roles != TERRAIN_ROLE)
    weights[np.ix_(members[is_span], geometries == "deck")] = SPAN_WEIGHT
    changed = members[is_enclosed | is_span]
    probabilities = voxels.class_summary[LOWEST_PROBABILITY, changed]
    lowest_classes[changed] = select_classes(probabilities, weights[changed], roles, ANY_ROLE)


def _fit_terrain(voxels: ClassifiedVoxels, is_terrain: np.ndarray) -> tuple[LocalPlanes, bool]:
    """Return the terrain of the cell, and whether it is from classified points and not the morphological estimate."""
    pixel_size = COARSE_PIXEL_VOXELS * voxels.voxel_meters
    points = select_terrain_points(voxels.xyz.compress(is_terrain, 0), pixel_size)
    has_terrain = len(points) > 0
    if not has_terrain:
        points = voxels.xyz[::ROUGH_TERRAIN_STRIDE].copy()
        points[:, Z] -= voxels.rough_heights[::ROUGH_TERRAIN_STRIDE]
    return fit_local_planes(points, voxels.xyz[: voxels.own_count], pixel_size), has_terrain


def _copy_nearest_probabilities(positions: np.ndarray, voxels: ClassifiedVoxels) -> np.ndarray:
    """For a model without noise classes, an outlier takes the probabilities of the nearest inlier, if there is one."""
    class_count = voxels.class_summary.shape[2]
    if not len(voxels.xyz):
        return np.full((len(positions), class_count), PROBABILITY_SCALE // class_count, np.uint8)
    neighbors, _ = find_nearest_neighbors(voxels.xyz, positions * np.float32(voxels.voxel_meters), 1, np.inf)
    return voxels.class_summary[MEAN_PROBABILITY, neighbors[:, 0]]


def _split_into_layers(
    metadata: ModelMetadata, class_indices: np.ndarray, heights: np.ndarray, codes: np.ndarray
) -> None:
    """Set `codes` of the low parts of each layered class, by `heights` above the terrain in meters."""
    for class_index, definition in enumerate(metadata.classes):
        for layer in sorted(definition.layers, key=lambda layer: -layer.below):
            codes[(class_indices == class_index) & (heights < layer.below)] = layer.code
