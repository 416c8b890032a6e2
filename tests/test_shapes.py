"""`lidarseg shapes`, on generated balls, poles and lamps."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import assert_cli_error, run_cli, write_scene

from lidarseg import shapes
from lidarseg.shapes.scores import compute_class_scores, compute_part_confusion, compute_part_scores

CLASS_NAMES = ["ball", "lamp", "pole"]
SHORT_CONFIG = "epochs = 2\nsteps = 12\nbatch = 8\n[network]\npoints = 64\n"


def generate_object(name, rng, count=200):
    """Return points and their parts: 0 on a ball, 1 on a pole. A lamp is a ball on a pole."""
    ball = rng.normal(size=(count, 3))
    ball *= rng.uniform(0.8, 1.2) / np.linalg.norm(ball, axis=1, keepdims=True)
    pole = np.c_[rng.normal(0, 0.05, (count, 2)), rng.uniform(-rng.uniform(4, 6), -1.3, count)]
    parts = {"ball": np.zeros(count), "pole": np.ones(count), "lamp": rng.random(count) < 0.5}[name].astype(np.uint8)
    return np.where(parts[:, None], pole, ball), parts


def generate_dataset(seed=0):
    rng, label = np.random.default_rng(seed), np.arange(45) % 3
    points, parts = map(np.stack, zip(*(generate_object(CLASS_NAMES[i], rng) for i in label)))
    return {"points": points, "label": label, "split": np.arange(45) >= 30, "class_names": CLASS_NAMES}, parts


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("objects"), np.random.default_rng(1)
    (directory / "short.toml").write_text(SHORT_CONFIG)
    packed, parts = generate_dataset()
    np.savez(directory / "set.npz", **packed)
    np.savez(directory / "parts.npz", **packed, part=parts + 7 * packed["label"][:, None])
    for name in CLASS_NAMES:
        for split, count in (("train", 6), ("test", 2)):
            (class_directory := directory / "sorted" / name / split).mkdir(parents=True)
            for index in range(count):
                xyz, parts = generate_object(name, rng, int(rng.integers(80, 300)))
                write_scene(class_directory / f"{index}.laz", {"xyz": xyz, "part": parts})
    return directory


def run_training(data_directory, data, *options, output="lidarseg-shapes.safetensors"):
    return run_cli(
        "shapes",
        "train",
        "--data",
        data_directory / data,
        "--config",
        data_directory / "short.toml",
        "-o",
        output,
        *options,
    )


@pytest.fixture(scope="module")
def model(data_directory):
    run_training(data_directory, "sorted", output=data_directory / "sorted.safetensors")
    return data_directory / "sorted.safetensors"


@pytest.mark.parametrize("arch", ["3dgtn", "agnet"])
def test_classifies(data_directory, arch):
    run_training(data_directory, "set.npz", "--arch", arch)
    result = run_cli("shapes", "evaluate", "--data", data_directory / "set.npz", "--json")
    assert (result.json["objects"], result.json["seen_in_training"]) == (15, 0)
    assert min(result.json["oa"], result.json["macc"]) > 0.9
    assert "30 of these 45" in run_cli("shapes", "evaluate", data_directory / "set.npz", "--split", "all").stderr


@pytest.mark.parametrize("arch", ["3dgtn", "agnet"])
def test_segments_parts(data_directory, arch):
    run_training(data_directory, "parts.npz", "--arch", arch)
    scores = run_cli("shapes", "evaluate", data_directory / "parts.npz", "--json").json
    assert min(row["miou"] for row in scores["categories"]) > 0.9
    run_cli("shapes", "predict", data_directory / "parts.npz", "--split", "test", "-o", "points.csv")
    table = np.loadtxt("points.csv", delimiter=",", skiprows=1, usecols=range(5))
    with np.load(data_directory / "parts.npz") as truth:
        assert np.allclose(table[:, :3], truth["points"][30:].reshape(-1, 3), atol=1e-6)
        assert np.mean(table[:, 3] == truth["part"][30:].ravel()) == pytest.approx(scores["oa"])


def test_parts_from_a_field_of_clouds(data_directory):
    assert "--label-field" in assert_cli_error("shapes", "train", data_directory / "sorted", "--task", "parts")
    run_training(data_directory, "sorted", "--task", "parts", "--label-field", "part")
    assert "instance mIoU" in run_cli("shapes", "evaluate", data_directory / "sorted").stdout
    xyz, parts = generate_object("lamp", np.random.default_rng(5))
    write_scene("new.las", {"xyz": xyz})
    assert "--category" in assert_cli_error("shapes", "predict", "new.las")
    (row,) = run_cli("shapes", "predict", "new.las", "--category", "Lamp", "--json").json["objects"]
    assert row["class"] == "lamp" and row["parts"].keys() == {"0", "1"} and sum(row["parts"].values()) == len(parts)


def test_labels_unsorted_clouds(data_directory, model):
    Path("new").mkdir()
    for name in CLASS_NAMES:
        shutil.copy(data_directory / "sorted" / name / "test" / "0.laz", f"new/{name}.laz")
    shutil.copy("new/pole.laz", "=pole.laz")
    run_cli("shapes", "predict", "new", "=pole.laz", "--model", model, "-o", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["class"] for row in rows] == [*CLASS_NAMES, "pole"]
    assert rows[-1]["object"] == "'=pole.laz"
    assert "--overwrite" in assert_cli_error("shapes", "predict", "new", "--model", model, "-o", "out.csv")
    assert "which the model lacks" in assert_cli_error("shapes", "evaluate", "new", "--model", model)
    assert "lamp" in run_cli("shapes", "predict", "new/lamp.laz", "--model", model).stdout.split()


def test_padding_and_order_change_nothing(data_directory):
    """Each class is padded from its own number of points, in another order."""
    packed, rng, results = generate_dataset()[0], np.random.default_rng(0), []
    for name, pad in (("cycled", lambda n: np.arange(200) % n), ("first", lambda n: rng.permutation(200) % n)):
        counts = 40 + 70 * packed["label"]
        points = [xyz[np.r_[pad(n), np.zeros(99 * (name == "first"), int)]] for xyz, n in zip(packed["points"], counts)]
        np.savez(f"{name}.npz", **packed | {"points": points})
        assert (
            "40 points"
            in run_training(data_directory, Path(f"{name}.npz").absolute(), "--epochs", 1, "--overwrite").stderr
        )
        results.append([row["confidence"] for row in shapes.predict(f"{name}.npz", split="test", votes=1)])
    assert results[0] == results[1]


def test_resumed_run_equals_an_uninterrupted_one(data_directory):
    def interrupt_run(fraction):
        if fraction > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shapes.train(data_directory / "set.npz", config=data_directory / "short.toml", progress=interrupt_run)
    assert "--resume" in assert_cli_error("shapes", "train", data_directory / "set.npz")
    assert "Resuming after epoch 1" in run_training(data_directory, "set.npz", "--resume").stderr
    run_training(data_directory, "set.npz", output="whole.safetensors")
    resumed, whole = load_file("lidarseg-shapes.safetensors"), load_file("whole.safetensors")
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)


def test_objects_with_fewer_points_than_the_network_takes(data_directory, model):
    scores = run_cli("shapes", "evaluate", data_directory / "sorted", "--model", model, "--points", 5, "--json").json
    assert scores["objects"] == 6
    config = "epochs = 1\nsteps = 2\nbatch = 2\nholdout = 0.3\n[network]\n"
    packed = generate_dataset()[0]
    np.savez("few.npz", **packed | {"points": packed["points"][:, :20]})
    for arch, network in (("3dgtn", 'csa = "learned"'), ("agnet", "stem_k = 30")):
        Path("few.toml").write_text(config + network)
        run_cli("shapes", "train", "few.npz", "--config", "few.toml", "--arch", arch, "--overwrite")
        assert len(shapes.predict("few.npz", split="test")) == 15


def test_scores_match_worked_examples():
    scores = compute_class_scores(["a", "b"], [0, 0, 0, 1], [0, 0, 1, 1])
    assert (scores["oa"], scores["macc"]) == pytest.approx((3 / 4, (2 / 3 + 1) / 2))
    perfect_matrix = compute_part_confusion([4, 5], np.array([4, 5]), np.array([4, 5]))
    partial_matrix = compute_part_confusion(
        [0, 1, 2], np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1])
    )  # part 2 is absent from both
    scores, partial_miou = (
        compute_part_scores(["a", "b"], [0, 1, 1], [partial_matrix, perfect_matrix, perfect_matrix]),
        (1 / 2 + 2 / 3 + 1) / 3,
    )
    assert scores["instance_miou"] == pytest.approx((partial_miou + 2) / 3)
    assert scores["category_miou"] == pytest.approx((partial_miou + 1) / 2)
    assert scores["oa"] == 7 / 8


def test_invalid_calls_are_refused(data_directory, model, base):
    assert "shape model" in assert_cli_error("predict", base, "-o", "out.las", "--model", model)
    assert "does not exist" in assert_cli_error("shapes", "predict", base)
    assert "--data" in assert_cli_error("shapes", "train", status=2)
    assert "one for each class" in assert_cli_error("shapes", "train", data_directory / "sorted" / "ball")
    assert "no part labels" in assert_cli_error("shapes", "train", data_directory / "set.npz", "--task", "parts")
    assert "normals" in assert_cli_error(
        "shapes", "train", data_directory / "set.npz", "--features", "normal", status=2
    )
    Path("survey.toml").write_text('classes = "titan"')
    assert "surveys only" in assert_cli_error("shapes", "train", data_directory / "set.npz", "--config", "survey.toml")
    Path("notes.json").write_text("{}")
    assert "notes.json: exists" in assert_cli_error(
        "shapes", "train", data_directory / "set.npz", "-o", "notes.safetensors"
    )
    write_scene("dot.las", {"xyz": np.zeros((9, 3))})
    assert "dot.las" in assert_cli_error(
        "shapes", "predict", data_directory / "sorted", "dot.las", "--model", model, "-o", "out.csv"
    )
    assert sorted(path.name for path in Path().iterdir()) == ["dot.las", "notes.json", "survey.toml"]


def test_real_airborne_objects(corpus):
    data = corpus / "objects" / "dales_objects.npz"
    run_cli("shapes", "train", "--data", data, "--epochs", 1)
    assert run_cli("shapes", "evaluate", "--data", data, "--votes", 1, "--json").json["oa"] > 0.8
