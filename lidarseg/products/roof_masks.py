"""The roofs within one cell of the grid, traced on a world-aligned raster. Lengths are in meters."""

import threading
from dataclasses import dataclass

import numpy as np
import rasterio.features
import shapely
import shapely.geometry
from scipy import ndimage
from scipy.spatial import KDTree

CELL_SIZE_METERS = 128.0
HALO_METERS = 16.0
PIXEL_METERS = 0.25
HALO_PIXELS = round(HALO_METERS / PIXEL_METERS)
CELL_PIXELS = round(CELL_SIZE_METERS / PIXEL_METERS)
RASTER_PIXELS = CELL_PIXELS + 2 * HALO_PIXELS

DENSITY_WINDOW_METERS = 4.0
DENSITY_QUANTILE = 0.6  # of the windows with roof points; above the median because those at an edge are partly empty
MAX_SPACING_METERS = 2.0
# Radii of morphological closings, in point spacings. Gaps below the first are always roof, since ground seen under
# eaves lies there. Gaps below the second are roof unless a ground point is nearer than a roof point.
SOLID_RADIUS_FACTOR, MIN_SOLID_RADIUS_METERS = 0.9, 0.4
BRIDGED_RADIUS_FACTOR, MIN_BRIDGED_RADIUS_METERS = 2.0, 1.0
EDGE_MARGIN_FACTOR = 0.4  # point spacings by which a roof may extend past its outermost points
MIN_WIDTH_PIXELS = 3  # narrower parts are walls and fences
ELEVATION_STEP_METERS = 0.02
GROUND_SAMPLE_STRIDE_PIXELS = 4

_POLYGONIZE_LOCK = threading.Lock()  # rasterio changes the warning filters while it traces, which threads share


@dataclass(frozen=True)
class RoofPart:
    """The part of a connected roof that lies in one cell."""

    outline: shapely.Polygon  # in world meters, along pixel edges
    spacing: float  # between roof points
    elevation_bins: np.ndarray  # the distinct Z of its roof points, in steps of ELEVATION_STEP_METERS
    elevation_counts: np.ndarray
    ground_elevations: np.ndarray  # Z of the terrain point nearest to each sample of the outline
    hole_markers: np.ndarray  # (n, 2): samples of open ground beside the part, which tell a courtyard from a void


def trace_roof_parts(roof_xyz: np.ndarray, ground_xyz: np.ndarray, corner: np.ndarray) -> list[RoofPart]:
    """Return the roof parts in a cell whose south-west corner is at the world coordinates `corner`.

    `roof_xyz` and `ground_xyz`, shape (n, 3), are relative to `corner` in X and Y, and include the cell's halo.
    """
    if not len(roof_xyz):
        return []
    roof_pixels, ground_pixels = _locate_pixels(roof_xyz), _locate_pixels(ground_xyz)
    spacing = _estimate_spacing(roof_pixels)
    mask, open_ground = _compute_roof_mask(_rasterize_pixels(roof_pixels), _rasterize_pixels(ground_pixels), spacing)

    cell = (slice(HALO_PIXELS, -HALO_PIXELS),) * 2
    labels = np.zeros(mask.shape, np.int32)
    labels[cell], part_count = ndimage.label(mask[cell])
    if not part_count:
        return []
    elevations = _group_by_label(roof_xyz[:, 2], labels[roof_pixels], part_count)

    is_edge_sample = mask & ~ndimage.binary_erosion(mask) & (labels > 0)
    edge_rows, edge_columns = (indices[::GROUND_SAMPLE_STRIDE_PIXELS] for indices in np.nonzero(is_edge_sample))
    edge_xy = (np.column_stack([edge_columns, edge_rows]) + 0.5) * PIXEL_METERS - HALO_METERS
    nearest_ground = _find_nearest_ground(ground_xyz, open_ground[ground_pixels], edge_xy)
    ground_samples = _group_by_label(nearest_ground, labels[edge_rows, edge_columns], part_count)

    transform = rasterio.Affine(PIXEL_METERS, 0, corner[0], 0, PIXEL_METERS, corner[1])
    with _POLYGONIZE_LOCK:
        shapes = list(rasterio.features.shapes(labels[cell], mask[cell], transform=transform))
    parts = []
    for geometry, label in shapes:
        index = int(label) - 1
        steps = np.rint(elevations[index] / ELEVATION_STEP_METERS).astype(np.int32)
        ground = ground_samples[index][np.isfinite(ground_samples[index][:, 2])]
        outline = shapely.geometry.shape(geometry)
        bins, counts = np.unique(steps, return_counts=True)
        parts.append(RoofPart(outline, spacing, bins, counts, ground[:, 2], ground[:, :2] + corner))
    return parts


