"""The fused cloud, against a plain SciPy reference."""

from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
from fusion_support import (
    BAND_FIELDS,
    CHANNEL_FILES,
    NO_DATA,
    assert_fused,
    compute_reference_bands,
    concatenate_scans,
    generate_channels,
    read_bands,
    write_channels,
)
from raw_las import WAVEFORMS, RawLas, pack_descriptor, patch_file_header
from support import SCENE_ORIGIN, assert_cli_error, generate_scene, invoke_cli, run_cli, select_points, write_scene

from lidarseg.fusion.interpolation import interpolate_bands


@pytest.mark.parametrize(("method", "radius"), [("idw", 1), ("nearest", 1), ("median", 1), ("idw", 0.4), ("idw", 6)])
def test_bands_match_the_reference(method, radius):
    options = ("--method", method, "--radius", radius) if (method, radius) != ("idw", 1) else ()
    # Four of the 64 m cells meet in this scene.
    files = write_channels(corner=(499_950.0, 4_799_985.0, 100.0))
    summary = run_cli("fuse", *files, "-o", "out.laz", *options, "--json").json
    las = assert_fused("out.laz", radius=radius, method=method)
    assert np.array_equal(las.classification, np.concatenate([scan["classification"] for scan in generate_channels()]))
    assert np.array_equal(las.xyz, np.concatenate([laspy.read(name).xyz for name in files]))
    for band, statistics in zip(BAND_FIELDS, summary["files"][0]["channels"].values()):
        assert statistics["coverage"] == pytest.approx(np.mean(las[band] != NO_DATA))


@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_matches_the_reference_at_any_density_and_shape(seed):
    rng = np.random.default_rng(seed)
    point_count, radius = int(10 ** rng.uniform(0.5, 3.6)), 10 ** rng.uniform(-0.7, 1.3)
    xyz = rng.random((point_count, 3)) ** rng.choice([1, 4]) * rng.choice([0.01, 3, 60], 3)
    channels = rng.choice(4, point_count, p=rng.dirichlet(np.ones(4)))
    intensity = rng.uniform(1, 1000, point_count)
    expected, is_unambiguous = compute_reference_bands(xyz, channels, intensity, radius)
    actual = interpolate_bands(np.c_[xyz, channels, intensity], point_count, radius, 5, False)
    actual, expected = np.nan_to_num(actual, nan=NO_DATA), np.nan_to_num(expected, nan=NO_DATA)
    assert is_unambiguous.mean() > 0.5 and np.allclose(actual[is_unambiguous], expected[is_unambiguous], rtol=1e-4)


def test_copied_laz_layers_give_the_same_points_as_plain_las():
    scans = [
        scan | {"gps_time": np.arange(len(scan["xyz"])) / 1e3, "red": 7, "width": 1.5} for scan in generate_channels()
    ]
    files = write_channels(["a.laz", "b.laz", "c.laz"], scans, point_format=7)
    for output in ("out.las", "out.laz"):
        run_cli("fuse", *files, "-o", output)
    assert laspy.read("out.laz").points.array.tobytes() == laspy.read("out.las").points.array.tobytes()


def test_fields_are_declared():
    run_cli("fuse", *write_channels(), "-o", "out.las")
    descriptors = laspy.read("out.las").header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert [(field.format_name(), field.dtype()) for field in descriptors] == [
        ("channel", np.uint8),
        *((band, np.float32) for band in BAND_FIELDS),
    ]
    assert [field.no_data[0] for field in descriptors[1:]] == [NO_DATA] * 3


def test_bands_of_four_points_match_a_hand_calculation():
    for name, x, values in zip(CHANNEL_FILES, ([0], [0.3, -0.6], [1.2]), ([10], [100, 200], [7])):
        write_scene(name, {"xyz": np.c_[x, np.zeros((len(x), 2))], "intensity": values})
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las")
    expected = [[10, 120, NO_DATA], [10, 100, 7], [10, 200, NO_DATA], [NO_DATA, 100, 7]]
    assert np.allclose(read_bands("out.las"), expected)


def test_coincident_points_take_each_others_intensity():
    scan = generate_scene(20, 3)
    run_cli(
        "fuse", *write_channels(scans=[scan | {"intensity": scan["intensity"] + n} for n in range(3)]), "-o", "o.las"
    )
    assert np.allclose(read_bands("o.las"), np.tile(scan["intensity"], 3)[:, None] + np.arange(3))


