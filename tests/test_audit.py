"""`audit`: each defect is planted in a generated scene, and must be the finding."""

import os
from pathlib import Path

import laspy
import numpy as np
import pytest
import shapely
from report_page import ReportPage, read_findings
from support import SCENE_ORIGIN, assert_cli_error, generate_scene, invoke_cli, run_cli, select_points, write_scene

import lidarseg
from lidarseg.tiling import jobs

ROOF_CENTER, TREE_CENTER, OPEN_GROUND = (20, 17), (45, 45), (15, 45)


def select_disc(points, center, radius=4):
    return np.hypot(*(points["xyz"][:, :2] - center).T) < radius


def relabel_disc(points, center, old_code, new_code, radius=4):
    points["classification"][select_disc(points, center, radius) & (points["classification"] == old_code)] = new_code
    return points


def find_nearest_index(points, center):
    return np.hypot(*(points["xyz"][:, :2] - center).T).argmin()


def audit_scene(points, *options, **file_options):
    return run_cli("audit", write_scene("delivery.las", points, **file_options), "--json", *options).json


def select_findings(result, kind):
    return [finding for finding in result["findings"] if finding["kind"] == kind]


def get_position(finding):
    """Return the location in the scene's coordinates."""
    return np.subtract((finding["x"], finding["y"]), SCENE_ORIGIN[:2])


def get_convention_kinds(result):
    return {convention["kind"] for convention in result["conventions"]}


def write_tiles(points, edge_x, buffer=0):
    os.mkdir("tiles")
    x = points["xyz"][:, 0]
    write_scene("tiles/west.las", select_points(points, x < edge_x + buffer))
    write_scene("tiles/east.las", select_points(points, x >= edge_x - buffer))
    return "tiles"


def test_a_correct_delivery_has_no_findings_and_is_not_changed(base):
    content = base.read_bytes()
    result = run_cli("audit", base, "--report", "report", "--fail-on", "any", "--json").json
    assert result["passed"] and result["findings"] == [] and base.read_bytes() == content
    layer = read_findings()
    assert layer.rows == [] and layer.crs.to_epsg() == 32617 and "No check found" in ReportPage().text


@pytest.mark.parametrize(
    ("center", "true_code", "planted_code"),
    [(ROOF_CENTER, 6, 2), (ROOF_CENTER, 6, 5), (TREE_CENTER, 5, 6), (TREE_CENTER, 5, 2), (OPEN_GROUND, 2, 9)],
)
def test_a_planted_error_ranks_first(center, true_code, planted_code):
    points = relabel_disc(generate_scene(), center, true_code, planted_code)
    planted_count = np.sum(points["classification"] != generate_scene()["classification"])
    first = audit_scene(points)["findings"][0]
    assert (first["kind"], first["delivered_class"]) == ("misclassification", planted_code)
    assert first["suggested_class"] == true_code and first["level"] == "high"
    assert np.hypot(*(get_position(first) - center)) < 2 and 0.8 * planted_count < first["point_count"] <= planted_count


@pytest.mark.parametrize(("crs", "unit"), [(32617, 1), (2222, 0.3048), (None, 1)])
def test_the_layer_and_the_page_show_the_finding_in_the_coordinates_of_the_file(crs, unit, tmp_path):
    points = relabel_disc(generate_scene(), ROOF_CENTER, 6, 2)
    write_scene("<b>.las", points | {"xyz": points["xyz"] / unit}, crs=crs)
    stdout = run_cli("audit", tmp_path / "<b>.las", "--report", "report").stdout
    layer, page = read_findings(), ReportPage()
    first, expected_center = layer.rows[0], np.add(SCENE_ORIGIN[:2], np.divide(ROOF_CENTER, unit))
    assert [first[name] for name in ("rank", "kind", "delivered_class", "suggested_class")] == [
        1,
        "misclassification",
        2,
        6,
    ]
    assert first["point_count"] == page.metrics["findings"][0]["point_count"] > 300
    assert layer.polygons[0].contains(shapely.Point(expected_center)) and 50 < layer.polygons[0].area * unit**2 < 110
    assert (layer.crs and layer.crs.to_epsg()) == crs
    assert "Building classified as ground (2)" in stdout and "1. Building classified as ground (2)" in page.text
    assert "<b>.las" in page.text and page.read_maps("Delivered") and sum(tag == "svg" for tag, _ in page.tags) >= 2
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in Path("report").iterdir())


