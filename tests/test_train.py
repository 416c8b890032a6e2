"""`train`: what it infers from the data, and that a run can be repeated, resumed and distributed."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    CLI_COMMAND,
    assert_cli_error,
    compute_agreement,
    generate_scene,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

from lidarseg.io.model_file import BUNDLED_MODEL_PATH, Model
from lidarseg.training.segmentation import SegmentationTask

TINY_CONFIG = "epochs = 1\nsteps = 1\nbatch = 2\n[network]\npoints = 256\n"


@pytest.fixture(autouse=True)
def _short_epochs(tmp_path):
    (tmp_path / "short.toml").write_text("steps = 12\n[network]\npoints = 1024\n")


def run_training(*arguments, epochs=1):
    return run_cli("train", "--config", "short.toml", "--epochs", epochs, *arguments)


def read_weights(path):
    return np.concatenate([array.ravel() for _, array in sorted(load_file(path).items())])


def test_it_finds_classes_and_inputs_and_holds_out_squares(base):
    result = run_training("--data", base, "--json", epochs=6)
    for expected in (
        "Ground",
        "Building",
        f"{np.sum(read_classification(base) == 6):,}",
        "returns, intensity",
        "held out whole",
    ):
        assert expected in result.stderr
    saved = json.loads(Path("lidarseg-model.json").read_text())
    assert [row["epoch"] for row in saved["history"]] == [1, 2, 3, 4, 5, 6] and saved["settings"]["epochs"] == 6
    assert result.json["validation"]["score"] == saved["history"][-1]["val_score"]
    run_cli("predict", base, "-o", "out.las")
    assert compute_agreement("out.las", base) > 0.95


def test_with_many_files_whole_files_are_held_out_and_test_files_are_never_seen():
    Path("data").mkdir()
    for n in range(8):
        write_scene(f"data/site{n}.las", generate_scene(40, 2, seed=n), corner=(500_000 + 5000 * n, 4_800_000, 0))
    result = run_training("--data", "data", "--test", "site7*", "--json")
    training_names = run_cli("info", "lidarseg-model.safetensors", "--json").json["trained_on"]
    assert len(training_names) == 6 and "site7.las" not in training_names
    run_cli("predict", "data/site7.las", "-o", "out.las")
    assert result.json["test"]["oa"] == pytest.approx(compute_agreement("out.las", "data/site7.las"))


def test_a_seed_and_epochs_repeat_a_run(base):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_training("--data", base, "--seed", seed, "-o", f"{name}.safetensors")
    assert np.array_equal(read_weights("a.safetensors"), read_weights("b.safetensors"))
    assert not np.array_equal(read_weights("a.safetensors"), read_weights("c.safetensors"))


def test_a_killed_run_resumes_to_the_same_model(base):
    arguments = ["train", "--config", "short.toml", "--epochs", "6", "--data", str(base)]
    with subprocess.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.DEVNULL) as running:
        while not Path("lidarseg-model.checkpoint").exists():
            assert running.poll() is None
            time.sleep(0.01)
        running.kill()
    assert "--resume" in assert_cli_error(*arguments)
    assert "another 'seed'" in assert_cli_error(*arguments, "--resume", "--seed", 9)
    assert "Resuming after epoch" in run_cli(*arguments, "--resume").stderr
    run_cli(*arguments, "-o", "whole.safetensors")
    assert np.array_equal(read_weights("lidarseg-model.safetensors"), read_weights("whole.safetensors"))
    assert not Path("lidarseg-model.checkpoint").exists()


def test_minutes_run_the_whole_schedule(base):
    assert "(100% done)" in run_cli("train", "--data", base, "--minutes", 0.05).stderr
    assert "not both" in assert_cli_error("train", "--data", base, "--minutes", 1, "--epochs", 1, status=2)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_other_optimizers_learn(base, optimizer):
    Path("short.toml").write_text(f"steps = 12\noptimiser = '{optimizer}'\n[network]\npoints = 1024\n")
    history = run_training("--data", base, "--json", epochs=2).json["history"]
    assert history[1]["loss"] < history[0]["loss"]


def test_fine_tuning_takes_new_classes_and_bands_and_beats_training_from_scratch(titan):
    Path("short.toml").write_text("steps = 25\n")
    arguments = ("--data", titan / "fused/area01.laz", "--test", titan / "fused/area02.laz", "--classes", "titan")
    tuned = run_training(*arguments, "--from", "bundled", "-o", "tuned.safetensors", "--json").json["test"]
    from_scratch = run_training(*arguments, "--json").json["test"]
    model = run_cli("info", "tuned.safetensors", "--json").json
    assert {"intensity_mir", "intensity_nir", "intensity_green"} <= set(model["inputs"])
    assert {row["code"] for row in model["classes"] if row["terrain"]} == {2, 3, 11}
    assert tuned["miou"] > from_scratch["miou"]


def test_a_field_is_an_input_only_when_asked_for():
    points = generate_scene()
    hidden = np.random.default_rng(0).integers(2, size=len(points["xyz"])).astype(np.uint8)
    write_scene("a.las", points, classification=20 + hidden, echo_width=hidden.astype(np.float32))
    assert run_training("--data", "a.las", "--json").json["validation"]["oa"] < 0.6
    result = run_training("--data", "a.las", "--features", "echo_width", "--overwrite", "--json", epochs=4)
    assert result.json["validation"]["oa"] > 0.95
    assert "echo_width" in assert_cli_error("train", "--data", "a.las", "--features", "echo_wdith", "--overwrite")


def test_a_label_that_means_one_of_several_classes_does_not_teach_the_wrong_one():
    plain, ambiguous = generate_scene(seed=1), generate_scene(seed=2)
    plain["classification"][np.abs(plain["xyz"][:, :2] - (45, 10)).max(1) < 4] = 1
    write_scene("plain.las", plain)
    tree = ambiguous["classification"] == 5
    write_scene(
        "ambiguous.las",
        ambiguous,
        classification=np.where(tree, 1, ambiguous["classification"]),
        corner=(510_000, 4_800_000, 0),
    )
    Path("map.toml").write_text("[[group]]\nfiles = ['ambiguous*']\nmap = { 1 = [1, 5] }\n")
    assert (
        "1/5"
        in run_training("--data", "plain.las", "--data", "ambiguous.las", "--classes", "map.toml", epochs=4).stderr
    )
    run_cli("predict", "ambiguous.las", "-o", "out.las")
    assert np.mean(read_classification("out.las")[tree] == 5) > 0.9


def test_two_processes_train_one_model(base):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = ["train", "--data", str(base), "--config", "short.toml", "--epochs", "6", "--device", "cpu", "--json"]
    result = subprocess.run([*launch, "-m", "lidarseg", *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["history"]) == 6  # printed once
    run_cli("predict", base, "-o", "out.las")
    assert compute_agreement("out.las", base) > 0.95


def test_a_bias_is_added_to_the_saved_model(base):
    run_training("--data", base, "-o", "plain.safetensors")
    Path("short.toml").write_text("steps = 12\n[network]\npoints = 1024\n[bias]\n6 = -2\n")
    run_training("--data", base, "-o", "biased.safetensors")
    plain, biased = (load_file(f"{name}.safetensors")["classify.bias"] for name in ("plain", "biased"))
    assert biased - plain == pytest.approx([0, 0, -2])
    Path("short.toml").write_text("[bias]\n9 = -2\n")
    assert "have 2, 5, 6" in assert_cli_error("train", "--data", base, "--config", "short.toml")


def write_sites(directory, names):
    """Write one small scene for each name, far from the others."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        corner = (500_000 + 5000 * index, 4_800_000, 0)
        write_scene(Path(directory, f"{name}.las"), generate_scene(40, 1, seed=index), corner=corner)


