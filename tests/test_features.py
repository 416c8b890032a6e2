"""Noise flags, flight line alignment, and the features that describe the terrain. Lengths are in voxels."""

import numpy as np
import pytest
from support import generate_scene

from lidarseg.features.blocks import Block, VoxelFeatures
from lidarseg.features.flight_lines import FlightLineCorrections
from lidarseg.features.heights import HEIGHT_ABOVE_TERRAIN
from lidarseg.features.noise import HIGH_OUTLIER, INLIER, LOW_OUTLIER, detect_outliers
from lidarseg.features.walls import DROP_FRACTION, OPPOSITE_DROP_FRACTION, RISE_FRACTION, cast_rays
from lidarseg.geometry.morphology import HeightRaster, rasterize_minimum
from lidarseg.geometry.voxels import get_lowest_points, voxelize_points
from lidarseg.schema.architecture import ARCHITECTURES
from lidarseg.schema.geometry_features import DEFAULT_GEOMETRY, VOXEL_FEATURES, GeometrySpec


def compute_features(xyz, geometry=DEFAULT_GEOMETRY):
    """Return the features of the voxels of `xyz`, and the index of one point of each voxel."""
    rows = np.c_[xyz, np.zeros(len(xyz))].astype(np.float32)
    voxels, order, starts = voxelize_points(rows, int(xyz[:, :2].max()) + 1, geometry.adaptive_layers)
    heights, _, origin = rasterize_minimum(get_lowest_points(voxels), 2.0)
    raster = HeightRaster(heights, origin)
    return VoxelFeatures.from_voxels(geometry, voxels, raster, raster), order[starts[:-1]]


def generate_ground(size=80, density=1.0):
    xy = np.random.default_rng(0).uniform(0, size, (int(size * size * density), 2))
    return np.c_[xy, 0.1 * xy[:, 0]]


def flag_added_points(ground, added):
    outliers = detect_outliers(np.concatenate([ground, added]).astype(np.float32))
    assert (outliers[: len(ground)] == INLIER).all()
    return outliers[len(ground) :]


def test_height_above_terrain_survives_a_slope_a_wide_roof_and_a_low_point():
    points = generate_scene(size=200, density=1.5, roof=(40, 40, 140, 140))
    xyz, codes = points["xyz"], points["classification"]
    xyz[np.argmin(codes == 6)] = 20, 20, -8
    features, point_indices = compute_features(xyz)
    heights = features.floors[:, HEIGHT_ABOVE_TERRAIN]
    assert heights[codes[point_indices] == 6].min() > 4
    assert np.quantile(np.abs(heights[codes[point_indices] == 2]), 0.99) < 0.7


@pytest.mark.parametrize("altitude", [0, 8000, -5000])
def test_scattered_points_and_clouds_are_outliers_at_any_altitude(altitude):
    rng, offset = np.random.default_rng(1), np.array([0, 0, altitude])
    scattered = rng.uniform([0, 0, 40], [80, 80, 900], (200, 3))
    cloud = rng.normal([40, 40, 500], [12, 12, 5], (3000, 3))
    assert (
        flag_added_points(generate_ground() + offset, np.r_[scattered, cloud] + offset) == HIGH_OUTLIER
    ).mean() > 0.99


def test_points_below_a_surface_are_outliers():
    ground = generate_ground(density=3)
    noise = ground[:300] - np.random.default_rng(1).uniform([0, 0, 2], [0, 0, 40], (300, 3))
    assert (flag_added_points(ground, noise) == LOW_OUTLIER).mean() > 0.85


def test_cliffs_high_wires_and_tower_roofs_are_not_outliers():
    ground = generate_ground()
    ground[ground[:, 0] > 60, 2] += 150
    wire = np.c_[np.full(60, 10), np.arange(60), np.full(60, 120)]
    roof = generate_ground(15) + np.array([25, 25, 140])
    assert (flag_added_points(ground, np.r_[wire, roof]) == INLIER).all()


def test_sparse_ground_under_a_canopy_is_not_an_outlier():
    canopy = generate_ground(density=4)
    canopy[:, 2] += 45 - np.random.default_rng(1).exponential(2, len(canopy))
    ground = generate_ground(density=0.03) + np.array([0.2, 0.2, 0])
    assert (detect_outliers(np.r_[ground, canopy].astype(np.float32))[: len(ground)] == INLIER).all()


def test_rays_distinguish_a_roof_a_deck_a_cliff_a_slope_and_a_pit():
    i, j = np.indices((41, 41)) - 20
    is_square = (abs(i) < 10) & (abs(j) < 10)
    surfaces = {"roof": 10 * is_square, "deck": 10 * (abs(i) < 3), "cliff": 20 * (i > -5), "slope": 4 * i}
    surfaces["pit"] = -10 * is_square
    layers = [DROP_FRACTION, RISE_FRACTION, OPPOSITE_DROP_FRACTION]
    rays = {
        name: cast_rays(surface.astype(np.float32), 18)[layers, 20, 20].tolist() for name, surface in surfaces.items()
    }
    assert rays == {
        "roof": [1, 0, 1],
        "deck": [0.75, 0, 0.75],
        "cliff": [0.375, 0, 0],
        "slope": [0, 0, 0],
        "pit": [0, 1, 0],
    }


def test_flight_lines_are_aligned_in_height_and_intensity():
    ground = generate_ground(128, 4)
    lines = np.random.default_rng(1).integers(0, 3, len(ground))
    lines[ground[:, 0] < 40] = 0
    clean = np.c_[ground, lines + 7, np.sin(ground[:, 1] / 9)].astype(np.float32)
    rows = clean.copy()
    rows[:, 2] += np.array([0, 0.4, -0.2])[lines]
    rows[:, 4] += np.array([0, np.log(256), -1])[lines]
    residuals = FlightLineCorrections.from_points(rows, 128, 4).correct_rows(rows) - clean
    assert np.ptp(residuals, axis=0).max() < 0.02


@pytest.mark.parametrize("seed", range(4))
def test_cores_contain_each_voxel_once_and_lie_in_their_blocks(seed):
    rng = np.random.default_rng(seed)
    features, _ = compute_features(rng.random((rng.integers(100, 5000), 3)) * 30)
    target_count = len(features.x) // 2 + 1
    pairs = list(features.partition_blocks(target_count, 256, rng.uniform(0, 7)))
    assert sorted(np.concatenate([core for core, _ in pairs])) == list(range(target_count))
    assert all(set(core) <= set(block) and len(core) < len(block) <= 256 for core, block in pairs)
    filled_pairs = features.partition_blocks(target_count, 256, rng.uniform(0, 7), fills_blocks=True)
    assert all(set(core) <= set(block) and len(block) == min(256, len(features.x)) for core, block in filled_pairs)


def test_a_model_gets_the_features_that_it_names():
    names, xyz = ("far_drop_fraction", "voxel_width", "above_floor"), generate_scene()["xyz"]
    everything, selection = (
        Block.from_voxels(compute_features(xyz, geometry)[0], np.arange(500), ARCHITECTURES["3dgtn"]).geometry
        for geometry in (DEFAULT_GEOMETRY, GeometrySpec(names, adaptive_layers=True))
    )
    assert np.array_equal(selection, everything[:, [VOXEL_FEATURES.index(name) for name in names]])
