"""The Processing provider, and the plugin that registers it."""

from pathlib import Path

from processing.core.ProcessingConfig import ProcessingConfig, Setting
from qgis.core import QgsApplication, QgsProcessingProvider

from .algorithm import EXECUTABLE_SETTING, CommandAlgorithm
from .commands import MANIFEST_NAME, read_manifest


class LidarsegProvider(QgsProcessingProvider):
    """Offers one algorithm for each command of the manifest."""

    def id(self) -> str:
        return "lidarseg"

    def name(self) -> str:
        return "lidarseg"

    def load(self) -> bool:
        ProcessingConfig.settingIcons[self.name()] = self.icon()
        description = "lidarseg executable (empty: search PATH)"
        ProcessingConfig.addSetting(Setting(self.name(), EXECUTABLE_SETTING, description, "", valuetype=Setting.FILE))
        ProcessingConfig.readSettings()
        self.refreshAlgorithms()
        return True

    def unload(self) -> None:
        ProcessingConfig.removeSetting(EXECUTABLE_SETTING)

    def loadAlgorithms(self) -> None:
        manifest = read_manifest(Path(__file__).with_name(MANIFEST_NAME))
        for command in manifest.commands:
            self.addAlgorithm(CommandAlgorithm(command, manifest.class_styles))

    def defaultPointCloudFileExtension(self) -> str:
        """QGIS displays COPC without indexing it first."""
        return "copc.laz"

    def supportedOutputPointCloudLayerExtensions(self) -> list[str]:
        return ["copc.laz", "laz", "las"]

    def supportedOutputRasterLayerExtensions(self) -> list[str]:
        return ["tif"]

    def supportedOutputVectorLayerExtensions(self) -> list[str]:
        return ["gpkg", "geojson"]

    def supportsNonFileBasedOutput(self) -> bool:
        return False


class LidarsegPlugin:
    """The plugin interface that QGIS and `qgis_process` call."""

    def __init__(self) -> None:
        self.provider: LidarsegProvider | None = None

    def initProcessing(self) -> None:
        if self.provider is None:
            self.provider = LidarsegProvider()
            QgsApplication.processingRegistry().addProvider(self.provider)

    def initGui(self) -> None:
        self.initProcessing()

    def unload(self) -> None:
        if self.provider is not None:
            QgsApplication.processingRegistry().removeProvider(self.provider)
            self.provider = None
