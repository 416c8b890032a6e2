"""The forms in which multispectral scans are delivered."""

import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
from fusion_support import NO_DATA, assert_fused, concatenate_scans, generate_channels, read_bands, write_channels
from support import assert_cli_error, invoke_cli, run_cli, run_cli_process, select_points, write_scene

SCANS = generate_channels(15)
COUNTS = [len(scan["xyz"]) for scan in SCANS]


def count_channel_points(path):
    return np.bincount(laspy.read(path).channel, minlength=4)[1:].tolist()


def list_outputs():
    return sorted(path.name for path in Path("out").iterdir())


def write_merged_file(path, field="user_data", numbers=(1, 2, 3), scans=SCANS, **options):
    """Write the channels shuffled into one file, and return each point's channel."""
    points = concatenate_scans(scans)
    order = np.random.default_rng(0).permutation(len(points["xyz"]))
    index = np.repeat(range(len(scans)), [len(scan["xyz"]) for scan in scans])[order]
    Path(path).parent.mkdir(exist_ok=True)
    write_scene(path, select_points(points, order), **{field: np.take(numbers, index)}, **options)
    return index + 1


@pytest.mark.parametrize(
    ("names", "output"),
    [
        ("area01_c1.laz area01_c2.laz area01_c3.laz", "area01.laz"),
        ("P7_C1_ar_c.LAZ P7_C2_ar_c.LAZ P7_C3_ar_c.LAZ", "P7_ar_c.LAZ"),
        ("C1/line.las C2/line.las C3/line.las", "line.las"),
        ("C1/C1_L01.las C2/C2_L01.las C3/C3_L01.las", "L01.las"),
        ("site/Channel_1/t.las site/Channel_2/t.las site/Channel_3/t.las", "site_t.las"),
        ("t_mir.las t_nir.las t_green.las", "t.las"),
        ("t_c1_1550nm.las t_c2_1064nm.las t_c3_532nm.las", "t.las"),
        ("C1/green_park.las C2/green_park.las C3/green_park.las", "green_park.las"),
        ("plot_c2_c1.las plot_c2_c2.las plot_c2_c3.las", "plot_c2.las"),
    ],
)
def test_channels_are_read_from_names(names, output):
    files = write_channels([f"raw/{name}" for name in names.split()], SCANS)
    run_cli("fuse", "raw", "-o", "out")
    assert list_outputs() == [output] and count_channel_points(f"out/{output}") == COUNTS
    assert_fused(f"out/{output}")
    if "site" not in names:
        assert "Channels by their names" in run_cli("fuse", *files[::-1], "-o", "listed.las").stderr
        assert np.array_equal(read_bands("listed.las"), read_bands(f"out/{output}"))


def test_options_name_any_two_or_three_channels():
    mir, nir, green = write_channels(scans=SCANS)
    run_cli("fuse", "--green", green, "--mir", mir, "--nir", nir, "-o", "three.las")
    assert np.array_equal(assert_fused("three.las").channel, np.repeat([1, 2, 3], COUNTS))
    run_cli("fuse", "--green", green, "--nir", nir, "-o", "two.las")
    names = list(assert_fused("two.las").point_format.extra_dimension_names)
    assert names == ["channel", "intensity_nir", "intensity_green"]
    assert "one channel only" in assert_cli_error("fuse", "--nir", nir, "-o", "one.las")
    assert "--mir" in assert_cli_error("fuse", nir, green, "-o", "which.las", status=2)


def test_flight_line_files_are_fused_together_or_separately():
    lines = [[select_points(scan, slice(line, None, 2)) for scan in SCANS] for line in (0, 1)]
    for line, scans in enumerate(lines):
        write_channels([f"raw/C{number}/line{line}.las" for number in (1, 2, 3)], scans)
    run_cli("fuse", "raw", "-o", "area.las")
    expected = np.concatenate([lines[line][channel]["intensity"] for channel in range(3) for line in (0, 1)])
    assert np.array_equal(assert_fused("area.las").intensity, expected)
    run_cli("fuse", "--mir", "raw/C1", "--nir", "raw/C2/*.las", "--green", "raw/C3", "-o", "named.las")
    assert np.array_equal(read_bands("named.las"), read_bands("area.las"))
    run_cli("fuse", "raw", "-o", "out")
    assert list_outputs() == ["line0.las", "line1.las"]


def test_three_lines_of_one_channel_are_not_three_channels():
    files = write_channels([f"line{number}_c1.las" for number in (1, 2, 3)], SCANS)
    assert "is named like MIR" in assert_cli_error("fuse", *files, "-o", "out.las")
    run_cli("fuse", *write_channels([f"green_park_{letter}.las" for letter in "abc"], SCANS), "-o", "out.las")
    assert count_channel_points("out.las") == COUNTS


def test_one_file_given_twice_is_refused():
    mir, nir, _ = write_channels(scans=SCANS)
    assert "twice" in assert_cli_error("fuse", mir, nir, nir, "-o", "out.las")
    laspy.read(nir).write("copy.laz")
    assert "twice" in assert_cli_error("fuse", "--nir", nir, "--green", "copy.laz", "-o", "out.las")


