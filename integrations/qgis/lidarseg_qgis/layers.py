"""Loading of results into the project, in the class colors of lidarseg's reports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qgis.core import (
    QgsMapLayer,
    QgsPointCloudCategory,
    QgsPointCloudClassifiedRenderer,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingLayerPostProcessorInterface,
    QgsProcessingUtils,
    QgsProviderRegistry,
)
from qgis.PyQt.QtGui import QColor

from .commands import ClassStyle

CLASS_ATTRIBUTE = "Classification"
NEVER_CLASSIFIED = 0
CLASS_CODES_BY_LAYER = {"buildings": 6, "wires": 14, "encroachments": 5}

# QGIS calls a styler after its algorithm has been deleted, and does not keep the Python object alive.
_attached_stylers: list[QgsProcessingLayerPostProcessorInterface] = []


class PointCloudStyler(QgsProcessingLayerPostProcessorInterface):
    """Gives a point cloud one category for each entry of `class_styles`."""

    def __init__(self, class_styles: Mapping[int, ClassStyle]) -> None:
        super().__init__()
        self.class_styles = class_styles

    def postProcessLayer(self, layer: QgsMapLayer, context: QgsProcessingContext, _: QgsProcessingFeedback) -> None:
        categories = [
            QgsPointCloudCategory(code, QColor(style.color), style.name)
            for code, style in sorted(self.class_styles.items())
        ]
        layer.setRenderer(QgsPointCloudClassifiedRenderer(CLASS_ATTRIBUTE, categories))


class VectorStyler(QgsProcessingLayerPostProcessorInterface):
    """Draws every feature of a vector layer in `color`."""

    def __init__(self, color: str) -> None:
        super().__init__()
        self.color = color

    def postProcessLayer(self, layer: QgsMapLayer, context: QgsProcessingContext, _: QgsProcessingFeedback) -> None:
        layer.renderer().symbol().setColor(QColor(self.color))


def load_result_layers(
    output: str, result: Mapping[str, Any], class_styles: Mapping[int, ClassStyle], context: QgsProcessingContext
) -> None:
    """Style `output`, which QGIS is about to load, by the command's JSON `result`, and load its further layers."""
    details = context.layerToLoadOnCompletionDetails(output)
    if details.layerTypeHint == QgsProcessingUtils.LayerHint.PointCloud and "class_names" in result:
        _attach_styler(details, PointCloudStyler(_select_class_styles(class_styles, result)))
    if "layers" not in result:
        return
    first_name, *other_names = result["layers"]
    _attach_styler(details, VectorStyler(class_styles[CLASS_CODES_BY_LAYER[first_name]].color))
    # A GeoPackage holds all layers, and GeoJSON has a file for each.
    sublayers = [entry for path in result["outputs"] for entry in QgsProviderRegistry.instance().querySublayers(path)]
    for sublayer in sublayers:
        if sublayer.name() in other_names:
            styler = VectorStyler(class_styles[CLASS_CODES_BY_LAYER[sublayer.name()]].color)
            _attach_styler(_load_vector_layer(sublayer.uri(), sublayer.name(), context), styler)


def load_report_layers(report_directory: Path, context: QgsProcessingContext) -> None:
    """Load a report's GeoPackages, such as the findings of an audit."""
    if context.project() is not None:
        for path in sorted(report_directory.glob("*.gpkg")):
            _load_vector_layer(str(path), path.stem, context)


def _attach_styler(
    details: QgsProcessingContext.LayerDetails, styler: QgsProcessingLayerPostProcessorInterface
) -> None:
    details.setPostProcessor(styler)
    _attached_stylers.append(styler)


def _load_vector_layer(uri: str, name: str, context: QgsProcessingContext) -> QgsProcessingContext.LayerDetails:
    hint = QgsProcessingUtils.LayerHint.Vector
    context.addLayerToLoadOnCompletion(uri, QgsProcessingContext.LayerDetails(name, context.project(), name, hint))
    details = context.layerToLoadOnCompletionDetails(uri)
    details.forceName = True
    return details


def _select_class_styles(class_styles: Mapping[int, ClassStyle], result: Mapping[str, Any]) -> dict[int, ClassStyle]:
    """Return the legend: the classes that `result` counts, under its names. `label` does not count class 0."""
    codes = {NEVER_CLASSIFIED, *(int(code) for file in result["files"] for code in file.get("classes", ()))}
    return {
        code: ClassStyle(result["class_names"].get(str(code), class_styles[code].name), class_styles[code].color)
        for code in codes
    }
