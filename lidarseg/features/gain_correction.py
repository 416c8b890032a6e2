"""Detection of a band whose gain differs from the training data's by too little for `check_band_scale` to refuse it.

A gain multiplies the dark, median and bright quantiles of a band alike. Other land cover does not: forest lowers the
dark quantile only, and a tile of one cover, such as water, has a narrower distribution than the training data.
"""

import numpy as np

from lidarseg.features.bands import QUANTILES, BandSamples
from lidarseg.features.gain import MAX_GAIN_RATIO
from lidarseg.schema.features import Band, FeatureSpec

MIN_CORRECTED_RATIO = 1.8  # smaller differences are within the variation of land cover
MAX_RATIO_DISAGREEMENT = 1.35  # between the ratios of the median and of the bright quantile
MAX_NARROWING = 1.5  # of the range from the dark to the bright quantile; forest may widen it by any factor
MIN_SAMPLE_COUNT = 200


def estimate_gain_corrections(spec: FeatureSpec, samples: BandSamples) -> dict[str, float]:
    """Return, by field, the factor that brings each reflectance band of a survey to the model's scale.

    Bands that need no correction are left out, and so are those beyond MAX_GAIN_RATIO, which need an explicit gain.
    If any band is much narrower than in training, the survey has too few kinds of cover to correct any.
    """
    corrections = {}
    for band in spec.bands:
        if band.kind != "reflectance":
            continue
        values = samples.get_values(band.field)
        values = values[values > 0]
        if len(values) < MIN_SAMPLE_COUNT:
            continue
        dark, median, bright = np.quantile(values, QUANTILES)
        training_dark, _, training_bright = band.quantiles
        if training_bright * dark > MAX_NARROWING * training_dark * bright:
            return {}
        if factor := _estimate_correction(band, median, bright):
            corrections[band.field] = factor
    return corrections


def _estimate_correction(band: Band, median: float, bright: float) -> float | None:
    _, training_median, training_bright = band.quantiles
    median_ratio, bright_ratio = training_median / median, training_bright / bright
    factor = float(np.sqrt(median_ratio * bright_ratio))
    min_brightness, max_brightness = band.brightness

    is_large = max(factor, 1 / factor) >= MIN_CORRECTED_RATIO
    ratios_agree = max(median_ratio / bright_ratio, bright_ratio / median_ratio) <= MAX_RATIO_DISAGREEMENT
    is_like_training_file = min_brightness <= bright <= max_brightness
    is_refused = not min_brightness / MAX_GAIN_RATIO <= bright <= max_brightness * MAX_GAIN_RATIO
    if is_large and ratios_agree and not is_like_training_file and not is_refused:
        return float(f"{factor:.3g}")
    return None
