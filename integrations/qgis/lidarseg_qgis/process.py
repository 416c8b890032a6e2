"""Execution of the lidarseg executable, with progress and cancellation."""

import json
import os
import queue
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any, Protocol

EXECUTABLE_VARIABLE = "LIDARSEG_EXECUTABLE"
INSTALL_ADVICE = (
    "Install lidarseg in a Python environment of its own, with 'pip install .' in its source directory. Then enter the"
    " path of its 'lidarseg' executable in Settings > Options > Processing > Providers > lidarseg, or in the"
    f" environment variable {EXECUTABLE_VARIABLE}."
)
# QGIS points these at its own Python, PROJ, GDAL and PDAL, which are not the versions that lidarseg runs with.
QGIS_VARIABLES = (
    "PYTHONHOME",
    "PYTHONPATH",
    "PROJ_DATA",
    "PROJ_LIB",
    "GDAL_DATA",
    "GDAL_DRIVER_PATH",
    "PDAL_DRIVER_PATH",
)
PROGRESS_LINE = re.compile(r"Progress: (\d+)%")
POLL_INTERVAL_SECONDS = 0.1
TERMINATION_TIMEOUT_SECONDS = 15


class CommandError(Exception):
    """The executable is missing, failed or was canceled. `result` is the JSON that it printed despite failing."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result


class Feedback(Protocol):
    """The methods of `QgsProcessingFeedback` that a run uses."""

    def isCanceled(self) -> bool: ...

    def setProgress(self, percent: float) -> None: ...

    def pushInfo(self, message: str) -> None: ...

    def pushWarning(self, message: str) -> None: ...


def find_executable(configured_path: str | None) -> str:
    """Return the executable from the provider's setting, else from `LIDARSEG_EXECUTABLE`, else from PATH."""
    name = configured_path or os.environ.get(EXECUTABLE_VARIABLE) or "lidarseg"
    executable = shutil.which(os.path.expanduser(name))
    if executable is None:
        raise CommandError(f"The executable '{name}' was not found. {INSTALL_ADVICE}")
    return executable


def run_command(command_line: Sequence[str], feedback: Feedback) -> dict[str, Any]:
    """Run `command_line` without a shell, relay its stderr to `feedback`, and return the JSON from its stdout."""
    environment = {name: value for name, value in os.environ.items() if name not in QGIS_VARIABLES}
    environment |= {"LIDARSEG_PROGRESS": "lines", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryFile() as stdout:
        try:
            process = subprocess.Popen(
                command_line,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                env=environment,
                encoding="utf-8",
                errors="replace",
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise CommandError(f"{command_line[0]} could not be started: {error.strerror}. {INSTALL_ADVICE}") from None
        try:
            error_messages = _relay_stderr(process, feedback)
        except BaseException:
            _stop_process(process)
            raise
        exit_status = process.wait()
        stdout.seek(0)
        try:
            result = json.load(stdout)
        except ValueError:
            result = None
    if exit_status or result is None:
        message = "\n".join(error_messages) or f"{command_line[0]} exited with status {exit_status} and no result."
        raise CommandError(message, result)
    return result


def _relay_stderr(process: "subprocess.Popen[str]", feedback: Feedback) -> list[str]:
    """Relay lines until stderr closes, and return the error messages. Raises `CommandError` on cancellation."""
    # A thread does the blocking reads, so that cancellation is noticed while the command prints nothing.
    lines: queue.Queue[str | None] = queue.Queue()
    threading.Thread(target=_enqueue_lines, args=(process.stderr, lines), daemon=True).start()
    error_messages: list[str] = []
    while not feedback.isCanceled():
        try:
            line = lines.get(timeout=POLL_INTERVAL_SECONDS)
        except queue.Empty:
            continue
        if line is None:
            return error_messages
        if progress := PROGRESS_LINE.fullmatch(line):
            feedback.setProgress(float(progress[1]))
        elif line.startswith("Error: "):
            error_messages.append(line.removeprefix("Error: "))
        elif line.startswith("Warning: "):
            feedback.pushWarning(line.removeprefix("Warning: "))
        else:
            feedback.pushInfo(line)
    raise CommandError("Canceled.")


def _enqueue_lines(stream: IO[str], lines: "queue.Queue[str | None]") -> None:
    with stream:
        for line in stream:
            lines.put(line.rstrip())
    lines.put(None)


def _stop_process(process: "subprocess.Popen[str]") -> None:
    """Send SIGTERM, on which lidarseg removes its scratch files. Kill the process if it does not exit in time."""
    process.terminate()
    try:
        process.wait(TERMINATION_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
