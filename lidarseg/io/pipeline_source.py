"""The interface through which a PDAL pipeline serves as an input cloud.

Pipelines run lidarseg's commands, so `io` cannot import them. `lidarseg/__init__.py` registers the converter instead.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class PipelineConverter(Protocol):
    """Runs the readers and filters of a pipeline file."""

    def convert_to_las(self, path: Path, destination: Path) -> None:
        """Write the points that reach the end of the pipeline at `path` to the LAS file `destination`."""

    def list_inputs(self, path: Path) -> list[Path]:
        """Return the local files that the pipeline at `path` reads."""


_load_converter: Callable[[], PipelineConverter]


def register_pipeline_converter(load: Callable[[], PipelineConverter]) -> None:
    """Set the function that imports the converter. It is called only when an input is a pipeline."""
    global _load_converter
    _load_converter = load


def load_pipeline_converter() -> PipelineConverter:
    """Return the registered converter."""
    return _load_converter()
