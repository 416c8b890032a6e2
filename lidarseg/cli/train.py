"""`lidarseg train`"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from lidarseg.cli import options, reports
from lidarseg.cli.options import PATH
from lidarseg.cli.scores import show_scores
from lidarseg.cli.terminal import Terminal, add_terminal_options

if TYPE_CHECKING:
    from lidarseg.training.driver import TrainingResult

DEFAULT_MODEL_NAME = "lidarseg-model.safetensors"


@click.command("train", cls=reports.RecordedCommand)
@click.option("--data", required=True, multiple=True, type=PATH, help="Labelled clouds: a directory, file or pattern.")
@click.option("-o", "--output", type=PATH, default=DEFAULT_MODEL_NAME, show_default=True, help="The model.")
@click.option("--val", multiple=True, metavar="GLOB", help="Files to validate on. Default: a part of the data.")
@click.option("--test", multiple=True, metavar="GLOB", help="Files to score once, at the end.")
@click.option("--arch", metavar="NAME", help="3dgtn (default), 3dgtn-paper or agnet.")
@click.option("--minutes", type=float, help="Fit the whole schedule into this time. Default: 3 to 20, by the data.")
@click.option("--epochs", type=int, help="Train this many epochs instead; with --seed, a run is reproducible.")
@options.classes
@options.label_field
@options.make_list_option(
    "--features", click.STRING, "FIELDS", "All inputs besides geometry: returns, fused, rgb, any field."
)
@click.option("--from", "start", metavar="MODEL|bundled", help="Fine-tune this model, and keep its other classes.")
@click.option("--learning-rate", type=float, help="The peak of the schedule. Default: by the network.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--config", type=PATH, help="A TOML file of settings. Options override it.")
@click.option("--report", type=PATH, metavar="DIR", help="The directory for the report. Default: MODEL-report.")
@click.option("--resume", is_flag=True, help="Continue from the checkpoint beside the model.")
@options.overwrite
@options.device
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> None:
    """Train a model on labelled clouds.

    The classes and inputs are found in the data, and whole files, polygons or squares are held out for validation.

    \b
    Examples:
      lidarseg train --data labelled/
      lidarseg train --data labelled/ --from bundled --classes titan --minutes 5
      lidarseg train --data labelled/ --features returns,intensity,rgb --test 'site9*'
    """
    from lidarseg.commands.train import train
    from lidarseg.training.loop import get_rank

    with terminal.show_progress("Training") as progress:
        result = train(progress=progress, **arguments)
    if get_rank() == 0:
        terminal.print_result(asdict(result), lambda: _print_training_result(terminal, result))


def _print_training_result(terminal: Terminal, result: "TrainingResult") -> None:
    if not terminal.quiet:
        terminal.print_status(f"Validation, on a sample of the held-out areas (epoch {result.validation['epoch']}):")
        show_scores(terminal, result.validation, matrix=False)
        if result.validation_before:
            _print_score_changes(terminal, result.validation_before, result.validation)
    if result.test:
        terminal.print_status("\nTest:")
        show_scores(terminal, result.test)
    terminal.print_status(f"Report: {result.report}")
    terminal.print_status(f"Model: {result.model}")


def _print_score_changes(terminal: Terminal, before: dict[str, Any], after: dict[str, Any]) -> None:
    rows = [
        [row_after["name"], row_before["iou"], row_after["iou"]]
        for row_before, row_after in zip(before["classes"], after["classes"])
        if row_after["support"]
    ]
    rows.append(["Mean", before["miou"], after["miou"]])
    title = "\nIoU before and after fine-tuning, on the same points:"
    terminal.print_table(title, ["Class", "Before %", "After %"], rows)
