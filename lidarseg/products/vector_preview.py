"""PNG previews of vector products: their outlines over the classes."""

import io
import math
from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw
from scipy import ndimage

from lidarseg.core.progress import ignore_progress
from lidarseg.io.vector_layers import VectorLayer
from lidarseg.products.vectors import ClassifiedSurvey, PointChunk
from lidarseg.schema.class_colors import assign_class_colors
from lidarseg.schema.codes import CLASS_CODE_COUNT

IMAGE_PIXELS = 1600  # along the longer side
MAX_SAMPLE_POINTS = 2_000_000
EXTENT_QUANTILES = (0.0001, 0.9999)  # so that a far outlier does not shrink the picture
FILL_SPACING_FACTOR = 2.5  # an empty pixel takes the class of a point within this many mean spacings
CLASS_OPACITY = 0.7  # over white, so that the outlines stand out
LINE_COLOR, POINT_COLOR = "#000000", "#ff0000"
LINE_PIXELS = 2


def draw_vector_preview(survey: ClassifiedSurvey, layers: Sequence[VectorLayer]) -> bytes:
    """Return a north-up PNG of `layers`, whose geometry is in meters, over the classes of the highest points."""
    stride = math.ceil(survey.point_count / MAX_SAMPLE_POINTS)

    def sample_chunk(chunk: PointChunk) -> np.ndarray:
        return np.vstack([chunk.xyz[:, ::stride], chunk.classification[::stride]])

    x, y, z, classification = np.concatenate(list(survey.map_chunks(sample_chunk, ignore_progress)), axis=1)
    (west, east), (south, north) = np.quantile(x, EXTENT_QUANTILES), np.quantile(y, EXTENT_QUANTILES)
    pixel_size = max(east - west, north - south, 1.0) / IMAGE_PIXELS
    shape = max(round((north - south) / pixel_size), 1), max(round((east - west) / pixel_size), 1)

    def convert_to_pixels(xy: np.ndarray) -> np.ndarray:
        return np.column_stack([xy[:, 0] - west, north - xy[:, 1]]) / pixel_size

    order = np.argsort(z)
    pixels = convert_to_pixels(np.column_stack([x, y])[order])
    image = Image.fromarray(_paint_classes(pixels, classification[order].astype(np.uint8), shape))
    canvas = ImageDraw.Draw(image)
    for layer in layers:
        geometries = shapely.transform(np.array(layer.geometries, object), convert_to_pixels)
        if layer.geometry_type.startswith("Point"):
            for column, row in shapely.get_coordinates(geometries):
                canvas.rectangle((column - 1, row - 1, column + 1, row + 1), POINT_COLOR)
        else:
            for line in shapely.get_rings(geometries) if layer.geometry_type == "Polygon" else geometries:
                canvas.line(list(line.coords), LINE_COLOR, LINE_PIXELS)
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return stream.getvalue()


def _paint_classes(pixels: np.ndarray, classification: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return an RGB image from points' columns and rows, shape (n, 2). Later points cover earlier ones."""
    is_inside = ((pixels >= 0) & (pixels < shape[::-1])).all(axis=1)
    columns, rows = pixels[is_inside].astype(np.int64).T
    empty = CLASS_CODE_COUNT
    raster = np.full(shape, empty, np.int16)
    raster[rows, columns] = classification[is_inside]
    distances, nearest = ndimage.distance_transform_edt(raster == empty, return_indices=True)
    mean_spacing = math.sqrt(raster.size / max(len(rows), 1))
    raster = np.where(distances <= FILL_SPACING_FACTOR * mean_spacing, raster[tuple(nearest)], empty)

    palette = np.full((empty + 1, 3), 255, np.uint8)
    for code, color in assign_class_colors(np.unique(classification).tolist()).items():
        palette[code] = 255 - CLASS_OPACITY * (255 - np.array(list(bytes.fromhex(color[1:]))))
    return palette[raster]
