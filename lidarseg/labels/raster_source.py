"""Labels from the pixels of a categorical raster, which is read a window at a time."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from lidarseg.core.errors import FileError
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.gdal_config import disable_gdal_network
from lidarseg.labels.layers import (
    NO_FEATURE,
    CloudExtent,
    FeatureClassifier,
    LabelFeature,
    LabelLayer,
    LayerTransform,
    describe_bounds,
)
from lidarseg.labels.strata import Stratum

WINDOW_PIXELS = 1024
MAX_DISTINCT_VALUES = 65_536


@dataclass(eq=False)
class RasterLabelSource:
    """One band, with a feature for each distinct value over the inputs. See `LabelSource` for the methods."""

    name: str
    features: list[LabelFeature]
    digest: str
    path: Path
    band: int
    values: np.ndarray  # sorted; one for each feature
    crs_wkt: str
    layer_bounds: Sequence[float]

    def covers_extent(self, extent: CloudExtent) -> bool:
        bounds = extent.transform_bounds(self.crs_wkt)
        return bool(np.all(bounds[:2] <= self.layer_bounds[2:]) and np.all(bounds[2:] >= self.layer_bounds[:2]))

    def describe_extent(self) -> str:
        return describe_bounds(self.layer_bounds, self.crs_wkt)

    def sample_features(
        self, xy: np.ndarray, coordinate_system: CoordinateSystem, is_eligible: Mapping[Stratum, np.ndarray]
    ) -> np.ndarray:
        result = np.full(len(xy), NO_FEATURE, np.int32)
        strata = {feature.stratum for feature in self.features if feature.code} & is_eligible.keys()
        if not strata:
            return result
        feature_indices = self._read_feature_indices(LayerTransform(coordinate_system, self.crs_wkt).to_layer(xy))
        for stratum in strata:
            is_member = [feature.code > 0 and feature.stratum is stratum for feature in self.features]
            is_labeled = np.array([*is_member, False])[feature_indices] & is_eligible[stratum]  # NO_FEATURE is last
            result[is_labeled] = feature_indices[is_labeled]
        return result

    def _read_feature_indices(self, layer_xy: np.ndarray) -> np.ndarray:
        result = np.full(len(layer_xy), NO_FEATURE, np.int32)
        with disable_gdal_network(), rasterio.open(self.path) as dataset:
            columns, rows = np.floor(_apply_affine(~dataset.transform, layer_xy.T))
            indices = np.flatnonzero((columns >= 0) & (columns < dataset.width) & (rows >= 0) & (rows < dataset.height))
            columns, rows = columns[indices].astype(np.int64), rows[indices].astype(np.int64)
            window_keys = rows // WINDOW_PIXELS * dataset.width + columns // WINDOW_PIXELS
            order = np.argsort(window_keys, kind="stable")
            for members in np.split(order, np.flatnonzero(np.diff(window_keys[order])) + 1) if len(order) else ():
                pixels = _read_window(dataset, self.band, rows[members[0]], columns[members[0]])
                values = pixels[rows[members] % WINDOW_PIXELS, columns[members] % WINDOW_PIXELS]
                positions = np.searchsorted(self.values, values.data).clip(max=len(self.values) - 1)
                is_known = (self.values[positions] == values.data) & ~np.ma.getmaskarray(values)
                result[indices[members[is_known]]] = positions[is_known]
        return result


def read_raster_source(
    path: Path, name: str, layer: LabelLayer, classifier: FeatureClassifier, extents: list[CloudExtent]
) -> RasterLabelSource:
    """Open a raster, and classify the values that it has within `extents`. `name` is what messages call it."""
    with rasterio.open(path) as dataset:
        if dataset.transform.is_identity:
            raise FileError(name, "is not georeferenced; it needs a geotransform or a world file")
        band = _select_band(name, dataset, layer.field)
        crs_wkt = dataset.crs.to_wkt() if dataset.crs else ""
        corner_x, corner_y = _apply_affine(dataset.transform, _list_corners((0, 0, dataset.width, dataset.height)))
        layer_bounds = (corner_x.min(), corner_y.min(), corner_x.max(), corner_y.max())
        digest = hashlib.sha256(repr((dataset.transform, crs_wkt)).encode())
        values = np.zeros(0, dataset.dtypes[band - 1])
        for extent in extents:
            values = np.union1d(values, _read_values(dataset, band, extent.transform_bounds(crs_wkt), digest))
    if classifier.fixed_code is not None:  # a mask, in which 0 is the background
        values = values[values != 0]
    features = classifier.classify_features(name, values.tolist(), values.tolist())
    digest.update(repr(features).encode())
    return RasterLabelSource(name, features, digest.hexdigest(), path.absolute(), band, values, crs_wkt, layer_bounds)


def _select_band(name: str, dataset: rasterio.DatasetReader, field: str | None) -> int:
    """A `field` that names no band was meant for the vector layers of the same call."""
    band_names = [(description or "").casefold() for description in dataset.descriptions]
    if field and field.casefold() in band_names:
        return band_names.index(field.casefold()) + 1
    if field and field.isdecimal() and 1 <= int(field) <= dataset.count:
        return int(field)
    has_alpha = dataset.count == 2 and dataset.colorinterp[1] == rasterio.enums.ColorInterp.alpha
    if (dataset.count != 1 and not has_alpha) or (field and field.isdecimal()):
        raise FileError(name, f"has {dataset.count} bands; give the number of the one with the classes as --field")
    return 1


def _apply_affine(transform: rasterio.Affine, xy: np.ndarray) -> np.ndarray:
    """Transform coordinates of shape (2, n)."""
    matrix = np.reshape(transform, (3, 3))
    return matrix[:2, :2] @ xy + matrix[:2, 2:]


def _list_corners(bounds: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the X and the Y of a box's four corners, shape (2, 4)."""
    min_x, min_y, max_x, max_y = bounds
    return np.array([[min_x, max_x, max_x, min_x], [min_y, min_y, max_y, max_y]], float)


