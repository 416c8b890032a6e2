"""`audit`: check classified clouds without ground truth."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lidarseg.commands.batches import open_batch
from lidarseg.core.memory import release_free_memory
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger, scale_progress
from lidarseg.evaluation.audit.categories import CategoryTable
from lidarseg.evaluation.audit.checkpoints import resolve_axis_order
from lidarseg.evaluation.audit.jobs import AuditItem, AuditSettings, audit_job
from lidarseg.evaluation.audit.results import AuditResult, parse_fail_criteria
from lidarseg.evaluation.audit.survey import SurveyAudit
from lidarseg.evaluation.findings.window import WINDOW_SIZE_METERS
from lidarseg.features.gain import Gain
from lidarseg.inference.context import PredictionContext, scan_for_prediction
from lidarseg.io.checkpoint_table import read_checkpoint_table
from lidarseg.io.discovery import find_clouds, is_batch
from lidarseg.io.reading import Reading
from lidarseg.report.directory import REPORT_PAGE_NAME, check_report_directory, check_report_files
from lidarseg.schema.profile import Profile
from lidarseg.tiling.batch import BatchOptions

SCAN_PROGRESS = 0.1


def audit(
    inputs: Source | Iterable[Source],
    report: Source | None = None,
    *,
    model: Source | None = None,
    checkpoints: Source | None = None,
    profile: Source | None = None,
    fail_on: str | Sequence[str] = (),
    gain: Gain = None,
    independent: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    device: str = "auto",
    command: str = "lidarseg.audit() in Python",
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> AuditResult:
    """Check the delivered classes of `inputs`, which are not changed, and write a report into the directory `report`.

    The keywords are the options of `lidarseg audit`. `command` is the command line that the report shows, and
    `progress` receives the completed fraction.

    Returns:
        The findings. `passed` is false if a file failed, a rule of `profile` failed, or a finding matches `fail_on`.

    Raises:
        LidarsegError: An argument is invalid, or the only file cannot be read.
    """
    fail_criteria = parse_fail_criteria(fail_on)
    context = PredictionContext.from_model(model, gain=gain, device=device, reading=reading)
    delivery_profile = Profile.from_source(profile) if profile else None
    table = read_checkpoint_table(Path(checkpoints)) if checkpoints else None
    inputs = to_path_list(inputs)
    sources = find_clouds(inputs)
    check_report_directory(report, [*sources, *([table.path] if table else [])], overwrite)
    if device != "auto" and not scheduler:
        context.start_loading_classifier().result()  # refuses an unavailable device before any work

    with open_batch("audit", BatchOptions(independent, scheduler=scheduler), reading) as batch:
        items = batch.open_tiles(sources, None, partial(AuditItem.from_cloud, context, table is not None))
        groups = scan_for_prediction(batch, items, context, scale_progress(progress, 0, SCAN_PROGRESS))
        survey = SurveyAudit(groups, with_samples=report is not None)
        if table and survey.items:
            table = resolve_axis_order(table, survey.items)
        categories = CategoryTable.from_classes(context.model.metadata.classes)
        settings = AuditSettings(context, categories, table, delivery_profile)
        process_job = partial(audit_job, settings)
        if batch.executor.is_local:  # merging after each job keeps the memory independent of the number of jobs
            process_job = partial(survey.run_and_merge, process_job)
        job_progress = scale_progress(progress, SCAN_PROGRESS, 1)
        context_meters = max(context.context_meters, WINDOW_SIZE_METERS)
        survey.merge_results(batch.run_jobs(groups, process_job, context_meters=context_meters, progress=job_progress))
        summary = batch.summarize_results(is_batch(inputs), model=context.model.name)
    result = survey.build_result(summary, settings, fail_criteria)
    for note in result.notes:
        logger.warning(note)

    if report is not None and survey.audited_names:
        release_free_memory()
        from lidarseg.report.audit import write_audit_report  # the drawing libraries are slow to import

        facts: dict[str, Any] = {"Model": context.model.name, "Inputs": survey.audited_names}
        facts |= {"Checkpoint table": checkpoints, "Command": command}
        check_report_files(Path(report), overwrite=overwrite)
        write_audit_report(Path(report), result, survey.samples, facts)
        result.report = Path(report) / REPORT_PAGE_NAME
    return result
