"""Checks a delivery against the rules of a profile."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from lidarseg.evaluation.delivery_facts import DeliveryFacts, inspect_cloud
from lidarseg.io.las.header import ADJUSTED_GPS_TIME_BIT, WKT_BIT
from lidarseg.io.las.ogc_wkt import find_wkt_defect
from lidarseg.schema.codes import NEVER_CLASSIFIED
from lidarseg.schema.profile import Profile
from lidarseg.tiling.adjacency import compute_gaps

__all__ = ["ConformanceReport", "DeliveryFacts", "RuleResult", "Violation", "check_delivery", "inspect_cloud"]

ALL_FILES = "all files"
GEOID_NAME_PATTERN = re.compile(r'VERT_?CR?S\["[^"]*(geoid|egm)', re.IGNORECASE)
MAX_12_BIT_INTENSITY = 4095
MIN_TILE_OVERLAP_METERS = 0.05  # bounds that overlap less only touch, within the rounding of their coordinates


@dataclass(frozen=True)
class Violation:
    file: str
    message: str


@dataclass(frozen=True)
class RuleResult:
    rule: str  # its key in the profile
    description: str
    status: Literal["pass", "fail", "warning"]
    violations: list[Violation]


@dataclass(frozen=True)
class ConformanceReport:
    profile: str
    title: str
    results: list[RuleResult]
    unchecked: tuple[str, ...]  # the requirements that point files cannot show

    @property
    def passed(self) -> bool:
        """Whether no rule failed. Warnings do not count."""
        return all(result.status != "fail" for result in self.results)

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON form."""
        return {"passed": self.passed, **asdict(self)}


DeliveryCheck = Callable[[Sequence[DeliveryFacts], Any], Iterator[Violation]]
"""Yields the violations in a delivery, given the rule's value in the profile."""
FileCheck = Callable[[DeliveryFacts, Any], str | None]
"""Returns how one file violates the rule, or None."""


def check_delivery(profile: Profile, delivery: Sequence[DeliveryFacts]) -> ConformanceReport:
    """Apply each of the profile's rules to the facts that `inspect_cloud` returned for the delivery's files."""
    results = []
    for name in profile.rules.enabled_names:
        value = getattr(profile.rules, name)
        description, check = _RULES[name]
        violations = list(check(delivery, value)) if delivery else []
        status: Literal["pass", "fail", "warning"] = "pass"
        if violations:
            status = "warning" if name in profile.warnings else "fail"
        value_text = ", ".join(map(str, value)) if isinstance(value, tuple) else value
        results.append(RuleResult(name, description.format(value_text), status, violations))
    return ConformanceReport(profile.name, profile.title, results, profile.unchecked)


def _for_each_file(check_file: FileCheck) -> DeliveryCheck:
    def check_files(delivery: Sequence[DeliveryFacts], value: Any) -> Iterator[Violation]:
        for facts in delivery:
            if message := check_file(facts, value):
                yield Violation(facts.name, message)

    return check_files


def _check_las_version(facts: DeliveryFacts, _: bool) -> str | None:
    if facts.header["minor"] != 4 or facts.point_format < 6:
        return f"is LAS 1.{facts.header['minor']} in point format {facts.point_format}"
    return None


def _check_compression(facts: DeliveryFacts, _: bool) -> str | None:
    return None if facts.is_compressed else "is not compressed"


def _check_wkt(facts: DeliveryFacts, _: bool) -> str | None:
    if not facts.wkt:
        return "has no WKT record"
    if not facts.header["encoding"] & WKT_BIT:
        return "does not have the WKT bit of the global encoding set"
    if facts.crs_record_count > 1:
        return f"has {facts.crs_record_count} CRS records that are not marked as superseded"
    if defect := find_wkt_defect(facts.wkt):
        return f"has WKT that {defect}"
    return "has WKT that PROJ cannot parse" if facts.coordinate_system.crs is None else None


