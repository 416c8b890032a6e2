"""The CRS, the GPS time base and the creation date in the headers of outputs."""

from datetime import UTC, datetime
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from raw_las import (
    ADJUSTED_GPS_TIME_BIT,
    TIME_OFFSET_BIT,
    WKT,
    WKT_BIT,
    RawLas,
    assert_only_classified,
    get_header_field,
    make_geo_key_vlr,
    make_geo_key_vlrs,
    make_wkt_vlr,
    patch_file_header,
)
from support import SCENE_ORIGIN, generate_scene, run_cli

from lidarseg.io.crs import CoordinateSystem, parse_crs
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.projection import with_coordinate_system
from lidarseg.io.las.reader import LasFile

US_FOOT = 1200 / 3937
# UTM zone 17N on NAD83, defined by its parameters.
USER_DEFINED_KEYS = {1024: 1, 2048: 4269, 3072: 32767, 3074: 32767, 3075: 1, 3076: 9001}
USER_DEFINED_KEYS |= {3080: -81.0, 3081: 0.0, 3082: 500_000.0, 3083: 0.0, 3092: 0.9996}
CODE_KEYS = make_geo_key_vlr({1024: 1, 3072: 26917})
STALE_WKT = make_wkt_vlr(pyproj.CRS(32610).to_wkt("WKT1_GDAL"))
NAD83_UTM_17N_FILES = {
    "user-defined keys": {"format": 1, "minor": 2, "records": make_geo_key_vlrs(USER_DEFINED_KEYS)},
    "a projection code": {
        "format": 1,
        "minor": 2,
        "records": [make_geo_key_vlr({1024: 1, 2048: 4269, 3072: 32767, 3074: 16017, 3076: 9001})],
    },
    "keys beside empty WKT": {"format": 1, "minor": 2, "records": [CODE_KEYS, make_wkt_vlr("")]},
    "keys beside stale WKT": {"format": 1, "minor": 2, "records": [CODE_KEYS, STALE_WKT]},
    "format 6 with keys and empty WKT": {"encoding": WKT_BIT, "records": [CODE_KEYS, make_wkt_vlr("")]},
    "a code in place of WKT": {"encoding": WKT_BIT, "records": [make_wkt_vlr("EPSG:26917")]},
}
STANDARD_GPS_TIMES = 1.45e9 + np.arange(200) / 64


def assert_is_nad83_utm_17n(crs):
    crs = pyproj.CRS(crs)
    x, y = SCENE_ORIGIN[0] + 90_000, SCENE_ORIGIN[1]
    assert pyproj.Transformer.from_crs(crs, 26917).transform(x, y) == pytest.approx((x, y), abs=0.001)
    assert crs.datum == pyproj.CRS(26917).datum


def read_wkt(path):
    return dict(RawLas.from_file(path).records)[WKT].rstrip(b"\0").decode()


@pytest.mark.parametrize("name", NAD83_UTM_17N_FILES)
def test_copc_and_geotiff_have_the_crs_that_info_reports(name):
    RawLas.from_scene(generate_scene(8), **NAD83_UTM_17N_FILES[name]).write_file("in.las")
    reported_name = run_cli("info", "in.las", "--json").json["crs"]
    run_cli("predict", "in.las", "-o", "out.copc.laz")
    assert RawLas.from_file("out.copc.laz").encoding & WKT_BIT
    assert_is_nad83_utm_17n(pyproj.CRS.from_wkt(read_wkt("out.copc.laz")))
    assert reported_name and run_cli("info", "out.copc.laz", "--json").json["crs"] == reported_name
    run_cli("rasterize", "dsm", "in.las", "-o", "out.tif")
    with rasterio.open("out.tif") as raster:
        assert_is_nad83_utm_17n(raster.crs.to_wkt())


def test_user_defined_keys_in_feet():
    keys = USER_DEFINED_KEYS | {3076: 9003, 3082: 500_000 / US_FOOT, 4099: 9001}
    cloud = LasFile(Path(RawLas.from_scene(generate_scene(2), 1, records=make_geo_key_vlrs(keys)).write_file("in.las")))
    crs = pyproj.CRS(cloud.coordinate_system.to_wkt())
    assert [axis.unit_conversion_factor for axis in crs.axis_info] == pytest.approx([US_FOOT, US_FOOT, 1], rel=1e-9)
    to_meters = pyproj.Transformer.from_crs(crs.sub_crs_list[0], 26917)
    assert to_meters.transform(2e6, 15e6) == pytest.approx((2e6 * US_FOOT, 15e6 * US_FOOT), abs=0.001)


def test_incomplete_user_defined_keys_give_units_and_no_crs():
    records = [make_geo_key_vlr({1024: 1, 3072: 32767, 3074: 32767, 3076: 9003})]
    info = run_cli("info", RawLas.from_scene(generate_scene(2), 1, records=records).write_file("in.las"), "--json").json
    assert info["crs"] is None and info["metres_per_unit"]["horizontal"] == pytest.approx(US_FOOT)