@pytest.mark.parametrize(
    ("field", "numbers", "options"),
    [
        ("user_data", (1, 2, 3), ("user_data",)),
        ("user_data", (1, 2, 3), ("UserData",)),
        ("scanner_channel", (0, 1, 2), ("scanner_channel",)),
        ("scanner_channel", (1, 2, 3), ("ScanChannel",)),
        ("point_source_id", (111, 112, 113), ("point_source_id",)),
        ("user_data", (30, 10, 20), ("user_data", "--channel-values", "30,10,20")),
        ("channel", (1, 2, 3), ("channel",)),
    ],
)
def test_a_merged_file_keeps_its_order_and_fields(field, numbers, options):
    channel = write_merged_file("all.las", field, numbers)
    run_cli("fuse", "all.las", "--channel-from", *options, "-o", "out.las")
    las, before = assert_fused("out.las"), laspy.read("all.las")
    assert np.array_equal(las.channel, channel)
    assert all(np.array_equal(las[name], before[name]) for name in before.point_format.standard_dimension_names)


def test_points_of_no_known_channel_are_kept_and_counted():
    write_merged_file("all.las", numbers=(1, 2, 255))
    assert (
        f"{COUNTS[2]} points of no known"
        in run_cli("fuse", "all.las", "--channel-from", "user_data", "-o", "o.las").stdout
    )
    assert np.bincount(assert_fused("o.las").channel).tolist() == [COUNTS[2], *COUNTS[:2]]


def test_the_channel_field_is_never_guessed():
    write_merged_file("all.las")
    assert "--channel-from" in assert_cli_error("fuse", "all.las", "-o", "out.las", status=2)
    assert "did you mean 'user_data'" in assert_cli_error(
        "fuse", "all.las", "--channel-from", "user_dat", "-o", "out.las"
    )
    assert "no known channel" in assert_cli_error(
        "fuse", "all.las", "--channel-from", "scanner_channel", "-o", "out.las"
    )
    write_merged_file("zero.las", numbers=(0, 1, 2))
    assert "--channel-values" in assert_cli_error("fuse", "zero.las", "--channel-from", "user_data", "-o", "out.las")


def test_a_merged_tile_that_lacks_a_channel_is_numbered_as_the_others():
    write_merged_file("raw/green_park.las", "scanner_channel", (0, 1, 2))
    write_merged_file("raw/lake.las", "scanner_channel", (1, 2), SCANS[1:], corner=(600_000.0, 4_800_000.0, 0.0))
    run_cli("fuse", "raw", "--channel-from", "scanner_channel", "-o", "out")
    assert list_outputs() == ["green_park.las", "lake.las"] and count_channel_points("out/lake.las") == [0, *COUNTS[1:]]
    assert np.all(read_bands("out/lake.las")[:, 0] == NO_DATA)


def test_an_empty_channel_has_a_band_with_no_data():
    run_cli("fuse", *write_channels(scans=[*SCANS[:2], select_points(SCANS[2], slice(0))]), "-o", "out.las")
    assert np.all(read_bands("out.las")[:, 2] == NO_DATA)


def test_invalid_areas_of_a_directory_fail_alone():
    for index, area in enumerate(("good", "cut", "two", "one")):
        names = [f"raw/{area}_c{number}.las" for number in (1, 2, 3)][: (3, 3, 2, 1)[index]]
        write_channels(names, SCANS, corner=(500_000.0 + 1000 * index, 4_800_000.0, 0.0))
    Path("raw/cut_c2.las").write_bytes(Path("raw/cut_c2.las").read_bytes()[:-100])
    shutil.copy("raw/good_c1.las", "raw/unnamed.las")
    result = invoke_cli("fuse", "raw", "-o", "out")
    assert result.status == 1 and list_outputs() == ["good.las", "two.las"]
    for message in (
        "cut_c2.las: is truncated",
        "one_c1.las: has points of one",
        "no Green file",
        "unnamed.las is left",
    ):
        assert message in result.stderr


def test_outputs_inside_the_delivery_never_replace_or_become_inputs():
    write_merged_file("raw/area.las")
    for _ in range(2):
        run_cli("fuse", "raw", "--channel-from", "user_data", "-o", "raw/fused", "--overwrite")
    assert [path.name for path in Path("raw/fused").iterdir()] == ["area.las"]
    write_channels([f"raw/area_c{number}.las" for number in (1, 2, 3)], SCANS)
    assert "also an input" in assert_cli_error("fuse", "raw", "-o", "raw/area_c1.las", "--overwrite")


def test_resume_redoes_only_what_changed():
    for index, area in enumerate("ab"):
        write_channels([f"raw/{area}_c{n}.las" for n in (1, 2, 3)], SCANS, corner=(1000.0 * index, 500.0, 0.0))
    run_cli("fuse", "raw", "-o", "out")
    write_scene("raw/b_c3.las", select_points(SCANS[2], slice(100)), corner=(1000.0, 500.0, 0.0))
    summary = run_cli("fuse", "raw", "-o", "out", "--resume", "--json").json
    assert [file["status"] for file in summary["files"]] == ["skipped", "done"] and count_channel_points("out/b.las")[
        2
    ] == 100


def test_a_merged_file_passes_through_pipes():
    channel = write_merged_file("all.las")
    result = run_cli_process("fuse", "-", "--channel-from", "user_data", "-o", "-", input=Path("all.las").read_bytes())
    assert result.returncode == 0, result.stderr
    Path("out.las").write_bytes(result.stdout)
    assert np.array_equal(assert_fused("out.las").channel, channel)
