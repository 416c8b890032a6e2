"""The colors of the page, and ramps from light to dark. Class colors are in `schema.class_colors`."""

from collections.abc import Iterable, Sequence

import numpy as np

TEXT_COLOR = "#1c2733"
MUTED_COLOR = "#5b6875"
ACCENT_COLOR = "#1f5c8b"
GRID_COLOR = "#e4e8ec"
ERROR_COLOR = "#b2182b"
NEUTRAL_COLOR = "#cfd4d9"
ERROR_RAMP = ("#eceef0", "#f4a582", ERROR_COLOR, "#67001f")
UNCERTAINTY_RAMP = ("#f6f4ea", "#fdd98a", "#f59340", "#c73e4c", "#6a176e", "#1b0c41")
MATRIX_RAMP = ("#ffffff", "#c6dbef", "#6baed6", ACCENT_COLOR)
RAMP_STEP_COUNT = 12
MIN_WHITE_TEXT_FRACTION = 0.66


def parse_hex_colors(colors: Iterable[str]) -> np.ndarray:
    """Convert colors such as "#1c2733" to RGB values from 0 to 255, shape (color_count, 3)."""
    return np.array([list(bytes.fromhex(color[1:])) for color in colors], float)


def interpolate_ramp(ramp: Sequence[str], fractions: np.ndarray) -> np.ndarray:
    """Return the RGB values, shape (len(fractions), 3), at `fractions` from 0 to 1 along `ramp`."""
    stops = np.linspace(0, 1, len(ramp))
    return np.stack([np.interp(fractions, stops, channel) for channel in parse_hex_colors(ramp).T], -1)


def quantize_ramp(ramp: Sequence[str]) -> list[str]:
    """Return the `RAMP_STEP_COUNT` colors of `ramp` that maps use."""
    return [_format_hex_color(color) for color in interpolate_ramp(ramp, np.linspace(0, 1, RAMP_STEP_COUNT))]


def get_matrix_colors(fraction: float) -> tuple[str, str]:
    """Return the background and the text color of a confusion matrix cell that holds `fraction` of its row."""
    background = interpolate_ramp(MATRIX_RAMP, np.sqrt([fraction]))[0]  # the square root keeps small fractions visible
    return _format_hex_color(background), "#ffffff" if fraction > MIN_WHITE_TEXT_FRACTION else TEXT_COLOR


def get_marker_color(class_color: str) -> str:
    """Return `class_color`, or a darker gray if it is the light gray that dots on white would not show."""
    return "#b0b0b0" if class_color == "#dddddd" else class_color


def _format_hex_color(rgb: np.ndarray) -> str:
    return "#" + bytes(rgb.round().astype(np.uint8)).hex()
