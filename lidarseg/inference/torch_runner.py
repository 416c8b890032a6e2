"""Running any segmentation network with torch, on any device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import groupby

import numpy as np
import torch

from lidarseg.core.errors import LidarsegError, attach_file_context
from lidarseg.features.block_inputs import BlockInputs
from lidarseg.inference.device import Device, limit_torch_threads, prepare_for_inference
from lidarseg.io.model_file import Model
from lidarseg.nets.segmenter import Segmenter, create_segmenter
from lidarseg.nets.weights import load_weights

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 4, 64  # on a CPU, a batch should stay in cache


def load_network(model: Model) -> Segmenter:
    """Return the network of `model`, on the CPU and in evaluation mode."""
    with torch.random.fork_rng(devices=[]), attach_file_context(model.path):
        network = create_segmenter(model.metadata)
        load_weights(network, model.weights)
    return network.eval()


class TorchRunner:
    def __init__(self, model: Model, device: Device) -> None:
        self.device, self.network = device, prepare_for_inference(load_network(model), device)
        if device.torch_device.type != "cpu":
            self.batch_size = GPU_BATCH_SIZE  # halved whenever memory runs out
        else:
            self.batch_size = 1 if model.metadata.architecture.depth > 1 else CPU_BATCH_SIZE

    def limit_threads(self) -> AbstractContextManager[None]:
        """Make torch single-threaded while cells are processed in parallel."""
        return limit_torch_threads(1)

    def compute_logits(self, blocks: Sequence[BlockInputs]) -> list[np.ndarray]:
        """Return each block's logits, shape (point_count, class_count)."""
        try:
            return self._run_network(blocks)
        except torch.OutOfMemoryError:
            if len(blocks) == 1:
                raise LidarsegError("the GPU's memory does not hold one block; use --device cpu") from None
        self.batch_size = half = len(blocks) // 2
        return self.compute_logits(blocks[:half]) + self.compute_logits(blocks[half:])

    def _run_network(self, blocks: Sequence[BlockInputs]) -> list[np.ndarray]:
        device, results = self.device, []
        with device.make_current(), torch.inference_mode(), device.enable_autocast():
            for _, group in groupby(blocks, lambda block: len(block.voxel_features)):
                batch = list(group)
                levels = device.stack_pyramids([block.levels for block in batch])
                voxels = self.network.encode_voxels(
                    device.stack_arrays([block.voxel_features for block in batch]), levels
                )
                # The point head takes the whole batch as one block, since the blocks' point counts differ.
                voxel_indices = [block.voxel_indices + index * voxels.shape[1] for index, block in enumerate(batch)]
                logits = self.network.classify_points(
                    voxels.flatten(0, 1)[None],
                    device.stack_arrays([np.concatenate(voxel_indices)]),
                    device.stack_arrays([np.concatenate([block.point_features for block in batch])]),
                )
                ends = np.cumsum([len(indices) for indices in voxel_indices])
                results += np.split(logits[0].contiguous().cpu().numpy(), ends[:-1])
        return results
