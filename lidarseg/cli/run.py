"""`lidarseg run`"""

import re
from pathlib import Path
from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.terminal import Terminal, add_terminal_options
from lidarseg.core.errors import UsageError

LONG_OPTION = re.compile(r"--(?P<key>[\w.-]+)(?:=(?P<value>.*))?", re.DOTALL)
PDAL_OVERRIDE_KEY = re.compile(r"(readers|filters|writers|stage)\.[\w.]+\.[\w-]+")


class _OverridingCommand(click.Command):
    """Separates stage options from the command's own, since their names depend on the pipeline."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own_flags = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        values_by_key: dict[str, list[Any]] = {}
        remaining_arguments, own_arguments = iter(args), []
        for argument in remaining_arguments:
            match = LONG_OPTION.fullmatch(argument)
            if argument == "--":
                own_arguments += [argument, *remaining_arguments]
            elif not match or f"--{match['key']}" in own_flags or (is_flag := _is_stage_flag(match["key"])) is None:
                own_arguments.append(argument)
            else:
                value = match["value"]
                if value is None:
                    value = "true" if is_flag else next(remaining_arguments, None)
                if value is None and not ctx.resilient_parsing:
                    raise UsageError(f"--{match['key']} needs a value")
                values_by_key.setdefault(match["key"], []).append(value)
        unparsed_arguments = super().parse_args(ctx, own_arguments)
        ctx.params["overrides"] = {
            key: values[0] if len(values) == 1 else values for key, values in values_by_key.items()
        }
        return unparsed_arguments


def _is_stage_flag(key: str) -> bool | None:
    """Return whether the stage option `--key` takes no value, or None if no stage has it."""
    if PDAL_OVERRIDE_KEY.fullmatch(key):
        return False
    from lidarseg.pipeline.stages import BOOLEAN_OPTION, STAGE_DEFINITIONS, get_option_types, normalize_option_name

    for stage_type in STAGE_DEFINITIONS:
        if option_type := get_option_types(stage_type).get(normalize_option_name(key)):
            return option_type is BOOLEAN_OPTION
    return None


def _complete_pipeline(ctx: click.Context, param: click.Parameter, prefix: str) -> list[Any]:
    """Shells offer either words or files, so files are offered once no shipped name matches."""
    from click.shell_completion import CompletionItem

    from lidarseg.pipeline.document import list_shipped_pipelines

    names = [name for name in list_shipped_pipelines() if name.startswith(prefix)]
    return names or [CompletionItem(prefix, type="file")]


@click.command(
    "run", cls=_OverridingCommand, options_metavar="[OPTIONS] [--TYPE.OPTION=VALUE | --stage.TAG.OPTION=VALUE]..."
)
@click.argument("pipeline", shell_complete=_complete_pipeline)
@click.argument("inputs", nargs=-1, type=click.Path(readable=False))
@click.option("-o", "--output", type=click.Path(readable=False), help="The file of the last writer, or -.")
@click.option("--show", is_flag=True, help="Print the pipeline's JSON, as a template for your own, and run nothing.")
@options.overwrite
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, show: bool, overwrite: bool, reading: Any, **arguments: Any) -> None:
    """Run a PDAL pipeline that may include lidarseg's stages.

    They are filters.lidarseg.fuse, .normalize, .blocks and .predict, and writers.lidarseg.terrain, .surface,
    .canopy, .landcover, .bands, .buildings and .wires. Their options can also be given as in their commands, such as
    --model or --resolution. INPUTS go to the pipeline's readers in order.

    PIPELINE is a JSON file, - or one of these: reproject, denoise, fuse, normalize, blocks, predict, titan (from three
    raw channels to a classified cloud), terrain, canopy, landcover.

    \b
    Examples:
      lidarseg run mine.json --filters.lidarseg.predict.model=bundled
      lidarseg run reproject tile.laz -o utm.laz --stage.reproject.out_srs=EPSG:32617
      lidarseg run titan c1.laz c2.laz c3.laz -o classified.copc.laz --model titan.safetensors
      lidarseg run terrain classified.laz -o dtm.tif --resolution 0.5
    """
    from lidarseg.pipeline.document import locate_pipeline

    if show:
        click.echo(locate_pipeline(arguments["pipeline"]).read_bytes(), nl=False)
        return
    from lidarseg.pipeline.run import Pipeline

    pipeline = Pipeline(**arguments)
    if Path("-") in pipeline.output_paths:
        terminal.start_piping()
    with terminal.show_progress("Running") as progress:
        result = pipeline.run_writers(overwrite, reading, progress)

    def print_files() -> None:
        for file in result["files"]:
            status = "written" if file["points"] is None else f"{file['points']:,} points"
            terminal.print_status(f"{file['output']}: {status}")

    terminal.print_result(result, print_files)
