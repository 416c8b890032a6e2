"""Class codes reduced to the categories in which a delivery is compared with the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from lidarseg.schema import codes
from lidarseg.schema.class_map import ClassDefinition


class Category(IntEnum):
    """The value is the ASPRS code that represents the category."""

    UNASSIGNED = 1
    GROUND = 2
    VEGETATION = 5
    BUILDING = 6
    NOISE = 7
    WATER = 9
    WIRE = 14
    TOWER = 15
    BRIDGE = 17
    UNKNOWN = 255  # the model has no such class, so it can neither confirm nor contradict the code


VEGETATION_CODES = (codes.LOW_VEGETATION, codes.MEDIUM_VEGETATION, codes.HIGH_VEGETATION)
UNASSIGNED_CODES = (codes.NEVER_CLASSIFIED, codes.UNCLASSIFIED)
MODEL_KEY_POINT = 8
STANDARD_CODES = {
    Category.UNASSIGNED: UNASSIGNED_CODES,
    Category.GROUND: (codes.GROUND, MODEL_KEY_POINT),
    Category.VEGETATION: VEGETATION_CODES,
    Category.BUILDING: (codes.BUILDING,),
    Category.NOISE: (codes.LOW_NOISE, codes.HIGH_NOISE),
    Category.WATER: (codes.WATER,),
    Category.WIRE: (codes.WIRE_GUARD, codes.WIRE, codes.WIRE_CONNECTOR),
    Category.TOWER: (codes.TOWER,),
    Category.BRIDGE: (codes.BRIDGE_DECK,),
}


@dataclass(frozen=True)
class CategoryTable:
    """Lookup tables of shape (256,), indexed by class code."""

    standard: np.ndarray  # the category of each code, for the checks of geometry
    comparable: np.ndarray  # the same, but UNKNOWN for categories that the model does not predict

    @classmethod
    def from_classes(cls, model_classes: Iterable[ClassDefinition]) -> Self:
        """Codes have their ASPRS meaning, except that each terrain class of the model is ground."""
        model_classes = list(model_classes)
        standard = np.full(256, Category.UNKNOWN, np.uint8)
        for category, category_codes in STANDARD_CODES.items():
            standard[list(category_codes)] = category
        standard[[definition.code for definition in model_classes if definition.terrain]] = Category.GROUND
        predicted = [Category.UNASSIGNED, *(standard[definition.code] for definition in model_classes)]
        return cls(standard, np.where(np.isin(standard, predicted), standard, np.uint8(Category.UNKNOWN)))
