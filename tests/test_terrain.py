"""The TIN and the terrain model, against SciPy and known surfaces."""

import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator

from lidarseg.core.array_store import ArrayStore
from lidarseg.geometry.binning import select_bin_minima
from lidarseg.terrain.model import TerrainBuilder
from lidarseg.terrain.triangulation import interpolate_tin


def compute_plane(x, y):
    return 100 + 0.05 * x - 0.02 * y


def interpolate_model(xyz, is_terrain, is_water, x, y, chunk_count=1):
    with ArrayStore() as store:
        builder = TerrainBuilder(store)
        for chunk in np.array_split(np.arange(xyz.shape[1]), chunk_count):
            builder.add_points(xyz[:, chunk], is_terrain[chunk], is_water[chunk])
        return builder.build_model().interpolate_elevations(x, y)


@pytest.mark.parametrize("seed", range(6))
def test_tin_equals_scipy_with_voids_and_uneven_density(seed):
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 100, (2, int(rng.choice([200, 3000, 20_000]))))
    for center in rng.uniform(0, 100, (5, 2, 1)):
        xy = xy[:, (np.hypot(*(xy - center)) > rng.uniform(2, 15)) | (rng.random(xy.shape[1]) < 0.02)]
    z, queries = rng.random(xy.shape[1]), rng.uniform(3, 97, (2, 5000))
    expected = LinearNDInterpolator(xy.T, z)(*queries)
    errors = np.abs(interpolate_tin(np.vstack([xy, z]), *queries) - expected)[~np.isnan(expected)]
    assert np.quantile(errors, 0.995) < 0.005  # the 0.1 mm jitter flips a few nearly cocircular pairs of triangles


def test_tin_of_a_regular_grid_passes_through_its_nodes():
    x, y = np.indices((30, 30)).reshape(2, -1) + 0.5
    z = np.random.default_rng(0).random(len(x))
    assert np.array_equal(interpolate_tin(np.stack([x, y, z]), x, y), z)


@pytest.mark.parametrize("vertex_count", [1, 2])
def test_too_few_vertices_give_the_nearest_elevation(vertex_count):
    vertices = np.array([[0.0, 10], [0, 0], [5, 7]])[:, :vertex_count]
    assert interpolate_tin(vertices, np.array([1.0, 9]), np.array([3.0, 3])).tolist() == [5, vertices[2, -1]]


@pytest.mark.parametrize("seed", range(3))
def test_bin_minima_equal_a_sort(seed):
    rng = np.random.default_rng(seed)
    xyz, scores, mask = rng.uniform(-20, 20, (3, 2000)), rng.integers(0, 3, 2000), rng.random(2000) < 0.8
    expected = {}
    for index in np.lexsort((xyz[0], scores)):
        if mask[index]:
            expected.setdefault(tuple(np.floor(xyz[:2, index] / 4)), index)
    assert sorted(select_bin_minima(xyz, scores, mask, 4.0)) == sorted(expected.values())


def test_a_roof_wider_than_a_cell_is_filled_with_the_plane_around_it():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-50, 650, (2, 150_000))
    on_roof = (np.abs(x - 300) < 300) & (np.abs(y - 300) < 300)
    xyz = np.stack([x, y, compute_plane(x, y) + 12 * on_roof])
    queries = rng.uniform(-40, 640, (2, 5000))
    elevations = interpolate_model(xyz, ~on_roof, np.zeros(len(x), bool), *queries)
    assert np.abs(elevations - compute_plane(*queries)).max() < 0.002


def test_elevations_do_not_depend_on_order_chunks_or_cell_edges():
    rng = np.random.default_rng(1)
    xyz = rng.uniform((150, 150, 0), (350, 350, 3), (8000, 3)).round(2).T
    is_terrain, is_water = np.hypot(xyz[0] - 256, xyz[1] - 240) > 30, np.zeros(8000, bool)
    x, y = np.full(150, 256.0), np.arange(175.3, 325)
    east = interpolate_model(xyz, is_terrain, is_water, x, y)
    order = rng.permutation(8000)
    west = interpolate_model(xyz[:, order], is_terrain[order], is_water, x - 1e-6, y, chunk_count=5)
    assert np.abs(east - west).max() < 1e-4


def test_a_river_keeps_its_slope():
    rng = np.random.default_rng(2)
    x, y = rng.uniform((0, 0), (400, 60), (30_000, 2)).T
    is_water = np.abs(y - 30) < 12
    xyz = np.stack([x, y, 0.01 * x + 2 * ~is_water])
    stations = np.arange(10.0, 390)
    elevations = interpolate_model(xyz, ~is_water, is_water, stations, np.full(len(stations), 30.0))
    assert np.abs(elevations - 0.01 * stations).max() < 0.002


def test_a_query_far_from_all_points_takes_the_nearest_terrain():
    x, y = np.random.default_rng(3).uniform(0, 40, (2, 3000))
    everywhere = np.ones(len(x), bool)
    elevations = interpolate_model(np.stack([x, y, compute_plane(x, y)]), everywhere, ~everywhere, [9e4], [-9e4])
    assert elevations[0] == pytest.approx(compute_plane(40, 0), abs=0.6)
