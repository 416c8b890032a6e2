"""Pipes, terminals and completion, and what QGIS needs from our files."""

import io
import os
import pty
import re
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import (
    CLI_COMMAND,
    assert_cli_error,
    compute_agreement,
    read_classification,
    run_cli,
    run_cli_process,
    write_scene,
)

from lidarseg.cli.main import COMMANDS, lidarseg

PDAL = Path(sys.executable).with_name("pdal")


def run_on_terminal(*arguments, **overrides):
    """Return the exit status, and the text that the command sends to a pseudo-terminal."""
    inherited = {key: value for key, value in os.environ.items() if "COLOR" not in key}
    environment = inherited | {"TERM": "xterm"} | overrides
    primary, secondary = pty.openpty()
    child = subprocess.Popen([*CLI_COMMAND, *map(str, arguments)], stdout=secondary, stderr=secondary, env=environment)
    os.close(secondary)
    screen_text = b""
    with suppress(OSError), open(primary, "rb", buffering=0) as screen:
        while data := screen.read(4096):
            screen_text += data
    return child.wait(), screen_text.decode()


def test_predict_reads_stdin_and_writes_a_stream_that_pdal_reads(base, base_labels):
    piped = run_cli_process("predict", "-", "-o", "-", "--model", "bundled", input=base.read_bytes())
    assert compute_agreement(np.array(laspy.read(io.BytesIO(piped.stdout)).classification), base_labels) == 1
    assert b"points" in piped.stderr
    command = [PDAL, "translate", "/vsistdin?buffer_limit=-1", "out.laz", "--reader", "las"]
    subprocess.run(command, input=piped.stdout, check=True)
    assert compute_agreement("out.laz", base_labels) == 1


@pytest.mark.parametrize("compression", ["false", "true"])
def test_predict_reads_a_stream_from_pdal(base, base_labels, compression):
    options = ["--writers.las.forward=all", f"--writers.las.compression={compression}"]
    stream = subprocess.run(
        [PDAL, "translate", base, "STDOUT", "--writer", "las", *options], capture_output=True
    ).stdout
    result = run_cli_process("predict", "-", "-o", "out.las", "--model", "bundled", input=stream)
    assert result.returncode == 0, result.stderr
    assert compute_agreement("out.las", base_labels) == 1


def test_run_reads_clouds_and_pipelines_from_stdin(base):
    cloud = run_cli_process("run", "denoise", "-", "-o", "-", "--quiet", input=base.read_bytes())
    assert (len(laspy.read(io.BytesIO(cloud.stdout))), cloud.stderr) == (len(read_classification(base)), b"")
    stages = b'[{"type": "filters.head", "count": 3}, {"type": "writers.text", "filename": "STDOUT", "order": "Z"}]'
    table = run_cli_process("run", "-", base, input=stages)
    assert len(table.stdout.splitlines()) == 4 and table.stdout.startswith(b'"Z"')


