"""What must not change a point's label, and what a label must not change."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from raw_las import CLASS_NAMES, RawLas, assert_only_classified, make_geo_key_vlr, pack_descriptor, patch_file_header
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    compute_agreement,
    generate_scene,
    invoke_cli,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

from lidarseg.io.model_file import Model

# The fraction of the labels that each change must preserve
REORDERED, RESCALED, MOVED = 0.995, 0.99, 0.97
needs_pdal = pytest.mark.skipif(not shutil.which("pdal"), reason="PDAL is not installed")


def predict_labels(source, *options):
    run_cli("predict", source, "-o", "out.las", "--overwrite", *options)
    return read_classification("out.las")


def append_points(points, xyz, **fields):
    """Return `points` followed by points at `xyz` with these `fields`."""
    added_points = select_points(points, np.zeros(len(xyz), int)) | {"xyz": np.array(xyz, float)}
    added_points |= {name: np.full(len(xyz), value, points[name].dtype) for name, value in fields.items()}
    return {name: np.concatenate([points[name], added_points[name]]) for name in points}


def save_recoded_model(code, name="Building"):
    """Save the bundled model with another code and name for buildings, and return the option that selects it."""
    model = Model.from_source("bundled")
    classes = tuple(replace(item, code=code, name=name) if item.code == 6 else item for item in model.metadata.classes)
    Model(replace(model.metadata, classes=classes), model.weights, Path("recoded.safetensors")).write_file(
        overwrite=True
    )
    return "--model", "recoded.safetensors"


@pytest.mark.parametrize("corner", [(0, 0, 0), (-30, -30, -5), (700_000, 6_600_000, 2500)])
def test_anywhere_on_earth(corner, base_labels):
    assert compute_agreement(predict_labels(write_scene("in.las", corner=corner)), base_labels) >= MOVED


def test_shuffled(base_labels):
    order = np.random.default_rng(0).permutation(len(base_labels))
    assert (
        compute_agreement(
            predict_labels(write_scene("in.las", select_points(generate_scene(), order))), base_labels[order]
        )
        >= REORDERED
    )
    assert_only_classified("in.las", "out.las")


def test_500_points_in_one_voxel(base_labels):
    points = generate_scene()
    cluster_xyz = points["xyz"][0] + np.random.default_rng(0).uniform(0, 0.005, (500, 3))
    predicted_codes = predict_labels(write_scene("in.las", append_points(points, cluster_xyz)))
    assert compute_agreement(predicted_codes[:-500], base_labels) >= REORDERED and np.all(
        predicted_codes[-500:] == predicted_codes[0]
    )


def test_intensities_times_16(base_labels):
    assert (
        compute_agreement(
            predict_labels(write_scene("in.las", intensity=generate_scene()["intensity"] * 16)), base_labels
        )
        >= RESCALED
    )


def test_a_spectral_model_refuses_another_scale_until_given_the_gain(titan, titan_model):
    source, model = titan / "fused" / "area03.laz", ("--model", titan_model)
    las = laspy.read(source)
    for band in ("intensity_mir", "intensity_nir", "intensity_green"):
        las[band] = np.where(las[band] == -9999, -9999, las[band] * 16)
    las.intensity = np.minimum(las.intensity.astype(int) * 16, 65535)
    las.write("bright.las")
    assert "--gain 0.0625" in assert_cli_error("predict", "bright.las", "-o", "out.las", *model)
    expected = predict_labels(source, *model)
    for gain in ("0.0625", "auto"):
        assert compute_agreement(predict_labels("bright.las", *model, "--gain", gain), expected) >= RESCALED


@pytest.mark.parametrize(("band", "gain"), [("intensity_mir", 0.4), ("intensity_nir", 2.5)])
def test_a_moderate_gain_of_one_band_is_corrected(titan, titan_model, band, gain):
    source, model = titan / "fused" / "area01.laz", ("--model", titan_model)
    las = laspy.read(source)
    las[band] = np.where(las[band] > 0, las[band] * gain, las[band])
    las.write("scaled.las")
    assert f"multiplied {band}" in run_cli("predict", "scaled.las", "-o", "corrected.las", *model).stderr
    expected = predict_labels(source, *model)
    uncorrected_agreement = compute_agreement(predict_labels("scaled.las", *model, "--gain", 1), expected)
    assert compute_agreement("corrected.las", expected) > max(uncorrected_agreement, 0.93)


def test_a_tile_of_one_dark_cover_is_not_taken_for_a_gain(titan, titan_model):
    las = laspy.read(titan / "fused" / "area01.laz")
    las[np.array(las.classification) == 11].write("road.las")
    assert "multiplied" not in run_cli("predict", "road.las", "-o", "out.las", "--model", titan_model).stderr


def test_an_unfused_file_and_a_three_channel_model(base, titan_model):
    line = assert_cli_error("predict", base, "-o", "out.las", "--model", titan_model)
    assert "intensity_mir, intensity_nir, intensity_green" in line and "lidarseg fuse" in line
    write_scene("zeros.las", **{f"intensity_{band}": np.float32(0) for band in ("mir", "nir", "green")})
    assert "has no values in" in assert_cli_error("predict", "zeros.las", "-o", "out.las", "--model", titan_model)


@pytest.mark.parametrize(
    "fields", [{"intensity": 0}, {"intensity": 255}, {"return_number": 0, "number_of_returns": 0}], ids=str
)
def test_constant_intensity_or_no_returns(fields):
    assert compute_agreement(predict_labels(write_scene("in.las", **fields)), generate_scene()["classification"]) >= 0.9


@pytest.mark.parametrize("corner", [SCENE_ORIGIN, (0, 0, 0)], ids=["two surveys", "local coordinates"])
def test_other_clouds_of_the_same_location_are_not_neighbors(corner):
    Path("in").mkdir()
    options = {"corner": corner, "crs": 32617 if corner == SCENE_ORIGIN else None}
    write_scene("in/a.las", generate_scene(40), **options)
    write_scene("in/b.las", generate_scene(40, seed=1, roof=(2, 20, 20, 38)), **options)
    run_cli("predict", "in", "-o", "both")
    for name in ("a.las", "b.las"):
        predict_labels(f"in/{name}")
        assert np.array_equal(RawLas.from_file(f"both/{name}").points, RawLas.from_file("out.las").points)


@pytest.mark.parametrize("flagged", [True, False])
def test_points_far_below_and_above(flagged, base_labels):
    points = append_points(generate_scene(), [(20, 40, -200), (41, 12, -200)], classification=7 if flagged else 1)
    points = append_points(points, [(20, 15, 1500), (45, 45, 1500)], classification=18 if flagged else 1)
    predicted_codes = predict_labels(write_scene("in.las", points))
    assert compute_agreement(predicted_codes[:-4], base_labels) >= REORDERED
    assert_only_classified("in.las", "out.las")


def test_a_fine_scale_with_odd_offsets(base_labels):
    shift = np.array([1234.56789, -0.333333, 17.17171])
    points = generate_scene()
    write_scene("in.las", points | {"xyz": points["xyz"] - shift}, corner=SCENE_ORIGIN + shift, scale=0.0001)
    assert compute_agreement(predict_labels("in.las"), base_labels) >= MOVED
    assert_only_classified("in.las", "out.las")


def test_flag_bits_of_format_1():
    points = generate_scene(20)
    flags = dict(zip(("withheld", "synthetic", "key_point"), np.random.default_rng(0).random((3, 3200)) < 0.2))
    points["classification"][:100] = 12
    write_scene("in.las", points, version="1.2", point_format=1, **flags)
    predicted_codes = predict_labels("in.las")
    assert_only_classified("in.las", "out.las")
    assert [row["code"] for row in run_cli("info", "in.las", "--json").json["classes"]] == [2, 5, 6, 12]
    scores, scored = run_cli("evaluate", "out.las", "--truth", "in.las", "--json").json, ~flags["withheld"]
    assert scores["oa"] == pytest.approx(
        compute_agreement(predicted_codes[100:][scored[100:]], points["classification"][100:][scored[100:]])
    )


@pytest.mark.parametrize("variant", ["scaled", "undescribed", "partly described", "two records", "restated"])
def test_extra_bytes(variant):
    raw, values = RawLas.from_scene(generate_scene(8)), np.arange(512, dtype="<u2")
    first, second = pack_descriptor("Amplitude", 3, 24, scale=0.01, offset=5), pack_descriptor("Deviation", 3)
    raw.with_extra(values, *[first] * (variant != "undescribed"))
    if variant != "scaled":
        raw.with_extra(values + 1, *{"two records": [second], "restated": [first, second]}.get(variant, []))
    predict_labels(raw.write_file("in.las"))
    if variant == "restated":
        del raw.records[0]
    assert_only_classified(raw, "out.las")
    read = laspy.read("out.las")
    assert list(read.point_format.extra_dimension_names)[-1] == "confidence"
    assert variant == "undescribed" or np.allclose(read.Amplitude, values * 0.01 + 5)


@pytest.mark.parametrize("bounds", [(0,) * 6, (500_010, 500_005, 4_800_010, 4_800_005, 101, 100), (np.nan,) * 6])
def test_wrong_bounds_in_the_header(bounds, base_labels):
    assert compute_agreement(predict_labels(patch_file_header(write_scene("in.las"), bounds=bounds)), base_labels) == 1


def test_a_large_roof_cut_in_two():
    points = generate_scene(110, 3, roof=(15, 15, 95, 95))
    whole, west = predict_labels(write_scene("whole.las", points)), points["xyz"][:, 0] < 52
    Path("in").mkdir()
    write_scene("in/west.las", select_points(points, west))
    write_scene("in/east.las", select_points(points, ~west))
    run_cli("predict", "in", "-o", "halves")
    assert (
        min(compute_agreement("halves/west.las", whole[west]), compute_agreement("halves/east.las", whole[~west]))
        >= REORDERED
    )


@pytest.mark.parametrize("count", [0, 1, 2, 7, 11, 31])
@pytest.mark.parametrize("output", ["out.las", "out.laz"])
def test_very_few_points(count, output):
    run_cli(
        "predict", write_scene("in.laz", select_points(generate_scene(4), slice(count)), classification=0), "-o", output
    )
    assert_only_classified("in.laz", output)
    assert len(laspy.read(output).points) == count


def test_isolated_points_far_away(base_labels):
    isolated_xyz = [(260, 30, 5), (185_000, 37_000, 174_000), (-2_000_000, 2_000_000, 0)]
    predicted_codes = predict_labels(
        write_scene("in.las", append_points(generate_scene(), isolated_xyz, classification=0))
    )
    assert compute_agreement(predicted_codes[:-3], base_labels) >= REORDERED and predicted_codes.all()
    assert_only_classified("in.las", "out.las")


def test_a_class_that_format_1_cannot_hold(base_labels):
    points = generate_scene() | {"scan_angle_rank": -12, "synthetic": 1, "gps_time": 5.5}
    points["classification"][0] = 12
    raw = RawLas.from_scene(points, 1, minor=2, records=[make_geo_key_vlr({1024: 1, 3072: 32617, 4096: 5703})])
    raw.with_extra(
        np.tile(np.uint8([7, 8, 9]), len(base_labels)), *(pack_descriptor(n, 1) for n in ("overlap", "a", "a"))
    )
    assert (
        "point format 6"
        in run_cli("predict", raw.write_file("in.las"), "-o", "out.las", *save_recoded_model(64)).stderr
    )
    out = RawLas.from_file("out.las")
    assert (out.minor, out.format) == (4, 6) and np.all(out.extra[:, :3] == (7, 8, 9))
    assert compute_agreement(out.standard["classification"][1:], np.where(base_labels == 6, 64, base_labels)[1:]) == 1
    assert np.flatnonzero(out.standard["overlap"]).tolist() == [0] and b"source_overlap" in out.descriptors[0]
    for name, value in (("scan_angle", -2000), ("synthetic", 1), ("gps_time", 5.5)):
        assert np.all(np.asarray(out.standard[name]) == value)


@pytest.mark.parametrize(
    ("keys", "units"),
    [({3072: 32617, 4096: 5703}, (1, 1)), ({3072: 26995, 3076: 9002, 4096: 5703, 4099: 9003}, (0.3048, 1200 / 3937))],
)
def test_an_upgraded_format_gets_its_crs_as_wkt(keys, units):
    predict_labels(
        RawLas.from_scene(generate_scene(5), 1, minor=2, records=[make_geo_key_vlr({1024: 1} | keys)]).write_file(
            "in.las"
        ),
        *save_recoded_model(64),
    )
    crs = pyproj.CRS(laspy.read("out.las").header.vlrs.get("WktCoordinateSystemVlr")[0].string)
    assert [axis.unit_conversion_factor for axis in crs.axis_info[1:]] == pytest.approx(units, rel=1e-9)
    assert "NAVD88" in crs.sub_crs_list[1].name


@needs_pdal
def test_copc_to_a_plain_file(base):
    subprocess.run(["pdal", "translate", base, "in.copc.laz", "--writers.copc.forward=all"], check=True)
    run_cli("predict", "in.copc.laz", "-o", "out.laz")
    assert_only_classified("in.copc.laz", "out.laz")
    subprocess.run(["pdal", "translate", "out.laz", "again.las"], check=True)
    assert compute_agreement("again.las", "out.laz") == 1


def test_our_own_output_as_input():
    run_cli("predict", write_scene("in.las", generate_scene(20)), "-o", "once.las", "--entropy", "--probabilities")
    predict_labels("once.las")
    run_cli("predict", "in.las", "-o", "plain.las")
    again, plain = RawLas.from_file("out.las"), RawLas.from_file("plain.las")
    assert np.array_equal(again.points, plain.points)
    assert sorted(key for key, _ in again.records) == sorted(key for key, _ in plain.records)


@pytest.mark.parametrize("name", ["confidence", "Confidence"])
def test_existing_dimensions_and_vlrs_are_preserved(name):
    raw = RawLas.from_scene(generate_scene(8), extended=[(CLASS_NAMES, b"\x02Their ground\0\0\0")])
    predict_labels(raw.with_extra(np.full(512, 3, "u1"), pack_descriptor(name, 1)).write_file("in.las"))
    assert_only_classified(raw, "out.las")
    run_cli("predict", "out.las", "-o", "again.las")
    assert list(laspy.read("again.las").point_format.extra_dimension_names) == [name, "lidarseg_confidence"]


def test_a_long_class_name(base):
    name = "Bâtiments résidentiels et industriels éé"
    predict_labels(base, *save_recoded_model(40, name), "--probabilities")
    assert name in [row["name"] for row in run_cli("info", "out.las", "--json").json["classes"]]
    assert "probability_40" in laspy.read("out.las").point_format.dimension_names


def test_truth_in_another_order_or_of_other_points():
    points = generate_scene(30)
    order = np.random.default_rng(0).permutation(len(points["xyz"]))
    write_scene("truth.las", points)
    write_scene("shuffled.las", select_points(points, order), scale=0.0005)
    assert run_cli("evaluate", "shuffled.las", "--truth", "truth.las", "--json").json["oa"] == 1
    assert "other.las" in assert_cli_error(
        "evaluate", write_scene("other.las", generate_scene(30, seed=1)), "--truth", "truth.las"
    )
    fewer = invoke_cli(
        "evaluate", write_scene("fewer.las", select_points(points, order[:5000])), "--truth", "truth.las", "--json"
    )
    assert fewer.status == 1 or fewer.json["oa"] == 1


@pytest.fixture(scope="module")
def real_tile(corpus, tmp_path_factory):
    """The middle 100 m of a real tile, and its labels."""
    directory, las = tmp_path_factory.mktemp("real"), laspy.read(min((corpus / "als" / "test").glob("fr_*.laz")))
    las.points = las.points[np.abs(las.xyz - np.median(las.xyz, 0))[:, :2].max(1) < 50]
    las.write(directory / "in.las")
    run_cli("predict", directory / "in.las", "-o", directory / "out.las", "--model", "bundled")
    return directory / "in.las", read_classification(directory / "out.las")


@pytest.mark.parametrize(
    ("change", "min_agreement"), [("order", REORDERED), ("gain", RESCALED), ("translation", MOVED), ("feet", MOVED)]
)
def test_on_a_real_tile(real_tile, change, min_agreement):
    raw, expected, options = RawLas.from_file(real_tile[0]), real_tile[1], ()
    if change == "order":
        order = np.random.default_rng(0).permutation(len(expected))
        raw.points, expected = raw.points[order], expected[order]
    elif change == "gain":
        intensity = raw.standard["intensity"]
        raw.points[:, 12:14] = (intensity * (60_000 / intensity.max())).astype("<u2")[:, None].view(np.uint8)
    elif change == "translation":
        raw.offset = tuple(np.add(raw.offset, (1000.37, -2000.21, 10.4)))
    else:
        raw.scale, raw.offset, options = np.divide(raw.scale, 0.3048), np.divide(raw.offset, 0.3048), ("--units", "ft")
    assert compute_agreement(predict_labels(raw.write_file("in.las"), *options), expected) >= min_agreement