def test_shared_files_name_no_directory(tmp_path):
    private = tmp_path / "jane doe"
    write_sites(private / "tiles", ["a", "b", "c"])
    shutil.copy(BUNDLED_MODEL_PATH, private / "start.safetensors")
    (private / "map.toml").write_text("drop = [65]\n")
    weight = f"[weights]\n'{private / 'tiles' / 'a.las'}' = 2\n"
    (private / "run.toml").write_text(f"classes = 'map.toml'\nepochs = 1\nsteps = 1\nreplay = 0\n{weight}")
    selection = ("--val", private / "tiles" / "b.las", "--test", private / "tiles" / "c*")
    options = ("--from", private / "start.safetensors", "--config", private / "run.toml", *selection)
    run_cli("train", "--data", private / "tiles", *options, "-o", private / "model.safetensors")

    shared_paths = [private / "model.safetensors", private / "model.json", *(private / "model-report").iterdir()]
    assert [path.name for path in shared_paths if b"jane" in path.read_bytes()] == []
    settings = Model.from_source(private / "model.safetensors").metadata.training["settings"]
    assert (settings["start"], settings["classes"], settings["val"]) == ("start.safetensors", "map.toml", ["b.las"])


def test_patterns_never_match_directories_above_the_input(monkeypatch):
    write_sites("nl_project/tiles", ["fr_1", "fr_2", "nl_3", "nl_4"])
    Path("map.toml").write_text("[[group]]\nfiles = ['nl_*']\nmap = { 6 = [40] }\n")
    Path("run.toml").write_text(f"{TINY_CONFIG}[weights]\n'nl_*' = 1000\n")
    area_weights = []
    initialize_task = SegmentationTask.__init__

    def record_weights(task, areas, *arguments):
        area_weights.extend(area.weight for area in areas if area.weight)
        initialize_task(task, areas, *arguments)

    monkeypatch.setattr(SegmentationTask, "__init__", record_weights)
    arguments = ("train", "--data", Path("nl_project/tiles").absolute(), "--config", "run.toml")
    run_cli(*arguments, "--classes", "map.toml", "--val", "nl_*4*")
    metadata = Model.from_source("lidarseg-model.safetensors").metadata
    assert [record.name for record in metadata.trained_on] == ["fr_1.las", "fr_2.las", "nl_3.las"]
    assert [definition.code for definition in metadata.classes] == [2, 5, 6, 40]
    assert np.divide(area_weights, area_weights[0]) == pytest.approx([1, 1, 1000], rel=0.01)

    scores = run_cli(*arguments, "--overwrite", "--test", "nl_*", "--json").json["test"]
    assert [Path(row["file"]).name for row in scores["files"]] == ["nl_3.las", "nl_4.las"]
    for option in ("--val", "--test"):
        assert "matches no file" in assert_cli_error(*arguments, "--overwrite", option, "nl_proj*")