def _get_vertical_crs_name(facts: DeliveryFacts) -> str | None:
    crs = facts.coordinate_system.crs
    names = [part.name for part in crs.sub_crs_list if part.is_vertical] if crs else []
    return next((name for name in names if name != "unknown"), None)


def _check_vertical_crs(facts: DeliveryFacts, _: bool) -> str | None:
    return None if _get_vertical_crs_name(facts) else "has no vertical CRS"


def _check_geoid_name(facts: DeliveryFacts, _: bool) -> str | None:
    name = _get_vertical_crs_name(facts)
    if name is None:
        return "has no vertical CRS"
    # PROJ removes a geoid model from the name that it parses, so this reads the text.
    return None if GEOID_NAME_PATTERN.search(facts.wkt) else f"has the vertical CRS '{name}'"


def _check_epsg_crs(facts: DeliveryFacts, _: bool) -> str | None:
    crs = facts.coordinate_system.crs
    if crs is None:
        return "has no CRS"
    horizontal_crs = (crs.sub_crs_list or [crs])[0]
    if horizontal_crs.is_bound:
        horizontal_crs = horizontal_crs.source_crs
    return None if horizontal_crs.to_epsg() else f"has the CRS '{horizontal_crs.name}', which has no EPSG code"


def _check_single_crs(delivery: Sequence[DeliveryFacts], _: bool) -> Iterator[Violation]:
    first = delivery[0]
    for facts in delivery[1:]:
        if not facts.coordinate_system.shares_coordinates(first.coordinate_system):
            yield Violation(facts.name, f"differs from {first.name} in its CRS or units")


def _check_same_units(facts: DeliveryFacts, _: bool) -> str | None:
    system = facts.coordinate_system
    if np.isclose(system.horizontal / system.mercator_scale, system.vertical, rtol=1e-9, atol=0):
        return None
    return "has different horizontal and vertical units"


def _check_coordinate_scale(facts: DeliveryFacts, expected_scale: float) -> str | None:
    if np.allclose(facts.header["scale"], expected_scale, rtol=1e-6, atol=0):
        return None
    return "has the scale factors " + ", ".join(f"{scale:g}" for scale in facts.header["scale"])


def _check_file_source_id(facts: DeliveryFacts, expected_id: int) -> str | None:
    source_id = facts.header["source_id"]
    return None if source_id == expected_id else f"has the file source id {source_id}"


def _check_point_source_ids(facts: DeliveryFacts, _: bool) -> str | None:
    count = facts.missing_source_id_count
    return f"has {count:,} points with point source id 0" if count else None


def _check_gps_time(facts: DeliveryFacts, _: bool) -> str | None:
    if facts.missing_gps_time_count:
        return f"has {facts.missing_gps_time_count:,} points with no GPS time"
    return None if facts.header["encoding"] & ADJUSTED_GPS_TIME_BIT else "declares GPS week time"


def _check_intensity_range(delivery: Sequence[DeliveryFacts], _: bool) -> Iterator[Violation]:
    max_intensity = max(facts.max_intensity for facts in delivery)
    if max_intensity <= MAX_12_BIT_INTENSITY:
        yield Violation(ALL_FILES, f"the highest intensity is {max_intensity}")


def _check_return_count(delivery: Sequence[DeliveryFacts], min_count: int) -> Iterator[Violation]:
    max_count = max(facts.max_return_count for facts in delivery)
    if max_count < min_count:
        yield Violation(ALL_FILES, f"the highest number of returns is {max_count}")


def _check_pulse_density(facts: DeliveryFacts, min_density: float) -> str | None:
    if facts.first_return_count >= min_density * facts.covered_area_m2:
        return None
    return f"has {facts.first_return_count / facts.covered_area_m2:.2f} first returns per square meter"


def _check_required_classes(delivery: Sequence[DeliveryFacts], codes: Sequence[int]) -> Iterator[Violation]:
    for code in codes:
        if not any(facts.class_counts[code] for facts in delivery):
            yield Violation(ALL_FILES, f"no point has class {code}")


def _format_class_counts(counts: np.ndarray, codes: Sequence[int]) -> str:
    return ", ".join(f"{counts[code]:,} points of class {code}" for code in codes if counts[code])


