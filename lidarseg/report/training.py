"""The report of `train`: learning curves and settings, with the scores of the test or validation data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lidarseg.core.redaction import redact_paths
from lidarseg.evaluation.evaluator import SurveyEvaluation
from lidarseg.report.accuracy import add_scores
from lidarseg.report.charts import draw_learning_curves
from lidarseg.report.colors import ACCENT_COLOR
from lidarseg.report.document import ReportDocument
from lidarseg.report.survey import SURVEY_TEMPLATE, add_survey

LOSS_COLORS = {"loss": ACCENT_COLOR, "val_loss": "#d55e00"}
TEST_BASIS = "Scores are of the test files, which training never saw."
VALIDATION_BASIS = "Scores are of a sample of the held-out areas, which also chose the epoch."


def write_training_report(
    directory: Path,
    facts: Mapping[str, Any],
    *,
    history: Sequence[dict[str, Any]],
    validation: dict[str, Any],
    settings: Mapping[str, Any],
    label_counts: Sequence[tuple[str, int]],
    test: SurveyEvaluation | None = None,
) -> None:
    """Write the report of a training run.

    Args:
        directory: The report directory.
        facts: How the model was made, by heading.
        history: For each epoch: `epoch`, `loss`, `val_loss` and `val_score`.
        validation: The scores of the epoch that was kept, with its `epoch`.
        settings: The training settings, by name.
        label_counts: The name and the point count of each label.
        test: The evaluation of the test files, which replaces the validation scores on the page.
    """
    document = ReportDocument(facts)
    epochs, best_epoch = [row["epoch"] for row in history], validation["epoch"]
    losses = [([row[key] for row in history], color) for key, color in LOSS_COLORS.items()]
    scores = [([100 * row["val_score"] for row in history], ACCENT_COLOR)]
    document.metrics |= {"history": history, "validation": validation, "settings": redact_paths(settings)}
    document.values["training"] = {
        "loss_chart": draw_learning_curves("Loss", epochs, losses, best_epoch),
        "score_chart": draw_learning_curves("Validation mIoU, %", epochs, scores, best_epoch),
        "label_counts": label_counts,
    }
    if test and test.evaluation:
        add_survey(document, test, TEST_BASIS)
    else:
        add_scores(document, validation, VALIDATION_BASIS)
    document.write_report(directory, SURVEY_TEMPLATE)
