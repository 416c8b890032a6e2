"""`rasterize`"""

import os
import tracemalloc
from pathlib import Path

import laspy
import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator
from support import SCENE_ORIGIN, assert_cli_error, generate_scene, invoke_cli, run_cli, select_points, write_scene

import lidarseg
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.reader import LasFile

US_FOOT = 1200 / 3937
LAKE_LEVEL = 0.2


def read_raster(path, band=1):
    """Return a band with NaN for no-data, and X and Y of its pixel centers relative to the scene's origin."""
    with rasterio.open(path) as raster:
        columns, rows = np.meshgrid(np.arange(raster.width) + 0.5, np.arange(raster.height) + 0.5)
        x, y = raster.bounds.left + columns * raster.res[0], raster.bounds.top - rows * raster.res[1]
        return raster.read(band, masked=True).astype(float).filled(np.nan), x - SCENE_ORIGIN[0], y - SCENE_ORIGIN[1]


def read_pixel(path, x, y, band=1):
    with rasterio.open(path) as raster:
        return raster.read(band)[raster.index(SCENE_ORIGIN[0] + x, SCENE_ORIGIN[1] + y)]


def compute_ground(x, y):
    """The ground of `generate_scene`."""
    return SCENE_ORIGIN[2] + 0.05 * x + 0.02 * y


def create_points(x, y, z, classification):
    return {"xyz": np.column_stack([x, y, z]), "classification": np.broadcast_to(classification, len(x)).astype("u1")}


def write_quadrants(points, directory, x_cut, y_cut, **options):
    """Write four tiles, each with its own LAS offset."""
    os.mkdir(directory)
    x, y, _ = points["xyz"].T
    for index in range(4):
        tile = select_points(points, (x >= x_cut) + 2 * (y >= y_cut) == index)
        shift = np.array([17.0, -33.0, 5.0]) * index
        tile["xyz"] = tile["xyz"] - shift
        write_scene(f"{directory}/tile{index}.laz", tile, corner=SCENE_ORIGIN + shift, **options)


def compute_max_tile_difference(tile_directory, mosaic_path):
    """Return the greatest difference of any tile from the mosaic, after checking that no-data agrees."""
    differences = []
    with rasterio.open(mosaic_path) as mosaic:
        for path in Path(tile_directory).glob("*.tif"):
            with rasterio.open(path) as tile:
                expected = mosaic.read(window=mosaic.window(*tile.bounds).round_offsets().round_lengths())
                differences.append(np.abs(tile.read().astype(float) - expected).max())
    assert len(differences) == 4
    return max(differences)


