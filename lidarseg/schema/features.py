"""The inputs of a model: geometric features by name, return flags, and bands with their scaling."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal

import numpy as np

from lidarseg.core.validation import require_condition

CHANNEL_NAMES = {1: "mir", 2: "nir", 3: "green"}
FUSED_FIELDS = tuple(f"intensity_{name}" for name in CHANNEL_NAMES.values())
COLOR_FIELDS = ("red", "green", "blue", "nir")
RETURN_COLUMNS = ("more returns follow", "returns came before")
LOG_OFFSET = 0.05  # fraction of the median added before the logarithm, so that noise near zero does not dominate
MAX_BAND_VALUE = 1e30  # keeps sums of values finite in float32
MIN_INTENSITY_RANGE = 1e-3  # of the logarithm; a block with less has constant intensity


@dataclass(frozen=True)
class Band:
    """One field of the points as a network input. The attribute names are keys of stored models.

    A `reflectance` band is a logarithm on the training scale, a `relative` band is a logarithm minus the block's
    mean, and a `number` band is linear.
    """

    field: str
    kind: Literal["reflectance", "relative", "number"]
    quantiles: tuple[float, ...] = (1.0, 1.0, 1.0)  # 10%, 50% and 90% of the training set
    spread: float = 0.5  # standard deviation after `transform_values`
    brightness: tuple[float, ...] = (1.0, 1.0)  # minimum and maximum of the training files' 90% quantiles

    def __post_init__(self) -> None:
        message = f"invalid scaling of band '{self.field}'"
        require_condition(len(self.quantiles) == 3 and len(self.brightness) == 2 and self.spread > 0, message)
        require_condition(self.kind == "number" or min(self.quantiles[1:] + self.brightness) > 0, message)

    def transform_values(self, values: np.ndarray, gain: float = 1.0) -> np.ndarray:
        """Convert raw field values to the network's scale. NaN marks missing values, in the input and the result."""
        median = self.quantiles[1]
        if self.kind == "number":
            return (values - median).clip(-MAX_BAND_VALUE, MAX_BAND_VALUE)
        values = values.astype(np.float32)
        if self.kind == "relative":
            values[values <= 0] = np.nan
            return np.log(values)
        return np.log(values.clip(0, MAX_BAND_VALUE) * np.float32(gain / median) + np.float32(LOG_OFFSET))


@dataclass(frozen=True)
class FeatureSpec:
    """The value columns of a point, in order: two return flags if `returns` is set, then the bands."""

    returns: bool = True
    bands: tuple[Band, ...] = ()

    @property
    def columns(self) -> list[str]:
        return [*RETURN_COLUMNS[: self.first_band_column], *(band.field for band in self.bands)]

    @property
    def first_band_column(self) -> int:
        return len(RETURN_COLUMNS) if self.returns else 0

    @cached_property
    def pairs(self) -> np.ndarray:
        """Column indices, shape (pair_count, 2), whose ratios are inputs: among fused bands, and among colors."""
        columns = {band.field: self.columns.index(band.field) for band in self.bands if band.kind == "reflectance"}
        groups = ([columns[name] for name in group if name in columns] for group in (FUSED_FIELDS, COLOR_FIELDS))
        return np.array([pair for group in groups for pair in combinations(group, 2)], np.int64).reshape(-1, 2)

    @property
    def names(self) -> list[str]:
        """The network inputs derived from the value columns, in order. Fine-tuning matches weights by these."""
        columns = self.columns
        ratios = [f"{columns[first]} to {columns[second]}" for first, second in self.pairs]
        return [*columns, *(f"no {column}" for column in columns), *ratios]

    @cached_property
    def scale(self) -> np.ndarray:
        """The factor that gives each value column unit variance."""
        return np.array([1.0] * self.first_band_column + [1 / band.spread for band in self.bands], np.float32)

    def compute_offsets(self, values: np.ndarray) -> np.ndarray:
        """Return the value to subtract from each column in one block, or NaN where a column has no information.

        `values` holds the block's voxel means, shape (voxel_count, column_count).
        """
        offsets = np.zeros(values.shape[1], np.float32)
        if self.returns and not values[:, : self.first_band_column].any():
            offsets[: self.first_band_column] = np.nan
        for column, band in enumerate(self.bands, self.first_band_column):
            if band.field != "intensity":
                continue
            known_values = values[~np.isnan(values[:, column]), column]
            if not len(known_values) or np.ptp(known_values) < MIN_INTENSITY_RANGE:
                offsets[column] = np.nan
            elif band.kind == "relative":
                offsets[column] = known_values.mean(dtype=np.float64)
        return offsets