def test_noise_and_withheld_points_are_kept_but_are_not_neighbors():
    scans = generate_channels()
    run_cli("fuse", *write_channels(scans=scans), "-o", "clean.las")
    invalid = select_points(scans[1], slice(200)) | {"intensity": np.full(200, 60_000, np.uint16)}
    invalid["classification"] = np.repeat(np.uint8([7, 2]), 100)
    green = concatenate_scans([scans[2], invalid])
    write_scene(CHANNEL_FILES[2], green, withheld=np.arange(len(green["xyz"])) >= len(green["xyz"]) - 100)
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las")
    assert np.allclose(read_bands("out.las")[:-200], read_bands("clean.las"))
    assert np.all(read_bands("out.las")[-200:, 2] == 60_000)


def test_other_scales_and_offsets_coarsen_nothing():
    expected = []
    for name, scan, shift, scale in zip(CHANNEL_FILES, generate_channels(), (0, 0.003, 100.0075), (0.01, 0.01, 0.001)):
        write_scene(name, scan | {"xyz": scan["xyz"] - shift}, corner=np.add(SCENE_ORIGIN, shift), scale=scale)
        expected.append(laspy.read(name).xyz)
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las")
    assert np.abs(assert_fused("out.las").xyz - np.concatenate(expected)).max() < 1e-8


def test_the_radius_is_in_meters_in_a_file_in_feet():
    run_cli(
        "fuse",
        *write_channels(scans=[s | {"xyz": s["xyz"] * 3937 / 1200} for s in generate_channels()], crs=2263),
        "-o",
        "o.las",
    )
    assert_fused("o.las", radius=3937 / 1200)


def test_degrees_across_a_utm_zone_border_match_meters():
    run_cli("fuse", *write_channels(), "-o", "metres.las")
    scans = [scan | {"xyz": scan["xyz"] / (111_319, 110_574, 1)} for scan in generate_channels()]
    files = write_channels(scans=scans, crs=4326, corner=(5.9999, 0.0, 0.0), scale=(1e-8, 1e-8, 0.001))
    assert len({laspy.read(name).x[0] < 6 for name in files}) == 2
    run_cli("fuse", *files, "-o", "degrees.las")
    assert np.isclose(read_bands("degrees.las"), read_bands("metres.las"), rtol=0.01).mean() > 0.99


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"crs": 32618}, "another CRS"),
        ({"corner": (501_000.0, 4_800_000.0, 100.0)}, "do not overlap"),
        ({"corner": (500_030.0, 4_800_000.0, 100.0)}, "do not overlap"),
        ({"corner": (500_000.0, 4_800_000.0, 135.0)}, "heights"),
    ],
)
def test_a_channel_from_another_location_is_refused(options, cause):
    write_channels()
    write_scene("c.las", generate_channels()[2], **options)
    message = assert_cli_error("fuse", *CHANNEL_FILES, "-o", "out.las")
    assert "c.las" in message and cause in message and not Path("out.las").exists()


def test_channels_that_cannot_share_a_file_are_refused():
    write_channels()
    patch_file_header("b.las", encoding=17)
    assert "GPS time" in assert_cli_error("fuse", *CHANNEL_FILES, "-o", "out.las")
    for name, scan in zip(CHANNEL_FILES, generate_channels()):
        RawLas.from_scene(scan, 9, extended=[(WAVEFORMS, b"samples")]).write_file(name)
    assert "waveform" in assert_cli_error("fuse", *CHANNEL_FILES, "-o", "out.las")


@pytest.mark.parametrize("minors", [(5, 5, 5), (4, 5, 5), (5, 4, 5)], ids=str)
def test_las_15_time_offsets_keep_the_standard_gps_time(minors):
    standard_time = 1_400_000_123.5
    for name, scan, minor, offset_millions in zip(CHANNEL_FILES, generate_channels(), minors, (1400, 1300, 1399)):
        offset_millions = offset_millions if minor == 5 else 1000
        write_scene(name, scan, gps_time=standard_time - offset_millions * 1e6)
        header = {"minor": 5, "encoding": 81, "time_offset": offset_millions} if minor == 5 else {"encoding": 17}
        replace(RawLas.from_file(name), **header).write_file(name)
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las")
    output = RawLas.from_file("out.las")
    offset_seconds = output.time_offset * 1e6 if output.encoding & 64 else 1e9
    assert (output.minor, output.encoding & 1) == (minors[0], 1)
    assert np.all(output.standard["gps_time"] + offset_seconds == standard_time)


