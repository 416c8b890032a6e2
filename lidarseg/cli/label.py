"""`lidarseg label`"""

from collections import Counter
from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options
from lidarseg.core.errors import UsageError

LAYER_OPTIONS = ("field", "class_code", "buffer", "lookup", "stratum")
SHARED_OPTIONS = ("field", "buffer")  # given once, these reach every layer that needs them
STRATA = ("terrain", "vegetation", "structure", "wire", "clutter", "elevated", "all")
OPTION_ORDER_KEY = "lidarseg.option_order"
MAX_LISTED_FEATURES = 100


class OrderedCommand(click.Command):
    """Records the order of the options, which binds each to a layer."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[OPTION_ORDER_KEY] = [parameter.name for parameter in parameters]
        return super().parse_args(ctx, args)


@click.command("label", cls=OrderedCommand)
@click.argument("inputs", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="A .las, .laz or .copc.laz file, a directory, or -.")
@click.option(
    "--layer",
    required=True,
    multiple=True,
    type=click.Path(readable=False),
    metavar="FILE[:NAME]",
    help="A vector or raster layer. Repeat it for several; later ones win.",
)
@click.option("--field", multiple=True, metavar="NAME", help="The attribute with class codes or names. Default: class.")
@click.option(
    "--class", "class_code", multiple=True, metavar="CODE", help="One class, by code or name, for all features."
)
@click.option("--buffer", multiple=True, type=float, metavar="METERS", help="Lines and points label this far.")
@click.option("--lookup", multiple=True, type=PATH, help="A CSV table with a layer's values and their classes.")
@click.option(
    "--stratum",
    multiple=True,
    type=click.Choice(STRATA, case_sensitive=False),
    help="Which points under a feature it labels. Default: those at its class's height.",
)
@options.classes
@options.device
@options.add_batch_options
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, layer: tuple[str, ...], **arguments: Any) -> int:
    """Set classes from polygons, lines, points or a raster.

    A feature labels only the points at its class's height, which the bundled model finds: a road labels the ground
    under a tree, and a footprint the roof. Other points get class 0.

    --field, --class, --buffer, --lookup and --stratum apply to the --layer before them, or, before the first --layer,
    to all layers.

    \b
    Examples:
      lidarseg label titan/ --layer samples.gpkg --classes titan -o labelled/
      lidarseg label tile.laz -o out.laz --layer roads.shp --class road --buffer 2 --layer footprints.gpkg --class 6
      lidarseg label tile.laz -o out.laz --layer landcover.tif --lookup legend.csv
    """
    from lidarseg.commands.label import label
    from lidarseg.labels.layers import LabelLayer

    option_values = {name: arguments.pop(name) for name in LAYER_OPTIONS}
    option_order = click.get_current_context().meta[OPTION_ORDER_KEY]
    defaults, *layer_options = _bind_layer_options(option_order, option_values, len(layer))
    layers = [LabelLayer(path, **own_options) for path, own_options in zip(layer, layer_options)]
    with terminal.show_progress("Labelling") as progress:
        summary = label(layer=layers, progress=progress, **defaults, **arguments)

    status = terminal.print_summary(summary, lambda details: f"{sum(details['classes'].values()):,} labelled")
    if not (terminal.as_json or terminal.quiet) and any(result.status == "done" for result in summary.files):
        _print_counts(terminal, summary.details)
    return status


def _bind_layer_options(order: list[str], values: dict[str, tuple], layer_count: int) -> list[dict[str, Any]]:
    """Return the options for all layers, followed by each layer's own."""
    bound: list[dict[str, Any]] = [{} for _ in range(layer_count + 1)]
    for name, given in values.items():
        positions = [order[:index].count("layer") for index, other in enumerate(order) if other == name]
        if len(given) == layer_count and len(set(positions)) == 1:  # as in --layer A --layer B --class 6 --class 11
            positions = list(range(1, layer_count + 1))
        if len(set(positions)) < len(positions):
            raise UsageError(f"--{name.removesuffix('_code')} is given twice for one --layer")
        for position, value in zip(positions, given):
            bound[position][name] = value
    for name in SHARED_OPTIONS:
        if len(values[name]) == 1:
            bound[0][name] = values[name][0]
    if layer_count > 1 and len(values["field"]) == 1 and "class_code" in bound[-1]:
        bound[-1].pop("field", None)  # so it was meant for the other layers
    return bound


def _print_counts(terminal: Terminal, details: dict[str, Any]) -> None:
    names, features = details["class_names"], details["features"]
    feature_counts = Counter(str(feature["class"]) for feature in features)
    class_rows = [(names[code], code, feature_counts[code], count) for code, count in details["classes"].items()]
    terminal.print_table(None, ("Class", "Code", "Features", "Points"), class_rows)
    feature_rows = [
        (feature["layer"], names[str(feature["class"])], str(feature["feature"]), feature["points"])
        for feature in features[:MAX_LISTED_FEATURES]
    ]
    terminal.print_table(None, ("Layer", "Class", "Feature", "Points"), feature_rows, text_column_count=2)
    if len(features) > MAX_LISTED_FEATURES:
        terminal.print_status(f"--json lists all {len(features):,} features.")
