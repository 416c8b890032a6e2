"""Random changes of one block's return flags and bands."""

import numpy as np

from lidarseg.schema.features import FeatureSpec
from lidarseg.training.augmentation.settings import AugmentationSettings

# Whether the returns and the intensity are hidden. Files without either are the most common case.
HIDDEN_INPUTS = ((True, True), (True, True), (True, False), (False, True))
# Standard deviations of log gains.
COMMON_GAIN_SIGMA, BAND_GAIN_SIGMA, RELATIVE_GAIN_SIGMA = 0.05, 0.08, 0.2
LOG_CONTRAST_RANGE = (-0.7, 0.5)


def augment_bands(
    offsets: np.ndarray, spec: FeatureSpec, settings: AugmentationSettings, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a block's column `offsets` and the scale of `spec`, with gains varied and NaN for hidden columns."""
    offsets, scale = offsets.copy(), spec.scale.copy()
    hides_returns = hides_intensity = False
    if rng.random() < settings.hide:
        hides_returns, hides_intensity = HIDDEN_INPUTS[rng.integers(len(HIDDEN_INPUTS))]
    if hides_returns:
        offsets[: spec.first_band_column] = np.nan
    common_gain = rng.normal(0, COMMON_GAIN_SIGMA)
    for column, band in enumerate(spec.bands, spec.first_band_column):
        is_hidden = hides_intensity if band.field == "intensity" else rng.random() < settings.hide_band
        if is_hidden:
            offsets[column] = np.nan
        elif band.kind == "relative":
            offsets[column] += rng.normal(0, RELATIVE_GAIN_SIGMA)
            scale[column] *= np.exp(rng.uniform(*LOG_CONTRAST_RANGE))
        elif band.kind == "reflectance":
            offsets[column] += common_gain + rng.normal(0, BAND_GAIN_SIGMA)
    return offsets, scale
