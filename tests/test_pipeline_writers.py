"""A pipeline's writers: LAS options, other formats, rasters and vectors, and incomplete outputs."""

import gc
import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import laspy
import numpy as np
import pyogrio
import pytest
import rasterio
from pipeline_support import PASS_THROUGH, sample_raster, write_legacy_cloud, write_pipeline
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    generate_scene,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

from lidarseg.io.las.reader import LasFile
from lidarseg.io.pdal import execute_pdal_stages

NORMALIZE = {"type": "filters.lidarseg.normalize"}


@contextmanager
def limit_file_size(byte_count):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        signal.signal(signal.SIGXFSZ, previous_handler)


def read_pixels(path):
    with rasterio.open(path) as raster:
        return raster.read()


def read_sorted_field(path, name):
    """Return a field's decoded values, with NaN for no-data, in an order that does not depend on the file's."""
    cloud = LasFile(Path(path))
    records = np.concatenate(list(cloud.iter_chunks()))
    return cloud.get_field_values(records, name)[np.lexsort([records["X"], records["Y"]])]


@pytest.mark.parametrize(
    "writer",
    [
        {"filename": "out.csv"},
        {"filename": "out.ply"},
        {"filename": "out.pcd"},
        {"filename": "out.bpf"},
        {"filename": "out.e57"},
        {"filename": "out.las", "system_id": "example"},
        {"filename": "out.las"},
        {"filename": "out.tif", "type": "writers.gdal", "resolution": 0.25},
        {"filename": "out.shp", "type": "writers.ogr"},
    ],
    ids=str,
)
def test_truncated_output_fails_and_leaves_no_file(base, writer):
    path = write_pipeline(base, writer)
    with limit_file_size(100_000):
        assert_cli_error("run", path)
        gc.collect()  # runs the destructors of PDAL's writers, which write again
    assert [file.name for file in Path().iterdir()] == [path]


def test_outputs_appear_together_or_not_at_all(base):
    first_writer = {"type": "writers.las", "filename": "first.las"}
    path = write_pipeline(base, first_writer, {"type": "filters.range", "limits": "Undefined[1:2]"}, "second.las")
    assert "Undefined" in assert_cli_error("run", path)
    assert [file.name for file in Path().iterdir()] == [path]
    Path("first.las").write_text("existing")
    assert "--overwrite" in assert_cli_error("run", write_pipeline(base, first_writer))
    assert Path("first.las").read_text() == "existing"


@pytest.mark.parametrize("output", ["out.e57", "out.ply", "out.csv", "out.bpf"])
def test_existing_output_is_unchanged_by_validation(base, output):
    Path(output).write_text("existing")
    assert "--overwrite" in assert_cli_error("run", write_pipeline(base, output))
    assert Path(output).read_text() == "existing"


def test_writer_options_apply_and_fields_are_kept(titan):
    source = titan / "fused" / "area03.laz"
    run_cli("run", write_pipeline(source, {"filename": "out.laz", "system_id": "example", "where": "channel == 2"}))
    output, original = laspy.read("out.laz"), laspy.read(source)
    assert output.header.system_identifier == "example" and output.header.are_points_compressed
    assert output.points.array.tobytes() == original.points.array[original["channel"] == 2].tobytes()
    assert LasFile(Path("out.laz")).layout.extras == LasFile(source).layout.extras


