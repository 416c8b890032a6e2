"""The option and the command class that all commands with a report share."""

import shlex
from typing import Any

import click

from lidarseg.cli.options import PATH

report_option = click.option(
    "--report", type=PATH, metavar="DIR", help="Write report.html and its data files into this directory."
)


class RecordedCommand(click.Command):
    """A command whose callback also receives `command`, the command line, which its report records."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> Any:
        command_line = shlex.join(["lidarseg", str(self.name), *args])
        remaining_arguments = super().parse_args(ctx, args)
        ctx.params["command"] = command_line
        return remaining_arguments
