"""The report of `audit`: a map, the findings with cross-sections, checkpoints and the profile's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from lidarseg.core.redaction import redact_message, redact_path
from lidarseg.evaluation.audit.results import AuditResult
from lidarseg.evaluation.findings.records import Finding, FindingSection
from lidarseg.evaluation.sampling import PointSample
from lidarseg.io.crs import CoordinateSystem
from lidarseg.report.atlas import MapMarker, build_atlas
from lidarseg.report.charts import create_section_chart
from lidarseg.report.colors import TEXT_COLOR, get_marker_color
from lidarseg.report.directory import FINDINGS_FILE_NAME
from lidarseg.report.document import ReportDocument
from lidarseg.report.findings_layer import encode_findings_layer
from lidarseg.report.maps import MapLayer, SiteMap
from lidarseg.report.survey import SECTION_DIRECTIONS
from lidarseg.schema.class_colors import assign_class_colors

MAX_DETAILED_FINDINGS = 20  # these get a number on the map and a cross-section
MAX_OUTLINED_FINDINGS = 200
SECTION_CHART_WIDTH = 430
POINT_DIAMETER, FLAGGED_POINT_DIAMETER = 3.2, 6.0
LAYER_FIELDS = {"level": str, "severity": float, "area_m2": float, "dz_m": float, "description": str, "file": str}


def write_audit_report(
    directory: Path, result: AuditResult, samples: Sequence[PointSample], facts: Mapping[str, Any]
) -> None:
    """Write the report of `result`. `samples` have the delivered classes as `true_codes`."""
    metrics = _redact_metrics(result.as_dict())
    failures = [f"Not audited: {file['message']}" for file in metrics["files"] if file["status"] == "failed"]
    document = ReportDocument(facts, [*failures, *result.notes])
    document.metrics |= metrics
    detailed = result.findings[:MAX_DETAILED_FINDINGS]
    predicted_codes = [sample.points.predicted_codes for sample in samples]
    section_codes = [finding.section.suggested_codes for finding in detailed if finding.section]
    model_codes = np.flatnonzero(np.bincount(np.concatenate([np.zeros(0, np.uint8), *predicted_codes, *section_codes])))
    document.palette = assign_class_colors(sorted({*result.delivered_counts, *model_codes.tolist()}))
    legend = {code: (result.class_names[code], color) for code, color in document.palette.items()}

    if samples:
        markers = [MapMarker(finding.coordinate_system, *finding.location) for finding in detailed]
        draw_layers = partial(_draw_layers, document.palette, result.findings[:MAX_OUTLINED_FINDINGS])
        atlas = document.values["atlas"] = build_atlas(samples, draw_layers, legend, markers)
        document.files["overview.png"] = atlas.draw_overview(f"Findings: {metrics['finding_count']:,}")
    document.values["sections"] = [
        _describe_section(row, finding.section, document.palette)
        for row, finding in zip(metrics["findings"], detailed)
        if finding.section
    ]
    document.values["legend"] = [(name, get_marker_color(color)) for name, color in legend.values()]
    default_system = samples[0].coordinate_system if samples else CoordinateSystem()
    layer = encode_findings_layer(result.findings, metrics["findings"], LAYER_FIELDS, default_system)
    document.files[FINDINGS_FILE_NAME] = layer
    document.write_report(directory, "audit.html")


def _redact_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Remove the directories of absolute paths from `metrics`, in place."""
    paths = [file["input"] for file in metrics["files"] if file["input"] != redact_path(file["input"])]
    rules = metrics["profile"]["results"] if metrics["profile"] else []
    violations = [violation for rule in rules for violation in rule["violations"]]
    for row in (*metrics["files"], *metrics["findings"], *violations):
        row |= {key: redact_path(row[key]) for key in ("input", "file") if key in row}
        if row.get("message"):
            row["message"] = redact_message(row["message"], paths)
    if metrics["profile"]:
        metrics["profile"]["profile"] = redact_path(metrics["profile"]["profile"])
    return metrics


def _draw_layers(palette: Mapping[int, str], findings: Sequence[Finding], site: SiteMap) -> list[MapLayer]:
    outlines = [
        finding.polygon for finding in findings if site.locate_point(finding.coordinate_system, *finding.location)
    ]
    delivered = site.draw_classes("Delivered classes", site.points.true_codes, palette)
    delivered = replace(delivered, image=site.draw_outlines(delivered.image, outlines), shows_markers=True)
    return [delivered, site.draw_classes("Model", site.points.predicted_codes, palette)]


def _describe_section(row: Mapping[str, Any], section: FindingSection, palette: Mapping[int, str]) -> dict[str, Any]:
    return {
        "finding": row,
        "direction": SECTION_DIRECTIONS[section.axis],
        "width": max(section.width_meters, 0.1),
        "delivered_chart": _draw_section(section, section.delivered_codes, section.is_flagged, palette),
        "model_chart": _draw_section(section, section.suggested_codes, np.zeros_like(section.is_flagged), palette),
    }


def _draw_section(
    section: FindingSection, codes: np.ndarray, is_ringed: np.ndarray, palette: Mapping[int, str]
) -> Markup:
    chart = create_section_chart(section.distances, section.elevations, SECTION_CHART_WIDTH)

    def add_points(mask: np.ndarray, color: str, diameter: float) -> None:
        if mask.any():
            chart.add_markers(section.distances[mask], section.elevations[mask], color, diameter)

    add_points(is_ringed, TEXT_COLOR, FLAGGED_POINT_DIAMETER)
    for code in np.unique(codes).tolist():
        # A section can include points of a tile that failed, whose classes the palette lacks.
        add_points(codes == code, get_marker_color(palette.get(code, TEXT_COLOR)), POINT_DIAMETER)
    return chart.render_svg()
