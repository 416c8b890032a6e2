"""The scratch files of one pipeline run. Between stages, each point view is a LAS file."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lidarseg.core.errors import attach_file_context
from lidarseg.core.progress import logger
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.formats import LAS_SUFFIXES
from lidarseg.io.las.piped import repair_piped_las
from lidarseg.io.las.reader import LasFile
from lidarseg.io.reading import Reading


class PipelineWorkspace:
    """Creates scratch files, and records the name by which messages refer to each.

    Commands that receive `reading` use these names too.
    """

    def __init__(self, store: CloudStore) -> None:
        self.store = store
        self._display_names: dict[Path, str] = {}
        self.reading = replace(store.reading, display_names=self._display_names)

    def create_directory(self) -> Path:
        """Return a new, empty scratch directory."""
        return self.store.create_scratch_path().parent

    def create_view_path(self, name: str) -> Path:
        """Return a path for a view of the file `name`.

        It repeats the names of that file and of its directory, from which `fuse` may infer the channel.
        """
        source = Path(os.path.abspath(name))
        path = self.create_directory() / source.parent.name / f"{source.stem}.las"
        path.parent.mkdir(exist_ok=True)
        self.set_name(path, name)
        return path

    def set_name(self, view: Path, name: str) -> None:
        """Have messages refer to `view` as `name`."""
        self._display_names[view] = name

    def get_name(self, view: Path) -> str:
        """Return the name by which messages refer to `view`."""
        return self._display_names.get(view, str(view))

    def import_source(self, path: Path) -> Path:
        """Return a view of an input: a LAS file itself, even one that only a reprojection can use, or else a copy."""
        if path.suffix.lower() in LAS_SUFFIXES and path.is_file():
            with attach_file_context(path):
                return repair_piped_las(path, lambda: self.create_view_path(str(path)))
        cloud = self.store.open_cloud(path)
        return cloud.path.rename(self.create_view_path(cloud.name))

    def open_view(self, view: Path) -> LasFile:
        """Open `view` under its display name."""
        return LasFile(view, self.reading.units, self.get_name(view), self.reading.crs)


@contextmanager
def open_workspace(reading: Reading | None) -> Iterator[PipelineWorkspace]:
    """Yield a workspace, and remove its files afterwards. Meanwhile, a notice that several stages log appears once."""
    logged_templates = set()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        is_first = record.msg not in logged_templates
        logged_templates.add(record.msg)
        return is_first

    logger.addFilter(is_first_occurrence)
    try:
        with CloudStore(reading) as store:
            yield PipelineWorkspace(store)
    finally:
        logger.removeFilter(is_first_occurrence)
