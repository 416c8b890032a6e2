"""Damage small generated files at random, and check that each gives a result or a one-line error.

    python tests/mutations.py              2,000 cases
    python tests/mutations.py 1 --first 17 --keep DIRECTORY   one case, with its files

The product is imported once. Each case is a forked process, capped at 2 GB and 20 s.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import resource
import signal
import struct
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyproj
from raw_las import (
    COMPRESSED_BIT,
    DESCRIPTOR_BYTES,
    EXTRA_BYTES,
    GEO_KEYS,
    HEADER_FIELDS,
    LASZIP,
    VLR_HEADER,
    RawLas,
    generate_random_las,
    get_header_field,
    make_geo_key_vlr,
    make_geo_key_vlrs,
    make_wkt_vlr,
)

from lidarseg.cli.main import run_command_line
from lidarseg.io.las.layer_encoder import CLASSIFICATION_OFFSET, FLAGS_OFFSET, encode_layer

MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 2 << 30, 20
COMMANDS = (
    "predict in.las -o out.las",
    "predict in.las -o out.laz",
    "predict in.las good.las -o out",
    "fuse --mir good.las --nir in.las -o out.laz",
    "fuse in.las --channel-from return_number --channel-values 1,2,3 -o out.las",
    "evaluate good.las --truth in.las",
    "info in.las --json",
    "predict in.las -o out.copc.laz",
)
OUTPUT_NAMES = ("out.las", "out.laz", "out.copc.laz", "out/in.las")
CRASH_MARKERS = ("Traceback", "panicked", "RuntimeWarning", "out of memory")
CRS_VLR_CHOICES = (
    [],
    [make_wkt_vlr(pyproj.CRS("EPSG:32617").to_wkt("WKT1_GDAL"))],
    [make_wkt_vlr(pyproj.CRS("EPSG:2263+6360").to_wkt("WKT1_GDAL"))],
    [make_geo_key_vlr({1024: 1, 3072: 2263, 4096: 5703})],
    make_geo_key_vlrs({1024: 1, 2048: 4269, 3072: 32767, 3075: 1, 3076: 9001, 3080: -81.0, 3082: 5e5, 3092: 0.9996}),
)
PROVENANCE_VLR = ((b"lidarseg", 1), b'{"classes": [{"code": 2, "name": "Soil"}]}')
EXTREME_FLOATS = (0, -1, 1, 1e-300, 1e-12, 1e-6, 100, 9e4, 9e11, 1e300, np.inf, np.nan, -0.01)
MUTATION_PROBABILITIES = {"number": 0.5, "header": 0.22, "points": 0.15, "end": 0.05, "truncate": 0.04, "splice": 0.04}


def generate_valid_files(rng):
    """Return the bytes of a valid file, and a second file with the same coordinates and other intensities."""
    raw = generate_random_las(rng, 40)
    raw.records += CRS_VLR_CHOICES[rng.integers(len(CRS_VLR_CHOICES))]
    if rng.integers(2):
        raw.records.append(PROVENANCE_VLR)
    raw.points[:, 15] &= 0x7B  # clears the withheld bit of both groups of point formats
    other = RawLas(**{**vars(raw), "points": raw.points.copy()})
    other.points[:, 12] += 1
    return bytearray(raw.to_bytes(rng.random() < 0.5, int(rng.choice([15, 50_000])))), other


def find_structural_numbers(data):
    """Return the byte offset and the struct format of each count, size, offset and type in a valid file."""
    header_size, points_start = get_header_field(data, "size"), get_header_field(data, "points_start")
    numbers = [
        (offset + 8 * index, struct_format[-1])
        for offset, struct_format in HEADER_FIELDS.values()
        for index in range(int(struct_format[:-1] or 1))
        if offset < header_size
    ]
    offset = header_size
    for _ in range(get_header_field(data, "records")):
        _, record_id, length = VLR_HEADER.unpack_from(data, offset)
        numbers += [(offset + 18, "H"), (offset + 20, "H")]  # the record ID and the length
        offset += VLR_HEADER.size
        if record_id == EXTRA_BYTES[1]:
            for start in range(offset, offset + length, DESCRIPTOR_BYTES):
                numbers += [(start + 2, "B"), (start + 3, "B"), (start + 112, "d")]  # type, options, scale
        elif record_id in (GEO_KEYS[1], LASZIP[1]):
            numbers += [(start, "H") for start in range(offset, offset + length, 2)]
            numbers += [(offset + 12, "I")] * 3  # LASzip's chunk size, with triple weight
        offset += length
    if get_header_field(data, "format") & COMPRESSED_BIT:
        (table_offset,) = struct.unpack_from("<q", data, points_start)
        layer_sizes_offset = points_start + 8 + get_header_field(data, "point_size")
        numbers.append((points_start, "Q"))
        numbers += [(table_offset + 4 * index, "I") for index in range(3)]
        numbers += [(layer_sizes_offset + 4 * index, "I") for index in range(9)]
    if get_header_field(data, "minor") == 4 and get_header_field(data, "extended_records"):
        numbers += [(get_header_field(data, "extended_start") + 20, "Q")] * 2  # the first EVLR's length
    return [(offset, code) for offset, code in numbers if offset + struct.calcsize(code) <= len(data)]


def mutate_number(data, offset, struct_format, rng):
    if struct_format == "d":
        value = rng.choice(EXTREME_FLOATS)
    else:
        (old,) = struct.unpack_from("<" + struct_format, data, offset)
        modulus = 256 ** struct.calcsize(struct_format)
        candidates = (0, 1, old + 1, old - 1, 2 * old, modulus - 1, modulus // 2, 10**9, int(rng.integers(1 << 62)))
        value = candidates[rng.integers(len(candidates))] % modulus
    struct.pack_into("<" + struct_format, data, offset, value)


def mutate_file(data, rng):
    points_start, numbers = get_header_field(data, "points_start"), find_structural_numbers(data)
    kind = rng.choice(list(MUTATION_PROBABILITIES), p=list(MUTATION_PROBABILITIES.values()))
    offset = int(rng.integers(len(data)))
    if kind == "truncate":
        return data[:offset]
    if kind == "splice":
        return data[:offset] + rng.bytes(rng.integers(9)) + data[offset + int(rng.integers(1, 9)) :]
    regions = {"header": (0, points_start), "points": (points_start, len(data)), "end": (len(data) - 30, len(data))}
    for _ in range(rng.choice([1, 1, 2, 5])):
        if kind == "number":
            mutate_number(data, *numbers[rng.integers(len(numbers))], rng)
        else:
            data[rng.integers(*regions[kind])] = rng.integers(256)
    return data


def run_in_child(command):
    """Run `command` in a forked process, with its output in the files `stdout` and `stderr`. Never returns."""
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        signal.alarm(TIMEOUT_SECONDS)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        status = run_command_line(command.split())
    except BaseException:
        traceback.print_exc()
        status = 99
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def run_case(seed):
    """Run one case in the working directory. Return "result", "refusal" or "failure", and the resource usage."""
    rng = np.random.default_rng(seed)
    data, other = generate_valid_files(rng)
    Path("in.las").write_bytes(mutate_file(data, rng))
    other.write_file("good.las")
    command = COMMANDS[seed % len(COMMANDS)]
    if not (process_id := os.fork()):
        run_in_child(command)
    _, wait_status, usage = os.wait4(process_id, 0)
    status, stderr = os.waitstatus_to_exitcode(wait_status), Path("stderr").read_text(errors="replace")
    errors = [line for line in stderr.splitlines() if line.startswith("Error: ")]
    has_output = any(Path(name).exists() for name in OUTPUT_NAMES)
    if not any(marker in stderr for marker in CRASH_MARKERS):
        if status == 0 and has_output == (" -o " in command):
            return "result", usage
        if status == 1 and len(errors) == 1 and ".las" in errors[0] and not has_output:
            return "refusal", usage
    print(f"case {seed}, {command}: status {status}: {stderr[-700:]}", file=sys.stderr, flush=True)
    return "failure", usage


def warm_up():
    """Load torch and the kernels. LAZ is left to the children, since lazrs's threads would not survive a fork."""
    _, raw = generate_valid_files(np.random.default_rng(0))
    raw.write_file("in.las")
    raw.points[:, 12] += 1
    raw.write_file("good.las")
    for offset in (CLASSIFICATION_OFFSET, FLAGS_OFFSET, -1):
        encode_layer(raw.points, offset)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
        for index, command in enumerate(COMMANDS):
            status = run_command_line(command.replace("out", f"warm{index}").replace(".laz", ".las").split())
            assert status == 0, stderr.getvalue()
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="?", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep each case's files")
    options = parser.parse_args()
    os.environ["LIDARSEG_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "2"  # thread stacks count as memory
    warnings.filterwarnings("ignore", ".*use of fork")  # the other threads are the libraries' idle pools
    verdict_counts, usages = Counter(), []
    with tempfile.TemporaryDirectory() as scratch_directory:
        root = (options.keep or Path(scratch_directory)).absolute()
        os.chdir(scratch_directory)
        warm_up()
        for seed in range(options.first, options.first + options.cases):
            (root / str(seed)).mkdir(parents=True)
            os.chdir(root / str(seed))
            verdict, usage = run_case(seed)
            verdict_counts[verdict] += 1
            usages.append((usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime))
    megabytes, seconds = np.max(usages, 0).round(1).tolist()
    print(json.dumps({**verdict_counts, "max_megabytes": megabytes, "max_cpu_seconds": seconds}))
    return int("failure" in verdict_counts)


if __name__ == "__main__":
    sys.exit(main())
