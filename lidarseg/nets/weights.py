"""Moving weights between networks and the NumPy arrays of model files."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from lidarseg.io.model_file import require_weight_shapes


def load_weights(network: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    """Copy `weights` into `network`. Their names and shapes must match its state dictionary exactly."""
    require_weight_shapes(weights, {name: tuple(value.shape) for name, value in network.state_dict().items()})
    network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})


def export_weights(network: nn.Module) -> dict[str, np.ndarray]:
    """Return a copy of the parameters and buffers of `network`, on the CPU."""
    return {name: value.detach().cpu().numpy().copy() for name, value in network.state_dict().items()}
