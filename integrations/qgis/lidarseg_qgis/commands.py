"""The description of the lidarseg commands, which `build_plugin.py` generates from their click definitions."""

import json
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

MANIFEST_NAME = "commands.json"


class ParameterKind(Enum):
    """Selects the Processing parameter that represents a click parameter."""

    FLAG = "flag"
    INTEGER = "integer"
    NUMBER = "number"
    CHOICE = "choice"
    TEXT = "text"
    FILE = "file"
    DIRECTORY = "directory"
    POINT_CLOUDS = "point_clouds"
    MAP_LAYER = "map_layer"
    POINT_CLOUD_OUTPUT = "point_cloud_output"
    RASTER_OUTPUT = "raster_output"
    VECTOR_OUTPUT = "vector_output"
    MODEL_OUTPUT = "model_output"
    REPORT_OUTPUT = "report_output"


@dataclass(frozen=True)
class ParameterSpec:
    """One click argument or option."""

    name: str  # of the Processing parameter, such as MIN_CONFIDENCE
    kind: ParameterKind
    flag: str | None = None  # None for a positional argument
    negative_flag: str | None = None  # of an on/off pair
    help: str = ""
    default: Any = None
    choices: tuple[str, ...] = ()
    is_required: bool = False
    is_repeatable: bool = False  # text that takes one value on each line
    is_advanced: bool = False

    @property
    def label(self) -> str:
        """The caption in the algorithm's dialog."""
        return self.name.replace("_", " ").capitalize()


@dataclass(frozen=True)
class CommandSpec:
    """One click command."""

    name: str
    help: str
    parameters: tuple[ParameterSpec, ...]


@dataclass(frozen=True)
class ClassStyle:
    """The legend entry of a class code."""

    name: str
    color: str  # #rrggbb


@dataclass(frozen=True)
class Manifest:
    """Everything that the plugin knows about lidarseg."""

    commands: tuple[CommandSpec, ...]
    class_styles: dict[int, ClassStyle]  # for every code from 0 to 255


def read_manifest(path: Path) -> Manifest:
    """Read the JSON form of a `Manifest`."""
    document = json.loads(path.read_text(encoding="utf-8"))
    commands = tuple(
        CommandSpec(command["name"], command["help"], tuple(map(_parse_parameter, command["parameters"])))
        for command in document["commands"]
    )
    class_styles = {int(code): ClassStyle(**style) for code, style in document["class_styles"].items()}
    return Manifest(commands, class_styles)


def _parse_parameter(fields: dict[str, Any]) -> ParameterSpec:
    return ParameterSpec(**fields | {"kind": ParameterKind(fields["kind"]), "choices": tuple(fields["choices"])})
