"""Copying the unchanged layers of a LAZ file gives the same bytes as encoding all points with lazrs."""

from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
from raw_las import RawLas, generate_random_las, pack_descriptor
from support import generate_scene

from lidarseg.core.array_store import ArrayStore
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.conversion import convert_points
from lidarseg.io.las.extra_bytes import ExtraBytesDescriptor
from lidarseg.io.las.layer_copy import plan_layer_copy
from lidarseg.io.las.reader import LasFile

OUTPUT_PATH = Path("out.laz")
ADDED_FIELDS = [ExtraBytesDescriptor.from_dtype("score", "u1"), ExtraBytesDescriptor.from_dtype("band", "f4")]
CHANGED_FIELDS = ["classification", "withheld", "score", "band"]
CHANNEL_BITS = 0x30  # of byte 15 of a record


def write_modified_points(clouds, layout, modify_points, chunk_count=3):
    """Write through a layer copy, from partly decoded points. Return the records that a full decoding gives."""
    layer_copy = plan_layer_copy(clouds, layout, OUTPUT_PATH, CHANGED_FIELDS)
    assert layer_copy
    partial, complete = (
        np.concatenate(
            [convert_points(points, cloud.layout, layout) for cloud in clouds for points in cloud.iter_chunks(only)]
        )
        for only in (layer_copy.required_fields, None)
    )
    modify_points(partial)
    modify_points(complete)
    CloudStore().write_cloud(
        OUTPUT_PATH, layout, np.array_split(partial, chunk_count), overwrite=False, layer_copy=layer_copy
    )
    return complete


def create_modifier(layout, seed, change_fraction):
    """Return a function that sets `CHANGED_FIELDS` to random values in a fraction of the points, and else to 0."""

    def modify_points(points):
        rng = np.random.default_rng(seed)
        for name, limit in zip(CHANGED_FIELDS, (256, 2, 256, 10**6)):
            is_changed = rng.random(len(points)) < change_fraction
            layout.get_stored_field(points, name)[:] = np.where(is_changed, rng.integers(0, limit, len(points)), 0)

    return modify_points


@pytest.mark.parametrize("seed", range(36))
def test_the_output_equals_a_full_encoding(seed):
    rng = np.random.default_rng(seed)
    point_count = (1, 2, 700, 60_000)[seed % 4]  # the last has two chunks, and makes the models halve their counts
    raw = generate_random_las(rng, point_count, 4, 6 + seed % 3)
    if seed % 5 < 3:  # one scanner channel, in place of a random one for each point
        raw.points[:, 15] = raw.points[:, 15] & (0xFF ^ CHANNEL_BITS) | rng.integers(4) << 4
    cloud = LasFile(Path(raw.write_file("in.laz")))
    layout = replace(cloud.layout, extras=cloud.layout.extras[seed % 2 :]).with_extras(ADDED_FIELDS)
    modify_points = create_modifier(layout, seed, change_fraction=(0, 0.02, 1)[seed // 4 % 3])
    expected = write_modified_points([cloud], layout, modify_points)
    CloudStore().write_cloud(Path("full.laz"), layout, [expected], overwrite=False)
    assert OUTPUT_PATH.read_bytes() == Path("full.laz").read_bytes()


def test_several_inputs_with_different_chunks_and_fields():
    clouds = []
    for index, chunk_size in enumerate((100, 50_000, 333)):
        raw = RawLas.from_scene(generate_scene(10, seed=index) | {"gps_time": np.arange(800.0), "red": 7 + index}, 7)
        if index != 1:
            raw.with_extra(np.arange(800, dtype="<u2"), pack_descriptor("echo_width", 3))
        clouds.append(LasFile(Path(raw.write_file(f"c{index}.laz", chunk=chunk_size))))
    layout = clouds[0].layout.with_extras(ADDED_FIELDS)
    expected = write_modified_points(clouds, layout, create_modifier(layout, 0, 0.5), chunk_count=7)
    assert laspy.read(OUTPUT_PATH).points.array.tobytes() == expected.tobytes()
    assert b"".join(points.tobytes() for points in LasFile(OUTPUT_PATH).iter_chunks()) == expected.tobytes()


def test_no_plan_where_other_layers_would_change():
    scene = generate_scene(5)
    cloud = LasFile(Path(RawLas.from_scene(scene).write_file("in.laz")))
    assert plan_layer_copy(cloud, cloud.layout, OUTPUT_PATH, ["classification"])
    assert plan_layer_copy(cloud, cloud.layout, OUTPUT_PATH, ["intensity"]) is None
    assert plan_layer_copy(cloud, cloud.layout.with_header(scale=0.01), OUTPUT_PATH, []) is None
    assert plan_layer_copy(cloud, replace(cloud.layout, point_format=7), OUTPUT_PATH, []) is None
    for output_name in ("out.las", "out.copc.laz", "-"):
        assert plan_layer_copy(cloud, cloud.layout, Path(output_name), []) is None
    for point_format, name in ((1, "legacy.laz"), (9, "waveforms.laz"), (6, "uncompressed.las")):
        other = LasFile(Path(RawLas.from_scene(scene, point_format).write_file(name)))
        assert plan_layer_copy(other, other.layout, OUTPUT_PATH, []) is None


def test_a_partial_cache_does_not_serve_other_fields():
    times = np.arange(200.0)
    cloud = LasFile(Path(RawLas.from_scene(generate_scene(5) | {"gps_time": times}).write_file("in.laz")))
    with ArrayStore() as store, cloud.cache_chunks(store, only=["Z"]):
        assert not np.array_equal(next(cloud.iter_chunks(only=["Z"]))["gps_time"], times)
        for only in (["GpsTime"], None):
            assert np.array_equal(next(cloud.iter_chunks(only))["gps_time"], times)
