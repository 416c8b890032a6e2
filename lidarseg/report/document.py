"""A report while it is assembled: the values for its page, its metrics and its other files."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import jinja2

from lidarseg.core.redaction import redact_command, redact_paths
from lidarseg.core.version import __version__
from lidarseg.report.colors import get_matrix_colors, quantize_ramp
from lidarseg.report.directory import METRICS_FILE_NAME, REPORT_PAGE_NAME, write_report_directory


class ReportDocument:
    def __init__(self, facts: Mapping[str, Any], notes: Sequence[str] = ()) -> None:
        """`facts` record how the result was made, by heading. `notes` are warnings for the top of the page."""
        self.facts = {
            heading: redact_command(value) if heading == "Command" else redact_paths(value)
            for heading, value in facts.items()
            if value
        }
        self.facts["Version"] = f"lidarseg {__version__}"
        self.notes = list(notes)
        self.values: dict[str, Any] = {}  # the template's variables
        self.metrics: dict[str, Any] = {}  # the content of metrics.json, which the template reads too
        self.files: dict[str, bytes | str] = {}
        self.palette: dict[int, str] = {}

    def write_report(self, directory: Path, template_name: str) -> None:
        """Render the page from `template_name`, and write it and the other files into `directory`."""
        template = _create_environment().get_template(template_name)
        page = template.render(
            self.values,
            facts=self.facts,
            notes=self.notes,
            metrics=self.metrics,
            palette=self.palette,
            files=list(self.files),
            date=date.today().isoformat(),
        )
        metrics = self.metrics | {heading.lower(): value for heading, value in self.facts.items()}
        metrics_text = json.dumps(metrics, indent=1, default=str)
        write_report_directory(directory, self.files | {REPORT_PAGE_NAME: page, METRICS_FILE_NAME: metrics_text})


def abbreviate_list(names: Sequence[str], max_count: int = 2) -> str:
    """Return the first `max_count` of `names`, and the number of the others."""
    text = ", ".join(names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def _format_percent(fraction: float | None, decimals: int = 2) -> str:
    return "\N{EN DASH}" if fraction is None else f"{100 * fraction:.{decimals}f}"


def _create_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_percent": _format_percent,
        "format_count": "{:,}".format,
        "get_file_name": lambda path: Path(path).name,
        "abbreviate_list": abbreviate_list,
    }
    environment.globals |= {"get_matrix_colors": get_matrix_colors, "quantize_ramp": quantize_ramp}
    return environment
