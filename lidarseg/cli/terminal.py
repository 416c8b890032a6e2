"""Terminal output: results go to standard output, and notices and progress to standard error."""

import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lidarseg.core.errors import UsageError
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger

if TYPE_CHECKING:
    from lidarseg.tiling.results import BatchSummary

LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
UNLIMITED_WIDTH = 100_000  # characters, so that rich never truncates a table cell


class _NoticeHandler(logging.Handler):
    """Prints each distinct message once."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_lines: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = LEVEL_PREFIXES.get(record.levelno, "") + record.getMessage()
        if line not in self._printed_lines:
            self._printed_lines.add(line)
            print(line, file=sys.stderr, flush=True)  # looked up on each call, since a progress bar redirects it


class _ProgressLines:
    """A progress callback for other programs: it prints `Progress: 42%` whenever the whole percentage changes."""

    def __init__(self) -> None:
        self._last_percent = -1

    def __call__(self, fraction: float) -> None:
        percent = round(100 * fraction)
        if percent != self._last_percent:
            self._last_percent = percent
            print(f"Progress: {percent}%", file=sys.stderr, flush=True)


@dataclass
class Terminal:
    as_json: bool
    quiet: bool
    is_piping: bool = False

    def start_piping(self) -> None:
        """Send results to standard error, because standard output will carry a cloud."""
        if self.as_json:
            raise UsageError("--json and -o - cannot share standard output")
        self.is_piping = True

    @contextmanager
    def show_progress(self, label: str) -> Iterator[ProgressCallback]:
        """Yield a callback that draws a bar on a terminal, or prints lines if `$LIDARSEG_PROGRESS` is `lines`."""
        is_secondary_process = os.environ.get("RANK", "0") != "0"  # under torchrun
        if self.quiet or is_secondary_process:
            yield ignore_progress
        elif os.environ.get("LIDARSEG_PROGRESS") == "lines":
            yield _ProgressLines()
        elif sys.stderr.isatty():
            with _draw_progress_bar(label) as callback:
                yield callback
        else:
            yield ignore_progress

    def print_result(self, data: Any, show: Callable[[], None]) -> None:
        """Print `data` as JSON with `--json`, and otherwise call `show`."""
        if self.as_json:
            click.echo(json.dumps(data, indent=1, default=str))
        else:
            show()

    def print_status(self, text: str) -> None:
        """Print a line about completed work, except with `--quiet`."""
        if not self.quiet:
            click.echo(text, err=self.is_piping)

    def print_summary(self, summary: "BatchSummary", describe: Callable[[dict[str, Any]], str]) -> int:
        """Print each file's result, with `describe(details)` for the finished ones. Returns the exit status."""
        data = summary.as_dict()

        def print_lines() -> None:
            for result in summary.files:
                if result.status == "done":
                    name = result.output or result.input
                    self.print_status(f"{name}: {result.points:,} points; {describe(result.details)}")
                elif result.status == "skipped":
                    self.print_status(f"{result.input}: skipped, {result.message}")
            if len(summary.files) > 1:
                self.print_status(f"{data['done']} done, {data['skipped']} skipped, {data['failed']} failed.")

        self.print_result(data, print_lines)
        return 1 if data["failed"] else 0

    def print_table(
        self, title: str | None, header: Sequence[str], rows: Iterable[Sequence[Any]], text_column_count: int = 1
    ) -> None:
        """Print a table whose first `text_column_count` columns are text. Floats are fractions, shown in percent."""
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(header):
            table.add_column(Text(name), justify="left" if index < text_column_count else "right")
        for row in rows:
            table.add_row(*(Text(_format_cell(value)) for value in row))
        console = Console(stderr=self.is_piping, width=UNLIMITED_WIDTH)
        with console.capture() as capture:
            console.print(table)
        if title:
            click.echo(title, err=self.is_piping)
        click.echo(capture.get(), err=self.is_piping)


@contextmanager
def _draw_progress_bar(label: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left")
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{100 * value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def add_terminal_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--json` and `--quiet`, and print the library's notices. `function` receives a `terminal` argument."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else, on stdout.")
    @click.option("-q", "--quiet", is_flag=True, help="No progress and no notices.")
    @functools.wraps(function)
    def call_with_terminal(as_json: bool, quiet: bool, **arguments: Any) -> Any:
        terminal = Terminal(as_json, quiet)
        if arguments.get("output") == Path("-"):
            terminal.start_piping()
        logger.handlers = [_NoticeHandler()]
        logger.propagate = False
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
        return function(terminal=terminal, **arguments)

    return call_with_terminal
