"""Standalone PNG figures for slides and documents. Pillow draws them in less time than importing pyplot takes."""

import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lidarseg.evaluation.metrics import Scores
from lidarseg.report.colors import MUTED_COLOR, TEXT_COLOR, get_matrix_colors, interpolate_ramp
from lidarseg.report.maps import MapLayer, SiteMap

MAX_MATRIX_CLASSES = 40
MAX_LABEL_CHARACTERS = 28
# Lengths are pixels.
MARGIN = 20
LABEL_FONT_SIZE, NOTE_FONT_SIZE = 15, 12
MATRIX_CELL_HEIGHT, MIN_MATRIX_TEXT_WIDTH, MAX_MATRIX_HEADING_WIDTH = 58, 56, 130
STACKED_MAP_WIDTH, MAP_ROW_WIDTH, MAX_MAP_HEIGHT, MIN_PANEL_WIDTH = 1200, 1400, 700, 320
PANEL_TITLE_HEIGHT, PANEL_FOOTER_HEIGHT = 42, 28
LEGEND_LINE_HEIGHT, SWATCH_SIZE, RAMP_WIDTH = 26, 16, 100


def encode_image(image: Image.Image, image_format: Literal["png", "jpeg"] = "png") -> bytes:
    stream = io.BytesIO()
    image.save(stream, image_format, compress_level=3, quality=85)
    return stream.getvalue()


def draw_confusion_matrix(scores: Scores) -> bytes:
    """Return a PNG of the point counts and their fractions of each row, for the classes with the most support."""
    class_indices = np.sort(np.argsort(-scores.support, kind="stable")[:MAX_MATRIX_CLASSES])
    names, font = [_shorten_label(scores.names[index]) for index in class_indices], _load_font(LABEL_FONT_SIZE)
    name_width, count_width = int(max(map(font.getlength, names))), font.getlength(f"{scores.matrix.max():,}")
    cell_width = int(max(count_width, min(name_width, MAX_MATRIX_HEADING_WIDTH), MIN_MATRIX_TEXT_WIDTH)) + 18
    has_rotated_headings = name_width > cell_width - 6
    left, top = name_width + 62, 56 + (name_width if has_rotated_headings else 20)
    grid_width, grid_height = cell_width * len(names), MATRIX_CELL_HEIGHT * len(names)
    image = Image.new("RGB", (left + grid_width + MARGIN, top + grid_height + 44), "white")
    draw = ImageDraw.Draw(image)

    draw.text((left + grid_width / 2, 24), "Prediction", TEXT_COLOR, _load_font(17), "mm")
    _draw_rotated_text(image, "Truth", 17, 24, top + grid_height / 2 + 22)
    for position, (class_index, name) in enumerate(zip(class_indices, names)):
        row_top, column_center = top + MATRIX_CELL_HEIGHT * position, left + cell_width * (position + 0.5)
        draw.text((left - 10, row_top + MATRIX_CELL_HEIGHT / 2), name, TEXT_COLOR, font, "rm")
        if has_rotated_headings:
            _draw_rotated_text(image, name, LABEL_FONT_SIZE, column_center, top - 8)
        else:
            draw.text((column_center, top - 14), name, TEXT_COLOR, font, "mm")
        for column, count in enumerate(scores.matrix[class_index, class_indices].tolist()):
            fraction = count / max(scores.support[class_index], 1)
            _draw_matrix_cell(draw, left + cell_width * column, row_top, cell_width, count, fraction)
    caption = f"OA {scores.oa:.2%}, mIoU {scores.miou:.2%}"
    draw.text((image.width - MARGIN, image.height - 22), caption, MUTED_COLOR, _load_font(13), "rm")
    return encode_image(image)


