"""Scores from a confusion matrix, which has the ground truth in its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

CONFIDENCE_LEVEL_COUNT = 101  # 0 to 100 percent
INCORRECT, CORRECT = 0, 1  # the columns of calibration counts


@dataclass(frozen=True)
class Scores:
    """Means are over the classes that occur in the ground truth. A score with a denominator of zero is None."""

    codes: Sequence[int]
    names: Sequence[str]
    matrix: np.ndarray  # point counts, shape (class_count, class_count)

    @property
    def support(self) -> np.ndarray:
        """The number of true points of each class."""
        return self.matrix.sum(1)

    @property
    def oa(self) -> float:
        """The overall accuracy, from 0 to 1."""
        return float(np.trace(self.matrix) / self.matrix.sum())

    @property
    def miou(self) -> float:
        return self.compute_mean("iou")

    @property
    def kappa(self) -> float:
        """Cohen's kappa."""
        total = self.matrix.sum()
        chance_agreement = float((self.support / total) @ (self.matrix.sum(0) / total))
        return (self.oa - chance_agreement) / (1 - chance_agreement) if chance_agreement < 1 else 1.0

    @property
    def classes(self) -> list[dict[str, Any]]:
        """The scores of each class, in their JSON form."""
        rows = []
        for index, (code, name) in enumerate(zip(self.codes, self.names)):
            true_positives = int(self.matrix[index, index])
            true_count, predicted_count = int(self.matrix[index].sum()), int(self.matrix[:, index].sum())
            row = {
                "code": code,
                "name": name,
                "precision": true_positives / predicted_count if predicted_count else None,
                "recall": true_positives / true_count if true_count else None,
                "f1": 2 * true_positives / (true_count + predicted_count) if true_count else None,
                "iou": true_positives / (true_count + predicted_count - true_positives) if true_count else None,
                "support": true_count,
            }
            rows.append(row)
        return rows

    @property
    def remarks(self) -> list[str]:
        """Sentences that name the classes which occur on one side only."""
        remarks = []
        if absent := [row["name"] for row in self.classes if not row["support"]]:
            remarks.append(f"Not in the ground truth, so excluded from the means: {', '.join(absent)}.")
        if missed := [row["name"] for row in self.classes if row["support"] and row["precision"] is None]:
            remarks.append(f"Never predicted, so in the means with a score of 0: {', '.join(missed)}.")
        return remarks

    def compute_mean(self, score: Literal["recall", "f1", "iou"]) -> float:
        return float(np.mean([row[score] for row in self.classes if row["support"]]))

    def as_dict(self) -> dict[str, Any]:
        return {
            "oa": self.oa,
            "miou": self.miou,
            "mean_f1": self.compute_mean("f1"),
            "kappa": self.kappa,
            "classes": self.classes,
            "matrix": self.matrix.tolist(),
            "remarks": self.remarks,
        }


def compute_confusion_matrix(true_indices: np.ndarray, predicted_indices: np.ndarray, class_count: int) -> np.ndarray:
    """Count the pairs of class indices, which are below `class_count`, in a square matrix."""
    pair_indices = true_indices * class_count + predicted_indices
    return np.bincount(pair_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_calibration_error(calibration_counts: np.ndarray, bin_count: int = 10) -> float:
    """Return the expected calibration error, from 0 to 1.

    `calibration_counts`, shape (101, 2), holds the incorrect and the correct points at each percent of confidence.
    """
    percents = np.arange(CONFIDENCE_LEVEL_COUNT)
    bin_indices = np.minimum(percents * bin_count // 100, bin_count - 1)
    excess_correct = calibration_counts[:, CORRECT] - calibration_counts.sum(1) * percents / 100
    return float(np.abs(np.bincount(bin_indices, excess_correct)).sum() / calibration_counts.sum())
