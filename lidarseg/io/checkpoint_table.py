"""Read surveyed checkpoints from a text table."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lidarseg.core.errors import LidarsegError, attach_file_context
from lidarseg.io.las.layout import normalize_field_name
from lidarseg.io.tabular.columns import AXES, has_coordinate_columns, infer_units, map_columns_to_fields
from lidarseg.io.tabular.text import ColumnSelection, TextTable
from lidarseg.io.units import parse_units

MAX_CHECKPOINTS = 100_000
# In order of preference, as `normalize_field_name` spells them.
NAME_HEADINGS = ("name", "checkpoint", "pointname", "pointid", "id", "point", "pointnumber", "number", "station", "p")
COVER_HEADINGS = ("cover", "landcover", "covertype", "type", "pointtype", "category")


@dataclass(frozen=True)
class CheckpointTable:
    path: Path
    xyz: np.ndarray  # shape (3, checkpoint_count), in the coordinates of the clouds' files
    names: list[str]
    covers: list[str]  # the land cover category in lower case, or "" where there is none
    vertical_unit_meters: float | None  # if the heading of z states a unit
    has_header: bool  # if not, the order of easting and northing is unknown


def read_checkpoint_table(path: Path) -> CheckpointTable:
    """Read a table with columns x, y and z, and optionally a name and a land cover category."""
    with attach_file_context(path):
        table = TextTable(path)
        if table.header:
            axis_indices, name_index, cover_index = _find_named_columns(table)
        else:
            axis_indices, name_index, cover_index = *_find_unnamed_columns(table), None
        headings = table.header or [f"column {number}" for number in range(1, table.column_count + 1)]
        text_indices = [index for index in (name_index, cover_index) if index is not None]
        rows = _read_rows(table, ColumnSelection(headings, [*axis_indices, *text_indices], axis_indices, text_indices))
        vertical_units = infer_units([*AXES[:2], headings[axis_indices[2]]]) if table.header else None

    texts = {code: _clean_text(text) for text, code in table.text_codes.items()}
    columns = {index: [texts[int(code)] for code in codes] for index, codes in zip(text_indices, rows.T[len(AXES) :])}
    blanks = [""] * len(rows)
    names = blanks if name_index is None else columns[name_index]
    return CheckpointTable(
        path,
        xyz=rows.T[: len(AXES)],
        names=[name or str(number) for number, name in enumerate(names, 1)],
        covers=blanks if cover_index is None else [cover.casefold().rstrip(".") for cover in columns[cover_index]],
        vertical_unit_meters=parse_units(vertical_units).vertical if vertical_units else None,
        has_header=bool(table.header),
    )


def _clean_text(text: str) -> str:
    """Return `text` as one printable line, in Unicode's compatibility form."""
    return "".join(filter(str.isprintable, " ".join(unicodedata.normalize("NFKC", text).split())))


def _find_named_columns(table: TextTable) -> tuple[list[int], int | None, int | None]:
    """Return the indices of x, y and z, of the name and of the land cover."""
    if not has_coordinate_columns(table.header):
        raise LidarsegError(
            f"has no x, y and z among its columns ({', '.join(table.header)}); "
            "name them x, y, z or easting, northing, elevation"
        )
    fields = map_columns_to_fields(table.header)
    if duplicates := [axis for axis in AXES if fields.count(axis) > 1]:
        raise LidarsegError(f"has several columns that could be {duplicates[0]}; rename or remove the others")
    spellings = [normalize_field_name(heading) for heading in table.header]
    name_index, cover_index = (
        next((spellings.index(heading) for heading in headings if heading in spellings), None)
        for headings in (NAME_HEADINGS, COVER_HEADINGS)
    )
    if name_index is None and cover_index != 0 and table.is_text_column(0):
        name_index = 0
    return [fields.index(axis) for axis in AXES], name_index, cover_index


def _find_unnamed_columns(table: TextTable) -> tuple[list[int], int | None]:
    """Return the indices of the coordinates and of the name, for the layouts XYZ, PXYZ and PXYZD."""
    numeric_indices = [index for index in range(table.column_count) if not table.is_text_column(index)]
    if len(numeric_indices) == len(AXES):
        return numeric_indices, next(
            (index for index in range(table.column_count) if index not in numeric_indices), None
        )
    if numeric_indices == [0, 1, 2, 3]:
        # Point numbers are integers. If they are not, the first column is a coordinate.
        numbers = _read_rows(
            table, ColumnSelection([f"column {index + 1}" for index in range(table.column_count)], [0], [0])
        )
        if (numbers % 1 == 0).all():
            return [1, 2, 3], 0
    raise LidarsegError(f"has {len(numeric_indices)} numeric columns and no header; add a header such as name,x,y,z")


def _read_rows(table: TextTable, selection: ColumnSelection) -> np.ndarray:
    chunks = [np.empty((0, len(selection.indices)))]
    for chunk in table.iter_rows(selection):
        chunks.append(chunk)
        if sum(map(len, chunks)) > MAX_CHECKPOINTS:
            raise LidarsegError(f"has more than {MAX_CHECKPOINTS:,} checkpoints")
    rows = np.concatenate(chunks)
    if not len(rows):
        raise LidarsegError("has no checkpoints")
    return rows
