"""What the detectors know of one cell: its points with both classifications, and the ground surfaces."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category, CategoryTable
from lidarseg.evaluation.findings.window import FILE_INDEX, CellWindow

# The columns of a grid row that follow those of `CellWindow`.
CONFIDENCE, POINT_SOURCE_ID, GPS_SECONDS = range(FILE_INDEX + 1, FILE_INDEX + 4)

MIN_CONFIDENCE_PERCENT = 60
SURFACE_TOLERANCE_METERS = 0.3
SLOPE_WINDOW_PIXELS = 7


@dataclass(frozen=True)
class GroundSurface:
    """Rasters of the window that describe a set of ground points. Empty pixels copy the nearest occupied one."""

    elevations: np.ndarray  # NaN if there are no ground points
    distances: np.ndarray  # meters to the nearest occupied pixel
    tolerances: np.ndarray  # meters by which a point on the ground may differ from `elevations`

    @classmethod
    def from_points(cls, window: CellWindow, indices: np.ndarray) -> Self:
        if not len(indices):
            return cls(np.full(window.shape, np.nan), np.full(window.shape, np.inf), np.full(window.shape, np.inf))
        ground = window.summarize_pixels(indices)
        elevations = window.create_raster(ground.pixels, window.z[ground.median], np.nan)
        distances, nearest = ndimage.distance_transform_edt(
            np.isnan(elevations), window.pixel_size, return_indices=True
        )
        elevations = elevations[tuple(nearest)]
        slopes = np.hypot(*np.gradient(ndimage.uniform_filter(elevations, SLOPE_WINDOW_PIXELS), window.pixel_size))
        reach = np.minimum(distances, SLOPE_WINDOW_PIXELS * window.pixel_size / 2) + window.pixel_size / 2
        return cls(elevations, distances, SURFACE_TOLERANCE_METERS + slopes * reach)

    def compute_heights(self, window: CellWindow, indices: np.ndarray) -> np.ndarray:
        """Return the height in meters above the surface of the points at `indices`."""
        return window.z[indices] - self.elevations.ravel()[window.pixels[indices]]

    def get_tolerances(self, window: CellWindow, indices: np.ndarray) -> np.ndarray:
        return self.tolerances.ravel()[window.pixels[indices]]


class AuditCell:
    """A window and the columns that only the audit has. All point arrays are in the window's order."""

    def __init__(self, window: CellWindow, rows: np.ndarray, categories: CategoryTable) -> None:
        self.window, self.categories = window, categories
        self.confidence = rows[:, CONFIDENCE].astype(np.uint8)[window.row_indices]  # percent
        self.point_source_ids = rows[:, POINT_SOURCE_ID].astype(np.int32)[window.row_indices]
        self.gps_seconds = rows[:, GPS_SECONDS].astype(np.int32)[window.row_indices]
        self.delivered = categories.standard.take(window.delivered_codes)
        self.predicted = categories.standard.take(window.suggested_codes)
        self.is_confident = self.confidence >= MIN_CONFIDENCE_PERCENT

    @cached_property
    def ground_indices(self) -> np.ndarray:
        return np.flatnonzero(self.delivered == Category.GROUND)

    @cached_property
    def delivered_ground(self) -> GroundSurface:
        return GroundSurface.from_points(self.window, self.ground_indices)

    @cached_property
    def confirmed_ground(self) -> GroundSurface:
        """The surface of the points that the delivery and the model both classify as ground."""
        is_confirmed = self.predicted[self.ground_indices] == Category.GROUND
        return GroundSurface.from_points(self.window, self.ground_indices[is_confirmed])
