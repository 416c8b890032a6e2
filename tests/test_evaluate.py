"""`evaluate`, and `predict --truth`."""

import os
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    generate_scene,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

# Table IV of the 3DGTN paper, which has the predictions in its rows.
TABLE_IV = np.array(
    [
        [200355, 14692, 49, 7, 6274, 0],
        [29709, 871560, 11144, 612, 14449, 0],
        [203, 7869, 925649, 1281, 18, 424],
        [71, 648, 2513, 108529, 2, 14],
        [6691, 10628, 103, 162, 26802, 0],
        [5, 15, 323, 0, 0, 7036],
    ]
)


def write_codes(path, codes, **options):
    xyz = np.zeros((len(codes), 3))
    xyz[:, 0], xyz[:, 1] = np.divmod(np.arange(len(codes)), 1000)
    return write_scene(path, {"xyz": xyz, "classification": np.array(codes, np.uint8)}, **options)


def evaluate_files(predicted, truth, *options):
    return run_cli("evaluate", predicted, "--truth", truth, "--json", *options).json


def evaluate_codes(predicted, truth, *options):
    return evaluate_files(write_codes("predicted.las", predicted), write_codes("truth.las", truth), *options)


def get_class_values(result, key):
    return [row[key] for row in result["classes"]]


@pytest.fixture
def scene_pair():
    """A scene in truth.las, and its prediction, of which every tenth point is incorrect."""
    truth = generate_scene(40)
    write_scene("truth.las", truth)
    is_error = np.arange(len(truth["xyz"])) % 10 == 0
    return truth, truth | {"classification": np.where(is_error, 9, truth["classification"]).astype(np.uint8)}


def test_the_papers_confusion_matrix_gives_the_papers_scores():
    codes = np.array([11, 6, 3, 5, 2, 14])
    predicted, truth = (np.repeat(codes[index.ravel()], TABLE_IV.ravel()) for index in np.indices((6, 6)))
    result = evaluate_codes(predicted, truth, "--classes", "titan")
    assert (round(100 * result["oa"], 2), round(100 * result["miou"], 2)) == (95.20, 82.05)
    assert result["matrix"] == TABLE_IV.T.tolist()
    assert get_class_values(result, "name") == ["Road", "Building", "Grass", "Tree", "Soil", "Powerline"]
    assert get_class_values(result, "precision") == pytest.approx(
        [0.9050, 0.9397, 0.9895, 0.9709, 0.6038, 0.9535], abs=1e-4
    )
    assert get_class_values(result, "recall") == pytest.approx(
        [0.8453, 0.9626, 0.9850, 0.9814, 0.5637, 0.9414], abs=1e-4
    )
    assert result["mean_f1"] == pytest.approx(0.8863, abs=5e-4)


def test_scores_of_a_small_case_match_a_manual_calculation():
    result = evaluate_codes([2, 2, 2, 6, 6, 6, 6, 2], [2, 2, 2, 2, 2, 6, 6, 6])
    assert result["matrix"] == [[3, 2], [1, 2]] and get_class_values(result, "support") == [5, 3]
    assert [result[key] for key in ("oa", "miou", "kappa")] == pytest.approx([5 / 8, (3 / 6 + 2 / 5) / 2, 0.25])
    stdout = run_cli("evaluate", "predicted.las", "--truth", "truth.las").stdout
    assert "truth in rows" in stdout and "OA 62.50%" in stdout and "Building" in stdout


def test_absent_classes_are_named_and_only_true_ones_are_averaged():
    result = evaluate_codes([2, 2, 9, 2], [2, 2, 2, 6])
    assert get_class_values(result, "iou") == [0.5, 0, None] and result["miou"] == 0.25
    assert ["Water" in result["remarks"][0], "Building" in result["remarks"][1]] == [True, True]


def test_points_without_a_label_are_not_scored():
    write_codes("predicted.las", [2] * 7)
    legacy = {"version": "1.2", "point_format": 1}
    write_codes("truth.las", [2, 1, 0, 7, 18, 12, 6], withheld=np.arange(7) == 6, **legacy)
    assert get_class_values(evaluate_files("predicted.las", "truth.las"), "support") == [1, 1]
    assert "no labelled points" in assert_cli_error(
        "evaluate", "predicted.las", "--truth", write_codes("none.las", [0] * 7)
    )


@pytest.mark.parametrize("change", ["shuffled", "rescaled", "both", "more points"])
def test_points_are_matched_by_position(scene_pair, change):
    truth, predicted = scene_pair
    expected = evaluate_files(write_scene("plain.las", predicted), "truth.las")
    assert expected["oa"] == 0.9
    options = {}
    if change == "more points":
        predicted = {key: np.r_[values[:99] + (key == "xyz") * 100, values] for key, values in predicted.items()}
    if change in ("shuffled", "both"):
        predicted = select_points(predicted, np.random.default_rng(0).permutation(len(truth["xyz"])))
    if change in ("rescaled", "both"):
        predicted, options = (
            predicted | {"xyz": predicted["xyz"] + 7},
            {"scale": 0.002, "corner": np.subtract(SCENE_ORIGIN, 7)},
        )
    assert (
        evaluate_files(write_scene("predicted.laz", predicted, **options), "truth.las")["matrix"] == expected["matrix"]
    )


