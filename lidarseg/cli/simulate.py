"""`lidarseg simulate`"""

from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("simulate")
@click.option("-o", "--output", required=True, type=PATH, help="The directory to write to.")
@click.option("--areas", default=13, show_default=True, help="The number of areas.")
@click.option("--size", default=150.0, show_default=True, help="The side of an area, in meters.")
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same survey.")
@click.option(
    "--scanner",
    type=click.Choice(["titan", "single"], case_sensitive=False),
    default="titan",
    show_default=True,
    help="'single' writes one file for each area, with ASPRS classes, in widely varied landscapes and densities.",
)
@click.option(
    "--layers",
    type=PATH,
    metavar="DIR",
    help="Also write samples.gpkg, footprints.gpkg, centerlines.gpkg and landcover.tif there, for 'label'.",
)
@click.option("--samples", default=45, show_default=True, help="The number of 4 m squares in samples.gpkg.")
@options.overwrite
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> None:
    """Write a labeled, simulated survey.

    The Titan survey has the files area01_c1.laz to area13_c3.laz, with the classes Road 11, Building 6, Grass 3,
    Tree 5, Soil 2 and Powerline 14.

    \b
    Example:
      lidarseg simulate -o raw/ --areas 5 --size 100 --layers layers/
    """
    from lidarseg.commands.simulate import simulate

    with terminal.show_progress("Simulating") as progress:
        point_counts = simulate(progress=progress, **arguments)
    line = f"{arguments['output']}: {len(point_counts)} files, {sum(point_counts.values()):,} simulated points"
    data = {"files": [{"output": path, "points": points} for path, points in point_counts.items()]}
    terminal.print_result(data, lambda: terminal.print_status(line))