@pytest.mark.parametrize(
    ("writer", "expected_version", "expected_format"),
    [
        ({"filename": "out.las", "system_id": "example"}, "1.2", 1),
        ({"filename": "out.las", "dataformat_id": 6}, "1.4", 6),
        ({"filename": "out.las", "format": "7", "compression": True}, "1.4", 7),
        ({"filename": "out.las", "minor_version": 4}, "1.4", 1),
        ({"filename": "out.las", "extra_dims": "echo width=double"}, "1.2", 1),
        ({"filename": "out.copc.laz", "system_id": "example", "threads": 1}, "1.4", 6),
    ],
    ids=str,
)
def test_writer_with_options_keeps_class_12_and_no_data(writer, expected_version, expected_format):
    source, output = write_legacy_cloud("a.las"), writer["filename"]
    run_cli("run", write_pipeline(source, writer))
    header = laspy.read(output).header
    assert (str(header.version), header.point_format.id) == (expected_version, expected_format)
    assert header.are_points_compressed == ("compression" in writer or output.endswith(".laz"))
    assert header.parse_crs().to_epsg() == 32617 and len(list(header.point_format.extra_dimensions)) == 1
    assert np.array_equal(read_sorted_field(output, "classification"), read_sorted_field(source, "classification"))
    widths = read_sorted_field(output, LasFile(Path(output)).layout.find_field("echo width"))
    assert np.isnan(widths).sum() == 10
    assert np.allclose(widths, read_sorted_field(source, "echo width"), equal_nan=True)


@pytest.mark.parametrize(("options", "expected_epsg"), [({}, 32617), ({"a_srs": "EPSG:26917"}, 26917)])
def test_las_12_output_has_geotiff_keys_and_no_wkt_bit(base, options, expected_epsg):
    run_cli("run", write_pipeline(base, {"filename": "out.las", "minor_version": 2, **options}))
    header = laspy.read("out.las").header
    assert (str(header.version), header.global_encoding.wkt) == ("1.2", False)
    assert header.vlrs.get("GeoKeyDirectoryVlr") and header.parse_crs().to_epsg() == expected_epsg
    assert np.array_equal(read_classification("out.las"), read_classification(base))


@pytest.mark.parametrize(("scale", "tolerance"), [(0.1, 0.0501), ("auto", 1e-6)])
def test_writer_with_a_new_scale(scale, tolerance):
    source = write_scene("a.las", generate_scene(5))
    result = run_cli("run", write_pipeline(source, {"filename": "out.las", "scale_x": scale}))
    errors = np.abs(laspy.read("out.las").xyz - laspy.read(source).xyz).max(axis=0)
    assert errors[0] < tolerance and not errors[1:].any() and not result.stderr


@pytest.mark.parametrize("suffix", ["las", "csv"])
def test_uuid_placeholder(suffix):
    path = write_pipeline(write_scene("a.las", generate_scene(5)), f"tile-#uuid#.{suffix}")
    outputs = [run_cli("run", path, "--json").json["files"][0]["output"] for _ in range(2)]
    assert sorted(set(outputs)) == sorted(file.name for file in Path().glob("tile-*")) and len(set(outputs)) == 2
    assert all(re.fullmatch(rf"tile-[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}\.{suffix}", o) for o in outputs)


@pytest.mark.parametrize("output", ["out.ply", "out.e57", "out.csv"])
@pytest.mark.parametrize(("out_srs", "tolerance"), [("EPSG:32617", 1e-6), ("EPSG:4326", 1e-8)])
def test_other_formats_keep_the_precision_of_coordinates(output, out_srs, tolerance):
    stages = [write_scene("a.las", generate_scene(5)), {"type": "filters.reprojection", "out_srs": out_srs}]
    run_cli("run", write_pipeline(*stages, output))
    actual, expected = (execute_pdal_stages(pipeline).arrays[0] for pipeline in ([output], stages))
    assert all(np.abs(actual[axis] - expected[axis]).max() < tolerance for axis in "XY")


def test_pdal_mesh_stages_follow_a_lidarseg_filter(base):
    mesh_filters = [{"type": "filters.delaunay"}, {"type": "filters.faceraster", "resolution": 2}]
    writer = {"type": "writers.raster", "filename": "a.tif", "data_type": "float"}
    run_cli("run", write_pipeline(base, NORMALIZE, *mesh_filters, writer))
    with rasterio.open("a.tif") as raster:
        assert raster.crs.to_epsg() == 32617
    assert sample_raster("a.tif", 41, 11) == pytest.approx(102.27, abs=0.2)


