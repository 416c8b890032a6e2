"""On a generated layout: no real room of S3DIS has been read."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from support import assert_cli_error, run_cli

RECIPE = Path(__file__).parents[1] / "recipes" / "papers" / "s3dis.toml"
OBJECTS = {  # two corners, in meters, and a color
    "ceiling_1": ((0, 0, 2.5), (3, 2, 2.5), (230, 230, 230)),
    "floor_1": ((0, 0, 0), (3, 2, 0), (120, 80, 40)),
    "wall_1": ((0, 0, 0), (3, 0, 2.5), (90, 160, 200)),
    "wall_2": ((0, 0, 0), (0, 2, 2.5), (90, 160, 200)),
    "table_1": ((1, 0.8, 0.7), (2, 1.6, 0.7), (200, 40, 40)),
    "stairs_1": ((2.4, 1.2, 0.2), (2.9, 1.8, 0.2), (30, 200, 30)),
}


def write_room(directory, seed, count=1500):
    rng = np.random.default_rng(seed)
    (directory / "Annotations").mkdir(parents=True)
    for name, (minimum, maximum, color) in OBJECTS.items():
        rows = np.c_[
            rng.uniform(minimum, maximum, (count, 3)) + np.array([-20, 30, 0]), rng.normal(color, 5, (count, 3))
        ]
        np.savetxt(directory / "Annotations" / f"{name}.txt", rows, "%.3f %.3f %.3f %d %d %d")
    (directory / f"{directory.name}.txt").write_text(
        "".join(f.read_text() for f in (directory / "Annotations").iterdir())
    )
    return directory


@pytest.fixture(scope="module")
def s3dis(tmp_path_factory):
    root = tmp_path_factory.mktemp("s3dis")
    for seed, name in enumerate(["Area_1/office_1", "Area_2/office_1", "Area_5/office_1", "Area_5/hallway_1"]):
        write_room(root / name, seed)
    (root / "Area_5" / "Area_5_alignmentAngle.txt").write_text("## Angles\noffice_1 0\nhallway_1 90\n")
    return root


def test_room_is_read_as_one_labeled_cloud(s3dis):
    run_cli("blocks", s3dis / "Area_1" / "office_1", "-o", "room.laz", "--method", "fps-knn", "--points", 9000)
    las = laspy.read("room.laz")
    assert dict(zip(*np.unique(las.classification, return_counts=True))) == {
        0: 1500,
        1: 1500,
        2: 3000,
        7: 1500,
        12: 1500,
    }
    assert abs(np.mean(las.red[las.classification == 7]) - 200) < 2
    expected = (las.xyz - las.xyz.min(0)) / np.ptp(las.xyz, axis=0)
    assert np.allclose(np.c_[las.room_x, las.room_y, las.room_z], expected)


def test_one_fold_trains_predicts_and_evaluates(s3dis):
    """The recipe, with a small network and a short schedule."""
    paper = RECIPE.read_text().replace("points = 4096", "points = 512")
    short = 'features = ["rgb", "room_x", "room_y", "room_z"]\nsteps = 150\n'
    assert short.splitlines()[0] in paper
    Path("short.toml").write_text(short + paper[paper.index("[network]") :])
    result = run_cli("train", "--data", s3dis, "--config", "short.toml", "--epochs", 1, "--test", "Area_5/*", "--json")
    assert "red, green, blue, room_x, room_y, room_z" in result.stderr
    assert [file["trained_on"] for file in result.json["test"]["files"]] == [False, False]
    run_cli("predict", s3dis / "Area_5" / "*", "-o", "out")
    run_cli("predict", s3dis / "Area_1", "-o", "out")
    assert {path.stem for path in Path("out").iterdir()} == {"Area_5_office_1", "Area_5_hallway_1", "Area_1_office_1"}
    scores = run_cli("evaluate", "out", "--truth", s3dis, "--json").json
    assert [entry["name"] for entry in scores["classes"]] == ["ceiling", "floor", "wall", "table", "clutter"]
    assert sum(entry["support"] for entry in scores["classes"]) == 27000 and scores["oa"] > 0.9


def test_recipe_uses_the_paper_architecture():
    from lidarseg.training.settings import TrainingSettings

    architecture = TrainingSettings.from_config(RECIPE, {}).build_architecture()
    assert (architecture.name, architecture.points) == ("agnet-paper", 4096)


def test_errors_name_the_annotation_file():
    directory = write_room(Path("Area_1/office_1"), 0, count=5)
    with (directory / "Annotations" / "floor_1.txt").open("a") as stream:
        stream.write("1 2 3 4 5\x106\n")
    assert "floor_1.txt: line 6" in assert_cli_error("info", directory)
    (directory / "Annotations" / "chiar_1.txt").write_text("1 2 3 4 5 6\n")
    assert "did you mean 'chair'" in assert_cli_error("info", directory)
