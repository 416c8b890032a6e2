"""The report of `predict` and `evaluate`: classified files, with or without ground truth."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.core.redaction import redact_path
from lidarseg.evaluation.evaluator import SurveyEvaluation
from lidarseg.evaluation.findings.descriptions import describe_finding
from lidarseg.evaluation.findings.ranking import rank_findings
from lidarseg.evaluation.sampling import PointSample
from lidarseg.evaluation.statistics import ClassTotals
from lidarseg.evaluation.uncertainty import LOW_CONFIDENCE_PERCENT, UNCERTAIN_CELL_SIZE_METERS, select_most_uncertain
from lidarseg.io.crs import CoordinateSystem
from lidarseg.report.accuracy import add_scores
from lidarseg.report.atlas import MapMarker, build_atlas
from lidarseg.report.channels import add_channel_ablation, add_spectral_signatures
from lidarseg.report.charts import draw_cross_section, draw_reliability_chart
from lidarseg.report.colors import ERROR_COLOR, NEUTRAL_COLOR, get_marker_color
from lidarseg.report.directory import FINDINGS_FILE_NAME
from lidarseg.report.document import ReportDocument, abbreviate_list
from lidarseg.report.findings_layer import encode_findings_layer
from lidarseg.report.maps import MapLayer, SiteMap
from lidarseg.report.review import describe_cell, format_review_layers
from lidarseg.schema.class_colors import assign_class_colors

SURVEY_TEMPLATE = "survey.html"
MAX_MARKERS = 10
MAX_LISTED_ERROR_OBJECTS = 10
ERROR_LAYER_FIELDS = {"area_m2": float, "description": str, "file": str}
MIN_SCORED_FRACTION = 0.7  # below this, the whole prediction gets maps of its own
SECTION_DIRECTIONS = ("west to east", "south to north")


def write_survey_report(
    directory: Path, survey: SurveyEvaluation, facts: Mapping[str, Any], notes: Sequence[str] = ()
) -> None:
    """Write the report of `survey`. `facts` and `notes` are as in `ReportDocument`."""
    document = ReportDocument(facts, notes)
    add_survey(document, survey)
    document.write_report(directory, SURVEY_TEMPLATE)


def add_survey(document: ReportDocument, survey: SurveyEvaluation, basis: str = "") -> None:
    """Add all sections on the classified files. `basis` is a sentence on what the scores were measured on."""
    evaluation = survey.evaluation
    scores = evaluation.as_dict() if evaluation else {"classes": []}
    scored_names = {row["code"]: row["name"] for row in scores["classes"]}
    stored_names = {definition.code: definition.name for file in survey.files for definition in file.classes}
    predicted_names = [stored_names.get(code) or survey.classes.get_class_definition(code).name for code in range(256)]
    true_names = [scored_names.get(code, name) for code, name in enumerate(predicted_names)]
    predicted_codes = sorted({code for file in survey.files for code in file.class_totals})
    document.palette = assign_class_colors([*scored_names, *predicted_codes])

    if evaluation:
        add_scores(document, scores, basis)
        if (calibration_counts := evaluation.calibration_counts) is not None:
            document.values["reliability_chart"] = draw_reliability_chart(calibration_counts)
        if names := evaluation.training_file_names:
            note = f"The model was trained on {abbreviate_list(names)}, so these scores overestimate its accuracy."
            document.notes.append(note)
    point_count = _add_class_totals(document, survey, predicted_names)
    markers = _add_uncertain_cells(document, survey)

    samples = [file.sample for file in survey.files if file.sample]
    scored_samples = [file.confusion.sample for file in survey.files if file.confusion and file.confusion.sample]
    if scored_samples:
        _add_error_layer(document, survey, true_names, scored_samples[0].coordinate_system)
        _add_atlas(document, scored_samples, true_names, markers, has_ground_truth=True)
        _add_cross_section(document, scored_samples, true_names, has_ground_truth=True)
    else:
        _add_cross_section(document, samples, predicted_names, has_ground_truth=False)
    if samples and document.values.get("scored_count", 0) < MIN_SCORED_FRACTION * point_count:
        _add_atlas(document, samples, predicted_names, markers, has_ground_truth=False)

    if fused_samples := [sample for sample in scored_samples if sample.points.bands.size]:
        add_spectral_signatures(document, fused_samples, true_names, is_ground_truth=True)
    elif fused_samples := [sample for sample in samples if sample.points.bands.size]:
        add_spectral_signatures(document, fused_samples, predicted_names, is_ground_truth=False)
    add_channel_ablation(document, survey)


def _add_class_totals(document: ReportDocument, survey: SurveyEvaluation, class_names: Sequence[str]) -> int:
    """Add the points and the mean confidence of each class and each file. Return the number of all points."""
    totals_by_code: dict[int, list[ClassTotals]] = defaultdict(list)
    for file in survey.files:
        for code, totals in file.class_totals.items():
            totals_by_code[code].append(totals)
    overall = _sum_totals(totals for file in survey.files for totals in file.class_totals.values())
    class_rows = []
    for code in sorted(totals_by_code):
        row = _sum_totals(totals_by_code[code])
        class_rows.append({"code": code, "name": class_names[code], "share": row["points"] / overall["points"], **row})
    document.metrics["shares"] = class_rows
    document.metrics["classified"] = [
        {"file": redact_path(file.name), **_sum_totals(file.class_totals.values())} for file in survey.files
    ]
    document.values["overall"] = overall
    return overall["points"]


def _sum_totals(totals: Iterable[ClassTotals]) -> dict[str, Any]:
    point_count, rated_count, confidence_sum = map(sum, zip(ClassTotals(0, 0, 0), *totals))
    return {"points": point_count, "confidence": confidence_sum / rated_count / 100 if rated_count else None}


def _add_uncertain_cells(document: ReportDocument, survey: SurveyEvaluation) -> list[MapMarker]:
    cells = select_most_uncertain(cell for file in survey.files for cell in file.uncertain_cells)
    layers = format_review_layers(cells)
    document.metrics["review"] = [describe_cell(cell) for cell in cells]
    document.files |= layers
    document.values["review"] = {
        "cells": document.metrics["review"][:MAX_MARKERS],
        "cell_size": UNCERTAIN_CELL_SIZE_METERS,
        "low_confidence": LOW_CONFIDENCE_PERCENT,
        "file_names": list(layers),
    }
    return [MapMarker(cell.coordinate_system, cell.x, cell.y) for cell in cells[:MAX_MARKERS]]


def _add_error_layer(
    document: ReportDocument, survey: SurveyEvaluation, class_names: Sequence[str], default_system: CoordinateSystem
) -> None:
    """Add the misclassified objects as the same kind of layer that `audit` writes."""
    findings = rank_findings(
        finding for file in survey.files if file.confusion for finding in file.confusion.error_objects
    )
    rows = [describe_finding(rank, finding, class_names) for rank, finding in enumerate(findings, 1)]
    rows = [row | {"file": redact_path(row["file"])} for row in rows]
    document.files[FINDINGS_FILE_NAME] = encode_findings_layer(findings, rows, ERROR_LAYER_FIELDS, default_system)
    document.values["error_objects"] = {"rows": rows[:MAX_LISTED_ERROR_OBJECTS], "count": len(rows)}


def _add_atlas(
    document: ReportDocument,
    samples: Sequence[PointSample],
    class_names: Sequence[str],
    markers: Sequence[MapMarker],
    has_ground_truth: bool,
) -> None:
    legend = {code: (class_names[code], color) for code, color in document.palette.items()}
    atlas = build_atlas(samples, partial(_draw_layers, document.palette, has_ground_truth), legend, markers)
    document.values["scored_atlas" if has_ground_truth else "atlas"] = atlas
    if "overview.png" not in document.files:
        scores = document.values.get("scores")
        caption = f"OA {scores['oa']:.1%}, mIoU {scores['miou']:.1%}" if scores else ""
        document.files["overview.png"] = atlas.draw_overview(caption)


def _draw_layers(palette: Mapping[int, str], has_ground_truth: bool, site: SiteMap) -> list[MapLayer]:
    points = site.points
    if has_ground_truth:
        layers = [
            site.draw_classes("Truth", points.true_codes, palette),
            site.draw_classes("Prediction", points.predicted_codes, palette),
            site.draw_errors(),
        ]
    else:
        layers = [site.draw_classes("Classes", points.predicted_codes, palette)]
    if points.confidence.any():
        layers.append(site.draw_confidence())
    if false_color := site.draw_false_color():
        layers.append(false_color)
    return layers


def _add_cross_section(
    document: ReportDocument, samples: Sequence[PointSample], class_names: Sequence[str], has_ground_truth: bool
) -> None:
    """Add the most diverse cross-section of `samples`, if they have one."""
    candidates = [(sample, sample.section) for sample in samples if sample.section]
    if not candidates:
        return
    sample, section = max(candidates, key=lambda candidate: candidate[1].diversity)
    points = section.points
    # Rare classes are drawn last, so that they stay visible.
    code_counts = Counter([*points.true_codes.tolist(), *points.predicted_codes.tolist()])
    colors = {code: get_marker_color(document.palette[code]) for code, _ in code_counts.most_common()}
    views = {"Prediction": [(points.predicted_codes == code, color) for code, color in colors.items()]}
    if has_ground_truth:
        is_error = points.true_codes != points.predicted_codes
        views = {
            "Truth": [(points.true_codes == code, color) for code, color in colors.items()],
            **views,
            "Errors, in red": [(~is_error, NEUTRAL_COLOR), (is_error, ERROR_COLOR)],
        }
    endpoints = np.tile(section.center, (2, 1))
    endpoints[:, section.axis] = section.positions.min(), section.positions.max()
    document.values["section"] = {
        "file": sample.name,
        "coordinate_system": sample.coordinate_system,
        "endpoints": endpoints.tolist(),
        "direction": SECTION_DIRECTIONS[section.axis],
        "width": max(2 * float(section.offsets.max()), 0.1),
        "charts": {title: draw_cross_section(section.positions, points.z, groups) for title, groups in views.items()},
        "legend": [(class_names[code], colors[code]) for code in document.palette if code in colors],
    }
