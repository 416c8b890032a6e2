"""Preparing batches in worker processes, which a GPU needs: threads would compete with its launches for the GIL."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lidarseg.inference.device import InputBatch
from lidarseg.training.batches import TrainingExample
from lidarseg.training.sampler import BlockSampler


class TrainingBatch(NamedTuple):
    inputs: InputBatch
    labels: Tensor  # (block_count, point_count)
    heights: Tensor  # the same shape, in voxels

    @classmethod
    def from_examples(cls, examples: Sequence[TrainingExample]) -> "TrainingBatch":
        labels = torch.from_numpy(np.stack([example.labels for example in examples]))
        heights = torch.from_numpy(np.stack([example.heights for example in examples]))
        return cls(InputBatch.from_blocks([example.inputs for example in examples]), labels, heights)


class _BatchStream(IterableDataset):
    def __init__(self, sampler: BlockSampler, seed: tuple[int, ...], batch_size: int, step_count: int) -> None:
        self.sampler, self.seed, self.batch_size, self.step_count = sampler, seed, batch_size, step_count

    def __iter__(self) -> Iterator[TrainingBatch]:
        worker = get_worker_info()
        assert worker
        seed = (*self.seed, worker.id)
        for examples in self.sampler.generate_batches(seed, self.batch_size, self.step_count, use_threads=False):
            yield TrainingBatch.from_examples(examples)


def load_batches(
    sampler: BlockSampler, seed: tuple[int, ...], batch_size: int, step_count: int, process_count: int
) -> Iterator[TrainingBatch]:
    """Yield batches without end from `process_count` forked processes, which share the sampler's points."""
    next(sampler.generate_batches(seed, 1, 1, use_threads=False))  # compiles the kernels once, for all processes
    yield from DataLoader(
        _BatchStream(sampler, seed, batch_size, step_count),
        batch_size=None,
        num_workers=process_count,
        multiprocessing_context="fork",
        pin_memory=torch.cuda.is_available(),
    )
