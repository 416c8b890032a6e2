"""The Processing algorithm that runs one lidarseg command."""

import html
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from processing.core.ProcessingConfig import ProcessingConfig
from qgis.core import (
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingOutputHtml,
    QgsProcessingOutputString,
    QgsProcessingParameterFolderDestination,
)

from .arguments import build_arguments
from .commands import ClassStyle, CommandSpec, ParameterKind
from .layers import load_report_layers, load_result_layers
from .parameters import PER_TILE_OUTPUT_KINDS, create_definition, evaluate_parameter
from .process import CommandError, find_executable, run_command

EXECUTABLE_SETTING = "LIDARSEG_EXECUTABLE"
OUTPUT, OUTPUT_DIRECTORY, REPORT = "OUTPUT", "OUTPUT_DIRECTORY", "REPORT"
FAIL_ON, REPORT_PAGE, RESULT_JSON = "FAIL_ON", "REPORT_PAGE", "RESULT_JSON"


class CommandAlgorithm(QgsProcessingAlgorithm):
    """Runs `command` as a subprocess. `class_styles` has the name and the color of every class code."""

    def __init__(self, command: CommandSpec, class_styles: Mapping[int, ClassStyle]) -> None:
        super().__init__()
        self.command = command
        self.class_styles = class_styles

    def createInstance(self) -> "CommandAlgorithm":
        return CommandAlgorithm(self.command, self.class_styles)

    def name(self) -> str:
        return self.command.name

    def displayName(self) -> str:
        return self.command.name.capitalize()

    def shortDescription(self) -> str:
        return self.command.help.partition("\n")[0]

    def shortHelpString(self) -> str:
        return html.escape(self.command.help, quote=False)

    def initAlgorithm(self, configuration: Any = None) -> None:
        for spec in self.command.parameters:
            self.addParameter(create_definition(spec))
            if spec.kind in PER_TILE_OUTPUT_KINDS:
                label = "Output directory (one file for each tile, instead of Output)"
                self.addParameter(
                    QgsProcessingParameterFolderDestination(
                        OUTPUT_DIRECTORY, label, optional=True, createByDefault=False
                    )
                )
            elif spec.kind is ParameterKind.REPORT_OUTPUT:
                self.addOutput(QgsProcessingOutputHtml(REPORT_PAGE, "Report page"))
        self.addOutput(QgsProcessingOutputString(RESULT_JSON, "Result as JSON"))

    def processAlgorithm(
        self, parameters: dict[str, Any], context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        values = self._evaluate_parameters(parameters, context, feedback)
        report_page = Path(values[REPORT], "report.html") if values.get(REPORT) else None
        try:
            executable = find_executable(ProcessingConfig.getSetting(EXECUTABLE_SETTING))
            command_line = [executable, *build_arguments(self.command, values)]
            feedback.pushCommandInfo(shlex.join(command_line))
            result = run_command(command_line, feedback)
        except CommandError as error:
            if error.result is None or "passed" not in error.result:
                raise QgsProcessingException(str(error)) from None
            # A delivery that fails its audit has a report, which QGIS would not load after an exception.
            if values.get(FAIL_ON):
                raise QgsProcessingException(f"{error} Report: {report_page}") from None
            feedback.reportError(str(error))
            result = error.result

        outputs = {RESULT_JSON: json.dumps(result)}
        if output := values.get(OUTPUT):
            outputs[OUTPUT_DIRECTORY if parameters.get(OUTPUT_DIRECTORY) else OUTPUT] = output
            if context.willLoadLayerOnCompletion(output):
                load_result_layers(output, result, self.class_styles, context)
        if report_page:
            outputs |= {REPORT: values[REPORT], REPORT_PAGE: str(report_page)}
            load_report_layers(report_page.parent, context)
        return outputs

    def _evaluate_parameters(
        self, parameters: dict[str, Any], context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        """Return the value of each click parameter. An output directory replaces the output file."""
        is_per_tile = bool(parameters.get(OUTPUT_DIRECTORY))
        values = {}
        for spec in self.command.parameters:
            if is_per_tile and spec.name == OUTPUT:
                values[OUTPUT] = self.parameterAsFileOutput(parameters, OUTPUT_DIRECTORY, context)
                Path(values[OUTPUT]).mkdir(parents=True, exist_ok=True)
            else:
                definition = self.parameterDefinition(spec.name)
                values[spec.name] = evaluate_parameter(spec, definition, parameters, context, feedback)
        return values
