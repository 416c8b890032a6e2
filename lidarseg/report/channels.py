"""The sections on a fused cloud's channels: spectral signatures and the channel ablation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lidarseg.evaluation.comparison import Evaluation
from lidarseg.evaluation.evaluator import SurveyEvaluation
from lidarseg.evaluation.sampling import PointSample, SampledPoints, compute_stride
from lidarseg.report.document import ReportDocument
from lidarseg.schema.features import FUSED_FIELDS

BAND_NAMES = dict(zip(FUSED_FIELDS, ("MIR", "NIR", "Green")))
MAX_SIGNATURE_POINTS = 20_000  # per class
QUARTILES = (0.25, 0.5, 0.75)


def add_spectral_signatures(
    document: ReportDocument, samples: Sequence[PointSample], class_names: Sequence[str], is_ground_truth: bool
) -> None:
    """Add the quartiles of each band and class of the fused `samples`. `class_names` is indexed by code."""
    points = SampledPoints.from_parts([sample.points for sample in samples])
    rows: list[dict[str, Any]] = []
    for code in document.palette:
        indices = np.flatnonzero(points.true_codes == code)
        if not len(indices):
            continue
        bands = points.bands[indices[:: compute_stride(len(indices), MAX_SIGNATURE_POINTS)]].T
        values = {name: band[np.isfinite(band)] for name, band in zip(BAND_NAMES.values(), bands)}
        quartiles = {name: np.quantile(band, QUARTILES).tolist() for name, band in values.items() if len(band)}
        rows.append({"code": code, "name": class_names[code], "quartiles": quartiles})
    axis_limits = {}
    for name in BAND_NAMES.values():
        if upper_quartiles := [row["quartiles"][name][-1] for row in rows if name in row["quartiles"]]:
            axis_limits[name] = max(*upper_quartiles, 1e-9)
    document.metrics["signatures"] = rows
    document.values["spectra"] = {"is_ground_truth": is_ground_truth, "axis_limits": axis_limits}


def add_channel_ablation(document: ReportDocument, survey: SurveyEvaluation) -> None:
    """Add a row for each hidden band, after the row with no band hidden, if any file was ablated."""
    rows: list[dict[str, Any]] = []
    for band in (None, *FUSED_FIELDS):
        results = [file.ablations[band] for file in survey.files if band in file.ablations]
        if not results:
            continue
        point_count = sum(result.point_count for result in results)
        confusions = [result.confusion for result in results if result.confusion and result.confusion.pair_counts]
        scores = Evaluation(confusions, survey.classes).scores() if confusions else None
        row = {
            "hidden": band and BAND_NAMES[band],
            "points": point_count,
            "changed": sum(result.changed_count for result in results) / point_count,
            "oa": scores and scores.oa,
            "miou": scores and scores.miou,
            "miou_lost": scores and (rows[0]["miou"] - scores.miou if rows else 0.0),
        }
        rows.append(row)
    if rows:
        document.metrics["channels"] = rows
