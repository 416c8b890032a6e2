"""The JSON form of a finding, with one line of text."""

from collections.abc import Sequence
from typing import Any

from lidarseg.evaluation.findings.records import Finding, FindingKind
from lidarseg.evaluation.locations import describe_location

TEMPLATES = {
    FindingKind.MISCLASSIFICATION: "{suggested} classified as {delivered}",
    FindingKind.GROUND_SPIKE: "Ground spike, {dz:.1f} m above the surrounding ground",
    FindingKind.GROUND_PIT: "Ground pit, {dz:.1f} m below the surrounding ground",
    FindingKind.WATER_NOT_LEVEL: "Water {dz:.1f} m off the level of its water body",
    FindingKind.UNFLAGGED_NOISE: "{suggested} classified as {delivered}, {dz:.1f} m {direction} the surface",
    FindingKind.DATA_VOID: "No points in {area:,.0f} m²",
    FindingKind.FLIGHT_LINE_OFFSET: "Vertical offset of {dz:.2f} m between {detail}",
    FindingKind.TILE_EDGE: "{suggested} continues as {delivered} across a tile edge",
    FindingKind.CHECKPOINT_ERROR: "DTM {dz:.2f} m {direction} checkpoint {detail}",
}


def describe_finding(rank: int, finding: Finding, class_names: Sequence[str]) -> dict[str, Any]:
    """Return the JSON form of `finding`. `class_names` is indexed by class code."""
    return {
        "rank": rank,
        "kind": finding.kind.value,
        "delivered_class": finding.delivered_class,
        "suggested_class": finding.suggested_class,
        "point_count": finding.point_count,
        "level": finding.level.value,
        "severity": round(finding.severity, 1),
        "area_m2": round(finding.polygon.area, 1),
        "dz_m": None if finding.dz_meters is None else round(finding.dz_meters, 2),
        "description": _format_description(finding, class_names),
        "file": finding.file,
        **describe_location(finding.coordinate_system, *finding.location),
    }


def _format_description(finding: Finding, class_names: Sequence[str]) -> str:
    delivered_class, suggested_class, dz = finding.delivered_class, finding.suggested_class, finding.dz_meters or 0.0
    return TEMPLATES[finding.kind].format(
        delivered="" if delivered_class is None else f"{class_names[delivered_class].lower()} ({delivered_class})",
        suggested="" if suggested_class is None else class_names[suggested_class],
        dz=abs(dz),
        direction="above" if dz > 0 else "below",
        area=finding.polygon.area,
        detail=finding.detail,
    )
