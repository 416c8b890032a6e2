"""The `lidarseg` command. Each subcommand imports the library only when it runs, so that `--help` is fast."""

import gc
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import click

from lidarseg.cli.tuning import tune_process
from lidarseg.core.errors import LidarsegError, UsageError
from lidarseg.core.version import __version__
from lidarseg.io.las.decoder_errors import silence_decoder_panics

COMMANDS = [
    "fuse",
    "label",
    "train",
    "predict",
    "evaluate",
    "audit",
    "rasterize",
    "vectorize",
    "info",
    "simulate",
    "run",
    "blocks",
    "explain",
    "shapes",
]
EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130


class _LazyGroup(click.Group):
    """Imports each subcommand on first use: it is `command` in the module of its name."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Placeholders, from whose names click suggests a correction for an unknown command.
        self.commands = {name: click.Command(name) for name in COMMANDS}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"lidarseg.cli.{name}").command if name in COMMANDS else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="lidarseg")
def lidarseg() -> None:
    """Classify airborne LiDAR.

    \b
    With no labels of your own:
      lidarseg predict tile.laz -o classified.laz

    \b
    With a labeled multispectral survey:
      lidarseg fuse raw/ -o titan/
      lidarseg train --data titan/
      lidarseg predict area11.las -o out.las

    \b
    To complete commands and options with Tab, in bash:
      eval "$(_LIDARSEG_COMPLETE=bash_source lidarseg)"
    """


def run_command_line(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status: 1 for a failure, 2 for a usage error."""
    try:
        return lidarseg.main(list(arguments), "lidarseg", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return EXIT_USAGE
    except click.ClickException as error:
        return _report_error(error.format_message(), error.exit_code)
    except LidarsegError as error:
        return _report_error(str(error), EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE)
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error), EXIT_FAILURE)
    except MemoryError:
        return _report_error("out of memory; lower LIDARSEG_THREADS, or process fewer files at once", EXIT_FAILURE)
    except click.Abort:
        return _report_error("interrupted", EXIT_INTERRUPTED)


def _report_error(message: str, status: int) -> int:
    """Print `message` as one line, and return `status`."""
    click.echo(f"Error: {' '.join(message.splitlines())}", err=True)
    return status


def main() -> None:
    """The entry point of the `lidarseg` executable."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that termination cleans up as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack characters of a file name
    tune_process()
    with silence_decoder_panics():
        status = run_command_line(sys.argv[1:])
    gc.freeze()  # skips the last garbage collection, at exit
    sys.exit(status)
