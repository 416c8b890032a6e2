"""`lidarseg fuse`"""

import math
from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options


@click.command("fuse")
@click.argument("inputs", nargs=-1, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A .las, .laz or .copc.laz file, a directory, or -.")
@click.option("--mir", multiple=True, type=PATH, help="Channel 1 (1550 nm). Repeat it for each flight line.")
@click.option("--nir", multiple=True, type=PATH, help="Channel 2 (1064 nm).")
@click.option("--green", multiple=True, type=PATH, help="Channel 3 (532 nm).")
@click.option("--channel-from", metavar="FIELD", help="The field that numbers the channels of a merged file.")
@options.make_list_option(
    "--channel-values", click.INT, "A,B,C", "The numbers of MIR, NIR and Green in it, if not 1,2,3."
)
@click.option("--radius", default=1.0, show_default=True, help="How far to look for other channels, in meters.")
@click.option(
    "--method",
    type=click.Choice(["idw", "nearest", "median"], case_sensitive=False),
    default="idw",
    show_default=True,
    help="How the five nearest points become one value.",
)
@click.option(
    "--align/--no-align", default=True, help="Measure and allow for offsets between channels and flight lines."
)
@click.option("--max-offset", default=3.0, show_default=True, help="Refuse a larger offset, in meters.")
@click.option("--level-intensity", is_flag=True, help="Equalize the intensities of overlapping flight lines.")
@click.option("--flying-height", type=float, help="Correct for range: the scanner's Z, in meters.")
@click.option("--trajectory", type=PATH, help="Correct for range: a table of time, x, y, z.")
@click.option("--reference-range", type=float, help="The range to correct to, in meters. Default: the median.")
@click.option("--false-colour", "--false-color", is_flag=True, help="Also write MIR, NIR and Green into RGB.")
@options.add_batch_options
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> int:
    """Fuse the channels of a multispectral scan.

    Every point of every channel is kept, and gets an intensity in each band.

    \b
    Examples:
      lidarseg fuse c1.laz c2.laz c3.laz -o fused.laz
      lidarseg fuse --nir c2.laz --green c3.laz -o fused.laz
      lidarseg fuse merged.laz --channel-from user_data -o fused.laz
      lidarseg fuse raw/ -o titan/
    """
    from lidarseg.commands.fuse import fuse

    with terminal.show_progress("Fusing") as progress:
        summary = fuse(progress=progress, **arguments)
    return terminal.print_summary(summary, _describe_output)


def _describe_output(details: dict[str, Any]) -> str:
    from lidarseg.fusion.channel_names import CHANNEL_LABELS

    labels = {label.lower(): label for label in CHANNEL_LABELS.values()}
    coverages = [f"{labels[name]} {channel['coverage']:.1%}" for name, channel in details["channels"].items()]
    parts = [f"coverage {', '.join(coverages)}"]
    offsets = [math.hypot(*strip["offset_m"]) for strip in details["strips"] if strip["offset_m"]]
    parts.append(f"offsets up to {max(offsets):.2f} m" if offsets else "offsets not measured")
    gains = [strip["gain"] for strip in details["strips"]]
    if any(gain != 1 for gain in gains):
        parts.append(f"flight line gains {min(gains):.2f} to {max(gains):.2f}")
    if details["unknown_channel"]:
        parts.append(f"{details['unknown_channel']:,} points of no known channel were kept")
    return "; ".join(parts)
