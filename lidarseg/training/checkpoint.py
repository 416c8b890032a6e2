"""Checkpoints: the state of an unfinished run, with the identity of its settings and data."""

import json
from collections.abc import Set
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.core.validation import build_dataclass, require_condition
from lidarseg.io.model_file import read_tensor_file, write_tensor_file
from lidarseg.nets.weights import load_weights
from lidarseg.training.loop import TrainingState
from lidarseg.training.settings import TrainingSettings

Metadata = TypeVar("Metadata")

CHECKPOINT_KIND = "checkpoint"
RESTART_ADVICE = "use --overwrite to restart"


@dataclass(frozen=True)
class RunIdentity:
    """What must be equal for one run to resume another."""

    settings: TrainingSettings
    metadata: Any  # the model's metadata, a dataclass
    data_summary: dict[str, Any]  # JSON values that change with the labels

    def to_json(self) -> dict[str, Any]:
        identity = {"settings": asdict(self.settings), "card": asdict(self.metadata), **self.data_summary}
        return _normalize_json(identity)


@dataclass(frozen=True)
class _StoredProgress:
    share: float  # the completed fraction of the schedule
    history: tuple[dict[str, Any], ...]
    best: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    identity: dict[str, Any]  # as `RunIdentity.to_json` wrote it
    state: TrainingState

    @classmethod
    def from_file(cls, path: Path) -> "Checkpoint":
        header, tensors = read_tensor_file(path, CHECKPOINT_KIND)
        identity = header.get("identity")
        if not (isinstance(identity, dict) and isinstance(identity.get("settings"), dict)):
            raise FileError(path, f"is damaged: it has no settings; {RESTART_ADVICE}")
        with attach_file_context(path):
            progress = build_dataclass(_StoredProgress, header.get("state"), "state")
            has_history = bool(progress.history) and all(type(row.get("steps")) is int for row in progress.history)
            require_condition(has_history, f"is damaged: it has no valid epoch history; {RESTART_ADVICE}")
        return cls(path, identity, TrainingState(progress.share, list(progress.history), progress.best, tensors))

    @property
    def is_version_1(self) -> bool:
        """Whether lidarseg 0.1.0 wrote it, which had no distillation and other augmentation defaults."""
        return "distillation" not in self.identity["settings"]

    def read_metadata(self, metadata_type: type[Metadata]) -> Metadata:
        """Return the metadata of the model being trained. Keys that the file lacks get their defaults."""
        with attach_file_context(self.path):
            return build_dataclass(metadata_type, self.identity.get("card"), "card")

    def check_settings(self, settings: TrainingSettings) -> None:
        """Raise `FileError` unless `settings`, with their recipe and budget filled in, equal the stored ones."""
        defaults = _normalize_json(asdict(type(settings)()))
        current = _normalize_json(asdict(settings))
        stored = defaults | self.identity["settings"]
        if self.is_version_1 and isinstance(stored["augment"], dict):
            stored["distillation"] = current["distillation"] and 0.0
            configured_keys = [key for key, value in current["augment"].items() if value != defaults["augment"][key]]
            stored["augment"] = defaults["augment"] | {key: stored["augment"].get(key) for key in configured_keys}
        for key, value in current.items():
            if stored[key] != value:
                raise self._build_mismatch_error(f"another '{key}'")

    def check_identity(self, identity: RunIdentity) -> None:
        """Raise `FileError` unless the stored run has the settings and the data of `identity`."""
        self.check_settings(identity.settings)
        stored_summary = {key: self.identity.get(key) for key in identity.data_summary}
        stored = RunIdentity(identity.settings, self.read_metadata(type(identity.metadata)), stored_summary)
        if stored.to_json() != identity.to_json():
            raise self._build_mismatch_error("other data")

    def check_state(self, network: nn.Module, required_scores: Set[str]) -> None:
        """Raise `FileError` unless the tensors fit `network` and the best epoch has `required_scores`."""
        shapes = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
        with attach_file_context(self.path):
            has_scores = required_scores <= self.state.best.keys()
            require_condition(has_scores, f"is damaged: it has no validation scores; {RESTART_ADVICE}")
            load_weights(network, self.state.get_tensors("best."))
            load_weights(network, self.state.get_tensors("network."))
            for name, array in self.state.get_tensors("optimiser.").items():
                parameter_name, _, _ = name.rpartition("/")
                problem = f"is damaged: optimizer tensor '{name}'"
                require_condition(parameter_name in shapes, f"{problem} has no parameter; {RESTART_ADVICE}")
                expected_shape = shapes[parameter_name]
                require_condition(
                    array.shape in ((), expected_shape),
                    f"{problem} has shape {array.shape}, expected {expected_shape}; {RESTART_ADVICE}",
                )

    def _build_mismatch_error(self, difference: str) -> FileError:
        advice = "repeat that run's command, or leave out --resume"
        return FileError(self.path, f"is from a run with {difference}; {advice}")


def get_checkpoint_path(model_path: Path) -> Path:
    return model_path.with_suffix(".checkpoint")


def find_checkpoint(model_path: Path, resume: bool, overwrite: bool) -> Checkpoint | None:
    """Return the checkpoint to resume from, if any. An existing one requires `resume` or `overwrite`."""
    path = get_checkpoint_path(model_path)
    if not path.exists():
        return None
    if not (resume or overwrite):
        raise FileError(path, "holds an unfinished run; add --resume, or --overwrite to start again")
    return Checkpoint.from_file(path) if resume else None


def save_checkpoint(model_path: Path, identity: RunIdentity, state: TrainingState, overwrite: bool) -> None:
    """Write the checkpoint of the model at `model_path` atomically."""
    progress = _StoredProgress(state.completed_fraction, tuple(state.history), state.best)
    header = {"identity": identity.to_json(), "state": asdict(progress)}
    write_tensor_file(get_checkpoint_path(model_path), CHECKPOINT_KIND, header, state.tensors, overwrite=overwrite)


def _normalize_json(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` as they read back from JSON, with lists for tuples."""
    return json.loads(json.dumps(values))
