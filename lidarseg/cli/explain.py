"""`lidarseg explain`"""

from dataclasses import asdict
from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("explain")
@click.argument("input", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A .las, .laz or .copc.laz file, or -.")
@click.option("--class", "target", metavar="NAME|CODE", help="Default: class 6, or else the model's first.")
@click.option("--picture", type=PATH, help="A .png file. Default: beside the output, with its name.")
@options.model
@click.option("--gain", metavar="NUMBERS|auto", help="Multiply the bands by this, to reach the model's scale.")
@options.device
@options.overwrite
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> None:
    """Show where a model finds the evidence for a class.

    The cloud is copied with the field `saliency` (Grad-CAM, in percent) added, and drawn from above.

    \b
    Examples:
      lidarseg explain tile.laz -o roofs.laz --class building
      lidarseg explain area11.las -o roads.las --class 11 --picture roads.png
    """
    from lidarseg.commands.explain import explain

    with terminal.show_progress("Explaining") as progress:
        result = explain(progress=progress, **arguments)
    status = f"{result.output}: {result.points:,} points, with {result.field} for {result.name}"
    if result.picture:
        status += f"\nPicture: {result.picture}"
    terminal.print_result(asdict(result), lambda: terminal.print_status(status))
