"""Accumulate the results of all jobs of an audit, and derive its result."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lidarseg.core.progress import ProgressCallback
from lidarseg.evaluation.audit.categories import UNASSIGNED_CODES
from lidarseg.evaluation.audit.checkpoints import CheckpointAccuracy, CheckpointMeasurement
from lidarseg.evaluation.audit.conventions import recognize_conventions
from lidarseg.evaluation.audit.detection import Detections
from lidarseg.evaluation.audit.jobs import AuditItem, AuditSettings, FileAudit
from lidarseg.evaluation.audit.results import AuditResult, assemble_findings, assemble_voids
from lidarseg.evaluation.conformance import check_delivery
from lidarseg.evaluation.delivery_facts import DeliveryFacts
from lidarseg.evaluation.findings.ranking import rank_findings
from lidarseg.evaluation.findings.records import FindingKind, SeverityLevel
from lidarseg.evaluation.sampling import PointSample, allocate_sample_budgets
from lidarseg.inference.output_records import list_output_classes
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.tiling.batch import JobFunction, JobWorkspace
from lidarseg.tiling.jobs import Job
from lidarseg.tiling.results import BatchSummary, FileResult

MAX_MAP_POINTS = 600_000


class SurveyAudit:
    def __init__(self, groups: Sequence[Sequence[AuditItem]], with_samples: bool) -> None:
        """Number the items of `groups`, which are the sets of adjacent tiles, and give them their sample budgets."""
        self.items: list[AuditItem] = []
        for group_index, items in enumerate(groups):
            for item in items:
                item.file_index, item.group_index = len(self.items), group_index
                self.items.append(item)
        if with_samples:
            budgets = allocate_sample_budgets([item.cloud.point_count for item in self.items], MAX_MAP_POINTS)
            for item, budget in zip(self.items, budgets):
                item.budget = replace(budget, detail_fraction=0.0)
        self.audited_names: list[str] = []
        self.samples: list[PointSample] = []
        self._detections = Detections()
        self._delivery_facts: list[DeliveryFacts] = []
        self._measurements: dict[int, CheckpointMeasurement] = {}

    def run_and_merge(
        self,
        process_job: JobFunction[AuditItem, FileAudit],
        job: Job[AuditItem],
        workspace: JobWorkspace,
        progress: ProgressCallback,
    ) -> list[FileResult[FileAudit]]:
        results = process_job(job, workspace, progress)
        self.merge_results(results)
        return results

    def merge_results(self, results: Iterable[FileResult[FileAudit]]) -> None:
        """Take over the payloads of `results`, and remove them there."""
        for result in results:
            audit, result.payload = result.payload, None
            if not audit:
                continue
            self.audited_names.append(result.input)
            if audit.sample:
                self.samples.append(audit.sample)
            if audit.delivery_facts:
                self._delivery_facts.append(audit.delivery_facts)
            if audit.detections:
                self._detections.add_detections(audit.detections)
            for measurement in audit.checkpoints:
                self._measurements.setdefault(measurement.index, measurement)

    def build_result(
        self, summary: BatchSummary[Any], settings: AuditSettings, fail_on: Collection[FindingKind | SeverityLevel]
    ) -> AuditResult:
        detections, statistics = self._detections, self._detections.statistics
        model_names = {entry.code: entry.name for entry in list_output_classes(settings.context.model.metadata)}
        class_names = [model_names.get(code) or ClassDefinition.from_standard_code(code).name for code in range(256)]
        conventions = recognize_conventions(statistics, settings.categories, class_names)
        void_findings, void_conventions = assemble_voids(detections, self.items)
        findings = [*assemble_findings(detections, conventions, self.items), *void_findings]
        checkpoints = CheckpointAccuracy(settings.checkpoints, self._measurements) if settings.checkpoints else None
        if checkpoints:
            findings += checkpoints.list_findings()

        explained_keys = {key for convention in conventions for key in convention.explained_keys}
        delivered_codes = np.flatnonzero(statistics.delivered_counts).tolist()
        result = AuditResult(
            summary,
            rank_findings(findings),
            [*conventions, *void_conventions],
            class_names,
            delivered_counts={code: int(statistics.delivered_counts[code]) for code in delivered_codes},
            flight_line_block_count=detections.overlap_block_count,
            flight_line_rms_meters=detections.overlap_rms_meters,
            is_truncated=bool(detections.collector.truncated_keys - explained_keys),
            checkpoints=checkpoints,
            conformance=check_delivery(settings.profile, self._delivery_facts) if settings.profile else None,
            fail_on=fail_on,
        )
        if delivered_codes and set(delivered_codes) <= set(UNASSIGNED_CODES):
            result.notes.append("The input is not classified: all its valid points have class 0 or 1.")
        if checkpoints and (outside_count := len(checkpoints.table.names) - len(self._measurements)):
            result.notes.append(f"Checkpoints outside the DTM are not counted: {outside_count:,}.")
        return result
