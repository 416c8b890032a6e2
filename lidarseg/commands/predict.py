"""`predict`: classify files or whole surveys. `prediction_sequence` has the steps."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from lidarseg.commands.batches import open_batch
from lidarseg.commands.prediction_scoring import PredictionScorer
from lidarseg.commands.prediction_sequence import predict_tiles
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.features.gain import Gain
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.options import PredictionOptions, parse_class_codes
from lidarseg.inference.output_file import PredictionItem, prepare_output
from lidarseg.inference.output_records import list_output_classes, needs_extended_format
from lidarseg.io.discovery import find_clouds, get_output_name, is_batch
from lidarseg.io.las.reader import LasFile
from lidarseg.io.outputs import resolve_output_paths
from lidarseg.io.reading import Reading
from lidarseg.schema.profile import Profile
from lidarseg.tiling.batch import BatchDriver, BatchOptions
from lidarseg.tiling.results import BatchSummary


def predict(
    inputs: Source | Iterable[Source],
    output: Source,
    *,
    model: Source | None = None,
    keep: Sequence[int] = (),
    only: Sequence[int] = (),
    min_confidence: float = 0.0,
    probabilities: bool = False,
    entropy: bool = False,
    votes: int = 1,
    gain: Gain = None,
    profile: Source | None = None,
    truth: Source | Iterable[Source] | None = None,
    classes: Source | None = None,
    label_field: str | None = None,
    report: Source | None = None,
    command: str = "lidarseg.predict() in Python",
    independent: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchSummary:
    """Classify one file into the file `output`, or a directory or several files into the directory `output`.

    The keywords are the options of `lidarseg predict`; `min_confidence` is in percent. `command` is the command line
    that a report shows, and `progress` receives the completed fraction.

    Returns:
        A result for each file. With `truth`, the summary's `details` include `scores`.

    Raises:
        LidarsegError: An argument is invalid, or the only file failed. In a batch, a failed file is listed in the
            summary, and the other files are finished.
    """
    options = PredictionOptions(
        keep=parse_class_codes(keep, "--keep"),
        only=parse_class_codes(only, "--only"),
        min_confidence=min_confidence,
        probabilities=probabilities,
        entropy=entropy,
        votes=votes,
        profile=Profile.from_source(profile) if profile else None,
    )
    context = PredictionContext.from_model(
        model, options=options, gain=gain, device=device, precision=precision, reading=reading
    )
    batch_options = BatchOptions(independent, resume, overwrite, scheduler)
    inputs = to_path_list(inputs)
    sources = find_clouds(inputs)
    scorer = PredictionScorer(sources, truth, classes, label_field, report, command)
    read_paths = [*sources, *scorer.truth_paths, context.model.path]
    output_names = [get_output_name(source) for source in sources]
    outputs = resolve_output_paths(Path(output), output_names, is_batch(inputs), read_paths, overwrite or resume)
    scorer.validate_report(read_paths, outputs, batch_options)
    if device != "auto" and not scheduler:
        context.start_loading_classifier().result()  # refuses an unavailable device before any work

    with open_batch("predict", batch_options, reading) as batch:
        items = batch.open_tiles(sources, outputs, partial(_create_item, batch, context, scorer))
        scorer.allocate_budgets()
        _log_format_upgrades(context, items)
        predict_tiles(batch, context, items, progress)
        scorer.inspect_skipped(batch, context, items)
        summary = _summarize_prediction(batch, context, is_batch(inputs))
    scorer.complete_summary(summary, context)
    return summary


def _create_item(
    batch: BatchDriver,
    context: PredictionContext,
    scorer: PredictionScorer,
    name: str,
    output: Path | None,
    cloud: LasFile,
) -> PredictionItem:
    item = PredictionItem(name, output, cloud, context.create_item(name, output, cloud).samples)
    scorer.attach_inspector(batch, item)
    prepare_output(context, item)
    return item


def _log_format_upgrades(context: PredictionContext, items: Sequence[PredictionItem]) -> None:
    classes = list_output_classes(context.model.metadata, context.options.profile)
    names = [item.name for item in items if needs_extended_format(item.cloud, classes)]
    if names:
        subject = names[0] if len(names) == 1 else f"{len(names)} files"
        logger.info(f"{subject}: class {classes[-1].code} needs point format 6 or above, so the output is LAS 1.4.")


def _summarize_prediction(batch: BatchDriver, context: PredictionContext, is_batch: bool) -> BatchSummary:
    """Return the summary, and log one notice of the replaced input classes that the model cannot write."""
    classes = list_output_classes(context.model.metadata, context.options.profile)
    class_names = {str(definition.code): definition.name for definition in classes}
    summary = batch.summarize_results(is_batch, model=context.model.name, class_names=class_names)
    replaced_counts: Counter[str] = Counter()
    for result in summary.files:
        replaced_counts.update(result.details.get("replaced_classes", {}))
    if replaced_counts:
        codes = sorted(replaced_counts, key=int)
        counts = ", ".join(f"{code} ({replaced_counts[code]:,} points)" for code in codes)
        logger.info(
            f"Input classes that the model cannot write were replaced: {counts}. "
            f"To preserve them, add --keep {','.join(codes)}."
        )
    return summary
