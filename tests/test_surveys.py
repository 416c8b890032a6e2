"""Whole surveys: no seams between tiles, bounded memory, and one bad file among good ones."""

import os
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import (
    compute_agreement,
    generate_scene,
    invoke_cli,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

from lidarseg.core import array_store
from lidarseg.core.array_store import ArrayStore, SpilledArray
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.predictor import classify_survey
from lidarseg.io.las import reader
from lidarseg.tiling import jobs, slices

POINTS = generate_scene(size=160, density=2, roof=(40, 40, 120, 110))
X, Y, _ = POINTS["xyz"].T
CUT_X, CUT_Y = 77, 71  # through the roof


def write_quadrants(buffer_meters=0.0):
    """Write four tiles into tiles/, and return the mask of each one's points by its name."""
    Path("tiles").mkdir()
    x_masks = (CUT_X + buffer_meters > X, CUT_X - buffer_meters < X)
    y_masks = (CUT_Y + buffer_meters > Y, CUT_Y - buffer_meters < Y)
    masks = {f"t{i}{j}.laz": x_masks[i] & y_masks[j] for i in (0, 1) for j in (0, 1)}
    for name, mask in masks.items():
        write_scene(Path("tiles", name), select_points(POINTS, mask))
    return masks


@pytest.fixture(scope="module")
def merged_output(tmp_path_factory):
    """The prediction for all points as one file."""
    directory = tmp_path_factory.mktemp("merged")
    run_cli("predict", write_scene(directory / "in.laz", POINTS), "-o", directory / "out.laz", "--model", "bundled")
    return laspy.read(directory / "out.laz")


@pytest.mark.parametrize("buffer_meters", [0, 12])
@pytest.mark.parametrize("max_job_points", [1, jobs.MAX_JOB_POINTS])
def test_tiles_get_the_labels_of_their_merged_cloud(merged_output, buffer_meters, max_job_points, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOB_POINTS", max_job_points)
    monkeypatch.setattr(slices, "MIN_SLICE_POINTS", 3000)
    masks = write_quadrants(buffer_meters)
    run_cli("predict", "tiles", "-o", "out")
    for name, mask in masks.items():
        output = laspy.read(Path("out", name))
        assert np.mean(output.classification == merged_output.classification[mask]) > 0.9995
        assert np.mean(output.confidence == merged_output.confidence[mask]) > 0.99


def test_classify_survey_yields_the_labels_that_predict_writes(merged_output):
    masks = write_quadrants()
    clouds = [reader.LasFile(Path("tiles", name)) for name in masks]
    chunks = list(classify_survey(PredictionContext.from_model("bundled"), clouds))
    assert len(chunks) == len(masks)
    for chunk in chunks:
        expected_codes = merged_output.classification[masks[Path(chunk.cloud.name).name]]
        assert np.mean(chunk.codes == expected_codes) > 0.9995
    assert os.listdir() == ["tiles"]


def test_independent_tiles_are_classified_as_single_files():
    write_quadrants()
    run_cli("predict", "tiles", "-o", "out", "--independent")
    run_cli("predict", "tiles/t00.laz", "-o", "single.laz")
    assert np.array_equal(laspy.read("out/t00.laz").points.array, laspy.read("single.laz").points.array)


def test_a_truncated_tile_fails_and_the_others_finish():
    write_quadrants()
    truncated = Path("tiles/t01.laz")
    truncated.write_bytes(truncated.read_bytes()[:-2000])
    result = invoke_cli("predict", "tiles", "-o", "out", "--json")
    assert result.status == 1
    assert [file["status"] for file in result.json["files"]] == ["done", "failed", "done", "done"]
    assert sorted(os.listdir("out")) == ["t00.laz", "t10.laz", "t11.laz"]


def test_real_tiles_agree_with_their_merged_cloud(corpus):
    tiles = sorted(corpus.glob("als/train/fr_montpellier_*"))
    with laspy.open("merged.laz", "w", header=laspy.read(tiles[0]).header) as merged:
        for tile in tiles:
            merged.write_points(laspy.read(tile).points)
    run_cli("predict", "merged.laz", "-o", "merged_out.laz")
    run_cli("predict", *tiles, "-o", "out")
    tile_codes = np.concatenate([read_classification(Path("out", tile.name)) for tile in tiles])
    assert compute_agreement("merged_out.laz", tile_codes) >= 0.995


def test_spilling_changes_no_result_and_leaves_no_file(merged_output, titan, monkeypatch):
    monkeypatch.setattr(array_store, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(reader, "CHUNK_BYTES", 200_000)
    monkeypatch.setattr(slices, "MIN_SLICE_POINTS", 3000)
    Path("scratch").mkdir()
    expected_codes = np.asarray(merged_output.classification)
    order = np.random.default_rng(0).permutation(len(X))
    run_cli("predict", write_scene("in.laz", select_points(POINTS, order)), "-o", "out.laz", "--scratch", "scratch")
    assert compute_agreement("out.laz", expected_codes[order]) > 0.9995
    write_scene("truth.laz", POINTS, classification=expected_codes)
    assert run_cli("evaluate", "out.laz", "--truth", "truth.laz", "--scratch", "scratch", "--json").json["oa"] > 0.9995
    run_cli("fuse", *sorted(titan.glob("raw/area01*")), "-o", "fused.laz", "--scratch", "scratch")
    assert np.array_equal(laspy.read("fused.laz").points.array, laspy.read(titan / "fused/area01.laz").points.array)
    assert not os.listdir("scratch")


def test_stores_share_one_memory_limit_that_freed_arrays_restore(monkeypatch):
    monkeypatch.setattr(array_store, "_PROCESS_USAGE", array_store._MemoryUsage())
    monkeypatch.setattr(array_store, "MAX_MEMORY_BYTES", 1000)
    with ArrayStore() as first_store, ArrayStore() as second_store:
        in_memory = first_store.store_array(np.arange(100.0))
        spilled = second_store.store_array(np.arange(100.0).reshape(50, 2))
        assert isinstance(in_memory, np.ndarray) and isinstance(spilled, SpilledArray)
        assert spilled[48:].tolist() == [[96, 97], [98, 99]]
        del in_memory
        assert isinstance(second_store.store_array(np.arange(100.0)), np.ndarray)
