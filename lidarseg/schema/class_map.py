"""Class definitions, and class maps that translate a file's codes into them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lidarseg.core.errors import FileError, attach_file_context, format_suggestion
from lidarseg.core.patterns import Source, matches_file_patterns
from lidarseg.core.validation import build_dataclass, read_toml, require_condition
from lidarseg.schema import codes
from lidarseg.schema.codes import ASPRS_CLASS_NAMES, TERRAIN_CODES, validate_class_codes

MAX_SUPPORT_VOXELS = 100
_FIELD_BY_TABLE_NAME = {"class": "classes", "group": "groups"}

ClassGeometry = Literal["auto", "none", "water", "wire", "deck", "roof", "tower"]
"""The geometric constraint that postprocessing applies to a class. "auto" selects it by the class's code."""

AllowedClassCodes = tuple[int, ...]
"""The classes that are correct for a label: one, several for "one of these", or none for an unlabeled point."""


@dataclass(frozen=True)
class HeightLayer:
    """The part of a class that lies less than `below` meters above the terrain, which is written as `code`."""

    code: int
    below: float


@dataclass(frozen=True)
class ClassDefinition:
    """A class that a model predicts. The field names are keys of the stored model metadata."""

    code: int
    name: str = ""
    terrain: bool = False  # whether its points lie on the terrain
    layers: tuple[HeightLayer, ...] = ()
    support: int = 0  # a point gets this class only if at least this many nearby voxels have it too
    geometry: ClassGeometry = "auto"

    def __post_init__(self) -> None:
        validate_class_codes([self.code, *(layer.code for layer in self.layers)])
        require_condition(0 <= self.support <= MAX_SUPPORT_VOXELS, f"'support' must be 0 to {MAX_SUPPORT_VOXELS}")

    @classmethod
    def from_standard_code(cls, code: int) -> "ClassDefinition":
        """Return the class that the LAS specification assigns to `code`."""
        return cls(code, ASPRS_CLASS_NAMES.get(code, f"Class {code}"), code in TERRAIN_CODES)


@dataclass(frozen=True)
class FileGroupRules:
    """A `[[group]]` table: rules for the files that match `files`, which take precedence over the map's own."""

    files: tuple[str, ...]
    ignore: tuple[int, ...] = ()
    drop: tuple[int, ...] = ()
    map: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_condition(all(key.isdecimal() for key in self.map), "the keys of a group's 'map' must be codes")
        _validate_distinct_codes(self.input_codes, "a group")
        validate_class_codes(code for allowed_codes in self.map.values() for code in allowed_codes)

    @property
    def input_codes(self) -> list[int]:
        """The codes that the group has a rule for."""
        return [*self.ignore, *self.drop, *(int(key) for key in self.map)]

    def get_allowed_codes(self, code: int) -> AllowedClassCodes | None:
        """Apply the rule for one of `input_codes`. None drops the point."""
        if code in self.drop:
            return None
        allowed_by_code = {int(key): allowed_codes for key, allowed_codes in self.map.items()}
        return tuple(dict.fromkeys(allowed_by_code.get(code, ())))


@dataclass(frozen=True)
class _ClassEntry:
    """A `[[class]]` table."""

    code: int
    name: str = ""
    merge: tuple[int, ...] = ()
    terrain: bool | None = None
    layers: tuple[HeightLayer, ...] = ()
    support: int = 0
    geometry: ClassGeometry = "auto"


