"""Delivery profiles: what `predict --profile` writes, and a violating example of each rule."""

from dataclasses import fields
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    generate_scene,
    invoke_cli,
    read_classification,
    run_cli,
    write_scene,
)

from lidarseg.evaluation import delivery_facts
from lidarseg.evaluation.conformance import check_delivery
from lidarseg.evaluation.delivery_facts import inspect_cloud
from lidarseg.io.las import reader
from lidarseg.schema.profile import Profile, ProfileRules

USGS = Profile.from_source("usgs")
SIZE_METERS = 40
POINTS = generate_scene(SIZE_METERS, density=3, roof=(3, 3, 18, 15))
POINT_COUNT = len(POINTS["xyz"])
IS_SELECTED = np.arange(POINT_COUNT) % 100 == 0


def build_wkt(horizontal=6346, vertical=5703, geoid=" - GEOID18"):
    """Return a compound CRS in the form that the USGS specifies."""
    horizontal_wkt, vertical_wkt = (pyproj.CRS(code).to_wkt("WKT1_GDAL") for code in (horizontal, vertical))
    vertical_name = pyproj.CRS(vertical).name
    return f'COMPD_CS["Project",{horizontal_wkt},{vertical_wkt.replace(vertical_name, vertical_name + geoid, 1)}]'


def write_delivery_tile(path="tile.laz", *, wkt=None, east_meters=0, header_fields=(), extra_vlrs=(), **changes):
    """Write a tile that satisfies every rule of the usgs profile, except for what the arguments change."""
    values = {
        "scale": 0.01,
        "intensity": POINTS["intensity"] * 16,
        "number_of_returns": 3,
        "point_source_id": 7,
        "gps_time": 3e8 + np.arange(POINT_COUNT),
    }
    corner = np.add(SCENE_ORIGIN, (east_meters, 0, 0))
    cloud = laspy.read(write_scene(path, POINTS, corner=corner, crs=None, **values | changes))
    cloud.header.global_encoding.value = 17  # adjusted GPS time, and WKT
    if wkt != "":
        cloud.header.vlrs.append(WktCoordinateSystemVlr(wkt or build_wkt()))
    cloud.header.vlrs.extend(extra_vlrs)
    for name, value in dict(header_fields).items():
        setattr(cloud.header, name, value)
    cloud.write(path)
    return path


def check_files(*paths, profile=USGS):
    return check_delivery(profile, [inspect_cloud(reader.LasFile(Path(path)), profile) for path in paths])


def get_violations(report):
    """Return the first message of each violated rule."""
    return {result.rule: result.violations[0].message for result in report.results if result.violations}


def select_class(code):
    return np.where(IS_SELECTED, code, POINTS["classification"])


def create_encoding(value):
    return {"global_encoding": laspy.header.GlobalEncoding(value)}


CUSTOM_CRS = "+proj=tmerc +lon_0=-80.123 +x_0=500000 +ellps=GRS80"
HORIZONTAL_WKT = pyproj.CRS(6346).to_wkt("WKT1_GDAL")
DUPLICATED_ROWS = np.r_[0, 0, 2:POINT_COUNT]
# The rule, the arguments of `write_delivery_tile` that violate it, and a part of the message.
VIOLATIONS = [
    ("las_1_4", {"point_format": 1}, "point format 1"),
    ("laz", {"path": "tile.las"}, "not compressed"),
    ("wkt_crs", {"wkt": pyproj.CRS(build_wkt(geoid=" with GEOID18")).to_wkt("WKT2_2019")}, "not OGC WKT 1"),
    ("wkt_crs", {"wkt": build_wkt().replace(",PROJCS", ",\n  PROJCS")}, "whitespace"),
    ("wkt_crs", {"wkt": build_wkt()[:-1] + ',AUTHORITY["EPSG","6349"]]'}, "AUTHORITY"),
    ("wkt_crs", {"wkt": build_wkt().replace(",2005", ',2005,EXTENSION["PROJ4_GRIDS","g.gtx"]')}, "EXTENSION"),
    ("wkt_crs", {"wkt": build_wkt().replace('DATUM["NAD83', 'DATUM["D_NAD83')}, "Esri"),
    ("wkt_crs", {"extra_vlrs": [WktCoordinateSystemVlr(build_wkt())]}, "2 CRS records"),
    ("wkt_crs", {"header_fields": create_encoding(1)}, "WKT bit"),
    ("vertical_crs", {"wkt": HORIZONTAL_WKT}, "no vertical CRS"),
    ("geoid_name", {"wkt": build_wkt(geoid="")}, "'NAVD88 height'"),
    ("epsg_crs", {"wkt": build_wkt(horizontal=CUSTOM_CRS)}, "no EPSG code"),
    ("same_units", {"wkt": build_wkt(vertical=6360)}, "different"),
    ("coordinate_scale", {"scale": 0.001}, "0.001"),
    ("file_source_id", {"header_fields": {"file_source_id": 12}}, "12"),
    ("point_source_ids", {"point_source_id": np.where(IS_SELECTED, 0, 7)}, f"{IS_SELECTED.sum()} points"),
    ("adjusted_gps_time", {"header_fields": create_encoding(16)}, "week time"),
    ("adjusted_gps_time", {"gps_time": 0.0}, "no GPS time"),
    ("intensity_16_bit", {"intensity": 255}, "255"),
    ("min_returns", {"number_of_returns": 2}, "is 2"),
    ("min_pulse_density", {"xyz": POINTS["xyz"] * (2, 1, 1)}, "first returns per square meter"),
    ("required_classes", {"classification": 1}, "class 2"),
    ("forbidden_classes", {"classification": select_class(0)}, f"{IS_SELECTED.sum()} points of class 0"),
    ("forbidden_classes", {"classification": select_class(12), "withheld": IS_SELECTED}, "class 12"),
    ("withheld_classes", {"classification": select_class(18)}, "class 18 without"),
    ("no_overlap_flag", {"overlap": IS_SELECTED}, f"{IS_SELECTED.sum()} points"),
    ("no_duplicates", {"xyz": POINTS["xyz"][DUPLICATED_ROWS], "gps_time": 3e8 + DUPLICATED_ROWS}, "has 1 duplicate"),
]
SECOND_TILE_VIOLATIONS = [
    ("single_crs", {"wkt": build_wkt(horizontal=6347), "east_meters": SIZE_METERS}, "differs from tile.laz"),
    ("no_tile_overlap", {"east_meters": SIZE_METERS - 2}, "overlaps tile.laz"),
]


