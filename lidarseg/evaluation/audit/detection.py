"""Run every detector on one cell, and accumulate the results of a survey."""

from dataclasses import dataclass, field

import numpy as np

from lidarseg.evaluation.audit.cell import AuditCell
from lidarseg.evaluation.audit.conventions import ClassStatistics
from lidarseg.evaluation.audit.disagreement import detect_disagreement
from lidarseg.evaluation.audit.flight_lines import compare_flight_lines
from lidarseg.evaluation.audit.ground import detect_ground_outliers
from lidarseg.evaluation.audit.noise import detect_unflagged_noise
from lidarseg.evaluation.audit.tile_edges import detect_tile_edge_changes
from lidarseg.evaluation.audit.voids import CellCoverage
from lidarseg.evaluation.audit.water import detect_unlevel_water
from lidarseg.evaluation.findings.grouping import group_evidence
from lidarseg.evaluation.findings.ranking import FragmentCollector
from lidarseg.evaluation.findings.records import MIN_SEVERITY, SeverityLevel
from lidarseg.tiling.grid import CellKey

DETECTORS = (
    detect_disagreement,
    detect_ground_outliers,
    detect_unlevel_water,
    detect_unflagged_noise,
    detect_tile_edge_changes,
)


@dataclass
class Detections:
    """What the detectors found in some cells."""

    collector: FragmentCollector = field(default_factory=FragmentCollector)
    statistics: ClassStatistics = field(default_factory=ClassStatistics)
    coverage: dict[int, dict[CellKey, CellCoverage]] = field(default_factory=dict)  # by group of adjacent tiles
    overlap_block_count: int = 0  # blocks in which two flight lines were compared
    overlap_squared_offset_sum: float = 0.0  # square meters

    @property
    def overlap_rms_meters(self) -> float | None:
        if not self.overlap_block_count:
            return None
        return float(np.sqrt(self.overlap_squared_offset_sum / self.overlap_block_count))

    def add_detections(self, other: "Detections") -> None:
        self.collector.add_collector(other.collector)
        self.statistics.add_statistics(other.statistics)
        for group_index, cells in other.coverage.items():
            self.coverage.setdefault(group_index, {}).update(cells)
        self.overlap_block_count += other.overlap_block_count
        self.overlap_squared_offset_sum += other.overlap_squared_offset_sum


def audit_cell(group_index: int, cell_key: CellKey, cell: AuditCell) -> Detections:
    """Run all detectors on the cell `cell_key` of the group of adjacent tiles `group_index`."""
    detections = Detections(coverage={group_index: {cell_key: CellCoverage.from_cell(cell)}})
    detections.statistics.add_cell(cell)
    evidence = [item for detect in DETECTORS for item in detect(cell)]
    for overlap in compare_flight_lines(cell):
        evidence.append(overlap.evidence)
        detections.overlap_block_count += len(overlap.block_offsets)
        detections.overlap_squared_offset_sum += float(np.square(overlap.block_offsets).sum())
    for item in evidence:
        detections.collector.add_fragments(group_evidence(cell.window, item, MIN_SEVERITY[SeverityLevel.LOW]))
    return detections
