"""The training driver for surveys and objects: output checks, resuming, the time budget and the run's record."""

import json
import time
from collections.abc import Callable, Collection, Set
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lidarseg.core.errors import attach_file_context
from lidarseg.core.progress import ProgressCallback, logger
from lidarseg.core.redaction import redact_paths
from lidarseg.core.version import __version__
from lidarseg.inference.device import Device
from lidarseg.io.atomic import write_atomic_output
from lidarseg.io.outputs import validate_output_path
from lidarseg.training.checkpoint import Checkpoint, RunIdentity, find_checkpoint, get_checkpoint_path, save_checkpoint
from lidarseg.training.loop import TrainingState, TrainingTask, fit_network, get_rank, select_training_device
from lidarseg.training.settings import TrainingSettings

Settings = TypeVar("Settings", bound=TrainingSettings)

FINALIZATION_SECONDS = 2.0  # of a time budget, reserved for the last validation, saving and the report
MAX_TEST_BUDGET_FRACTION = 0.25
RECORD_MARKER = b'"val_score"'  # a key in every record of a training run


@dataclass(frozen=True)
class TrainingResult:
    """The field names are the keys of `--json` and of the record beside the model."""

    model: Path
    settings: dict[str, Any]
    history: list[dict[str, Any]]  # one row for each epoch
    validation: dict[str, Any]  # the scores of the saved weights
    test: dict[str, Any] | None = None
    report: Path | None = None  # the HTML page
    validation_before: dict[str, Any] | None = None  # the starting model's scores on the same validation points


@dataclass(frozen=True)
class TrainingPlan:
    """What a run trains."""

    identity: RunIdentity
    task: TrainingTask
    build_network: Callable[[], nn.Module]  # returns the network with its initial weights
    required_scores: Set[str] = frozenset({"score"})  # the validation scores that saving the model needs
    test_seconds: float = 0.0  # the estimated time for scoring test files after training


@dataclass
class TrainingRun:
    """One call of `train` or `shapes train`. Its time budget starts when it is created."""

    output: Path
    device: Device
    checkpoint: Checkpoint | None  # to resume from
    overwrite: bool  # whether existing outputs may be replaced; resuming replaces only the checkpoint
    start_time: float = field(default_factory=time.monotonic)

    @classmethod
    def from_options(cls, output: Path, resume: bool, overwrite: bool, device: str) -> "TrainingRun":
        checkpoint = find_checkpoint(output, resume, overwrite)
        return cls(output, select_training_device(device), checkpoint, overwrite)

    @property
    def is_primary(self) -> bool:
        """Whether this process prints and writes files. Under torchrun, only the first does."""
        return get_rank() == 0

    @property
    def record_path(self) -> Path:
        return self.output.with_suffix(".json")

    def validate_outputs(self, input_paths: Collection[Path]) -> None:
        """Refuse a model or record path that cannot or must not be written."""
        validate_output_path(self.output, input_paths, self.overwrite, [".safetensors"])
        validate_output_path(self.record_path, input_paths, self._may_replace_record(), [".json"])

    def complete_settings(self, settings: Settings, architecture_name: str) -> Settings:
        """Return `settings` with the recipe's defaults. A run that version 0.1.0 began resumes without distillation."""
        if self.checkpoint and self.checkpoint.is_version_1 and settings.start and settings.distillation is None:
            settings = replace(settings, distillation=0.0)
        return settings.with_recipe(architecture_name)

    def fit_plan(self, plan: TrainingPlan, progress: ProgressCallback) -> TrainingState:
        """Train until the budget is used, with a checkpoint after each epoch, and return the final state."""
        settings = plan.identity.settings
        state = TrainingState()
        if self.checkpoint:
            self.checkpoint.check_identity(plan.identity)
        torch.manual_seed(settings.seed)
        network = plan.build_network()
        if self.checkpoint:
            self.checkpoint.check_state(network, plan.required_scores)
            state = self.checkpoint.state
            logger.info(f"Resuming after epoch {len(state.history)}.")

        deadline = None
        if settings.minutes:
            budget_seconds = 60 * settings.minutes * (1 - state.completed_fraction)
            test_seconds = min(plan.test_seconds, MAX_TEST_BUDGET_FRACTION * budget_seconds)
            deadline = self.start_time + budget_seconds - FINALIZATION_SECONDS - test_seconds

        def save_state(state: TrainingState) -> None:
            has_own_checkpoint = len(state.history) > 1
            save_checkpoint(self.output, plan.identity, state, self.overwrite or has_own_checkpoint)

        fit_network(network, plan.task, settings, self.device, state, deadline, save_state, progress)
        return state

    def remove_checkpoint(self) -> None:
        """Call this once the model is saved."""
        get_checkpoint_path(self.output).unlink(missing_ok=True)

    def write_record(self, result: TrainingResult, settings: TrainingSettings) -> None:
        """Write `result` as JSON beside the model. Users share it, so it names no directory but the report's own."""
        record = asdict(result) | {"model": result.model.name, "settings": settings.to_shared_dict()}
        if result.report:
            record["report"] = f"{result.report.parent.name}/{result.report.name}"
        if result.test:
            files = [scores | {"file": Path(scores["file"]).name} for scores in result.test["files"]]
            record["test"] = result.test | {"files": files}
        content = json.dumps(redact_paths(record), indent=1)
        write_atomic_output(self.record_path, content, overwrite=self._may_replace_record())

    def _may_replace_record(self) -> bool:
        """The record of a deleted model may be replaced; any other JSON file requires `overwrite`."""
        with attach_file_context(self.record_path):
            return self.overwrite or (self.record_path.is_file() and RECORD_MARKER in self.record_path.read_bytes())


def build_training_notes(settings: TrainingSettings, state: TrainingState) -> dict[str, Any]:
    """Return the `training` entry of a model's metadata."""
    return {"version": __version__, "settings": settings.to_shared_dict(), "validation": state.best}