def draw_map_sheet(
    site: SiteMap, layers: Sequence[MapLayer], legend: Mapping[int, tuple[str, str]], caption: str
) -> bytes:
    """Return a PNG of `layers` in a row, or in a column if `site` is wide. `legend` has each code's name and color."""
    is_stacked = site.width > 2 * site.height
    max_map_width = STACKED_MAP_WIDTH if is_stacked else MAP_ROW_WIDTH / max(len(layers), 2.2)
    scale = min(max_map_width / site.width, MAX_MAP_HEIGHT / site.height)
    map_size = max(round(site.width * scale), 1), max(round(site.height * scale), 1)
    panel_width = max(map_size[0], MIN_PANEL_WIDTH) + MARGIN
    panel_height = PANEL_TITLE_HEIGHT + map_size[1] + PANEL_FOOTER_HEIGHT
    column_count, row_count = (1, len(layers)) if is_stacked else (len(layers), 1)
    sheet_width, font = MARGIN + column_count * panel_width, _load_font(LABEL_FONT_SIZE)

    entries, left, line_center = [], float(MARGIN), row_count * panel_height + 22
    for code in sorted({code for layer in layers for code in layer.codes}):
        name, color = _shorten_label(legend[code][0]), legend[code][1]
        entry_width = SWATCH_SIZE + 8 + font.getlength(name)
        if left + entry_width > sheet_width:
            left, line_center = MARGIN, line_center + LEGEND_LINE_HEIGHT
        entries.append((left, line_center, name, color))
        left += entry_width + 22

    image = Image.new("RGB", (sheet_width, line_center + 2 * LEGEND_LINE_HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for left, center, name, color in entries:
        draw.rectangle(
            (left, center - SWATCH_SIZE / 2, left + SWATCH_SIZE, center + SWATCH_SIZE / 2), color, MUTED_COLOR
        )
        draw.text((left + SWATCH_SIZE + 7, center), name, TEXT_COLOR, font, "lm")
    draw.text((MARGIN, line_center + 30), caption, MUTED_COLOR, _load_font(14), "lm")
    for index, layer in enumerate(layers):
        row, column = divmod(index, column_count)
        corner = MARGIN + column * panel_width, PANEL_TITLE_HEIGHT + row * panel_height
        _draw_map_panel(image, site, layer, corner, map_size)
    return encode_image(image)


def _draw_map_panel(
    image: Image.Image, site: SiteMap, layer: MapLayer, corner: tuple[int, int], map_size: tuple[int, int]
) -> None:
    """Draw `layer` at `corner`, with its title above it and its ramp or the scale bar below."""
    (left, top), draw, font = corner, ImageDraw.Draw(image), _load_font(NOTE_FONT_SIZE)
    draw.text((left, top - 16), _shorten_label(layer.title), TEXT_COLOR, _load_font(18), "lm")
    image.paste(layer.image.convert("RGB").resize(map_size, Image.Resampling.BICUBIC), corner)
    footer_center = top + map_size[1] + PANEL_FOOTER_HEIGHT // 2
    if not layer.ramp:
        label, fraction = site.scale_bar
        bar_right = left + fraction * map_size[0]
        draw.line((left, footer_center, bar_right, footer_center), TEXT_COLOR, 3)
        draw.text((bar_right + 6, footer_center), label, MUTED_COLOR, font, "lm")
        return
    low_label, high_label = layer.ramp_labels
    ramp_left = left + font.getlength(low_label) + 6
    for offset, color in enumerate(interpolate_ramp(layer.ramp, np.linspace(0, 1, RAMP_WIDTH)).astype(int).tolist()):
        draw.line((ramp_left + offset, footer_center - 5, ramp_left + offset, footer_center + 5), tuple(color))
    draw.text((left, footer_center), low_label, MUTED_COLOR, font, "lm")
    draw.text((ramp_left + RAMP_WIDTH + 6, footer_center), high_label, MUTED_COLOR, font, "lm")


def _draw_matrix_cell(draw: ImageDraw.ImageDraw, left: int, top: int, width: int, count: int, fraction: float) -> None:
    background, text_color = get_matrix_colors(fraction)
    draw.rectangle((left, top, left + width, top + MATRIX_CELL_HEIGHT), background, "#dfe4e8")
    if count:
        draw.text((left + width / 2, top + 21), f"{count:,}", text_color, _load_font(LABEL_FONT_SIZE), "mm")
        draw.text((left + width / 2, top + 40), f"{fraction:.1%}", text_color, _load_font(NOTE_FONT_SIZE), "mm")


def _draw_rotated_text(image: Image.Image, text: str, font_size: int, center_x: float, bottom: float) -> None:
    font = _load_font(font_size)
    mask = Image.new("L", (int(font.getlength(text)) + 1, font_size + 6))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    corner = int(center_x - mask.height / 2), int(bottom - mask.width)
    image.paste(TEXT_COLOR, corner, mask.rotate(90, expand=True))


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's font, since Pillow's own lacks the letters of most languages."""
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)  # Pillow 10.1 does not accept a Path


def _shorten_label(label: str) -> str:
    label = " ".join(label.split())
    return label if len(label) <= MAX_LABEL_CHARACTERS else label[: MAX_LABEL_CHARACTERS - 1] + "…"