def test_a_conforming_delivery_has_no_violation():
    second_tile = write_delivery_tile(
        "second.laz", east_meters=SIZE_METERS, classification=select_class(0), withheld=IS_SELECTED
    )
    report = check_files(write_delivery_tile(), second_tile)
    assert report.passed and not get_violations(report)
    assert "2025 rev. A" in report.as_dict()["title"] and report.as_dict()["unchecked"]


def test_each_rule_is_in_the_usgs_profile_and_has_a_violating_example():
    rule_names = {rule.name for rule in fields(ProfileRules)}
    assert set(USGS.rules.enabled_names) == rule_names == {case[0] for case in VIOLATIONS + SECOND_TILE_VIOLATIONS}


@pytest.mark.parametrize(("rule", "changes", "message"), VIOLATIONS, ids=[case[0] for case in VIOLATIONS])
def test_a_file_violates_one_rule(rule, changes, message):
    report = check_files(write_delivery_tile(**changes))
    violations = get_violations(report)
    assert message in violations[rule]
    assert set(violations) == ({rule, "geoid_name"} if rule == "vertical_crs" else {rule})
    assert report.passed == (rule in USGS.warnings)


@pytest.mark.parametrize(("rule", "changes", "message"), SECOND_TILE_VIOLATIONS, ids=["crs", "overlap"])
def test_two_tiles_violate_one_rule(rule, changes, message):
    report = check_files(write_delivery_tile(), write_delivery_tile("second.laz", **changes))
    assert list(get_violations(report)) == [rule] and message in get_violations(report)[rule]
    assert not report.passed


