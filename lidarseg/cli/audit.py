"""The `lidarseg audit` command."""

from pathlib import Path
from typing import Any

import click

from lidarseg.cli import options, reports
from lidarseg.cli.options import PATH
from lidarseg.cli.terminal import Terminal, add_terminal_options

MAX_PRINTED_FINDINGS = 10


@click.command("audit", cls=reports.RecordedCommand)
@click.argument("inputs", nargs=-1, required=True, type=PATH)
@reports.report_option
@click.option(
    "--checkpoints", type=PATH, metavar="FILE", help="A table of surveyed x, y, z to measure the DTM against."
)
@options.profile
@options.make_list_option(
    "--fail-on",
    click.STRING,
    "WHAT",
    "Exit with 1 on findings of this level or worse (high, medium, low), or of these kinds.",
)
@options.model
@click.option("--gain", metavar="NUMBERS|auto", help="Multiply the bands by this, to reach the model's scale.")
@options.device
@options.independent
@options.scheduler
@options.overwrite
@options.add_reading_options
@add_terminal_options
def command(terminal: Terminal, **arguments: Any) -> int:
    """Check classified clouds without ground truth.

    Ranks the objects on which the model contradicts the delivered classes, and defects of the geometry. The inputs are
    not changed. The report has a map, cross-sections, and findings.gpkg for QGIS.

    \b
    Examples:
      lidarseg audit delivery/ --report audit/
      lidarseg audit delivery/ --report audit/ --checkpoints gcp.csv
      lidarseg audit delivery/ --profile usgs --fail-on high,data_void
    """
    from lidarseg.commands.audit import audit

    with terminal.show_progress("Auditing") as progress:
        result = audit(progress=progress, **arguments)
    data = result.as_dict() | {"report": result.report}
    terminal.print_result(data, lambda: _print_audit(terminal, data))
    if not result.passed:
        click.echo(f"Error: the audit failed; {'; '.join(result.failures)}", err=True)
    return 0 if result.passed else 1


def _print_audit(terminal: Terminal, data: dict[str, Any]) -> None:
    if findings := data["findings"][:MAX_PRINTED_FINDINGS]:
        rows = (
            [
                str(row["rank"]),
                row["level"],
                row["description"],
                Path(row["file"]).name,
                str(row["x"]),
                str(row["y"]),
                row["point_count"],
            ]
            for row in findings
        )
        terminal.print_table(None, ["Rank", "Level", "Finding", "File", "X", "Y", "Points"], rows, text_column_count=4)
    levels = ", ".join(f"{count:,} {level}" for level, count in data["levels"].items())
    lines = [f"Findings: {data['finding_count']:,} ({levels}) in {data['points']:,} points."]
    lines += [f"Convention: {convention['description']}" for convention in data["conventions"]]
    if data["flight_lines"]["block_count"]:
        lines.append(
            "Flight lines: RMS offset {rms_offset_m:.3f} m in {block_count:,} blocks.".format(**data["flight_lines"])
        )
    if checkpoints := data["checkpoints"]:
        template = (
            "Checkpoints, {cover}: {count:,}; RMSE {rmse_m:.3f} m, 95th percentile {p95_m:.3f} m, mean {mean_m:+.3f} m."
        )
        lines += [
            template.format(**row) for row in (checkpoints | {"cover": "all"}, *checkpoints["covers"]) if row["count"]
        ]
    if profile := data["profile"]:
        lines += _describe_profile(profile)
    click.echo("\n".join(lines))
    if data["report"]:
        terminal.print_status(f"Report: {data['report']}")


def _describe_profile(profile: dict[str, Any]) -> list[str]:
    passed_count = sum(result["status"] == "pass" for result in profile["results"])
    verdict = "passed" if profile["passed"] else "failed"
    lines = [f"Profile {verdict}: {profile['title']}; {passed_count} of {len(profile['results'])} rules are met."]
    for result in profile["results"]:
        if violations := result["violations"]:
            others = f" (and {len(violations) - 1:,} more)" if len(violations) > 1 else ""
            lines.append(
                f"  {result['status']}, {result['rule']}: {violations[0]['file']}: {violations[0]['message']}{others}"
            )
    if profile["unchecked"]:
        lines.append("Not checked, since point files cannot show it:")
        lines += [f"  {requirement}" for requirement in profile["unchecked"]]
    return lines
