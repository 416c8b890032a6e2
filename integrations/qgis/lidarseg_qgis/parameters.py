"""Processing parameters for click parameters: their definitions, and their values as the command line takes them."""

from collections.abc import Mapping
from typing import Any

from qgis.core import (
    Qgis,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterDefinition,
    QgsProcessingParameterEnum,
    QgsProcessingParameterFile,
    QgsProcessingParameterFileDestination,
    QgsProcessingParameterFolderDestination,
    QgsProcessingParameterMapLayer,
    QgsProcessingParameterMultipleLayers,
    QgsProcessingParameterNumber,
    QgsProcessingParameterPointCloudDestination,
    QgsProcessingParameterRasterDestination,
    QgsProcessingParameters,
    QgsProcessingParameterString,
    QgsProcessingParameterVectorDestination,
    QgsProcessingUtils,
    QgsVectorLayer,
)

from .commands import ParameterKind, ParameterSpec

LAYER_DESTINATIONS = {
    ParameterKind.POINT_CLOUD_OUTPUT: QgsProcessingParameterPointCloudDestination,
    ParameterKind.RASTER_OUTPUT: QgsProcessingParameterRasterDestination,
    ParameterKind.VECTOR_OUTPUT: QgsProcessingParameterVectorDestination,
}
# For these, the dialog offers an output directory as an alternative.
PER_TILE_OUTPUT_KINDS = (ParameterKind.POINT_CLOUD_OUTPUT, ParameterKind.RASTER_OUTPUT)


class PointCloudsParameter(QgsProcessingParameterMultipleLayers):
    """Point cloud layers, or any path that lidarseg reads: a directory, a pattern or a table.

    The base class validates a path by loading it as a layer, which rejects those.
    """

    def checkValueIsAcceptable(self, value: Any, context: QgsProcessingContext | None = None) -> bool:
        return bool(value) or bool(self.flags() & Qgis.ProcessingParameterFlag.Optional)


class FileOrNameParameter(QgsProcessingParameterFile):
    """A file, or a name such as `bundled` or `titan`. lidarseg validates it, where the base class requires a file."""

    def checkValueIsAcceptable(self, value: Any, context: QgsProcessingContext | None = None) -> bool:
        return bool(value) or bool(self.flags() & Qgis.ProcessingParameterFlag.Optional)


def create_definition(spec: ParameterSpec) -> QgsProcessingParameterDefinition:
    """Create the Processing parameter for `spec`, with the option's help as its tooltip."""
    definition = _create_typed_definition(spec)
    definition.setHelp(spec.help)
    if spec.is_advanced:
        definition.setFlags(definition.flags() | Qgis.ProcessingParameterFlag.Advanced)
    return definition


def _create_typed_definition(spec: ParameterSpec) -> QgsProcessingParameterDefinition:
    name, label, is_optional = spec.name, spec.label, not spec.is_required
    common = {"defaultValue": spec.default, "optional": is_optional and spec.default is None}
    if spec.kind in LAYER_DESTINATIONS:
        return LAYER_DESTINATIONS[spec.kind](name, label, optional=spec.kind in PER_TILE_OUTPUT_KINDS)
    match spec.kind:
        case ParameterKind.FLAG:
            return QgsProcessingParameterBoolean(name, label, bool(spec.default))
        case ParameterKind.INTEGER:
            return QgsProcessingParameterNumber(name, label, Qgis.ProcessingNumberParameterType.Integer, **common)
        case ParameterKind.NUMBER:
            return QgsProcessingParameterNumber(name, label, Qgis.ProcessingNumberParameterType.Double, **common)
        case ParameterKind.CHOICE:
            choices = list(spec.choices)
            return QgsProcessingParameterEnum(name, label, choices, usesStaticStrings=True, **common)
        case ParameterKind.FILE:
            return FileOrNameParameter(name, label, **common)
        case ParameterKind.DIRECTORY:
            return QgsProcessingParameterFile(name, label, Qgis.ProcessingFileParameterBehavior.Folder, **common)
        case ParameterKind.POINT_CLOUDS:
            return PointCloudsParameter(name, label, Qgis.ProcessingSourceType.PointCloud, **common)
        case ParameterKind.MAP_LAYER:
            types = [Qgis.ProcessingSourceType.VectorAnyGeometry, Qgis.ProcessingSourceType.Raster]
            return QgsProcessingParameterMapLayer(name, label, types=types, **common)
        case ParameterKind.MODEL_OUTPUT:
            return QgsProcessingParameterFileDestination(name, label, "Models (*.safetensors)")
        case ParameterKind.REPORT_OUTPUT:
            return QgsProcessingParameterFolderDestination(
                name, label, optional=is_optional, createByDefault=spec.is_required
            )
    return QgsProcessingParameterString(name, label, multiLine=spec.is_repeatable, **common)


def evaluate_parameter(
    spec: ParameterSpec,
    definition: QgsProcessingParameterDefinition,
    parameters: Mapping[str, Any],
    context: QgsProcessingContext,
    feedback: QgsProcessingFeedback,
) -> Any:
    """Return the parameter's value as a scalar or a list, with layers replaced by paths. None means unset."""
    if parameters.get(spec.name) in (None, "", []):
        return None
    arguments = (definition, parameters, context)
    if spec.kind in LAYER_DESTINATIONS:
        return QgsProcessingParameters.parameterAsOutputLayer(definition, parameters[spec.name], context)
    match spec.kind:
        case ParameterKind.FLAG:
            return QgsProcessingParameters.parameterAsBoolean(*arguments)
        case ParameterKind.INTEGER:
            return QgsProcessingParameters.parameterAsInt(*arguments)
        case ParameterKind.NUMBER:
            return QgsProcessingParameters.parameterAsDouble(*arguments)
        case ParameterKind.POINT_CLOUDS:
            return _resolve_point_clouds(parameters[spec.name], context)
        case ParameterKind.MAP_LAYER:
            return _resolve_map_layer(definition, parameters, context, feedback)
        case ParameterKind.MODEL_OUTPUT | ParameterKind.REPORT_OUTPUT:
            return QgsProcessingParameters.parameterAsFileOutput(*arguments)
    text = QgsProcessingParameters.parameterAsString(*arguments)
    return [line for line in text.splitlines() if line.strip()] if spec.is_repeatable else text


def _resolve_point_clouds(value: Any, context: QgsProcessingContext) -> list[str]:
    """Replace layers, and the IDs and names of loaded layers, by their files. Other text is passed on as a path."""
    paths = []
    for item in value if isinstance(value, list) else [value]:
        layer = QgsProcessingUtils.mapLayerFromString(item, context, False) if isinstance(item, str) else item
        if layer is not None and layer.subsetString():
            raise QgsProcessingException(
                f"The layer '{layer.name()}' has a filter, and lidarseg reads whole files. Clear the filter, or export"
                " the filtered points first."
            )
        paths.append(item if layer is None else layer.source())
    return paths


def _resolve_map_layer(
    definition: QgsProcessingParameterDefinition,
    parameters: Mapping[str, Any],
    context: QgsProcessingContext,
    feedback: QgsProcessingFeedback,
) -> str:
    """Return a raster's file. A vector layer is exported, so that its filter and its unsaved edits apply."""
    layer = QgsProcessingParameters.parameterAsLayer(definition, parameters, context)
    if layer is None:
        raise QgsProcessingException(f"{parameters[definition.name()]} is neither a vector nor a raster layer.")
    if not isinstance(layer, QgsVectorLayer):
        return layer.source()
    return QgsProcessingUtils.convertToCompatibleFormat(layer, False, definition.name(), [], "gpkg", context, feedback)
