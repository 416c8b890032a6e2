"""The Titan workflow, end to end."""

import shutil
from pathlib import Path

import laspy
import numpy as np
from support import assert_cli_error, compute_agreement, read_classification, run_cli


def test_a_model_in_the_working_directory_classifies_an_unseen_area(titan, titan_model):
    area = titan / "fused" / "area03.laz"
    shutil.copy(titan_model, "lidarseg-model.safetensors")
    assert "lidarseg-model.safetensors" in run_cli("predict", area, "-o", "out.las").stderr
    scores = run_cli("evaluate", "out.las", "--truth", area, "--json").json
    assert {row["name"] for row in scores["classes"]} == {"Road", "Building", "Grass", "Tree", "Soil", "Powerline"}
    assert scores["oa"] == compute_agreement("out.las", area) > 0.8
    assert laspy.read("out.las").confidence.max() <= 100


def test_fused_input_never_falls_back_to_the_bundled_model(titan):
    area = titan / "fused" / "area03.laz"
    message = assert_cli_error("predict", area, "-o", "out.las")
    assert "lidarseg train" in message and "--model bundled" in message
    run_cli("predict", area, "-o", "out.las", "--model", "bundled")
    assert np.mean(read_classification("out.las")[read_classification(area) == 6] == 6) > 0.9


def test_the_same_input_gives_the_same_file(base, tmp_path):
    for name in ("a.laz", "b.laz"):
        run_cli("predict", base, "-o", name)
    assert (tmp_path / "a.laz").read_bytes() == (tmp_path / "b.laz").read_bytes()
    assert compute_agreement("a.laz", base) > 0.97


def test_sample_polygons_alone_train_all_six_classes():
    run_cli("simulate", "-o", "raw", "--areas", 1, "--size", 80, "--layers", "layers")
    run_cli("fuse", "raw", "-o", "titan", "--level-intensity")
    run_cli("label", "titan", "--layer", "layers/samples.gpkg", "--classes", "titan", "-o", "labeled")
    assert set(np.unique(read_classification("labeled/area01.laz"))) == {0, 2, 3, 11}
    Path("short.toml").write_text("epochs = 2\nsteps = 45\n")
    run_cli("train", "--data", "labeled", "--classes", "titan", "--from", "bundled", "--config", "short.toml")
    run_cli("predict", "titan", "-o", "classified")
    scores = run_cli("evaluate", "classified", "--truth", "titan", "--json").json
    assert set(np.unique(read_classification("classified/area01.laz"))) == {2, 3, 5, 6, 11, 14}
    assert scores["oa"] > 0.7 and scores["miou"] > 0.55

    # The model was trained on leveled files.
    run_cli("fuse", "raw", "-o", "unleveled")
    assert "--level-intensity" in assert_cli_error("predict", "unleveled/area01.laz", "-o", "out.laz")


def test_a_model_of_unleveled_files_accepts_a_leveled_one(titan, titan_model):
    run_cli("fuse", *sorted(titan.glob("raw/area03_c*")), "-o", "leveled.laz", "--level-intensity")
    run_cli("predict", "leveled.laz", "-o", "out.laz", "--model", titan_model)
    assert compute_agreement("out.laz", "leveled.laz") > 0.8
