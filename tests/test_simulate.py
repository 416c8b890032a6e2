"""The simulated surveys and their GIS layers."""

from pathlib import Path

import laspy
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from support import assert_cli_error, invoke_cli, run_cli

SOIL, GRASS, TREE, BUILDING, ROAD, WIRE, PYLON = 2, 3, 5, 6, 11, 14, 15


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    directory = tmp_path_factory.mktemp("survey")
    run_cli("simulate", "-o", directory / "raw", "--areas", 2, "--size", 90, "--layers", directory / "layers")
    return directory


@pytest.fixture(scope="module")
def nir_points(survey):
    """The coordinates and the classes of channel 2 in both areas."""
    clouds = [laspy.read(path) for path in sorted(survey.glob("raw/*_c2.laz"))]
    return np.concatenate([las.xyz for las in clouds]), np.concatenate([las.classification for las in clouds])


def read_layer(path):
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    assert metadata["crs"] == "EPSG:32617"
    return shapely.from_wkb(geometries), dict(zip(metadata["fields"], columns))


def select_codes(nir_points, geometry):
    """Return the classes of the points inside `geometry`, except wires."""
    xyz, codes = nir_points
    return codes[shapely.contains_xy(geometry, xyz[:, 0], xyz[:, 1]) & (codes != WIRE)]


def test_an_area_depends_on_the_seed_and_not_on_the_other_options(survey):
    expected = laspy.read(survey / "raw/area01_c3.laz").points.array
    run_cli("simulate", "-o", "same", "--areas", 1, "--size", 90)
    run_cli("simulate", "-o", "other", "--areas", 1, "--size", 90, "--seed", 1)
    assert np.array_equal(laspy.read("same/area01_c3.laz").points.array, expected)
    assert len(laspy.read("other/area01_c3.laz")) != len(expected)


def test_titan_channels_have_the_measured_radiometry(survey):
    mir, nir, green = (laspy.read(survey / f"raw/area01_c{channel}.laz") for channel in (1, 2, 3))
    assert set(np.unique(nir.classification)) == {SOIL, GRASS, TREE, BUILDING, ROAD, WIRE}
    for las, measured_median in ((mir, 650), (nir, 231), (green, 35)):
        is_unpaved = np.isin(las.classification, (SOIL, GRASS)) & (las.number_of_returns == 1)
        assert np.median(las.intensity[is_unpaved]) == pytest.approx(measured_median, rel=0.3)
    assert np.sum(green.classification == TREE) < 0.6 * np.sum(nir.classification == TREE)
    is_grass, is_first = nir.classification == GRASS, np.asarray(nir.return_number) == 1
    assert np.median(nir.intensity[is_grass & ~is_first]) < 0.7 * np.median(nir.intensity[is_grass & is_first])


def test_no_intensity_threshold_separates_soil_from_grass(survey):
    for path in survey.glob("raw/area01_c*"):
        las = laspy.read(path)
        soil, grass = (np.quantile(las.intensity[las.classification == code], (0.1, 0.9)) for code in (SOIL, GRASS))
        assert max(soil[0], grass[0]) < min(soil[1], grass[1])


def test_flight_lines_differ_in_source_id_time_and_scan_angle(survey):
    las = laspy.read(survey / "raw/area01_c1.laz")
    masks = [las.point_source_id == source_id for source_id in np.unique(las.point_source_id)]
    assert len(masks) == 3 and np.all(np.diff([las.gps_time[mask].mean() for mask in masks]) > 100)
    assert [round(np.median(las.scan_angle[mask]) * 0.006 / 18) for mask in masks] == [1, 0, -1]


def test_sample_polygons_lie_on_their_class(survey, nir_points):
    squares, attributes = read_layer(survey / "layers/samples.gpkg")
    assert np.allclose(shapely.area(squares), 16) and shapely.union_all(squares).area == pytest.approx(45 * 16)
    for name, code in (("Road", ROAD), ("Grass", GRASS), ("Soil", SOIL)):
        class_squares = squares[attributes["class"] == name]
        assert len(class_squares) == 15
        assert np.mean(select_codes(nir_points, shapely.union_all(class_squares)) == code) > 0.98


def test_footprints_and_center_lines_lie_on_their_class(survey, nir_points):
    footprints, _ = read_layer(survey / "layers/footprints.gpkg")
    building_count = np.sum(select_codes(nir_points, shapely.union_all(footprints).buffer(0.3)) == BUILDING)
    assert building_count > 0.99 * np.sum(nir_points[1] == BUILDING)
    assert np.mean(select_codes(nir_points, shapely.union_all(footprints)) == BUILDING) > 0.9
    lines, attributes = read_layer(survey / "layers/centerlines.gpkg")
    roads = shapely.union_all(shapely.buffer(lines, attributes["width_m"] / 2 - 0.5))
    assert np.mean(np.isin(select_codes(nir_points, roads), (ROAD, TREE))) > 0.97  # crowns overhang


def test_the_land_cover_raster_matches_the_points(survey, nir_points):
    xyz, codes = nir_points
    with rasterio.open(survey / "layers/landcover.tif") as raster:
        assert raster.res == (1, 1) and raster.crs.to_epsg() == 32617
        rows, columns = rasterio.transform.rowcol(raster.transform, xyz[:, 0], xyz[:, 1])
        pixels = raster.read(1)[rows.clip(0, raster.height - 1), columns.clip(0, raster.width - 1)]
    assert np.mean(pixels == codes) > 0.85


def test_pylons_stand_under_high_wires_and_street_poles_are_other():
    run_cli("simulate", "-o", "tiles", "--scanner", "single", "--areas", 1, "--size", 70)
    las = laspy.read("tiles/area01.laz")
    assert {1, 2, TREE, BUILDING, WIRE, PYLON} <= set(np.unique(las.classification))
    assert las.z[las.classification == PYLON].max() > np.median(las.z[las.classification == 2]) + 15


def test_existing_layers_are_refused_before_any_cloud_is_written(survey):
    message = assert_cli_error("simulate", "-o", "raw", "--areas", 1, "--layers", survey / "layers")
    assert "--overwrite" in message and not Path("raw").exists()


@pytest.mark.parametrize(
    "options",
    [
        ("--areas", 0),
        ("--size", 5),
        ("--seed", -1),
        ("--layers", "x", "--scanner", "single"),
        ("--layers", "x", "--samples", -1),
    ],
    ids=str,
)
def test_invalid_options_are_usage_errors(options):
    assert invoke_cli("simulate", "-o", "raw", *options).status == 2
