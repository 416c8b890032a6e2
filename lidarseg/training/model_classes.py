"""The classes of a new survey model: those of the labels, and those that it keeps from a starting model."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from lidarseg.schema.class_map import CLASS_MAP_PRESETS, ClassDefinition, ClassMap
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.labeled_files import LabeledFile, count_labels, list_labeled_codes


def define_model_classes(
    files: Sequence[LabeledFile], class_map: ClassMap, start: ModelMetadata | None
) -> tuple[ClassDefinition, ...]:
    """Return the classes that `files` label, and those of `start` that `class_map` does not leave out, by code."""
    codes = list_labeled_codes(count_labels(files))
    definitions = {code: _define_labeled_class(code, class_map, files) for code in codes}
    for start_class in start.classes if start else ():
        code = map_start_code(start_class.code, class_map)
        if code is None:
            continue
        if code not in definitions:
            is_unchanged = code == start_class.code and not class_map.defines_class(code)
            definitions[code] = start_class if is_unchanged else class_map.get_class_definition(code)
        if code == start_class.code and files[0].reader.uses_las_codes and not definitions[code].support:
            definitions[code] = replace(definitions[code], support=start_class.support)
    return tuple(
        definition if class_map.defines_class(code) else _remove_conflicting_layers(definition, definitions.keys())
        for code, definition in sorted(definitions.items())
    )


def map_start_code(code: int, class_map: ClassMap) -> int | None:
    """Return the class that a class of the starting model becomes, or None if `class_map` leaves it out.

    A preset lists all of its classes. A TOML map leaves a class out by `ignore`, `drop` or `others = "ignore"`.
    """
    for entry in class_map.classes:
        if code in entry.merge:
            return entry.code
    if code in (*class_map.ignore, *class_map.drop):
        return None
    if class_map.defines_class(code) or (class_map.noise and code in (LOW_NOISE, HIGH_NOISE)):
        return code
    is_complete = class_map.others == "ignore" or class_map in CLASS_MAP_PRESETS.values()
    return None if is_complete else code


def writes_noise(class_map: ClassMap, start: ModelMetadata | None) -> bool:
    """Return whether the new model writes outliers as noise."""
    keeps_noise = start is not None and start.noise and map_start_code(LOW_NOISE, class_map) == LOW_NOISE
    return class_map.noise or keeps_noise


def _define_labeled_class(code: int, class_map: ClassMap, files: Sequence[LabeledFile]) -> ClassDefinition:
    """Return the class as the map defines it, else as the files do, else as the LAS standard does."""
    definition = class_map.get_class_definition(code)
    if class_map.defines_class(code):
        return definition
    for file in files:
        for file_class in file.cloud.classes:
            if file_class.code == code:
                return file_class
    return definition if files[0].reader.uses_las_codes else replace(definition, name=f"Class {code}", terrain=False)


def _remove_conflicting_layers(definition: ClassDefinition, class_codes: Collection[int]) -> ClassDefinition:
    """A code that is now a class of its own is no longer written by height."""
    return replace(definition, layers=tuple(layer for layer in definition.layers if layer.code not in class_codes))
