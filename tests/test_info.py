"""`info`"""

import json
import os
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import assert_cli_error, generate_scene, invoke_cli, run_cli, select_points, write_scene


def run_info(*arguments):
    return run_cli("info", *arguments, "--json").json


def test_a_cloud_is_described_from_its_points(base):
    description, las = run_info(base), laspy.read(base)
    assert (description["points"], description["version"], description["point_format"]) == (len(las.points), "1.4", 6)
    assert description["crs"] == "WGS 84 / UTM zone 17N" and description["density"] == pytest.approx(8, rel=0.15)
    assert np.allclose(description["bounds"], [las.xyz.min(0), las.xyz.max(0)], rtol=0, atol=1e-6)
    codes, counts = np.unique(las.classification, return_counts=True)
    assert {row["code"]: row["points"] for row in description["classes"]} == dict(zip(codes.tolist(), counts.tolist()))
    stdout = run_cli("info", base).stdout
    assert "28,800" in stdout and "Building" in stdout and "bundled can run on it" in stdout


def test_density_is_in_meters_whatever_the_unit():
    points = generate_scene()
    description = run_info(write_scene("feet.las", points | {"xyz": points["xyz"] / 0.3048}, crs=2222))
    assert description["metres_per_unit"]["horizontal"] == 0.3048 and description["density"] == pytest.approx(
        8, rel=0.25
    )


def test_a_cloud_without_points_has_no_bounds():
    write_scene("empty.las", select_points(generate_scene(10), slice(0)))
    assert (run_info("empty.las")["points"], run_info("empty.las")["bounds"]) == (0, None)
    assert "empty.las" in run_cli("info", "empty.las").stdout


def test_info_says_whether_the_model_can_run_and_why_not(base, titan, titan_model):
    area = titan / "fused" / "area03.laz"
    description = run_info(area, "--model", titan_model)
    assert description["model"]["can_run"] and run_info(area, titan_model) == description
    assert description["coverage"]["intensity_green"] == np.mean(laspy.read(area).intensity_green != -9999)
    assert "lidarseg train" in run_info(area)["model"]["reason"]
    assert "lacks intensity_mir" in run_info(base, "--model", titan_model)["model"]["reason"]
    bright = laspy.read(area)
    bright.intensity_nir = np.where(bright.intensity_nir > 0, 16 * bright.intensity_nir, bright.intensity_nir)
    bright.write("bright.las")
    assert "--gain" in run_info("bright.las", "--model", titan_model)["model"]["reason"]


def test_a_model_is_described(titan_model):
    description = run_info(titan_model)
    assert description["trained_on"] == ["area01.laz", "area02.laz"] and description["parameters"] > 10_000
    assert description["inputs"] == ["geometry", "returns", "intensity_mir", "intensity_nir", "intensity_green"]
    assert {row["name"] for row in description["classes"] if row["terrain"]} == {"Road", "Grass", "Soil"}
    assert "Powerline" in run_cli("info", titan_model).stdout and "Ground" in run_cli("info", "bundled").stdout
    Path("cut.safetensors").write_bytes(titan_model.read_bytes()[:5000])
    assert "cut.safetensors: " in assert_cli_error("info", "cut.safetensors")


def test_a_damaged_file_fails_a_directory_but_not_its_other_files():
    os.mkdir("tiles")
    write_scene("tiles/a.las", generate_scene(20))
    write_scene("tiles/b.laz", generate_scene(10))
    assert "2 files, 4,000 points" in run_cli("info", "tiles").stdout
    Path("tiles/c.las").write_bytes(Path("tiles/a.las").read_bytes()[:-100])
    result = invoke_cli("info", "tiles", "--json")
    description = json.loads(result.stdout)
    assert (result.status, description["points"], len(description["files"])) == (1, 4000, 2)
    assert "truncated" in description["failed"][0]["message"] and "c.las" in result.stderr
