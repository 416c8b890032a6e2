"""`lidarseg rasterize`"""

from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("rasterize")
@click.argument("product", type=click.Choice(["dtm", "dsm", "chm", "landcover", "bands"], case_sensitive=False))
@click.argument("inputs", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="One .tif for all inputs, or a directory for one each.")
@click.option("--resolution", default=1.0, show_default=True, metavar="METERS", help="The pixel size.")
@options.make_list_option("--terrain", click.INT, "CODES", "The terrain's classes. Default: the model's, or 2,9,11.")
@options.make_list_option("--classes", click.INT, "CODES", "The vegetation classes of a chm. Default: 3,4,5.")
@click.option("--preview", is_flag=True, help="Also write a PNG beside each raster.")
@options.add_batch_options
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> int:
    """Make a DTM, DSM, CHM or other GeoTIFF.

    \b
    dtm        The terrain, filled under buildings and water.
    dsm        The highest surface, without noise or wires.
    chm        The height of vegetation above the terrain.
    landcover  The class of the highest point.
    bands      The intensities of a fused cloud, and their normalized differences.

    \b
    Examples:
      lidarseg rasterize dtm classified.laz -o dtm.tif --preview
      lidarseg rasterize chm classified/ -o chm/ --resolution 0.5 --resume
    """
    from lidarseg.commands.rasterize import rasterize

    with terminal.show_progress("Rasterizing") as progress:
        summary = rasterize(progress=progress, **arguments)
    return terminal.print_summary(summary, _describe_raster)


def _describe_raster(details: dict[str, Any]) -> str:
    size = f"{details['width']:,} by {details['height']:,} pixels"
    return f"{size}; preview {details['preview']}" if details["preview"] else size
