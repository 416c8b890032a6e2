"""Files that lidarseg 0.1.0 wrote still open, resume and give the same results. See fixtures/write_v0_1_0.py."""

import json
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
from raw_las import RawLas
from support import compute_agreement, run_cli

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "v0.1.0"
RECORDED = json.loads((FIXTURE_DIRECTORY / "outputs.json").read_text())
# Geometric post-processing changes a few labels of every model.
MIN_LABEL_AGREEMENT = 0.98
MAX_ACCURACY_LOSS = 0.005
MAX_MEDIAN_CONFIDENCE_CHANGE = 1  # per cent
MAX_RELATIVE_LOSS_CHANGE = 0.1  # of a resumed epoch, which draws other samples if augmentation has changed


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)


def rerun_command(name, *options):
    """Run a recorded command again. Return its JSON output, and the one that 0.1.0 gave."""
    return run_cli(*RECORDED[name]["command"].split(), *options, "--json").json, RECORDED[name]["output"]


def assert_contains(actual, expected, compare_values=True, key_path=""):
    """Assert that `actual` has every key of `expected` with a value of the same type. It may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{key_path}.{key}"
            assert_contains(actual[key], value, compare_values, f"{key_path}.{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and (not compare_values or len(actual) == len(expected)), key_path
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected)):
            assert_contains(actual_item, expected_item, compare_values, f"{key_path}[{index}]")
    elif compare_values:
        assert actual == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected), key_path
    elif expected is not None:
        assert isinstance(actual, str) == isinstance(expected, str) and actual is not None, key_path


@pytest.mark.parametrize("name", ["info_cloud", "info_model", "evaluate", "shapes_evaluate", "shapes_predict"])
def test_json_output_is_unchanged(name):
    assert_contains(*rerun_command(name))


def test_fuse_gives_the_same_cloud():
    assert_contains(*rerun_command("fuse", "--overwrite"))
    actual, expected = laspy.read("fused.laz"), laspy.read(FIXTURE_DIRECTORY / "fused.laz")
    assert list(actual.point_format.dimension_names) == list(expected.point_format.dimension_names)
    for name in expected.point_format.dimension_names:
        assert np.allclose(actual[name], expected[name], rtol=1e-5, atol=0), name


def test_the_survey_model_gives_the_same_labels():
    assert_contains(*rerun_command("predict", "--overwrite"), compare_values=False)
    released = FIXTURE_DIRECTORY / "classified.laz"
    assert compute_agreement("classified.laz", released) >= MIN_LABEL_AGREEMENT
    released_accuracy = compute_agreement(released, "fused.laz")
    assert compute_agreement("classified.laz", "fused.laz") >= released_accuracy - MAX_ACCURACY_LOSS
    confidence_change = laspy.read("classified.laz").confidence.astype(int) - laspy.read(released).confidence
    assert np.median(np.abs(confidence_change)) <= MAX_MEDIAN_CONFIDENCE_CHANGE


def test_a_classified_cloud_is_classified_again_without_new_fields():
    run_cli("predict", "classified.laz", "-o", "again.laz", "--model", "survey.safetensors")
    assert RawLas.from_file("again.laz").descriptors == RawLas.from_file("classified.laz").descriptors
    assert compute_agreement("again.laz", "classified.laz") >= MIN_LABEL_AGREEMENT


def test_the_survey_model_can_be_fine_tuned():
    Path("one_step.toml").write_text("epochs = 1\nsteps = 1\nlearning_rate = 1e-5\n")
    options = ("--classes", "titan", "--config", "one_step.toml", "--from", "survey.safetensors")
    run_cli("train", "--data", "fused.laz", *options, "-o", "tuned.safetensors")
    run_cli("predict", "fused.laz", "-o", "tuned.laz", "--model", "tuned.safetensors")
    assert compute_agreement("tuned.laz", "classified.laz") > 0.9


@pytest.mark.parametrize("name", ["train", "shapes_train"])
def test_a_checkpoint_resumes(name):
    actual, expected = rerun_command(name)
    assert_contains(actual, expected, compare_values=False)
    (actual_first, actual_second), (expected_first, expected_second) = actual["history"], expected["history"]
    assert actual_first["loss"] == expected_first["loss"]  # read from the checkpoint
    assert actual_second["steps"] == expected_second["steps"]
    assert actual_second["loss"] == pytest.approx(expected_second["loss"], rel=MAX_RELATIVE_LOSS_CHANGE)
    assert Path(actual["model"]).exists() and not Path(actual["model"]).with_suffix(".checkpoint").exists()
