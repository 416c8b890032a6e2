"""The model file: weights in safetensors, and the metadata as JSON in its header. Loading one runs no code."""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from lidarseg.core.errors import FileError, LidarsegError, attach_file_context
from lidarseg.core.patterns import Source
from lidarseg.core.validation import build_dataclass, require_condition
from lidarseg.io.atomic import write_atomic_output
from lidarseg.schema.metadata import ModelMetadata

FORMAT_VERSION = 2
WEIGHTS_CHECKSUM_VERSION = 1  # its checksum covers only the bytes of the tensors
METADATA_KEY = "lidarseg"
DEFAULT_MODEL_PATH = Path("lidarseg-model.safetensors")
BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "bundled.safetensors"
DIGEST_LENGTH = 20  # hexadecimal digits

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    """A survey model, and the file that it is read from or saved to."""

    metadata: ModelMetadata
    weights: Tensors
    path: Path
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_source(cls, source: Source) -> "Model":
        """Read and validate a model file. `source` may be "bundled"."""
        path = BUNDLED_MODEL_PATH if str(source) == "bundled" else Path(source)
        format_version, metadata, weights = _read_versioned_file(path, "model")
        with attach_file_context(path):
            is_finite = all(np.isfinite(array).all() for array in weights.values())
            require_condition(is_finite, "has weights that are not finite numbers")
            return cls(build_dataclass(ModelMetadata, metadata), weights, path, format_version)

    def write_file(self, *, overwrite: bool) -> None:
        """Write the model to `path` atomically, in the current format version."""
        write_tensor_file(self.path, "model", asdict(self.metadata), self.weights, overwrite=overwrite)

    @property
    def name(self) -> str:
        return "bundled" if self.path == BUNDLED_MODEL_PATH else str(self.path)

    @property
    def digest(self) -> str:
        """A prefix of the file's SHA-256."""
        return hashlib.sha256(self.path.read_bytes()).hexdigest()[:DIGEST_LENGTH]


class ModelOrigin(StrEnum):
    """Why a model was selected. The values appear in messages."""

    OPTION = "--model"
    ENVIRONMENT = "$LIDARSEG_MODEL"
    WORKING_DIRECTORY = "found in this directory"
    BUNDLED = "default"


def select_model(requested: Source | None) -> tuple[Model, ModelOrigin]:
    """Load `requested`, or else `$LIDARSEG_MODEL`, `DEFAULT_MODEL_PATH` or the bundled model, in this order."""
    if requested:
        return Model.from_source(requested), ModelOrigin.OPTION
    if from_environment := os.environ.get("LIDARSEG_MODEL"):
        return Model.from_source(from_environment), ModelOrigin.ENVIRONMENT
    if DEFAULT_MODEL_PATH.exists():
        return Model.from_source(DEFAULT_MODEL_PATH), ModelOrigin.WORKING_DIRECTORY
    return Model.from_source("bundled"), ModelOrigin.BUNDLED


def write_tensor_file(path: Path, kind: str, metadata: dict[str, Any], tensors: Tensors, *, overwrite: bool) -> None:
    """Write `tensors` and the JSON-serializable `metadata` atomically. `kind` is such as "model" or "checkpoint"."""
    # The round trip gives the values that a reader will see: lists for tuples, and strings for all keys.
    document = json.loads(json.dumps({"kind": kind, "format": FORMAT_VERSION, **metadata}))
    document["checksum"] = _compute_checksum(document, tensors)
    content = safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(document)})
    write_atomic_output(path, content, overwrite=overwrite)


def read_tensor_file(path: Path, kind: str) -> tuple[dict[str, Any], Tensors]:
    """Return the metadata and the tensors of a file of this `kind`, after verifying its checksum."""
    _, metadata, tensors = _read_versioned_file(path, kind)
    return metadata, tensors


def _read_versioned_file(path: Path, kind: str) -> tuple[int, dict[str, Any], Tensors]:
    if not path.is_file():
        raise FileError(path, f"is not a {kind} file" if path.exists() else "does not exist")
    try:
        with attach_file_context(path), safetensors.safe_open(path, "numpy") as file:
            document = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
            _validate_kind_and_version(document, kind)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = document.pop("checksum", None)
            require_condition(checksum is not None, "is damaged: it has no checksum")
            is_intact = checksum == _compute_checksum(document, tensors)
            require_condition(is_intact, "is damaged: its weights or metadata do not match its checksum")
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise FileError(path, f"is damaged, or not a lidarseg {kind} ({error})") from None
    del document["kind"]
    return document.pop("format"), document, tensors


def _validate_kind_and_version(document: Any, expected_kind: str) -> None:
    kind = document.get("kind") if isinstance(document, dict) else None
    require_condition(kind is not None, f"is a safetensors file, but not a lidarseg {expected_kind}")
    require_condition(kind == expected_kind, f"is a {kind}, and a {expected_kind} is needed")
    version = document.get("format")
    require_condition(
        version in range(1, FORMAT_VERSION + 1),
        f"has format version {version}, and this lidarseg reads 1 to {FORMAT_VERSION}; upgrade lidarseg",
    )


def _compute_checksum(document: dict[str, Any], tensors: Tensors) -> int:
    """Return a CRC-32 of the metadata and the tensors. Safetensors itself checks only sizes."""
    checksum = 0
    if document["format"] != WEIGHTS_CHECKSUM_VERSION:
        tensor_types = {name: (array.dtype.str, array.shape) for name, array in tensors.items()}
        checksum = zlib.crc32(json.dumps([document, tensor_types], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return checksum


def require_weight_shapes(weights: Mapping[str, np.ndarray], expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
    if expected_shapes != {name: value.shape for name, value in weights.items()}:
        raise LidarsegError("has weights that do not match its own description of the network")