def test_conventions_are_summarized_and_do_not_hide_an_error():
    points = relabel_disc(generate_scene(), ROOF_CENTER, 6, 2)
    codes = points["classification"]
    is_thinned = (codes == 2) & (np.random.default_rng(1).random(len(codes)) < 0.8)
    codes[is_thinned | (codes == 5)] = 1
    codes[select_disc(points, OPEN_GROUND) & (codes == 1)] = 64
    result = audit_scene(points)
    assert get_convention_kinds(result) == {"thinned_ground", "unused_class", "unknown_code"}
    assert (result["findings"][0]["delivered_class"], result["findings"][0]["suggested_class"]) == (2, 6)
    assert all(np.hypot(*(get_position(finding) - ROOF_CENTER)) < 5 for finding in result["findings"])


def test_other_height_bands_are_a_convention():
    result = audit_scene(relabel_disc(generate_scene(), TREE_CENTER, 5, 4, radius=10))
    assert get_convention_kinds(result) == {"height_bands"} and result["findings"] == []


def test_an_unclassified_input_gets_a_warning():
    result = invoke_cli("audit", write_scene("raw.las", classification=1))
    assert result.status == 0 and "is not classified" in result.stderr


def test_spikes_pits_and_noise_are_measured():
    points = generate_scene()
    offsets = {(8, 35): 2.0, (40, 8): -1.5, (50, 25): 60.0, (25, 52): -8.0}
    for center, dz in offsets.items():
        index = find_nearest_index(points, center)
        points["xyz"][index, 2] += dz
        points["classification"][index] = 2 if abs(dz) < 3 else 1
    findings = {(row["kind"], row["suggested_class"]): row for row in audit_scene(points)["findings"]}
    expected_keys = [("ground_spike", 1), ("ground_pit", 7), ("unflagged_noise", 18), ("unflagged_noise", 7)]
    assert set(findings) == set(expected_keys)
    for key, (center, dz) in zip(expected_keys, offsets.items()):
        assert get_position(findings[key]) == pytest.approx(center, abs=0.5)
        assert findings[key]["dz_m"] == pytest.approx(dz, abs=0.1 if abs(dz) < 3 else 1)

    is_defect = np.abs(points["xyz"][:, 2] - generate_scene()["xyz"][:, 2]) > 0
    assert audit_scene(points, withheld=is_defect)["findings"] == []


def test_a_cliff_and_a_steep_slope_are_not_spikes():
    points = generate_scene(roof=(0, 0, 0, 0))
    x, y, _ = points["xyz"].T
    points["xyz"][:, 2] += 0.6 * y + 5 * ((x > 20) & (y > 15))
    kinds = audit_scene(points)["kinds"]
    assert kinds["ground_spike"] == kinds["ground_pit"] == kinds["unflagged_noise"] == 0


@pytest.mark.parametrize("step", [0, 1.0])
def test_water_must_be_level(step):
    points = relabel_disc(generate_scene(), OPEN_GROUND, 2, 9, radius=12)
    is_water = points["classification"] == 9
    points["xyz"][is_water, 2] = -1 + step * select_disc(points, (20, 45))[is_water]
    findings = select_findings(audit_scene(points), "water_not_level")
    assert [finding["dz_m"] for finding in findings] == ([step] if step else [])


def test_a_void_across_cells_is_one_finding_unless_it_is_water():
    points = generate_scene(140, density=3)
    has_points = ~select_disc(points, (64, 96), 15)  # a corner of the cells lies inside
    [void] = select_findings(audit_scene(select_points(points, has_points)), "data_void")
    assert void["area_m2"] == pytest.approx(np.pi * 15**2, rel=0.15) and void["delivered_class"] is None
    result = audit_scene(select_points(relabel_disc(points, (64, 96), 2, 9, radius=18), has_points))
    assert not select_findings(result, "data_void") and "water_voids" in get_convention_kinds(result)


@pytest.mark.parametrize(
    ("field", "offset"), [("point_source_id", 0.25), ("gps_time", 0.25), ("point_source_id", 0.03)]
)
def test_the_offset_between_flight_lines_is_measured(field, offset):
    points = generate_scene()
    is_second_line = (np.arange(len(points["xyz"])) % 2 == 0) & (points["xyz"][:, 1] > 30)
    points["xyz"][is_second_line, 2] += offset
    result = audit_scene(points | {field: np.where(is_second_line, 500, 100)})
    assert result["flight_lines"]["rms_offset_m"] == pytest.approx(offset, abs=0.015)
    findings = select_findings(result, "flight_line_offset")
    assert [finding["dz_m"] for finding in findings] == pytest.approx([offset] if offset > 0.08 else [], abs=0.02)
    assert all(get_position(finding)[1] > 30 for finding in findings)


