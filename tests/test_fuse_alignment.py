"""Offsets and gains between the channels and the flight lines of a scan."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from fusion_support import CHANNEL_FILES, NO_DATA, assert_fused, concatenate_scans, read_bands, write_channels
from support import assert_cli_error, compute_agreement, generate_scene, run_cli, select_points

SIZE = 45.0
SCANS = [generate_scene(SIZE, density, seed) for seed, density in enumerate((5, 5, 3))]


def shift_scan(scan, offset):
    return scan | {"xyz": scan["xyz"] + offset}


def run_fuse(*arguments):
    """Return the result of the one output, and the standard error."""
    result = run_cli("fuse", *arguments, "--json", "--overwrite")
    return result.json["files"][0], result.stderr


def list_flight_lines(result, channel):
    return [strip for strip in result["strips"] if strip["channel"] == channel and strip["point_source_id"] is not None]


def get_coverages(result):
    return [channel["coverage"] for channel in result["channels"].values()]


def split_flight_lines(scan, line_field, offset=0.0, gains=(1.0, 1.0)):
    """Return `scan` as two interleaved flight lines, the second moved by `offset` and with a third of the points."""
    is_second = np.arange(len(scan["xyz"])) % 3 == 0
    line_ids = {"gps_time": 1000.0 + 200 * is_second, "point_source_id": (7 + is_second).astype(np.uint16)}
    return scan | {
        "xyz": scan["xyz"] + np.outer(is_second, np.broadcast_to(offset, 3)),
        "intensity": (scan["intensity"] * np.where(is_second, gains[1], gains[0])).astype(np.uint16),
        line_field: line_ids[line_field],
    }


def test_small_offsets_are_reported_and_not_applied():
    files = write_channels(scans=[*SCANS[:2], shift_scan(SCANS[2], (0, 0, 0.1))])
    result, notices = run_fuse(*files, "-o", "out.las")
    assert list_flight_lines(result, 3)[0]["offset_m"] == pytest.approx([0, 0, 0.1], abs=0.04)
    assert not any(strip["offset_applied"] for strip in result["strips"]) and "offset" not in notices
    assert_fused("out.las")
    assert "offsets up to 0.1" in run_cli("fuse", *files, "-o", "again.las").stdout


@pytest.mark.parametrize(
    ("channel", "offset"), [(3, (0, 0, 2)), (2, (0, 0, -0.6)), (1, (0, 0.7, 0)), (3, (-2, 1, 1))], ids=str
)
def test_an_offset_channel_gets_the_bands_of_an_aligned_one(channel, offset):
    expected_result, _ = run_fuse(*write_channels(scans=SCANS), "-o", "expected.las")
    scans = [shift_scan(scan, offset) if number == channel else scan for number, scan in enumerate(SCANS, 1)]
    result, notices = run_fuse(*write_channels(scans=scans), "-o", "out.las")
    assert list_flight_lines(result, channel)[0]["offset_m"] == pytest.approx(offset, abs=0.15)
    assert {strip["channel"] for strip in result["strips"] if strip["offset_applied"]} == {channel}
    assert "is offset from the rest" in notices
    assert get_coverages(result) == pytest.approx(get_coverages(expected_result), abs=0.005)
    assert np.isclose(read_bands("out.las"), read_bands("expected.las"), rtol=0.1).mean() > 0.95
    assert np.array_equal(laspy.read("out.las").xyz, np.concatenate([laspy.read(name).xyz for name in CHANNEL_FILES]))


@pytest.mark.parametrize("line_field", ["gps_time", "point_source_id"])
def test_an_offset_flight_line_is_aligned_in_every_channel(line_field):
    run_fuse(*write_channels(scans=SCANS), "-o", "expected.las")
    scans = [split_flight_lines(scan, line_field, offset=(0, 0, 1.5)) for scan in SCANS]
    result, _ = run_fuse(*write_channels(scans=scans), "-o", "out.las")
    for channel in (1, 2, 3):
        assert [line["offset_m"][2] for line in list_flight_lines(result, channel)] == pytest.approx([0, 1.5], abs=0.03)
    assert np.isclose(read_bands("out.las"), read_bands("expected.las"), rtol=0.05).mean() > 0.98


def test_offsets_are_in_meters_in_a_file_in_feet():
    scans = [*SCANS[:2], shift_scan(SCANS[2], (0, 0, 2))]
    files = write_channels(scans=[scan | {"xyz": scan["xyz"] * 3937 / 1200} for scan in scans], crs=2263)
    result, _ = run_fuse(*files, "-o", "out.las")
    assert list_flight_lines(result, 3)[0]["offset_m"] == pytest.approx([0, 0, 2], abs=0.05)


@pytest.mark.parametrize("height", [20, -20])
def test_a_large_offset_is_refused_unless_it_is_allowed(height):
    expected_result, _ = run_fuse(*write_channels(scans=SCANS), "-o", "expected.las")
    files = write_channels(scans=[*SCANS[:2], shift_scan(SCANS[2], (0, 0, height))])
    message = assert_cli_error("fuse", *files, "-o", "out.las")
    assert "c.las" in message and f"{height:+.2f} m" in message and not Path("out.las").exists()
    result, _ = run_fuse(*files, "-o", "out.las", "--max-offset", 21)
    assert get_coverages(result) == pytest.approx(get_coverages(expected_result), abs=0.005)


def test_a_channel_of_another_scene_is_refused_unless_alignment_is_off():
    files = write_channels(scans=[*SCANS[:2], generate_scene(SIZE, 3, 2, roof=(2, 29, 24, 44))])
    message = assert_cli_error("fuse", *files, "-o", "out.las")
    assert "c.las: Green cannot be aligned" in message and "--no-align" in message and not Path("out.las").exists()
    assert "offsets not measured" in run_cli("fuse", *files, "-o", "out.las", "--no-align").stdout
    assert_fused("out.las")


def test_a_lake_bed_in_green_is_not_an_offset():
    scans = []
    for channel, scan in enumerate(SCANS, 1):
        scan = select_points(scan, scan["classification"] == 2)
        is_lake = scan["xyz"][:, 0] > 15
        scans.append(shift_scan(scan, np.outer(is_lake & (channel == 3), (0, 0, -2))))
    result, _ = run_fuse(*write_channels(scans=scans), "-o", "out.las")
    assert not any(strip["offset_applied"] for strip in result["strips"])


def test_a_volume_with_no_surface_is_fused_unmeasured():
    rng = np.random.default_rng(0)
    scans = [{"xyz": rng.uniform(0, (30, 30, 15), (5000, 3)), "intensity": rng.integers(1, 99, 5000)} for _ in range(3)]
    result, _ = run_fuse(*write_channels(scans=scans), "-o", "out.las")
    assert all(strip["offset_m"] is None for strip in result["strips"])
    assert_fused("out.las")


def test_a_model_sees_the_aligned_coordinates(titan, titan_model):
    files = sorted(titan.glob("raw/area03_c*"))
    green = laspy.read(files[2])
    green.z += 2
    green.write("raised_c3.laz")
    run_cli("fuse", *files[:2], "raised_c3.laz", "-o", "raised.laz")
    run_cli("predict", "raised.laz", "-o", "actual.laz", "--model", titan_model)
    run_cli("predict", titan / "fused/area03.laz", "-o", "expected.laz", "--model", titan_model)
    assert compute_agreement("actual.laz", "expected.laz") > 0.97
    assert np.array_equal(laspy.read("actual.laz").xyz, laspy.read("raised.laz").xyz)


@pytest.mark.parametrize("line_field", ["gps_time", "point_source_id"])
def test_leveling_removes_the_gain_of_each_flight_line(line_field):
    run_fuse(*write_channels(scans=SCANS), "-o", "expected.las")
    line_gains = [(0.8, 1.25), (1.0, 1.0), (1.5, 1 / 1.5)]
    files = write_channels(scans=[split_flight_lines(s, line_field, gains=g) for s, g in zip(SCANS, line_gains)])
    result, _ = run_fuse(*files, "-o", "out.las", "--level-intensity")
    for channel, gains in enumerate(line_gains, 1):
        assert [1 / line["gain"] for line in list_flight_lines(result, channel)] == pytest.approx(gains, rel=0.02)
    assert np.allclose(read_bands("out.las"), read_bands("expected.las"), rtol=0.025)
    assert np.array_equal(laspy.read("out.las").intensity, np.concatenate([laspy.read(f).intensity for f in files]))
    run_fuse(*files, "-o", "plain.las")
    assert_fused("plain.las")


def test_a_flight_line_has_one_gain_in_all_tiles():
    scans = [split_flight_lines(scan, "gps_time", gains=(0.8, 1.25)) for scan in SCANS]
    west = [select_points(scan, scan["xyz"][:, 0] < 25) for scan in scans]
    east = [select_points(scan, (scan["xyz"][:, 0] >= 25) & (scan["gps_time"] > 1100)) for scan in scans]
    for name, tile in (("west", west), ("east", east)):
        write_channels([f"raw/{name}_c{channel}.las" for channel in (1, 2, 3)], tile)
    east_result, west_result = run_cli("fuse", "raw", "-o", "out", "--level-intensity", "--json").json["files"]
    (east_line,), (_, west_line) = list_flight_lines(east_result, 1), list_flight_lines(west_result, 1)
    assert east_line["gain"] == west_line["gain"] == pytest.approx(0.8, rel=0.03)


def test_leveling_one_flight_line_changes_nothing_and_says_so():
    _, notices = run_fuse(*write_channels(scans=SCANS), "-o", "out.las", "--level-intensity")
    assert "no overlapping flight lines" in notices
    assert_fused("out.las")


def test_a_merged_file_with_arbitrary_source_ids_is_aligned_by_channel():
    scan = concatenate_scans([*SCANS[:2], shift_scan(SCANS[2], (0, 0, 2))])
    scan["user_data"] = np.repeat([1, 2, 3], [len(part["xyz"]) for part in SCANS])
    scan["point_source_id"] = np.random.default_rng(0).integers(1 << 16, size=len(scan["xyz"]))
    run_fuse(*write_channels(["merged.las"], [scan]), "--channel-from", "user_data", "-o", "out.las")
    assert np.mean(read_bands("out.las") != NO_DATA) > 0.95


@pytest.mark.parametrize("height", [2, 20])
def test_a_real_plot_with_green_raised_keeps_its_coverage(corpus, height):
    files = [corpus / "titan" / f"PR1107_c{channel}_ar_c.laz" for channel in (1, 2, 3)]
    expected_result, _ = run_fuse(*files, "-o", "expected.laz")
    green = laspy.read(files[2])
    green.z += height
    green.write("raised_c3.laz")
    arguments = (*files[:2], "raised_c3.laz", "-o", "out.laz")
    if height > 3:
        assert "exceeds --max-offset" in assert_cli_error("fuse", *arguments)
    result, _ = run_fuse(*arguments, "--max-offset", height + 1)
    assert [line["offset_m"][2] for line in list_flight_lines(result, 3)] == pytest.approx([height] * 3, abs=0.05)
    assert get_coverages(result) == pytest.approx(get_coverages(expected_result), abs=0.01)
