"""The Numba kernels against plain references, on seeded random clouds."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.special import softmax

from lidarseg.geometry import jit
from lidarseg.geometry.components import label_components
from lidarseg.geometry.covariance import compute_neighborhood_extents, decompose_covariances
from lidarseg.geometry.morphology import close_raster, open_raster, sum_window
from lidarseg.geometry.neighbors import find_isolated_points, find_nearest_neighbors
from lidarseg.geometry.partition import generate_covering_samples
from lidarseg.geometry.planes import fit_robust_plane, fit_weighted_plane
from lidarseg.geometry.sampling import sample_farthest_points
from lidarseg.geometry.voxels import COUNT, LOW_Z, TOP, VALUES, voxelize_points
from lidarseg.inference.decoding import decode_probabilities, store_probabilities
from lidarseg.inference.labeling import select_classes

with_seeds = pytest.mark.parametrize("seed", range(12))


def generate_cloud(rng, max_count=600):
    """Return a cloud of any size and shape: a slab, a line, a column, or one full of duplicates."""
    xyz = rng.random((rng.integers(1, max_count), 3)) * rng.choice([0, 0.1, 5, 30], 3, p=[0.1, 0.1, 0.4, 0.4])
    return (xyz.round(0) if rng.random() < 0.3 else xyz).astype(np.float32)


def make_rows(xyz, *columns):
    return np.c_[(xyz, np.zeros(len(xyz)), *columns)].astype(np.float32)


@with_seeds
def test_nearest_neighbors_are_exact(seed):
    rng = np.random.default_rng(seed)
    points, queries = generate_cloud(rng), generate_cloud(rng) - 1
    k, radius = int(rng.integers(1, 20)), rng.choice([np.inf, 2.5])
    indices, distances = find_nearest_neighbors(points, queries, k, radius)
    squared = cdist(queries, points, "sqeuclidean")
    padded = np.c_[np.where(squared <= radius**2, squared, np.inf), np.full((len(queries), k), np.inf)]
    expected = np.sort(padded)[:, :k]
    np.testing.assert_allclose(distances, expected, rtol=1e-4, atol=1e-6)
    exists = np.isfinite(distances)
    np.testing.assert_allclose(np.take_along_axis(squared, indices, 1)[exists], expected[exists], rtol=1e-4, atol=1e-6)


@with_seeds
def test_each_sample_is_the_farthest_point(seed):
    points = generate_cloud(np.random.default_rng(seed))
    order = sample_farthest_points(points, len(points) // 3 + 1)
    gaps = np.minimum.accumulate(cdist(points[order], points))
    np.testing.assert_allclose(gaps[np.arange(len(order) - 1), order[1:]], gaps[:-1].max(1), rtol=1e-4, atol=1e-6)


@with_seeds
def test_fixed_voxels_hold_the_means_of_their_points_in_any_order(seed):
    rng = np.random.default_rng(seed)
    xyz = generate_cloud(rng)
    rows = make_rows(xyz, rng.random(len(xyz)))
    table, order, starts = voxelize_points(rows, 32, False)
    assert len(table) == len(np.unique(np.floor(xyz), axis=0)) and sorted(order) == list(range(len(xyz)))
    for voxel, members in zip(table, np.split(rows[order], starts[1:-1])):
        assert len(np.unique(np.floor(members[:, :3]), axis=0)) == 1 and voxel[COUNT] == len(members)
        np.testing.assert_allclose(voxel[[0, 1, 2, VALUES]], members[:, [0, 1, 2, 4]].mean(0), atol=1e-3)
        assert (voxel[LOW_Z], voxel[TOP]) == (members[:, 2].min(), members[:, 2].max())
    np.testing.assert_allclose(voxelize_points(rng.permutation(rows), 32, False)[0], table, atol=1e-5)


@with_seeds
def test_adaptive_voxels_start_at_their_lowest_point_at_any_absolute_height(seed):
    rng = np.random.default_rng(seed)
    xyz = np.round(rng.random((500, 3)) * [3, 3, 20] * 64) / 64  # exact in float32
    expected_counts = []
    for column in np.unique(np.floor(xyz[:, :2]), axis=0):
        heights = np.sort(xyz[(np.floor(xyz[:, :2]) == column).all(1), 2])
        while len(heights):
            expected_counts.append(np.count_nonzero(heights < heights[0] + 1))
            heights = heights[expected_counts[-1] :]
    for offset in (0, 0.375, -1000.5):
        table, _, _ = voxelize_points(make_rows(rng.permutation(xyz) + np.array([0, 0, offset])), 4, True)
        assert table[:, COUNT].tolist() == expected_counts


@with_seeds
def test_eigenvalues_match_numpy(seed):
    points = np.r_[generate_cloud(np.random.default_rng(seed)), np.zeros((1, 3), np.float32)]
    covariance = np.cov(points.T, bias=True)
    expected, tolerance = np.linalg.eigvalsh(covariance)[::-1], 1e-5 * (1 + covariance.trace())
    axes = decompose_covariances(covariance[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2], None])[:, 0]
    np.testing.assert_allclose(axes[:3] ** 2, expected, atol=tolerance)
    if expected[1] > 1e-3:  # a line has no single normal
        np.testing.assert_allclose(covariance @ axes[3:], expected[2] * axes[3:], atol=tolerance)
    extents = compute_neighborhood_extents(points, np.arange(len(points), dtype=np.int32)[None])[0]
    np.testing.assert_allclose(extents**2, expected, atol=tolerance)


@with_seeds
def test_morphology_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    raster, radius = rng.random(rng.integers(1, 40, 2), np.float32), int(rng.integers(1, 20))
    size = 2 * radius + 1
    eroded, opened = open_raster(raster, radius)
    np.testing.assert_array_equal(eroded, ndimage.grey_erosion(raster, size, mode="nearest"))
    np.testing.assert_array_equal(opened, ndimage.grey_opening(raster, size, mode="nearest"))
    np.testing.assert_array_equal(close_raster(raster, radius), ndimage.grey_closing(raster, size, mode="nearest"))
    expected_sums = ndimage.uniform_filter(raster, size, mode="constant") * size**2
    np.testing.assert_allclose(sum_window(raster, radius), expected_sums, rtol=1e-4)


@with_seeds
def test_planes_match_least_squares_and_resist_outliers(seed):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(0, 3, (40, 3)), rng.random(40)
    design = np.c_[np.ones(40), points[:, :2]]
    expected = np.linalg.lstsq(design * np.sqrt(weights)[:, None], points[:, 2] * np.sqrt(weights))[0]
    np.testing.assert_allclose(fit_weighted_plane(points, weights, 0.0), expected, atol=1e-6)
    points[:, 2] = design @ [5, 0.2, -0.1]
    points[:8, 2] -= rng.uniform(4, 30, 8)
    np.testing.assert_allclose(fit_robust_plane(points, (2.0, 0.8, 0.3, 0.2)), [5, 0.2, -0.1], atol=0.01)


@with_seeds
def test_components_match_scipy(seed):
    first, second = np.random.default_rng(seed).integers(0, 80, (2, 60), np.int32)
    _, expected = connected_components(coo_array((np.ones(60), (first, second)), (80, 80)), directed=False)
    assert label_components(80, first, second).tolist() == expected.tolist()


@with_seeds
def test_fps_knn_samples_cover_the_cloud(seed):
    xyz = generate_cloud(np.random.default_rng(seed))
    samples = list(generate_covering_samples(xyz, 64))
    assert set(np.concatenate(samples)) == set(range(len(xyz)))
    assert {len(sample) for sample in samples} == {min(64, len(xyz))}


@with_seeds
def test_isolated_points_have_few_points_nearby(seed):
    xyz = np.random.default_rng(seed).normal(0, 6, (600, 3)).astype(np.float32)
    assert find_isolated_points(xyz, 5, 5.0).tolist() == ((cdist(xyz, xyz) <= 5).sum(1) < 5).tolist()


def test_decoding_matches_numpy():
    rng, codes = np.random.default_rng(0), np.array([2, 5, 6, 9], np.uint8)
    probabilities = softmax(rng.normal(0, 4, (500, 4)).astype(np.float32), 1)
    quantized, class_indices = np.zeros((500, 4), np.uint8), rng.integers(0, 4, 500, np.int32)
    store_probabilities(probabilities[::-1].copy(), np.arange(500, dtype=np.int32)[::-1].copy(), quantized)
    results = decode_probabilities(quantized, class_indices, codes, True)
    assert results[:, 0].tolist() == codes[class_indices].tolist()
    np.testing.assert_allclose(results[:, 1], (100 * probabilities[np.arange(500), class_indices]).clip(1), atol=0.71)
    np.testing.assert_allclose(results[:, 2], -100 * (probabilities * np.log(probabilities)).sum(1) / np.log(4), atol=3)
    np.testing.assert_allclose(results[:, 3:], 100 * probabilities, atol=0.71)


def test_a_kernel_runs_when_its_cache_directory_is_full(monkeypatch):
    attempts = []

    def fail_to_save(*arguments):
        attempts.append(arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", fail_to_save)

    @jit.kernel
    def add_one(value):
        return value + 1

    assert add_one(2) == 3 and len(attempts) == 1


@pytest.mark.parametrize("class_count", [2, 10, 16, 40])
def test_the_selected_class_has_the_greatest_weighted_probability_in_its_roles(class_count):
    rng = np.random.default_rng(class_count)
    probabilities = rng.choice([0, 0, 30, 200], (300, class_count)).astype(np.uint8)
    weights, roles = (
        rng.choice([0, 1, 4], (300, class_count)).astype(np.float32),
        np.resize(np.uint8([4, 1]), class_count),
    )
    scores = np.where(roles == 1, (probabilities + 0.01) * weights, -1)
    assert select_classes(probabilities, weights, roles, 3).tolist() == scores.argmax(1).tolist()