@pytest.mark.parametrize("max_job_points", [10**9, 1])
def test_a_class_that_changes_at_a_tile_edge_is_found(max_job_points, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOB_POINTS", max_job_points)
    points = generate_scene()
    points["classification"][(points["classification"] == 6) & (points["xyz"][:, 0] >= 18)] = 1
    [finding] = select_findings(run_cli("audit", write_tiles(points, 18), "--json").json, "tile_edge")
    assert (finding["delivered_class"], finding["suggested_class"], finding["file"]) == (1, 6, "tiles/east.las")
    assert get_position(finding) == pytest.approx((18, 17), abs=2.5)


@pytest.mark.parametrize(("buffer", "max_job_points"), [(0, 10**9), (0, 1), (8, 10**9), (8, 1)])
def test_tiles_give_the_findings_of_the_merged_file(buffer, max_job_points, monkeypatch):
    points = relabel_disc(generate_scene(), ROOF_CENTER, 6, 5)
    expected = audit_scene(points)
    monkeypatch.setattr(jobs, "MAX_JOB_POINTS", max_job_points)
    result = run_cli("audit", write_tiles(points, ROOF_CENTER[0], buffer), "--json").json
    assert result["classes"] == expected["classes"] and result["kinds"] == expected["kinds"]
    assert result["findings"][0]["point_count"] == pytest.approx(expected["findings"][0]["point_count"], rel=0.02)


def test_a_cluster_gives_the_same_findings():
    distributed = pytest.importorskip("distributed")
    tiles = write_tiles(relabel_disc(generate_scene(), ROOF_CENTER, 6, 5), 40)
    with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        result = run_cli("audit", tiles, "--json", "--scheduler", cluster.scheduler_address).json
    assert result["findings"] == run_cli("audit", tiles, "--json").json["findings"] != []


def test_each_crs_gets_a_layer_and_a_damaged_file_fails_the_audit():
    os.mkdir("tiles")
    points = relabel_disc(generate_scene(40), ROOF_CENTER, 6, 2)
    write_scene("tiles/a.las", points), write_scene("tiles/b.las", points, crs=32618)
    Path("tiles/damaged.las").write_bytes(b"LASF")
    result = invoke_cli("audit", "tiles", "--report", "report")
    assert result.status == 1 and "Not audited: tiles/damaged.las" in ReportPage().text
    assert {read_findings(layer=name).crs.to_epsg() for name in ("findings", "findings_2")} == {32617, 32618}


def test_fail_on_sets_the_status():
    path = write_scene("delivery.las", relabel_disc(generate_scene(40), ROOF_CENTER, 6, 2))
    assert invoke_cli("audit", path, "--fail-on", "data-void").status == 0
    result = invoke_cli("audit", path, "--fail-on", "medium", "--report", "report", "--json")
    assert result.status == 1 and not result.json["passed"] and "--fail-on medium" in result.stderr
    assert read_findings().rows and not lidarseg.audit(path, fail_on="misclassification").passed
    assert "did you mean 'high'" in assert_cli_error("audit", path, "--fail-on", "hihg", status=2)
    assert "--overwrite" in assert_cli_error("audit", path, "--report", "report")


@pytest.mark.parametrize("count", [0, 1, 30])
def test_nearly_empty_clouds(count):
    result = audit_scene(select_points(generate_scene(), slice(count)), "--report", "report")
    assert result["points"] == count and ReportPage().metrics["points"] == count


def test_a_prediction_for_a_profile_passes_its_audit():
    points = generate_scene() | {"point_source_id": 1, "gps_time": 3e8 + np.arange(28800) / 1000}
    points["intensity"] = points["intensity"] * np.uint16(16)
    write_scene("legacy.las", points, version="1.2", point_format=1, crs=None)
    options = ("--profile", "usgs", "--crs", "EPSG:6346+5703")
    refused = invoke_cli("audit", "legacy.las", *options, "--report", "report")
    assert refused.status == 1 and "is LAS 1.2" in refused.stdout and "is LAS 1.2" in ReportPage().text
    assert read_findings().crs.to_2d().to_epsg() == 6346
    run_cli("predict", "legacy.las", "-o", "delivery.laz", *options)
    profile = run_cli("audit", "delivery.laz", "--profile", "usgs", "--json").json["profile"]
    assert profile["passed"] and profile["unchecked"] and laspy.read("delivery.laz").header.version == "1.4"


def test_a_real_tile(corpus):
    result = run_cli("audit", corpus / "als" / "train" / "nl_delft_3.laz", "--json").json
    assert "unused_class" in get_convention_kinds(result)  # its trees are class 1
    assert not any(row["delivered_class"] == 1 and row["suggested_class"] in (4, 5) for row in result["findings"])
