"""Helpers for the tests of pipelines."""

import json
from pathlib import Path

import laspy
import numpy as np
import rasterio
from support import SCENE_ORIGIN, generate_scene, write_scene

from lidarseg.io.las.reader import LasFile

PREDICT = {"type": "filters.lidarseg.predict", "model": "bundled"}
PASS_THROUGH = {"type": "filters.decimation", "step": 1}  # sends the points through PDAL, unchanged
US_SURVEY_FOOT = 1200 / 3937
SCALED_NO_DATA = -32768


def write_pipeline(*stages):
    Path("pipeline.json").write_text(json.dumps({"pipeline": stages}, default=str))
    return "pipeline.json"


def list_channel_files(titan):
    return [titan / "raw" / f"area03_c{number}.laz" for number in (1, 2, 3)]


def write_legacy_cloud(path):
    """LAS 1.2 with class 12, a VLR, and a scaled extra field whose first ten values are no-data."""
    points = generate_scene(10)
    points["classification"][::7] = 12
    las = laspy.read(write_scene(path, points, version="1.2", point_format=1, scale=(0.00025, 0.00025, 0.01)))
    las.add_extra_dim(
        laspy.ExtraBytesParams("echo width", "i2", "ns", scales=[0.1], offsets=[3.0], no_data=[SCALED_NO_DATA])
    )
    las["echo width"] = np.arange(len(las)) * 0.1
    las.points.array["echo width"][:10] = SCALED_NO_DATA
    las.vlrs.append(laspy.VLR("example", 7, "", b"payload"))
    las.write(path)
    return path


def assert_equal_clouds(first_path, second_path):
    first, second = LasFile(Path(first_path)), LasFile(Path(second_path))
    assert first.layout.point_format == second.layout.point_format
    assert (first.layout.extras, first.classes) == (second.layout.extras, second.classes)
    assert first.coordinate_system.crs == second.coordinate_system.crs
    assert all(np.array_equal(first.layout.header[key], second.layout.header[key]) for key in ("scale", "offset"))
    assert laspy.read(first_path).points.array.tobytes() == laspy.read(second_path).points.array.tobytes()


def sample_raster(path, x, y):
    """Return the first band's value at meters from the scene's origin."""
    with rasterio.open(path) as raster:
        return next(raster.sample([(SCENE_ORIGIN[0] + x, SCENE_ORIGIN[1] + y)]))[0]
