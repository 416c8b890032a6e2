"""`blocks`: the blocks and samples that it writes."""

import laspy
import numpy as np
import pytest
from scipy.spatial import cKDTree
from support import assert_cli_error, generate_scene, run_cli, run_cli_process, select_points, write_scene

from lidarseg.commands.blocks import METHODS
from lidarseg.features import block_sampling
from lidarseg.features.block_inputs import build_blocks
from lidarseg.geometry.partition import generate_covering_samples
from lidarseg.inference import classifier


@pytest.fixture(scope="module")
def multi_cell_cloud(tmp_path_factory):
    """A scene over several cells, with noise, whose points carry their own index."""
    points = generate_scene(size=130, density=2)
    points["classification"][:10] = 7
    count = len(points["xyz"])
    return write_scene(
        tmp_path_factory.mktemp("wide") / "wide.laz", points, point_index=np.arange(count, dtype=np.uint32)
    )


def test_every_point_is_in_one_core_with_all_its_fields(multi_cell_cloud):
    result = run_cli("blocks", multi_cell_cloud, "-o", "blocks.laz", "--json").json
    source, output = laspy.read(multi_cell_cloud), laspy.read("blocks.laz")
    assert (result["blocks"], result["points"]) == (output.block.max() + 1, len(output))
    assert np.array_equal(np.sort(output.point_index[output.core == 1]), np.arange(10, len(source)))
    assert (output.core == 0).any() and output.header.parse_crs() == source.header.parse_crs()
    for field in source.point_format.dimension_names:
        assert np.array_equal(output[field], np.asarray(source[field])[output.point_index]), field


def test_blocks_equal_those_that_predict_uses(multi_cell_cloud, monkeypatch):
    predicted_sizes = []

    def record_blocks(*arguments):
        for inputs, point_indices in build_blocks(*arguments):
            predicted_sizes.append(len(point_indices))
            yield inputs, point_indices

    monkeypatch.setattr(classifier, "build_blocks", record_blocks)
    run_cli("predict", multi_cell_cloud, "-o", "out.laz", "--model", "bundled")
    run_cli("blocks", multi_cell_cloud, "-o", "blocks.laz")
    output = laspy.read("blocks.laz")
    assert sorted(np.bincount(output.block, output.core)) == sorted(predicted_sizes)


def test_an_array_has_one_real_point_for_each_voxel(multi_cell_cloud):
    result = run_cli("blocks", multi_cell_cloud, "-o", "blocks.npy", "--points", 1024, "--json").json
    array, source = np.load("blocks.npy"), laspy.read(multi_cell_cloud)
    assert array.shape == (result["blocks"], 1024, 5)
    assert result["columns"] == ["x", "y", "z", "intensity", "classification"]
    distance, nearest = cKDTree(source.xyz).query(array[0, :, :3])
    assert distance.max() < 1e-6 and len(set(nearest)) == 1024
    assert np.array_equal(array[0, :, 3:], np.c_[source.intensity, source.classification][nearest])


def test_samples_are_the_nearest_points_of_a_seed_and_cover_all(multi_cell_cloud):
    run_cli("blocks", multi_cell_cloud, "-o", "samples.laz", "--method", "fps-knn")
    source, output = laspy.read(multi_cell_cloud), laspy.read("samples.laz")
    assert set(np.bincount(output.block)) == {4096}
    assert np.array_equal(np.sort(output.point_index[output.core == 1]), np.arange(10, len(source)))
    first, second = output.xyz[output.block == 0], output.block == 1
    seed = source.xyz[np.linalg.norm(source.xyz[10:] - first[0], axis=1).argmax() + 10]
    assert len(set(cKDTree(source.xyz[10:]).query(seed, 4096)[1] + 10) & set(output.point_index[second])) >= 4094


def test_a_large_cloud_is_sampled_in_parts(multi_cell_cloud, monkeypatch):
    sizes = []

    def record_part(xyz, sample_size):
        sizes.append(len(xyz))
        return generate_covering_samples(xyz, sample_size)

    monkeypatch.setattr(block_sampling, "MAX_SAMPLES_PER_PART", 4)
    monkeypatch.setattr(block_sampling, "generate_covering_samples", record_part)
    run_cli("blocks", multi_cell_cloud, "-o", "samples.las", "--method", "fps-knn", "--points", 64)
    output = laspy.read("samples.las")
    assert max(sizes) <= 256 and np.array_equal(np.sort(output.point_index[output.core == 1]), np.arange(10, 33800))


def test_fused_samples_have_the_papers_columns_and_read_back(titan):
    area = titan / "fused" / "area01.laz"
    run_cli("blocks", area, "-o", "area.npy", "--method", "fps-knn")
    assert np.load("area.npy").shape[1:] == (4096, 7)
    run_cli("blocks", "area.npy", "-o", "back.las", "--method", "fps-knn")
    source, reread = laspy.read(area), laspy.read("back.las")
    fields = ("intensity_mir", "intensity_nir", "intensity_green", "classification")
    rows = [
        np.unique(np.column_stack([las.xyz.round(4), *map(las.__getitem__, fields)]), axis=0)
        for las in (source, reread)
    ]
    assert np.array_equal(rows[0][~np.isin(rows[0][:, -1], (7, 18))], rows[1])


def test_few_points_and_existing_fields_of_the_same_name():
    write_scene("few.las", select_points(generate_scene(), slice(3)), block=np.float32([5, 6, 7]))
    for method in METHODS:
        run_cli("blocks", "few.las", "-o", "out.las", "--method", method, "--overwrite")
        output = laspy.read("out.las")
        assert sorted(output.block[output.core == 1]) == [5, 6, 7] and output.lidarseg_block.min() == 0
    run_cli("blocks", "few.las", "-o", "out.npy", "--method", "fps-knn")
    assert np.load("out.npy").shape == (1, 4096, 5)


def test_refusals_leave_nothing(base, tmp_path):
    write_scene("empty.las", select_points(generate_scene(), slice(0)))
    assert "no points" in assert_cli_error("blocks", "empty.las", "-o", "out.npy")
    assert ".npy" in assert_cli_error("blocks", base, "-o", "out.csv", status=2)
    assert "--points" in assert_cli_error("blocks", base, "-o", "out.laz", "--points", 0, status=2)
    assert "also an input" in assert_cli_error("blocks", base, "-o", base, "--overwrite")
    assert [path.name for path in tmp_path.iterdir()] == ["empty.las"]


def test_input_and_output_can_be_pipes(base):
    process = run_cli_process("blocks", "-", "-o", "-", "--method", "fps-knn", input=base.read_bytes())
    assert laspy.read(process.stdout).core.sum() == len(laspy.read(base))
