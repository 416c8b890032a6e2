"""Augmentations of power lines. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.neighbors import find_isolated_points, find_nearest_neighbors
from lidarseg.geometry.voxels import LABEL, Z
from lidarseg.schema.codes import BUILDING, HIGH_VEGETATION, TOWER, UNCLASSIFIED, WIRE
from lidarseg.simulation.wires import sample_power_line
from lidarseg.training.augmentation.window import Window
from lidarseg.training.windows import UNLABELED

LINE_HALF_LENGTH = 130.0
MIN_CLEARANCE = 0.6  # a wire point nearer than this to a crown or a roof is inside it
MIN_WIRE_VOXELS, WIRE_RADIUS_VOXELS = 3, 6.0


def add_power_lines(window: Window, rng: np.random.Generator) -> None:
    """String simulated lines over a real scene, so that the network cannot recognize them by their surroundings."""
    if not (terrain := window.fit_terrain()):
        return
    density = window.measure_density()
    obstacles = np.ascontiguousarray(
        window.rows.compress(window.get_class_mask(HIGH_VEGETATION, BUILDING), 0)[:, : Z + 1]
    )
    lower, upper = window.rows[::8, :Z].min(0), window.rows[::8, :Z].max(0)
    for _ in range(rng.integers(1, 4)):
        has_towers = rng.random() < 0.25
        position = window.rows[rng.integers(len(window.rows)), :Z]
        line = sample_power_line(position, rng.uniform(0, np.pi), LINE_HALF_LENGTH, terrain, density, rng, has_towers)
        xyz = line.xyz.astype(np.float32)
        is_visible = ((lower < xyz[:, :Z]) & (xyz[:, :Z] < upper)).all(1) & (xyz[:, Z] > terrain(xyz) + 1)
        is_visible &= find_nearest_neighbors(obstacles, xyz, 1, MIN_CLEARANCE)[0][:, 0] < 0
        wires, supports = xyz[is_visible & line.is_wire], xyz[is_visible & ~line.is_wire]
        # A wire fills little of the beam, so it is dark and seldom the last return.
        window.append_rows(
            window.create_rows(wires, WIRE, rng, -rng.uniform(0.3, 2.5), transparency=rng.uniform(0.6, 1))
        )
        support_code = TOWER if has_towers else UNCLASSIFIED
        window.append_rows(window.create_rows(supports, support_code, rng, -rng.uniform(0, 1.5), transparency=0.6))


def unlabel_isolated_wires(window: Window) -> None:
    """Thinning leaves single points of wires. They look like any bird or lamp, and would teach to invent wires."""
    if window.has_classes(WIRE) and len(wires := np.flatnonzero(window.rows[:, LABEL] == window.get_label(WIRE))):
        corners = np.floor(window.rows[wires, : Z + 1] / np.float32(window.voxel_meters))
        voxels, voxel_indices = np.unique(corners, axis=0, return_inverse=True)
        is_isolated = find_isolated_points(voxels, MIN_WIRE_VOXELS, WIRE_RADIUS_VOXELS)
        window.rows[wires[is_isolated[voxel_indices.ravel()]], LABEL] = UNLABELED