def test_duplicates_are_counted_across_chunks_and_buckets(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(delivery_facts, "POINTS_PER_HASH_BUCKET", 500)
    rows = np.random.default_rng(0).integers(0, POINT_COUNT, POINT_COUNT)
    path = write_delivery_tile("tile.las", xyz=POINTS["xyz"][rows], gps_time=3e8 + rows)
    assert inspect_cloud(reader.LasFile(Path(path)), USGS).duplicate_count == POINT_COUNT - len(set(rows))


@pytest.mark.parametrize(("point_format", "expected_format"), [(0, 6), (1, 6), (3, 7)])
def test_predict_turns_a_las_1_2_file_into_a_conforming_one(point_format, expected_format):
    input_codes = np.random.default_rng(0).choice([0, 1, 7, 12], POINT_COUNT, p=[0.4, 0.3, 0.01, 0.29])
    write_scene("in.las", POINTS, version="1.2", point_format=point_format, classification=input_codes)
    source = laspy.read("in.las")
    source.header.file_source_id = 12
    source.write("in.las")
    expected_failures = {"las_1_4", "wkt_crs", "file_source_id", "forbidden_classes", "withheld_classes"}
    assert expected_failures <= set(get_violations(check_files("in.las")))

    run_cli("predict", "in.las", "-o", "out.laz", "--profile", "USGS")
    assert check_files("out.laz").passed
    output = laspy.read("out.laz")
    assert (str(output.header.version), output.point_format.id) == ("1.4", expected_format)
    assert output.header.parse_crs().to_epsg() == 32617
    assert all(np.array_equal(output[name], source[name]) for name in ("X", "Y", "Z", "intensity", "return_number"))
    assert np.array_equal(output.withheld, np.isin(output.classification, [7, 18]))
    assert np.all(output.classification[input_codes == 7] == 7) and not np.any(output.overlap)
    assert np.mean((output.classification == POINTS["classification"])[input_codes == 12]) > 0.9


def test_audit_fails_a_las_1_2_file_and_passes_its_prediction():
    write_scene("in.las", POINTS, version="1.2", point_format=1)
    run_cli("predict", "in.las", "-o", "out.laz", "--profile", "usgs")
    results = [
        invoke_cli("audit", name, "--profile", "usgs", "--report", Path(name).stem, "--json")
        for name in ("in.las", "out.laz")
    ]
    assert [result.json["profile"]["passed"] for result in results] == [False, True]
    assert results[1].status == 0


def test_forbidden_classes_that_must_not_be_predicted_become_class_1():
    write_delivery_tile(classification=np.where(IS_SELECTED, 0, 5))
    run_cli("predict", "tile.laz", "-o", "out.laz", "--profile", "usgs", "--only", 5)
    assert np.all(read_classification("out.laz")[IS_SELECTED] == 1)
    assert not get_violations(check_files("out.laz"))
    line = assert_cli_error("predict", "tile.laz", "-o", "x.laz", "--profile", "usgs", "--keep", 12, status=2)
    assert "forbids" in line


def test_all_terrain_classes_of_a_model_become_ground(titan, titan_model):
    command = ("predict", titan / "fused/area03.laz", "--model", titan_model)
    run_cli(*command, "-o", "plain.laz")
    run_cli(*command, "-o", "usgs.laz", "--profile", "usgs")
    plain_codes = read_classification("plain.laz")
    assert {3, 11} <= set(plain_codes)
    assert np.array_equal(read_classification("usgs.laz"), np.where(np.isin(plain_codes, [3, 11]), 2, plain_codes))


def test_a_file_without_a_crs_needs_the_crs_option():
    write_scene("in.las", POINTS, version="1.2", point_format=1, crs=None)
    assert "--crs" in assert_cli_error("predict", "in.las", "-o", "out.laz", "--profile", "usgs")
    run_cli("predict", "in.las", "-o", "out.laz", "--profile", "usgs", "--crs", build_wkt())
    assert not {"wkt_crs", "vertical_crs", "geoid_name"} & set(get_violations(check_files("out.laz")))
    run_cli("predict", "in.las", "-o", "plain.las", "--crs", "EPSG:6346")
    assert laspy.read("plain.las").header.parse_crs().to_epsg() == 6346


def test_the_crs_option_does_not_replace_a_declared_crs():
    run_cli("predict", write_scene("in.las", POINTS), "-o", "out.las", "--crs", "EPSG:6346")
    assert laspy.read("out.las").header.parse_crs().to_epsg() == 32617


def test_a_custom_profile_maps_classes():
    Path("client.toml").write_text("[rules]\nforbidden_classes = [6]\n[map]\n5 = 4\n")
    run_cli("predict", write_scene("in.las", POINTS), "-o", "plain.las")
    run_cli("predict", "in.las", "-o", "out.las", "--profile", "client.toml")
    plain_codes = read_classification("plain.las")
    assert {5, 6} <= set(plain_codes)
    expected_codes = np.select([plain_codes == 6, plain_codes == 5], [1, 4], plain_codes.astype(int))
    assert np.array_equal(read_classification("out.las"), expected_codes)
    profile = Profile.from_source("client.toml")
    assert [check_files(name, profile=profile).passed for name in ("plain.las", "out.las")] == [False, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("[rules]\nlas_14 = true", "did you mean 'las_1_4'"),
        ("[rules]\nforbidden_classes = [300]", "outside 0 to 255"),
        ("[rules]\nforbidden_classes = [1]", "cannot contain 1"),
        ("[rules]\nwkt_crs = true", "needs 'las_1_4"),
        ("warnings = ['lazz']", "did you mean 'laz'"),
        ("[map]\nroad = 2", "must be class codes"),
    ],
)
def test_an_invalid_profile_is_refused(base, text, cause):
    Path("client.toml").write_text(text)
    line = assert_cli_error("predict", base, "-o", "out.laz", "--profile", "client.toml")
    assert line.startswith("Error: client.toml: ") and cause in line


def test_a_misspelled_profile_gets_a_suggestion(base):
    assert "did you mean 'usgs'" in assert_cli_error("predict", base, "-o", "out.laz", "--profile", "usg")
