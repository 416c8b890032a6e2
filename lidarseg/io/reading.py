"""The options of every command that reads clouds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lidarseg.io.crs import parse_crs
from lidarseg.io.outputs import validate_output_directory
from lidarseg.io.tabular.columns import parse_columns
from lidarseg.io.units import parse_units


@dataclass(frozen=True)
class Reading:
    """How to read input clouds. The values are validated on construction.

    Attributes:
        units: `--units`: overrides the units that a file declares, such as "ft" or "m,us-ft".
        columns: `--columns`: the column names of a table.
        scratch: `--scratch`: the directory for temporary files.
        crs: `--crs`: the CRS of files that declare none or only its horizontal part, such as "EPSG:6346+5703".
        display_names: The names that messages use for temporary files, which a pipeline passes between its stages.
    """

    units: str | None = None
    columns: str | None = None
    scratch: Path | None = None
    crs: str | None = None
    display_names: Mapping[Path, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.units:
            parse_units(self.units)
        if self.columns:
            parse_columns(self.columns)
        if self.scratch:
            validate_output_directory(Path(self.scratch))
        if self.crs:
            parse_crs(self.crs)
