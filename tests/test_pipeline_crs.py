"""Coordinate systems in pipelines: reprojection, the unit of Z, and inputs that must not be merged."""

from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from pipeline_support import PASS_THROUGH, US_SURVEY_FOOT, write_pipeline
from support import SCENE_ORIGIN, assert_cli_error, generate_scene, run_cli, write_scene

from lidarseg.io.las.reader import LasFile
from lidarseg.io.pdal import execute_pdal_stages

FLORIDA_FEET, FLORIDA_ORIGIN = "EPSG:2236", (700_000.0, 900_000.0, 400.0)


def write_florida_cloud(crs=FLORIDA_FEET, **options):
    return write_scene("feet.las", generate_scene(5), corner=FLORIDA_ORIGIN, crs=crs, **options)


def read_heights_in_meters(path):
    return np.array(laspy.read(path).z) * LasFile(Path(path)).coordinate_system.vertical


def run_reprojection(source, output, out_srs, *options):
    result = run_cli("run", "reproject", source, "-o", output, f"--stage.reproject.out_srs={out_srs}", *options)
    assert "transformation" not in result.stderr and "projpipeline" not in result.stderr
    return output


def test_reprojection_to_degrees_and_back(base):
    run_reprojection(run_reprojection(base, "degrees.laz", "EPSG:4326"), "back.laz", "EPSG:32617")
    assert laspy.read("degrees.laz").header.parse_crs().to_epsg() == 4326
    assert np.abs(laspy.read("back.laz").xyz - laspy.read(base).xyz).max() < 0.0011
    assert "out_srs" in assert_cli_error("run", "reproject", base, "-o", "a.laz")


@pytest.mark.parametrize("source_crs", [FLORIDA_FEET, f"{FLORIDA_FEET}+6360"])
@pytest.mark.parametrize(
    ("out_srs", "expected_z_unit"),
    [
        ("EPSG:26917", US_SURVEY_FOOT),
        ("EPSG:4269", US_SURVEY_FOOT),
        ("EPSG:26917+5703", 1),
        ("EPSG:26917+6360", US_SURVEY_FOOT),
    ],
)
@pytest.mark.parametrize("minor_version", [4, 2])
def test_reprojection_from_feet_keeps_true_heights(source_crs, out_srs, expected_z_unit, minor_version):
    source = write_florida_cloud(source_crs)
    options = [f"--writers.las.minor_version={minor_version}"] if minor_version < 4 else []
    run_reprojection(source, "out.las", out_srs, *options)
    assert laspy.read("out.las").header.version.minor == minor_version
    assert LasFile(Path("out.las")).coordinate_system.vertical == pytest.approx(expected_z_unit)
    assert np.allclose(read_heights_in_meters("out.las"), laspy.read(source).z * US_SURVEY_FOOT, rtol=0, atol=0.001)


def test_reprojection_from_meters_to_a_vertical_crs_in_feet():
    source = write_scene("a.las", generate_scene(5))
    run_reprojection(source, "out.las", "EPSG:32617+6360")
    assert np.allclose(laspy.read("out.las").z, laspy.read(source).z / US_SURVEY_FOOT, rtol=0, atol=0.001)


def test_pdal_writers_declare_the_vertical_crs_of_a_reprojection():
    reprojection = {"type": "filters.reprojection", "out_srs": "EPSG:26917+5703"}
    writer = {"type": "writers.gdal", "filename": "out.tif", "resolution": 10, "output_type": "min"}
    run_cli("run", write_pipeline(write_florida_cloud(), reprojection, writer))
    with rasterio.open("out.tif") as raster:
        assert "NAVD88" in raster.crs.to_wkt()
        assert raster.read(masked=True).min() == pytest.approx(FLORIDA_ORIGIN[2] * US_SURVEY_FOOT, abs=0.1)