@pytest.mark.parametrize("arguments", [["--help"], ["info", "BASE"], ["run", "normalize", "BASE", "-o", "-", "-q"]])
def test_a_closed_pipe_ends_the_command_quietly(base, arguments, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = [base if word == "BASE" else word for word in arguments]
    environment = os.environ | {"LIDARSEG_SCRATCH": str(tmp_path)}
    result = run_cli_process(*words, capture_output=False, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (1, b"", [])


def test_color_and_progress_bars_appear_only_on_a_terminal(base):
    color_pattern = re.compile(r"\x1b\[(?:\d+;)*[349]\d[\d;]*m")
    status, screen_text = run_on_terminal("info", base)
    assert status == 0 and "Reading" in screen_text and color_pattern.search(screen_text)
    status, screen_text = run_on_terminal("info", base, NO_COLOR="1")
    assert status == 0 and "Reading" in screen_text and not color_pattern.search(screen_text)
    assert run_on_terminal("run", "denoise", base, "-o", "out.las", "--quiet") == (0, "")
    piped = run_cli_process("info", base)
    assert b"\x1b" not in piped.stdout + piped.stderr


def test_binary_output_to_a_terminal_is_refused(base):
    status, screen_text = run_on_terminal("run", "denoise", base, "-o", "-")
    assert status == 2 and "binary" in screen_text


@pytest.mark.parametrize(
    ("line", "expected_completion"),
    [
        ("pre", "plain,predict"),
        ("predict --mod", "plain,--model"),
        ("run te", "plain,terrain"),
        ("run ./", "file,./"),
        ("no x", ""),
    ],
)
def test_shell_completion(line, expected_completion):
    words = {"COMP_WORDS": f"lidarseg {line}", "COMP_CWORD": str(len(line.split()))}
    result = run_cli_process(env=os.environ | words | {"_LIDARSEG_COMPLETE": "bash_complete"}, text=True)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, expected_completion, "")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(name):
    subcommands = getattr(lidarseg.get_command(None, name), "commands", ())
    for words in [[name, subcommand] for subcommand in subcommands] or [[name]]:
        assert re.search(rf"Examples?:\n(.*\n)*? +lidarseg {' '.join(words)} ", run_cli(*words, "--help").stdout)


def test_a_misspelled_command_gets_a_suggestion():
    assert "Did you mean 'predict'?" in assert_cli_error("predcit", status=2)


def test_help_imports_no_heavy_library():
    script = "import sys; from lidarseg.cli.main import run_command_line as run; run(['--help']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "click" in words and not {"numpy", "numba", "torch", "pyproj", "rich"} & set(words)


def test_a_file_name_outside_the_output_encoding_is_escaped(base):
    Path("Łódź.las").write_bytes(base.read_bytes())
    result = run_cli_process("info", "Łódź.las", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, result.stderr) == (0, b"")
    assert r"\u0141ód\u017a.las" in result.stdout.decode("cp1252")


def test_a_notice_is_printed_once():
    Path("twice.json").write_text('[{"type": "filters.lidarseg.predict"}, {"type": "filters.lidarseg.predict"}]')
    lines = run_cli("run", "twice.json", write_scene("in.las", crs=None), "-o", "out.las").stderr.splitlines()
    assert [sum(text in line for line in lines) for text in ("Model: ", "declares no units")] == [1, 1]


def test_progress_lines_for_other_programs(base, monkeypatch):
    monkeypatch.setenv("LIDARSEG_PROGRESS", "lines")
    stderr = run_cli("predict", base, "-o", "out.las").stderr
    percentages = [int(number) for number in re.findall(r"^Progress: (\d+)%$", stderr, re.MULTILINE)]
    assert percentages == sorted(set(percentages)) and percentages[0] < percentages[-1] == 100


def test_class_names_are_stored_in_the_output(base):
    run_cli("predict", base, "-o", "out.laz", "--model", "bundled")
    (record,) = (vlr for vlr in laspy.read("out.laz").vlrs if (vlr.user_id, vlr.record_id) == ("LASF_Spec", 0))
    names = {code: name.rstrip(b"\0") for code, name in struct.iter_unpack("<B15s", record.record_data_bytes())}
    assert (names[2], names[6]) == (b"Ground", b"Building")
    assert all(names[code] for code in np.unique(read_classification("out.laz")))


def test_false_color_shows_the_bands(titan):
    run_cli("fuse", *sorted((titan / "raw").glob("area01_*")), "-o", "out.laz", "--false-colour")
    las = laspy.read("out.laz")
    for color_field, band in (("red", "mir"), ("green", "nir"), ("blue", "green")):
        values, colors = np.array(las[f"intensity_{band}"]), np.array(las[color_field])
        assert np.corrcoef(values[values >= 0], colors[values >= 0])[0, 1] > 0.95
        assert colors.max() == 65535 and not colors[values < 0].any()
