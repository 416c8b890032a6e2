"""Damaged clouds, which are refused, and clouds with defects that the reader recovers from."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from raw_las import WAVEFORMS, RawLas, assert_only_classified, get_header_field, pack_descriptor, set_header_fields
from support import assert_cli_error, generate_scene, run_cli, write_scene

import lidarseg

POINTS = generate_scene(6)
POINT_COUNT, BILLION = len(POINTS["xyz"]), 10**9


def make_file(compress=False, format=6, **header):
    raw = RawLas.from_scene(POINTS, format, minor=4 if format > 5 else 2, records=[((b"maker", 1), b"note")])
    return set_header_fields(bytearray(raw.to_bytes(compress, 100)), **header)


def patch_number(data, offset, struct_format, value):
    struct.pack_into(struct_format, data, offset, value)
    return data


LAZ_POINTS_START = get_header_field(make_file(True), "points_start")
LAZ_TABLE_OFFSET = struct.unpack_from("<q", make_file(True), LAZ_POINTS_START)[0]
DAMAGED = {
    "no bytes": (b"", "is empty"),
    "a web page": (b"<html>Not found</html>", "not a LAS"),
    "truncated in the header": (make_file()[:100], "truncated"),
    "truncated at the end of a point": (make_file()[:-300], "truncated"),
    "truncated inside a point": (make_file()[:-7], "truncated"),
    "a truncated LAZ": (make_file(True)[:1500], "truncated"),
    "a truncated LAZ of format 1": (make_file(True, 1)[:1500], "truncated"),
    "a billion points": (make_file(count=BILLION), "1,000,000,000 points"),
    "a billion compressed points": (make_file(True, count=BILLION), "1,000,000,000 points"),
    "too few points": (make_file(count=POINT_COUNT - 10), "header counts"),
    "too few compressed points": (make_file(True, count=POINT_COUNT - 10), "does not match"),
    "too few points in a LAZ of format 1": (make_file(True, 1, legacy_count=POINT_COUNT - 30), "header counts"),
    "a billion records": (make_file(records=BILLION), "records"),
    "a billion extended records": (make_file(extended_records=BILLION, extended_start=500), "records"),
    "a billion chunks": (patch_number(make_file(True), LAZ_TABLE_OFFSET + 4, "<I", BILLION), "chunk table"),
    "a layer of a billion bytes": (patch_number(make_file(True), LAZ_POINTS_START + 42, "<I", BILLION), "damaged"),
    "a header of zeros": (make_file(size=0, points_start=0), "damaged header"),
    "a scale of zero": (make_file(scale=(0.0, 0.01, 0.01)), "scale"),
    "an offset that is NaN": (make_file(offset=(np.nan, 0, 0)), "offset"),
    "an unknown version": (make_file(major=2), "version 2.4"),
    "an unknown format": (set_header_fields(make_file(), format=11), "format 11"),
    "points that are too short": (make_file(point_size=20), "too few"),
    "not compressed after all": (set_header_fields(make_file(), format=134), "LASzip record"),
    "more descriptors than bytes": (
        RawLas.from_scene(POINTS).with_extra(np.zeros(POINT_COUNT, "u1"), pack_descriptor("wide", 10)).to_bytes(),
        "extra bytes",
    ),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_every_command_refuses_a_damaged_cloud_in_one_line(name, tmp_path):
    data, cause = DAMAGED[name]
    Path("bad.laz").write_bytes(data)
    write_scene("good.las", POINTS)
    for command in (
        "predict bad.laz -o out.laz",
        "fuse --mir good.las --nir bad.laz -o out.laz",
        "evaluate good.las --truth bad.laz",
        "train --data bad.laz",
        "info bad.laz",
    ):
        line = assert_cli_error(*command.split())
        assert line.startswith("Error: bad.laz: ") and cause in line, command
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.laz", "good.las"]


def make_streamed_laz():
    """A writer that cannot seek leaves -1 for the chunk table's position, and the position at the end."""
    return patch_number(make_file(True), LAZ_POINTS_START, "<q", -1) + struct.pack("<q", LAZ_TABLE_OFFSET)


def make_laszip_1_file():
    """One chunk, with no table and no position of one."""
    data = bytearray(RawLas.from_scene(POINTS, 1, minor=2, records=[((b"maker", 1), b"note")]).to_bytes(True))
    start = get_header_field(data, "points_start")
    patch_number(data, start - 46, "<H", 1)
    return data[:start] + data[start + 8 : struct.unpack_from("<q", data, start)[0]]


RECOVERABLE = {
    "a count that was never filled in": (6, make_file(count=0)),
    "only the legacy count": (6, make_file(count=0, legacy_count=POINT_COUNT)),
    "a stale count beside a correct legacy one": (6, make_file(count=2 * POINT_COUNT, legacy_count=POINT_COUNT)),
    "zeros after the points": (6, make_file() + bytes(4096)),
    "a line end after the points": (1, make_file(format=1) + b"\r\n"),
    "one record too many in the count": (1, make_file(format=1, records=2)),
    "a stale position of waveforms": (6, make_file(waveform_start=600)),
    "a streamed LAZ": (6, make_streamed_laz()),
    "LASzip 1": (1, make_laszip_1_file()),
}


@pytest.mark.parametrize("name", RECOVERABLE)
def test_a_recoverable_defect_gives_the_result_of_the_valid_file(name):
    format, data = RECOVERABLE[name]
    Path("odd.las").write_bytes(data), Path("clean.las").write_bytes(make_file(format=format))
    run_cli("predict", "odd.las", "-o", "out.las")
    assert_only_classified("clean.las", "out.las")


@pytest.mark.parametrize(("minor", "format"), [(3, 4), (4, 9)])
@pytest.mark.parametrize("output", ["out.las", "out.laz"])
def test_the_header_points_to_the_waveforms(minor, format, output):
    RawLas.from_scene(POINTS, format, minor=minor, extended=[(WAVEFORMS, b"samples")]).write_file("in.las")
    run_cli("predict", "in.las", "-o", output)
    data = Path(output).read_bytes()
    assert data[get_header_field(data, "waveform_start") + 60 :] == b"samples"


def test_the_library_leaves_standard_error_alone(monkeypatch):
    Path("in.laz").write_bytes(make_file(compress=True))
    redirected_descriptors = []
    monkeypatch.setattr(os, "dup2", lambda source, target: redirected_descriptors.append(target))
    assert lidarseg.info("in.laz")["points"] == POINT_COUNT
    assert not redirected_descriptors
