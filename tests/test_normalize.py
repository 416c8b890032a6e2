"""`normalize`"""

import laspy
import numpy as np
import pytest
import rasterio
from support import SCENE_ORIGIN, generate_scene, run_cli, select_points, write_scene

import lidarseg


def test_heights_and_intensities_are_added_and_nothing_else_changes(base):
    lidarseg.normalize(base, "out.laz")
    output, source = laspy.read("out.laz"), laspy.read(base)
    x, y, z = (source.xyz - SCENE_ORIGIN).T
    assert np.abs(output["HeightAboveGround"] - (z - 0.05 * x - 0.02 * y)).max() < 0.1
    assert not output["HeightAboveGround"][source.classification == 2].any()
    assert all(np.array_equal(output[name], source[name]) for name in source.point_format.dimension_names)
    assert (output["intensity_norm"].min(), output["intensity_norm"].max()) == (0, 1)
    assert np.corrcoef(output["intensity_norm"], source.intensity)[0, 1] > 0.99
    lidarseg.normalize("out.laz", "again.laz")
    assert np.array_equal(laspy.read("again.laz").points.array, output.points.array)


def test_heights_are_above_the_dtm():
    points = generate_scene(150, density=2, roof=(20, 20, 130, 100))
    x, y, _ = points["xyz"].T
    points["xyz"][:, 2] += 3 * np.sin(x / 9) * np.cos(y / 7)
    probes = np.flatnonzero(points["classification"] != 2)[::20]
    points["xyz"][probes, :2] = np.floor(points["xyz"][probes, :2]) + 0.5
    lidarseg.normalize(write_scene("a.las", points), "out.las")
    lidarseg.rasterize("dtm", "a.las", "dtm.tif")
    output = laspy.read("out.las")
    with rasterio.open("dtm.tif") as raster:
        expected = raster.read(1)[rasterio.transform.rowcol(raster.transform, *output.xyz[probes, :2].T)]
    assert np.abs(output.xyz[probes, 2] - output["HeightAboveGround"][probes] - expected).max() < 0.001


def test_heights_are_in_the_unit_of_z():
    points = generate_scene()
    lidarseg.normalize(write_scene("feet.las", points | {"xyz": points["xyz"] / 0.3048}, crs=2222), "out.las")
    assert laspy.read("out.las")["HeightAboveGround"].max() * 0.3048 == pytest.approx(13, abs=0.2)


def test_ground_is_found_in_a_raw_cloud_with_a_far_outlier():
    points = generate_scene()
    truth, points["classification"] = points["classification"], 0
    points["xyz"][0] = (90_000, 90_000, 0)
    run_cli("run", "normalize", write_scene("a.las", points), "-o", "out.las")
    output = laspy.read("out.las")
    assert not np.array(output.classification).any() and np.isfinite(output["HeightAboveGround"]).all()
    assert np.median(np.abs(output["HeightAboveGround"][truth == 2])) < 0.1
    assert np.median(output["HeightAboveGround"][truth == 5]) > 5


def test_absent_terrain_classes_are_refused_and_an_empty_cloud_is_not(base, tmp_path):
    with pytest.raises(lidarseg.LidarsegError, match="no point on the terrain"):
        lidarseg.normalize(base, "out.las", terrain=[8])
    assert not list(tmp_path.iterdir())
    lidarseg.normalize(write_scene("empty.las", select_points(generate_scene(5), slice(0))), "out.las")
    assert len(laspy.read("out.las")["HeightAboveGround"]) == 0


def test_a_missing_band_stays_missing(titan):
    run_cli("run", "normalize", titan / "fused" / "area03.laz", "-o", "out.laz", "--stage.normalize.height=false")
    output = laspy.read("out.laz")
    is_missing = output["intensity_green"] == -9999
    assert is_missing.any() and np.array_equal(output["intensity_green_norm"] == -9999, is_missing)