@dataclass(frozen=True)
class ClassMap:
    """Each rule applies once, to the codes as they are in the file, so rules never chain."""

    classes: tuple[_ClassEntry, ...] = ()
    groups: tuple[FileGroupRules, ...] = ()
    ignore: tuple[int, ...] = ()  # unlabeled, but kept as context
    drop: tuple[int, ...] = ()  # removed
    others: Literal["keep", "ignore"] = "keep"  # for codes that no rule names
    noise: bool = False  # whether a model writes outliers as noise

    def __post_init__(self) -> None:
        excluded_codes = [*self.ignore, *self.drop]
        merged_codes = [code for entry in self.classes for code in set(entry.merge)]
        _validate_distinct_codes([entry.code for entry in self.classes], "the classes")
        _validate_distinct_codes([*excluded_codes, *merged_codes], "the map")
        for entry in self.classes:
            self.get_class_definition(entry.code)  # validates its layers and support
            if entry.merge:
                continue  # other codes supply its points, so its own code may have any rule
            require_condition(entry.code not in excluded_codes, f"code {entry.code} is both a class and left out")
            for other in self.classes:
                require_condition(
                    entry.code not in other.merge, f"code {entry.code} is both a class and merged into {other.code}"
                )

    @classmethod
    def from_source(cls, source: Source | None) -> "ClassMap":
        """Return the preset or TOML file that `source` names. With None, codes are taken as they are."""
        if source is None:
            return cls()
        if str(source).lower() in CLASS_MAP_PRESETS:
            return CLASS_MAP_PRESETS[str(source).lower()]
        if not Path(source).exists():
            suggestion = format_suggestion(str(source), CLASS_MAP_PRESETS)
            raise FileError(source, f"is neither a file nor a preset; {suggestion}")
        table = read_toml(Path(source))
        with attach_file_context(source):
            require_condition(bool(table), "is empty; a class map needs [[class]] tables or rules")
            for key in list(table):
                if field_name := _FIELD_BY_TABLE_NAME.get(key.lower()):
                    require_condition(field_name not in table, f"the key '{key}' is given twice, in two spellings")
                    table[field_name] = table.pop(key)
            return build_dataclass(cls, table)

    def get_class_definition(self, code: int) -> ClassDefinition:
        """Return the map's definition of `code`, with the standard one filling in what it omits."""
        standard = ClassDefinition.from_standard_code(code)
        for entry in self.classes:
            if entry.code == code:
                is_terrain = standard.terrain if entry.terrain is None else entry.terrain
                name = entry.name or standard.name
                return ClassDefinition(code, name, is_terrain, entry.layers, entry.support, entry.geometry)
        return standard

    def defines_class(self, code: int) -> bool:
        """Return whether the map has a `[[class]]` table for `code`."""
        return any(entry.code == code for entry in self.classes)

    def get_allowed_codes(
        self, code: int, file_name: str, unlabeled_codes: Iterable[int] = (), input_root: Path | None = None
    ) -> AllowedClassCodes | None:
        """Return the classes that are correct for a labeled point, or None if the point is dropped.

        Args:
            code: The point's label in its file.
            file_name: The file's path, for the groups' patterns.
            unlabeled_codes: Codes that count as labels only if a rule names them.
            input_root: Patterns match directories only below this one.
        """
        for group in self.groups:
            if code in group.input_codes and matches_file_patterns(file_name, group.files, input_root):
                return group.get_allowed_codes(code)
        if code in self.drop:
            return None
        if code in self.ignore:
            return ()
        for entry in self.classes:
            if code in entry.merge:
                return (entry.code,)
        is_kept = self.others == "keep" and code not in unlabeled_codes
        return (code,) if is_kept or self.defines_class(code) else ()

    def map_predicted_code(self, code: int) -> int:
        """Return the class of a predicted code. A model that was trained with this map already writes its classes."""
        if self.defines_class(code):
            return code
        for entry in self.classes:
            if code in entry.merge or any(layer.code == code for layer in entry.layers):
                return entry.code
        return code


def _validate_distinct_codes(input_codes: list[int], location: str) -> None:
    validate_class_codes(input_codes)
    for code, count in Counter(input_codes).items():
        require_condition(count == 1, f"code {code} is given two meanings in {location}")


_VEGETATION = _ClassEntry(
    codes.HIGH_VEGETATION,
    "Vegetation",
    merge=(codes.LOW_VEGETATION, codes.MEDIUM_VEGETATION),
    layers=(HeightLayer(codes.LOW_VEGETATION, below=0.5), HeightLayer(codes.MEDIUM_VEGETATION, below=2.0)),
)
CLASS_MAP_PRESETS = {
    "titan": ClassMap(
        (
            _ClassEntry(codes.ROAD, "Road"),
            _ClassEntry(codes.BUILDING, "Building"),
            _ClassEntry(codes.LOW_VEGETATION, "Grass", terrain=True),
            _ClassEntry(codes.HIGH_VEGETATION, "Tree"),
            _ClassEntry(codes.GROUND, "Soil"),
            _ClassEntry(codes.WIRE, "Powerline"),
        )
    ),
    "asprs": ClassMap(
        (
            _ClassEntry(codes.UNCLASSIFIED),
            _ClassEntry(codes.GROUND),
            _VEGETATION,
            _ClassEntry(codes.BUILDING),
            _ClassEntry(codes.WATER, support=20),
            _ClassEntry(codes.WIRE, support=5),
            _ClassEntry(codes.TOWER),
            _ClassEntry(codes.BRIDGE_DECK),
        ),
        others="ignore",
        noise=True,
    ),
    "basic": ClassMap((_ClassEntry(codes.GROUND), _VEGETATION, _ClassEntry(codes.BUILDING)), others="ignore"),
}
