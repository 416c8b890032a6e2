"""`--scheduler`, on a Dask cluster of processes that each test starts on the loopback interface."""

import json
import logging
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from batch_support import read_directory, wait_until, write_separate_tiles
from support import CLI_COMMAND, SCENE_ORIGIN, assert_cli_error, generate_scene, run_cli

import lidarseg
from lidarseg.tiling import cluster as cluster_module
from lidarseg.tiling.executor import LocalExecutor
from lidarseg.tiling.jobs import Job

distributed = pytest.importorskip("distributed")

DASK_COMMAND = (sys.executable, "-m", "dask")
LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
SCHEDULER_FILE = Path("scheduler.json")
TIMEOUT_SECONDS = 600
PRIVATE_DESCRIPTOR = 900


class LoopbackCluster:
    """A scheduler and its workers, which are killed when `stack` closes."""

    def __init__(self, stack):
        self._stack = stack
        self._options = (*LOOPBACK_OPTIONS, "--scheduler-file", SCHEDULER_FILE)
        self.scheduler = self.start_process(*DASK_COMMAND, "scheduler", "--port", 0, *self._options)
        wait_until(lambda: SCHEDULER_FILE.exists() and SCHEDULER_FILE.read_text().endswith("}"), self.scheduler)
        self.address = json.loads(SCHEDULER_FILE.read_text())["address"]

    def start_process(self, *arguments):
        process = self._stack.enter_context(subprocess.Popen([*map(str, arguments)], stdout=subprocess.DEVNULL))
        self._stack.callback(process.kill)
        return process

    def start_workers(self, count):
        options = ("--nthreads", 1, "--no-nanny", "--preload", "lidarseg.cli.tuning", *self._options)
        workers = [self.start_process(*DASK_COMMAND, "worker", *options) for _ in range(count)]
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=TIMEOUT_SECONDS)
        return workers


@pytest.fixture
def cluster():
    with ExitStack() as stack:
        yield LoopbackCluster(stack)


def has_output():
    return any(Path("out").glob("*.laz"))


def write_ply(path):
    xyz = generate_scene(30, density=2)["xyz"] + SCENE_ORIGIN
    properties = "".join(f"property double {axis}\n" for axis in "xyz")
    header = f"ply\nformat ascii 1.0\nelement vertex {len(xyz)}\n{properties}end_header"
    np.savetxt(path, xyz, "%.3f", header=header, comments="")


def test_the_results_equal_local_ones_although_a_worker_dies(cluster, titan):
    write_separate_tiles(12)
    run_cli("predict", "tiles", "-o", "expected")
    workers = cluster.start_workers(2)
    process = cluster.start_process(*CLI_COMMAND, "predict", "tiles", "-o", "out", "--scheduler", cluster.address)
    wait_until(has_output, process)
    workers[0].kill()
    assert len(os.listdir("out")) < 12 and process.wait(TIMEOUT_SECONDS) == 0
    assert read_directory("out") == read_directory("expected")
    run_cli("fuse", titan / "raw", "-o", "fused", "--scheduler", cluster.address)
    assert read_directory("fused") == read_directory(titan / "fused")


def test_a_repeated_job_replaces_only_its_own_unmodified_output(monkeypatch):
    """A worker can be lost between writing an output and reporting it."""
    write_separate_tiles(2)
    original_run = LocalExecutor.map_tasks

    def run_jobs_twice(self, task, arguments, *options):
        if any(isinstance(argument, Job) for argument in arguments):
            list(original_run(self, task, arguments, *options))
            with min(Path("out").glob("*.laz")).open("ab") as stream:
                stream.write(b"edit")
        return original_run(self, task, arguments, *options)

    monkeypatch.setattr(LocalExecutor, "map_tasks", run_jobs_twice)
    monkeypatch.setattr(LocalExecutor, "is_local", False)
    summary = lidarseg.predict("tiles", "out").as_dict()
    assert (summary["done"], summary["failed"]) == (1, 1) and min(Path("out").iterdir()).read_bytes().endswith(b"edit")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_worker_converts_a_ply_tile_in_its_own_scratch_directory(cluster):
    write_separate_tiles(1)
    write_ply("tiles/scan.ply")
    run_cli("predict", "tiles", "-o", "expected")
    cluster.start_workers(1)
    # Like a node's local disk, this path leads to the scratch directory only in this process.
    Path("scratch").mkdir()
    descriptor = os.open("scratch", os.O_RDONLY)
    os.dup2(descriptor, PRIVATE_DESCRIPTOR, inheritable=False)
    try:
        scratch = f"/proc/self/fd/{PRIVATE_DESCRIPTOR}"
        run_cli("predict", "tiles", "-o", "out", "--scheduler", cluster.address, "--scratch", scratch)
    finally:
        os.close(descriptor)
        os.close(PRIVATE_DESCRIPTOR)
    assert read_directory("out") == read_directory("expected")


@pytest.mark.parametrize("stage", ["scan", "classification"])
def test_a_stopped_scheduler_fails_the_command_with_advice_to_resume(cluster, stage, monkeypatch):
    client_records = []
    handler = logging.Handler()
    handler.emit = client_records.append
    monkeypatch.setattr(cluster_module.CLIENT_LOGGER, "handlers", [handler])
    monkeypatch.setattr(cluster_module, "SCHEDULER_TIMEOUT_SECONDS", 5)
    write_separate_tiles(12)
    cluster.start_workers(1)

    def stop_scheduler():
        if stage == "scan":
            wait_until(lambda: sum(map(len, client.processing().values())) > 1, cluster.scheduler)
        else:
            wait_until(has_output, cluster.scheduler)
        client.close()
        cluster.scheduler.terminate()

    with distributed.Client(cluster.address, set_as_default=False) as client, ThreadPoolExecutor(1) as pool:
        if stage == "scan":  # occupy the only thread, so that the scan is pending when the scheduler stops
            distributed.fire_and_forget(client.submit(time.sleep, TIMEOUT_SECONDS))
            wait_until(lambda: any(client.processing().values()), cluster.scheduler)
        stopped = pool.submit(stop_scheduler)
        line = assert_cli_error("predict", "tiles", "-o", "out", "--scheduler", cluster.address)
        stopped.result()
    assert "--resume" in line and not any(record.exc_info for record in client_records)
    assert has_output() == (stage == "classification")
