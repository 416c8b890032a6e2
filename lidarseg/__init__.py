"""Classify airborne LiDAR. There is one function for each command, and each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lidarseg.core.errors import LidarsegError
from lidarseg.core.version import __version__
from lidarseg.io.pipeline_source import register_pipeline_converter

if TYPE_CHECKING:
    from lidarseg.commands.audit import audit
    from lidarseg.commands.blocks import blocks
    from lidarseg.commands.evaluate import evaluate
    from lidarseg.commands.explain import explain
    from lidarseg.commands.fuse import fuse
    from lidarseg.commands.info import info
    from lidarseg.commands.label import label
    from lidarseg.commands.normalize import normalize
    from lidarseg.commands.predict import predict
    from lidarseg.commands.rasterize import rasterize
    from lidarseg.commands.simulate import simulate
    from lidarseg.commands.train import train
    from lidarseg.commands.vectorize import vectorize
    from lidarseg.io.reading import Reading
    from lidarseg.labels.layers import LabelLayer
    from lidarseg.pipeline.run import run

__all__ = [
    "LabelLayer",
    "LidarsegError",
    "Reading",
    "__version__",
    "audit",
    "blocks",
    "evaluate",
    "explain",
    "fuse",
    "info",
    "label",
    "normalize",
    "predict",
    "rasterize",
    "run",
    "simulate",
    "train",
    "vectorize",
]

_MODULE_BY_NAME = {
    "LabelLayer": "labels.layers",
    "Reading": "io.reading",
    "audit": "commands.audit",
    "blocks": "commands.blocks",
    "evaluate": "commands.evaluate",
    "explain": "commands.explain",
    "fuse": "commands.fuse",
    "info": "commands.info",
    "label": "commands.label",
    "normalize": "commands.normalize",
    "predict": "commands.predict",
    "rasterize": "commands.rasterize",
    "run": "pipeline.run",
    "simulate": "commands.simulate",
    "train": "commands.train",
    "vectorize": "commands.vectorize",
}

# Format dispatch reads a PDAL pipeline as an input through this converter, which lies in a higher tier.
register_pipeline_converter(lambda: import_module("lidarseg.pipeline.source"))


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'lidarseg' has no attribute {name!r}")
    return getattr(import_module(f"lidarseg.{_MODULE_BY_NAME[name]}"), name)
