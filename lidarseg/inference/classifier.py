"""Running the network on the blocks of one cell: with the exported program where that applies, or else with torch."""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np

from lidarseg.core.errors import attach_file_context
from lidarseg.features.block_inputs import BlockInputs, build_blocks
from lidarseg.features.neighborhood import CellNeighborhood
from lidarseg.geometry.matrices import compute_softmax
from lidarseg.inference.decoding import store_probabilities
from lidarseg.io.model_file import Model
from lidarseg.nets.runtime import ExportedSegmenter, is_exported

GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))  # any number of its multiples are spread evenly
CUDA_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
ROCM_DEVICE_PATH = Path("/dev/kfd")  # torch's builds for AMD GPUs call them CUDA devices too


class NetworkRunner(Protocol):
    batch_size: int

    def limit_threads(self) -> AbstractContextManager[None]:
        """Keep each call on one thread, while cells are processed in parallel."""

    def compute_logits(self, blocks: Sequence[BlockInputs]) -> list[np.ndarray]:
        """Return each block's logits, shape (point_count, class_count)."""


class ExportedRunner:
    batch_size = 1

    def __init__(self, model: Model) -> None:
        with attach_file_context(model.path):
            self.network = ExportedSegmenter(model.metadata, model.weights)

    def limit_threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def compute_logits(self, blocks: Sequence[BlockInputs]) -> list[np.ndarray]:
        return [self.network.compute_logits(*block) for block in blocks]


def has_gpu_driver() -> bool:
    """Return False if torch cannot find a CUDA device, without the second that importing it takes."""
    try:
        ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    except OSError:
        return ROCM_DEVICE_PATH.exists()
    return True


def create_runner(model: Model, device_name: str, precision: str) -> NetworkRunner:
    """`device_name` and `precision` are as in `Device.from_name`."""
    can_use_export = is_exported(model.metadata.architecture) and precision != "bfloat16"
    if can_use_export and (device_name == "cpu" or (device_name == "auto" and not has_gpu_driver())):
        return ExportedRunner(model)

    from lidarseg.inference.device import Device
    from lidarseg.inference.torch_runner import TorchRunner

    device = Device.from_name(device_name, precision)
    return ExportedRunner(model) if can_use_export and device.torch_device.type == "cpu" else TorchRunner(model, device)


class Classifier:
    """Each point is classified `vote_count` times, in blocks that are rotated differently."""

    def __init__(self, model: Model, runner: NetworkRunner, vote_count: int = 1) -> None:
        self.metadata, self.runner, self.vote_count = model.metadata, runner, vote_count

    def predict_probabilities(self, cell: CellNeighborhood) -> np.ndarray:
        """Return the quantized class probabilities of `cell.rows`, shape (point_count, class_count); 0 for outliers."""
        if self.vote_count == 1:
            return self._predict_vote(cell, 0.0)
        totals = sum(self._predict_vote(cell, vote * GOLDEN_ANGLE).astype(np.uint16) for vote in range(self.vote_count))
        return np.array((totals + self.vote_count // 2) // self.vote_count, np.uint8)

    def _predict_vote(self, cell: CellNeighborhood, angle: float) -> np.ndarray:
        probabilities = np.zeros((len(cell.rows), len(self.metadata.classes)), np.uint8)
        blocks = build_blocks(self.metadata, cell, angle)
        while batch := list(islice(blocks, self.runner.batch_size)):
            inputs, point_indices = zip(*batch)
            for logits, indices in zip(self.runner.compute_logits(inputs), point_indices):
                store_probabilities(compute_softmax(logits, 1 / self.metadata.temperature), indices, probabilities)
        return probabilities
