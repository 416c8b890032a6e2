"""Checking a survey's bands against a model's, and estimating their gains."""

from collections.abc import Sequence

import numpy as np

from lidarseg.core.errors import FileError, UsageError
from lidarseg.features.bands import BandSamples, find_missing_fields
from lidarseg.io.cloud import Cloud
from lidarseg.schema.features import FUSED_FIELDS, FeatureSpec

MAX_GAIN_RATIO = 3.0  # a factor beyond the training files' range that land cover does not explain
MAX_SHIFT_DEVIATION_BITS, MAX_COMMON_SHIFT_DEVIATION_BITS = 0.22, 0.45  # for one band, and for all bands together

Gain = str | float | Sequence[float] | None


def require_fields(spec: FeatureSpec, cloud: Cloud, is_fallback_model: bool = False) -> None:
    """Raise a `FileError` if `cloud` lacks a band. With `is_fallback_model`, also if it is fused."""
    if is_fallback_model and cloud.layout.is_fused:
        remedies = "run 'lidarseg train --data DIR', or add --model bundled to classify it by geometry"
        raise FileError(cloud.name, f"is a fused cloud, and no trained model was found; {remedies}")
    if missing_fields := find_missing_fields(spec, cloud):
        raise FileError(
            cloud.name, f"lacks {', '.join(missing_fields)}, which the model needs; {_suggest_remedy(missing_fields)}"
        )


def _suggest_remedy(fields: Sequence[str]) -> str:
    if set(fields) & set(FUSED_FIELDS):
        return "fuse its channels first: lidarseg fuse C1 C2 C3 -o FUSED.laz"
    return "use a model trained without them"


def get_checked_fields(spec: FeatureSpec) -> list[str]:
    """Return the bands whose absolute scale matters."""
    return [band.field for band in spec.bands if band.kind != "relative"]


def parse_gains(spec: FeatureSpec, gain: Gain) -> dict[str, float] | None:
    """Return the factor for each reflectance band, or None for `auto`."""
    if isinstance(gain, str) and gain.lower() == "auto":
        return None
    fields = [band.field for band in spec.bands if band.kind == "reflectance"]
    if gain is None:
        return dict.fromkeys(fields, 1.0)
    try:
        numbers = np.array(gain.split(",") if isinstance(gain, str) else gain, float).ravel()
    except ValueError:
        numbers = np.array([np.nan])
    if not np.all((numbers > 0) & (numbers < np.inf)) or (fields and len(numbers) not in (1, len(fields))):
        raise UsageError(f"--gain takes 'auto', one positive number, or one for each of: {', '.join(fields)}")
    return dict(zip(fields, np.resize(numbers, len(fields)).tolist()))


def estimate_gains(spec: FeatureSpec, samples: BandSamples) -> dict[str, float]:
    """Return the factor that brings each reflectance band's brightness to that of the training set.

    Exports differ by bit shifts, so factors near a power of two are rounded to it; the remainder is land cover.
    """
    bands = [band for band in spec.bands if band.kind == "reflectance"]
    log_factors = np.log2([band.quantiles[-1] / samples.compute_brightness(band.field) for band in bands])
    log_factors = np.nan_to_num(log_factors)  # an empty band keeps its scale
    if len(bands) > 1:
        common_shift = round(float(log_factors.mean()))
        if np.abs(log_factors - common_shift).max() < MAX_COMMON_SHIFT_DEVIATION_BITS:
            log_factors[:] = common_shift
    return {band.field: _round_gain(float(log_factor)) for band, log_factor in zip(bands, log_factors)}


def _round_gain(log_factor: float) -> float:
    shift = round(log_factor)
    return 2.0**shift if abs(log_factor - shift) < MAX_SHIFT_DEVIATION_BITS else float(f"{2**log_factor:.3g}")


def check_band_scale(
    spec: FeatureSpec, gains: dict[str, float], name: str, tile_samples: BandSamples, survey_samples: BandSamples
) -> None:
    """Raise a `FileError` for the tile `name` if a band is empty, or far from the model's scale after `gains`.

    Water or shadow can make one tile dark, so darkness and emptiness are judged over its survey.
    """
    empty_fields = [
        field for field in get_checked_fields(spec) if field != "intensity" and survey_samples.is_empty(field)
    ]
    if empty_fields:
        raise FileError(
            name, f"has no values in {', '.join(empty_fields)}, which the model needs; {_suggest_remedy(empty_fields)}"
        )
    bands = [band for band in spec.bands if band.kind == "reflectance"]
    for band in bands:
        min_brightness, max_brightness = band.brightness
        is_too_bright = (
            tile_samples.compute_brightness(band.field) * gains[band.field] > MAX_GAIN_RATIO * max_brightness
        )
        if (
            is_too_bright
            or survey_samples.compute_brightness(band.field) * gains[band.field] < min_brightness / MAX_GAIN_RATIO
        ):
            samples = tile_samples if is_too_bright else survey_samples
            ratio = samples.compute_brightness(band.field) * gains[band.field] / band.quantiles[-1]
            suggested_gains = ",".join(f"{gain:g}" for gain in estimate_gains(spec, samples).values())
            raise FileError(
                name, f"its {band.field} is {ratio:.3g} times the model's; add --gain {suggested_gains} or --gain auto"
            )
