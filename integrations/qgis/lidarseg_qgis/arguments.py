"""Conversion of parameter values to the argument list of a lidarseg command."""

from collections.abc import Mapping
from typing import Any

from .commands import CommandSpec, ParameterKind, ParameterSpec


def build_arguments(command: CommandSpec, values: Mapping[str, Any]) -> list[str]:
    """Return the arguments that follow the executable.

    `values` maps parameter names to a scalar, a list or None. Option values are joined to their flag with `=`, and
    positional values follow `--`, so that a value that starts with a dash is never parsed as an option.
    """
    options: list[str] = []
    positionals: list[str] = []
    for parameter in command.parameters:
        value = values.get(parameter.name)
        if value is None or value == "":
            continue
        items = value if isinstance(value, list) else [value]
        if parameter.flag is None:
            positionals.extend(map(str, items))
        elif parameter.kind is ParameterKind.FLAG:
            options.extend(_format_flag(parameter, bool(value)))
        elif value != parameter.default:
            options.extend(f"{parameter.flag}={item}" for item in items)
    return [command.name, "--json", *options, "--", *positionals]


def _format_flag(parameter: ParameterSpec, is_set: bool) -> list[str]:
    flag = parameter.flag if is_set else parameter.negative_flag
    return [flag] if flag and is_set != bool(parameter.default) else []
