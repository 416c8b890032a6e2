"""Runs in QGIS's Python, and does what a user of QGIS Desktop does: open dialogs, run on layers, cancel, view results.

Usage: python desktop_session.py PLUGINS_DIRECTORY CLOUD. It writes session.json and PNGs into the current directory.
"""

import json
import sys
from pathlib import Path

from qgis.core import (
    QgsApplication,
    QgsFeature,
    QgsGeometry,
    QgsMapRendererSequentialJob,
    QgsMapSettings,
    QgsPointCloudLayer,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingOutputLayerDefinition,
    QgsProject,
    QgsVectorLayer,
)
from qgis.gui import QgsGui, QgsProcessingGui
from qgis.PyQt.QtCore import QSize

MAP_SIZE_PIXELS = 300


def run_and_load(name, parameters, feedback=None):
    """Run an algorithm, and return the layers that it adds to the project."""
    import processing

    project = QgsProject.instance()
    existing_ids = set(project.mapLayers())
    if "OUTPUT" in parameters:  # as the dialog's "Open output file after running algorithm" does
        parameters = parameters | {"OUTPUT": QgsProcessingOutputLayerDefinition(parameters["OUTPUT"], project)}
    processing.runAndLoadResults(f"lidarseg:{name}", parameters, feedback=feedback)
    return [layer for layer_id, layer in project.mapLayers().items() if layer_id not in existing_ids]


def describe_layer(layer):
    description = {"type": type(layer).__name__, "is_valid": layer.isValid(), "crs": layer.crs().authid()}
    if isinstance(layer, QgsPointCloudLayer):
        legend = {entry.value(): [entry.label(), entry.color().name()] for entry in layer.renderer().categories()}
        description |= {"provider": layer.providerType(), "point_count": layer.pointCount(), "legend": legend}
    elif isinstance(layer, QgsVectorLayer):
        description |= {"feature_count": layer.featureCount(), "color": layer.renderer().symbol().color().name()}
    return description


def render_map(layers, extent, path):
    settings = QgsMapSettings()
    settings.setLayers(layers)
    settings.setDestinationCrs(layers[0].crs())
    settings.setOutputSize(QSize(MAP_SIZE_PIXELS, MAP_SIZE_PIXELS))
    settings.setExtent(extent)
    job = QgsMapRendererSequentialJob(settings)
    job.start()
    job.waitForFinished()
    job.renderedImage().save(path)


def collect_dialog_defaults(algorithm):
    """Create the widget of each input parameter, as the algorithm's dialog does, and return its initial value."""
    from processing.tools.dataobjects import createContext

    values, context = {}, createContext()
    for definition in algorithm.parameterDefinitions():
        if not definition.isDestination():
            wrapper = QgsGui.processingGuiRegistry().createParameterWidgetWrapper(definition, QgsProcessingGui.Standard)
            widget = wrapper.createWrappedWidget(context)  # noqa: F841  # it must outlive the next line
            values[definition.name()] = wrapper.parameterValue()
    return values


def cancel_prediction(cloud_path):
    """Cancel at the first progress report, and return the error message."""
    feedback = QgsProcessingFeedback()
    feedback.progressChanged.connect(feedback.cancel)
    try:
        run_and_load("predict", {"INPUTS": [cloud_path], "OUTPUT": str(Path("canceled.laz").absolute())}, feedback)
    except QgsProcessingException as error:
        return str(error)
    return None


def run_session(cloud_path):
    registry = QgsApplication.processingRegistry()
    defaults = {
        entry.name(): collect_dialog_defaults(entry) for entry in registry.providerById("lidarseg").algorithms()
    }

    def run_with_defaults(name, feedback=None, **parameters):
        return run_and_load(name, defaults[name] | {"OUTPUT": "TEMPORARY_OUTPUT"} | parameters, feedback)

    feedback, percentages = QgsProcessingFeedback(), []
    feedback.progressChanged.connect(percentages.append)
    (cloud,) = run_with_defaults("predict", feedback, INPUTS=[cloud_path], MODEL="bundled")
    (terrain,) = run_with_defaults("rasterize", PRODUCT="dtm", INPUTS=[cloud.id()])
    (cover,) = run_with_defaults("rasterize", PRODUCT="landcover", INPUTS=[cloud])
    (buildings,) = run_with_defaults("vectorize", PRODUCT="buildings", INPUTS=[cloud.id()])
    wire_layers = run_with_defaults("vectorize", PRODUCT="wires", INPUTS=[cloud_path])
    (findings,) = run_and_load("audit", defaults["audit"] | {"INPUTS": [cloud_path], "REPORT": "TEMPORARY_OUTPUT"})

    drawn_layer, feature = QgsVectorLayer(f"Polygon?crs={cloud.crs().authid()}", "drawn", "memory"), QgsFeature()
    feature.setGeometry(QgsGeometry.fromRect(cloud.extent()))
    drawn_layer.startEditing()
    drawn_layer.addFeature(feature)  # the edit is never saved
    (labeled,) = run_with_defaults("label", INPUTS=[cloud.id()], LAYER=drawn_layer, CLASS="road")

    render_map([cloud], cloud.extent(), "cloud.png")
    render_map([cover], cloud.extent(), "landcover.png")
    render_map([findings, *wire_layers, buildings, terrain], cloud.extent(), "products.png")
    layers = {"cloud": cloud, "dtm": terrain, "buildings": buildings, "findings": findings, "labeled": labeled}
    return {
        "layers": {name: describe_layer(layer) for name, layer in layers.items()},
        "wire_layers": [describe_layer(layer) for layer in wire_layers],
        "percentages": percentages,
        "cancel_message": cancel_prediction(cloud_path),
    }


def main():
    plugins_directory, cloud_path = sys.argv[1:]
    application = QgsApplication([], True)
    application.initQgis()
    sys.path += [plugins_directory, str(Path(QgsApplication.pkgDataPath(), "python", "plugins"))]
    from lidarseg_qgis import classFactory
    from processing.core.Processing import Processing

    Processing.initialize()
    plugin = classFactory(None)
    plugin.initGui()
    Path("session.json").write_text(json.dumps(run_session(cloud_path)))
    plugin.unload()
    QgsProject.instance().clear()
    application.exitQgis()


if __name__ == "__main__":
    main()
