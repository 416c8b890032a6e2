"""The device that a network runs on, and moving inputs and networks to it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lidarseg.core.errors import UsageError
from lidarseg.features.block_inputs import BlockInputs
from lidarseg.geometry.pyramid import Level

_MPS_LOCK = threading.RLock()  # torch crashes when several threads use an Apple GPU at once


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    bfloat16: bool

    @classmethod
    def from_name(cls, name: str = "auto", precision: str = "auto") -> "Device":
        """`name` is "auto", which selects CUDA or the CPU, or a torch device. `precision` is "auto" or a dtype."""
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            torch_device = torch.device(name)
            torch.zeros(1, device=torch_device).cpu()
        except (RuntimeError, AssertionError, ImportError):
            raise UsageError(f"the device '{name}' is not available here; try --device cpu") from None
        if precision != "auto":
            return cls(torch_device, precision == "bfloat16")
        return cls(torch_device, _has_native_bfloat16(torch_device))

    def make_current(self) -> AbstractContextManager[Any]:
        """Make a CUDA device the calling thread's current one, or take exclusive use of an Apple GPU."""
        if self.torch_device.type == "cuda":
            return torch.cuda.device(self.torch_device)
        return _MPS_LOCK if self.torch_device.type == "mps" else nullcontext()

    def enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.torch_device.type, torch.bfloat16, self.bfloat16)

    def stack_arrays(self, arrays: Sequence[np.ndarray]) -> Tensor:
        return _stack_arrays(arrays).to(self.torch_device)

    def stack_pyramids(self, pyramids: Sequence[Sequence[Level]]) -> list[Level]:
        return [Level(*map(self.stack_arrays, zip(*level))) for level in zip(*pyramids)]


def _has_native_bfloat16(device: torch.device) -> bool:
    """Without the instructions, bfloat16 is emulated and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return device.type == "cpu" and has_avx512 and torch.cpu._is_avx512_bf16_supported()


def _stack_arrays(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays) if len(arrays) > 1 else arrays[0][None])


class InputBatch(NamedTuple):
    """`BlockInputs` of equal size as tensors with a batch axis: the arguments of `Segmenter.forward`."""

    voxel_features: Tensor
    levels: list[Level]
    voxel_indices: Tensor
    point_features: Tensor

    @classmethod
    def from_blocks(cls, blocks: Sequence[BlockInputs]) -> "InputBatch":
        voxel_features, pyramids, voxel_indices, point_features = zip(*blocks)
        levels = [Level(*map(_stack_arrays, zip(*level))) for level in zip(*pyramids)]
        return cls(_stack_arrays(voxel_features), levels, _stack_arrays(voxel_indices), _stack_arrays(point_features))

    def move_to(self, device: Device) -> "InputBatch":
        def move_tensor(tensor: Tensor) -> Tensor:
            return tensor.to(device.torch_device, non_blocking=device.torch_device.type == "cuda")

        levels = [Level(*map(move_tensor, level)) for level in self.levels]
        voxel_indices, point_features = move_tensor(self.voxel_indices), move_tensor(self.point_features)
        return InputBatch(move_tensor(self.voxel_features), levels, voxel_indices, point_features)


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count, which is process-wide, and restore it afterwards."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def prepare_for_inference(network: Any, device: Device) -> Any:
    return network.eval().requires_grad_(False).to(device.torch_device)
