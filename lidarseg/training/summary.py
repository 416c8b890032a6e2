"""Descriptions of a survey model's training, for the terminal and the report."""

from pathlib import Path
from typing import Any

from lidarseg.training.finetuning.task import FineTuningTask
from lidarseg.training.ignored_points import compute_ignored_fraction
from lidarseg.training.survey import SurveyTraining


def list_named_label_counts(training: SurveyTraining) -> list[tuple[str, int]]:
    """Return each label's name and point count, in the order of their codes."""
    names = {definition.code: definition.name for definition in training.metadata.classes}
    counts = sorted(training.label_counts.items())
    return [(" or ".join(names[code] for code in label), count) for label, count in counts]


def format_training_summary(training: SurveyTraining) -> str:
    """Return the labels, inputs and validation data. Each label's median height shows swapped codes at once."""
    named_counts = list_named_label_counts(training)
    median_heights = training.task.compute_median_heights()
    width = max(len(name) for name in ["Class", *dict(named_counts)])
    lines = [f"{'Code':>6}  {'Class':<{width}}{'Points':>14}  Median height"]
    for label, (name, count) in zip(sorted(training.label_counts), named_counts):
        height = f"{median_heights[label]:7.1f} m" if label in median_heights else ""
        lines.append(f"{'/'.join(map(str, label)):>6}  {name:<{width}}{count:>14,}  {height}")
    if ignored_fraction := compute_ignored_fraction(training.files):
        lines.append(f"Ignored by the class map: {ignored_fraction:.1%} of the classified points")
    if isinstance(training.task, FineTuningTask):
        lines += _describe_class_changes(training, training.task)

    invariant_fields = {band.field for band in training.metadata.inputs.bands if band.kind == "relative"}
    inputs = [f"{name} (invariant to scale)" if name in invariant_fields else name for name in _list_inputs(training)]
    lines.append(f"Inputs: {', '.join(inputs)}")
    lines.append(f"Validation: {training.corpus.validation_description}")
    lines.append(f"Training {training.metadata.architecture.name} for {training.settings.format_budget()}.")
    return "\n".join(lines)


def collect_report_facts(training: SurveyTraining, output: Path, command: str) -> dict[str, Any]:
    """Return how the model was made, by the report's headings."""
    validation_names = [Path(file.name).name for file in training.files if file.is_validation]
    return {
        "Model": output.name,
        "Network": training.metadata.architecture.name,
        "Features": _list_inputs(training),
        "Inputs": [Path(file.name).name for file in training.files if not file.is_validation],
        "Validation": validation_names or training.corpus.validation_description,
        "Test": [Path(cloud.name).name for cloud in training.test_clouds],
        "Command": command,
    }


def _list_inputs(training: SurveyTraining) -> list[str]:
    spec = training.metadata.inputs
    names = ["geometry", "returns"] if spec.returns else ["geometry"]
    return names + [band.field for band in spec.bands]


def _describe_class_changes(training: SurveyTraining, task: FineTuningTask) -> list[str]:
    classes, start_classes = training.metadata.classes, task.start_metadata.classes
    lines = []
    if kept_names := [definition.name for definition in classes if definition.code not in task.labeled_codes]:
        lines.append(f"Kept from the starting model: {', '.join(kept_names)}")
    left_out_names = []
    for start_class, credits in zip(start_classes, task.relations.credits):
        names = [definition.name for definition, credit in zip(classes, credits) if credit > 0]
        if len(names) > 1:
            lines.append(f"The starting model's {start_class.name} is divided into {', '.join(names)}")
        elif not names:
            left_out_names.append(start_class.name)
    if left_out_names:
        lines.append(f"Left out of the new model: {', '.join(left_out_names)}")
    return lines
