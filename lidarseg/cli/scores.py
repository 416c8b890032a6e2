"""Prints scores in the terminal."""

from typing import Any

import click

from lidarseg.cli.terminal import Terminal


def show_scores(terminal: Terminal, scores: dict[str, Any], matrix: bool = True) -> None:
    """Print `scores`, in the form of `Scores.as_dict`, with the confusion matrix if `matrix`."""
    classes = scores["classes"]
    names = [row["name"] for row in classes]
    if matrix:
        rows = ([name, *counts] for name, counts in zip(names, scores["matrix"]))
        terminal.print_table("Confusion matrix (truth in rows, prediction in columns)", ["", *names], rows)
    keys = ("code", "name", "precision", "recall", "f1", "iou", "support")
    header = ["Code", "Class", "Precision %", "Recall %", "F1 %", "IoU %", "Points"]
    terminal.print_table(None, header, ([row[key] for key in keys] for row in classes), text_column_count=2)
    if len(files := scores.get("files", ())) > 1:
        ranked = sorted(files, key=lambda file: (file["miou"] is None, file["miou"]))
        rows = ([file[key] for key in ("file", "oa", "miou", "points")] for file in ranked)
        terminal.print_table(None, ["File", "OA %", "mIoU %", "Points"], rows)
    summary = "OA {oa:.2%}   mIoU {miou:.2%}   mean F1 {mean_f1:.2%}   kappa {kappa:.4f}".format(**scores)
    click.echo("\n".join([summary, *scores["remarks"]]), err=terminal.is_piping)
