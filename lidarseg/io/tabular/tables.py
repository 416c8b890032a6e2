"""Conversion of a text table or a .npy file to LAS."""

from pathlib import Path

from lidarseg.io.tabular.columns import AXES, KNOWN_FIELDS, infer_units, map_columns_to_fields, resolve_column_names
from lidarseg.io.tabular.npy import NpyTable
from lidarseg.io.tabular.rows import PointRows, write_rows_as_las
from lidarseg.io.tabular.text import ColumnSelection, TextTable


def convert_table_to_las(
    path: Path,
    destination: Path,
    *,
    name: str | None = None,
    units: str | None = None,
    columns: str | None = None,
    scratch: Path | None = None,
) -> None:
    """Write the table `path` as the LAS file `destination`, with no value lost.

    `name` names the table in notices. `units`, `columns` and `scratch` are the values of the options of these names.
    """
    read_rows = _read_npy_rows if path.suffix.lower() == ".npy" else _read_text_rows
    write_rows_as_las(read_rows(path, name or str(path), units, columns), destination, scratch)


def _read_npy_rows(path: Path, name: str, units: str | None, columns: str | None) -> PointRows:
    table = NpyTable(path)
    column_names = resolve_column_names(table.header, table.column_count, columns)
    fields, chunks = table.read_rows(map_columns_to_fields(column_names), name, has_known_scale=bool(units))
    classes = table.trailer.get("classes")
    return PointRows(
        name,
        fields,
        chunks,
        units or infer_units(column_names),
        is_cartesian=bool(table.trailer) or "source_block" in fields,
        provenance={"classes": classes} if classes else {},
    )


def _read_text_rows(path: Path, name: str, units: str | None, columns: str | None) -> PointRows:
    table = TextTable(path)
    column_names = resolve_column_names(table.header, table.column_count, columns, path.suffix.lower() == ".pts")
    fields = map_columns_to_fields(column_names)
    indices = [index for index, field in enumerate(fields) if field]
    selection = ColumnSelection(
        column_names,
        indices,
        required_indices=[fields.index(axis) for axis in AXES],
        text_indices=[index for index in indices if fields[index] not in KNOWN_FIELDS and table.is_text_column(index)],
    )
    return PointRows(
        name,
        [fields[index] for index in indices],
        table.iter_rows(selection),
        units or infer_units(column_names),
        text_codes=table.text_codes,
    )
