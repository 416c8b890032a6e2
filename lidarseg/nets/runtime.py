"""Running the default 3DGTN on NumPy arrays. This saves the import of torch, and its kernels are faster on a CPU.

`export.py` traces the torch definition into `3dgtn.json`, a list of operations. This module has only their
implementations, each named as the torch operation or the function of `ops.py` that it replaces.
"""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lidarseg.geometry import attention, gather
from lidarseg.geometry.matrices import compute_softmax, multiply_matrices
from lidarseg.io.model_file import require_weight_shapes
from lidarseg.schema.architecture import ARCHITECTURES, Architecture
from lidarseg.schema.metadata import ModelMetadata

PROGRAM_PATH = Path(__file__).with_name("3dgtn.json")
EXPORTED_ARCHITECTURE = ARCHITECTURES["3dgtn"]
_NO_VECTOR, _NO_MATRIX, _NO_SLOTS = (np.empty((0,) * axis_count, np.float32) for axis_count in (1, 2, 3))


def _to_matrix(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1, array.shape[-1])


def _apply_linear(
    x: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray | None = None,
    added: np.ndarray | None = None,
    has_relu: bool = False,
) -> np.ndarray:
    terms = _NO_VECTOR if bias is None else bias, _NO_MATRIX if added is None else _to_matrix(added)
    result = multiply_matrices(_to_matrix(x), _to_matrix(matrix), *terms, 0.0 if has_relu else -np.inf)
    return result.reshape(*x.shape[:-1], -1)


def _max_pool(values: np.ndarray) -> np.ndarray:
    return gather.compute_max(values.reshape(-1, *values.shape[-2:]), _NO_MATRIX).reshape(*values.shape[:-2], -1)


def _attend_to_patches(weights: np.ndarray, patches: np.ndarray) -> np.ndarray:
    return _max_pool(_apply_linear(weights, patches.reshape(patches.shape[1], -1)).reshape(patches.shape))


def _apply_softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    assert axis == -1
    return compute_softmax(_to_matrix(logits), 1.0)[None, :, : logits.shape[-1]]


def _expand_axes(array: np.ndarray, *sizes: int) -> np.ndarray:
    return np.broadcast_to(array, [old if new == -1 else new for old, new in zip(array.shape, sizes)])


# Arrays have a batch axis of length 1, so a batch of matrices is one matrix.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "neg", "getitem")},
    "tuple": lambda *items: items,
    "slice": slice,
    "getattr": getattr,
    "float": lambda array: array,
    "sum": np.sum,
    "cat": np.concatenate,
    "expand": _expand_axes,
    "softmax": _apply_softmax,
    "matmul": _apply_linear,
    "apply_linear": _apply_linear,
    "apply_classifier": _apply_linear,
    "gather_rows": lambda source, index: source[0].take(index, 0),
    "interpolate_features": gather.interpolate_rows,
    "compute_edges": gather.compute_edges,
    "compute_edge_max": partial(gather.compute_edge_max, slots=_NO_SLOTS),
    "compute_pair_bias": lambda projected, *terms: attention.compute_pair_bias(np.ascontiguousarray(projected), *terms),
    "attend_to_patches": _attend_to_patches,
    "max_pool": _max_pool,
}


def is_exported(architecture: Architecture) -> bool:
    """Return whether the program fits `architecture`. The sizes of voxels and blocks are not part of the network."""
    exported = EXPORTED_ARCHITECTURE
    return replace(architecture, name=exported.name, voxel=exported.voxel, points=exported.points) == exported


class _Step(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: list[str]
    released: list[str]  # the values that no later step needs


class ExportedSegmenter:
    """`Segmenter.forward` for one block. All that depends on the weights alone is computed once."""

    def __init__(self, metadata: ModelMetadata, weights: Mapping[str, np.ndarray]) -> None:
        program = json.loads(PROGRAM_PATH.read_text(encoding="utf-8"))
        sizes = metadata.get_network_sizes()._asdict()
        shapes = {name: tuple(sizes.get(size, size) for size in shape) for name, shape in program["weights"].items()}
        require_weight_shapes(weights, shapes)
        self._constants: dict[str, Any] = {name: np.array(array, np.float32) for name, array in weights.items()}
        self._input_names, self._output_name = program["inputs"], program["output"]
        self._steps: list[_Step] = []
        last_uses = {argument: name for name, _, *arguments in program["steps"] for argument in arguments}
        self._constants |= program["literals"]
        for name, operation, *arguments in program["steps"]:
            function = OPERATIONS[operation]
            if all(argument in self._constants for argument in arguments):
                value = function(*(self._constants[argument] for argument in arguments))
                self._constants[name] = np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value
            else:
                released = [argument for argument in set(arguments) if last_uses[argument] == name]
                self._steps.append(_Step(name, function, arguments, released))

    def compute_logits(
        self, features: np.ndarray, levels: Sequence[Any], voxel_indices: np.ndarray, point_features: np.ndarray
    ) -> np.ndarray:
        """Return the logits (point_count, class_count). The arguments have no batch axis."""
        batched_levels = [[array[None] for array in level] for level in levels]
        inputs = features[None], batched_levels, voxel_indices[None], point_features[None]
        values = self._constants | dict(zip(self._input_names, inputs))
        for name, function, arguments, released in self._steps:
            values[name] = function(*[values[argument] for argument in arguments])
            for argument in released:
                del values[argument]
        return values[self._output_name][0]
