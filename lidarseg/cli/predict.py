"""`lidarseg predict`"""

from functools import partial
from typing import Any

import click

from lidarseg.cli import options, reports
from lidarseg.cli.options import PATH
from lidarseg.cli.scores import show_scores
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("predict", cls=reports.RecordedCommand)
@click.argument("inputs", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A .las, .laz or .copc.laz file, a directory, or -.")
@options.model
@options.make_list_option("--keep", click.INT, "CODES", "Points of these input classes keep their class.")
@options.make_list_option("--only", click.INT, "CODES", "Only points of these input classes may change.")
@click.option("--min-confidence", default=0.0, metavar="PERCENT", help="Less confident points become class 1.")
@click.option("--probabilities", is_flag=True, help="Add a field probability_CODE for each class, in percent.")
@click.option("--entropy", is_flag=True, help="Add the field entropy, in percent of its maximum.")
@click.option("--votes", default=1, show_default=True, help="Average this many rotated partitions into blocks.")
@click.option("--gain", metavar="NUMBERS|auto", help="Multiply the bands by this, to match the model's scale.")
@options.profile
@reports.report_option
@click.option("--truth", multiple=True, type=PATH, help="Score against these labels, which may be the input's own.")
@options.classes
@options.label_field
@options.device
@click.option(
    "--precision",
    type=click.Choice(["auto", "bfloat16", "float32"], case_sensitive=False),
    default="auto",
    help="Default: float32 for the default network on a CPU, else bfloat16 where the device has it.",
)
@options.add_batch_options
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> int:
    """Classify files, or a whole survey.

    Only the class changes, and the field `confidence` is added. Adjacent tiles provide context for each other.

    \b
    Examples:
      lidarseg predict tile.laz -o classified.laz
      lidarseg predict tiles/ -o classified/ --resume
      lidarseg predict tile.laz -o out.laz --model mine.safetensors --keep 2,9
      lidarseg predict tiles/ -o delivery/ --profile usgs
      lidarseg predict tile.laz -o out.laz --truth tile.laz --report report/
    """
    from lidarseg.commands.predict import predict

    with terminal.show_progress("Classifying") as progress:
        summary = predict(progress=progress, **arguments)

    status = terminal.print_summary(summary, partial(_describe_classes, summary.details["class_names"]))
    if not terminal.as_json:
        if "scores" in summary.details:
            show_scores(terminal, summary.details["scores"])
        if "report" in summary.details:
            terminal.print_status(f"Report: {summary.details['report']}")
    return status


def _describe_classes(class_names: dict[str, str], details: dict[str, Any]) -> str:
    """Return the percentage of each class in one output."""
    counts = details["classes"]
    total_count = sum(counts.values())
    parts = [f"{class_names.get(code, f'Class {code}')} {count / total_count:.1%}" for code, count in counts.items()]
    return ", ".join(parts) or "empty"