def _locate_pixels(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column of each point."""
    pixels = (np.floor(xyz[:, :2] / PIXEL_METERS).astype(np.int32) + HALO_PIXELS).clip(0, RASTER_PIXELS - 1)
    return pixels[:, 1], pixels[:, 0]


def _rasterize_pixels(pixels: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    raster = np.zeros((RASTER_PIXELS, RASTER_PIXELS), bool)
    raster[pixels] = True
    return raster


def _estimate_spacing(roof_pixels: tuple[np.ndarray, np.ndarray]) -> float:
    """Return the typical distance between occupied roof pixels, which stacked wall points do not shorten."""
    window_pixels = round(DENSITY_WINDOW_METERS / PIXEL_METERS)
    window_count = RASTER_PIXELS // window_pixels
    counts = _rasterize_pixels(roof_pixels).reshape(window_count, window_pixels, window_count, -1).sum(axis=(1, 3))
    return min(DENSITY_WINDOW_METERS / np.sqrt(np.quantile(counts[counts > 0], DENSITY_QUANTILE)), MAX_SPACING_METERS)


def _measure_distances(raster: np.ndarray) -> np.ndarray:
    """Return the distance in meters from each pixel to the nearest set pixel."""
    if not raster.any():
        return np.full(raster.shape, np.inf)
    return ndimage.distance_transform_edt(~raster) * PIXEL_METERS


def _compute_roof_mask(has_roof: np.ndarray, has_ground: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the roofs, and that of the ground pixels that are not under a roof."""
    roof_distances = _measure_distances(has_roof)
    solid_radius = max(SOLID_RADIUS_FACTOR * spacing, MIN_SOLID_RADIUS_METERS)
    bridged_radius = max(BRIDGED_RADIUS_FACTOR * spacing, MIN_BRIDGED_RADIUS_METERS)
    is_solid = _measure_distances(roof_distances > solid_radius) > solid_radius
    is_bridged = _measure_distances(roof_distances > bridged_radius) > bridged_radius - EDGE_MARGIN_FACTOR * spacing
    open_ground = has_ground & ~is_solid
    mask = is_solid | (is_bridged & (roof_distances < _measure_distances(open_ground)))
    mask = ndimage.binary_opening(mask, np.ones((MIN_WIDTH_PIXELS, MIN_WIDTH_PIXELS), bool))
    return mask, open_ground


def _find_nearest_ground(ground_xyz: np.ndarray, is_open: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return the open ground point nearest to each of `xy`, shape (n, 3), or NaN if there is none."""
    open_xyz = ground_xyz[is_open]
    if not len(open_xyz):
        return np.full((len(xy), 3), np.nan)
    return open_xyz[KDTree(open_xyz[:, :2], balanced_tree=False, compact_nodes=False).query(xy)[1]]


def _group_by_label(values: np.ndarray, labels: np.ndarray, label_count: int) -> list[np.ndarray]:
    """Return the rows of `values` for each label from 1 to `label_count`."""
    order = np.argsort(labels, kind="stable")
    return np.split(values[order], np.searchsorted(labels[order], np.arange(1, label_count + 1)))[1:]
