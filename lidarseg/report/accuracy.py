"""The accuracy sections of a report, and the confusion matrix as CSV and PNG."""

import csv
import io
from typing import Any

import numpy as np

from lidarseg.core.redaction import redact_path
from lidarseg.evaluation.metrics import Scores
from lidarseg.report.document import ReportDocument
from lidarseg.report.figures import draw_confusion_matrix
from lidarseg.schema.class_colors import assign_class_colors

MAX_LISTED_CONFUSIONS = 5


def add_scores(document: ReportDocument, scores: dict[str, Any], basis: str = "") -> None:
    """Add `scores`, in the form of `Scores.as_dict`. `basis` is a sentence on what they were measured on."""
    codes, names = [row["code"] for row in scores["classes"]], [row["name"] for row in scores["classes"]]
    table = Scores(codes, names, np.array(scores["matrix"]))
    if "files" in scores:
        scores = scores | {"files": [row | {"file": redact_path(row["file"])} for row in scores["files"]]}
    document.palette = document.palette or assign_class_colors(codes)
    document.metrics |= scores
    document.notes += scores["remarks"]
    document.values |= {
        "scores": scores,
        "basis": basis,
        "scored_count": int(table.matrix.sum()),
        "predicted_counts": table.matrix.sum(0).tolist(),
        "confusions": _list_frequent_confusions(table),
    }
    document.files |= {"confusion.csv": _format_matrix_csv(table), "confusion.png": draw_confusion_matrix(table)}


def _list_frequent_confusions(scores: Scores) -> list[tuple[str, str, int, float]]:
    """Return the true class, the predicted class, the point count and its fraction of all errors."""
    errors = scores.matrix - np.diag(np.diag(scores.matrix))
    flat_indices = np.argsort(-errors, axis=None, kind="stable")[:MAX_LISTED_CONFUSIONS]
    return [
        (scores.names[row], scores.names[column], int(errors[row, column]), errors[row, column] / errors.sum())
        for row, column in zip(*np.unravel_index(flat_indices, errors.shape))
        if errors[row, column]
    ]


def _format_matrix_csv(scores: Scores) -> str:
    # A spreadsheet would evaluate a name that starts like a formula, and convert one like 1-2 to a date.
    names = [name if name[:1].isalpha() else "'" + name for name in scores.names]
    rows = ([name, *counts] for name, counts in zip(names, scores.matrix.tolist()))
    stream = io.StringIO()
    # Without quotes, a spreadsheet that splits at semicolons or tabs could find a formula inside a name.
    csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC).writerows([["truth \\ prediction", *names], *rows])
    text = stream.getvalue()
    return text if text.isascii() else "\N{BYTE ORDER MARK}" + text  # which tells Excel that it is UTF-8
