"""The papers' scores for objects: equations 14 and 15 of 3DGTN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lidarseg.evaluation.metrics import Scores, compute_confusion_matrix


def compute_class_scores(
    class_names: Sequence[str], true_indices: Sequence[int], predicted_indices: Sequence[int]
) -> dict[str, Any]:
    """Return the scores of object classification, from each object's true and predicted index in `class_names`."""
    matrix = compute_confusion_matrix(np.array(true_indices), np.array(predicted_indices), len(class_names))
    scores = Scores(range(len(class_names)), class_names, matrix)
    return {"task": "classify", "objects": len(true_indices), "macc": scores.compute_mean("recall"), **scores.as_dict()}


def compute_part_confusion(
    category_parts: Sequence[int], true_parts: np.ndarray, predicted_parts: np.ndarray
) -> np.ndarray:
    """Return one object's confusion matrix, over its category's part codes and any others in `true_parts`."""
    codes = np.union1d(category_parts, true_parts)
    true_indices, predicted_indices = np.searchsorted(codes, true_parts), np.searchsorted(codes, predicted_parts)
    return compute_confusion_matrix(true_indices, predicted_indices, len(codes))


def compute_part_scores(
    class_names: Sequence[str], class_indices: Sequence[int], matrices: Sequence[np.ndarray]
) -> dict[str, Any]:
    """Return the scores of part segmentation, from each object's index in `class_names` and its confusion matrix."""
    object_ious = np.array([_compute_object_miou(matrix) for matrix in matrices])
    rows: list[dict[str, Any]] = []
    for class_index in sorted(set(class_indices)):
        class_ious = object_ious[np.equal(class_indices, class_index)]
        rows.append({"name": class_names[class_index], "miou": float(class_ious.mean()), "support": len(class_ious)})
    return {
        "task": "parts",
        "objects": len(object_ious),
        "oa": float(sum(map(np.trace, matrices)) / sum(matrix.sum() for matrix in matrices)),
        "instance_miou": float(object_ious.mean()),
        "category_miou": float(np.mean([row["miou"] for row in rows])),
        "categories": rows,
    }


def _compute_object_miou(matrix: np.ndarray) -> float:
    """As in PointNet, which both papers follow, a part that is absent from truth and prediction has an IoU of 1."""
    union = matrix.sum(axis=0) + matrix.sum(axis=1) - matrix.diagonal()
    return float(np.where(union > 0, matrix.diagonal() / np.maximum(union, 1), 1).mean())
