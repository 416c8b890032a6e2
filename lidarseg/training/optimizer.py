"""The optimizers behind one step, with a state that fits in a safetensors file."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from lidarseg.inference.device import Device
from lidarseg.io.model_file import Tensors
from lidarseg.training.settings import TrainingSettings

MAX_GRADIENT_NORM = 2.0
MIN_MATRIX_SIZE = 16  # narrower weights, biases and norms are trained by AdamW, without decay
MOMENTUM = 0.9
NEWTON_SCHULZ_ITERATIONS, NEWTON_SCHULZ_COEFFICIENTS = 4, (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalized by Newton-Schulz iteration (Jordan et al. 2024), at the step size of AdamW.

    torch.optim.Muon takes one matrix at a time and always uses bfloat16. For our many small matrices that costs half as
    much as the gradients do, and far more on a processor without bfloat16. Here, matrices of similar shape are batched.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = torch.bfloat16 if Device.from_name(str(matrices[0].device)).bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients, momenta = (
            [matrix.grad for matrix in matrices],
            [self.state[matrix]["momentum"] for matrix in matrices],
        )
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])

        batches = defaultdict(list)
        for matrix, direction in zip(matrices, directions):
            short_side, long_side = sorted(matrix.shape)
            batches[short_side, math.ceil(long_side / (2 * short_side))].append((matrix, direction))
        for (short_side, _), members in batches.items():
            stack = members[0][0].new_zeros(len(members), short_side, max(max(matrix.shape) for matrix, _ in members))
            for padded, (_, direction) in zip(stack, members):
                _remove_padding(padded, direction).copy_(direction)
            for padded, (matrix, _) in zip(self._orthogonalize_matrices(stack), members):
                step_size = group["lr"] * ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5
                matrix.sub_(_remove_padding(padded, matrix), alpha=step_size)

    def _orthogonalize_matrices(self, stack: Tensor) -> Tensor:
        """Columns of zeros stay zeros, and change nothing else."""
        a, b, c = NEWTON_SCHULZ_COEFFICIENTS
        X = (stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)).to(self.dtype)
        for _ in range(NEWTON_SCHULZ_ITERATIONS):
            gram = X @ X.mT
            X = torch.baddbmm(X, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), X, beta=a)
        return X.float()


def _remove_padding(padded: Tensor, matrix: Tensor) -> Tensor:
    """Return the view of a wide, padded matrix that corresponds to `matrix`, in its shape."""
    view = padded[:, : max(matrix.shape)]
    return view if view.shape == matrix.shape else view.T


class Optimizer:
    def __init__(self, network: nn.Module, settings: TrainingSettings) -> None:
        self.learning_rate = rate = settings.learning_rate or 0.0
        decay = settings.weight_decay or 0.0
        self.parameters = dict(network.named_parameters())
        matrices: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for parameter in self.parameters.values():
            is_matrix = parameter.ndim == 2 and min(parameter.shape) >= MIN_MATRIX_SIZE
            (matrices if is_matrix else others).append(parameter)
        self.optimizers: list[torch.optim.Optimizer]
        if settings.optimiser == "sgd":
            self.optimizers = [torch.optim.SGD(matrices + others, rate, momentum=MOMENTUM, weight_decay=decay)]
            return
        self.optimizers = [torch.optim.AdamW(others, rate, weight_decay=0.0, fused=True)]
        if settings.optimiser == "muon":
            self.optimizers.append(Muon(matrices, rate, decay))
        else:
            self.optimizers.append(torch.optim.AdamW(matrices, rate, weight_decay=decay, fused=True))

    def apply_gradients(self, factor: float) -> None:
        """Apply and clear the gradients, at `factor` times the learning rate."""
        nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate * factor
            optimizer.step()
            optimizer.zero_grad()

    def export_state(self) -> Tensors:
        return {
            f"{name}/{key}": value.cpu().numpy().copy()
            for optimizer in self.optimizers
            for name, parameter in self.parameters.items()
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    def load_state(self, tensors: Tensors) -> None:
        optimizers = {
            id(parameter): optimizer
            for optimizer in self.optimizers
            for parameter in optimizer.param_groups[0]["params"]
        }
        for full_name, array in tensors.items():
            name, key = full_name.split("/")
            parameter = self.parameters[name]
            optimizers[id(parameter)].state[parameter][key] = torch.tensor(array, device=parameter.device)
