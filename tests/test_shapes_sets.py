"""The layouts that `lidarseg shapes` reads."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import assert_cli_error, write_scene

from lidarseg.io.dispatch import CloudStore
from lidarseg.shapes.datasets import find_shapes
from lidarseg.shapes.views import NormalizedShape

POINTS = np.random.default_rng(0).normal(size=(50, 3)) * (1, 5, 1)
# A square of area 4 at z = 0, and a triangle of area 1 at z = 1.
MESH = "7 2 0\n0 0 0\n2 0 0\n2 2 0\n0 2 0\n0 0 1\n2 0 1\n0 1 1\n4 0 1 2 3\n3 4 5 6\n"


def write_file(path, content, **options):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".las":
        write_scene(path, {"xyz": content}, **options)
    elif isinstance(content, str):
        path.write_text(content)
    else:
        np.savetxt(path, content, **options)


def read_shapes(source):
    with CloudStore() as store:
        return [(shape, *shape.read_points()) for shape in find_shapes(source, store)]


def list_categories(source):
    return [(shape.category, shape.split) for shape, *_ in read_shapes(source)]


def is_upright(shape, xyz, parts):
    return NormalizedShape.from_points(shape, xyz, parts, 64).xyz.std(0).argmax() == 2


def test_modelnet_meshes_are_sampled_by_area():
    write_file("net/desk/train/desk_1.off", "OFF\n# a comment\n" + MESH)
    write_file("net/night_stand/test/night_stand_2.off", "OFF" + MESH.replace("\n", "\r\n"))
    write_file("net/README.txt", "Notes")
    assert list_categories("net") == [("desk", "train"), ("night_stand", "test")]
    for shape, xyz, _ in read_shapes("net"):
        assert shape.unit_meters is None and np.mean(xyz[:, 2] > 0.5) == pytest.approx(0.2, abs=0.03)
        assert xyz[xyz[:, 2] < 0.5, :2].mean(0) == pytest.approx([1, 1], abs=0.05)


def test_resampled_modelnet():
    for split, name in (("train", "night_stand_0001"), ("test", "bed_0002")):
        write_file(f"net/modelnet40_{split}.txt", name + "\n")
        write_file(f"net/{name[:-5]}/{name}.txt", np.c_[POINTS, POINTS], delimiter=",")
    assert list_categories("net") == [("night_stand", "train"), ("bed", "test")]
    assert is_upright(*read_shapes("net")[0])


@pytest.mark.parametrize("normals", [False, True])
def test_shapenet_part_numbers_parts_alike_in_both_layouts(normals):
    write_file("net/synsetoffset2category.txt", "Airplane\t02691156\nChair\t03001627\n")
    part_indices = np.arange(50) % 3
    for name, split in (("a", "train"), ("b", "val"), ("c", "test")):
        write_file(f"net/train_test_split/shuffled_{split}_file_list.json", json.dumps([f"shape_data/03001627/{name}"]))
        if normals:
            write_file(f"net/03001627/{name}.txt", np.c_[POINTS, POINTS, part_indices + 12])
        else:
            write_file(f"net/03001627/points/{name}.pts", POINTS)
            write_file(f"net/03001627/points_label/{name}.seg", part_indices + 1, fmt="%d")
    assert list_categories("net") == [("Chair", "train"), ("Chair", "train"), ("Chair", "test")]
    assert read_shapes("net")[0][2].tolist() == (part_indices + 12).tolist() and is_upright(*read_shapes("net")[0])


def test_hdf5_sets():
    h5py = pytest.importorskip("h5py")

    def write_hdf5(path, **datasets):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.update({"data": POINTS[None], **datasets})

    write_hdf5("scan/main_split/training_objectdataset_augmentedrot_scale75.h5", label=[4])
    write_hdf5("scan/main_split/test_objectdataset_augmentedrot_scale75.h5", label=[14])
    write_hdf5("scan/main_split/training_objectdataset.h5", label=[0])
    assert list_categories("scan") == [("toilet", "test"), ("chair", "train")]
    write_hdf5("parts/ply_data_val0.h5", label=[[1]], pid=np.full((1, 50), 5))
    write_file("parts/all_object_categories.txt", "Airplane\t02691156\nBag\t02773838\n")
    assert list_categories("parts") == [("Bag", "train")]
    assert set(read_shapes("parts")[0][2]) == {5} and is_upright(*read_shapes("parts")[0])
    write_file("broken.h5", "text")
    assert "broken.h5" in assert_cli_error("shapes", "train", "broken.h5")


def test_directories_named_by_class():
    write_file("a/oak/1.las", POINTS)
    write_file("a/oak/notes.txt", "Not a cloud")
    write_file("a/pine/plot 2/1.xyz", POINTS)
    write_file("a/list.csv", "name,height")
    write_file("a/.trash/1.las", POINTS)
    assert list_categories("a") == [("oak", None), ("pine", None)]
    write_file("b/Test/oak/1.las", POINTS)
    write_file("b/train/oak/1.las", POINTS)
    assert list_categories("b") == [("oak", "test"), ("oak", "train")]
    assert list_categories(["a/oak", "a/pine/plot 2"]) == [("oak", None), ("plot 2", None)]


def test_size_is_in_meters_and_noise_is_left_out():
    write_file("meters.las", POINTS)
    write_file(
        "feet.las", np.r_[POINTS, [[0, 0, 90]]] / 0.3048, crs=2263, classification=np.r_[[1] * 50, 7].astype(np.uint8)
    )
    first, second = (
        NormalizedShape.from_points(*row, 64).radius_meters for row in read_shapes(["meters.las", "feet.las"])
    )
    assert first == pytest.approx(second, rel=0.01)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"xyz": POINTS}, "no array 'points'"),
        ({"points": POINTS}, "[objects, points, 3]"),
        ({"points": POINTS[None], "label": [0, 1]}, "'label' has 2"),
        ({"points": POINTS[None], "label": [-1], "class_names": ["a"]}, "no class name"),
        ({"points": POINTS[None] * np.nan, "label": [0]}, "not numbers"),
        ({"points": POINTS[None], "label": np.array([{}])}, "damaged"),
        ({"points": POINTS[None]}, "no class labels"),
    ],
)
def test_bad_archives_are_named(arrays, cause):
    np.savez("bad.npz", **arrays)
    message = assert_cli_error("shapes", "train", "bad.npz")
    assert "bad.npz" in message and cause in message


@pytest.mark.parametrize("text", ["", "OFF\n", "OFF\n" + MESH[:30], "OFF\n" + MESH.replace("5 6", "5 9")])
def test_bad_meshes_are_named(text):
    write_file("net/desk/bad.off", text)
    assert "bad.off" in assert_cli_error("shapes", "train", "net")


def test_published_files(corpus):
    native = corpus / "objects" / "native"
    assert list_categories(native / "ModelNet10") == [("chair", "train"), ("monitor", "test"), ("table", "train")]
    shapes = read_shapes(native / "shapenetcore_partanno_segmentation_benchmark_v0")
    assert {shape.category: parts.min() for shape, _, parts in shapes} == {"Airplane": 0, "Chair": 12, "Table": 47}
    assert [len(xyz) > 100 for _, xyz, _ in read_shapes(native / "dales_objects")] == [True] * 3
