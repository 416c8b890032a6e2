"""The maps of a report: the layers of each of the largest sites, with numbered markers."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lidarseg.core.parallel import map_parallel
from lidarseg.evaluation.sampling import PointSample
from lidarseg.io.crs import CoordinateSystem
from lidarseg.report.document import abbreviate_list
from lidarseg.report.figures import draw_map_sheet, encode_image
from lidarseg.report.maps import MapLayer, SiteMap
from lidarseg.report.sites import find_sites

MAX_SITES = 12
MAX_SHEET_LAYERS = 4

Legend = Mapping[int, tuple[str, str]]
"""The name and the color of each class code."""


class MapMarker(NamedTuple):
    coordinate_system: CoordinateSystem
    x: float  # meters
    y: float


@dataclass(frozen=True)
class AtlasEntry:
    site: SiteMap
    name: str
    layers: list[MapLayer]
    image_urls: list[str]  # data URLs, one for each layer
    markers: list[tuple[int, float, float]]  # the rank, and fractions of the map's width and height
    column_count: int


@dataclass(frozen=True)
class Atlas:
    entries: list[AtlasEntry]
    site_count: int  # including those that are not drawn
    sample_count: int
    legend: Legend  # of the classes that the maps show

    def draw_overview(self, caption: str) -> bytes:
        """Return a PNG of the largest site."""
        entry = self.entries[0]
        layers = sorted(entry.layers, key=lambda layer: not layer.is_false_color)[:MAX_SHEET_LAYERS]
        return draw_map_sheet(entry.site, layers, self.legend, caption)


def build_atlas(
    samples: Sequence[PointSample],
    draw_layers: Callable[[SiteMap], list[MapLayer]],
    legend: Legend,
    markers: Sequence[MapMarker],
) -> Atlas:
    """Draw the sites of `samples` with `draw_layers`. `markers` are numbered from 1."""
    sites, site_count = find_sites(samples, MAX_SITES)
    site_maps = list(map(SiteMap, sites))
    entries = []
    for site, layers in zip(site_maps, map_parallel(draw_layers, site_maps)):
        positions = [site.locate_point(*marker) for marker in markers]
        entry = AtlasEntry(
            site=site,
            name=abbreviate_list([Path(name).name for name in site.file_names]),
            layers=layers,
            image_urls=list(map_parallel(_encode_data_url, layers)),
            markers=[(rank, *position) for rank, position in enumerate(positions, 1) if position],
            column_count=len(layers) if len(sites) > 1 else _choose_column_count(site, len(layers)),
        )
        entries.append(entry)
    shown_codes = {code for entry in entries for layer in entry.layers for code in layer.codes}
    shown_legend = {code: key for code, key in legend.items() if code in shown_codes}
    return Atlas(entries, site_count, sum(len(sample.points) for sample in samples), shown_legend)


def _choose_column_count(site: SiteMap, layer_count: int) -> int:
    """Return the number of maps in a row of the page, for a report with one site."""
    aspect_ratio = site.width / site.height
    if layer_count == 1 or aspect_ratio > (1.4 if layer_count == 2 else 2.4):
        return 1
    return 2 if layer_count in (2, 4) and aspect_ratio > 1 / 1.6 else 3


def _encode_data_url(layer: MapLayer) -> str:
    if layer.is_false_color:
        return "data:image/jpeg;base64," + base64.b64encode(encode_image(layer.image, "jpeg")).decode()
    return "data:image/png;base64," + base64.b64encode(encode_image(layer.image)).decode()
