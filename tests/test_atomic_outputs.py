"""What remains of outputs and scratch files when a run is stopped, fails, or races another."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import assert_cli_error, generate_scene, run_cli, run_cli_process, write_scene

from lidarseg.core.errors import FileError
from lidarseg.io import atomic
from lidarseg.io.atomic import atomic_output_path, open_atomic_output, write_atomic_output
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.reading import Reading

# Runs a command line, and sends the process a signal when all points are written and the header is not.
SIGNALING_SCRIPT = """
import os, sys, time
from lidarseg.cli.main import main
from lidarseg.io.las import copc, writer

signal_number = int(sys.argv.pop(1))
finish_file = writer.finish_file

def signal_before_output_header(stream, *arguments):
    if "cloud.las" not in str(stream.name):  # not a converted input
        os.kill(os.getpid(), signal_number)
        time.sleep(60)
    finish_file(stream, *arguments)

copc.MAX_BUFFER_BYTES = 0
copc.finish_file = writer.finish_file = signal_before_output_header
main()
"""
KILLED_DRAFT_SCRIPT = """
import os, signal
from pathlib import Path
from lidarseg.io.atomic import atomic_output_path

with atomic_output_path(Path("killed.tif"), overwrite=False) as draft_path:
    draft_path.write_bytes(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(params=["unnamed files", "hard links", "neither"])
def file_system(request, monkeypatch):
    """Emulate file systems that lack O_TMPFILE, and also hard links."""

    def refuse_link(*arguments, **options):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if request.param != "unnamed files":
        monkeypatch.setattr(atomic, "_open_unnamed_file", lambda directory: None)
    if request.param == "neither":
        monkeypatch.setattr(os, "link", refuse_link)


def list_files():
    return sorted(str(path) for path in Path().rglob("*"))


def write_channels():
    """Write two overlapping channels, and return the arguments that fuse them."""
    write_scene("mir.las", generate_scene(10))
    write_scene("nir.las", generate_scene(10, seed=1))
    return "fuse", "--mir", "mir.las", "--nir", "nir.las"


def run_until_signal(signal_number, *arguments):
    return subprocess.run(
        [sys.executable, "-c", SIGNALING_SCRIPT, str(int(signal_number)), *arguments],
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_the_second_of_two_writers_fails_without_overwrite(file_system):
    path = Path("out.bin")
    with pytest.raises(FileError, match="--overwrite"), open_atomic_output(path, overwrite=False) as stream:
        stream.write(b"second")
        write_atomic_output(path, b"first", overwrite=False)
    assert path.read_bytes() == b"first"
    with pytest.raises(FileError, match="--overwrite"), atomic_output_path(path, overwrite=False) as draft_path:
        draft_path.write_bytes(b"third")
    assert path.read_bytes() == b"first"
    write_atomic_output(path, b"fourth", overwrite=True)
    assert path.read_bytes() == b"fourth" and list_files() == ["out.bin"]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("predict mir.las", "out.laz"),
        ("predict mir.las", "out.copc.laz"),
        ("fuse --mir mir.las --nir nir.las", "out.las"),
        ("blocks mir.las", "out.npy"),
        ("blocks mir.las", "out.laz"),
        ("explain mir.las --class 2", "out.las"),
        ("run normalize mir.las", "out.laz"),
        ("rasterize dsm mir.las", "out.tif"),
        ("vectorize buildings town.las", "out.gpkg"),
        ("train --data town.las --config short.toml", "out.safetensors"),
    ],
)
def test_a_command_keeps_an_output_that_appeared_during_its_run(command, output, monkeypatch):
    write_channels()
    write_scene("town.las", generate_scene(40, 2))
    Path("short.toml").write_text("epochs = 1\nsteps = 1")
    fsync = os.fsync

    def finish_other_run_first(descriptor):
        Path(output).write_bytes(b"other run")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", finish_other_run_first)
    assert "--overwrite" in assert_cli_error(*command.split(), "-o", output)
    assert Path(output).read_bytes() == b"other run"


def test_a_failed_block_leaves_the_old_file(file_system):
    Path("out.bin").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), open_atomic_output(Path("out.bin"), overwrite=True) as stream:
        stream.write(b"new")
        raise ZeroDivisionError
    assert Path("out.bin").read_bytes() == b"old" and list_files() == ["out.bin"]


@pytest.mark.parametrize(
    ("signal_number", "output"),
    [(signal.SIGINT, "out.las"), (signal.SIGTERM, "out.laz"), (signal.SIGKILL, "out.copc.laz")],
)
def test_a_signal_while_writing_leaves_nothing(signal_number, output):
    Path(output).write_bytes(b"old")
    Path("scratch").mkdir()
    arguments = (*write_channels(), "-o", output, "--overwrite", "--scratch", "scratch")
    files_before = list_files()
    result = run_until_signal(signal_number, *arguments)
    assert result.returncode == (-signal.SIGKILL if signal_number == signal.SIGKILL else 130)
    assert b"Traceback" not in result.stderr and Path(output).read_bytes() == b"old"
    if not hasattr(os, "O_TMPFILE"):  # there, the next run removes the draft
        run_cli(*arguments)
    assert list_files() == files_before


def test_the_next_run_removes_the_scratch_files_of_a_killed_run_only():
    write_channels()
    Path("scratch/lidarseg-notes").mkdir(parents=True)
    Path("table.csv").write_text("x,y,z,intensity\n500001,4800001,100,5\n500002,4800002,100,6\n")
    with CloudStore(Reading(scratch=Path("scratch"))) as running_store:
        running_store.create_scratch_path().write_bytes(b"in use")
        files_before = list_files()
        arguments = ("fuse", "--mir", "mir.las", "--nir", "table.csv", "-o", "out.las", "--scratch", "scratch")
        assert run_until_signal(signal.SIGKILL, *arguments).returncode == -signal.SIGKILL
        assert len(list(Path("scratch").rglob("cloud.las"))) == 2
        run_cli("info", "mir.las", "--scratch", "scratch")
        assert [name for name in list_files() if not name.startswith(atomic.DRAFT_PREFIX)] == files_before


def test_the_next_output_removes_the_draft_of_a_killed_run():
    subprocess.run([sys.executable, "-c", KILLED_DRAFT_SCRIPT])
    assert len(list(Path().rglob("killed.tif"))) == 1 and not Path("killed.tif").exists()
    with atomic_output_path(Path("next.tif"), overwrite=False) as draft_path:
        draft_path.write_bytes(b"whole")
    assert list_files() == ["next.tif"]


@pytest.mark.parametrize("output", ["out.las", "out.laz", "out.copc.laz"])
def test_a_full_disk_leaves_the_old_output(output):
    arguments = (*write_channels(), "-o", output, "--overwrite")
    run_cli(*arguments)
    old_content, files_before = Path(output).read_bytes(), list_files()
    max_bytes = len(old_content) - 100

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    result = run_cli_process(*arguments, preexec_fn=limit_file_size, text=True)
    assert result.returncode == 1 and result.stderr.startswith(f"Error: {output}: ") and result.stderr.count("\n") == 1
    assert Path(output).read_bytes() == old_content and list_files() == files_before
