"""Delivery profiles: the rules of a specification, which `predict` writes to and `audit` checks."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal, Self

from lidarseg.core.errors import FileError, attach_file_context, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.core.validation import build_dataclass, read_toml, require_condition
from lidarseg.schema.codes import UNCLASSIFIED, validate_class_codes

SHIPPED_PROFILE_DIRECTORY = Path(__file__).with_name("profiles")
MAX_SOURCE_ID = 65_535


@dataclass(frozen=True)
class ProfileRules:
    """The `[rules]` table. Each field is one rule, which is off at its default value."""

    las_1_4: bool = False  # LAS 1.4, in point format 6 to 10
    laz: bool = False
    wkt_crs: bool = False
    vertical_crs: bool = False
    geoid_name: bool = False
    epsg_crs: bool = False
    single_crs: bool = False
    same_units: bool = False
    coordinate_scale: float | None = None  # in the file's unit
    file_source_id: int | None = None
    point_source_ids: bool = False
    adjusted_gps_time: bool = False
    intensity_16_bit: bool = False
    min_returns: int | None = None
    min_pulse_density: float | None = None  # first returns per square meter
    required_classes: tuple[int, ...] = ()
    forbidden_classes: tuple[int, ...] = ()
    withheld_classes: tuple[int, ...] = ()
    no_overlap_flag: bool = False
    no_duplicates: bool = False
    no_tile_overlap: bool = False

    def __post_init__(self) -> None:
        validate_class_codes([*self.required_classes, *self.forbidden_classes, *self.withheld_classes])
        require_condition(
            UNCLASSIFIED not in self.forbidden_classes,
            f"'forbidden_classes' cannot contain {UNCLASSIFIED}, the class that replaces the forbidden ones",
        )
        require_condition(
            0 <= (self.file_source_id or 0) <= MAX_SOURCE_ID, f"'file_source_id' must be 0 to {MAX_SOURCE_ID}"
        )
        require_condition(self.las_1_4 or not self.wkt_crs, "'wkt_crs' needs 'las_1_4 = true'")

    @property
    def enabled_names(self) -> list[str]:
        """The names of the rules that are on, in the order of the fields."""
        return [rule.name for rule in fields(self) if getattr(self, rule.name) != rule.default]


@dataclass(frozen=True)
class Profile:
    name: str = ""  # the file's name without its directory or extension
    title: str = ""
    rules: ProfileRules = field(default_factory=ProfileRules)
    warnings: tuple[str, ...] = ()  # the rules whose violation does not fail a delivery
    unchecked: tuple[str, ...] = ()  # requirements that point files cannot show, for the report
    terrain: Literal["keep", "ground"] = "keep"  # "ground" writes a model's other terrain classes as class 2
    map: dict[str, int] = field(default_factory=dict)  # predicted code: the code to write

    def __post_init__(self) -> None:
        rule_names = [rule.name for rule in fields(ProfileRules)]
        for name in self.warnings:
            suggestion = format_suggestion(name, rule_names)
            require_condition(name in rule_names, f"'warnings' has the unknown rule '{name}'; {suggestion}")
        require_condition(all(key.isdecimal() for key in self.map), "the keys of 'map' must be class codes")
        validate_class_codes([*map(int, self.map), *self.map.values()])

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Read the shipped profile with the name `source`, or else the TOML file at that path."""
        shipped_paths = {path.stem: path for path in SHIPPED_PROFILE_DIRECTORY.glob("*.toml")}
        path = shipped_paths.get(str(source).lower(), Path(source))
        if not path.exists():
            raise FileError(source, f"is neither a file nor a profile; {format_suggestion(str(source), shipped_paths)}")
        table = read_toml(path)
        with attach_file_context(source):
            require_condition(bool(table), "is empty; a profile needs a [rules] table")
            profile = build_dataclass(cls, table)
        return replace(profile, name=profile.name or path.stem, title=profile.title or path.stem)