def test_a_channel_with_no_crs_takes_the_others():
    write_channels()
    write_scene("a.las", generate_channels()[0], crs=None, version="1.2", point_format=0)
    patch_file_header("b.las", encoding=17), patch_file_header("c.las", encoding=17)
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las")
    header = assert_fused("out.las").header
    assert header.parse_crs().to_epsg() == 32617 and header.global_encoding.value == 17


def test_fields_with_reserved_names_or_in_two_types_are_kept():
    for name, scan, dtype, code in zip(CHANNEL_FILES, generate_channels(), ("u1", "<f4", "u1"), (1, 9, 1)):
        raw = RawLas.from_scene(scan).with_extra(np.full(len(scan["xyz"]), 9, "u1"), pack_descriptor("Channel", 1))
        raw.with_extra(np.full(len(scan["xyz"]), 5, dtype), pack_descriptor("width", code)).write_file(name)
    assert "width_2" in run_cli("fuse", *CHANNEL_FILES, "-o", "out.las").stderr
    las = assert_fused("out.las")
    assert np.all(las.source_Channel == 9)
    assert np.all(np.where(las.channel == 2, las.width_2, las.width) == 5)


def test_a_fused_file_can_be_fused_again():
    run_cli("fuse", *write_channels(), "-o", "once.las")
    run_cli("fuse", "once.las", "--channel-from", "channel", "--radius", 2, "-o", "twice.las")
    assert list(assert_fused("twice.las", radius=2).point_format.extra_dimension_names) == ["channel", *BAND_FIELDS]


def test_no_data_survives_a_tool_that_rewrites_the_descriptors():
    run_cli("fuse", *write_channels(), "-o", "out.las")
    raw = RawLas.from_file("out.las")
    rewritten = RawLas(raw.standard.array.view(np.uint8).reshape(len(raw.points), -1))
    rewritten.with_extra(
        raw.extra.copy(), pack_descriptor("channel", 1), *(pack_descriptor(band, 9) for band in BAND_FIELDS)
    ).write_file("x.las")
    before, after = (run_cli("info", name, "--json").json["coverage"] for name in ("out.las", "x.las"))
    assert after == before and after["intensity_green"] < 0.9


def test_false_color_follows_the_bands():
    run_cli("fuse", *write_channels(), "-o", "out.las", "--false-colour")
    las = assert_fused("out.las")
    for color, band in zip(("red", "green", "blue"), BAND_FIELDS):
        assert np.corrcoef(las[color], las[band].clip(0))[0, 1] > 0.98


@pytest.mark.parametrize("buffer", [0, 5])
def test_adjoining_tiles_have_no_seam(buffer):
    scans = generate_channels(40)
    run_cli("fuse", *write_channels(scans=scans), "-o", "whole.las")
    unsplit = laspy.read("whole.las")
    tiles = {"west": lambda x: x < 20.0005 + buffer, "east": lambda x: x > 20.0005 - buffer}
    for tile, contains in tiles.items():
        names = [f"raw/{tile}_c{channel}.las" for channel in (1, 2, 3)]
        write_channels(names, [select_points(scan, contains(scan["xyz"][:, 0])) for scan in scans])
    run_cli("fuse", "raw", "-o", "together")
    run_cli("fuse", "raw", "-o", "alone", "--independent")
    for tile, contains in tiles.items():
        expected = read_bands("whole.las")[contains(unsplit.x - SCENE_ORIGIN[0])]
        assert np.allclose(read_bands(f"together/{tile}.las"), expected, rtol=1e-5)
        assert not np.allclose(read_bands(f"alone/{tile}.las"), expected, rtol=1e-5)


def test_two_surveys_of_one_area_are_fused_separately():
    for year, seed in ((2020, 0), (2024, 10)):
        write_channels([f"raw/{year}_c{n}.las" for n in (1, 2, 3)], [generate_scene(30, 2, seed + n) for n in range(3)])
    run_cli("fuse", "raw", "-o", "out")
    assert_fused("out/2020.las"), assert_fused("out/2024.las")


def write_flight(times=(1000.0, 1010.0), encoding=16):
    """Write a surface of intensity 1000 at 500 m, seen from a line along Y at Z = 600 m. Returns its trajectory."""
    for channel, (name, scan) in enumerate(zip(CHANNEL_FILES, generate_channels())):
        x, y, z = scan["xyz"].T
        across, depth = x + 200 + channel, 500 - z
        intensity = np.rint(1000 * 500**2 / (across**2 + depth**2)).astype(np.uint16)
        angle = np.rint(np.degrees(np.arctan2(across, depth)) / 0.006).astype(np.int16)
        write_scene(name, scan, intensity=intensity, scan_angle=angle, gps_time=np.interp(y, (0, 30), times))
        patch_file_header(name, encoding=encoding)
    return np.c_[np.linspace(1000, 1010, 101), np.full(101, -201), np.linspace(0, 30, 101), np.full(101, 500)] + (
        0,
        *SCENE_ORIGIN,
    )


