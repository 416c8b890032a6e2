"""The `lidarseg evaluate` command."""

from typing import Any

import click

from lidarseg.cli import options, reports
from lidarseg.cli.options import PATH
from lidarseg.cli.scores import show_scores
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("evaluate", cls=reports.RecordedCommand)
@click.argument("predicted", nargs=-1, required=True, type=PATH)
@click.option(
    "--truth",
    required=True,
    multiple=True,
    type=PATH,
    help="The ground truth: a labelled file, or a directory of them.",
)
@options.classes
@options.label_field
@reports.report_option
@click.option("--model", type=PATH, help="The model that classified fused clouds, for the report's channel ablation.")
@options.overwrite
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> None:
    """Score classified clouds against their ground truth.

    Files of two directories are paired by name, and points by position.

    \b
    Examples:
      lidarseg evaluate classified.laz --truth labelled.laz
      lidarseg evaluate classified/ --truth labelled/ --classes basic --json
      lidarseg evaluate classified/ --truth labelled/ --report report/
    """
    from lidarseg.commands.evaluate import evaluate
    from lidarseg.report.directory import REPORT_PAGE_NAME

    with terminal.show_progress("Scoring") as progress:
        scores = evaluate(progress=progress, **arguments).as_dict()

    def print_scores() -> None:
        show_scores(terminal, scores)
        if arguments["report"]:
            terminal.print_status(f"Report: {arguments['report'] / REPORT_PAGE_NAME}")

    terminal.print_result(scores, print_scores)
