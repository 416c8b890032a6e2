"""Collect fragments in bounded memory, merge them across cells and tiles, and rank the findings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lidarseg.evaluation.findings.grouping import MAX_SECTIONS_PER_KEY, Fragment
from lidarseg.evaluation.findings.records import Finding, FindingKey
from lidarseg.io.crs import CoordinateSystem

MAX_FRAGMENTS_PER_KEY = 2000


class FragmentCollector:
    """Keeps the most severe fragments of each key, and the cross-sections of the first few."""

    def __init__(self, max_fragments_per_key: int = MAX_FRAGMENTS_PER_KEY) -> None:
        self.max_fragments_per_key = max_fragments_per_key
        self.fragments: dict[FindingKey, list[Fragment]] = defaultdict(list)
        self.truncated_keys: set[FindingKey] = set()

    def add_fragments(self, fragments: Iterable[Fragment]) -> None:
        changed_keys = set()
        for fragment in fragments:
            self.fragments[fragment.key].append(fragment)
            changed_keys.add(fragment.key)
        for key in changed_keys:
            ranked = self.fragments[key]
            ranked.sort(key=lambda fragment: (-fragment.severity, fragment.location))
            if len(ranked) > self.max_fragments_per_key:
                self.truncated_keys.add(key)
                del ranked[self.max_fragments_per_key :]
            for fragment in ranked[MAX_SECTIONS_PER_KEY:]:
                fragment.section = None

    def add_collector(self, other: "FragmentCollector") -> None:
        self.truncated_keys |= other.truncated_keys
        for fragments in other.fragments.values():
            self.add_fragments(fragments)


def merge_fragments(
    fragments: Sequence[Fragment], coordinate_systems: Sequence[CoordinateSystem], file_names: Sequence[str]
) -> list[Finding]:
    """Merge those `fragments` whose outlines touch. They have one key, and lie in one metric space.

    `coordinate_systems` and `file_names` are indexed by `Fragment.file_index`.
    """
    polygons = np.array([fragment.outline.to_polygon() for fragment in fragments])
    first_indices, second_indices = shapely.STRtree(polygons).query(polygons, "intersects")
    adjacency = coo_array((np.ones(len(first_indices), bool), (first_indices, second_indices)))
    component_indices: dict[int, list[int]] = defaultdict(list)
    for index, component in enumerate(connected_components(adjacency, directed=False)[1].tolist()):
        component_indices[component].append(index)

    findings = []
    for indices in component_indices.values():
        parts = [fragments[index] for index in indices]
        worst = max(parts, key=lambda fragment: fragment.severity)
        finding = Finding(
            kind=worst.key.kind,
            severity=sum(part.severity for part in parts),
            polygon=shapely.union_all(polygons[indices]).simplify(0),  # drops collinear vertices
            location=worst.location,
            coordinate_system=coordinate_systems[worst.file_index],
            file=file_names[worst.file_index],
            point_count=sum(part.point_count for part in parts),
            delivered_class=worst.delivered_class,
            suggested_class=worst.key.suggested_class,
            dz_meters=worst.dz_meters,
            detail=worst.detail,
            section=worst.section,
        )
        findings.append(finding)
    return findings


def rank_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` with the most severe first. Ties are ordered by location, so that ranks are reproducible."""
    return sorted(findings, key=lambda finding: (-round(finding.severity, 3), finding.location, finding.kind))