def test_points_at_one_position_are_distinguished_by_their_other_fields():
    coincident = {"xyz": np.zeros((3, 3)), "classification": np.array([2, 5, 6]), "gps_time": np.arange(3.0)}
    coincident["xyz"][2] = 5
    assert (
        evaluate_files(
            write_scene("predicted.las", select_points(coincident, [2, 1, 0])), write_scene("truth.las", coincident)
        )["oa"]
        == 1
    )


@pytest.mark.parametrize("change", ["moved", "fewer", "another scene"])
def test_different_points_are_refused_and_leave_no_report(scene_pair, change):
    _, predicted = scene_pair
    other = {
        "moved": predicted | {"xyz": predicted["xyz"] + (0, 0, 0.5)},
        "fewer": select_points(predicted, slice(1, None)),
        "another scene": generate_scene(40, seed=1),
    }[change]
    message = assert_cli_error(
        "evaluate", write_scene("predicted.las", other), "--truth", "truth.las", "--report", "report"
    )
    assert "predicted.las" in message and "not the same cloud" in message and not Path("report").exists()


def test_a_preset_merges_both_sides():
    assert evaluate_codes([3, 5, 4, 2, 6], [5, 4, 3, 2, 9], "--classes", "basic")["matrix"] == [[1, 0], [0, 3]]


def test_a_class_map_names_merges_ignores_and_allows_alternatives():
    Path("map.toml").write_text(
        'ignore = [9]\n[[class]]\ncode = 2\nname = "Earth"\nmerge = [11]\n'
        '[[group]]\nfiles = ["truth*"]\nmap = { 1 = [1, 5] }\n'
    )
    result = evaluate_codes([2, 11, 6, 5, 1, 6], [11, 2, 9, 1, 1, 1], "--classes", "map.toml")
    assert get_class_values(result, "name") == ["Earth", "Other", "High vegetation", "Building"]
    assert result["matrix"] == [[2, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert "did you mean 'titan'" in assert_cli_error(
        "evaluate", "predicted.las", "--truth", "truth.las", "--classes", "titen"
    )


def test_the_truth_may_be_another_field_of_the_same_file():
    write_codes("both.las", [2, 2, 6, 6], label=np.array([2, 6, 6, -1], np.int16))
    assert evaluate_files("both.las", "both.las", "--label-field", "label")["matrix"] == [[1, 0], [1, 1]]
    assert "against itself" in run_cli("evaluate", "both.las", "--truth", "both.las").stderr
    assert "'label'" in assert_cli_error("evaluate", "both.las", "--truth", "both.las", "--label-field", "lable")


def test_directories_are_paired_by_name_and_the_worst_file_comes_first():
    os.mkdir("predicted"), os.mkdir("truth")
    for name, codes in (("a", [2, 2, 6]), ("b", [6, 6, 6])):
        write_codes(f"predicted/{name}.laz", codes), write_codes(f"truth/{name}.las", [2, 2, 6])
    write_codes("truth/c.las", [2])
    assert [file["oa"] for file in evaluate_files("predicted", "truth")["files"]] == [1, 1 / 3]
    result = run_cli("evaluate", "predicted", "--truth", "truth")
    assert result.stdout.index("b.laz") < result.stdout.index("a.laz") and "1 of the 3 truth files" in result.stderr
    write_codes("predicted/d.laz", [2])
    assert "d.laz: no truth" in assert_cli_error("evaluate", "predicted", "--truth", "truth")


def test_scores_on_a_training_file_come_with_a_notice(titan, titan_model):
    training_cloud = laspy.read(titan / "fused" / "area01.laz")
    training_cloud.points = training_cloud.points[np.arange(len(training_cloud.points))[::-1]]
    training_cloud.write("renamed.las")
    for truth, trained_on in (("renamed.las", True), (titan / "fused" / "area03.laz", False)):
        run_cli("predict", truth, "-o", "out.las", "--model", titan_model, "--overwrite")
        result = run_cli("evaluate", "out.las", "--truth", truth, "--json")
        assert ("was trained on" in result.stderr) == result.json["files"][0]["trained_on"] == trained_on


def test_predict_scores_against_its_own_input(base):
    result = run_cli("predict", base, "-o", "out.laz", "--truth", base, "--classes", "basic", "--json").json["scores"]
    assert result["matrix"] == evaluate_files("out.laz", base, "--classes", "basic")["matrix"]
    assert sum(get_class_values(result, "support")) == len(read_classification(base))
    run_cli("predict", base, "-o", "plain.laz")
    assert Path("plain.laz").read_bytes() == Path("out.laz").read_bytes()
    assert "kept their input class" in run_cli("predict", base, "-o", "kept.laz", "--truth", base, "--keep", 2).stderr


def test_predict_with_a_truth_of_other_points_writes_nothing(scene_pair):
    write_scene("other.las", generate_scene(40, seed=1))
    assert "not the same cloud" in assert_cli_error("predict", "other.las", "-o", "out.las", "--truth", "truth.las")
    assert "does not exist" in assert_cli_error("predict", "other.las", "-o", "out.las", "--truth", "missing.las")
    assert "need --truth" in assert_cli_error("predict", "other.las", "-o", "out.las", "--classes", "basic", status=2)
    assert not Path("out.las").exists()
    assert "also an input" in assert_cli_error(
        "predict", "other.las", "-o", "truth.las", "--truth", "truth.las", "--overwrite"
    )
