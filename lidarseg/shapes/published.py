"""Readers for ModelNet, ShapeNet Part and ScanObjectNN as published, and for datasets packed into one .npz file."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.validation import require_condition
from lidarseg.shapes.shape import Shape, ShapePoints, translate_parser_errors

MESH_SAMPLE_POINTS = 4096
SCANOBJECTNN_CLASSES = (
    "bag", "bin", "box", "cabinet", "chair", "desk", "display", "door", "shelf", "table", "bed", "pillow", "sink",
    "sofa", "toilet",
)  # fmt: skip
SCANOBJECTNN_HARDEST_FILE = "objectdataset_augmentedrot_scale75.h5"  # the variant PB_T50_RS
HDF5_CLASS_LISTS = ("shape_names.txt", "all_object_categories.txt")
HDF5_DATASET_NAMES = {"points": "data", "label": "label", "part": "pid"}  # by the key in an .npz file
SHAPENET_CATEGORY_LIST = "synsetoffset2category.txt"
SHAPENET_PART_COLUMN = 6  # after x, y, z and the normal
# ShapeNet Part numbers its 50 parts across all categories, but its .seg files count from 1 in each.
SHAPENET_FIRST_PARTS = dict(
    airplane=0, bag=4, cap=6, car=8, chair=12, earphone=16, guitar=19, knife=22, lamp=24, laptop=28, motorbike=30,
    mug=36, pistol=38, rocket=41, skateboard=44, table=47,
)  # fmt: skip


def read_npz(path: Path) -> list[Shape]:
    """Read a packed dataset. docs/shapes.md lists its arrays."""
    with translate_parser_errors(path), path.open("rb") as stream:
        require_condition(stream.read(2) == b"PK", "is not an .npz archive")
        with np.load(path) as archive:
            arrays = dict(archive)
        require_condition("points" in arrays, "has no array 'points'")
        splits: list[str | None] = [None] * len(arrays["points"])
        if "split" in arrays:
            is_valid_split = bool(np.isin(arrays["split"], (0, 1)).all())
            require_condition(is_valid_split, "needs a 'split' of 0 (train) or 1 (test)")
            splits = ["test" if is_test else "train" for is_test in arrays["split"]]
        class_names = np.asarray(arrays.get("class_names", ())).astype(str).tolist()
        return _unpack_shapes(path, arrays, class_names, splits, y_up="synsets" in arrays)


def read_hdf5(path: Path) -> list[Shape]:
    """Read ScanObjectNN, or PointNet's samples of ModelNet40 or ShapeNet Part. The file name gives the split."""
    try:
        import h5py
    except ImportError:
        raise FileError(path, "is HDF5, which needs h5py: pip install h5py") from None
    class_names = _read_hdf5_class_names(path)
    split = None
    if "test" in path.name:
        split = "test"
    elif "train" in path.name or "val" in path.name:
        split = "train"
    with translate_parser_errors(path), h5py.File(path, "r") as file:
        require_condition("data" in file, "has no dataset 'data'")
        arrays = {key: file[name][:] for key, name in HDF5_DATASET_NAMES.items() if name in file}
        return _unpack_shapes(path, arrays, class_names, [split] * len(arrays["points"]), y_up=True)


def read_hdf5_directory(directory: Path) -> list[Shape]:
    """Read all .h5 files. ScanObjectNN's variants hold the same objects, so only the hardest of them is read."""
    paths = sorted(directory.glob(f"*_{SCANOBJECTNN_HARDEST_FILE}")) or sorted(directory.glob("*.h5"))
    return [shape for path in paths for shape in read_hdf5(path)]


def read_mesh(path: Path) -> ShapePoints:
    """Return MESH_SAMPLE_POINTS points, uniform over the surface of an OFF mesh, or its vertices if it has no faces."""
    lines = _read_token_lines(path)
    require_condition(bool(lines) and lines[0][0].startswith("OFF"), "is not an OFF mesh")
    # In ModelNet, the counts often follow the keyword on its own line, without a space.
    counts = " ".join(lines.pop(0)).removeprefix("OFF").split() or lines.pop(0)
    vertex_count, face_count = int(counts[0]), int(counts[1])
    require_condition(len(lines) >= vertex_count + face_count, "is truncated")
    vertices = np.array([line[:3] for line in lines[:vertex_count]], np.float64)
    if not face_count:
        return vertices, None

    faces = lines[vertex_count : vertex_count + face_count]  # each is its vertex count and its vertex indices
    fan_indices = [(face[1], face[i], face[i + 1]) for face in faces for i in range(2, int(face[0]))]
    triangles = vertices[np.array(fan_indices, np.int64)]
    areas = np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=1)
    require_condition(bool(areas.sum() > 0), "has no surface")
    rng = np.random.default_rng(0)
    sampled_triangles = triangles[rng.choice(len(areas), MESH_SAMPLE_POINTS, p=areas / areas.sum())]
    barycentric_weights = rng.dirichlet((1, 1, 1), MESH_SAMPLE_POINTS)
    return (sampled_triangles * barycentric_weights[:, :, None]).sum(axis=1), None


