"""The result of an audit: ranked findings, without those that a convention explains."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from lidarseg.core.errors import UsageError, format_suggestion
from lidarseg.evaluation.audit.checkpoints import CheckpointAccuracy
from lidarseg.evaluation.audit.conventions import Convention, ConventionKind
from lidarseg.evaluation.audit.detection import Detections
from lidarseg.evaluation.audit.jobs import AuditItem
from lidarseg.evaluation.audit.voids import DataVoid, find_voids
from lidarseg.evaluation.conformance import ConformanceReport
from lidarseg.evaluation.findings.descriptions import describe_finding
from lidarseg.evaluation.findings.grouping import Fragment
from lidarseg.evaluation.findings.ranking import merge_fragments, rank_findings
from lidarseg.evaluation.findings.records import MIN_SEVERITY, Finding, FindingKind, SeverityLevel
from lidarseg.tiling.results import BatchSummary

MAX_FINDINGS = 5000
MIN_DUPLICATE_OVERLAP = 0.6  # of the less severe finding's area
# One mislabeled object can trigger findings of these pairs of kinds.
SAME_OBJECT_KINDS = {
    frozenset((FindingKind.MISCLASSIFICATION, kind))
    for kind in (FindingKind.MISCLASSIFICATION, FindingKind.GROUND_SPIKE, FindingKind.GROUND_PIT)
}


@dataclass
class AuditResult:
    """The result of `lidarseg.audit`."""

    summary: BatchSummary[Any]  # which files were read
    all_findings: list[Finding]  # the most severe first
    conventions: list[Convention]
    class_names: Sequence[str]  # indexed by code
    delivered_counts: dict[int, int]  # valid points by class code
    flight_line_block_count: int
    flight_line_rms_meters: float | None
    is_truncated: bool  # a pair of classes had more fragments than are kept
    checkpoints: CheckpointAccuracy | None = None
    conformance: ConformanceReport | None = None
    fail_on: Collection[FindingKind | SeverityLevel] = ()
    notes: list[str] = field(default_factory=list)
    report: Path | None = None  # the page

    @property
    def findings(self) -> list[Finding]:
        """The findings that are listed."""
        return self.all_findings[:MAX_FINDINGS]

    @property
    def failures(self) -> list[str]:
        """The reasons why the audit failed: unreadable files, violated profile rules, and matches of `fail_on`."""
        failures = []
        if failed_count := sum(result.status == "failed" for result in self.summary.files):
            failures.append(f"files that could not be audited: {failed_count:,}")
        if self.conformance and not self.conformance.passed:
            rules = [result.rule for result in self.conformance.results if result.status == "fail"]
            failures.append(f"failed rules of the profile: {', '.join(rules)}")
        for criterion in self.fail_on:
            if count := sum(_matches_criterion(finding, criterion) for finding in self.all_findings):
                failures.append(f"findings that match --fail-on {criterion}: {count:,}")
        return failures

    @property
    def passed(self) -> bool:
        return not self.failures

    def as_dict(self) -> dict[str, Any]:
        """Return what `audit --json` prints."""
        kind_counts = Counter(finding.kind for finding in self.all_findings)
        level_counts = Counter(finding.level for finding in self.all_findings)
        rms = self.flight_line_rms_meters
        return {
            "passed": self.passed,
            "failures": self.failures,
            "finding_count": len(self.all_findings),
            "truncated": self.is_truncated or len(self.all_findings) > MAX_FINDINGS,
            "levels": {level.value: level_counts[level] for level in SeverityLevel},
            "kinds": {kind.value: kind_counts[kind] for kind in FindingKind},
            "conventions": [convention.as_dict() for convention in self.conventions],
            "flight_lines": {"block_count": self.flight_line_block_count, "rms_offset_m": rms and round(rms, 4)},
            "checkpoints": self.checkpoints and self.checkpoints.as_dict(),
            "profile": self.conformance and self.conformance.as_dict(),
            "classes": [
                {"code": code, "name": self.class_names[code], "points": count}
                for code, count in self.delivered_counts.items()
            ],
            **self.summary.as_dict(),
            "findings": [
                describe_finding(rank, finding, self.class_names) for rank, finding in enumerate(self.findings, 1)
            ],
        }


def parse_fail_criteria(fail_on: str | Sequence[str]) -> list[FindingKind | SeverityLevel]:
    """Parse the values of `--fail-on`: severity levels, kinds of finding, and `any`."""
    criteria: dict[str, FindingKind | SeverityLevel] = {entry.value: entry for entry in (*SeverityLevel, *FindingKind)}
    criteria["any"] = SeverityLevel.LOW
    values = fail_on.split(",") if isinstance(fail_on, str) else fail_on
    names = [str(value).strip().lower().replace("-", "_") for value in values]
    if unknown := [name for name in names if name not in criteria]:
        raise UsageError(f"--fail-on has no level or kind '{unknown[0]}'; {format_suggestion(unknown[0], criteria)}")
    return list(dict.fromkeys(criteria[name] for name in names))


def _matches_criterion(finding: Finding, criterion: FindingKind | SeverityLevel) -> bool:
    if isinstance(criterion, SeverityLevel):
        return MIN_SEVERITY[finding.level] >= MIN_SEVERITY[criterion]
    return finding.kind == criterion


def assemble_findings(
    detections: Detections, conventions: Sequence[Convention], items: Sequence[AuditItem]
) -> list[Finding]:
    """Merge the fragments that no convention explains. `items` is indexed by `AuditItem.file_index`."""
    explained_keys = {key for convention in conventions for key in convention.explained_keys}
    coordinate_systems, names = [item.cloud.coordinate_system for item in items], [item.name for item in items]
    findings_by_group: dict[int, list[Finding]] = defaultdict(list)
    for key, fragments in detections.collector.fragments.items():
        if key in explained_keys:
            continue
        fragments_by_group: dict[int, list[Fragment]] = defaultdict(list)
        for fragment in fragments:
            fragments_by_group[items[fragment.file_index].group_index].append(fragment)
        for group_index, group_fragments in fragments_by_group.items():
            findings_by_group[group_index] += merge_fragments(group_fragments, coordinate_systems, names)
    return [
        finding
        for findings in findings_by_group.values()
        for finding in _remove_duplicates(rank_findings(findings))
        if finding.severity >= MIN_SEVERITY[SeverityLevel.LOW]
    ]


def _remove_duplicates(ranked: Sequence[Finding]) -> list[Finding]:
    """Drop the findings that mostly lie within a more severe one on points of the same delivered class."""
    polygons = np.array([finding.polygon for finding in ranked])
    duplicate_indices = set()
    for index, other_index in shapely.STRtree(polygons).query(polygons, "intersects").T.tolist():
        finding, other = ranked[index], ranked[other_index]
        is_same_object = frozenset((finding.kind, other.kind)) in SAME_OBJECT_KINDS
        if other_index < index and is_same_object and finding.delivered_class == other.delivered_class:
            overlap = finding.polygon.intersection(other.polygon).area / finding.polygon.area
            if overlap >= MIN_DUPLICATE_OVERLAP:
                duplicate_indices.add(index)
    return [finding for index, finding in enumerate(ranked) if index not in duplicate_indices]


def assemble_voids(detections: Detections, items: Sequence[AuditItem]) -> tuple[list[Finding], list[Convention]]:
    """Return the voids on land as findings, and those on water as one convention."""
    voids = [void for coverage in detections.coverage.values() for void in find_voids(coverage)]
    findings = [_create_void_finding(void, items[void.file_index]) for void in voids if not void.is_water]
    water_areas = [void.polygon.area for void in voids if void.is_water]
    description = f"Voids that border on water are not findings: {len(water_areas):,}, with {sum(water_areas):,.0f} m²."
    return findings, [Convention(ConventionKind.WATER_VOIDS, description)] if water_areas else []


def _create_void_finding(void: DataVoid, item: AuditItem) -> Finding:
    center, coordinate_system = void.polygon.point_on_surface(), item.cloud.coordinate_system
    return Finding(
        FindingKind.DATA_VOID, void.severity, void.polygon, (center.x, center.y), coordinate_system, item.name
    )