@pytest.fixture(scope="module")
def landscape():
    """Rolling ground, a lake with returns in one corner only, a bridge over it, a wide roof and a forest."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 360, (2, 200_000)).round(2)
    shore_distance = np.hypot(x - 180, y - 180) - 110
    ground = 0.5 + 0.1 * shore_distance.clip(0) * (1.5 + np.sin(x / 20) * np.cos(y / 15))
    is_bridge = (np.abs(y - 240) < 5) & (shore_distance < 0)
    is_water = (shore_distance < 0) & ~is_bridge
    is_roof = (x > 280) & (y > 280)
    is_tree = (y < 50) & (rng.random(len(x)) < 0.95)
    conditions = [is_bridge, is_water, is_roof, is_tree]
    z = np.select(conditions, [6, LAKE_LEVEL + rng.normal(0, 0.08, len(x)), 45, ground + 15], ground).round(2)
    points = create_points(x, y, z, np.select(conditions, [17, 9, 6, 5], 2))
    return select_points(points, ~is_water | ((x < 130) & (rng.random(len(x)) < 0.3)))


@pytest.mark.parametrize(("crs", "unit", "unit_name"), [(32617, 1.0, "metre"), (2236, US_FOOT, "US survey foot")])
def test_products_have_the_right_values_crs_and_unit(crs, unit, unit_name):
    points = generate_scene()
    points["xyz"][:3], points["classification"][:3] = [(45, 45, 300), (40.5, 10.5, 25), (40.5, 10.5, -40)], (18, 14, 7)
    write_scene("a.las", points | {"xyz": points["xyz"] / unit}, crs=crs)
    values = {}
    for product in ("dtm", "dsm", "chm", "landcover"):
        run_cli("rasterize", product, "a.las", "-o", f"{product}.tif")
        with rasterio.open(f"{product}.tif") as raster:
            assert raster.crs.to_epsg() == crs and raster.res == pytest.approx((1 / unit, 1 / unit))
            assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert (raster.nodata, raster.units[0]) == ((0, None) if product == "landcover" else (-9999, unit_name))
        locations = ((40.5, 10.5), (20, 17), (45, 45))  # open ground under a wire, the ridge, the tree top
        values[product] = np.array([read_pixel(f"{product}.tif", x / unit, y / unit) for x, y in locations])
    dtm, x, y = read_raster("dtm.tif")
    errors = (dtm - SCENE_ORIGIN[2]) * unit - (0.05 * x + 0.02 * y) * unit
    assert np.abs(errors).max() < 0.12 and np.abs(errors).mean() < 0.02
    assert (values["dsm"] - values["dtm"]) * unit == pytest.approx([0, 9, 12.7], abs=0.6)
    assert values["chm"] * unit == pytest.approx([0, 0, 12.7], abs=0.6) and not values["chm"][:2].any()
    assert values["landcover"].tolist() == [14, 6, 5]
    with rasterio.open("landcover.tif") as raster:
        assert len({raster.colormap(1)[code] for code in (0, 2, 5, 6)}) == 4 and raster.tags()["CLASS_6"] == "Building"


def test_the_vertical_crs_and_its_unit_are_kept():
    points = generate_scene(20)
    write_scene("a.las", points | {"xyz": points["xyz"] / (1, 1, US_FOOT)}, crs="EPSG:26917+6360")
    run_cli("rasterize", "dtm", "a.las", "-o", "a.tif", "--resolution", 0.5)
    with rasterio.open("a.tif") as raster:
        assert "NAVD88" in raster.crs.to_wkt() and raster.units == ("US survey foot",) and raster.res == (0.5, 0.5)
    assert read_pixel("a.tif", 8.25, 4.25) == pytest.approx(100 + (0.05 * 8.25 + 0.02 * 4.25) / US_FOOT, abs=0.2)


def test_a_lake_is_level_under_a_bridge_and_nothing_is_void(landscape):
    run_cli("rasterize", "dtm", write_scene("a.laz", landscape), "-o", "dtm.tif")
    run_cli("rasterize", "dsm", "a.laz", "-o", "dsm.tif")
    dtm, x, y = read_raster("dtm.tif")
    dsm, _, _ = read_raster("dsm.tif")
    assert not np.isnan(dtm).any() and not np.isnan(dsm).any()
    lake = dtm[np.hypot(x - 180, y - 180) < 95] - SCENE_ORIGIN[2]
    assert np.ptp(lake) < 0.001 and lake.mean() == pytest.approx(LAKE_LEVEL, abs=0.02)
    assert read_pixel("dsm.tif", 200, 150) == pytest.approx(SCENE_ORIGIN[2] + LAKE_LEVEL, abs=0.02)
    assert read_pixel("dsm.tif", 200, 240) == SCENE_ORIGIN[2] + 6
    assert dtm[(x > 280) & (y > 280)].max() < SCENE_ORIGIN[2] + 25  # the roof, in a corner, is at 45


@pytest.mark.parametrize(
    ("product", "resolution"), [("dtm", 1), ("dtm", 0.7), ("dsm", 1), ("chm", 3), ("landcover", 1)]
)
def test_tiles_have_the_pixels_of_the_whole(landscape, product, resolution):
    write_quadrants(landscape, "tiles", 171.3, 40.0)
    run_cli("rasterize", product, write_scene("whole.laz", landscape), "-o", "whole.tif", "--resolution", resolution)
    run_cli("rasterize", product, "tiles", "-o", "mosaic.tif", "--resolution", resolution)
    run_cli("rasterize", product, "tiles", "-o", "out", "--resolution", resolution)
    np.testing.assert_allclose(read_raster("mosaic.tif")[0], read_raster("whole.tif")[0], rtol=0, atol=1e-4)
    assert compute_max_tile_difference("out", "whole.tif") < 1e-4


def test_separate_jobs_agree_and_resume_rewrites_only_what_is_missing(landscape, monkeypatch):
    monkeypatch.setattr("lidarseg.tiling.jobs.MAX_JOB_POINTS", 1)
    write_quadrants(landscape, "tiles", 171.3, 190.0)
    run_cli("rasterize", "dtm", "tiles", "-o", "whole.tif")
    run_cli("rasterize", "dtm", "tiles", "-o", "out")
    os.remove("out/tile3.tif")
    summary = run_cli("rasterize", "dtm", "tiles", "-o", "out", "--resume", "--json").json
    assert [file["status"] for file in summary["files"]] == ["skipped", "skipped", "skipped", "done"]
    assert compute_max_tile_difference("out", "whole.tif") < 1e-4
    assert run_cli("rasterize", "dtm", "tiles", "-o", "out", "--resume", "--resolution", 5, "--json").json["done"] == 4


def test_a_dask_cluster_writes_the_same_rasters():
    distributed = pytest.importorskip("distributed")
    write_quadrants(generate_scene(), "tiles", 20, 17)
    run_cli("rasterize", "chm", "tiles", "-o", "whole.tif")
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with distributed.LocalCluster(host="127.0.0.1", protocol="tcp://", **options) as cluster:
        run_cli("rasterize", "chm", "tiles", "-o", "out", "--scheduler", cluster.scheduler_address)
    assert compute_max_tile_difference("out", "whole.tif") < 1e-4


def test_a_diagonal_corridor_has_data_only_along_it_and_needs_no_dense_array():
    rng = np.random.default_rng(0)
    along, across = rng.uniform((0, -15), (4000, 15), (100_000, 2)).T
    x, y = (along - across) / np.sqrt(2), (along + across) / np.sqrt(2)
    write_scene("a.las", create_points(x, y, compute_ground(x, y) - SCENE_ORIGIN[2], 2))
    run_cli("rasterize", "dtm", write_scene("warm.las", generate_scene(10)), "-o", "warm.tif")
    tracemalloc.start()
    run_cli("rasterize", "dtm", "a.las", "-o", "a.tif")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    dtm, x, y = read_raster("a.tif")
    assert peak_bytes < dtm.size * 4
    is_inside = (np.abs(y - x) < 13 * np.sqrt(2)) & (x + y > 5) & (x + y < 5650)
    assert np.abs(dtm - compute_ground(x, y))[is_inside].max() < 0.01
    assert np.isnan(dtm[np.abs(y - x) > 22 * np.sqrt(2)]).all()


def test_a_bay_is_filled_but_not_the_space_between_separate_blocks():
    x, y = np.random.default_rng(0).uniform((0, 0), (400, 150), (60_000, 2)).T
    is_scanned = ~((np.abs(x - 100) < 60) & (y > 50)) & (np.abs(x - 260) > 60)
    points = create_points(x, y, compute_ground(x, y) - SCENE_ORIGIN[2], 2)
    run_cli("rasterize", "dtm", write_scene("a.las", select_points(points, is_scanned)), "-o", "a.tif")
    dtm, x, y = read_raster("a.tif")
    assert not np.isnan(dtm[x < 200]).any() and np.isnan(dtm[np.abs(x - 260) < 55]).all()
    assert np.abs(dtm - compute_ground(x, y))[(np.abs(x - 100) < 60) & (y > 50) & (y < 135)].max() < 0.01


def test_the_chm_has_no_pits_and_keeps_its_tops():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 40, (2, 12_000))
    crown = 20 - 0.04 * np.hypot(x - 20, y - 20) ** 2
    is_ground = (crown < 10) | (rng.random(len(x)) < 0.2)
    z = np.where(is_ground, 0, crown * np.where(rng.random(len(x)) < 0.3, 0.4, 1))
    write_scene("a.las", create_points(x, y, z + 0.3 * x, np.where(is_ground, 2, 5)))
    run_cli("rasterize", "chm", "a.las", "-o", "a.tif", "--resolution", 0.5)
    chm, x, y = read_raster("a.tif")
    radius = np.hypot(x - 20, y - 20)
    assert np.abs(chm - (20 - 0.04 * radius**2))[radius < 13].max() < 1.6
    assert chm.max() == pytest.approx(20, abs=0.02) and not chm[radius > 18].any()


def test_bands_are_the_intensities_and_their_normalized_differences():
    points = generate_scene(30)
    is_roof = points["classification"] == 6
    bands = {
        "mir": np.where(is_roof, 300, 100),
        "nir": np.full(len(is_roof), 500),
        "green": np.where(is_roof, -9999, 20),
    }
    write_scene("a.laz", points, **{f"intensity_{name}": values.astype("f4") for name, values in bands.items()})
    run_cli("rasterize", "bands", "a.laz", "-o", "a.tif", "--preview")
    assert [read_pixel("a.tif", 4, 4, band) for band in range(1, 7)] == pytest.approx(
        [100, 500, 20, 400 / 600, 480 / 520, 80 / 120]
    )
    assert [read_pixel("a.tif", 20, 17, band) for band in range(1, 7)] == [300, 500, -9999, 0.25, -9999, -9999]
    with rasterio.open("a.tif") as raster:
        assert raster.descriptions[2:4] == ("intensity_green", "nd_nir_mir")
    assert Image.open("a.png").size == raster.shape[::-1]


def test_the_preview_is_a_hillshade_lit_from_the_north_west(base):
    result = lidarseg.rasterize("dsm", base, "a.tif", preview=True).as_dict()
    assert result["files"][0]["preview"] == "a.png"
    shade = np.array(Image.open("a.png"))[..., 0]
    _, x, y = read_raster("a.tif")
    north_slope, south_slope = (shade[(np.abs(x - 20) < 5) & (np.abs(y - center) < 2)].mean() for center in (20, 13))
    assert north_slope > 200 > 130 > south_slope


def test_terrain_classes_are_those_that_the_file_marks_or_the_user_names():
    points = generate_scene()
    points["classification"][points["classification"] == 2] = 3
    cloud = LasFile(Path(write_scene("a.las", points)))
    marked = cloud.layout.with_provenance({"classes": [{"code": 3, "name": "Grass & <herbs>", "terrain": True}]})
    with CloudStore() as files:
        files.write_cloud(Path("grass.las"), marked, cloud.iter_chunks(), overwrite=False)
    for product in ("dtm", "chm", "landcover"):
        run_cli("rasterize", product, "grass.las", "-o", f"{product}.tif")
    assert read_pixel("dtm.tif", 40.5, 10.5) == pytest.approx(compute_ground(40.5, 10.5), abs=0.05)
    assert read_pixel("chm.tif", 40.5, 10.5) == 0
    with rasterio.open("landcover.tif") as raster:
        assert raster.tags()["CLASS_3"] == "Grass & <herbs>"
    run_cli("rasterize", "chm", "a.las", "-o", "roofs.tif", "--terrain", 3, "--classes", 6)
    assert read_pixel("roofs.tif", 20, 17) == pytest.approx(9, abs=0.6) and read_pixel("roofs.tif", 45, 45) == 0


@pytest.mark.parametrize(
    ("arguments", "expected", "status"),
    [
        ("dtm raw.las -o out.tif", "lidarseg predict", 1),
        ("chm raw.las -o out.tif", "no terrain points", 1),
        ("chm bare.las -o out.tif", "no vegetation points", 1),
        ("landcover raw.las -o out.tif", "lidarseg predict", 1),
        ("bands bare.las -o out.tif", "lidarseg fuse", 1),
        ("dtm bare.las raw.las -o out.tif", "raw.las: has no terrain", 1),
        ("dtm bare.las feet.las -o out.tif", "another CRS", 1),
        ("dtm empty.las -o out.tif", "has no points", 1),
        ("dtm far.las -o out.tif", "the limit is", 1),
        ("dtm bare.las -o out.tif --units degrees", "in degrees", 1),
        ("dtm bare.las -o taken.tif", "--overwrite", 1),
        ("dtm bare.las -o out.tif --resolution 0", "--resolution", 2),
        ("dtm bare.las -o out.tif --resolution nan", "--resolution", 2),
        ("dtm bare.las -o out.tif --classes 5", "chm", 2),
        ("dtm bare.las -o out.laz", ".tif", 2),
        ("dtm bare.las raw.las -o out.laz", ".tif", 2),
        ("dtm bare.las raw.las -o out.tif --resume", "directory", 2),
    ],
)
def test_refusals_name_the_cause_and_leave_nothing(arguments, expected, status):
    small = generate_scene(8)
    write_scene("raw.las", generate_scene(density=3), classification=0)
    write_scene("bare.las", small, classification=2)
    write_scene("feet.las", small, crs=2236)
    write_scene("empty.las", select_points(small, slice(0)))
    small["xyz"][0] = (90_000, 90_000, 0)
    write_scene("far.las", small)
    Path("taken.tif").write_text("mine")
    assert expected in assert_cli_error("rasterize", *arguments.split(), status=status)
    assert not list(Path().glob("out*")) and Path("taken.tif").read_text() == "mine"


def test_a_damaged_or_empty_tile_does_not_stop_the_others():
    write_quadrants(generate_scene(), "tiles", 30, 30)
    Path("tiles/tile1.laz").write_bytes(Path("tiles/tile1.laz").read_bytes()[:-500])
    write_scene("tiles/empty.las", select_points(generate_scene(5), slice(0)))
    result = invoke_cli("rasterize", "dtm", "tiles", "-o", "out", "--json")
    assert (result.status, result.json["failed"], result.json["skipped"]) == (1, 1, 1)
    assert sorted(os.listdir("out")) == ["tile0.tif", "tile2.tif", "tile3.tif"]


def test_a_steep_closed_forest_matches_scipy(corpus):
    path = corpus / "als" / "test" / "br_forest_1.laz"
    run_cli("rasterize", "dtm", path, "-o", "a.tif")
    dtm, x, y = read_raster("a.tif")
    cloud = laspy.read(path)
    ground = cloud.xyz[cloud.classification == 2]
    corner = ground.min(axis=0)[:2]
    offset = SCENE_ORIGIN[:2] - corner
    expected = LinearNDInterpolator(ground[:, :2] - corner, ground[:, 2])(x + offset[0], y + offset[1])
    assert np.sqrt(np.nanmean((dtm - expected) ** 2)) < 0.15
    assert not (ndimage.binary_fill_holes(~np.isnan(dtm)) & np.isnan(dtm)).any()