def read_resampled_modelnet(directory: Path) -> list[Shape]:
    """Read PointNet++'s modelnet40_normal_resampled, whose lists name objects such as night_stand_0001."""
    prefix = "modelnet40" if (directory / "modelnet40_train.txt").exists() else "modelnet10"
    shapes = []
    for split in ("train", "test"):
        for name, *_ in _read_token_lines(directory / f"{prefix}_{split}.txt"):
            path = directory / name.rpartition("_")[0] / f"{name}.txt"
            load_points = partial(_read_resampled_points, path)
            shapes.append(Shape(str(path), path, path.parent.name, split, load_points, y_up=True))
    return shapes


def read_shapenet(directory: Path) -> list[Shape]:
    """Read shapenetcore_partanno_segmentation_benchmark_v0, with or without normals. Papers train on its `val` too."""
    splits: dict[tuple[str, ...], str] = {}  # by synset and object name
    for list_path in sorted(directory.glob("train_test_split/shuffled_*_file_list.json")):
        split = "test" if "test" in list_path.name else "train"
        with translate_parser_errors(list_path):
            splits |= {Path(name).parts[-2:]: split for name in json.loads(list_path.read_bytes())}
    shapes = []
    for tokens in _read_token_lines(directory / SHAPENET_CATEGORY_LIST):
        category, synset = tokens[0], tokens[-1]
        paths = sorted((directory / synset).glob("points/*.pts")) or sorted((directory / synset).glob("*.txt"))
        for path in paths:
            load_points = partial(_read_shapenet_points, path, category)
            shapes.append(Shape(str(path), path, category, splits.get((synset, path.stem)), load_points, y_up=True))
    return shapes


def _read_token_lines(path: Path) -> list[list[str]]:
    """Return the tokens of each line that has any outside a # comment."""
    with translate_parser_errors(path):
        lines = path.read_text("utf-8-sig").splitlines()
    return [tokens for line in lines if (tokens := line.split("#")[0].split())]


def _read_hdf5_class_names(path: Path) -> Sequence[str]:
    if "objectdataset" in path.name:
        return SCANOBJECTNN_CLASSES
    for name in HDF5_CLASS_LISTS:
        if path.with_name(name).exists():
            return [tokens[0] for tokens in _read_token_lines(path.with_name(name))]
    return ()


def _unpack_shapes(
    path: Path, arrays: dict[str, np.ndarray], class_names: Sequence[str], splits: Sequence[str | None], y_up: bool
) -> list[Shape]:
    points, radii = arrays["points"], arrays.get("radius")
    object_count = len(points)
    require_condition(points.ndim == 3 and object_count > 0, "needs points of the shape [objects, points, 3]")
    for key in arrays.keys() & {"label", "category", "part", "radius", "split"}:
        length = len(arrays[key])
        require_condition(length == object_count, f"has {object_count} objects, but '{key}' has {length}")
    if radii is not None:
        require_condition(bool(np.all(np.isfinite(radii) & (radii > 0))), "has a 'radius' that is not above 0")

    categories: Sequence[str | None] = [None] * object_count
    labels = arrays.get("label", arrays.get("category"))
    if labels is not None:
        labels = labels.reshape(object_count)
        has_names = not class_names or 0 <= labels.min() <= labels.max() < len(class_names)
        require_condition(has_names, "has a label with no class name")
        categories = [class_names[label] if class_names else str(label) for label in labels.tolist()]

    shapes = []
    for index, (category, split) in enumerate(zip(categories, splits)):
        load_points = partial(_get_packed_points, points, arrays.get("part"), index)
        unit_meters = None if radii is None else float(radii[index])
        shapes.append(Shape(f"{path}:{index}", path, category, split, load_points, y_up, unit_meters))
    return shapes


def _get_packed_points(points: np.ndarray, parts: np.ndarray | None, index: int) -> ShapePoints:
    return points[index], None if parts is None else parts[index]


def _read_resampled_points(path: Path) -> ShapePoints:
    return np.loadtxt(path, delimiter=",", ndmin=2), None


def _read_shapenet_points(path: Path, category: str) -> ShapePoints:
    table = np.loadtxt(path, ndmin=2)
    if path.suffix == ".txt":
        return table, table[:, SHAPENET_PART_COLUMN]
    label_path = path.parent.with_name("points_label") / f"{path.stem}.seg"
    if not label_path.exists():
        return table, None
    return table, np.loadtxt(label_path, ndmin=1) - 1 + SHAPENET_FIRST_PARTS.get(category.lower(), 0)
