"""The changes that a command line makes to a pipeline: its input and output files, and its stages' options."""

from collections.abc import Mapping, Sequence
from typing import Any

from lidarseg.core.errors import UsageError, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.pipeline.graph import LAS_DRIVERS, PipelineStage, StageKind, find_terminal_stages
from lidarseg.pipeline.stages import get_option_types, normalize_option_name

TAG_PREFIX = "stage."


def assign_files(stages: list[PipelineStage], inputs: Sequence[Source], output: Source | None) -> list[PipelineStage]:
    """Give `inputs` to the readers in order, or all to the only reader, and `output` to the last stage.

    Returns the stages, with a reader or a writer added if the pipeline lacks it.
    """
    if inputs:
        readers = [stage for stage in stages if stage.kind is StageKind.READER]
        if not readers:
            readers = [PipelineStage(StageKind.READER, "")]
            stages[0].inputs = readers
            stages = [*readers, *stages]
        if len(readers) not in (1, len(inputs)):
            names = ", ".join(reader.tag or str(reader) for reader in readers)
            raise UsageError(f"this pipeline takes {len(readers)} inputs ({names}), not {len(inputs)}")
        for index, reader in enumerate(readers):
            _set_files(reader, inputs if len(readers) == 1 else [inputs[index]])
    if output is not None:
        if stages[-1].kind is not StageKind.WRITER:
            stages = [*stages, PipelineStage(StageKind.WRITER, "", inputs=find_terminal_stages(stages))]
        _set_files(stages[-1], [output])
    return stages


def _set_files(stage: PipelineStage, files: Sequence[Source]) -> None:
    """A stage that was written for LAS takes any format."""
    stage.files = [str(file) for file in files]
    if stage.type in LAS_DRIVERS:
        stage.type = ""


def apply_overrides(stages: Sequence[PipelineStage], overrides: Mapping[str, Any]) -> None:
    """Set options. A key is OPTION, for every lidarseg stage that has it; TYPE.OPTION; or stage.TAG.OPTION.

    Later forms in this list take precedence. Keys select stages before any `filename` changes their drivers.
    """
    changes = []
    for key in sorted(overrides, key=lambda key: ("." in key, key.startswith(TAG_PREFIX))):
        selector, _, option = key.rpartition(".")
        selected = _select_stages(stages, selector, key) if selector else _select_stages_with_option(stages, option)
        changes += [(stage, option, overrides[key]) for stage in selected]
    for stage, option, value in changes:
        if option == "filename" and stage.kind is not StageKind.FILTER:
            stage.files = [str(name) for name in (value if isinstance(value, list) else [value])]
        else:
            stage.options[option] = value


def _select_stages_with_option(stages: Sequence[PipelineStage], option: str) -> list[PipelineStage]:
    name = normalize_option_name(option)
    selected = [stage for stage in stages if stage.is_lidarseg_stage and name in get_option_types(stage.type)]
    if not selected:
        raise UsageError(f"--{option}: no lidarseg stage of the pipeline has this option")
    return selected


def _select_stages(stages: Sequence[PipelineStage], selector: str, key: str) -> list[PipelineStage]:
    selectors_by_stage = {stage: _list_selectors(stage, selector) for stage in stages}
    selected = [stage for stage, selectors in selectors_by_stage.items() if selector in selectors]
    if not selected:
        known_selectors = dict.fromkeys(name for selectors in selectors_by_stage.values() for name in selectors)
        suggestion = f"; {format_suggestion(selector, known_selectors)}" if known_selectors else ""
        raise UsageError(f"--{key}: the pipeline has no {selector}{suggestion}")
    return selected


def _list_selectors(stage: PipelineStage, requested_selector: str) -> list[str]:
    """Return the selectors that match `stage`. Inferring a driver may need PDAL, so it is done only if it can match."""
    selectors = [stage.type] if stage.type else []
    if not stage.type and requested_selector.startswith(stage.kind):
        if stage.driver:
            selectors.append(stage.driver)
        if stage.driver in (*LAS_DRIVERS, ""):
            selectors.append(f"{stage.kind}.las")
    if stage.tag:
        selectors.append(TAG_PREFIX + stage.tag)
    return selectors
