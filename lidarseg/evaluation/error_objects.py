"""The misclassified points of one file, grouped into findings like those of `audit`."""

from functools import partial

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.progress import ignore_progress
from lidarseg.evaluation.findings.cells import create_window_grid, map_windows
from lidarseg.evaluation.findings.grouping import Evidence, Fragment, group_evidence
from lidarseg.evaluation.findings.ranking import FragmentCollector, merge_fragments, rank_findings
from lidarseg.evaluation.findings.records import Finding, FindingKey, FindingKind
from lidarseg.evaluation.findings.window import SUGGESTED_CODE, CellWindow
from lidarseg.io.cloud import Cloud
from lidarseg.tiling.grid import CellKey

PIXEL_SIZE_METERS = 1.0
MIN_OBJECT_POINTS = 5
MAX_FRAGMENTS_PER_CELL_AND_KEY = 30


class ErrorGrouper:
    """Collects the misclassified points of `truth` chunk by chunk. An object's severity is its point count."""

    def __init__(self, truth: Cloud, store: ArrayStore) -> None:
        self.truth = truth
        self.grid = create_window_grid(store)

    def add_errors(self, records: np.ndarray, predicted_classes: np.ndarray, label_keys: np.ndarray) -> None:
        """Add misclassified `records`. The other arrays have one entry per record."""
        file_indices, mask = np.zeros(len(records)), np.ones(len(records), bool)
        if len(records):
            self.grid.add_points(
                self.truth.get_xyz_meters(records), [predicted_classes, label_keys, file_indices], mask
            )

    def find_objects(self, file_name: str, true_classes: np.ndarray, max_count: int) -> list[Finding]:
        """Return the `max_count` largest objects. `true_classes` maps label keys to classes, or to -1 for no label."""
        collector = FragmentCollector(max_count)
        for fragments in map_windows(self.grid, partial(_group_cell, true_classes), ignore_progress):
            collector.add_fragments(fragments)
        # Building the polygons takes most of the time, so only the largest fragments get one.
        severities = sorted(fragment.severity for fragments in collector.fragments.values() for fragment in fragments)
        min_severity = min(severities[-max_count:], default=0)
        findings = []
        for fragments in collector.fragments.values():
            if selected := [fragment for fragment in fragments if fragment.severity >= min_severity]:
                findings += merge_fragments(selected, [self.truth.coordinate_system], [file_name])
        return rank_findings(findings)[:max_count]


def _group_cell(
    true_classes: np.ndarray, cell_key: CellKey, rows: np.ndarray, is_in_cell: np.ndarray
) -> list[Fragment]:
    true_codes = true_classes[rows[:, SUGGESTED_CODE].astype(np.intp)]
    is_labeled = true_codes >= 0
    if not is_labeled.any():
        return []
    rows = rows[is_labeled]
    rows[:, SUGGESTED_CODE] = true_codes[is_labeled]
    window = CellWindow.from_rows(cell_key, rows, is_in_cell[is_labeled], PIXEL_SIZE_METERS)
    pair_ids = window.delivered_codes.astype(np.intp) * 256 + window.suggested_codes
    fragments = []
    for pair_id in np.flatnonzero(np.bincount(pair_ids) >= MIN_OBJECT_POINTS).tolist():
        indices = np.flatnonzero(pair_ids == pair_id)
        evidence = Evidence(
            FindingKey(FindingKind.MISCLASSIFICATION, *divmod(pair_id, 256)), indices, np.ones(len(indices))
        )
        fragments += group_evidence(
            window, evidence, MIN_OBJECT_POINTS, MAX_FRAGMENTS_PER_CELL_AND_KEY, with_sections=False
        )
    return fragments
