"""GDAL's configuration for reading users' layers. A local file, such as a VRT, can name a remote source."""

from collections.abc import Iterator
from contextlib import contextmanager

import rasterio  # before pyogrio, as in lidarseg.io.vector_layers

# isort: split
import pyogrio

# libcurl rejects a proxy with an unknown scheme before it resolves a name or opens a connection.
OFFLINE_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://local-files-only",
    "GDAL_HTTPS_PROXY": "offline://local-files-only",
}


@contextmanager
def disable_gdal_network() -> Iterator[None]:
    """Make HTTP access fail in rasterio and pyogrio, whose wheels each have their own GDAL, inside the block."""
    previous_options = {name: pyogrio.get_gdal_config_option(name) for name in OFFLINE_OPTIONS}
    with rasterio.Env(**OFFLINE_OPTIONS):
        pyogrio.set_gdal_config_options(OFFLINE_OPTIONS)
        try:
            yield
        finally:
            pyogrio.set_gdal_config_options(previous_options)
