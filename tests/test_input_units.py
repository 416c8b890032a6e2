"""Units and coordinate systems as producers declare them."""

from pathlib import Path

import numpy as np
import pyproj
import pytest
from raw_las import RawLas, assert_only_classified, make_geo_key_vlr, make_wkt_vlr
from support import SCENE_ORIGIN, assert_cli_error, compute_agreement, generate_scene, run_cli, write_scene

US_FOOT, FOOT = 1200 / 3937, 0.3048
MIN_LABEL_AGREEMENT = 0.97  # where the voxel grid may shift
FEET_WKT = pyproj.CRS(2263).to_wkt("WKT1_GDAL")
METERS_WKT = pyproj.CRS(32617).to_wkt("WKT1_GDAL")
VERTICAL_WKT = 'VERTCS["NAVD88",VERT_DATUM["NAVD88",2005],UNIT["US survey foot",1.0],AXIS["Up",UP]]'

DECLARATIONS = {
    "WKT": (US_FOOT, US_FOOT, dict(records=[make_wkt_vlr(FEET_WKT)])),
    "WKT 2": (FOOT, FOOT, dict(records=[make_wkt_vlr(pyproj.CRS(2992).to_wkt())])),
    "ESRI WKT": (US_FOOT, US_FOOT, dict(records=[make_wkt_vlr(pyproj.CRS(2263).to_wkt("WKT1_ESRI"))])),
    "a code in place of WKT": (US_FOOT, US_FOOT, dict(records=[make_wkt_vlr("EPSG:2263")])),
    "compound": (1, US_FOOT, dict(records=[make_wkt_vlr(pyproj.CRS("EPSG:32617+6360").to_wkt("WKT1_GDAL"))])),
    "heights inside the projection": (1, US_FOOT, dict(records=[make_wkt_vlr(f"{METERS_WKT[:-1]},{VERTICAL_WKT}]")])),
    "WKT beside empty keys": (US_FOOT, US_FOOT, dict(format=1, records=[make_geo_key_vlr({}), make_wkt_vlr(FEET_WKT)])),
    "WKT beside stale keys": (
        US_FOOT,
        US_FOOT,
        dict(records=[make_geo_key_vlr({1024: 1, 3072: 32617}), make_wkt_vlr(FEET_WKT)]),
    ),
    "WKT in an extended record": (US_FOOT, US_FOOT, dict(extended=[make_wkt_vlr(FEET_WKT)])),
    "unparsable WKT": (US_FOOT, US_FOOT, dict(records=[make_wkt_vlr(FEET_WKT.replace("DATUM[", "DATUM ", 1))])),
    "junk WKT beside keys": (
        US_FOOT,
        US_FOOT,
        dict(records=[make_wkt_vlr("''"), make_geo_key_vlr({1024: 1, 3072: 2263})]),
    ),
    "key 3072": (US_FOOT, US_FOOT, dict(format=1, minor=2, records=[make_geo_key_vlr({1024: 1, 3072: 2263})])),
    "key 3076 against 3072": (US_FOOT, US_FOOT, dict(format=1, records=[make_geo_key_vlr({3072: 26995, 3076: 9003})])),
    "key 4099": (1, FOOT, dict(format=1, minor=2, records=[make_geo_key_vlr({1024: 1, 3072: 32617, 4099: 9002})])),
    "key 4096": (1, US_FOOT, dict(format=1, minor=2, records=[make_geo_key_vlr({1024: 1, 3072: 32617, 4096: 6360})])),
    "a wrong model type": (
        US_FOOT,
        US_FOOT,
        dict(format=1, records=[make_geo_key_vlr({1024: 2, 2048: 4269, 3072: 2263})]),
    ),
}


def make_scaled_las(horizontal, vertical, points=None, **options):
    units, points = np.array([horizontal, horizontal, vertical]), points or generate_scene()
    return RawLas.from_scene(
        points | {"xyz": points["xyz"] / units}, offset=tuple((SCENE_ORIGIN / units).tolist()), **options
    )


@pytest.mark.parametrize("name", DECLARATIONS)
def test_declared_units(name):
    horizontal, vertical, options = DECLARATIONS[name]
    raw = make_scaled_las(horizontal, vertical, generate_scene(8), **options)
    units = run_cli("info", raw.write_file("in.las"), "--json").json["metres_per_unit"]
    assert units == pytest.approx({"horizontal": horizontal, "vertical": vertical, "assumed": False}, rel=1e-9)
    run_cli("predict", "in.las", "-o", "out.las")
    assert_only_classified(raw, "out.las")


@pytest.mark.parametrize("name", ["WKT", "compound", "key 4099", "key 3076 against 3072"])
def test_feet_give_the_labels_of_meters(name, base_labels):
    horizontal, vertical, options = DECLARATIONS[name]
    run_cli("predict", make_scaled_las(horizontal, vertical, **options).write_file("in.las"), "-o", "out.las")
    assert compute_agreement("out.las", base_labels) >= MIN_LABEL_AGREEMENT


def test_no_crs_means_meters_with_one_notice(base_labels):
    Path("in").mkdir()
    write_scene("in/a.las", crs=None), write_scene("in/b.las", generate_scene(5), crs=None, corner=(0, 0, 0))
    assert run_cli("predict", "in", "-o", "out").stderr.count("meters are assumed") == 1
    assert compute_agreement("out/a.las", base_labels) == 1


