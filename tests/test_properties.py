"""Properties that hold for any version, point format, scale, flags and extra bytes."""

import laspy
import numpy as np
import pytest
from raw_las import (
    ADJUSTED_GPS_TIME_BIT,
    EXTRA_BYTES,
    POINT_FORMAT_COUNTS,
    RawLas,
    assert_only_classified,
    generate_random_las,
    get_data_type_size,
)
from support import run_cli

FORMATS = [(minor, format) for minor, count in enumerate(POINT_FORMAT_COUNTS) for format in range(count)]


@pytest.mark.parametrize("seed", range(4 * len(FORMATS)))
def test_predict_changes_only_the_class(seed):
    raw = generate_random_las(np.random.default_rng(seed), 60, *FORMATS[seed // 4])
    source, output = raw.write_file(("in.las", "in.laz")[seed % 2], chunk=25), ("out.las", "out.laz")[seed // 2 % 2]
    run_cli("predict", source, "-o", output)
    assert_only_classified(source, output)
    assert np.array_equal(laspy.read(output).confidence, RawLas.from_file(output).points[:, -1])


def split_extra_fields(raw):
    """Return the bytes of each extra field, by name."""
    fields, offset = {}, 0
    for descriptor in raw.descriptors:
        data_type, options = descriptor[2:4]
        size = get_data_type_size(data_type) if data_type else options
        fields[descriptor[4:36].rstrip(b"\0")] = raw.extra[:, offset : offset + size]
        offset += size
    if raw.extra.shape[1] > offset:
        fields[b"undescribed"] = raw.extra[:, offset:]
    return fields


@pytest.mark.parametrize("seed", range(60))
def test_fuse_keeps_every_point(seed):
    rng = np.random.default_rng(seed)
    channels = [generate_random_las(rng, int(rng.integers(1, 300))) for _ in range(3)]
    for number, raw in enumerate(channels, 1):
        raw.encoding &= ~ADJUSTED_GPS_TIME_BIT  # one kind of GPS time
        raw.extended = []
        raw.write_file(f"c{number}.{rng.choice(['las', 'laz'])}", chunk=100)
    output = ("out.las", "out.laz")[seed % 2]
    run_cli("fuse", "c1.la?", "c2.la?", "c3.la?", "-o", output)

    fused, fused_las = RawLas.from_file(output), laspy.read(output)
    assert np.array_equal(fused_las.channel, np.repeat([1, 2, 3], [len(raw.points) for raw in channels]))
    assert np.abs(fused.xyz - np.concatenate([raw.xyz for raw in channels])).max() < 1e-8
    assert [key for key, _ in fused.records].count(EXTRA_BYTES) == 1
    for number, (raw, band) in enumerate(zip(channels, ("mir", "nir", "green")), 1):
        is_in_channel, before = fused_las.channel == number, raw.standard
        assert np.array_equal(fused_las[f"intensity_{band}"][is_in_channel], before["intensity"])
        for name in set(before.point_format.dimension_names) - {"X", "Y", "Z"}:
            if name == "scan_angle_rank" and fused.format > 5:
                assert np.allclose(fused_las.scan_angle[is_in_channel] * 0.006, before[name], atol=0.003)
            else:
                assert np.array_equal(
                    np.asarray(fused_las[name])[is_in_channel], np.asarray(before[name]), equal_nan=True
                ), name
        for name, data in split_extra_fields(raw).items():
            if name == b"undescribed":
                assert all(column.tobytes() in fused.extra[is_in_channel].T.tobytes() for column in data.T)
            else:
                assert np.array_equal(split_extra_fields(fused)[name][is_in_channel], data), name
