"""The directory layout of S3DIS: a room's `Annotations` directory has one `CLASS_N.txt` for each object."""

from pathlib import Path

S3DIS_CLASS_NAMES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
S3DIS_CLASS_CODES = {name: code for code, name in enumerate(S3DIS_CLASS_NAMES)}
S3DIS_CLASS_CODES["stairs"] = S3DIS_CLASS_CODES["clutter"]


def list_annotation_files(room: Path) -> list[Path]:
    """Return the files of the room's objects, without hidden ones."""
    return sorted(path for path in (room / "Annotations").glob("*.txt") if not path.name.startswith("."))


def get_annotation_class_name(path: Path) -> str:
    """Return "chair" for `chair_3.txt`."""
    return path.stem.rpartition("_")[0].lower()


def is_s3dis_room(path: Path) -> bool:
    """Return whether `path` is a directory with at least one annotation of an S3DIS class."""
    if not path.is_dir():
        return False
    return any(get_annotation_class_name(file) in S3DIS_CLASS_CODES for file in list_annotation_files(path))


def find_s3dis_rooms(directory: Path, recursive: bool) -> list[Path]:
    """Return the rooms of a room, an area or the whole data set; with `recursive`, those at any depth."""
    patterns = ["**/Annotations"] if recursive else ["Annotations", "*/Annotations", "*/*/Annotations"]
    candidates = (path.parent for pattern in patterns for path in directory.glob(pattern))
    return sorted(filter(is_s3dis_room, candidates))


def get_s3dis_room_name(room: Path) -> str:
    """Return a name such as `Area_5_office_1`. Room names repeat across areas."""
    return "_".join(room.resolve().parts[-2:]).lstrip("/_")
