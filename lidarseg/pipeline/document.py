"""Locating and reading the JSON of a pipeline."""

import json
import os
import re
import sys
from importlib import resources
from pathlib import Path
from typing import Any

from lidarseg.core.errors import FileError, LidarsegError, attach_file_context, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.io.formats import PIPE_PATH

# PDAL allows comments. Strings are matched too, so that "//" inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r'(?P<string>"(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def list_shipped_pipelines() -> dict[str, Path]:
    """Return the file of each shipped pipeline by its name."""
    directory = Path(str(resources.files("lidarseg.pipelines") / "predict.json")).parent
    return {path.stem: path for path in sorted(directory.glob("*.json"))}


def locate_pipeline(pipeline: Source) -> Path:
    """Return `pipeline` if it is a file or `-`, and otherwise the file of the shipped pipeline with that name."""
    path = Path(pipeline)
    if path == PIPE_PATH or (path.exists() and not path.is_dir()):
        return path
    shipped = list_shipped_pipelines()
    name = str(pipeline).lower().removesuffix(".json").replace("normalise", "normalize")
    if name not in shipped:
        raise FileError(pipeline, f"is neither a file nor a shipped pipeline; {format_suggestion(name, shipped)}")
    return shipped[name]


def read_pipeline_document(path: Path) -> Any:
    """Return the parsed JSON of the file `path`, or of standard input for `-`."""
    with attach_file_context("standard input" if path == PIPE_PATH else path):
        content = sys.stdin.buffer.read() if path == PIPE_PATH else path.read_bytes()
        try:
            document = json.loads(_STRING_OR_COMMENT.sub(_remove_comment, content.decode("utf-8-sig")))
            _validate_strings(document)
        except UnicodeEncodeError:
            raise LidarsegError("has characters that this locale cannot put in a path; set LC_ALL=C.UTF-8") from None
        except UnicodeDecodeError:
            raise LidarsegError("is not UTF-8 text, as a pipeline must be; save it as UTF-8 JSON") from None
        except (ValueError, RecursionError) as error:
            raise LidarsegError(f"is not valid JSON: {error}") from None
    return document


def _remove_comment(match: re.Match[str]) -> str:
    """Keep a comment's line breaks, so that the line numbers in JSON errors remain correct."""
    return match["string"] or "\n" * match[0].count("\n")


def _validate_strings(document: Any) -> None:
    """Any string may become a path. Serializing also rejects NaN, which Python accepts and JSON does not."""
    serialized = os.fsencode(json.dumps(document, ensure_ascii=False, allow_nan=False))
    if b"\\u0000" in serialized.replace(b"\\\\", b""):
        raise LidarsegError("has a NUL character in a string")
