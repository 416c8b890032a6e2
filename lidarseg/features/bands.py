"""Reading the value columns of a cloud, and estimating the scaling of its bands."""

from collections.abc import Mapping, Sequence

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.io.cloud import Cloud
from lidarseg.schema.features import COLOR_FIELDS, FUSED_FIELDS, MAX_BAND_VALUE, Band, FeatureSpec

QUANTILES = (0.1, 0.5, 0.9)
SAMPLES_PER_CHUNK = 2000
MIN_POINTS_TO_CALL_EMPTY = 20  # fewer points may have equal values by chance
MAX_BRIGHTNESS_RATIO = 2.0  # training files that differ by more come from several scanners
MIN_SPREAD = 0.05


def read_band(cloud: Cloud, points: np.ndarray, field: str) -> np.ndarray:
    """Return the values of `field` in the records `points`, with no-data as NaN."""
    name = cloud.layout.find_field(field)
    if name is None:
        raise FileError(cloud.name, f"has no field '{field}'")
    return cloud.get_field_values(points, name)


def find_missing_fields(spec: FeatureSpec, cloud: Cloud) -> list[str]:
    """Return the bands of `spec` that `cloud` does not have."""
    return [band.field for band in spec.bands if not cloud.layout.find_field(band.field)]


def read_value_columns(
    spec: FeatureSpec, cloud: Cloud, points: np.ndarray, gains: Mapping[str, float] | None = None
) -> list[np.ndarray]:
    """Return one array for each of `spec.columns`. A band whose entry in `gains` is NaN is read as missing."""
    columns = []
    if spec.returns:
        return_number = cloud.get_field_values(points, "return_number")
        return_count = cloud.get_field_values(points, "number_of_returns")
        columns.append((return_number < return_count) & (return_number > 0))
        columns.append((return_number > 1) & (return_count > 1))
    for band in spec.bands:
        gain = (gains or {}).get(band.field, 1.0)
        values = read_band(cloud, points, band.field)
        columns.append(np.full(len(points), np.nan) if np.isnan(gain) else band.transform_values(values, gain))
    return columns


class BandSamples:
    """A uniform subsample of some fields of one or more clouds, from which quantiles are estimated."""

    def __init__(self, fields: Sequence[str]) -> None:
        self._chunks: dict[str, list[np.ndarray]] = {field: [] for field in fields}
        self._sample_count = 0

    @property
    def fields(self) -> list[str]:
        return list(self._chunks)

    @classmethod
    def merge_samples(cls, files: Sequence["BandSamples"]) -> "BandSamples":
        merged = cls(files[0].fields)
        for file in files:
            merged._sample_count += file._sample_count
            for field, chunks in merged._chunks.items():
                chunks += file._chunks[field]
        return merged

    def add_points(self, cloud: Cloud, points: np.ndarray) -> None:
        stride = -(-len(points) // SAMPLES_PER_CHUNK) | 1  # odd, because channels and returns alternate
        sample = points[::stride]
        sample = sample[cloud.get_valid_mask(sample)]
        self._sample_count += len(sample)
        for field, chunks in self._chunks.items():
            if cloud.layout.find_field(field):
                values = read_band(cloud, sample, field).astype(np.float64)
                chunks.append(values[np.abs(values) < MAX_BAND_VALUE].astype(np.float32))

    def is_empty(self, field: str) -> bool:
        return not len(self.get_values(field)) and self._sample_count > MIN_POINTS_TO_CALL_EMPTY

    def get_values(self, field: str) -> np.ndarray:
        """Return the sampled values, or none if the band is absent, all no-data, or constant."""
        values = np.concatenate([[], *self._chunks[field]])
        return values if len(values) and values.min() < values.max() else values[:0]

    def compute_brightness(self, field: str) -> float:
        """Return the 90% quantile, which depends less on land cover than the median does; NaN for an empty band."""
        values = self.get_values(field)
        positive_values = values[values > 0]
        return float(np.quantile(positive_values, QUANTILES[-1])) if len(positive_values) else np.nan


def fit_band(field: str, files: Sequence[BandSamples]) -> Band | None:
    """Return the scaling of `field` over the training files, or None if it is empty in all of them."""
    values = np.concatenate([samples.get_values(field) for samples in files])
    if not len(values):
        return None
    if field not in ("intensity", *FUSED_FIELDS, *COLOR_FIELDS) or not (values > 0).any():
        return Band(field, "number", tuple(np.quantile(values, QUANTILES).tolist()), float(values.std()))
    brightness = [samples.compute_brightness(field) for samples in files]
    min_brightness, max_brightness = float(np.nanmin(brightness)), float(np.nanmax(brightness))
    if field == "intensity" and max_brightness > MAX_BRIGHTNESS_RATIO * min_brightness:
        return Band(field, "relative")
    quantiles = tuple(np.quantile(values[values > 0], QUANTILES).tolist())
    spread = float(Band(field, "reflectance", quantiles).transform_values(values).std())
    return Band(field, "reflectance", quantiles, max(spread, MIN_SPREAD), (min_brightness, max_brightness))
