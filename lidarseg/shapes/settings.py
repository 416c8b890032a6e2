"""The architectures for objects, and the keys of `shapes train --config`."""

from dataclasses import dataclass, replace
from typing import Any

from lidarseg.core.errors import format_suggestion
from lidarseg.core.validation import build_dataclass, require_condition
from lidarseg.schema.architecture import Architecture, EncoderStage
from lidarseg.shapes.model import MAX_DETAIL_POINTS, MIN_DETAIL_POINTS
from lidarseg.shapes.views import SHAPE_FEATURE_WIDTHS
from lidarseg.training.settings import DEFAULT_ARCHITECTURE, FINE_TUNING_RECIPE, TrainingSettings

SURVEY_ONLY_KEYS = ("start", "classes", "val", "test", "weights", "bias", "augment", *FINE_TUNING_RECIPE)
OBJECTS_PER_PADDED_OBJECT = 200  # at most one in so many training objects has fewer points than the network takes

_NARROW_STAGES = (EncoderStage(4, (8, 16), (32, 64)), EncoderStage(16, (8, 16), (64, 128)))
_NARROW_PART_STAGES = (*_NARROW_STAGES, EncoderStage(64, (4, 8), (64, 128)))
_PAPER_STAGES = (
    EncoderStage(4, (16, 32, 128), (64, 128, 128)),
    EncoderStage(16, (32, 64, 128), (128, 256, 256)),
    EncoderStage(64, (16, 32, 64), (256, 512, 512)),
)
_GTN: dict[str, Any] = dict(summary=(256, 512, 1024), depth=3, csa="learned", dropout=0.5)
_AGNET: dict[str, Any] = dict(summary=(1024,), dropout=0.5)

SHAPE_ARCHITECTURES = {
    "classify": (
        Architecture("3dgtn", 32, 12, _NARROW_STAGES, (256,), (), head=128, points=256, dropout=0.2),
        Architecture("3dgtn-paper", 64, 16, _PAPER_STAGES[:2], decoder=(), head=512, points=1024, **_GTN),
        Architecture("agnet", 0, 20, (), (256,), (), head=128, points=192, agm=(32, 32, 32), dropout=0.2),
        Architecture("agnet-paper", 0, 20, (), decoder=(), head=512, points=1024, agm=(64, 64, 128, 256), **_AGNET),
    ),
    "parts": (
        Architecture("3dgtn", 48, 12, _NARROW_PART_STAGES, (256,), (128, 128, 96), head=96, points=512),
        Architecture("3dgtn-paper", 64, 32, _PAPER_STAGES, decoder=(512, 256, 128), head=128, points=2048, **_GTN),
        Architecture("agnet", 0, 20, (), (256,), (192, 96), head=96, points=320, agm=(32, 32, 32)),
        Architecture("agnet-paper", 0, 20, (), decoder=(256, 128), head=128, points=2048, agm=(64, 64, 64), **_AGNET),
    ),
}


@dataclass(frozen=True)
class ShapeSettings(TrainingSettings):
    task: str | None = None  # by default "parts" for a published dataset that has them, and else "classify"
    holdout: float = 0.1  # the fraction of each class's training objects that is held out for validation
    detail: int = 2048  # the points kept of each object, from which the network's `points` are sampled
    turn: bool | None = None  # whether to rotate objects; by default scanned ones are, and aligned CAD models are not
    stretch: float = 0.15
    jitter: float = 0.005
    balance: float = 0.5  # 0 samples all objects equally often, and 1 all classes

    def __post_init__(self) -> None:
        task_suggestion = format_suggestion(str(self.task), SHAPE_ARCHITECTURES)
        require_condition(self.task in (None, *SHAPE_ARCHITECTURES), f"unknown task '{self.task}'; {task_suggestion}")
        super().__post_init__()
        defaults = TrainingSettings()
        for key in SURVEY_ONLY_KEYS:
            require_condition(getattr(self, key) == getattr(defaults, key), f"'{key}' is a setting for surveys only")
        known_names = ["xyz", *SHAPE_FEATURE_WIDTHS]
        for name in self.features or ():
            require_condition(name in known_names, f"unknown feature '{name}'; {format_suggestion(name, known_names)}")
        require_condition(0 < self.holdout <= 0.5, "'holdout' must be above 0 and at most 0.5")
        is_valid_detail = MIN_DETAIL_POINTS <= self.detail <= MAX_DETAIL_POINTS
        require_condition(is_valid_detail, f"'detail' must be {MIN_DETAIL_POINTS} to {MAX_DETAIL_POINTS}")
        for key in ("stretch", "jitter", "balance"):
            require_condition(0 <= getattr(self, key) <= 1, f"'{key}' must be 0 to 1")
        require_condition(self.batch != 1, "'batch' must be 2 or more, since the heads use batch normalization")

    def build_architecture(self, base: Architecture | None = None) -> Architecture:
        architectures = {item.name: item for item in SHAPE_ARCHITECTURES[self.task or "classify"]}
        base = base or architectures[self.arch or DEFAULT_ARCHITECTURE]
        return build_dataclass(Architecture, self.network, "network", base)

    def fit_architecture(self, point_counts: list[int]) -> Architecture:
        """Return the architecture with no more `points` than nearly all objects have, given their `point_counts`.

        Padding would reveal to the network which objects have few points.
        """
        architecture = self.build_architecture()
        common_count = sorted(point_counts)[len(point_counts) // OBJECTS_PER_PADDED_OBJECT]
        return replace(architecture, points=min(architecture.points, max(common_count, MIN_DETAIL_POINTS)))

    def get_default_recipe(self) -> dict[str, Any]:
        recipe = super().get_default_recipe() | dict(weight_decay=0.1)
        return recipe | (dict(batch=16, smoothing=0.0) if self.task == "parts" else dict(batch=32, smoothing=0.1))