def test_in_srs_gives_the_unit_of_z_for_las_and_for_other_formats():
    source = write_florida_cloud(crs=None)
    run_cli("run", write_pipeline(source, "feet.ply"))
    for name in (source, "feet.ply"):
        run_reprojection(name, "out.las", "EPSG:26917+5703", f"--stage.reproject.in_srs={FLORIDA_FEET}", "--overwrite")
        assert np.allclose(laspy.read("out.las").z, laspy.read(source).z * US_SURVEY_FOOT, rtol=0, atol=0.001)


def test_real_file_in_international_feet(corpus):
    source = corpus / "formats" / "v12_intl_feet.laz"
    run_reprojection(source, "out.laz", "EPSG:32610+5703")
    assert laspy.read("out.laz").header.mins[2] == pytest.approx(123.83, abs=0.01)


def test_reprojection_to_geocentric_and_back():
    source = write_florida_cloud()
    las = laspy.read(source)
    transformer = pyproj.Transformer.from_crs(FLORIDA_FEET, "EPSG:4978", always_xy=True)
    expected_xyz = np.column_stack(transformer.transform(las.x, las.y, las.z * US_SURVEY_FOOT))
    output = laspy.read(run_reprojection(source, "geocentric.las", "EPSG:4978"))
    assert output.header.parse_crs().is_geocentric
    assert np.abs(output.xyz - expected_xyz).max() < 2  # PDAL's and pyproj's PROJ may choose different datum shifts
    assert "reproject it first" in assert_cli_error("predict", "geocentric.las", "-o", "a.las")
    run_reprojection("geocentric.las", "back.las", "EPSG:32617")
    assert np.allclose(read_heights_in_meters("back.las"), las.z * US_SURVEY_FOOT, rtol=0, atol=2)


@pytest.fixture
def mixed_tiles():
    """Three tiles at the same coordinates: without a CRS, in UTM zone 17 and in zone 18."""
    for number, crs in enumerate((None, 32617, 32618)):
        write_scene(
            f"t{number}.las", generate_scene(10) | {"classification": np.resize(np.uint8([2, 2, 5]), 800)}, crs=crs
        )
    return "t?.las"


@pytest.mark.parametrize("name", ["terrain", "canopy", "landcover"])
def test_raster_refuses_different_crss_and_accepts_a_missing_one(mixed_tiles, name):
    assert "t2.las: has another CRS" in assert_cli_error("run", name, mixed_tiles, "-o", "out.tif")
    run_cli("run", name, "t[01].las", "-o", "out.tif")
    with rasterio.open("out.tif") as raster:
        assert raster.crs.to_epsg() == 32617


@pytest.mark.parametrize(
    "stages",
    [
        ["out.las"],
        ["out.csv"],
        [PASS_THROUGH, "out.las"],
        [{"type": "writers.gdal", "filename": "out.tif", "resolution": 1}],
        [{"type": "filters.merge"}, {"type": "filters.reprojection", "out_srs": "EPSG:4326"}, "out.las"],
    ],
)
def test_different_crss_are_not_merged(mixed_tiles, stages):
    assert "t2.las: has another CRS" in assert_cli_error("run", write_pipeline(mixed_tiles, *stages))


def test_crs_of_other_formats_and_of_single_branches_is_compared(mixed_tiles):
    for name in ("t1", "t2"):
        execute_pdal_stages([f"{name}.las", {"type": "writers.bpf", "filename": f"{name}.bpf", "coord_id": "auto"}])
    assert "t2.bpf: has another CRS" in assert_cli_error("run", write_pipeline("t?.bpf", "out.las"))
    one_branch = ["t1.las", {"type": "filters.reprojection", "out_srs": "EPSG:4326"}, "t2.las", "out.las"]
    assert "t2.las: has another CRS" in assert_cli_error("run", write_pipeline(*one_branch))


def test_different_crss_merge_after_reprojection(mixed_tiles):
    reprojection = {"type": "filters.reprojection", "out_srs": "EPSG:32617"}
    run_cli("run", write_pipeline("t[12].las", PASS_THROUGH, reprojection, "out.las"))
    x = np.sort(laspy.read("out.las").x) - SCENE_ORIGIN[0]
    assert x[len(x) // 2 - 1] <= 10 and x[len(x) // 2] > 400_000  # the zones are 6 degrees apart
