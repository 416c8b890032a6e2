"""The starting model as a frozen teacher that reads the fine-tuned network's inputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg.geometry.pyramid import Level
from lidarseg.inference.device import Device, prepare_for_inference
from lidarseg.inference.torch_runner import load_network
from lidarseg.io.model_file import Model
from lidarseg.schema.features import FeatureSpec
from lidarseg.training.loss import MIN_PROBABILITY


class Teacher(nn.Module):
    """Takes the arguments of a `Segmenter` with the inputs `spec`. An input that `spec` lacks counts as missing."""

    def __init__(self, model: Model, spec: FeatureSpec, device: Device) -> None:
        super().__init__()
        self.network = prepare_for_inference(load_network(model), device)
        self.temperature = model.metadata.temperature
        self.input_count = len(spec.names)

        # `_select_inputs` appends a column of zeros, for absent values, and one of ones, for their missing flags.
        zero_column, one_column = self.input_count, self.input_count + 1
        teacher_spec = model.metadata.inputs
        flag_indices = range(len(teacher_spec.columns), 2 * len(teacher_spec.columns))
        self.input_columns = []
        for index, name in enumerate(teacher_spec.names):
            constant_column = one_column if index in flag_indices else zero_column
            self.input_columns.append(spec.names.index(name) if name in spec.names else constant_column)

    @torch.no_grad()
    def forward(
        self, features: Tensor, levels: Sequence[Level], voxel_indices: Tensor, point_features: Tensor
    ) -> Tensor:
        """Return the calibrated probabilities of the teacher's classes, (class_count, block_count, point_count)."""
        logits = self.network(self._select_inputs(features), levels, voxel_indices, self._select_inputs(point_features))
        return (logits.permute(2, 0, 1) / self.temperature).softmax(0)

    def _select_inputs(self, features: Tensor) -> Tensor:
        geometry, values = features.tensor_split([features.shape[-1] - self.input_count], dim=-1)
        zeros = torch.zeros_like(features[..., :1])
        values = torch.cat([values, zeros, zeros + 1], dim=-1)
        return torch.cat([geometry, values[..., self.input_columns]], dim=-1)


class RelabeledTeacher(nn.Module):
    """A teacher with the outputs of the new `Segmenter`, so that both can be validated alike.

    `successors` has shape (teacher_class_count, class_count), and says which new class each of its classes becomes.
    """

    def __init__(self, teacher: Teacher, successors: np.ndarray) -> None:
        super().__init__()
        self.teacher = teacher
        self.successors = torch.tensor(successors, dtype=torch.float32)

    def forward(self, *inputs: object) -> Tensor:
        probabilities = self.teacher(*inputs)
        with torch.autocast(probabilities.device.type, enabled=False):
            relabeled = torch.einsum("tbp,tc->bpc", probabilities, self.successors.to(probabilities.device))
        return torch.log(relabeled + MIN_PROBABILITY)
