"""The benchmarks' inputs, built from the public tiles when first needed and then cached."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import laspy
import numpy as np
import pyproj

CORPUS = Path(os.environ.get("LIDARSEG_CORPUS", Path(__file__).resolve().parents[2] / "shared" / "data"))
CHANNEL_COUNT = 3
LAYER_SQUARE_METERS, LAYER_SPACING_METERS = 10, 50


@dataclass(frozen=True)
class Dataset:
    """`copy_count` copies of the corpus tiles that match `pattern`, in a row, each with every `stride`-th point."""

    description: str
    pattern: str
    copy_count: int = 1
    stride: int = 1
    step_meters: float = 1000
    is_diagonal: bool = False  # the row, and the tile's long axis, point north-east
    has_wires: bool = False
    is_huge: bool = False  # too large for programs that hold the whole cloud in memory


TOWN, SMALL_TOWN = "als/train/fr_blois_*", "als/train/fr_montpellier_2.laz"
FOREST, SMALL_FOREST = "als/test/br_forest_1.laz", "als/train/us_abby_1.laz"
DATASETS = {
    "small": Dataset("town, 56 thousand points at 22 per m²", SMALL_TOWN),
    "small-sparse": Dataset("town, 56 thousand points at 2 per m²", SMALL_TOWN, 10, 10, 50),
    "dense": Dataset("town, 6.6 million points at 17 per m²", TOWN),
    "sparse": Dataset("town, 6.6 million points at 2 per m²", TOWN, 8, 8),
    "huge": Dataset("town, 66 million points at 17 per m²", TOWN, 10, is_huge=True),
    "huge-sparse": Dataset("town, 66 million points at 2 per m²", TOWN, 80, 8, is_huge=True),
    "forest-small": Dataset("forest, 56 thousand points at 35 per m²", SMALL_FOREST),
    "forest-small-sparse": Dataset("forest, 56 thousand points at 2 per m²", SMALL_FOREST, 16, 16, 40),
    "forest-dense": Dataset("forest, 6.4 million points at 18 per m²", FOREST, 6, 1, 300),
    "forest-sparse": Dataset("forest, 6.6 million points at 2 per m²", FOREST, 56, 9, 300),
    "forest-huge": Dataset("forest, 66 million points at 18 per m²", FOREST, 62, 1, 300, is_huge=True),
    "forest-huge-sparse": Dataset("forest, 66 million points at 2 per m²", FOREST, 558, 9, 300, is_huge=True),
    "corridor": Dataset(
        "a diagonal 20 km power line, 6.1 million points at 3 per m²",
        "als/train/nl_corridor_4.laz",
        copy_count=29,
        stride=5,
        step_meters=700,
        is_diagonal=True,
        has_wires=True,
    ),
}


def generate_parts(dataset: Dataset) -> Iterator[laspy.LasData]:
    """Yield each copy of each tile."""
    paths = sorted(CORPUS.glob(dataset.pattern))
    if not paths:
        raise FileNotFoundError(f"{CORPUS / dataset.pattern} matches no file; set LIDARSEG_CORPUS")
    direction = np.array([np.sqrt(0.5), np.sqrt(0.5)]) if dataset.is_diagonal else np.array([1, 0])
    for tile in map(laspy.read, paths):
        if tile.header.point_format.id < 6:
            tile = laspy.convert(tile, point_format_id=6, file_version="1.4")
        if dataset.is_diagonal:
            rotate_to_diagonal(tile)
        for copy_index in range(dataset.copy_count):
            indices = np.arange(copy_index % dataset.stride, len(tile), dataset.stride)
            part = laspy.LasData(tile.header, tile.points[indices])
            shift = np.rint(copy_index * dataset.step_meters * direction / tile.header.scales[:2]).astype(np.int32)
            part.X, part.Y = part.X + shift[0], part.Y + shift[1]
            yield part


def rotate_to_diagonal(tile: laspy.LasData) -> None:
    """Rotate a long, narrow tile about its centroid, so that it runs from south-west to north-east."""
    positions = np.asarray(tile.x) + 1j * np.asarray(tile.y)
    center = positions.mean()
    long_axis_angle = np.angle(((positions - center) ** 2).mean()) / 2
    rotated = center + (positions - center) * np.exp(1j * (np.pi / 4 - long_axis_angle))
    tile.x, tile.y = rotated.real, rotated.imag


def write_interleaved(dataset: Dataset, paths: list[Path]) -> None:
    """Deal the points out to `paths` in turn."""
    with ExitStack() as stack:
        writers: list[laspy.LasWriter] = []
        for part in generate_parts(dataset):
            writers = writers or [stack.enter_context(laspy.open(path, "w", header=part.header)) for path in paths]
            for index, writer in enumerate(writers):
                writer.write_points(part.points[np.arange(index, len(part), len(writers))])


def write_cloud(dataset: Dataset, path: Path) -> None:
    write_interleaved(dataset, [path])


def write_channels(dataset: Dataset, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    write_interleaved(dataset, [directory / f"c{channel}.laz" for channel in range(1, CHANNEL_COUNT + 1)])


def write_tiles(dataset: Dataset, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for index, part in enumerate(generate_parts(dataset)):
        part.write(directory / f"{index:03}.laz")


def write_table(dataset: Dataset, path: Path) -> None:
    with path.open("w") as stream:
        stream.write("x,y,z,intensity,classification\n")
        for part in generate_parts(dataset):
            columns = np.column_stack([part.xyz, part.intensity, part.classification])
            np.savetxt(stream, columns, fmt="%.2f,%.2f,%.2f,%d,%d")


def write_layer(dataset: Dataset, path: Path) -> None:
    """Write a GeoJSON layer with a square in each occupied cell of a regular grid."""
    corners: set[tuple[float, float]] = set()
    for part in generate_parts(dataset):
        cells = np.unique(np.floor(part.xyz[::100, :2] / LAYER_SPACING_METERS), axis=0)
        corners.update(map(tuple, cells * LAYER_SPACING_METERS))
    outline = LAYER_SQUARE_METERS * np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
    polygons = [{"type": "Polygon", "coordinates": [(outline + corner).tolist()]} for corner in sorted(corners)]
    features = [{"type": "Feature", "properties": {"class": 6}, "geometry": polygon} for polygon in polygons]
    crs = part.header.parse_crs() or pyproj.CRS("EPSG:3857")  # a cloud without a CRS is taken to be in the layer's
    crs_member = {"type": "name", "properties": {"name": crs.to_wkt()}}
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs_member, "features": features}))


INPUT_WRITERS: dict[str, Callable[[Dataset, Path], None]] = {
    "in.laz": write_cloud,  # with the producer's classes
    "channels": write_channels,
    "tiles": write_tiles,
    "table.csv": write_table,
    "layer.geojson": write_layer,
}


def prepare_inputs(dataset_name: str, input_names: Iterable[str], directory: Path) -> None:
    """Write those of `input_names`, which are keys of `INPUT_WRITERS`, that `directory` does not have yet."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in input_names:
        if not (directory / name).exists():
            partial_path = directory / f"partial-{name}"
            INPUT_WRITERS[name](DATASETS[dataset_name], partial_path)
            partial_path.rename(directory / name)
