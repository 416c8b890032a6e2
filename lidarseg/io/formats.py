"""File formats as their names identify them."""

from pathlib import Path

PIPE_PATH = Path("-")  # standard input or standard output
LAS_SUFFIXES = (".las", ".laz")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xyz", ".asc", ".pts", ".npy")
PDAL_SUFFIXES = (".ply", ".e57", ".bpf", ".pcd", ".ptx")  # searched for in directories; PDAL reads more


def is_pipeline_path(path: Path) -> bool:
    """Return whether `path` names a PDAL pipeline. `ept.json` is the index of an Entwine point cloud."""
    return path.suffix.lower() == ".json" and path.name != "ept.json"


def is_copc_path(path: Path) -> bool:
    """Return whether `path` names a Cloud Optimized Point Cloud."""
    return path.name.lower().endswith(".copc.laz")


def is_plain_laz_path(path: Path) -> bool:
    """Return whether `path` names a LAZ file without an octree."""
    return path.suffix.lower() == ".laz" and not is_copc_path(path)
