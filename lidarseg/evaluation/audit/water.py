"""Water points that are above or below the level of their water body."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.findings.grouping import Evidence
from lidarseg.evaluation.findings.records import FindingKey, FindingKind
from lidarseg.evaluation.findings.window import CellWindow

LEVEL_TOLERANCE_METERS = 0.25  # waves and ranging noise
# The tolerance grows by these gradients with the distance from the body's center.
MAX_RIVER_GRADIENT, MAX_STREAM_GRADIENT = 0.005, 0.05
MAX_STREAM_HALF_WIDTH_METERS = 5.0
CONNECTION_PIXELS = 3  # water returns are sparse, so pixels this close belong to one body
SEVERITY_PER_CUBIC_METER = 0.3
MAX_COUNTED_OFFSET_METERS = 3.0


def label_water_bodies(window: CellWindow, pixels: np.ndarray) -> np.ndarray:
    """Return the number, from 1, of the connected water body of each of the water `pixels`."""
    is_water = ndimage.maximum_filter(window.create_raster(pixels, True, False), CONNECTION_PIXELS)
    return ndimage.label(is_water)[0].ravel()[pixels]


def detect_unlevel_water(cell: AuditCell) -> Iterator[Evidence]:
    """Yield the delivered water pixels whose median elevation is outside the tolerance of their body's median."""
    window = cell.window
    indices = np.flatnonzero(cell.delivered == Category.WATER)
    if not len(indices):
        return
    water = window.summarize_pixels(indices)
    bodies = label_water_bodies(window, water.pixels)

    def subtract_body_median(values: np.ndarray) -> np.ndarray:
        medians = ndimage.median(values, bodies, np.arange(1, bodies.max() + 1))
        return values - np.asarray(medians)[bodies - 1]

    dx, dy, dz = (subtract_body_median(values[water.median]) for values in (window.x, window.y, window.z))
    is_wet = ndimage.maximum_filter(window.create_raster(water.pixels, True, False), CONNECTION_PIXELS)
    shore_distances = ndimage.distance_transform_edt(is_wet, window.pixel_size).ravel()[water.pixels]
    is_wide = np.bincount(bodies, shore_distances > MAX_STREAM_HALF_WIDTH_METERS) > 0
    gradients = np.where(is_wide[bodies], MAX_RIVER_GRADIENT, MAX_STREAM_GRADIENT)
    is_unlevel = np.abs(dz) > LEVEL_TOLERANCE_METERS + gradients * np.hypot(dx, dy)
    volumes = window.pixel_area * np.minimum(np.abs(dz), MAX_COUNTED_OFFSET_METERS)
    severities = np.repeat(SEVERITY_PER_CUBIC_METER * volumes / water.counts, water.counts)
    is_flagged = np.repeat(is_unlevel, water.counts)
    key = FindingKey(FindingKind.WATER_NOT_LEVEL, Category.WATER.value)
    offsets = np.repeat(np.abs(dz), water.counts)
    yield Evidence(key, indices[is_flagged], severities[is_flagged], offsets[is_flagged], buffer_pixels=2)
