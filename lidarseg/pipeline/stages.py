"""lidarseg's stage types. Each runs a command, and its options are that command's keyword-only parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from lidarseg.core.errors import LidarsegError, format_suggestion

FUSE, NORMALIZE, BLOCKS, PREDICT = (f"filters.lidarseg.{name}" for name in ("fuse", "normalize", "blocks", "predict"))
TERRAIN, CANOPY = "writers.lidarseg.terrain", "writers.lidarseg.canopy"
CHANNEL_TAGS = ("mir", "nir", "green")
# The pipeline sets these itself, or they would write files that it has not validated.
RESERVED_PARAMETERS = {
    *CHANNEL_TAGS,
    *("overwrite", "resume", "scheduler", "reading", "progress", "command"),
    *("report", "preview", "truth", "label_field"),
}
BOOLEAN_VALUES = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class StageDefinition:
    """A stage type.

    Attributes:
        command: The name of the function, and of its module in `lidarseg.commands`.
        product: The first argument of `rasterize` or `vectorize`.
        suffixes: Of a writer's output.
        excluded_parameters: Parameters of the command that do not apply to this stage.
    """

    command: str
    product: str = ""
    suffixes: tuple[str, ...] = ()
    excluded_parameters: tuple[str, ...] = ()


RASTER_SUFFIXES, VECTOR_SUFFIXES = (".tif", ".tiff"), (".gpkg", ".geojson")
STAGE_DEFINITIONS = {
    FUSE: StageDefinition("fuse"),
    NORMALIZE: StageDefinition("normalize"),
    BLOCKS: StageDefinition("blocks"),
    PREDICT: StageDefinition("predict", excluded_parameters=("classes",)),
    TERRAIN: StageDefinition("rasterize", "dtm", RASTER_SUFFIXES, ("classes",)),
    "writers.lidarseg.surface": StageDefinition("rasterize", "dsm", RASTER_SUFFIXES, ("classes",)),
    CANOPY: StageDefinition("rasterize", "chm", RASTER_SUFFIXES),
    "writers.lidarseg.landcover": StageDefinition("rasterize", "landcover", RASTER_SUFFIXES, ("classes", "terrain")),
    "writers.lidarseg.bands": StageDefinition("rasterize", "bands", RASTER_SUFFIXES, ("classes", "terrain")),
    "writers.lidarseg.buildings": StageDefinition("vectorize", "buildings", VECTOR_SUFFIXES, ("clearance",)),
    "writers.lidarseg.wires": StageDefinition("vectorize", "wires", VECTOR_SUFFIXES, ("min_area",)),
}


@dataclass(frozen=True)
class OptionType:
    """Converts the text of an option. `description` completes the phrase "it takes" in an error message."""

    description: str
    parse: Callable[[str], Any]


TEXT_OPTION = OptionType("text", str)
CHOICE_OPTION = OptionType("text", str.lower)
BOOLEAN_OPTION = OptionType("true or false", lambda text: BOOLEAN_VALUES[text.strip().lower()])
_OPTION_TYPES = {  # for a union, the first that matches applies
    str: TEXT_OPTION,
    Sequence[int]: OptionType("whole numbers", lambda text: [int(part) for part in text.split(",") if part.strip()]),
    bool: BOOLEAN_OPTION,
    float: OptionType("a number", float),
    int: OptionType("a whole number", int),
}


def get_stage_definition(stage_type: str) -> StageDefinition:
    """Return the definition of `stage_type`, or refuse an unknown type."""
    if stage_type not in STAGE_DEFINITIONS:
        raise LidarsegError(f"there is no stage {stage_type}; {format_suggestion(stage_type, STAGE_DEFINITIONS)}")
    return STAGE_DEFINITIONS[stage_type]


def load_stage_function(stage_type: str) -> Callable[..., Any]:
    """Import and return the command that `stage_type` runs."""
    command = get_stage_definition(stage_type).command
    return getattr(import_module(f"lidarseg.commands.{command}"), command)


@cache
def get_option_types(stage_type: str) -> dict[str, OptionType]:
    """Return the options of `stage_type` by their parameter names."""
    function = load_stage_function(stage_type)
    annotations = get_type_hints(function)
    excluded_names = RESERVED_PARAMETERS.union(get_stage_definition(stage_type).excluded_parameters)
    return {
        name: _select_option_type(annotations[name])
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in excluded_names
    }


def _select_option_type(annotation: Any) -> OptionType:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if any(get_origin(member) is Literal for member in members):
        return CHOICE_OPTION
    return next((option_type for member, option_type in _OPTION_TYPES.items() if member in members), TEXT_OPTION)


def normalize_option_name(key: str) -> str:
    """Return the parameter name for an option in any letter case, with dashes, or with "color" for `false_colour`."""
    return key.lower().replace("-", "_").replace("false_color", "false_colour")


def parse_stage_options(stage_type: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` as keyword arguments for the stage's command. As in PDAL, any value may be given as text."""
    option_types = get_option_types(stage_type)
    arguments = {}
    for key, value in options.items():
        name = normalize_option_name(key)
        if name not in option_types:
            raise LidarsegError(f"{stage_type} has no option '{key}'; {format_suggestion(name, option_types)}")
        if value is None:
            continue
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        try:
            arguments[name] = option_types[name].parse(text)
        except (ValueError, KeyError):
            expected = option_types[name].description
            raise LidarsegError(f"{stage_type}: {key} cannot be {value!r}; it takes {expected}") from None
    return arguments
