"""Value ranges of a table's columns, which decide how LAS can store them."""

from dataclasses import dataclass

import numpy as np

from lidarseg.io.tabular.columns import AXES
from lidarseg.schema.codes import OVERLAP

MAX_COORDINATE_DECIMALS = 12
ROUNDING_TOLERANCE_ULPS = 4
MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass
class ColumnStatistics:
    """Accumulated over all chunks of the column that holds `field`."""

    field: str
    minimum: float = np.inf
    maximum: float = -np.inf
    has_missing_values: bool = False
    decimal_count: int = 0  # that the values need; counted beyond 1 only for coordinates
    fits_float32: bool = True
    has_overlap_class: bool = False

    @property
    def magnitude(self) -> float:
        """The largest absolute value."""
        return max(-self.minimum, self.maximum)

    @property
    def extent(self) -> float:
        """The width of the range."""
        return self.maximum - self.minimum

    def add_values(self, values: np.ndarray) -> None:
        """Include `values`, float64 of shape (row_count,)."""
        is_finite = np.isfinite(values)
        if not is_finite.all():
            self.has_missing_values = True
            values = values[is_finite]
        if not len(values):
            return
        self.minimum = min(self.minimum, values.min())
        self.maximum = max(self.maximum, values.max())
        max_decimals, tolerance = 1, 0.0
        if self.field in AXES:
            max_decimals, tolerance = MAX_COORDINATE_DECIMALS, ROUNDING_TOLERANCE_ULPS * np.spacing(self.magnitude)
        while self.decimal_count < max_decimals and np.abs(values.round(self.decimal_count) - values).max() > tolerance:
            self.decimal_count += 1
        if self.fits_float32:
            self.fits_float32 = self.magnitude <= MAX_FLOAT32 and bool((values.astype("f4") == values).all())
        if self.field == "classification":
            self.has_overlap_class |= bool((values == OVERLAP).any())

    def is_integer_within(self, minimum: float, maximum: float) -> bool:
        """Return whether every row has a whole number from `minimum` to `maximum`."""
        is_integer = not self.has_missing_values and self.decimal_count == 0
        return is_integer and minimum <= self.minimum and self.maximum <= maximum
