"""The stage graph of a pipeline, built from its JSON by PDAL's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from lidarseg.core.errors import LidarsegError, attach_file_context
from lidarseg.io.formats import LAS_SUFFIXES
from lidarseg.io.pdal import infer_driver

LAS_DRIVERS = ("readers.las", "readers.copc", "writers.las", "writers.copc")
PIPE_NAMES = ("-", "stdin", "stdout")


class StageKind(StrEnum):
    """The first part of a stage's type."""

    READER = "readers"
    FILTER = "filters"
    WRITER = "writers"


@dataclass(eq=False)
class PipelineStage:
    """A reader, filter or writer.

    Attributes:
        type: Such as "filters.outlier". Empty if the file name determines it.
        options: Without `filename`, unless the stage is a filter.
        files: The file names of a reader or writer. Validation replaces a reader's local ones with `Path` objects.
    """

    kind: StageKind
    type: str
    tag: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    files: list[Any] = field(default_factory=list)
    inputs: list["PipelineStage"] = field(default_factory=list)

    @property
    def is_lidarseg_stage(self) -> bool:
        return ".lidarseg." in self.type

    @property
    def driver(self) -> str:
        """The type, inferred from the first file if it was left out."""
        return self.get_driver(self.files[0]) if self.files else self.type

    def get_driver(self, file_name: Any) -> str:
        """Return the type with which this stage reads or writes `file_name`. LAS needs no PDAL for that."""
        if self.type:
            return self.type
        name = str(file_name).lower()
        if name.endswith(".copc.laz"):
            return f"{self.kind}.copc"
        if name.endswith(LAS_SUFFIXES) or name in PIPE_NAMES:
            return f"{self.kind}.las"
        with attach_file_context(file_name):
            return infer_driver(name, self.kind)

    def __str__(self) -> str:
        name = self.type or self.kind.name.lower()
        return f"{name} ({self.tag})" if self.tag else name


def is_local_file(file_name: Any) -> bool:
    """Return False for a URL, a GDAL virtual path or a PDAL file specification object."""
    return isinstance(file_name, str | Path) and "://" not in str(file_name) and not str(file_name).startswith("/vsi")


def parse_stages(document: Any) -> list[PipelineStage]:
    """Build the graph. A stage's inputs are those that it names, or else the previous stage or run of readers."""
    entries = document.get("pipeline") if isinstance(document, dict) else document
    if not isinstance(entries, list | tuple) or not entries:
        raise LidarsegError("is not a pipeline: a list of stages, or an object that has one as 'pipeline'")
    stages: list[PipelineStage] = []
    stages_by_tag: dict[str, PipelineStage] = {}
    default_inputs: list[PipelineStage] = []
    for number, entry in enumerate(entries, 1):
        is_final = number == len(entries) and number > 1
        stage, input_tags = _parse_stage(entry, number, StageKind.WRITER if is_final else StageKind.READER)
        if stage.tag in stages_by_tag:
            raise LidarsegError(f"two stages have the tag '{stage.tag}'")
        for tag in input_tags:
            if tag not in stages_by_tag:
                raise LidarsegError(f"{stage}: no stage before it has the tag '{tag}'")
        if stage.kind is StageKind.READER:
            if input_tags:
                raise LidarsegError(f"{stage}: a reader takes no inputs")
            default_inputs = [*default_inputs, stage]
        else:
            stage.inputs = [stages_by_tag[tag] for tag in input_tags] or default_inputs
            default_inputs = [stage]
        stages.append(stage)
        if stage.tag:
            stages_by_tag[stage.tag] = stage
    return stages


def _parse_stage(entry: Any, number: int, default_kind: StageKind) -> tuple[PipelineStage, list[str]]:
    """Return the unconnected stage, and the tags of its inputs."""
    if not isinstance(entry, str | dict):
        raise LidarsegError(f"stage {number} must be a file name or an object")
    options = {"filename": entry} if isinstance(entry, str) else dict(entry)
    stage_type, tag = options.pop("type", None) or "", options.pop("tag", None) or ""
    inputs: Any = options.pop("inputs", None) or []
    input_tags = inputs if isinstance(inputs, list) else [inputs]
    if not all(isinstance(value, str) for value in (stage_type, tag, *input_tags)):
        raise LidarsegError(f"stage {number}: its type, tag and inputs must be strings")
    try:
        kind = StageKind(stage_type.partition(".")[0] or default_kind)
    except ValueError:
        raise LidarsegError(f"stage {number}: '{stage_type}' must begin with readers., filters. or writers.") from None
    stage = PipelineStage(kind, stage_type, tag, options)
    if kind is not StageKind.FILTER and (file_name := options.pop("filename", None)):
        if not isinstance(file_name, str | dict):
            raise LidarsegError(f"stage {number}: its filename must be a string")
        is_plain_specification = isinstance(file_name, dict) and set(file_name) == {"path"}
        stage.files = [file_name["path"] if is_plain_specification else file_name]  # type: ignore[index]
    return stage, input_tags


def find_terminal_stages(stages: Sequence[PipelineStage]) -> list[PipelineStage]:
    """Return the stages that are no other stage's input."""
    return [stage for stage in stages if not any(stage in other.inputs for other in stages)]


def resolve_sources(stages: Sequence[PipelineStage]) -> list[PipelineStage]:
    """Replace each writer among `stages` with the stages that supply its points, since it passes them on unchanged."""
    sources = []
    for stage in stages:
        sources += resolve_sources(stage.inputs) if stage.kind is StageKind.WRITER else [stage]
    return sources
