"""Reads a report directory as its user would: the page's text and images, the metrics and the findings layer."""

import base64
import io
import json
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio.raw
import pyproj
import shapely
from PIL import Image


class ReportPage(HTMLParser):
    def __init__(self, directory="report"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(directory, "report.html").read_text("utf-8"))
        self.metrics = json.loads(Path(directory, "metrics.json").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += data

    def read_maps(self, title):
        """Return the RGB arrays of the maps whose title starts with `title`."""
        urls = [image["src"] for tag, image in self.tags if tag == "img" and image["alt"].startswith(title)]
        images = (Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls)
        return [np.asarray(image.convert("RGB"), float) for image in images]


class FindingsLayer(NamedTuple):
    rows: list[dict]
    polygons: np.ndarray
    crs: pyproj.CRS | None


def read_findings(directory="report", layer="findings"):
    metadata, _, geometries, columns = pyogrio.raw.read(Path(directory, "findings.gpkg"), layer=layer)
    rows = [dict(zip(metadata["fields"], values)) for values in zip(*columns)]
    return FindingsLayer(rows, shapely.from_wkb(geometries), metadata["crs"] and pyproj.CRS(metadata["crs"]))
