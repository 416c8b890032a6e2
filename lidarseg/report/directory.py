"""The report directory: validated before the work starts, and written when all its files are ready."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from lidarseg.core.errors import FileError, UsageError, attach_file_context
from lidarseg.core.patterns import Source
from lidarseg.io.atomic import write_atomic_output
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.outputs import validate_output_directory, validate_output_paths

REPORT_PAGE_NAME = "report.html"
METRICS_FILE_NAME = "metrics.json"
FINDINGS_FILE_NAME = "findings.gpkg"
REVIEW_FILE_NAMES = ("review.geojson", "review-no-crs.geojson")
REPORT_FILE_NAMES = (
    METRICS_FILE_NAME,
    "confusion.csv",
    "confusion.png",
    "overview.png",
    *REVIEW_FILE_NAMES,
    FINDINGS_FILE_NAME,
    REPORT_PAGE_NAME,  # written last, so that a directory with a page is complete
)
# The page's last line records the checksum of each file, and of the page before that line.
MANIFEST_TEMPLATE = b"\n<!-- lidarseg sha256 %s -->\n"
MANIFEST_PATTERN = re.compile(MANIFEST_TEMPLATE % rb"(\{[^\n]*\})" + rb"\Z")


def check_report_directory(
    report: Source | None,
    inputs: Iterable[Path],
    overwrite: bool,
    outputs: Iterable[Path] = (),
    *,
    resume: bool = False,
) -> None:
    """Raise unless the directory `report` can take a report. It may be in a directory to be created for `outputs`."""
    if report is None:
        return
    directory, output_paths = Path(report), {path.resolve() for path in outputs}
    if directory == PIPE_PATH or directory.resolve() in output_paths:
        raise UsageError(f"{directory}: --report needs a directory of its own")
    if directory.parent.exists() or directory.resolve().parent not in {path.parent for path in output_paths}:
        validate_output_directory(directory, create=True)
    paths = [directory / name for name in REPORT_FILE_NAMES]
    validate_output_paths(paths, inputs, True, [path.suffix for path in paths])
    check_report_files(directory, overwrite=overwrite, resume=resume)


def check_report_files(directory: Path, *, overwrite: bool, resume: bool = False) -> None:
    """Raise if `directory` has a report file that may not be replaced.

    `resume` allows replacing the files that an earlier report wrote, if they are unchanged. Commands call this again
    just before writing, since a file can be edited during a long run.
    """
    if overwrite:
        return
    for name in reversed(REPORT_FILE_NAMES):
        path = directory / name
        if not path.exists():
            continue
        if not resume:
            raise FileError(path, "exists; add --overwrite to replace it")
        if not _is_unchanged_report_file(path):
            raise FileError(path, "exists, and is not an unchanged file of a report; add --overwrite to replace it")


def write_report_directory(directory: Path, files: Mapping[str, bytes | str]) -> None:
    """Write `files` by name, and delete the other files of an earlier report, which would appear to belong to it.

    The caller has checked that they may be replaced.
    """
    contents = {name: data.encode(errors="replace") if isinstance(data, str) else data for name, data in files.items()}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    contents[REPORT_PAGE_NAME] += MANIFEST_TEMPLATE % json.dumps(checksums).encode()
    with attach_file_context(directory):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / REPORT_PAGE_NAME).unlink(missing_ok=True)
        for name in REPORT_FILE_NAMES:
            if name in contents:
                write_atomic_output(directory / name, contents[name], overwrite=True)
            else:
                (directory / name).unlink(missing_ok=True)


def _is_unchanged_report_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        page = path.with_name(REPORT_PAGE_NAME).read_bytes()
        if manifest := MANIFEST_PATTERN.search(page):
            content = page[: manifest.start()] if path.name == REPORT_PAGE_NAME else path.read_bytes()
            return json.loads(manifest[1]).get(path.name) == hashlib.sha256(content).hexdigest()
    return False
