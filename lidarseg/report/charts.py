"""Charts as inline SVG, which is sharp in print and needs no rasterizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from markupsafe import Markup, escape
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from lidarseg.evaluation.metrics import CONFIDENCE_LEVEL_COUNT, CORRECT
from lidarseg.report.colors import ACCENT_COLOR, GRID_COLOR, MUTED_COLOR, TEXT_COLOR

# Lengths are SVG pixels.
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 52, 14, 10, 42
X_TICK_SPACING, Y_TICK_SPACING = 70, 40
SECTION_WIDTH, MIN_SECTION_HEIGHT, MAX_SECTION_HEIGHT = 940, 70, 210
MAX_LARGE_MARKER_POINTS = 1500
MAX_LARGE_MARKER_EPOCHS = 40
RELIABILITY_BIN_PERCENT = 10
MIN_RELIABILITY_BIN_POINTS = 20
BAR_COLOR = "#c6dbef"


@dataclass
class Chart:
    """Two linear axes, and the SVG elements drawn on them."""

    x_label: str
    y_label: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    width: float = 430  # of the plot area
    height: float = 210
    has_integer_x: bool = False
    elements: list[str] = field(default_factory=list)

    def add_line(self, x: ArrayLike, y: ArrayLike, color: str, is_dashed: bool = False) -> None:
        vertices = " ".join(f"{left:.1f},{top:.1f}" for left, top in self._to_pixels(x, y))
        dashes = 'stroke-dasharray="5 4"' if is_dashed else ""
        self.elements.append(
            f'<polyline points="{vertices}" fill="none" stroke="{color}" stroke-width="1.8" {dashes}/>'
        )

    def add_markers(self, x: ArrayLike, y: ArrayLike, color: str, diameter: float = 6) -> None:
        path = "".join(f"M{left:.1f} {top:.1f}h0" for left, top in self._to_pixels(x, y))
        self.elements.append(f'<path d="{path}" stroke="{color}" stroke-width="{diameter}" stroke-linecap="round"/>')

    def add_bar(self, x_start: float, x_stop: float, value: float, color: str) -> None:
        (left, top), (right, bottom) = self._to_pixels([x_start, x_stop], [value, self.y_range[0]])
        path = f"M{left + 1:.1f} {bottom:.1f}V{top:.1f}H{right - 1:.1f}V{bottom:.1f}"
        self.elements.append(f'<path d="{path}" fill="{color}"/>')

    def render_svg(self) -> Markup:
        view_box = f"0 0 {LEFT_MARGIN + self.width + RIGHT_MARGIN:.0f} {TOP_MARGIN + self.height + BOTTOM_MARGIN:.0f}"
        label = escape(f"{self.y_label} against {self.x_label}")
        return Markup(
            f'<svg viewBox="{view_box}" role="img" aria-label="{label}" font-size="12" text-anchor="middle" '
            f'fill="{MUTED_COLOR}">{"".join(self._render_axes() + self.elements)}</svg>'
        )

    def _to_pixels(self, x: ArrayLike, y: ArrayLike) -> list[list[float]]:
        x_fractions = (np.asarray(x, float) - self.x_range[0]) / (self.x_range[1] - self.x_range[0])
        y_fractions = (np.asarray(y, float) - self.y_range[0]) / (self.y_range[1] - self.y_range[0])
        lefts, tops = LEFT_MARGIN + x_fractions * self.width, TOP_MARGIN + (1 - y_fractions) * self.height
        return np.column_stack([lefts, tops]).tolist()

    def _render_axes(self) -> list[str]:
        bottom, elements = TOP_MARGIN + self.height, []
        for value in compute_ticks(*self.x_range, self.width / X_TICK_SPACING, self.has_integer_x):
            [[left, _]] = self._to_pixels([value], [0])
            elements.append(f'<path d="M{left:.1f} {bottom:.1f}v4" stroke="{MUTED_COLOR}"/>')
            elements.append(_render_text(left, bottom + 17, f"{value:g}"))
        for value in compute_ticks(*self.y_range, self.height / Y_TICK_SPACING):
            [[_, top]] = self._to_pixels([0], [value])
            elements.append(f'<path d="M{LEFT_MARGIN} {top:.1f}h{self.width:.1f}" stroke="{GRID_COLOR}"/>')
            elements.append(_render_text(LEFT_MARGIN - 6, top + 4, f"{value:g}", 'text-anchor="end"'))
        elements.append(f'<path d="M{LEFT_MARGIN} {bottom:.1f}h{self.width:.1f}" stroke="{MUTED_COLOR}"/>')
        elements.append(_render_text(LEFT_MARGIN + self.width / 2, bottom + 35, self.x_label))
        elements.append(_render_text(-TOP_MARGIN - self.height / 2, 12, self.y_label, 'transform="rotate(-90)"'))
        return elements


def compute_ticks(low: float, high: float, interval_count: float, is_integer: bool = False) -> list[float]:
    """Return round values from `low` to `high` that divide the range into about `interval_count` intervals."""
    locator = MaxNLocator(max(round(interval_count) + 1, 3), steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1)
    ticks = np.round(locator.tick_values(low, high), 9) + 0.0  # the addition turns -0.0 into 0.0
    return ticks[(ticks >= low) & (ticks <= high)].tolist()


def draw_reliability_chart(calibration_counts: np.ndarray) -> Markup:
    """Draw accuracy against confidence. `calibration_counts` is as in `compute_calibration_error`."""
    percents = np.arange(CONFIDENCE_LEVEL_COUNT)
    bin_indices = np.minimum(percents, 99) // RELIABILITY_BIN_PERCENT
    level_counts = calibration_counts.sum(1)
    point_counts = np.bincount(bin_indices, level_counts)
    correct_counts = np.bincount(bin_indices, calibration_counts[:, CORRECT])
    confidence_sums = np.bincount(bin_indices, level_counts * percents)
    shown_bins = np.flatnonzero(point_counts >= min(MIN_RELIABILITY_BIN_POINTS, point_counts.max()))
    min_percent = min(float(RELIABILITY_BIN_PERCENT * shown_bins[0]), 50)

    chart = Chart("Confidence, %", "%", (min_percent, 100), (0, 100))
    for index in shown_bins.tolist():
        start = RELIABILITY_BIN_PERCENT * index
        chart.add_bar(start, start + RELIABILITY_BIN_PERCENT, 100 * point_counts[index] / point_counts.sum(), BAR_COLOR)
    chart.add_line((min_percent, 100), (min_percent, 100), MUTED_COLOR, is_dashed=True)
    mean_confidences = confidence_sums[shown_bins] / point_counts[shown_bins]
    accuracies = 100 * correct_counts[shown_bins] / point_counts[shown_bins]
    chart.add_line(mean_confidences, accuracies, ACCENT_COLOR)
    chart.add_markers(mean_confidences, accuracies, ACCENT_COLOR)
    return chart.render_svg()


def create_section_chart(distances: np.ndarray, elevations: np.ndarray, width: float = SECTION_WIDTH) -> Chart:
    """Return empty axes for points in meters. The axes have equal scales unless the elevations would not fit."""
    start = float(distances.min())
    length = max(float(distances.max()) - start, 1)
    low, high = float(elevations.min()) - 1, float(elevations.max()) + 1
    height = float(np.clip(width * (high - low) / length, MIN_SECTION_HEIGHT, MAX_SECTION_HEIGHT))
    high = max(high, low + height * length / width)
    return Chart("Distance, m", "Elevation, m", (start, start + length), (low, high), width, height)


def draw_cross_section(
    positions: np.ndarray, elevations: np.ndarray, groups: Sequence[tuple[np.ndarray, str]]
) -> Markup:
    """Draw points in meters. `groups` are masks with their colors, in drawing order."""
    distances = positions - positions.min()
    chart = create_section_chart(distances, elevations)
    diameter = 2.4 if len(elevations) > MAX_LARGE_MARKER_POINTS else 3.6
    for mask, color in groups:
        chart.add_markers(distances[mask], elevations[mask], color, diameter)
    return chart.render_svg()


def draw_learning_curves(
    label: str, epochs: Sequence[int], series: Sequence[tuple[Sequence[float], str]], best_epoch: int
) -> Markup:
    """Draw `series`, which are values by epoch with a color. Those after the first are dashed.

    A ring marks `best_epoch` on the last.
    """
    values = np.array([series_values for series_values, _ in series], float)
    low, high = float(values.min()), float(values.max())
    margin = max(0.08 * (high - low), 0.02 * abs(high), 1e-3)
    x_range, y_range = (epochs[0] - 0.5, epochs[-1] + 0.5), (max(low - margin, 0), high + margin)
    chart = Chart("Epoch", label, x_range, y_range, has_integer_x=True)
    best_value = values[-1, epochs.index(best_epoch)]
    chart.add_markers([best_epoch], [best_value], TEXT_COLOR, 14)
    chart.add_markers([best_epoch], [best_value], "#fff", 11)
    for index, (series_values, color) in enumerate(series):
        chart.add_line(epochs, series_values, color, is_dashed=index > 0)
        chart.add_markers(epochs, series_values, color, 5 if len(epochs) < MAX_LARGE_MARKER_EPOCHS else 2)
    return chart.render_svg()


def _render_text(left: float, top: float, text: str, attributes: str = "") -> str:
    return f'<text x="{left:.1f}" y="{top:.1f}" {attributes}>{escape(text)}</text>'
