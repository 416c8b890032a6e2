"""The training loop, for any task and network."""

import copy
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lidarseg.core.errors import LidarsegError
from lidarseg.core.parallel import get_thread_count
from lidarseg.core.progress import ProgressCallback, logger
from lidarseg.inference.device import Device, limit_torch_threads
from lidarseg.io.model_file import Tensors
from lidarseg.nets.weights import export_weights, load_weights
from lidarseg.training.optimizer import Optimizer
from lidarseg.training.settings import TrainingSettings

# Fractions of the schedule.
WARMUP_FRACTION = 0.03
MIN_SELECTION_FRACTION = 0.95  # an earlier epoch that scores best on a small validation set does so by chance
# From here on, BatchNorm uses its running statistics, as it does in prediction. A small batch's own statistics tell
# the network which site it sees, so with small batches this starts early. Fine-tuning keeps the statistics throughout.
FROZEN_NORM_FRACTION, EARLY_FROZEN_NORM_FRACTION, MAX_SMALL_BATCH_SIZE = 0.8, 0.15, 8
INITIAL_LEARNING_RATE_FACTOR = 0.05
MIN_SPLIT_BATCH_SIZE = 4
GPU_LOSS_CHECK_STEPS = 50  # reading a loss waits for the GPU


class TrainingTask(Protocol):
    @property
    def steps(self) -> int: ...

    def generate_batches(self, seed: tuple[int, ...], size: int, steps: int) -> Iterator[Any]:
        """Yield batches without end. On a CPU they are lists, which the loop divides among its threads."""

    def compute_loss(self, network: nn.Module, batch: Any) -> Tensor: ...

    def validate_network(self, network: nn.Module) -> dict[str, Any]:
        """Return scores, among them `loss` and `score`, of which more is better."""


@dataclass
class TrainingState:
    """All that a run needs to resume."""

    completed_fraction: float = 0.0  # of the schedule
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)  # the validation scores of the selected weights
    tensors: Tensors = field(default_factory=dict)

    def get_tensors(self, prefix: str) -> Tensors:
        return {name.removeprefix(prefix): array for name, array in self.tensors.items() if name.startswith(prefix)}

    def set_tensors(self, prefix: str, tensors: Tensors) -> None:
        self.tensors |= {prefix + name: array for name, array in tensors.items()}


def get_rank() -> int:
    """Return this process's rank under torchrun. Only rank 0 writes files."""
    return int(os.environ.get("RANK", 0)) if _is_distributed() else 0


