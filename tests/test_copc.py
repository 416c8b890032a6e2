"""COPC output and input, checked with laspy's COPC reader and with PDAL."""

import struct
import tracemalloc
from pathlib import Path

import laspy
import numpy as np
import pytest
from raw_las import LASZIP, RawLas, get_header_field
from support import SCENE_ORIGIN, generate_scene, run_cli, write_scene

from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las import copc, octree, reader
from lidarseg.io.las.reader import LasFile
from lidarseg.io.pdal import execute_pdal_stages

HIERARCHY_ENTRY = struct.Struct("<4iQ2i")
MAX_LEAF_POINTS = 1000


@pytest.fixture(autouse=True, params=["in memory", "on disk"])
def _use_small_nodes(request, monkeypatch):
    monkeypatch.setattr(octree, "MAX_LEAF_POINTS", MAX_LEAF_POINTS)
    if request.param == "on disk":
        monkeypatch.setattr(octree, "MAX_SUBTREE_BYTES", 60_000)
        monkeypatch.setattr(reader, "CHUNK_BYTES", 100_000)
        monkeypatch.setattr(copc, "MAX_BUFFER_BYTES", 0)


def convert_to_copc(source):
    with CloudStore() as store:
        cloud = store.open_cloud(Path(source))
        store.write_cloud(Path("out.copc.laz"), cloud.layout, cloud.iter_chunks(), overwrite=False)
    return laspy.read("out.copc.laz")


def sort_records(las):
    return np.sort(las.points.array.view(f"V{las.points.array.itemsize}"))


def query_with_pdal(**options):
    pytest.importorskip("pdal")
    return sum(map(len, execute_pdal_stages([{"type": "readers.copc", "filename": "out.copc.laz", **options}]).arrays))


def assert_valid_octree(path):
    """Assert that each node has a parent, and holds only points of its cube. Return the point count of each node."""
    with laspy.CopcReader.open(path) as copc_reader:
        info, xyz = copc_reader.copc_info, laspy.read(path).xyz
        assert len(copc_reader.query()) == len(xyz)
    page = Path(path).read_bytes()[info.hierarchy_root_offset :][: info.hierarchy_root_size]
    point_counts, start = {}, 0
    for level, *key, _, _, point_count in HIERARCHY_ENTRY.iter_unpack(page):
        cells = (xyz[start : start + point_count] - (info.center - info.halfsize)) / (2 * info.halfsize / 2**level)
        assert np.abs(cells - 0.5 - key).max() <= 0.5 + 1e-6 and (level, *key) not in point_counts
        point_counts[level, *key] = point_count
        start += point_count
    assert all((level - 1, x // 2, y // 2, z // 2) in point_counts for level, x, y, z in point_counts if level)
    return point_counts


def test_copc_is_the_plain_output_with_an_index(base):
    for name in ("plain.laz", "out.copc.laz"):
        run_cli("predict", base, "-o", name)
    plain_las = laspy.read("plain.laz")
    assert np.array_equal(sort_records(plain_las), sort_records(laspy.read("out.copc.laz")))
    plain, indexed = LasFile(Path("plain.laz")), LasFile(Path("out.copc.laz"))
    assert (indexed.layout.extras, indexed.classes) == (plain.layout.extras, plain.classes)
    for key in (("LASF_Spec", 0), ("LASF_Projection", 2112)):
        assert indexed.layout.get_vlr_data(key) == plain.layout.get_vlr_data(key)
    for name in ("scale", "offset", "bounds", "returns"):
        assert np.array_equal(indexed.layout.header[name], plain.layout.header[name])

    point_counts = assert_valid_octree("out.copc.laz")
    assert len(point_counts) > 4
    with laspy.CopcReader.open("out.copc.laz") as copc_reader:
        overview = copc_reader.query(level=0)
        assert 0 < len(overview) < len(plain_las) and np.ptp(np.array(overview.x)) > 0.9 * np.ptp(plain_las.xyz[:, 0])
    (min_x, min_y), (max_x, max_y) = low, high = np.add.outer([10.0005, 31.0005], SCENE_ORIGIN[:2])
    is_inside = ((plain_las.xyz[:, :2] > low) & (plain_las.xyz[:, :2] < high)).all(axis=1)
    assert query_with_pdal(bounds=f"([{min_x},{max_x}],[{min_y},{max_y}])") == is_inside.sum()


@pytest.mark.parametrize(
    ("version", "point_format", "expected_format"), [("1.2", 0, 6), ("1.2", 3, 7), ("1.4", 8, 8), ("1.4", 9, 6)]
)
def test_other_point_formats_keep_their_fields(version, point_format, expected_format):
    options = {"version": version, "point_format": point_format, "score": np.float32(1.5)}
    source = laspy.read(write_scene("in.las", generate_scene(10), **options))
    output = convert_to_copc("in.las")
    assert (output.point_format.id, output.header.parse_crs().to_epsg()) == (expected_format, 32617)
    assert set(source.point_format.dimension_names) - set(output.point_format.dimension_names) <= {"scan_angle_rank"}
    assert np.array_equal(output.xyz, source.xyz) and (output["score"] == 1.5).all()
    assert np.array_equal(output.header.number_of_points_by_return[:5], source.header.number_of_points_by_return[:5])
    assert query_with_pdal() == len(source)


@pytest.mark.parametrize("point_count", [0, 1, 3000])
def test_identical_points(point_count):
    write_scene("in.las", {"xyz": np.zeros((point_count, 3))})
    assert len(convert_to_copc("in.las")) == point_count == query_with_pdal()


def test_a_distant_outlier_does_not_make_one_huge_node():
    points = generate_scene(40)
    points["xyz"][0] = (900_000, 0, 0)
    source = laspy.read(write_scene("in.las", points))
    assert np.array_equal(sort_records(convert_to_copc("in.las")), sort_records(source))
    assert max(assert_valid_octree("out.copc.laz").values()) < len(source) / 2


def test_memory_does_not_grow_with_the_point_count(monkeypatch):
    monkeypatch.setattr(copc, "MAX_BUFFER_BYTES", 0)
    monkeypatch.setattr(copc, "CHUNK_BYTES", 300_000)
    monkeypatch.setattr(reader, "CHUNK_BYTES", 300_000)
    monkeypatch.setattr(octree, "MAX_SUBTREE_BYTES", 300_000)
    monkeypatch.setattr(octree, "SAMPLING_LEVELS", 4)
    cloud = LasFile(Path(write_scene("in.las", generate_scene(200))))
    convert_to_copc(write_scene("warm_up.las", generate_scene(5)))
    tracemalloc.start()
    try:
        CloudStore().write_cloud(Path("large.copc.laz"), cloud.layout, cloud.iter_chunks(), overwrite=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < Path("in.las").stat().st_size / 3


def test_chunk_size_0_means_variable_size_chunks(base):
    convert_to_copc(base)
    data = bytearray(Path("out.copc.laz").read_bytes())
    chunk_size_offset = data.index(LASZIP[0], 0, get_header_field(data, "points_start")) + 52 + 12
    assert struct.unpack_from("<I", data, chunk_size_offset) == (0xFFFFFFFF,)
    struct.pack_into("<I", data, chunk_size_offset, 0)
    Path("lastools.copc.laz").write_bytes(data)
    run_cli("predict", "lastools.copc.laz", "-o", "actual.laz")
    run_cli("predict", "out.copc.laz", "-o", "expected.las")
    assert np.array_equal(RawLas.from_file("actual.laz").points, RawLas.from_file("expected.las").points)
