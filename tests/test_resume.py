"""`--resume`: what it skips, what it redoes, and what it must never replace."""

import json
import shutil
import subprocess
from pathlib import Path

import laspy
import numpy as np
import pytest
from batch_support import get_statuses, read_directory, wait_until, write_separate_tiles
from support import CLI_COMMAND, assert_cli_error, generate_scene, invoke_cli, read_classification, run_cli, write_scene

import lidarseg

TILE_SIZE_METERS = 30
EDITED_CODE = 64
PREDICT = ("predict", "tiles", "-o", "out", "--resume")


def write_tile(index, seed=0, suffix=".laz", **fields):
    """Write one tile of a row of adjacent tiles."""
    Path("tiles").mkdir(exist_ok=True)
    corner = (500_000 + TILE_SIZE_METERS * index, 4_800_000, 100)
    points = generate_scene(TILE_SIZE_METERS, density=2, seed=seed)
    return write_scene(f"tiles/t{index:02}{suffix}", points, corner=corner, **fields)


def edit_classes(path):
    """Change some classes, as an editor that preserves the header and VLRs does."""
    cloud = laspy.read(path)
    cloud.classification[:100] = EDITED_CODE
    cloud.write(path)


def test_only_outputs_of_the_same_inputs_and_options_are_skipped():
    for index in (0, 1, 99):
        write_tile(index)
    assert get_statuses(*PREDICT) == ["done"] * 3
    original_files = read_directory("out")
    Path("out/t01.laz").unlink()
    assert get_statuses(*PREDICT) == ["skipped", "done", "skipped"]
    assert read_directory("out") == original_files
    write_tile(0, seed=1)  # the context of tile 1 changes too
    assert get_statuses(*PREDICT) == ["done", "done", "skipped"]
    assert get_statuses(*PREDICT, "--keep", 6) == ["done"] * 3


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_an_edited_output_is_replaced_only_with_overwrite(suffix):
    output = Path("out", Path(write_tile(0, suffix=suffix)).name)
    run_cli(*PREDICT)
    edit_classes(output)
    edited_bytes = output.read_bytes()
    assert get_statuses(*PREDICT) == ["skipped"]

    write_tile(1, suffix=suffix)  # a new neighbor makes the output stale
    result = invoke_cli(*PREDICT, "--json")
    assert result.status == 1 and "was modified" in result.stderr and "--overwrite" in result.stderr
    assert [file["status"] for file in result.json["files"]] == ["failed", "done"]
    assert output.read_bytes() == edited_bytes

    assert get_statuses(*PREDICT, "--overwrite") == ["done", "skipped"]
    assert EDITED_CODE not in read_classification(output)


def test_an_output_edited_while_the_run_is_in_progress_is_not_replaced():
    write_tile(0)
    run_cli(*PREDICT)

    def edit_during_classification(fraction):
        if 0.2 < fraction < 1:
            edit_classes("out/t00.laz")

    summary = lidarseg.predict("tiles", "out", resume=True, votes=2, progress=edit_during_classification)
    assert summary.files[0].status == "failed"
    assert np.all(read_classification("out/t00.laz")[:100] == EDITED_CODE)


def test_a_truncated_output_is_not_taken_as_finished():
    write_tile(0)
    run_cli(*PREDICT)
    output = Path("out/t00.laz")
    output.write_bytes(output.read_bytes()[:-500])
    assert "--overwrite" in assert_cli_error(*PREDICT)


def test_a_copc_output_is_recognized():
    command = ("predict", write_tile(0), "-o", "out.copc.laz", "--resume")
    assert get_statuses(*command) + get_statuses(*command) == ["done", "skipped"]
    assert get_statuses(*command, "--entropy") == ["done"]


def test_a_foreign_file_is_not_replaced(base):
    shutil.copy(base, "out.las")
    assert "--overwrite" in assert_cli_error("predict", base, "-o", "out.las", "--resume")
    assert Path("out.las").read_bytes() == base.read_bytes()


def test_the_output_of_another_command_is_not_replaced():
    source = write_tile(0)
    write_scene("green.laz", generate_scene(TILE_SIZE_METERS, density=1, seed=1))
    fuse = ("fuse", "--nir", source, "--green", "green.laz")
    run_cli(*fuse, "-o", "fused.laz")
    run_cli("predict", source, "-o", "classified.laz")
    original_bytes = [Path(name).read_bytes() for name in ("fused.laz", "classified.laz")]
    assert "written by lidarseg fuse" in assert_cli_error("predict", source, "-o", "fused.laz", "--resume")
    assert "written by lidarseg predict" in assert_cli_error(*fuse, "-o", "classified.laz", "--resume")
    assert [Path(name).read_bytes() for name in ("fused.laz", "classified.laz")] == original_bytes


@pytest.mark.parametrize("command", ["fuse", "label", "rasterize"])
def test_every_batch_command_protects_a_modified_output(command):
    source = write_tile(0)
    write_scene("green.laz", generate_scene(TILE_SIZE_METERS, density=1, seed=1))
    ring = [[500_000 + x, 4_800_000 + y] for x, y in [(0, 0), (9, 0), (9, 9), (0, 0)]]
    crs = {"type": "name", "properties": {"name": "EPSG:32617"}}
    Path("area.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring], "crs": crs}))
    arguments, changed_option = {
        "fuse": (("--nir", source, "--green", "green.laz", "-o", "out.laz"), ("--radius", 2)),
        "label": ((source, "--layer", "area.geojson", "--class", 6, "-o", "out.laz"), ("--buffer", 2)),
        "rasterize": (("dsm", "tiles", "-o", "out"), ("--resolution", 2)),
    }[command]
    (result,) = run_cli(command, *arguments, "--resume", "--json").json["files"]
    assert get_statuses(command, *arguments, "--resume") == ["skipped"]
    assert get_statuses(command, *arguments, "--resume", *changed_option) == ["done"]
    output = Path(result["output"])
    modified_bytes = output.read_bytes() + b"appended metadata"
    output.write_bytes(modified_bytes)
    assert "was modified" in assert_cli_error(command, *arguments, "--resume")
    assert output.read_bytes() == modified_bytes


def test_a_foreign_file_in_the_report_directory_is_not_replaced():
    write_tile(0)
    Path("report").mkdir()
    Path("report/metrics.json").write_text("{}")
    assert "--overwrite" in assert_cli_error(*PREDICT, "--report", "report")
    assert read_directory("report") == {"metrics.json": b"{}"}


def test_a_killed_run_resumes_to_the_same_outputs():
    write_separate_tiles(10)
    run_cli("predict", "tiles", "-o", "expected")
    with subprocess.Popen([*CLI_COMMAND, "predict", "tiles", "-o", "out", "-q"]) as process:
        wait_until(lambda: list(Path("out").glob("*.laz")), process)
        process.kill()
    assert set(get_statuses(*PREDICT)) == {"skipped", "done"}
    assert read_directory("out") == read_directory("expected")