@pytest.mark.parametrize("crs", ["EPSG:32610+6360", "EPSG:2263+5703", "EPSG:32610", "+proj=laea +lat_0=9 +units=ft"])
def test_las_1_2_keeps_the_unit_of_z_and_has_no_wkt_bit(crs):
    raw = RawLas.from_scene(generate_scene(3), 1, minor=2, encoding=WKT_BIT, records=[make_geo_key_vlr({3072: 32610})])
    expected = CoordinateSystem.from_declarations(parse_crs(crs))
    cloud = LasFile(Path(raw.write_file("in.las")))
    layout = with_coordinate_system(cloud.layout, expected)
    CloudStore().write_cloud(Path("out.las"), layout, cloud.iter_chunks(), overwrite=False)
    output = RawLas.from_file("out.las")
    assert np.array_equal(output.points, raw.points) and not output.encoding & WKT_BIT
    actual = LasFile(Path("out.las")).coordinate_system
    assert (actual.horizontal, actual.vertical) == pytest.approx((expected.horizontal, expected.vertical), rel=1e-9)
    assert pyproj.Transformer.from_crs(actual.crs, expected.crs).transform(1e5, 1e5) == pytest.approx((1e5, 1e5))


def test_the_geoid_stays_in_the_name_of_the_vertical_crs():
    horizontal, vertical = (pyproj.CRS(code).to_wkt("WKT1_GDAL") for code in (6346, 5703))
    wkt = f'COMPD_CS["x",{horizontal},{vertical.replace("NAVD88 height", "NAVD88 height - GEOID18")}]'
    RawLas.from_scene(generate_scene(2), 1, minor=2).write_file("in.las")
    from_keys = LasFile(Path("in.las"), default_crs=wkt).coordinate_system
    for system in (CoordinateSystem.from_declarations(parse_crs(wkt)), from_keys):
        assert 'VERT_CS["NAVD88 height - GEOID18"' in system.to_wkt()
        assert system.has_same_crs(CoordinateSystem.from_declarations(parse_crs("EPSG:6346+5703")))


@pytest.mark.parametrize("version", [{"format": 1, "minor": 2}, {"format": 6, "minor": 4}], ids=["1.2", "1.4"])
@pytest.mark.parametrize(
    ("records", "expected_crs"),
    [([], "EPSG:26917+5703"), ([CODE_KEYS], "EPSG:26917+5703"), ([STALE_WKT], "EPSG:32610")],
    ids=["none", "horizontal only", "another"],
)
def test_the_crs_option_completes_and_never_contradicts_a_file(version, records, expected_crs):
    RawLas.from_scene(generate_scene(3), records=records, **version).write_file("in.las")
    result = run_cli("predict", "in.las", "-o", "out.las", "--crs", "EPSG:26917+5703")
    assert LasFile(Path("out.las")).coordinate_system.crs.equals(expected_crs)
    assert ("--crs does not apply" in result.stderr) == (expected_crs == "EPSG:32610")


def write_timed_file(path, time_offset, seed=0):
    """Write LAS 1.5 with `time_offset` in millions of seconds or, for None, LAS 1.4 in adjusted standard time."""
    options = {"encoding": WKT_BIT | ADJUSTED_GPS_TIME_BIT}
    if time_offset:
        options = {"encoding": options["encoding"] | TIME_OFFSET_BIT, "minor": 5, "time_offset": time_offset}
    times = STANDARD_GPS_TIMES - 1e6 * (time_offset or 1000)
    return RawLas.from_scene(generate_scene(5, seed=seed) | {"gps_time": times}, **options).write_file(path)


def read_standard_gps_times(path):
    raw = RawLas.from_file(path)
    assert raw.encoding & ADJUSTED_GPS_TIME_BIT and (raw.minor == 5 or not raw.encoding & TIME_OFFSET_BIT)
    times = np.asarray(raw.standard["gps_time"])
    if raw.minor == 5:
        assert get_header_field(Path(path).read_bytes(), "gps_time_range") == (times.max(), times.min())
    return times + (1e6 * raw.time_offset if raw.encoding & TIME_OFFSET_BIT else 1e9)


@pytest.mark.parametrize("output", ["out.las", "out.laz", "out.copc.laz"])
def test_predict_keeps_offset_gps_time(output):
    write_timed_file("in.laz", 1400)
    stored_times = STANDARD_GPS_TIMES - 1.4e9
    patch_file_header("in.laz", gps_time_range=(stored_times.max(), stored_times.min()))
    run_cli("predict", "in.laz", "-o", output)
    assert np.array_equal(read_standard_gps_times(output), STANDARD_GPS_TIMES)
    if output == "out.copc.laz":
        with laspy.CopcReader.open(output) as reader:
            assert (reader.copc_info.gps_min, reader.copc_info.gps_max) == tuple(STANDARD_GPS_TIMES[[0, -1]] - 1e9)
    else:
        assert_only_classified("in.laz", output)


@pytest.mark.parametrize("time_offsets", [(1400, 1400), (1400, 1300), (1400, None), (None, 1400)])
def test_fuse_brings_gps_times_to_one_offset(time_offsets):
    mir, nir = (write_timed_file(f"c{index}.laz", offset, index) for index, offset in enumerate(time_offsets))
    run_cli("fuse", "--mir", mir, "--nir", nir, "-o", "out.laz")
    assert np.array_equal(read_standard_gps_times("out.laz"), np.tile(STANDARD_GPS_TIMES, 2))


def test_new_files_are_dated_today_and_the_date_does_not_affect_resuming():
    np.savetxt("in.xyz", generate_scene(5)["xyz"] + SCENE_ORIGIN, "%.3f")
    start_date = datetime.now(UTC).date()
    run_cli("predict", "in.xyz", "-o", "out.las")
    assert start_date <= laspy.read("out.las").header.creation_date <= datetime.now(UTC).date()
    data = bytearray(Path("out.las").read_bytes())
    data[90] ^= 1  # the day of the year
    Path("other_day.las").write_bytes(data)
    assert LasFile(Path("other_day.las")).digest == LasFile(Path("out.las")).digest