def write_trajectory(trajectory):
    np.savetxt("track.csv", trajectory, "%.4f", ",", header="time,x,y,z", comments="")
    return "--trajectory", "track.csv"


@pytest.mark.parametrize("source", ["height", "trajectory", "week seconds"])
def test_range_correction_gives_constant_bands(source):
    start = 1800 * 604_800 - 1e9 + 1000  # adjusted standard time of second 1000 in a week
    trajectory = write_flight((start, start + 10), 17) if source == "week seconds" else write_flight()
    option = ("--flying-height", 600) if source == "height" else write_trajectory(trajectory)
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las", *option, "--reference-range", 500)
    bands = read_bands("out.las")
    assert np.allclose(bands[bands != NO_DATA], 1000, rtol=0.003)
    assert np.array_equal(
        laspy.read("out.las").intensity, np.concatenate([laspy.read(f).intensity for f in CHANNEL_FILES])
    )


def test_a_trajectory_in_week_seconds_matches_las_15_offset_times():
    start = 2300 * 604_800 - 1390e6 + 1000
    trajectory = write_flight((start, start + 10), 17)
    for name in CHANNEL_FILES:
        replace(RawLas.from_file(name), minor=5, encoding=81, time_offset=1390).write_file(name)
    run_cli("fuse", *CHANNEL_FILES, "-o", "out.las", *write_trajectory(trajectory), "--reference-range", 500)
    bands = RawLas.from_file("out.las").extra[:, 1:].copy().view("<f4")
    assert np.allclose(bands[bands != NO_DATA], 1000, rtol=0.003)


def test_the_reference_range_is_the_median():
    write_flight()
    notice = run_cli("fuse", *CHANNEL_FILES, "-o", "out.las", "--flying-height", 600).stderr
    meters = float(notice.split("range of ")[1].split()[0])
    assert meters == pytest.approx(np.hypot(216, 499), abs=4)
    assert np.median(read_bands("out.las")[:, 0]) == pytest.approx(1000 * (500 / meters) ** 2, rel=0.002)


def test_a_mismatched_trajectory_or_height_is_refused():
    trajectory = write_flight()
    for wrong_trajectory, cause in [
        (trajectory + np.array([60, 0, 0, 0]), "outside the trajectory"),
        (np.r_[trajectory[:10], trajectory[90:]], "gap"),
        (trajectory - (0, *SCENE_ORIGIN), "cloud's CRS"),
    ]:
        assert cause in assert_cli_error("fuse", *CHANNEL_FILES, "-o", "out.las", *write_trajectory(wrong_trajectory))
    assert "lies above" in assert_cli_error("fuse", *CHANNEL_FILES, "-o", "out.las", "--flying-height", 50)
    assert not Path("out.las").exists()


@pytest.mark.parametrize(
    "options",
    [
        ("--radius", 0),
        ("--radius", "nan"),
        ("--max-offset", 0),
        ("--flying-height", "nan"),
        ("--reference-range", 500),
        ("--channel-values", "1,2,3"),
        ("--channel-from", "user_data", "--channel-values", "1,2,3,3"),
        ("--mir", "a.las"),
    ],
)
def test_invalid_options_are_usage_errors(options):
    assert invoke_cli("fuse", *write_channels(), "-o", "out.las", *options).status == 2


def test_a_real_plot_matches_the_reference(corpus):
    files = [corpus / "titan" / f"PR1107_c{channel}_ar_c.laz" for channel in (1, 2, 3)]
    run_cli("fuse", *files, "-o", "out.laz")
    las = assert_fused("out.laz")
    assert np.abs(las.xyz - np.concatenate([laspy.read(file).xyz for file in files])).max() < 1e-6


@pytest.mark.parametrize("plot", [3, 4, 5, 6])
def test_real_merged_plots_match_the_reference(corpus, plot):
    source = corpus / "titan" / f"LPine{plot}_als_veg.laz"
    summary = run_cli("fuse", source, "--channel-from", "user_data", "-o", "out.laz", "--json").json
    las, before = assert_fused("out.laz"), laspy.read(source)
    assert summary["files"][0]["unknown_channel"] == np.sum(before.user_data == 255) == np.sum(las.channel == 0)
    assert all(np.array_equal(las[name], before[name]) for name in before.point_format.dimension_names)
