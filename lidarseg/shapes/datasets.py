"""Discovery of the objects that `--data` names: a published dataset, or directories of clouds named by class."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from lidarseg.core.errors import FileError, LidarsegError, UsageError
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.validation import require_condition
from lidarseg.io.discovery import find_clouds
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.formats import LAS_SUFFIXES, PDAL_SUFFIXES, TABLE_SUFFIXES
from lidarseg.shapes import published
from lidarseg.shapes.shape import MAX_OBJECT_POINTS, Shape, ShapePoints

SPLITS_BY_DIRECTORY_NAME = dict(
    train="train", training="train", val="train", validation="train", test="test", testing="test"
)
CLOUD_SUFFIXES = LAS_SUFFIXES + PDAL_SUFFIXES + TABLE_SUFFIXES
_OPEN_LOCK = Lock()  # objects are read in parallel, and `CloudStore` is not thread-safe


def find_shapes(data: Source | Iterable[Source], store: CloudStore, part_field: str | None = None) -> list[Shape]:
    """Return each object in `data` once. `part_field` is the dimension that holds the part codes of a cloud."""
    shapes: list[Shape] = []
    for source in to_path_list(data):
        if source.is_dir():
            source_shapes = _find_directory_shapes(source, store, part_field)
        else:
            paths = find_clouds(source)
            source_shapes = [shape for path in paths for shape in _find_file_shapes(path, None, store, part_field)]
        if not source_shapes:
            raise FileError(source, "holds no objects")
        shapes += source_shapes
    if not shapes:
        raise UsageError("no objects were given; name a file or a directory with --data")
    return list({shape.name: shape for shape in shapes}.values())


def select_split(shapes: Sequence[Shape], split: str | None) -> list[Shape]:
    """Return the objects of `split`: "train", "test" or "all". Those in no split count as "train".

    The default is "test" if any object is in it, and else "all".
    """
    split = split or ("test" if any(shape.split == "test" for shape in shapes) else "all")
    selected_shapes = [shape for shape in shapes if split in ("all", shape.split or "train")]
    if not selected_shapes:
        raise LidarsegError(f"the data has no objects in a '{split}' split")
    return selected_shapes


def _find_directory_shapes(directory: Path, store: CloudStore, part_field: str | None) -> list[Shape]:
    if (directory / published.SHAPENET_CATEGORY_LIST).exists():
        return published.read_shapenet(directory)
    if any(directory.glob("modelnet[14]0_train.txt")):
        return published.read_resampled_modelnet(directory)
    for candidate in (directory, directory / "main_split", directory / "h5_files" / "main_split"):
        if any(candidate.glob("*.h5")):
            return published.read_hdf5_directory(candidate)
    mesh_paths = sorted(path for path in directory.rglob("*.[oO][fF][fF]") if not path.name.startswith("."))
    if not mesh_paths and (npz_path := next(directory.glob("*.npz"), None)):
        raise FileError(directory, f"holds whole datasets; name one of them, such as {npz_path}")
    paths = mesh_paths or _find_clouds_recursively(directory)
    return [shape for path in paths for shape in _find_file_shapes(path, directory, store, part_field)]


def _find_clouds_recursively(directory: Path) -> list[Path]:
    """Search each directory separately, so that one class may be text and the next LAS.

    A table in a directory whose subdirectories hold clouds is an index, and is skipped.
    """
    entries = [path for path in sorted(directory.iterdir()) if not path.name.startswith(".")]
    nested_paths = [path for entry in entries if entry.is_dir() for path in _find_clouds_recursively(entry)]
    has_clouds = any(entry.suffix.lower() in CLOUD_SUFFIXES for entry in entries)
    paths = find_clouds(directory) if has_clouds else []
    if nested_paths:
        paths = [path for path in paths if path.suffix.lower() not in TABLE_SUFFIXES]
    return paths + nested_paths


def _find_file_shapes(path: Path, root: Path | None, store: CloudStore, part_field: str | None) -> list[Shape]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return published.read_npz(path)
    if suffix == ".h5":
        return published.read_hdf5(path)

    # The class is the first directory below `root` that names no split (oak/test/1.laz or test/oak/1.laz),
    # or else the nearest such directory above the file.
    directory_names = path.relative_to(root).parts[:-1] if root else ()
    splits = [SPLITS_BY_DIRECTORY_NAME.get(name.lower()) for name in directory_names]
    split = next(filter(None, splits), None)
    candidate_names = (*directory_names, *(parent.name for parent in path.absolute().parents))
    category = next((name for name in candidate_names if name.lower() not in SPLITS_BY_DIRECTORY_NAME), None)
    if suffix == ".off":
        return [Shape(str(path), path, category, split, partial(published.read_mesh, path))]
    return [Shape(str(path), path, category, split, partial(_read_cloud, path, store, part_field), unit_meters=1.0)]


def _read_cloud(path: Path, store: CloudStore, part_field: str | None) -> ShapePoints:
    with _OPEN_LOCK:
        cloud = store.open_cloud(path)
    require_condition(cloud.point_count > 0, "has no points")
    require_condition(
        cloud.point_count <= MAX_OBJECT_POINTS,
        f"has over {MAX_OBJECT_POINTS:,} points; for a survey, use lidarseg train or predict",
    )
    points = np.concatenate(list(cloud.iter_chunks()))
    points = points[cloud.get_valid_mask(points)]
    return cloud.get_xyz_meters(points).T, cloud.get_field_values(points, part_field) if part_field else None