def test_units_can_be_given(base_labels):
    assert (
        "assumed"
        not in run_cli(
            "predict", make_scaled_las(FOOT, FOOT).write_file("ft.las"), "-o", "a.las", "--units", "ft"
        ).stderr
    )
    misdeclared = make_scaled_las(1, US_FOOT, records=[make_wkt_vlr(FEET_WKT)]).write_file("mixed.las")
    run_cli("predict", misdeclared, "-o", "b.las", "--units", "m,us-ft")
    assert min(compute_agreement("a.las", base_labels), compute_agreement("b.las", base_labels)) >= MIN_LABEL_AGREEMENT
    assert "did you mean 'ft'" in assert_cli_error("predict", misdeclared, "-o", "c.las", "--units", "feet", status=2)


def write_reprojected_scene(path, crs, scale, declared=True):
    points = generate_scene()
    x, y, z = (points["xyz"] + SCENE_ORIGIN).T
    xyz = np.c_[*pyproj.Transformer.from_crs(32617, crs, always_xy=True).transform(x, y), z]
    corner = xyz[0].round()
    return write_scene(
        path, points | {"xyz": xyz - corner}, corner=corner, crs=crs if declared else None, scale=(scale, scale, 0.001)
    )


@pytest.mark.parametrize(("crs", "scale"), [(4326, 1e-8), (3857, 0.001)], ids=["degrees", "Web Mercator"])
def test_coordinates_that_are_not_ground_meters(crs, scale, base, base_labels):
    run_cli("predict", write_reprojected_scene("in.las", crs, scale), "-o", "out.las")
    assert_only_classified("in.las", "out.las")
    assert compute_agreement("out.las", base_labels) >= MIN_LABEL_AGREEMENT
    density, expected_density = (run_cli("info", path, "--json").json["density"] for path in ("in.las", base))
    assert density == pytest.approx(expected_density, rel=0.3)


def test_degrees_with_no_crs_or_a_wrong_one(base_labels):
    write_reprojected_scene("in.las", 4326, 1e-8, declared=False)
    assert "look like degrees" in assert_cli_error("predict", "in.las", "-o", "out.las")
    raw = RawLas.from_file("in.las")
    raw.records = [make_wkt_vlr(METERS_WKT)]
    assert "look like degrees" in assert_cli_error("predict", raw.write_file("stale.las"), "-o", "out.las")
    run_cli("predict", "in.las", "-o", "out.las", "--units", "degrees")
    assert compute_agreement("out.las", base_labels) >= MIN_LABEL_AGREEMENT


@pytest.mark.parametrize("max_x", [200, 400])
def test_a_finely_scaled_local_scan_is_not_taken_for_degrees(max_x):
    points = generate_scene(20)
    points["xyz"][-1, 0] = max_x
    local_options = {"crs": None, "corner": (0, 0, 0), "scale": 1e-6}
    result = run_cli("predict", write_scene("in.las", points, **local_options), "-o", "out.las")
    assert "meters are assumed" in result.stderr
    run_cli("predict", write_scene("declared.las", points, **local_options | {"crs": 32617}), "-o", "expected.las")
    assert compute_agreement("out.las", "expected.las") == 1


def test_longitudes_from_180_to_360_are_recognized_as_degrees():
    raw = RawLas.from_file(write_reprojected_scene("signed.las", 4326, 1e-8))
    run_cli("predict", "signed.las", "-o", "expected.las")
    raw.offset, raw.records = (raw.offset[0] + 360, *raw.offset[1:]), []
    assert 180 < raw.xyz[0, 0] < 360
    assert "look like degrees" in assert_cli_error("predict", raw.write_file("in.las"), "-o", "out.las")
    run_cli("predict", "in.las", "-o", "out.las", "--units", "degrees")
    assert compute_agreement("out.las", "expected.las") > 0.999


@pytest.mark.parametrize(("longitude", "latitude"), [(-81, 43), (151, -34), (30, 1), (0, 89.9)])
@pytest.mark.parametrize("crs", [None, 32617], ids=["no CRS", "a stale CRS"])
def test_undeclared_geocentric_coordinates_are_refused(longitude, latitude, crs):
    corner = pyproj.Transformer.from_crs(4979, 4978, always_xy=True).transform(longitude, latitude, 300)
    write_scene("in.las", generate_scene(5), corner=corner, crs=crs)
    assert "geocentric" in assert_cli_error("predict", "in.las", "-o", "out.las")


def test_map_coordinates_as_large_as_the_earth_radius_are_not_taken_for_geocentric():
    write_scene("in.las", generate_scene(5), corner=(500_000, 6_350_000, 2000), crs=None)
    assert run_cli("info", "in.las", "--json").json["metres_per_unit"]["horizontal"] == 1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (make_wkt_vlr(pyproj.CRS(4326).to_wkt()), "declared to be in degrees"),
        (make_wkt_vlr(pyproj.CRS(4978).to_wkt()), "geocentric"),
        (make_geo_key_vlr({1024: 3}), "geocentric"),
    ],
)
def test_a_crs_that_cannot_be_used_is_refused(record, cause):
    assert cause in assert_cli_error(
        "predict", RawLas.from_scene(generate_scene(5), records=[record]).write_file("in.las"), "-o", "out.las"
    )
