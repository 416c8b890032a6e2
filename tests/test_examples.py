"""Every script in examples/ runs on small simulated areas, and its outputs have the expected content."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import rasterio
from support import compute_agreement, read_classification

from lidarseg.io.pdal import execute_pdal_stages

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
GROUND_LEVEL_CODES = (2, 3, 11)  # soil, grass and road in simulated areas


def run_example(name):
    """Run a script in the current directory, and return its stdout."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        [sys.executable if name.endswith(".py") else "sh", EXAMPLES_DIRECTORY / name],
        env=os.environ | {"PATH": search_path, "SIZE": "60", "MINUTES": "0.1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def assert_classified_copy(output, source):
    """`output` has the points of `source` in order, with a confidence and nearly all of its ground."""
    output_las, source_las = laspy.read(output), laspy.read(source)
    assert np.array_equal(output_las.xyz, source_las.xyz) and np.median(output_las["confidence"]) > 50
    is_ground = [np.isin(las.classification, GROUND_LEVEL_CODES) for las in (output_las, source_las)]
    assert compute_agreement(*is_ground) > 0.9


def sample_raster(path, las, expected_resolution):
    """Return the raster's value at each point of `las`."""
    with rasterio.open(path) as raster:
        assert raster.res == (expected_resolution, expected_resolution)
        assert raster.crs.to_epsg() == las.header.parse_crs().to_epsg()
        rows, columns = rasterio.transform.rowcol(raster.transform, np.array(las.x), np.array(las.y))
        return raster.read(1)[np.minimum(rows, raster.height - 1), np.minimum(columns, raster.width - 1)]


def test_every_example_has_a_test():
    scripts = [path.name for path in EXAMPLES_DIRECTORY.iterdir() if path.suffix in (".sh", ".py")]
    assert set(scripts) == set(re.findall(r'run_example\("([\w.]+)"\)', Path(__file__).read_text()))


def test_titan_example():
    run_example("titan.sh")
    assert set(np.unique(read_classification("labeled/area01.laz"))) == {0, 2, 3, 11}  # only the sample polygons
    is_correct = []
    for number in (1, 2, 3, 4):
        output, truth = laspy.read(f"classified/area0{number}.laz"), laspy.read(f"titan/area0{number}.laz")
        assert np.array_equal(output.xyz, truth.xyz) and np.array_equal(output["intensity_mir"], truth["intensity_mir"])
        assert set(np.unique(output.classification)) <= {2, 3, 5, 6, 11, 14}  # those of the model that it trained
        is_correct.append(np.array(output.classification) == np.array(truth.classification))
    # The accuracy depends on how many steps fit into the time limit, but the report must state the true one.
    accuracy = np.concatenate(is_correct).mean()
    assert abs(json.loads(Path("report/metrics.json").read_text())["oa"] - accuracy) < 0.001


def test_tiles_example():
    assert "1 done, 2 skipped, 0 failed" in run_example("tiles.sh")
    for number in (1, 2, 3):
        assert_classified_copy(f"classified/area0{number}.laz", f"tiles/area0{number}.laz")


def test_pdal_example():
    run_example("pdal.sh")
    source, classified = laspy.read("tiles/area01.laz"), laspy.read("classified.copc.laz")
    codes = np.array(classified.classification)
    assert len(classified) == (len(source) + 1) // 2  # the override of the decimation step applies
    assert read_classification("ground.laz").tolist() == [2] * np.sum((codes == 2) & (classified["confidence"] >= 50))

    heights = classified.z - sample_raster("terrain.tif", classified, 1)
    assert np.median(np.abs(heights[codes == 2])) < 0.1
    canopy_margins = (sample_raster("canopy.tif", classified, 1) - heights)[codes == 5]
    assert np.mean(canopy_margins > -0.5) > 0.95
    assert np.mean(sample_raster("landcover.tif", classified, 0.5) == codes) > 0.8

    piped = execute_pdal_stages(["classified.ply"]).arrays[0]
    assert len(piped) == len(source) and np.mean(piped["Classification"] == 2) > 0.3


def test_api_example():
    stdout = run_example("api.py")
    assert_classified_copy("classified.laz", "tiles/area01.laz")
    classified = laspy.read("classified.laz")
    heights = classified.z - sample_raster("terrain.tif", classified, 2)
    assert np.median(np.abs(heights[classified.classification == 2])) < 0.15
    accuracy, max_height = map(float, re.findall(r": ([\d.]+)", stdout))
    assert accuracy > 85 and abs(max_height - heights.max()) < 1