def test_a_directory_outside_the_data_is_tested_and_not_trained_on():
    write_sites("tiles", ["a"])
    write_sites("checked", ["b"])
    Path("run.toml").write_text(TINY_CONFIG)
    result = run_cli("train", "--data", "tiles", "--test", "checked", "--config", "run.toml", "--json")
    assert [Path(row["file"]).name for row in result.json["test"]["files"]] == ["b.las"]
    assert [record.name for record in Model.from_source("lidarseg-model.safetensors").metadata.trained_on] == ["a.las"]


def test_ignored_trees_with_no_vegetation_labels_are_refused():
    points = generate_scene(30, 4, roof=(2, 2, 12, 12))
    is_tree = points["classification"] == 5
    write_scene("in.las", points, classification=np.where(is_tree, 1, points["classification"]))
    line = assert_cli_error("train", "--data", "in.las", "--classes", "basic")
    assert f"{is_tree.mean():.0%} of the points" in line and "code 1" in line and "labelled Vegetation" in line
    assert "--from" in line and not Path("lidarseg-model.safetensors").exists()


def test_a_class_that_is_absent_from_the_scene_is_no_error():
    points = generate_scene(40, 2)
    points = select_points(points, points["classification"] != 5)
    is_ignored = (points["classification"] == 2) & (points["xyz"][:, 1] < 8)
    write_scene("in.las", points, classification=np.where(is_ignored, 1, points["classification"]))
    Path("run.toml").write_text(TINY_CONFIG)
    result = run_cli("train", "--data", "in.las", "--classes", "basic", "--config", "run.toml")
    assert f"Ignored by the class map: {is_ignored.mean():.1%}" in result.stderr


def test_basic_classes_are_refused_on_a_real_tile_whose_trees_are_class_1(corpus):
    line = assert_cli_error("train", "--data", corpus / "als" / "train" / "nl_delft_3.laz", "--classes", "basic")
    assert "code 1" in line and "Vegetation" in line


def test_each_validation_point_is_scored_once():
    write_scene("training.las", generate_scene(40, 1))
    points = generate_scene(40, 1.5, seed=1)
    codes = np.where(points["xyz"][:, 0] < 28, points["classification"], 0)
    write_scene("validation.las", points, classification=codes, corner=(510_000, 4_800_000, 0))
    Path("run.toml").write_text("epochs = 1\nsteps = 1\nbatch = 1\n")
    result = run_cli("train", "--data", ".", "--val", "validation*", "--config", "run.toml", "--json")
    supports = {row["code"]: row["support"] for row in result.json["validation"]["classes"]}
    assert supports == {code: np.sum(codes == code) for code in (2, 5, 6)}


def test_an_empty_starting_model_is_refused(base):
    Path("run.toml").write_text("from = ''\n")
    assert "'from' is empty" in assert_cli_error("train", "--data", base, "--config", "run.toml")
    assert "'from' is empty" in assert_cli_error("train", "--data", base, "--from", "", status=2)
