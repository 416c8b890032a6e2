"""Remove directories from paths in files that are made to be shared, since they disclose user and project names."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import PurePath, PureWindowsPath
from typing import Any

# The directory part of an absolute path without spaces, in running text. A URL's "://" does not match.
ABSOLUTE_DIRECTORY = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]*[/\\])+""")


def redact_path(path: str | os.PathLike[str]) -> str:
    """Return `path` unchanged if it is relative and stays below the working directory, and else its last component."""
    text = os.fspath(path)
    parsed = PureWindowsPath(text)  # accepts both separators
    is_outside = bool(parsed.root) or parsed.parts[:1] in (("..",), ("~",))
    return parsed.name if is_outside else text


def redact_paths(value: Any) -> Any:
    """Apply `redact_path` to every string and path in nested lists, tuples and mappings, keys included."""
    if isinstance(value, str | PurePath):
        return redact_path(value)
    if isinstance(value, Mapping):
        return {redact_paths(key): redact_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    return value


def redact_command(command_line: str) -> str:
    """Apply `redact_path` to each argument of a shell-quoted `command_line`, also in the form `--option=PATH`."""
    try:
        arguments = shlex.split(command_line)
    except ValueError:  # a Python caller's free text
        return redact_message(command_line)
    redacted = []
    for argument in arguments:
        option, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
        if argument.startswith("-o") and not separator:
            option, value = argument[:2], argument[2:]
        redacted.append(option + separator + redact_path(value))
    return command_line if redacted == arguments else shlex.join(redacted)


def redact_message(message: str, known_paths: Iterable[str | os.PathLike[str]] = ()) -> str:
    """Remove absolute directories from `message`. Only `known_paths` are recognized if they contain spaces."""
    for path in sorted((os.fspath(path) for path in known_paths), key=len, reverse=True):
        message = message.replace(path, redact_path(path))
    return ABSOLUTE_DIRECTORY.sub("", message)
