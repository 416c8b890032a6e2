"""Opening label layers of either kind, and sampling them as one stack in which later layers win."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import rasterio.errors  # before pyogrio, as in lidarseg.io.vector_layers

# isort: split
import numpy as np
import pyogrio.errors

from lidarseg.core.errors import FileError, attach_file_context, format_suggestion
from lidarseg.core.progress import logger
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.gdal_config import disable_gdal_network
from lidarseg.labels.layers import (
    NO_FEATURE,
    CloudExtent,
    FeatureClassifier,
    LabelFeature,
    LabelLayer,
    LabelSource,
    describe_bounds,
)
from lidarseg.labels.raster_source import read_raster_source
from lidarseg.labels.strata import Stratum
from lidarseg.labels.vector_source import TABLE_SUFFIXES, list_vector_layers, read_vector_source

VECTOR_ERRORS = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError)


@dataclass(eq=False)
class LayerStack:
    """The features of all layers, numbered in order."""

    sources: list[LabelSource]

    @cached_property
    def features(self) -> list[LabelFeature]:
        return [feature for source in self.sources for feature in source.features]

    @cached_property
    def strata(self) -> set[Stratum]:
        """The strata of the features that have a class."""
        return {feature.stratum for feature in self.features if feature.code}

    def covers_extent(self, extent: CloudExtent) -> bool:
        """Return whether a feature may lie within `extent`."""
        return any(source.covers_extent(extent) for source in self.sources)

    def sample_features(
        self, xy: np.ndarray, coordinate_system: CoordinateSystem, is_eligible: Mapping[Stratum, np.ndarray]
    ) -> np.ndarray:
        """As `LabelSource.sample_features`, with indices into `features`."""
        result = np.full(len(xy), NO_FEATURE, np.int32)
        first_index = 0
        for source in self.sources:
            with attach_file_context(source.name):
                indices = source.sample_features(xy, coordinate_system, is_eligible)
            np.copyto(result, first_index + indices, where=indices != NO_FEATURE)
            first_index += len(source.features)
        return result


def locate_layer(layer: LabelLayer) -> tuple[Path, str | None]:
    """Return the local file of `layer`, and the layer name after a colon, if it has one."""
    text = str(layer.path)
    if Path(text).exists():
        return Path(text), None
    file_name, _, layer_name = text.rpartition(":")
    if file_name and Path(file_name).exists():
        return Path(file_name), layer_name
    is_remote = ":/" in text[2:] or text.startswith("/vsi")
    raise FileError(text, "is not a local file; download the layer first" if is_remote else "does not exist")


def read_layer_stack(layers: Sequence[tuple[LabelLayer, FeatureClassifier]], extents: list[CloudExtent]) -> LayerStack:
    """Read `layers` within the inputs' `extents`. A file whose features miss all of them is refused."""
    sources: list[LabelSource] = []
    for layer, classifier in layers:
        with attach_file_context(layer.path), disable_gdal_network(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # GDAL's remarks on files that it reads; its errors are raised
            file_sources = _read_sources(layer, classifier, extents)
            if not any(source.covers_extent(extent) for source in file_sources for extent in extents):
                raise FileError(layer.path, _describe_mismatch(file_sources, extents))
        if not any(feature.code for source in file_sources for feature in source.features):
            raise FileError(layer.path, "has no feature or pixel with a class over the inputs")
        sources += file_sources
    if any(extent.coordinate_system.crs is None for extent in extents):
        logger.info("An input has no CRS, so the layers are taken to be in its coordinates.")
    return LayerStack(sources)


def _read_sources(layer: LabelLayer, classifier: FeatureClassifier, extents: list[CloudExtent]) -> list[LabelSource]:
    path, selected_name = locate_layer(layer)
    path = path.absolute()  # GDAL takes some relative names, such as "PG:...", for connection strings
    try:
        layer_names, vector_error = list_vector_layers(path), "it has no layer with geometry"
    except VECTOR_ERRORS as error:
        layer_names, vector_error = [], str(error)
    if not layer_names and selected_name is None:
        try:
            return [read_raster_source(path, str(layer.path), layer, classifier, extents)]
        except rasterio.errors.RasterioError as error:
            cause = (error.__cause__ or error) if "not recognized" in vector_error else vector_error
            raise FileError(layer.path, f"cannot be read as a vector or raster layer: {cause}") from None
    if selected_name is not None and selected_name not in layer_names:
        raise FileError(
            layer.path, f"has no vector layer '{selected_name}'; {format_suggestion(selected_name, layer_names)}"
        )

    sources = []
    for layer_name in [selected_name] if selected_name else layer_names:
        name = f"{layer.path}:{layer_name}" if len(layer_names) > 1 and not selected_name else str(layer.path)
        try:
            sources.append(read_vector_source(path, layer_name, name, layer, classifier, extents))
        except VECTOR_ERRORS as error:
            raise FileError(name, f"cannot be read: {error}") from None
    if not any(sources):
        hint = "; its first line must name a column WKT, or x and y" if path.suffix.lower() in TABLE_SUFFIXES else ""
        raise FileError(layer.path, f"has no features with geometry{hint}")
    return [source for source in sources if source is not None]


def _describe_mismatch(sources: list[LabelSource], extents: list[CloudExtent]) -> str:
    crs_wkt = extents[0].coordinate_system.to_wkt()
    bounds = np.array([e.transform_bounds("") for e in extents if e.coordinate_system.to_wkt() == crs_wkt])
    cloud_extent = describe_bounds([*bounds[:, :2].min(axis=0), *bounds[:, 2:].max(axis=0)], crs_wkt)
    layer_extent = " and ".join(source.describe_extent() for source in sources)
    return f"does not overlap the points: the layer covers {layer_extent}, and the points {cloud_extent}; check the CRS"
