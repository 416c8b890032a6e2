"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(readable=False, path_type=Path)  # enables shell completion; the library validates paths


class CommaSeparatedList(click.ParamType):
    """A list of values of `item_type`, separated by commas."""

    name = "list"

    def __init__(self, item_type: click.ParamType) -> None:
        self.item_type = item_type

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        items = [item.strip() for item in value.split(",") if item.strip()]
        if not items:
            self.fail("is empty", param, ctx)
        return tuple(self.item_type.convert(item, param, ctx) for item in items)


def make_list_option(name: str, item_type: click.ParamType, metavar: str, help: str) -> Decorator:
    """Return an option that takes a comma-separated list and may be repeated. Its value is one flat tuple."""

    def concatenate_lists(context: click.Context, parameter: click.Parameter, lists: Any) -> tuple[Any, ...]:
        return tuple(item for items in lists for item in items)

    return click.option(
        name, type=CommaSeparatedList(item_type), multiple=True, metavar=metavar, help=help, callback=concatenate_lists
    )


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options of `decorators`, in that order."""

    def add_options(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return add_options


def add_reading_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options of every command that reads clouds. `function` receives them as one argument, `reading`."""

    @click.option("--units", metavar="XY[,Z]", help="The inputs' units (m, ft, us-ft), overriding what they declare.")
    @click.option("--crs", metavar="CRS", help="The CRS of inputs that declare none, such as EPSG:6346+5703.")
    @click.option("--columns", metavar="NAMES", help="A table's columns, such as x,y,z,intensity,classification.")
    @click.option("--scratch", type=PATH, envvar="LIDARSEG_SCRATCH", help="The directory for temporary files.")
    @functools.wraps(function)
    def call_with_reading(
        units: str | None, crs: str | None, columns: str | None, scratch: Path | None, **arguments: Any
    ) -> Any:
        from lidarseg.io.reading import Reading

        return function(reading=Reading(units, columns, scratch, crs), **arguments)

    return call_with_reading


overwrite = click.option("--overwrite", is_flag=True, help="Replace existing outputs.")
device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:N or mps.")
classes = click.option("--classes", metavar="MAP", help="A preset (titan, asprs, basic) or a TOML class map.")
label_field = click.option("--label-field", metavar="FIELD", help="The field with the labels. Default: the class.")
profile = click.option("--profile", metavar="PROFILE", help="A delivery specification: usgs, or a TOML profile.")
model = click.option(
    "--model",
    type=PATH,
    help="A model file, or 'bundled'. Default: $LIDARSEG_MODEL, ./lidarseg-model.safetensors, bundled.",
)
independent = click.option("--independent", is_flag=True, help="Process each tile without context from its neighbors.")
resume = click.option("--resume", is_flag=True, help="Skip outputs that were made from the same inputs and options.")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Process the tiles on this Dask cluster.")
add_batch_options = combine_options(independent, resume, scheduler, overwrite)
