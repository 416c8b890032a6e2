"""The settings of a training run: the keys of `--config`, most of which are also options."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Self

from lidarseg.core.errors import LidarsegError, UsageError, attach_file_context, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.core.validation import build_dataclass, read_toml, require_condition
from lidarseg.schema.architecture import ARCHITECTURES, Architecture
from lidarseg.training.augmentation.settings import AugmentationSettings

DEFAULT_ARCHITECTURE = "3dgtn"
OPTIMIZER_NAMES = ("muon", "adamw", "sgd")
PAPER_RECIPES: dict[str, dict[str, Any]] = {
    "3dgtn-paper": dict(batch=16, optimiser="sgd", learning_rate=0.01, weight_decay=1e-4, smoothing=0.2),
    "agnet-paper": dict(batch=32, optimiser="sgd", learning_rate=0.1, weight_decay=1e-4, smoothing=0.2),
}
FINE_TUNING_RECIPE = dict(distillation=1.0, replay=0.25, interpolation=0.5)
FINE_TUNING_LEARNING_RATE = 0.003
MAX_REPLAY_FRACTION = 0.75
PATH_KEYS = ("classes", "start")


@dataclass(frozen=True)
class TrainingSettings:
    """The field names are the keys of `--config` and of stored models. `with_recipe` fills in those left at None."""

    arch: str | None = None
    start: str | None = None  # --from
    classes: str | None = None
    label_field: str | None = None
    features: tuple[str, ...] | None = None
    val: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    minutes: float | None = None
    epochs: int | None = None
    steps: int | None = None  # per epoch
    seed: int = 0
    batch: int | None = None
    optimiser: str | None = None  # one of OPTIMIZER_NAMES
    learning_rate: float | None = None
    final_learning_rate: float | None = None  # at the end of the cosine schedule
    weight_decay: float | None = None
    smoothing: float | None = None
    ema_decay: float = 0.0  # per step, of the moving average of the weights that is validated and saved; 0 disables it
    distillation: float | None = None  # the weight of the starting model's predictions in the loss; 0 disables them
    replay: float | None = None  # the fraction of each batch that comes from simulated scenes, with distillation
    interpolation: float | None = None  # the starting model's fraction of the saved weights, with distillation
    weights: dict[str, float] = field(default_factory=dict)  # file pattern -> factor on its site's sampling probability
    bias: dict[str, float] = field(default_factory=dict)  # class code -> offset of its logit in the saved model
    augment: AugmentationSettings = field(default_factory=AugmentationSettings)
    network: dict[str, Any] = field(default_factory=dict)  # overrides of `Architecture` fields

    def __post_init__(self) -> None:
        for name, key in (("arch", "arch"), ("start", "from"), ("classes", "classes"), ("label_field", "label_field")):
            require_condition(getattr(self, name) != "", f"'{key}' is empty; give it a value, or leave it out")
        for name in ("minutes", "epochs", "steps", "batch", "learning_rate"):
            value = getattr(self, name)
            require_condition(value is None or value > 0, f"'{name}' must be above 0")
        for name in ("seed", "weight_decay", "final_learning_rate", "distillation"):
            require_condition((getattr(self, name) or 0) >= 0, f"'{name}' cannot be negative")
        require_condition(0 <= (self.smoothing or 0) < 1, "'smoothing' must be 0 to below 1")
        require_condition(0 <= self.ema_decay < 1, "'ema_decay' must be 0 to below 1")
        require_condition(0 <= (self.interpolation or 0) < 1, "'interpolation' must be 0 to below 1")
        is_valid_replay = 0 <= (self.replay or 0) <= MAX_REPLAY_FRACTION
        require_condition(is_valid_replay, f"'replay' must be 0 to {MAX_REPLAY_FRACTION}")
        require_condition(all(weight > 0 for weight in self.weights.values()), "'weights' must be above 0")
        require_condition(not (self.minutes and self.epochs), "give 'minutes' or 'epochs', not both")
        if self.optimiser is not None and self.optimiser not in OPTIMIZER_NAMES:
            suggestion = format_suggestion(self.optimiser, OPTIMIZER_NAMES)
            raise LidarsegError(f"unknown optimiser '{self.optimiser}'; {suggestion}")
        if self.arch and self.arch not in ARCHITECTURES:
            raise LidarsegError(f"unknown architecture '{self.arch}'; {format_suggestion(self.arch, ARCHITECTURES)}")

    @classmethod
    def from_config(cls, config: Source | None, options: dict[str, Any]) -> Self:
        """Read the TOML file `config`, if any, and override it with those `options` that are not None or empty."""
        settings = cls._read_config(Path(config)) if config else cls()
        overrides = {
            key: str(value) if isinstance(value, Path) else value
            for key, value in options.items()
            if value is not None and value != ()
        }
        if "minutes" in overrides or "epochs" in overrides:
            settings = replace(settings, minutes=None, epochs=None)
        try:
            settings = build_dataclass(cls, overrides, defaults=settings)
        except LidarsegError as error:
            raise UsageError(str(error)) from None
        if not settings.start:  # with a starting model, `network` applies to that model's architecture
            with attach_file_context(config or "network"):
                settings.build_architecture()
        return settings

    @classmethod
    def _read_config(cls, path: Path) -> Self:
        """Paths in the file are relative to its directory."""
        table = {"start" if key.lower() == "from" else key: value for key, value in read_toml(path).items()}
        with attach_file_context(path):
            settings = build_dataclass(cls, table)
        resolved_paths: dict[str, Any] = {}
        for key in PATH_KEYS:
            value = getattr(settings, key)
            if value and (path.parent / value).is_file():
                resolved_paths[key] = str(path.parent / value)
        return replace(settings, **resolved_paths)

    @property
    def has_budget(self) -> bool:
        return bool(self.minutes or self.epochs)

    @property
    def uses_distillation(self) -> bool:
        return bool(self.start) and self.distillation != 0

    def build_architecture(self, base: Architecture | None = None) -> Architecture:
        """Apply the `network` overrides to `base`, by default the architecture that `arch` names."""
        base = base or ARCHITECTURES[self.arch or DEFAULT_ARCHITECTURE]
        return build_dataclass(Architecture, self.network, "network", base)

    def format_budget(self) -> str:
        return f"{self.minutes:g} minutes" if self.minutes else f"{self.epochs} epochs"

    def get_default_recipe(self) -> dict[str, Any]:
        """Return the optimizer settings of the architectures that do not follow a paper."""
        learning_rate = FINE_TUNING_LEARNING_RATE if self.uses_distillation else 0.005
        return dict(batch=4, optimiser="muon", learning_rate=learning_rate, weight_decay=0.02, smoothing=0.0)

    def with_recipe(self, architecture_name: str) -> Self:
        """Return a copy in which the settings left at None have the defaults for `architecture_name`."""
        recipe = PAPER_RECIPES.get(architecture_name, self.get_default_recipe())
        if self.uses_distillation:
            recipe = recipe | FINE_TUNING_RECIPE
        return replace(self, **{name: value for name, value in recipe.items() if getattr(self, name) is None})

    def to_shared_dict(self) -> dict[str, Any]:
        """Return the settings for files that users share: paths and patterns are reduced to their file names."""
        values = asdict(self)
        for key in PATH_KEYS:
            values[key] = values[key] and PurePath(values[key]).name
        for key in ("val", "test"):
            values[key] = tuple(PurePath(pattern).name for pattern in values[key])
        values["weights"] = {PurePath(pattern).name: weight for pattern, weight in self.weights.items()}
        return values
