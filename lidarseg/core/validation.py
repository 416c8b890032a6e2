"""Type-checked dataclasses from TOML and JSON tables: settings, class maps, profiles and model metadata."""

import dataclasses
import math
import tomllib
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from lidarseg.core.errors import FileError, LidarsegError, attach_file_context, format_suggestion

T = TypeVar("T")

MAX_INTEGER = 2**63
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a UTF-8 TOML file, with or without a byte order mark."""
    with attach_file_context(path):
        try:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise FileError(path, "is not UTF-8 text, as TOML must be; save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise FileError(path, f"is not valid TOML: {error}") from None


def require_condition(condition: bool, message: str) -> None:
    """Raise a `LidarsegError` with `message` unless `condition` is true."""
    if not condition:
        raise LidarsegError(message)


def build_dataclass(dataclass_type: type[T], table: Any, key_path: str = "", defaults: T | None = None) -> T:
    """Build a dataclass from a table, checking each value against its field's annotation.

    Args:
        dataclass_type: The class to build. Fields that are dataclasses are built recursively.
        table: The parsed table. Keys match in any letter case, and with hyphens for underscores.
        key_path: The dotted path of `table` in its document, for error messages.
        defaults: An instance that supplies omitted keys, in place of the fields' default values.
    """
    if not isinstance(table, dict):
        raise LidarsegError(f"'{key_path or dataclass_type.__name__.lower()}' must be a table of keys and values")
    location = f" in {key_path}" if key_path else ""
    annotations = get_type_hints(dataclass_type)
    values = {name: getattr(defaults, name) for name in annotations} if defaults else {}
    given_names = set()
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        require_condition(name not in given_names, f"the key '{name}' is given twice{location}")
        given_names.add(name)
        if name not in annotations:
            raise LidarsegError(f"unknown key '{key}'{location}; {format_suggestion(name, annotations)}")
        values[name] = _convert_value(annotations[name], value, f"{key_path}.{name}".lstrip("."))
    for field in dataclasses.fields(dataclass_type):  # type: ignore[arg-type]
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require_condition(has_default or field.name in values, f"the key '{field.name}' is missing{location}")
    return dataclass_type(**values)


def _convert_value(annotation: Any, value: Any, key_path: str) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any or (value is None and type(None) in arguments):
        return value
    if origin is UnionType:
        return _convert_value(arguments[0], value, key_path)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return build_dataclass(annotation, value, key_path)
    if origin is Literal:
        word = str(value).lower()
        require_condition(word in arguments, f"'{key_path}' cannot be '{value}'; {format_suggestion(word, arguments)}")
        return word
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [value]
        return origin(_convert_value(arguments[0], item, key_path) for item in items)
    if origin is dict:
        require_condition(isinstance(value, dict), f"'{key_path}' must be a table of keys and values")
        return {key: _convert_value(arguments[1], item, f"{key_path}.{key}") for key, item in value.items()}
    return _convert_scalar(annotation, value, key_path)


def _convert_scalar(scalar_type: type, value: Any, key_path: str) -> Any:
    """Integers and floats convert to each other where no digits are lost. Booleans are not numbers."""
    is_number = type(value) in (int, float) and abs(value) < MAX_INTEGER
    if scalar_type in (int, float) and is_number and scalar_type(value) == value:
        return scalar_type(value)
    is_finite = not isinstance(value, float) or math.isfinite(value)
    is_valid = type(value) is scalar_type and is_finite
    require_condition(is_valid, f"'{key_path}' must be {_TYPE_DESCRIPTIONS[scalar_type]}, not {value!r}")
    return value
