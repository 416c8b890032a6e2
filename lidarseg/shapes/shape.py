"""An object as every reader returns it. Its points are read on demand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.core.validation import require_condition

MAX_OBJECT_POINTS = 2_000_000
MAX_PART_CODE = 255

ShapePoints = tuple[np.ndarray, np.ndarray | None]
"""Coordinates of shape (point_count, 3 or more), and each point's part code if the source has parts."""


@dataclass(frozen=True)
class Shape:
    name: str
    path: Path
    category: str | None
    split: str | None  # "train" or "test"
    load_points: Callable[[], ShapePoints]
    y_up: bool = False
    unit_meters: float | None = None  # None if the scale is arbitrary, as in CAD models

    def read_points(self) -> ShapePoints:
        """Return validated float64 coordinates of shape (point_count, 3), and int64 part codes or None."""
        with translate_parser_errors(self.name):
            xyz, parts = self.load_points()
            require_condition(xyz.ndim == 2 and xyz.shape[1] >= 3 and len(xyz) > 0, "has no points with x, y and z")
            xyz = xyz[:, :3].astype(np.float64)
            require_condition(bool(np.isfinite(xyz).all()), "has coordinates that are not numbers")
            if parts is None:
                return xyz, None
            require_condition(parts.shape == (len(xyz),), f"has {len(xyz):,} points, but {parts.size:,} part labels")
            is_valid_code = (parts % 1 == 0) & (parts >= 0) & (parts <= MAX_PART_CODE)
            require_condition(bool(is_valid_code.all()), f"needs parts from 0 to {MAX_PART_CODE}")
            return xyz, parts.astype(np.int64)


@contextmanager
def translate_parser_errors(file: object) -> Iterator[None]:
    """Raise a `FileError` that names `file` in place of the exceptions of NumPy's and Python's parsers."""
    try:
        with attach_file_context(file):
            yield
    except (ValueError, TypeError, IndexError, KeyError, EOFError, BadZipFile, ZlibError) as error:
        raise FileError(file, f"is damaged, or not in the layout that its name implies ({error})") from None