def _check_forbidden_classes(facts: DeliveryFacts, codes: Sequence[int]) -> str | None:
    counts = facts.class_counts.copy()
    counts[NEVER_CLASSIFIED] -= facts.withheld_class_counts[NEVER_CLASSIFIED]  # withheld points need no class
    description = _format_class_counts(counts, codes)
    return f"has {description}" if description else None


def _check_withheld_classes(facts: DeliveryFacts, codes: Sequence[int]) -> str | None:
    description = _format_class_counts(facts.class_counts - facts.withheld_class_counts, codes)
    return f"has {description} without the withheld flag" if description else None


def _check_overlap_flag(facts: DeliveryFacts, _: bool) -> str | None:
    return f"has {facts.overlap_flag_count:,} points with the overlap flag" if facts.overlap_flag_count else None


def _check_duplicates(facts: DeliveryFacts, _: bool) -> str | None:
    return f"has {facts.duplicate_count:,} duplicate points" if facts.duplicate_count else None


def _check_tile_overlap(delivery: Sequence[DeliveryFacts], _: bool) -> Iterator[Violation]:
    tiles = [facts for facts in delivery if facts.point_count]
    all_bounds = np.array([facts.bounds for facts in tiles])
    for index, facts in enumerate(tiles):
        gaps = compute_gaps(all_bounds[:index], facts.bounds)
        for other_index in np.flatnonzero(gaps < -MIN_TILE_OVERLAP_METERS):
            other = tiles[other_index]
            if facts.coordinate_system.is_same_metric_space(other.coordinate_system):
                yield Violation(facts.name, f"overlaps {other.name} by {-gaps[other_index]:.2f} m")
                break


# By field of `ProfileRules`: the description, in which {} stands for the rule's value, and the check.
_RULES: dict[str, tuple[str, DeliveryCheck]] = {
    "las_1_4": ("LAS 1.4, in point format 6 to 10", _for_each_file(_check_las_version)),
    "laz": ("Compressed as LAZ", _for_each_file(_check_compression)),
    "wkt_crs": ("One CRS record, in OGC WKT 1 on one line", _for_each_file(_check_wkt)),
    "vertical_crs": ("The CRS includes a vertical CRS", _for_each_file(_check_vertical_crs)),
    "geoid_name": ("The vertical CRS's name includes the geoid model", _for_each_file(_check_geoid_name)),
    "epsg_crs": ("The horizontal CRS has an EPSG code", _for_each_file(_check_epsg_crs)),
    "single_crs": ("All files have the same CRS", _check_single_crs),
    "same_units": ("Horizontal and vertical units are equal", _for_each_file(_check_same_units)),
    "coordinate_scale": ("Coordinates have a precision of {}", _for_each_file(_check_coordinate_scale)),
    "file_source_id": ("The file source id is {}", _for_each_file(_check_file_source_id)),
    "point_source_ids": ("Each point has its flight line's id", _for_each_file(_check_point_source_ids)),
    "adjusted_gps_time": ("Each point has an adjusted standard GPS time", _for_each_file(_check_gps_time)),
    "intensity_16_bit": ("Intensities are scaled to 16 bits", _check_intensity_range),
    "min_returns": ("Some pulses have {} or more returns", _check_return_count),
    "min_pulse_density": ("At least {:g} first returns per square meter", _for_each_file(_check_pulse_density)),
    "required_classes": ("These classes occur: {}", _check_required_classes),
    "forbidden_classes": ("These classes do not occur: {}", _for_each_file(_check_forbidden_classes)),
    "withheld_classes": ("These classes are flagged as withheld: {}", _for_each_file(_check_withheld_classes)),
    "no_overlap_flag": ("The overlap flag is not used", _for_each_file(_check_overlap_flag)),
    "no_duplicates": ("No two points of a file share X, Y, Z and GPS time", _for_each_file(_check_duplicates)),
    "no_tile_overlap": ("Tiles do not overlap", _check_tile_overlap),
}
