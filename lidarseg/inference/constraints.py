"""Geometric constraints on roofs, water, wires, towers and bridge decks. Lengths are in meters.

Each constraint multiplies the weights of its class, one for each voxel: by zero where the class is impossible, and by
more than one where the voxel belongs to an object of that class. A point gets the class with the greatest product of
probability and weight.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lidarseg.geometry.components import cluster_points
from lidarseg.geometry.covariance import compute_neighborhood_extents
from lidarseg.geometry.neighbors import find_isolated_points, select_near_points
from lidarseg.geometry.voxels import Z
from lidarseg.inference.cell_results import MEAN_PROBABILITY, ClassifiedVoxels
from lidarseg.inference.continuity import locate_along_span
from lidarseg.inference.water import constrain_water
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, TOWER, WATER, WIRE, WIRE_GUARD

# With `geometry = "auto"`, a standard code has its constraint if the class's name contains one of these words.
STANDARD_GEOMETRIES = {
    BUILDING: ("roof", ("building",)),
    WATER: ("water", ("water",)),
    WIRE_GUARD: ("wire", ("wire", "line")),
    WIRE: ("wire", ("wire", "line", "conductor")),
    TOWER: ("tower", ("tower", "pylon")),
    BRIDGE_DECK: ("deck", ("bridge",)),
}
SUPPORT_RADIUS_VOXELS = 10.0
MIN_CANDIDATE_PROBABILITY = 8  # of 255; a voxel with less never joins an object

WIRE_LINK_DISTANCE, MIN_WIRE_VOXELS, MIN_WIRE_LENGTH = 8.0, 6, 10.0
MAX_SINGLE_WIRE_VOXELS, MAX_WIRE_WIDTH_RATIO = 30, 0.2  # larger clusters are bundles and networks
MIN_WIRE_CLEARANCE, MAX_OBSTRUCTED_FRACTION = 1.5, 0.5  # railings and branches are closer to other points
# Even a bundle of wires has fewer voxels around each of its own than a roof or a crown has.
SURFACE_VOXEL_COUNT, SURFACE_RADIUS_VOXELS, MAX_SURFACE_FRACTION = 30, 4.0, 0.5

TOWER_LINK_DISTANCE, MIN_TOWER_VOXELS, MIN_TOWER_HEIGHT = 4.0, 20, 10.0
MAX_TOWER_WIRE_DISTANCE = 10.0
TOWER_GROWTH_DISTANCE, TOWER_WEIGHT = 3.0, 4.0

DECK_LINK_DISTANCE, MIN_DECK_VOXELS = 3.0, 30
MIN_DECK_SEED_PROBABILITY = 85  # of 255; the network divides a deck among deck, ground and roof
DECK_GROWTH_DISTANCE, DECK_WEIGHT = 3.0, 3.0
# A structure of deck and roof voxels is one bridge if it is a long, narrow strip.
SPAN_LINK_DISTANCE, SPAN_WEIGHT = 2.0, 1e5

MIN_ROOF_PROBABILITY = 204  # of 255
ROOF_RADIUS, MIN_ROOF_VOXELS = 5.0, 8
MAX_ROOF_DISTANCE, ROOFLESS_WEIGHT = 4.0, 0.15


def resolve_geometry(definition: ClassDefinition) -> str:
    """Return the `geometry` of a class, with "auto" replaced."""
    if definition.geometry != "auto":
        return definition.geometry
    geometry, words = STANDARD_GEOMETRIES.get(definition.code, ("none", ()))
    return geometry if any(word in definition.name.lower() for word in words) else "none"


def compute_class_weights(voxels: ClassifiedVoxels, classes: Sequence[ClassDefinition]) -> np.ndarray:
    """Return the weight of each class in each voxel, shape (voxel_count, class_count)."""
    weights = np.ones((len(voxels.xyz), len(classes)), np.float32)
    for class_index, definition in enumerate(classes):
        constraint = _CONSTRAINTS.get(resolve_geometry(definition))
        if not (constraint or definition.support):
            continue
        members = voxels.find_members(class_index)
        if constraint:
            weights[:, class_index] = constraint(voxels, members, class_index, classes) if len(members) else 0
        if definition.support and len(members):
            radius = SUPPORT_RADIUS_VOXELS * voxels.voxel_meters
            is_isolated = find_isolated_points(voxels.xyz.take(members, 0), definition.support, radius)
            weights[members[is_isolated], class_index] = 0
    return weights


def _list_candidates(
    voxels: ClassifiedVoxels, class_index: int, min_probability: int = MIN_CANDIDATE_PROBABILITY
) -> np.ndarray:
    return np.flatnonzero(voxels.class_summary[MEAN_PROBABILITY, :, class_index] >= min_probability)


def _constrain_wires(
    voxels: ClassifiedVoxels, members: np.ndarray, class_index: int, classes: Sequence[ClassDefinition]
) -> np.ndarray:
    """A wire is a line that is long enough to span between supports, and hangs in free space."""
    weights = np.zeros(len(voxels.xyz), np.float32)
    is_tower_class = [resolve_geometry(other) == "tower" for other in classes]
    obstacles = np.delete(voxels.xyz, voxels.find_members(class_index, *np.flatnonzero(is_tower_class)), 0)
    for cluster in cluster_points(voxels.xyz[members], WIRE_LINK_DISTANCE):
        points = voxels.xyz[members[cluster]]
        if len(points) < MIN_WIRE_VOXELS or np.hypot(*np.ptp(points[:, :2], axis=0)) < MIN_WIRE_LENGTH:
            continue
        length, width, _ = compute_neighborhood_extents(points, np.arange(len(points), dtype=np.int32)[None])[0]
        if len(points) <= MAX_SINGLE_WIRE_VOXELS and width > MAX_WIRE_WIDTH_RATIO * length:
            continue
        if _measure_surface_fraction(points, voxels.voxel_meters) > MAX_SURFACE_FRACTION:
            continue
        nearby = obstacles[select_near_points(obstacles, points, MIN_WIRE_CLEARANCE)]
        if not len(nearby) or select_near_points(points, nearby, MIN_WIRE_CLEARANCE).mean() < MAX_OBSTRUCTED_FRACTION:
            weights[members[cluster]] = 1
    return weights


def _measure_surface_fraction(points: np.ndarray, voxel_meters: float) -> float:
    return 1 - float(find_isolated_points(points, SURFACE_VOXEL_COUNT, SURFACE_RADIUS_VOXELS * voxel_meters).mean())


def _constrain_towers(
    voxels: ClassifiedVoxels, members: np.ndarray, class_index: int, classes: Sequence[ClassDefinition]
) -> np.ndarray:
    """A tower is tall, and carries wires if the model has a class for them."""
    weights = np.zeros(len(voxels.xyz), np.float32)
    is_wire_class = [resolve_geometry(other) == "wire" for other in classes]
    wires, candidates = (
        voxels.xyz[voxels.find_members(*np.flatnonzero(is_wire_class))],
        _list_candidates(voxels, class_index),
    )
    for cluster in cluster_points(voxels.xyz[members], TOWER_LINK_DISTANCE):
        points = voxels.xyz[members[cluster]]
        if len(points) < MIN_TOWER_VOXELS or np.ptp(points[:, 2]) < MIN_TOWER_HEIGHT:
            continue
        if not any(is_wire_class) or select_near_points(wires, points, MAX_TOWER_WIRE_DISTANCE).any():
            weights[candidates[select_near_points(voxels.xyz[candidates], points, TOWER_GROWTH_DISTANCE)]] = (
                TOWER_WEIGHT
            )
    return weights


def _constrain_decks(
    voxels: ClassifiedVoxels, members: np.ndarray, class_index: int, classes: Sequence[ClassDefinition]
) -> np.ndarray:
    """A deck is a connected surface of some size, and includes a narrow "roof" that continues it."""
    weights = np.zeros(len(voxels.xyz), np.float32)
    candidates = _list_candidates(voxels, class_index)
    seeds = np.union1d(members, _list_candidates(voxels, class_index, MIN_DECK_SEED_PROBABILITY))
    for cluster in cluster_points(voxels.xyz[seeds], DECK_LINK_DISTANCE):
        if len(cluster) >= MIN_DECK_VOXELS:
            points = voxels.xyz[seeds[cluster]]
            weights[candidates[select_near_points(voxels.xyz[candidates], points, DECK_GROWTH_DISTANCE)]] = DECK_WEIGHT
    if not weights.any():
        return weights
    roof_indices = [index for index, other in enumerate(classes) if resolve_geometry(other) == "roof"]
    structures, is_deck = voxels.find_members(class_index, *roof_indices), weights > 0
    for cluster in cluster_points(voxels.xyz[structures], SPAN_LINK_DISTANCE):
        span = structures[cluster]
        if np.count_nonzero(is_deck[span]) >= MIN_DECK_VOXELS and locate_along_span(voxels.xyz[span, :Z]) is not None:
            weights[span] = SPAN_WEIGHT
    return weights


def _constrain_roofs(
    voxels: ClassifiedVoxels, members: np.ndarray, class_index: int, classes: Sequence[ClassDefinition]
) -> np.ndarray:
    """A building lies under or beside a patch of which the network is sure. Hedges and rocks seldom have one."""
    weights = np.ones(len(voxels.xyz), np.float32)
    is_sure = voxels.class_summary[MEAN_PROBABILITY, members, class_index] >= MIN_ROOF_PROBABILITY
    sure_points, doubtful = voxels.xyz.take(members[is_sure], 0), members[~is_sure]
    roof_points = sure_points.compress(~find_isolated_points(sure_points, MIN_ROOF_VOXELS, ROOF_RADIUS), 0)
    if len(roof_points):
        positions = voxels.xyz.take(doubtful, 0)
        roof_points[:, Z] = positions[:, Z] = 0
        doubtful = doubtful[~select_near_points(positions, roof_points, MAX_ROOF_DISTANCE)]
    weights[doubtful] = ROOFLESS_WEIGHT
    return weights


_CONSTRAINTS: dict[str, Callable[[ClassifiedVoxels, np.ndarray, int, Sequence[ClassDefinition]], np.ndarray]] = {
    "water": constrain_water,
    "wire": _constrain_wires,
    "tower": _constrain_towers,
    "deck": _constrain_decks,
    "roof": _constrain_roofs,
}
