"""The choice of a survey model's inputs besides geometry, and the scaling of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lidarseg.core.errors import FileError, LidarsegError, UsageError, format_suggestion
from lidarseg.features.bands import fit_band
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.layout import normalize_field_name
from lidarseg.schema.features import FUSED_FIELDS, Band, FeatureSpec
from lidarseg.training.labeled_files import LabeledFile
from lidarseg.training.settings import TrainingSettings

FEATURE_GROUPS: dict[str, Sequence[str]] = {
    "geometry": (),
    "xyz": (),
    "returns": (),
    "rgb": ("red", "green", "blue"),
    "fused": FUSED_FIELDS,
}
OPTIONAL_FIELDS = ("intensity", *FUSED_FIELDS)  # left out without an error where all files have them empty


@dataclass(frozen=True)
class InputFields:
    uses_returns: bool
    band_fields: list[str]
    is_explicit: bool  # whether --features named them


def select_input_fields(
    settings: TrainingSettings, clouds: Sequence[Cloud], start_spec: FeatureSpec | None
) -> InputFields:
    """Select the fields of `settings.features`, or else those of `start_spec` and the fused bands or intensity.

    No other field is an input by default, since it could leak the labels.
    """
    if settings.features is None:
        inherited_fields = [band.field for band in start_spec.bands] if start_spec else []
        fused_fields = [field for field in FUSED_FIELDS if any(cloud.layout.find_field(field) for cloud in clouds)]
        # In a fused cloud, a point's intensity is already in its own channel's band.
        fields = [*inherited_fields, *(fused_fields or ["intensity"])]
        uses_returns = start_spec.returns if start_spec else True
    else:
        fields = _resolve_feature_names(settings.features, clouds)
        uses_returns = "returns" in map(str.lower, settings.features)
    label_field = settings.label_field or "classification"
    if label_field.lower() in map(str.lower, fields):
        raise UsageError(f"'{label_field}' holds the labels, so it cannot be one of the --features")
    return InputFields(uses_returns, list(dict.fromkeys(fields)), settings.features is not None)


def fit_feature_spec(fields: InputFields, files: Sequence[LabeledFile], base_spec: FeatureSpec) -> FeatureSpec:
    """Return `base_spec` with the inputs of `fields`, scaled by the training `files`.

    A band that is invariant to intensity scale in `base_spec` stays so.
    """
    relative_bands = {band.field: band for band in base_spec.bands if band.kind == "relative"}
    training_samples = [file.band_samples for file in files if not file.is_validation]
    bands: list[Band] = []
    for field in fields.band_fields:
        band = relative_bands.get(field) or fit_band(field, training_samples)
        if band is not None:
            _require_field(field, files)
            bands.append(band)
        elif fields.is_explicit and field not in OPTIONAL_FIELDS:
            raise LidarsegError(f"the field '{field}' is empty in every training file; leave it out of --features")
    return replace(base_spec, returns=fields.uses_returns, bands=tuple(bands))


def _resolve_feature_names(names: Sequence[str], clouds: Sequence[Cloud]) -> list[str]:
    known_fields = {normalize_field_name(field): field for cloud in clouds for field in cloud.layout.field_names}
    fields: list[str] = []
    for name in names:
        if name.lower() in FEATURE_GROUPS:
            fields.extend(FEATURE_GROUPS[name.lower()])
        elif normalize_field_name(name) in known_fields:
            fields.append(known_fields[normalize_field_name(name)])
        else:
            suggestion = format_suggestion(name, [*FEATURE_GROUPS, *known_fields.values()])
            raise LidarsegError(f"no training file has the field '{name}'; {suggestion}")
    return fields


def _require_field(field: str, files: Sequence[LabeledFile]) -> None:
    for file in files:
        if not file.cloud.layout.find_field(field):
            advice = "fuse it with the same channels as the others" if field in FUSED_FIELDS else "change --features"
            raise FileError(file.name, f"has no field '{field}', which other training files have; {advice}")
