"""`Cloud`, from which every command gets its points."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from lidarseg.core.array_store import StoredArray
from lidarseg.core.errors import LidarsegError, attach_file_context
from lidarseg.core.validation import build_dataclass
from lidarseg.io.crs import CoordinateSystem, read_coordinate_system
from lidarseg.io.las.layout import LasLayout
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE, OVERLAP

NOISE_CODES = (LOW_NOISE, HIGH_NOISE)


class Cloud:
    """LAS point records, held as chunks in memory or in an `ArrayStore`.

    Attributes:
        layout: The header, VLRs and point format.
        name: What messages call the cloud.
        units: The value of `--units`.
        input_root: The directory that was searched to find the cloud; see `matches_file_patterns`.
    """

    input_root: Path | None = None

    def __init__(self, layout: LasLayout, chunks: Sequence[StoredArray], name: str, units: str | None = None) -> None:
        self.layout = layout
        self.name = name
        self.units = units
        self.cached_chunks: Sequence[StoredArray] | None = [chunk for chunk in chunks if len(chunk)]
        self.point_count = sum(map(len, chunks))

    def iter_chunks(self, only: Collection[str] | None = None) -> Iterator[np.ndarray]:
        """Yield the point records in order, as arrays of `layout.dtype` that must not be modified.

        With `only`, the values of all fields but these, X, Y and the return numbers are unspecified.
        """
        return (chunk[:] for chunk in self.cached_chunks or ())

    def _read_first_point(self) -> np.ndarray:
        """Return the stored X, Y and Z integers of the first point."""
        first = next(self.iter_chunks())[0]
        return np.array([first[axis] for axis in "XYZ"])

    @cached_property
    def coordinate_system(self) -> CoordinateSystem:
        with attach_file_context(self.name):
            first_points = np.empty((0, 3))
            if self.point_count:
                first_points = self.layout.scale_coordinates(self._read_first_point()[None])
            return read_coordinate_system(self.layout, first_points, self.units)

    @cached_property
    def classes(self) -> tuple[ClassDefinition, ...]:
        """The class definitions that lidarseg recorded in the file, if any."""
        try:
            return tuple(build_dataclass(ClassDefinition, entry) for entry in self.layout.provenance.get("classes", ()))
        except (LidarsegError, TypeError):
            return ()

    @property
    def reserved_codes(self) -> tuple[int, ...]:
        """The class codes that flag a point and do not label it. Formats 0 to 5 have no overlap bit."""
        if not self._has_las_codes:
            return ()
        return NOISE_CODES if self.layout.has_extended_format else (*NOISE_CODES, OVERLAP)

    @property
    def _has_las_codes(self) -> bool:
        """False if the classification holds the labels of a table, in which 7, 12 and 18 are ordinary classes."""
        return not self.layout.provenance.get("own_codes")

    def get_xyz_meters(self, points: np.ndarray) -> np.ndarray:
        """Return the coordinates of the records `points` in meters: float64, shape (3, point_count)."""
        with attach_file_context(self.name):
            return self.coordinate_system.get_xyz_meters(self.layout, points)

    def get_field_values(self, points: np.ndarray, field: str) -> np.ndarray:
        """Return `LasLayout.get_field_values`, with the cloud's name in errors."""
        with attach_file_context(self.name):
            return self.layout.get_field_values(points, field)

    def get_valid_mask(self, points: np.ndarray) -> np.ndarray:
        """Return which of the records `points` are neither withheld nor noise: bool, shape (point_count,)."""
        if not self._has_las_codes:
            return np.ones(len(points), bool)
        codes = self.get_field_values(points, "classification")
        return (self.get_field_values(points, "withheld") == 0) & (codes != LOW_NOISE) & (codes != HIGH_NOISE)


def compute_point_fingerprint(points: np.ndarray) -> np.ndarray:
    """Return the point count and the sums of X and Y.

    Summed over chunks, they identify a cloud regardless of its point order, classes and compression.
    """
    return np.array([len(points), *(points[axis].sum(dtype=np.int64) for axis in "XY")])
