"""A model for objects: its metadata, its file, and the forward pass from views to logits."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lidarseg.core.errors import attach_file_context
from lidarseg.core.validation import build_dataclass, require_condition
from lidarseg.inference.device import Device
from lidarseg.io.model_file import Tensors, read_tensor_file, write_tensor_file
from lidarseg.nets.heads import PartSegmenter, ShapeClassifier
from lidarseg.nets.weights import load_weights
from lidarseg.schema.architecture import Architecture
from lidarseg.shapes.views import SHAPE_FEATURE_WIDTHS, ShapeView

SHAPE_MODEL_KIND = "shape model"
DEFAULT_SHAPE_MODEL_PATH = Path("lidarseg-shapes.safetensors")
FINGERPRINT_TENSOR = "trained_on"  # the fingerprints of the training objects
MIN_DETAIL_POINTS, MAX_DETAIL_POINTS = 32, 32768


@dataclass(frozen=True)
class ShapeModelMetadata:
    """The field names are the keys of stored models."""

    task: str  # "classify" or "parts"
    architecture: Architecture
    features: tuple[str, ...]
    detail: int  # the points kept of each object
    classes: tuple[str, ...]
    parts: tuple[tuple[int, ...], ...] = ()  # each class's part codes
    training: dict[str, Any] = field(default_factory=dict)  # informative only: settings, scores, version

    def __post_init__(self) -> None:
        require_condition(self.task in ("classify", "parts"), f"is for the unknown task '{self.task}'")
        has_known_inputs = set(self.features) <= SHAPE_FEATURE_WIDTHS.keys() and self.detail >= MIN_DETAIL_POINTS
        require_condition(has_known_inputs, "has inputs that are not known")
        expected_count = len(self.classes) if self.segments_parts else 0
        has_matching_parts = len(self.parts) == expected_count and all(self.parts)
        require_condition(bool(self.classes) and has_matching_parts, "has parts that do not match its classes")

    @property
    def segments_parts(self) -> bool:
        return self.task == "parts"

    @cached_property
    def part_offsets(self) -> np.ndarray:
        """The index of each class's first part among the network's outputs, followed by the output count."""
        return np.cumsum([0, *map(len, self.parts)])

    def build_network(self) -> nn.Module:
        input_count = 3 + sum(SHAPE_FEATURE_WIDTHS[name] for name in self.features)
        if self.segments_parts:
            return PartSegmenter(self.architecture, input_count, len(self.classes), int(self.part_offsets[-1]))
        return ShapeClassifier(self.architecture, input_count, len(self.classes))

    def compute_logits(
        self,
        network: nn.Module,
        device: Device,
        views: Sequence[ShapeView],
        class_indices: Sequence[int],
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return logits of shape (view_count, class_count), or for parts (view_count, point_count, part_count).

        Only part segmentation reads `class_indices`: other classes' parts get -inf. `generator` drives dropout.
        """
        features = device.stack_arrays([view.features for view in views])
        levels = device.stack_pyramids([view.levels for view in views])
        with device.enable_autocast():
            if not self.segments_parts:
                return network(features, levels, generator).float()
            view_classes = torch.tensor(class_indices, device=device.torch_device)
            logits = network(features, levels, view_classes, generator).float()
        part_classes = np.repeat(np.arange(len(self.parts)), np.diff(self.part_offsets))
        is_other_class = torch.tensor(part_classes, device=device.torch_device) != view_classes[:, None]
        return logits.masked_fill(is_other_class[:, None], -torch.inf)


def save_shape_model(
    path: Path, metadata: ShapeModelMetadata, weights: Tensors, fingerprints: Sequence[int], overwrite: bool
) -> None:
    """Write the model atomically, with the `fingerprints` of its training objects."""
    tensors = weights | {FINGERPRINT_TENSOR: np.array(fingerprints, np.int64)}
    write_tensor_file(path, SHAPE_MODEL_KIND, asdict(metadata), tensors, overwrite=overwrite)


def load_shape_model(path: Path) -> tuple[ShapeModelMetadata, nn.Module, set[int]]:
    """Return the metadata, the network in evaluation mode, and the fingerprints of the training objects."""
    header, weights = read_tensor_file(path, SHAPE_MODEL_KIND)
    with attach_file_context(path):
        is_finite = all(np.isfinite(array).all() for array in weights.values())
        require_condition(is_finite, "has weights that are not numbers")
        metadata = build_dataclass(ShapeModelMetadata, header)
        fingerprints = weights.pop(FINGERPRINT_TENSOR, np.empty(0))
        with torch.device("meta"):  # damaged metadata must not decide how much memory is allocated
            expected_count = sum(tensor.numel() for tensor in metadata.build_network().state_dict().values())
        weight_count = sum(array.size for array in weights.values())
        require_condition(weight_count == expected_count, "has weights that do not match its own description")
        network = metadata.build_network()
        load_weights(network, weights)
    return metadata, network.eval(), set(fingerprints.ravel().tolist())
