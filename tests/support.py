"""Helpers for all tests: the CLI runner, and a small generated scene."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass

import laspy
import numpy as np
import pyproj

from lidarseg.cli.main import run_command_line

CLI_COMMAND = [sys.executable, "-m", "lidarseg"]
SCENE_ORIGIN = (500_000.0, 4_800_000.0, 100.0)


@dataclass
class CliResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def invoke_cli(*arguments):
    """Run a command line in this process, which saves importing torch each time."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = run_command_line([str(argument) for argument in arguments])
    return CliResult(status, stdout.getvalue(), stderr.getvalue())


def run_cli(*arguments):
    """Invoke a command line and assert that it succeeds."""
    result = invoke_cli(*arguments)
    assert result.status == 0, result.stderr
    return result


def assert_cli_error(*arguments, status=1):
    """Invoke a command line, assert that it fails with `status` and one error line, and return that line."""
    result = invoke_cli(*arguments)
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert (result.status, len(errors)) == (status, 1), result.stderr
    return errors[0]


def run_cli_process(*arguments, **options):
    """Run a command line in a subprocess, to test pipes, signals and the environment."""
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], **{"capture_output": True, "timeout": 600, **options})


def generate_scene(size=60.0, density=8, seed=0, roof=(10, 10, 30, 24)):
    """Return sloping ground, a gabled roof and a tree, as a dictionary of `xyz` and LAS fields.

    `xyz` is in meters from the corner of a square of side `size`. `roof` is (min_x, min_y, max_x, max_y).
    """
    rng = np.random.default_rng(seed)
    point_count = int(size * size * density)
    x, y = rng.uniform(0, size, (2, point_count))
    z = 0.05 * x + 0.02 * y

    min_x, min_y, max_x, max_y = roof
    is_roof = (x > min_x) & (y > min_y) & (x < max_x) & (y < max_y)
    eave_z = 0.05 * max_x + 0.02 * max_y + 5
    eave_distance = np.minimum(y - min_y, max_y - y)
    z = np.where(is_roof, eave_z + np.minimum(0.5 * eave_distance, 4), z)

    crown_radius, crown_center = 6, 0.75 * size
    crown_profile = np.sqrt(np.clip(1 - ((x - crown_center) ** 2 + (y - crown_center) ** 2) / crown_radius**2, 0, 1))
    is_in_crown_area = (crown_profile > 0) & ~is_roof
    is_tree = is_in_crown_area & (rng.random(point_count) < 0.8)
    tree_heights = 8 + 5 * crown_profile - rng.exponential(1.2, point_count).clip(0, 5)
    z = z + np.where(is_tree, tree_heights, 0) + rng.normal(0, 0.02, point_count)

    intensity = np.select([is_roof, is_tree], [900, 350], 1300) * rng.lognormal(0, 0.2, point_count)
    return {
        "xyz": np.c_[x, y, z],
        "classification": np.select([is_roof, is_tree], [6, 5], 2).astype(np.uint8),
        "intensity": intensity.astype(np.uint16),
        "return_number": np.where(is_in_crown_area & ~is_tree, 2, 1).astype(np.uint8),
        "number_of_returns": np.where(is_in_crown_area, 2, 1).astype(np.uint8),
    }


def select_points(points, selection):
    """Index every field of a scene with `selection`."""
    return {name: values[selection] for name, values in points.items()}


def write_scene(
    path, points=None, *, corner=SCENE_ORIGIN, crs=32617, version="1.4", point_format=6, scale=0.001, **fields
):
    """Write a scene with laspy. Fields that the point format lacks become extra bytes."""
    points = {**(generate_scene() if points is None else points), **fields}
    xyz = points.pop("xyz") + corner
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.broadcast_to(scale, 3).astype(float), np.array(corner, float)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    for name, values in points.items():
        if name not in header.point_format.dimension_names:
            header.add_extra_dim(laspy.ExtraBytesParams(name, np.asarray(values).dtype))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    las.x, las.y, las.z = xyz.T
    for name, values in points.items():
        las[name] = np.broadcast_to(values, len(xyz))
    las.write(path)
    return path


def read_classification(path):
    return np.asarray(laspy.read(path).classification)


def compute_agreement(first, second):
    """Return the fraction of equal class codes. Each argument is a file or an array."""
    first, second = (side if isinstance(side, np.ndarray) else read_classification(side) for side in (first, second))
    assert len(first) == len(second)
    return float(np.mean(first == second))
