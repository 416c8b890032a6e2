"""The exceptions that users see. Each message is one line: the file, the cause and what to do next."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class LidarsegError(Exception):
    """The base class of all errors of this package. The command exits with status 1."""


class UsageError(LidarsegError):
    """An invalid argument or combination of arguments. The command exits with status 2."""


class FileError(LidarsegError):
    """An error that concerns one file, so a batch can continue with the other files."""

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(str(file), cause)
        self.file = str(file)
        self.cause = cause

    def __str__(self) -> str:
        # `cause` may quote a corrupt file, whose control characters would break the line or reach the terminal.
        return _CONTROL_CHARACTERS.sub(" ", f"{self.file}: {self.cause}")


@contextmanager
def attach_file_context(file: object) -> Iterator[None]:
    """Convert a `LidarsegError` or `OSError` that names no file into a `FileError` for `file`."""
    try:
        yield
    except (FileError, UsageError, BrokenPipeError):
        raise
    except LidarsegError as error:
        raise FileError(file, str(error)) from error
    except OSError as error:
        raise FileError(file, error.strerror or str(error)) from error


def format_suggestion(word: str, known_words: Iterable[str]) -> str:
    """Return the end of a message about an unknown `word`: the closest of `known_words`, or else all of them."""
    spellings = {known.lower(): known for known in known_words}
    matches = get_close_matches(word.lower(), spellings, n=1)
    if matches:
        return f"did you mean '{spellings[matches[0]]}'?"
    return f"choose from {', '.join(spellings.values())}"
