"""Package the QGIS plugin as a zip, with the command descriptions generated from lidarseg's click commands.

Usage: python build_plugin.py OUTPUT.zip
"""

import inspect
import json
import re
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from lidarseg_qgis.commands import MANIFEST_NAME, ClassStyle, CommandSpec, Manifest, ParameterKind, ParameterSpec

from lidarseg import __version__
from lidarseg.cli.main import lidarseg as command_group
from lidarseg.cli.options import CommaSeparatedList
from lidarseg.schema.class_colors import assign_class_colors
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import CLASS_CODE_COUNT

PACKAGE_DIRECTORY = Path(__file__).with_name("lidarseg_qgis")
LICENSE_PATH = Path(__file__).parents[2] / "LICENSE"
METADATA = f"""[general]
name=lidarseg
description=Fuse, classify, rasterize, vectorize and audit airborne LiDAR
about=Processing algorithms that run the lidarseg executable, which is installed separately.
version={__version__}
qgisMinimumVersion=3.40
author=The lidarseg project
category=Analysis
hasProcessingProvider=yes
"""

# The commands that the plugin offers, and what each one's --output is.
OUTPUT_KINDS = {
    "fuse": ParameterKind.POINT_CLOUD_OUTPUT,
    "label": ParameterKind.POINT_CLOUD_OUTPUT,
    "train": ParameterKind.MODEL_OUTPUT,
    "predict": ParameterKind.POINT_CLOUD_OUTPUT,
    "rasterize": ParameterKind.RASTER_OUTPUT,
    "vectorize": ParameterKind.VECTOR_OUTPUT,
    "audit": None,
}
# click does not record what a path contains. Any other path is a file.
PATH_KINDS = {
    **dict.fromkeys(("INPUTS", "DATA", "TRUTH", "MIR", "NIR", "GREEN"), ParameterKind.POINT_CLOUDS),
    **dict.fromkeys(("FROM", "CLASSES", "MODEL", "PROFILE"), ParameterKind.FILE),
    "LAYER": ParameterKind.MAP_LAYER,
    "REPORT": ParameterKind.REPORT_OUTPUT,
    "SCRATCH": ParameterKind.DIRECTORY,
}
TERMINAL_PARAMETERS = {"JSON", "QUIET"}  # the plugin controls the executable's stdout and stderr
ADVANCED_PARAMETERS = {"COLUMNS", "DEVICE", "INDEPENDENT", "PRECISION", "RESUME", "SCHEDULER", "SCRATCH", "UNITS"}
PER_LAYER_PARAMETERS = {"FIELD", "CLASS"}  # repeated for each --layer, and the plugin passes one layer


def describe_command(name: str) -> CommandSpec:
    """Describe the click command `name`. Its help omits the shell examples."""
    context = click.Context(command_group)
    command = command_group.get_command(context, name)
    assert command is not None
    specs = [describe_parameter(parameter, OUTPUT_KINDS[name]) for parameter in command.params]
    help_text = _format_help(command.help or "")
    return CommandSpec(name, help_text, tuple(spec for spec in specs if spec.name not in TERMINAL_PARAMETERS))


def _format_help(docstring: str) -> str:
    """Return one line for each paragraph. As in click, a paragraph that starts with \\b keeps its line breaks."""
    lines = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if not paragraph.startswith("\b"):
            lines.append(paragraph)
        elif "Examples:" not in paragraph:
            lines += [re.sub(r" {2,}", ": ", line.strip()) for line in paragraph.splitlines()[1:]]
    return "\n".join(" ".join(line.split()) for line in lines)


def describe_parameter(parameter: click.Parameter, output_kind: ParameterKind | None) -> ParameterSpec:
    """Describe a click parameter. It is named after its first long flag: `--min-confidence` is MIN_CONFIDENCE."""
    details = parameter.to_info_dict()
    flag = next((flag for flag in parameter.opts if flag.startswith("--")), None)
    name = (flag or details["name"]).removeprefix("--").replace("-", "_").upper()
    is_list = isinstance(parameter.type, CommaSeparatedList)
    kind = ParameterKind.TEXT if is_list else PATH_KINDS.get(name) or _get_value_kind(parameter)
    if name == "OUTPUT" and output_kind:
        kind = output_kind
    is_single = is_list or name in PER_LAYER_PARAMETERS
    default = details["default"]
    return ParameterSpec(
        name,
        kind,
        flag,
        negative_flag=next(iter(parameter.secondary_opts), None),
        help=details.get("help") or "",
        default=default if name != "OUTPUT" and isinstance(default, bool | int | float | str) else None,
        choices=tuple(map(str, details["type"].get("choices", ()))),
        is_required=parameter.required,
        is_repeatable=parameter.multiple and kind is ParameterKind.TEXT and not is_single,
        is_advanced=name in ADVANCED_PARAMETERS,
    )


def _get_value_kind(parameter: click.Parameter) -> ParameterKind:
    if isinstance(parameter.type, click.Choice):
        return ParameterKind.CHOICE
    kinds_by_type = {
        click.types.BoolParamType: ParameterKind.FLAG,
        click.types.IntParamType: ParameterKind.INTEGER,
        click.types.FloatParamType: ParameterKind.NUMBER,
        click.Path: ParameterKind.FILE,
    }
    matches = (kind for click_type, kind in kinds_by_type.items() if isinstance(parameter.type, click_type))
    return next(matches, ParameterKind.TEXT)


def build_manifest() -> Manifest:
    """Describe the offered commands and the class colors of the installed lidarseg."""
    colors = assign_class_colors(range(CLASS_CODE_COUNT))
    class_styles = {
        code: ClassStyle(ClassDefinition.from_standard_code(code).name, color) for code, color in colors.items()
    }
    return Manifest(tuple(map(describe_command, OUTPUT_KINDS)), class_styles)


def build_plugin(output_path: Path) -> None:
    """Write the zip that QGIS's "Install from ZIP" takes."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    root = PACKAGE_DIRECTORY.name
    with zipfile.ZipFile(output_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in [*sorted(PACKAGE_DIRECTORY.glob("*.py")), LICENSE_PATH]:
            archive.write(path, f"{root}/{path.name}")
        archive.writestr(f"{root}/metadata.txt", METADATA)
        archive.writestr(f"{root}/{MANIFEST_NAME}", json.dumps(asdict(build_manifest()), default=_encode_kind))


def _encode_kind(kind: ParameterKind) -> Any:
    return kind.value


if __name__ == "__main__":
    build_plugin(Path(sys.argv[1]))
