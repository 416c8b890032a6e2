"""The options of a prediction. They are validated here, so that the command line and Python accept the same values."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

from lidarseg.core.errors import UsageError, format_suggestion
from lidarseg.schema.codes import MAX_CLASS_CODE
from lidarseg.schema.profile import Profile

MAX_VOTES = 64
PRECISIONS = ("auto", "bfloat16", "float32")


@dataclass(frozen=True)
class PredictionOptions:
    keep: tuple[int, ...] = ()  # input classes that stay unchanged
    only: tuple[int, ...] = ()  # if not empty, the only input classes that may change
    min_confidence: float = 0.0  # percent
    probabilities: bool = False
    entropy: bool = False
    votes: int = 1
    profile: Profile | None = None

    def __post_init__(self) -> None:
        if conflicting_codes := set(self.keep) & set(self.only):
            raise UsageError(f"class {min(conflicting_codes)} is in both --keep and --only")
        if not (isinstance(self.min_confidence, Real) and 0 <= self.min_confidence <= 100):
            raise UsageError(f"--min-confidence takes 0 to 100 percent, not {self.min_confidence!r}")
        if not (isinstance(self.votes, Integral) and 1 <= self.votes <= MAX_VOTES):
            raise UsageError(f"--votes takes a whole number from 1 to {MAX_VOTES}, not {self.votes!r}")
        if self.profile and (forbidden_codes := set(self.keep) & set(self.profile.rules.forbidden_classes)):
            raise UsageError(f"--keep has class {min(forbidden_codes)}, which profile {self.profile.name} forbids")

    @property
    def has_details(self) -> bool:
        """Whether the classifier must return each point's entropy and probabilities."""
        return self.probabilities or self.entropy


def parse_class_codes(codes: Iterable[int], option_name: str) -> tuple[int, ...]:
    """Return `codes` as sorted, distinct integers. `option_name` is for the error message."""
    values = list(codes) if isinstance(codes, Iterable) else [codes]
    if not all(isinstance(code, Integral) and 0 <= code <= MAX_CLASS_CODE for code in values):
        raise UsageError(f"{option_name} takes class codes from 0 to {MAX_CLASS_CODE}, not {codes!r}")
    return tuple(sorted({int(code) for code in values}))


def parse_precision(precision: str) -> str:
    """Return the one of `PRECISIONS` that `precision` names, in any letter case."""
    name = str(precision).lower()
    if name not in PRECISIONS:
        raise UsageError(f"--precision cannot be {precision!r}; {format_suggestion(name, PRECISIONS)}")
    return name
