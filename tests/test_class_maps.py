"""Class maps: how a file's codes are interpreted in training and scoring."""

from pathlib import Path

import numpy as np
import pytest
from support import SCENE_ORIGIN, assert_cli_error, generate_scene, read_classification, run_cli, write_scene

POINTS = generate_scene(40, 3)
TRUE_CODES = POINTS["classification"]
GROUND_COUNT, TREE_COUNT, ROOF_COUNT = (int(np.sum(code == TRUE_CODES)) for code in (2, 5, 6))


def write_file(text, name="map.toml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def train_briefly(*arguments):
    """Train for two steps, which is enough to show the classes that training finds."""
    return run_cli("train", "--epochs", 1, "--config", write_file("steps = 2", "short.toml"), "--data", *arguments)


def get_model_codes():
    return [row["code"] for row in run_cli("info", "lidarseg-model.safetensors", "--json").json["classes"]]


def count_labels(truth, *options):
    scores = run_cli("evaluate", truth, "--truth", truth, "--json", *options).json
    return {row["code"]: row["support"] for row in scores["classes"] if row["support"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[class]]\ncode = 6\nmerge = [5, 5]", {2: GROUND_COUNT, 6: TREE_COUNT + ROOF_COUNT}),
        (
            "[[class]]\ncode = 5\nmerge = [2]\n[[class]]\ncode = 6\nmerge = [5, 6]",
            {5: GROUND_COUNT, 6: TREE_COUNT + ROOF_COUNT},
        ),
        (
            "[[class]]\ncode = 5\nmerge = [6]\n[[class]]\ncode = 6\nmerge = [5]",
            {2: GROUND_COUNT, 5: ROOF_COUNT, 6: TREE_COUNT},
        ),
        ("[[class]]\ncode = 40\nmerge = [41]", {2: GROUND_COUNT, 5: TREE_COUNT, 6: ROOF_COUNT}),
        ("ignore = 5", {2: GROUND_COUNT, 6: ROOF_COUNT}),
        ('others = "ignore"\n[[class]]\ncode = 2\n[[class]]\ncode = 5', {2: GROUND_COUNT, 5: TREE_COUNT}),
        (
            '[[group]]\nfiles = "tr*"\nmap = { 5 = 6 }\n[[group]]\nfiles = "x*"\ndrop = 2',
            {2: GROUND_COUNT, 6: TREE_COUNT + ROOF_COUNT},
        ),
        ("\ufeff[[Class]]\r\nCode = 6.0\r\nMerge = [5]\r\n", {2: GROUND_COUNT, 6: TREE_COUNT + ROOF_COUNT}),
    ],
    ids=["repeated", "chained", "swapped", "unused", "ignored", "others", "groups", "from Windows"],
)
def test_rules_apply_once(text, expected):
    assert count_labels(write_scene("truth.las", POINTS), "--classes", write_file(text)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[class]]\ncode = 5\nmerge = [3]\n[[class]]\ncode = 6\nmerge = [3]", "code 3 is given two meanings"),
        ("[[class]]\ncode = 5\n[[class]]\ncode = 5", "code 5 is given two meanings"),
        ("ignore = [5]\n[[class]]\ncode = 5", "both a class and left out"),
        ("[[class]]\ncode = 5\n[[class]]\ncode = 6\nmerge = [5]", "both a class and merged"),
        ("[[class]]\ncode = 300", "outside 0 to 255"),
        ("[[class]]\ncode = 2.5", "whole number"),
        ("[[class]]\ncode = 2\nCode = 3", "given twice"),
        ("[[class]]\ncode = 2\n[[classes]]\ncode = 3", "given twice"),
        ('[[class]]\nname = "Road"', "'code' is missing"),
        ("[[class]]\ncode = 2\nmerg = [3]", "did you mean 'merge'"),
        ('others = "ignored"', "did you mean 'ignore'"),
        ("", "is empty"),
        ('{"2": "Ground"}', "not valid TOML"),
        ("ignore = " + "[" * 5000, "not valid TOML"),
        ("ignore = [5]".encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_map_is_refused(base, text, cause):
    for command in (("evaluate", base, "--truth", base), ("train", "--data", base)):
        line = assert_cli_error(*command, "--classes", write_file(text))
        assert line.startswith("Error: map.toml: ") and cause in line


def test_a_misspelled_preset_gets_a_suggestion(base):
    assert "did you mean 'titan'" in assert_cli_error("evaluate", base, "--truth", base, "--classes", "titian")


def test_training_shows_the_counts_after_mapping():
    text = '[[class]]\ncode = 20\nname = "Standing"\nmerge = [5, 6]\n[[class]]\ncode = 40\nname = "Unused"'
    rows = [
        line.split()[:3]
        for line in train_briefly(write_scene("in.las", POINTS), "--classes", write_file(text)).stderr.splitlines()
    ]
    assert ["20", "Standing", f"{TREE_COUNT + ROOF_COUNT:,}"] in rows and ["2", "Ground", f"{GROUND_COUNT:,}"] in rows


def test_training_on_one_file_with_unusual_codes():
    write_scene("in.las", POINTS, classification=np.select([TRUE_CODES == 5, TRUE_CODES == 6], [73, 100], 2))
    train_briefly("in.las")
    assert get_model_codes() == [2, 73, 100]
    run_cli("predict", "in.las", "-o", "out.las")
    assert set(read_classification("out.las")) <= {2, 73, 100}


@pytest.mark.parametrize(("code", "cause"), [(0, "no labels"), (1, "no labels"), (2, "only one class")])
def test_training_with_no_labels_is_refused(code, cause):
    assert cause in assert_cli_error("train", "--data", write_scene("in.las", POINTS, classification=code))


def test_0_is_a_class_in_a_table_and_not_in_las():
    labels = np.select([TRUE_CODES == 5, TRUE_CODES == 6], [1, 2], 0)
    np.savetxt(
        "in.csv", np.c_[POINTS["xyz"] + SCENE_ORIGIN, labels], "%.3f,%.3f,%.3f,%d", header="x,y,z,label", comments=""
    )
    assert count_labels("in.csv") == {0: GROUND_COUNT, 1: TREE_COUNT, 2: ROOF_COUNT}
    assert count_labels(write_scene("in.las", POINTS, classification=labels)) == {1: TREE_COUNT, 2: ROOF_COUNT}
    train_briefly("in.csv")
    assert get_model_codes() == [0, 1, 2]


def test_a_channel_that_is_all_class_1_is_unlabeled():
    write_scene("nir.las", POINTS)
    write_scene("green.las", generate_scene(40, 1, seed=1), classification=1)
    run_cli("fuse", "--nir", "nir.las", "--green", "green.las", "-o", "fused.las")
    assert count_labels("fused.las") == {2: GROUND_COUNT, 5: TREE_COUNT, 6: ROOF_COUNT}
