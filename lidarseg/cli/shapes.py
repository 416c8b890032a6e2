"""`lidarseg shapes`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options

DEFAULT_MODEL_NAME = "lidarseg-shapes.safetensors"
SPLIT = click.Choice(["train", "test", "all"], case_sensitive=False)

add_object_options = options.combine_options(
    click.argument("inputs", nargs=-1, type=PATH),
    click.option("--data", multiple=True, type=PATH, help="The objects, as INPUTS: a dataset, a directory or a file."),
)
add_model_options = options.combine_options(
    click.option("--model", type=PATH, default=DEFAULT_MODEL_NAME, show_default=True, help="From shapes train."),
    click.option("--votes", default=4, show_default=True, help="Average over this many samples of each object."),
)
add_common_options = options.combine_options(options.device, options.add_reading_options, add_terminal_options)


@click.group("shapes")
def command() -> None:
    """Classify single objects, or segment their parts.

    Objects come as directories of small clouds named by class (trees/oak/17.laz), as an .npz file, or as ModelNet,
    ShapeNet Part and ScanObjectNN are published.

    \b
    Examples:
      lidarseg shapes train --data trees/
      lidarseg shapes predict unsorted/ -o species.csv
      lidarseg shapes evaluate --data checked/
    """


@command.command("train")
@add_object_options
@click.option("-o", "--output", type=PATH, default=DEFAULT_MODEL_NAME, show_default=True, help="The model.")
@click.option("--task", metavar="classify|parts", help="Default: parts for a published dataset that has them.")
@click.option("--arch", metavar="NAME", help="3dgtn (default), 3dgtn-paper, agnet or agnet-paper.")
@click.option("--minutes", type=float, help="Fit the whole schedule into this time. Default: 1 to 20, by the data.")
@click.option("--epochs", type=int, help="Train this many epochs instead; with --seed, a run is reproducible.")
@options.label_field
@options.make_list_option("--features", click.STRING, "NAMES", "Inputs, of xyz, normals, shape and size. Default: all.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--config", type=PATH, help="A TOML file of settings. Options override it.")
@click.option("--resume", is_flag=True, help="Continue from the checkpoint beside the model.")
@options.overwrite
@add_common_options
def train(terminal: Terminal, inputs: tuple[Path, ...], data: tuple[Path, ...], **arguments: Any) -> None:
    """Train a model on labelled objects.

    A tenth of each class is held out for validation. A test split is left for shapes evaluate.

    \b
    Examples:
      lidarseg shapes train --data trees/ --minutes 2
      lidarseg shapes train --data poles/ --task parts --label-field part --arch agnet
    """
    from lidarseg.shapes.training import train
    from lidarseg.training.loop import get_rank

    with terminal.show_progress("Training") as progress:
        result = train(inputs + data, progress=progress, **arguments)

    def print_validation() -> None:
        if not terminal.quiet:
            terminal.print_status(f"Validation, on the held-out objects (epoch {result.validation['epoch']}):")
            _print_scores(terminal, result.validation)
        terminal.print_status(f"Model: {result.model}")

    if get_rank() == 0:
        terminal.print_result(asdict(result), print_validation)


@command.command("predict")
@add_object_options
@click.option("-o", "--output", type=PATH, help="A .csv file, or -: a row for each object, or for parts each point.")
@add_model_options
@click.option("--split", type=SPLIT, default="all", show_default=True, help="The split of a dataset to label.")
@click.option("--category", metavar="NAME", help="For parts: the objects' class, if their directory does not name it.")
@options.overwrite
@add_common_options
def predict(terminal: Terminal, inputs: tuple[Path, ...], data: tuple[Path, ...], **arguments: Any) -> None:
    """Give each object its class, or each point its part.

    \b
    Examples:
      lidarseg shapes predict tree17.laz
      lidarseg shapes predict unsorted/ -o species.csv --model trees.safetensors
    """
    from lidarseg.shapes.prediction import predict

    with terminal.show_progress("Labelling") as progress:
        predictions = predict(inputs + data, progress=progress, **arguments)
    terminal.print_result(
        {"objects": predictions}, lambda: _print_predictions(terminal, predictions, arguments["output"])
    )


@command.command("evaluate")
@add_object_options
@add_model_options
@click.option("--split", type=SPLIT, help="Default: test, or all of a dataset that has no test split.")
@options.label_field
@click.option("--points", type=int, help="First drop all but this many points of each object, at random.")
@add_common_options
def evaluate(terminal: Terminal, inputs: tuple[Path, ...], data: tuple[Path, ...], **arguments: Any) -> None:
    """Score a model on labelled objects.

    \b
    Examples:
      lidarseg shapes evaluate --data trees/
      lidarseg shapes evaluate --data ModelNet10/ --points 256 --json
    """
    from lidarseg.shapes.prediction import evaluate

    with terminal.show_progress("Scoring") as progress:
        scores = evaluate(inputs + data, progress=progress, **arguments)
    terminal.print_result(scores, lambda: _print_scores(terminal, scores))


def _print_predictions(terminal: Terminal, predictions: list[dict[str, Any]], output: Path | None) -> None:
    if output:
        terminal.print_status(f"{output}: {len(predictions):,} objects")
    elif "parts" in predictions[0]:
        rows = [[item["object"], item["class"], _format_part_counts(item["parts"])] for item in predictions]
        terminal.print_table(None, ["Object", "Class", "Points in each part"], rows, text_column_count=3)
    else:
        rows = [[item["object"], item["class"], item["confidence"]] for item in predictions]
        terminal.print_table(None, ["Object", "Class", "Confidence %"], rows, text_column_count=2)


def _format_part_counts(counts: dict[int, int]) -> str:
    return ", ".join(f"{part}: {count:,}" for part, count in counts.items())


def _print_scores(terminal: Terminal, scores: dict[str, Any]) -> None:
    if scores["task"] == "parts":
        rows = [[row["name"], row["miou"], row["support"]] for row in scores["categories"]]
        terminal.print_table(None, ["Class", "mIoU %", "Objects"], rows)
        template = "instance mIoU {instance_miou:.2%}   category mIoU {category_miou:.2%}   OA {oa:.2%}"
    else:
        rows = [[row["name"], row["precision"], row["recall"], row["support"]] for row in scores["classes"]]
        terminal.print_table(None, ["Class", "Precision %", "Recall %", "Objects"], rows)
        template = "OA {oa:.2%}   mAcc {macc:.2%}"
    click.echo(template.format(**scores))
