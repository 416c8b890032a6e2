"""`lidarseg blocks`"""

from dataclasses import asdict
from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("blocks")
@click.argument("input", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A .las, .laz, .copc.laz or .npy file, or -.")
@options.model
@click.option(
    "--method",
    type=click.Choice(["blocks", "fps-knn"], case_sensitive=False),
    default="blocks",
    help="The network's blocks (default), or the paper's samples: the nearest points of each FPS seed.",
)
@click.option("--points", type=int, help="Voxels in a block, or points in a sample. Default: the model's, or 4096.")
@options.overwrite
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> None:
    """Write the network's blocks, or FPS-kNN samples.

    LAS and LAZ keep every field and add `block` and `core`. A .npy file has the shape [blocks, points, columns].

    \b
    Examples:
      lidarseg blocks tile.laz -o blocks.laz
      lidarseg blocks area01.laz -o area01.npy --method fps-knn
    """
    from lidarseg.commands.blocks import blocks

    with terminal.show_progress("Sampling") as progress:
        result = blocks(progress=progress, **arguments)
    status = f"{result.output}: {result.blocks:,} blocks, {result.points:,} points"
    if result.columns:
        status += f"; columns {','.join(result.columns)}"
    terminal.print_result(asdict(result), lambda: terminal.print_status(status))