def _is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def select_training_device(name: str) -> Device:
    """Return the device `name`. Under torchrun, each process takes its own GPU."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return Device.from_name(name)


def fit_network(
    network: nn.Module,
    task: TrainingTask,
    settings: TrainingSettings,
    device: Device,
    state: TrainingState,
    deadline: float | None,
    save_state: Callable[[TrainingState], None],
    progress: ProgressCallback,
) -> None:
    """Train until the epochs are done or `time.monotonic()` reaches `deadline`, saving `state` after each epoch.

    The tensors "best." of `state` become the weights of the best epoch that ends in the last part of the schedule.
    """
    with device.make_current():
        trainer = _Trainer(network, task, settings, device, state, deadline)
        thread_count = max(get_thread_count() // len(trainer.replicas), 1)
        with limit_torch_threads(thread_count), trainer.pool:
            while state.completed_fraction < 1:
                trainer.run_epoch(progress)
                if get_rank() == 0:
                    row = state.history[-1]
                    logger.info(
                        f"Epoch {row['epoch']}: loss {row['loss']:.3f}, validation {row['val_score']:.1%}"
                        f" ({state.completed_fraction:.0%} done)"
                    )
                    save_state(state)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class _Trainer:
    def __init__(
        self,
        network: nn.Module,
        task: TrainingTask,
        settings: TrainingSettings,
        device: Device,
        state: TrainingState,
        deadline: float | None,
    ) -> None:
        self.task, self.settings, self.device, self.state, self.deadline = task, settings, device, state, deadline
        self.network = network.to(device.torch_device)
        self.batch_size, self.epoch_steps = settings.batch or 1, settings.steps or task.steps
        self.optimizer = Optimizer(network, settings)
        self.average = copy.deepcopy(network) if settings.ema_decay else network
        if state.history:
            load_weights(self.average, state.get_tensors("average.") or state.get_tensors("network."))
            load_weights(network, state.get_tensors("network."))
            self.optimizer.load_state(state.get_tensors("optimiser."))
        self.replicas = _create_replicas(network, device, self.batch_size)
        self.pool = ThreadPoolExecutor(len(self.replicas))
        modules = [module for replica in self.replicas for module in replica.modules()]
        self.norms = {module: module.momentum or 0 for module in modules if isinstance(module, nn.BatchNorm1d)}
        self.step_count = sum(row["steps"] for row in state.history)
        self.clock_start: tuple[float, float] | None = None  # time and fraction after the first step, which compiles

    def run_epoch(self, progress: ProgressCallback) -> None:
        state, start_time = self.state, time.monotonic()
        has_candidate = state.completed_fraction >= MIN_SELECTION_FRACTION
        losses = self._train_steps(progress)
        scores = self.task.validate_network(self.average.eval())
        epoch, seconds = len(state.history) + 1, round(time.monotonic() - start_time, 2)
        row = {"epoch": epoch, "steps": len(losses), "seconds": seconds, "loss": float(losses.mean())}
        state.history.append(row | {"val_loss": scores["loss"], "val_score": scores["score"]})
        state.set_tensors("network.", export_weights(self.network))
        state.set_tensors("optimiser.", self.optimizer.export_state())
        if self.settings.ema_decay:
            state.set_tensors("average.", export_weights(self.average))
        if not has_candidate or scores["score"] >= state.best.get("score", -1):
            state.best = scores | {"epoch": epoch}
            state.set_tensors("best.", export_weights(self.average))

    def _train_steps(self, progress: ProgressCallback) -> Tensor:
        """Train until the epoch or the schedule ends, and return the loss of each step."""
        state, epoch, losses = self.state, len(self.state.history), []
        check_steps = 1 if self.device.torch_device.type == "cpu" else GPU_LOSS_CHECK_STEPS
        batches = self.task.generate_batches((self.settings.seed, epoch, get_rank()), self.batch_size, self.epoch_steps)
        with closing(batches):  # type: ignore[type-var]
            for step, batch in zip(range(1, self.epoch_steps + 1), batches):
                self._configure_norms(is_first_step=step == 1)
                losses.append(self._compute_gradients(batch))
                if step % check_steps == 0:
                    _require_finite(losses[-1])
                self.optimizer.apply_gradients(self._compute_learning_rate_factor())
                self._update_average()
                self.step_count += 1
                state.completed_fraction = self._measure_fraction(epoch + step / self.epoch_steps)
                progress(state.completed_fraction)
                if state.completed_fraction >= 1:
                    break
        _require_finite(losses[-1])
        return torch.stack(losses)

    def _compute_gradients(self, batch: Any) -> Tensor:
        replica_count = len(self.replicas)

        def run_backward(replica: nn.Module, part: Any) -> Tensor:
            loss = self.task.compute_loss(replica, part) / replica_count
            loss.backward()
            return loss.detach()

        if replica_count == 1:
            return run_backward(self.replicas[0], batch)
        parts = [batch[index::replica_count] for index in range(replica_count)]
        return torch.stack(list(self.pool.map(run_backward, self.replicas, parts))).sum()

    def _configure_norms(self, is_first_step: bool) -> None:
        settings = self.settings
        if settings.start:
            is_frozen = True
        else:
            # AdamW can diverge without the batch's statistics.
            freezes_early = self.batch_size <= MAX_SMALL_BATCH_SIZE and settings.optimiser == "muon"
            first_fraction = EARLY_FROZEN_NORM_FRACTION if freezes_early else FROZEN_NORM_FRACTION
            is_frozen = bool(self.state.history) and self.state.completed_fraction >= first_fraction
        if is_first_step or (is_frozen and any(norm.training for norm in self.norms)):
            for replica in self.replicas:
                replica.train()
            for norm in self.norms:
                norm.train(not is_frozen)
            for replica in self.replicas[1:]:
                for buffer, first_buffer in zip(replica.buffers(), self.replicas[0].buffers()):
                    buffer.copy_(first_buffer)
        for norm, momentum in self.norms.items():  # a short run must not end on its initial statistics
            norm.momentum = max(momentum, 3 / (3 + self.step_count))

    def _compute_learning_rate_factor(self) -> float:
        fraction = self.state.completed_fraction
        final_factor = (self.settings.final_learning_rate or 0) / (self.settings.learning_rate or 1)
        cosine = final_factor + (1 - final_factor) * (0.5 + 0.5 * math.cos(math.pi * fraction))
        return min(fraction / WARMUP_FRACTION + INITIAL_LEARNING_RATE_FACTOR, cosine)

    @torch.no_grad()
    def _update_average(self) -> None:
        """Move the exponential moving average of the weights and statistics. Its window grows with the run."""
        if self.average is not self.network:
            decay = min(self.settings.ema_decay, self.step_count / (self.step_count + 10))
            averages, values = (
                [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
                for module in (self.average, self.network)
            )
            torch._foreach_lerp_(averages, values, 1 - decay)

    def _measure_fraction(self, completed_epochs: float) -> float:
        """Return the completed fraction of the schedule. Under torchrun, all processes follow the clock of rank 0."""
        if self.deadline is None:
            return completed_epochs / (self.settings.epochs or 1)
        self.clock_start = self.clock_start or (time.monotonic(), self.state.completed_fraction)
        start_time, start_fraction = self.clock_start
        elapsed = (time.monotonic() - start_time) / (self.deadline - start_time) if self.deadline > start_time else 1
        fraction = min(start_fraction + (1 - start_fraction) * elapsed, 1)
        if not torch.distributed.is_initialized():
            return fraction
        shared_fraction = torch.tensor(fraction, device=self.device.torch_device)
        torch.distributed.broadcast(shared_fraction, 0)
        return float(shared_fraction)


def _require_finite(loss: Tensor) -> None:
    if not math.isfinite(loss):
        raise LidarsegError("training diverged; lower 'learning_rate' in --config")


def _create_replicas(network: nn.Module, device: Device, batch_size: int) -> list[nn.Module]:
    """Return the modules among which each batch is divided.

    On a CPU, two threads with half a batch each are faster than two cores on every small operation. The replicas share
    their parameters, and a sum of two gradients is the same in either order, so runs stay reproducible.
    """
    if _is_distributed():
        torch.distributed.init_process_group("nccl" if device.torch_device.type == "cuda" else "gloo")
        return [nn.parallel.DistributedDataParallel(network)]
    if device.torch_device.type != "cpu" or batch_size < MIN_SPLIT_BATCH_SIZE:
        return [network]
    return [network, copy.deepcopy(network, {id(parameter): parameter for parameter in network.parameters()})]
