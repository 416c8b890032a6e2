"""Classes that change at the edge between two tiles, on a surface that continues across it."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lidarseg.evaluation.audit.categories import Category
from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.findings.grouping import Evidence
from lidarseg.evaluation.findings.records import FindingKey, FindingKind

# A transect is a line of pixels across the edge, at these offsets. The pixel at 0 may hold points of both tiles.
TRANSECT_OFFSETS = (-2, -1, 1, 2)
MAX_STEP_METERS = 1.5  # between the two sides of a continuous surface
MAX_CANOPY_STEP_METERS = 5.0
EDGE_WINDOW_PIXELS = 7  # along the edge
MIN_CHANGED_FRACTION = 0.55  # of that window; thinned ground and object outlines change in fewer pixels
SEVERITY_PER_METER = 1.0


def detect_tile_edge_changes(cell: AuditCell) -> Iterator[Evidence]:
    """Yield the edge pixels whose top point the model classifies as the adjacent tile does, and not as its own."""
    window = cell.window
    if window.file_indices.min() == window.file_indices.max():
        return
    tops = window.summarize_pixels(np.arange(len(window.z)))
    raster = window.create_raster(tops.pixels, tops.highest, -1)
    orientations = (raster, raster[::-1], raster.T, raster.T[::-1])
    suspects, references = np.concatenate([_find_changes(cell, oriented) for oriented in orientations], axis=1)
    category_pairs = np.column_stack([cell.delivered[suspects], cell.delivered[references]])
    for category_pair in np.unique(category_pairs, axis=0):
        indices = np.unique(suspects[(category_pairs == category_pair).all(1)])
        key = FindingKey(FindingKind.TILE_EDGE, *category_pair.tolist())
        severities = np.full(len(indices), SEVERITY_PER_METER * window.pixel_size)
        yield Evidence(key, indices, severities, buffer_pixels=2)


def _find_changes(cell: AuditCell, top_indices: np.ndarray) -> np.ndarray:
    """Find the changes along axis 0 of the raster `top_indices` whose suspect side comes first.

    Return the indices of the suspect points and of the points across the edge: shape (2, change_count).
    """
    window, margin = cell.window, max(TRANSECT_OFFSETS)
    stop = len(top_indices) - margin
    transects = np.stack([top_indices[margin + offset : stop + offset] for offset in TRANSECT_OFFSETS])
    _, suspects, references, _ = transects

    def changes_at_center(values: np.ndarray) -> np.ndarray:
        outer_first, inner_first, inner_second, outer_second = values[transects]
        return (outer_first == inner_first) & (inner_first != inner_second) & (inner_second == outer_second)

    expected = cell.delivered[references]
    max_steps = np.where(expected == Category.VEGETATION, MAX_CANOPY_STEP_METERS, MAX_STEP_METERS)
    is_change = (transects >= 0).all(0) & changes_at_center(window.file_indices) & changes_at_center(cell.delivered)
    is_change &= cell.is_confident[suspects] & (cell.predicted[suspects] == expected)
    is_change &= np.abs(window.z[suspects] - window.z[references]) <= max_steps
    changed_fractions = ndimage.uniform_filter1d(is_change.astype(float), EDGE_WINDOW_PIXELS, axis=1, mode="constant")
    is_change &= changed_fractions >= MIN_CHANGED_FRACTION
    is_change[:-1] &= ~is_change[1:]  # two consecutive transects find an edge that lies on a pixel boundary
    return np.stack([suspects[is_change], references[is_change]])
