"""QGIS plugin that offers the lidarseg commands as Processing algorithms.

The plugin runs in QGIS's Python and never imports lidarseg. `commands`, `arguments` and `process` do not import QGIS.
"""

from typing import Any


def classFactory(iface: Any) -> Any:
    """Create the plugin. QGIS defines this function's name and signature."""
    from .provider import LidarsegPlugin

    return LidarsegPlugin()