def _read_window(dataset: rasterio.DatasetReader, band: int, row: int, column: int) -> np.ma.MaskedArray:
    """Read the window that contains a pixel."""
    window = Window(column - column % WINDOW_PIXELS, row - row % WINDOW_PIXELS, WINDOW_PIXELS, WINDOW_PIXELS)
    return dataset.read(band, window=window.crop(dataset.height, dataset.width), masked=True)


def _read_values(dataset: rasterio.DatasetReader, band: int, bounds: np.ndarray, digest: "hashlib._Hash") -> np.ndarray:
    """Return the distinct valid values within `bounds`, and add the pixels there to `digest`."""
    values = np.zeros(0, dataset.dtypes[band - 1])
    if np.isnan(bounds).any():
        return values
    columns, rows = np.floor(_apply_affine(~dataset.transform, _list_corners(bounds))).astype(np.int64)
    row_stop, column_stop = min(rows.max() + 1, dataset.height), min(columns.max() + 1, dataset.width)
    for row in range(max(rows.min(), 0), row_stop, WINDOW_PIXELS):
        for column in range(max(columns.min(), 0), column_stop, WINDOW_PIXELS):
            window = Window(column, row, min(WINDOW_PIXELS, column_stop - column), min(WINDOW_PIXELS, row_stop - row))
            pixels = dataset.read(band, window=window, masked=True)
            digest.update(pixels.filled(0).tobytes())
            valid_values = pixels.compressed()
            values = np.union1d(values, valid_values[np.isfinite(valid_values)])
            if len(values) > MAX_DISTINCT_VALUES:
                raise FileError(
                    dataset.name, f"has over {MAX_DISTINCT_VALUES:,} distinct values, so they are no classes"
                )
    return values
