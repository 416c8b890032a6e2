"""lidarseg's filters on points in memory."""

import laspy
import numpy as np
import pytest
from pipeline_support import US_SURVEY_FOOT, list_channel_files
from support import compute_agreement, generate_scene, run_cli, write_scene

from lidarseg.core.errors import LidarsegError
from lidarseg.io.pdal import execute_pdal_stages, load
from lidarseg.pipeline import arrays


def test_predict_keeps_the_other_dimensions(base, base_labels):
    pipeline = execute_pdal_stages([str(base)])
    source, result = pipeline.arrays[0], arrays.predict(pipeline, model="bundled")
    assert compute_agreement(result["Classification"], base_labels) > 0.999 and result["confidence"].max() <= 100
    assert all(np.array_equal(result[name], source[name]) for name in source.dtype.names if name != "Classification")


def test_predict_accepts_las_data_a_list_of_views_and_plain_coordinates(base, base_labels):
    las = laspy.read(base)
    for cloud, min_agreement in ((las, 0.999), (execute_pdal_stages([str(base)]).arrays, 0.999), (las.xyz, 0.9)):
        result = arrays.predict(cloud, model="bundled")
        assert np.allclose(np.column_stack([result[axis] for axis in "XYZ"]), las.xyz, rtol=0, atol=1e-8)
        assert compute_agreement(result["Classification"], base_labels) > min_agreement


@pytest.mark.parametrize("srs", [None, "EPSG:2236"])
def test_las_data_is_read_in_its_own_unit_or_that_of_srs(srs):
    points = generate_scene(20)
    path = write_scene("feet.las", points | {"xyz": points["xyz"] / US_SURVEY_FOOT}, crs=None if srs else 2236)
    run_cli("predict", path, "-o", "plain.las", "--model", "bundled", "--units", "us-ft")
    result = arrays.predict(laspy.read(path), srs=srs, model="bundled")
    assert np.mean(result["confidence"] == laspy.read("plain.las")["confidence"]) > 0.999


def test_unusable_inputs_are_refused(base):
    las = laspy.read(base)
    for cloud, cause in [
        (las.points.array, "array 1: has integer coordinates"),
        (np.column_stack([las.X, las.Y, las.Z]), "has integer coordinates"),
        (las.points, "laspy.LasData"),
        (str(base), "is a str"),
        (las.xyz.T, "has the shape"),
        (np.zeros(5, [("a", float)]), "has no X, Y and Z"),
        (np.full((5, 3), np.nan), "not numbers"),
        (load().Reader(str(base)).pipeline(), "execute"),
    ]:
        with pytest.raises(LidarsegError, match=cause):
            arrays.predict(cloud, model="bundled")


def test_normalize_and_blocks(base):
    source = execute_pdal_stages([str(base)]).arrays[0]
    height_filter = {"type": "filters.expression", "expression": "HeightAboveGround > 2"}
    elevated = execute_pdal_stages([height_filter], [arrays.normalize(source)]).arrays[0]
    assert len(elevated) == np.sum(source["Classification"] != 2)
    assert arrays.blocks(source, srs="EPSG:32617", method="fps-knn", points=2048)["block"].max() > 10


def test_fuse_equals_the_command(titan):
    channels = list_channel_files(titan)
    fused = arrays.fuse(*(execute_pdal_stages([str(path)]) for path in channels))
    run_cli("fuse", *channels, "-o", "plain.laz")
    assert np.isclose(fused["intensity_green"], laspy.read("plain.laz")["intensity_green"], 1e-3).mean() > 0.999
