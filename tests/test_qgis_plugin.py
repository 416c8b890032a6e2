"""The parts of the QGIS plugin that do not need QGIS. `make test-qgis` tests the rest."""

import sys
import zipfile
from importlib import import_module
from pathlib import Path

import click
import pytest
from support import CLI_COMMAND, generate_scene, write_scene

from lidarseg.cli.main import lidarseg as command_group


class RecordingFeedback:
    """Stands in for `QgsProcessingFeedback`."""

    def __init__(self, cancels_on_progress=False):
        self.cancels_on_progress = cancels_on_progress
        self.percentages, self.messages = [], []
        self.setProgress = self.percentages.append
        self.pushInfo = self.pushWarning = self.messages.append

    def isCanceled(self):
        return self.cancels_on_progress and bool(self.percentages)


@pytest.fixture(autouse=True)
def _make_plugin_importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "integrations" / "qgis")


@pytest.fixture
def process():
    return import_module("lidarseg_qgis.process")


@pytest.fixture
def commands():
    """The command descriptions, as the plugin reads them from its zip."""
    import_module("build_plugin").build_plugin(Path("plugin.zip"))
    with zipfile.ZipFile("plugin.zip") as archive:
        assert "hasProcessingProvider=yes" in archive.read("lidarseg_qgis/metadata.txt").decode()
        manifest_path = Path(archive.extract("lidarseg_qgis/commands.json"))
    return {spec.name: spec for spec in import_module("lidarseg_qgis.commands").read_manifest(manifest_path).commands}


def get_click_command(name):
    return command_group.get_command(click.Context(command_group), name)


def test_every_click_parameter_is_described(commands):
    assert set(commands) == {"fuse", "label", "train", "predict", "rasterize", "vectorize", "audit"}
    for name, command in commands.items():
        parameters = [entry for entry in get_click_command(name).params if entry.name not in ("as_json", "quiet")]
        assert [spec.help for spec in command.parameters] == [getattr(entry, "help", "") or "" for entry in parameters]
        assert command.help and "Examples" not in command.help


def test_arguments_reach_click_unchanged(commands):
    values = {"INPUTS": ["-a b.laz", "$(x);.laz"], "OUTPUT": "--out", "KEEP": "2,9", "VOTES": 3, "ENTROPY": True}
    defaults = {spec.name: spec.default for spec in commands["predict"].parameters}
    name, *arguments = import_module("lidarseg_qgis.arguments").build_arguments(commands["predict"], defaults | values)
    assert not any(argument.startswith(("--device", "--resume")) for argument in arguments)
    parsed = get_click_command(name).make_context(name, arguments).params
    assert (list(map(str, parsed["inputs"])), str(parsed["output"])) == (values["INPUTS"], "--out")
    assert (parsed["keep"], parsed["votes"], parsed["entropy"], parsed["as_json"]) == ((2, 9), 3, True, True)


def test_result_progress_notices_and_errors_are_relayed(process, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "absent")  # QGIS sets it on Windows, and it would stop any other Python
    source, feedback = write_scene("a.las", generate_scene(10), crs=None), RecordingFeedback()
    command_line = [*CLI_COMMAND, "rasterize", "dsm", source, "-o", "a.tif", "--json"]
    assert process.run_command(command_line, feedback)["files"][0]["points"] == 800
    assert feedback.percentages[-1] == 100 and any("declares no units" in message for message in feedback.messages)
    with pytest.raises(process.CommandError, match=r"^a\.tif: exists"):
        process.run_command(command_line, feedback)


def test_cancellation_terminates_a_silent_process(process):
    script = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path("terminated").touch()))
print("Progress: 1%", file=sys.stderr, flush=True)
time.sleep(600)
"""
    with pytest.raises(process.CommandError, match="Canceled"):
        process.run_command([sys.executable, "-c", script], RecordingFeedback(cancels_on_progress=True))
    assert Path("terminated").exists()


def test_missing_executable_gives_install_advice(process, monkeypatch):
    monkeypatch.setenv("LIDARSEG_EXECUTABLE", "absent")
    assert process.find_executable(sys.executable) == sys.executable
    with pytest.raises(process.CommandError, match=r"'absent' was not found.*pip install"):
        process.find_executable("")
