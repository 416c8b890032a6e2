"""The description of a survey model that is stored with its weights. Attribute names are the stored keys."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lidarseg.core.validation import require_condition
from lidarseg.schema.architecture import Architecture
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.features import FeatureSpec
from lidarseg.schema.geometry_features import POINT_FEATURES, GeometrySpec


@dataclass(frozen=True)
class TrainingFileRecord:
    """A file that a model was trained on."""

    name: str
    fingerprint: tuple[int, ...]


class NetworkSizes(NamedTuple):
    voxel_input_count: int
    point_input_count: int
    class_count: int


@dataclass(frozen=True)
class ModelMetadata:
    architecture: Architecture
    inputs: FeatureSpec
    classes: tuple[ClassDefinition, ...]
    noise: bool = False  # whether detected outliers are written as classes 7 and 18
    temperature: float = 1.0  # divides the logits, so that confidence matches accuracy on the validation areas
    trained_on: tuple[TrainingFileRecord, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)  # informational: settings, scores, version
    geometry: GeometrySpec = field(default_factory=GeometrySpec)
    leveled_intensity: bool = False  # whether the training files were fused with --level-intensity

    def __post_init__(self) -> None:
        require_condition(len(self.classes) > 1, "needs two classes or more")
        require_condition(self.temperature > 0, f"has temperature {self.temperature}, which must be positive")
        codes = {definition.code for definition in self.classes}
        require_condition(len(codes) == len(self.classes), "gives two classes the same code")
        scores = self.training.get("validation", {})
        rows = scores.get("classes", []) if isinstance(scores, dict) else None
        is_valid = isinstance(rows, list) and all(
            isinstance(row, dict) and {"code", "iou"} <= row.keys() for row in rows
        )
        require_condition(is_valid, "has damaged validation scores")

    def get_network_sizes(self) -> NetworkSizes:
        value_count = len(self.inputs.names)
        voxel_input_count = len(self.geometry.voxel_features) + value_count
        return NetworkSizes(voxel_input_count, len(POINT_FEATURES) + value_count, len(self.classes))