@pytest.mark.parametrize(("name", "product"), [("terrain", "dtm"), ("canopy", "chm"), ("landcover", "landcover")])
def test_raster_pipelines_equal_rasterize_and_need_no_pdal(name, product, monkeypatch):
    points = generate_scene()
    is_west = points["xyz"][:, 0] < 25
    Path("tiles").mkdir()
    write_scene("tiles/west.laz", select_points(points, is_west))
    write_scene("tiles/east.laz", select_points(points, ~is_west))
    # PDAL's stages and `normalize` would each make a copy of the whole survey.
    monkeypatch.setattr("lidarseg.pipeline.executor.execute_pdal_stages", None)
    monkeypatch.setattr("lidarseg.pipeline.executor.apply_filter", None)
    run_cli("run", name, "tiles/*.laz", "-o", "pipeline.tif", "--stage.output.resolution=2")
    run_cli("rasterize", product, "tiles", "-o", "command.tif", "--resolution", 2)
    assert np.array_equal(read_pixels("pipeline.tif"), read_pixels("command.tif"))


def test_surface_bands_and_vector_writers_equal_their_commands(base, titan):
    fused = titan / "fused" / "area03.laz"
    for name, product, source in (("surface", "dsm", base), ("bands", "bands", fused)):
        run_cli("run", write_pipeline(source, {"type": f"writers.lidarseg.{name}", "filename": f"{name}.tif"}))
        run_cli("rasterize", product, source, "-o", "command.tif", "--overwrite")
        assert np.array_equal(read_pixels(f"{name}.tif"), read_pixels("command.tif"), equal_nan=True)
    run_cli("run", write_pipeline(base, PASS_THROUGH, {"type": "writers.lidarseg.buildings", "filename": "b.gpkg"}))
    run_cli("vectorize", "buildings", base, "-o", "command.gpkg")
    actual, expected = (pyogrio.raw.read(path, layer="buildings")[2] for path in ("b.gpkg", "command.gpkg"))
    assert len(actual) == 1 and actual.tolist() == expected.tolist()


def test_terrain_option_of_normalize_applies_to_the_raster():
    points = generate_scene()
    points["classification"][points["classification"] == 2] = 8
    result = run_cli("run", "terrain", write_scene("a.las", points), "-o", "a.tif", "--stage.normalize.terrain=8")
    assert "bundled" not in result.stderr
    assert sample_raster("a.tif", 40.5, 10.5) == pytest.approx(102.24, abs=0.05)


def test_terrain_of_an_unclassified_cloud_comes_from_the_bundled_model():
    source = write_scene("a.las", classification=0)
    assert "bundled model" in run_cli("run", "terrain", source, "-o", "a.tif").stderr
    for x, y in ((40.5, 10.5), (20.5, 17.5), (45.5, 45.5)):  # open ground, under the roof, under the tree
        assert sample_raster("a.tif", x, y) == pytest.approx(SCENE_ORIGIN[2] + 0.05 * x + 0.02 * y, abs=0.3)


def test_canopy_of_unclassified_vegetation_and_after_ground_is_removed():
    points = generate_scene()
    points["classification"][points["classification"] == 5] = 1
    source = write_scene("a.las", points)
    run_cli("run", "canopy", source, "-o", "all.tif")
    without_ground = {"type": "filters.expression", "expression": "Classification != 2"}
    writer = {"type": "writers.lidarseg.canopy", "filename": "filtered.tif"}
    run_cli("run", write_pipeline(source, NORMALIZE, without_ground, writer))
    for path in ("all.tif", "filtered.tif"):
        assert sample_raster(path, 45.5, 45.5) == pytest.approx(12.7, abs=0.7)
        assert sample_raster(path, 20.5, 17.5) == 0
