"""Top-down, hillshaded maps of a sample of points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from lidarseg.evaluation.sampling import compute_stride
from lidarseg.io.crs import CoordinateSystem
from lidarseg.report.colors import (
    ERROR_RAMP,
    NEUTRAL_COLOR,
    RAMP_STEP_COUNT,
    TEXT_COLOR,
    UNCERTAINTY_RAMP,
    parse_hex_colors,
    quantize_ramp,
)
from lidarseg.report.sites import Site

if TYPE_CHECKING:
    from shapely import Geometry

POINTS_PER_PIXEL = 2.6
MAX_MAP_PIXELS = 1400  # along the longer side
NO_POINT = -1
MIN_FILL_NEIGHBORS = 4
# The covered area is estimated on a coarse grid.
POINTS_PER_COARSE_PIXEL, MAX_COARSE_PIXELS, MAX_AREA_ESTIMATE_POINTS = 50, 200, 400_000
SHADE_COUNT = 7  # few enough for a PNG with a palette
LEVEL_SHADE = SHADE_COUNT - 2
BRIGHTNESS_PER_SHADE = 0.06
MIN_RAMP_CONFIDENCE_PERCENT = 40
MIN_OUTLINED_MAP_PIXELS = 900
STRETCH_QUANTILES, MAX_STRETCH_POINTS, STRETCH_GAMMA = (0.01, 0.99), 50_000, 0.8


@dataclass(frozen=True)
class MapLayer:
    """A map with its key: class codes, or a color ramp with a label at each end, or neither for false color."""

    title: str
    image: Image.Image
    codes: Sequence[int] = ()
    ramp: Sequence[str] = ()
    ramp_labels: tuple[str, str] = ("", "")
    shows_markers: bool = False

    @property
    def is_false_color(self) -> bool:
        return not (self.codes or self.ramp)


class SiteMap:
    """The points of a site on a grid of pixels. Rasters are indexed [row from the north, column]."""

    def __init__(self, site: Site) -> None:
        self.points, self.coordinate_system, self.file_names = site.points, site.coordinate_system, site.file_names
        self.west, self.north = float(self.points.x.min()), float(self.points.y.max())
        x, y = self.points.x - self.west, self.north - self.points.y
        self.pixel_size = _choose_pixel_size(x, y)  # meters
        columns, rows = (x / self.pixel_size).astype(np.intp), (y / self.pixel_size).astype(np.intp)
        self.width, self.height = int(columns.max()) + 1, int(rows.max()) + 1
        self.pixel_indices = rows * self.width + columns

        max_elevations = np.full(self.width * self.height, -np.inf, np.float32)
        np.maximum.at(max_elevations, self.pixel_indices, self.points.z)
        highest_indices = np.flatnonzero(self.points.z == max_elevations[self.pixel_indices])
        top_indices = np.full((self.height, self.width), NO_POINT)
        top_indices.ravel()[self.pixel_indices[highest_indices]] = highest_indices
        self.top_indices = _fill_gaps(_fill_gaps(top_indices))  # the point that each pixel shows

    @property
    def size_meters(self) -> tuple[float, float]:
        return self.width * self.pixel_size, self.height * self.pixel_size

    @property
    def scale_bar(self) -> tuple[str, float]:
        """A round length as text, and its fraction of the map's width."""
        max_length = self.size_meters[0] / 4
        power = 10.0 ** np.floor(np.log10(max_length))
        length = float(max(step for step in (1, 2, 5) if step * power <= max_length * 1.000001) * power)
        return f"{length / 1000:g} km" if length >= 1000 else f"{length:g} m", length / self.size_meters[0]

    @cached_property
    def hillshade(self) -> np.ndarray:
        """A raster from 0 to `SHADE_COUNT - 1`, lit from the north-west."""
        z = np.pad(np.where(self.top_indices == NO_POINT, np.nan, self.points.z[self.top_indices]), 1, "edge")
        center, north, west = z[1:-1, 1:-1], z[:-2, 1:-1], z[1:-1, :-2]
        slopes = np.nan_to_num(center - (north + west) / 2) / self.pixel_size
        saturated_slopes = slopes / (0.8 + np.abs(slopes))
        return np.rint(LEVEL_SHADE + 4 * saturated_slopes).clip(0, SHADE_COUNT - 1).astype(np.uint8)

    def locate_point(self, coordinate_system: CoordinateSystem, x: float, y: float) -> tuple[float, float] | None:
        """Return a position in meters as fractions of the map's width and height, or None if it is off the map."""
        x_fraction, y_fraction = (x - self.west) / self.size_meters[0], (self.north - y) / self.size_meters[1]
        is_inside = 0 <= x_fraction <= 1 and 0 <= y_fraction <= 1
        if is_inside and coordinate_system.is_same_metric_space(self.coordinate_system):
            return x_fraction, y_fraction
        return None

    def draw_classes(self, title: str, codes: np.ndarray, palette: Mapping[int, str]) -> MapLayer:
        """Draw `codes`, one for each point, in the colors of `palette`."""
        present_codes = np.flatnonzero(np.bincount(codes)).tolist()
        color_indices = np.searchsorted(present_codes, np.arange(256)).take(codes[self.top_indices])
        colors = parse_hex_colors(palette[code] for code in present_codes)
        return MapLayer(title, self._render_image(color_indices, colors), present_codes)

    def draw_errors(self) -> MapLayer:
        error_rates = self._average_by_pixel(self.points.true_codes != self.points.predicted_codes)
        return self._draw_ramp("Errors", error_rates, ERROR_RAMP, ("all correct", "all incorrect"))

    def draw_confidence(self) -> MapLayer:
        mean_confidence = self._average_by_pixel(self.points.confidence, self.points.confidence > 0)
        uncertainty = (100 - mean_confidence) / (100 - MIN_RAMP_CONFIDENCE_PERCENT)
        labels = "100%", f"{MIN_RAMP_CONFIDENCE_PERCENT}% or less"
        return self._draw_ramp("Confidence", uncertainty, UNCERTAINTY_RAMP, labels, shows_markers=True)

    def draw_saliency(self, title: str) -> MapLayer:
        """Draw a sample whose `confidence` holds the saliency."""
        return self._draw_ramp(title, self.points.confidence[self.top_indices] / 100, UNCERTAINTY_RAMP, ("0%", "100%"))

    def draw_false_color(self) -> MapLayer | None:
        """Draw MIR, NIR and Green as red, green and blue, each stretched separately. No data is dark."""
        if not np.isfinite(self.points.bands).any():
            return None
        pixels = np.zeros((self.height, self.width, 3), np.uint8)
        for channel, band in enumerate(self.points.bands.T):
            has_value = np.isfinite(band)
            values = band[has_value]
            if len(values):
                low, high = np.quantile(values[:: compute_stride(len(values), MAX_STRETCH_POINTS)], STRETCH_QUANTILES)
                means = self._average_by_pixel(np.where(has_value, band, 0), has_value)
                stretched = np.nan_to_num((means - low) / max(high - low, 1e-9)).clip(0, 1)
                pixels[..., channel] = 255 * stretched**STRETCH_GAMMA
        pixels[self.top_indices == NO_POINT] = 255
        return MapLayer("False color", Image.fromarray(pixels))

    def draw_outlines(self, image: Image.Image, geometries: Sequence["Geometry"]) -> Image.Image:
        """Return `image`, a layer of this map, enlarged and with the outlines of polygonal `geometries` in meters."""
        zoom = max(MIN_OUTLINED_MAP_PIXELS // max(image.size), 1)
        outlined = image.convert("RGB").resize((zoom * self.width, zoom * self.height), Image.Resampling.NEAREST)
        draw = ImageDraw.Draw(outlined)
        for geometry in geometries:
            for polygon in getattr(geometry, "geoms", [geometry]):
                x, y = np.array(polygon.exterior.coords).T
                vertices = np.column_stack([x - self.west, self.north - y]) * zoom / self.pixel_size
                draw.line(vertices.ravel().tolist(), TEXT_COLOR, width=2)
        return outlined

    def _draw_ramp(
        self,
        title: str,
        fractions: np.ndarray,
        ramp: Sequence[str],
        labels: tuple[str, str],
        shows_markers: bool = False,
    ) -> MapLayer:
        """Draw a raster of `fractions` from 0 to 1. NaN is gray."""
        colors = parse_hex_colors([*quantize_ramp(ramp), NEUTRAL_COLOR])
        color_indices = np.nan_to_num(np.rint(fractions.clip(0, 1) * (RAMP_STEP_COUNT - 1)), nan=RAMP_STEP_COUNT)
        return MapLayer(title, self._render_image(color_indices, colors), (), ramp, labels, shows_markers)

    def _render_image(self, color_indices: np.ndarray, colors: np.ndarray) -> Image.Image:
        """Return the hillshaded image of `colors[color_indices]`, white where there are no points."""
        brightness = 1 + BRIGHTNESS_PER_SHADE * (np.arange(SHADE_COUNT) - LEVEL_SHADE)
        shaded_colors = (colors[:, None] * brightness[:, None]).reshape(-1, 3)
        palette = np.vstack([[255, 255, 255], shaded_colors]).clip(0, 255).astype(np.uint8)
        palette_indices = 1 + color_indices.astype(np.int16) * SHADE_COUNT + self.hillshade
        palette_indices[self.top_indices == NO_POINT] = 0
        if len(palette) > 256:
            return Image.fromarray(palette[palette_indices])
        image = Image.fromarray(palette_indices.astype(np.uint8))
        image.putpalette(palette.tobytes())
        return image

    def _average_by_pixel(self, values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the mean over all points of each pixel, or NaN. `values` must be 0 outside `mask`."""
        sums = np.bincount(self.pixel_indices, values, self.top_indices.size)
        counts = np.bincount(self.pixel_indices, mask, self.top_indices.size)
        return (sums / np.where(counts, counts, np.nan))[self.pixel_indices[self.top_indices]]


def _choose_pixel_size(x: np.ndarray, y: np.ndarray) -> float:
    """Return the size in meters that gives `POINTS_PER_PIXEL` over the covered area. `x` and `y` start at 0."""
    extent = max(x.max(), y.max(), 1.0)
    coarse_size = extent / np.clip(np.sqrt(len(x) / POINTS_PER_COARSE_PIXEL), 1, MAX_COARSE_PIXELS)
    stride = compute_stride(len(x), MAX_AREA_ESTIMATE_POINTS)
    columns, rows = (x[::stride] / coarse_size).astype(int), (y[::stride] / coarse_size).astype(int)
    covered_area = np.count_nonzero(np.bincount(columns * (MAX_COARSE_PIXELS + 1) + rows)) * coarse_size**2
    return float(max(np.sqrt(POINTS_PER_PIXEL * covered_area / len(x)), extent / MAX_MAP_PIXELS))


def _fill_gaps(top_indices: np.ndarray) -> np.ndarray:
    """Give the pixels that sampling left empty by chance a neighbor's point. Modifies `top_indices`."""
    rows, columns = np.nonzero(top_indices == NO_POINT)
    padded = np.pad(top_indices, 1, "reflect")
    neighbors = np.array([padded[rows + i, columns + j] for i in range(3) for j in range(3)])
    is_enclosed = (neighbors != NO_POINT).sum(0) >= MIN_FILL_NEIGHBORS
    top_indices[rows, columns] = np.where(is_enclosed, neighbors.max(0), NO_POINT)
    return top_indices
