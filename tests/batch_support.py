"""Helpers for the tests of batches: generated tiles, and waiting for other processes."""

import time
from pathlib import Path

from support import generate_scene, run_cli, write_scene

POLL_INTERVAL_SECONDS = 0.005
TILE_SPACING_METERS = 3000


def write_separate_tiles(count, directory="tiles"):
    """Write small scenes that are too far apart to be neighbors."""
    Path(directory).mkdir()
    for index in range(count):
        corner = (500_000 + TILE_SPACING_METERS * index, 4_800_000, 0)
        write_scene(f"{directory}/t{index:02}.laz", generate_scene(seed=index, density=3), corner=corner)


def get_statuses(*arguments):
    """Run a batch that must succeed, and return the status of each file."""
    return [file["status"] for file in run_cli(*arguments, "--json").json["files"]]


def read_directory(directory):
    """Return the content of each file by its name."""
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def wait_until(condition, process):
    """Poll `condition` until it is true. Fails if `process` exits first."""
    while not condition():
        assert process.poll() is None
        time.sleep(POLL_INTERVAL_SECONDS)
