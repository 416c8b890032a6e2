"""`lidarseg vectorize`"""

from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("vectorize")
@click.argument("product", type=click.Choice(["buildings", "wires"], case_sensitive=False))
@click.argument("inputs", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A .gpkg or .geojson file.")
@click.option("--min-area", default=10.0, show_default=True, metavar="M2", help="The smallest building.")
@click.option(
    "--clearance",
    default=3.0,
    show_default=True,
    metavar="METERS",
    help="Vegetation this near a wire goes into the layer 'encroachments'.",
)
@click.option("--preview", is_flag=True, help="Also write a PNG beside the output: the outlines over the classes.")
@options.overwrite
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> None:
    """Extract building footprints or wires from classified clouds.

    All inputs go into one file, in their CRS. Buildings and spans are whole across tile edges.

    \b
    Examples:
      lidarseg vectorize buildings classified/ -o buildings.gpkg --preview
      lidarseg vectorize wires corridor/ -o wires.gpkg --clearance 5
    """
    from lidarseg.commands.vectorize import vectorize

    with terminal.show_progress("Vectorizing") as progress:
        result = vectorize(progress=progress, **arguments)

    def print_counts() -> None:
        counts = ", ".join(f"{name} {count:,}" for name, count in result["layers"].items())
        terminal.print_status(f"{', '.join(result['outputs'])}: {counts}")
        if result["preview"]:
            terminal.print_status(f"Preview: {result['preview']}")

    terminal.print_result(result, print_counts)
