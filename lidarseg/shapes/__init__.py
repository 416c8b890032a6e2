"""The papers' tasks on single objects: classification and part segmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lidarseg.shapes.prediction import evaluate, predict
    from lidarseg.shapes.training import train

__all__ = ["evaluate", "predict", "train"]

_MODULE_NAMES = {"evaluate": "prediction", "predict": "prediction", "train": "training"}


def __getattr__(name: str) -> Any:
    """Import the documented functions on first use, since they import torch."""
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'lidarseg.shapes' has no attribute {name!r}")
    return getattr(import_module(f"lidarseg.shapes.{_MODULE_NAMES[name]}"), name)
