"""`lidarseg info`"""

from typing import Any

import click

from lidarseg.cli import options
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options

MAX_LISTED_TRAINING_FILES = 5


@click.command("info")
@click.argument("paths", nargs=-1, required=True, type=PATH)
@options.model
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> int:
    """Describe a cloud, a directory or a model.

    For a cloud, it also says whether the model can run on it.

    \b
    Examples:
      lidarseg info tile.laz
      lidarseg info tiles/ --model mine.safetensors --json
      lidarseg info bundled
    """
    from lidarseg.commands.info import info

    with terminal.show_progress("Reading") as progress:
        description = info(progress=progress, **arguments)
    print_description = {"model": _print_model, "cloud": _print_cloud, "clouds": _print_clouds}[description["kind"]]
    terminal.print_result(description, lambda: print_description(terminal, description))
    return 1 if description.get("failed") else 0


def _print_properties(title: str, properties: dict[str, Any]) -> None:
    click.echo("\n".join([title, *(f"  {name:<12}{value}" for name, value in properties.items() if value), ""]))


def _print_class_counts(terminal: Terminal, description: dict[str, Any]) -> None:
    total = description["points"]
    rows = ([row["code"], row["name"], row["points"], row["points"] / total] for row in description["classes"])
    terminal.print_table(None, ["Code", "Class", "Points", "%"], rows, text_column_count=2)


def _print_cloud(terminal: Terminal, cloud: dict[str, Any]) -> None:
    units, model = cloud["metres_per_unit"], cloud["model"]
    horizontal_unit = f"{units['horizontal']:.7g} m" if units["horizontal"] else "degrees"
    properties = {
        "Points": f"{cloud['points']:,}" + (f", {cloud['density']:.3g} per m²" if cloud["density"] else ""),
        "Format": f"LAS {cloud['version']}, point format {cloud['point_format']}",
        "CRS": cloud["crs"] or "none",
        "Units": f"XY {horizontal_unit}, Z {units['vertical']:.7g} m" + (" (assumed)" if units["assumed"] else ""),
        "Bounds": " to ".join(str(tuple(corner)) for corner in cloud["bounds"] or ()),
        "Fields": ", ".join(cloud["fields"]),
        "Coverage": ", ".join(f"{name} {fraction:.1%}" for name, fraction in cloud["coverage"].items()),
        "Model": model["name"] + (" can run on it" if model["can_run"] else f" cannot run on it: {model['reason']}"),
    }
    _print_properties(cloud["file"], properties)
    _print_class_counts(terminal, cloud)


def _print_clouds(terminal: Terminal, description: dict[str, Any]) -> None:
    header = ["File", "CRS", f"Model {description['model']}", "Points", "Per m²"]
    rows = (
        [
            cloud["file"],
            cloud["crs"] or "none",
            "can run" if cloud["model"]["can_run"] else cloud["model"]["reason"],
            cloud["points"],
            f"{cloud['density']:.3g}",
        ]
        for cloud in description["files"]
    )
    terminal.print_table(None, header, rows, text_column_count=3)
    _print_class_counts(terminal, description)
    click.echo(f"{len(description['files'])} files, {description['points']:,} points")


def _print_model(terminal: Terminal, model: dict[str, Any]) -> None:
    architecture, file_names = model["architecture"], model["trained_on"]
    training_files = ", ".join(file_names[:MAX_LISTED_TRAINING_FILES])
    if len(file_names) > MAX_LISTED_TRAINING_FILES:
        training_files += f" and {len(file_names) - MAX_LISTED_TRAINING_FILES} more"
    properties = {
        "Network": f"{architecture['name']}, {model['parameters']:,} parameters, voxels of {architecture['voxel']:g} m",
        "Inputs": ", ".join(model["inputs"]),
        "Trained on": training_files,
        "Format": model["format"],
    }
    _print_properties(model["file"], properties)
    rows = (
        [row["code"], row["name"], "yes" if row["terrain"] else "", row["validation_iou"]] for row in model["classes"]
    )
    terminal.print_table(None, ["Code", "Class", "Terrain", "Validation IoU %"], rows, text_column_count=3)
