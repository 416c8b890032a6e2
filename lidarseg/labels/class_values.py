"""From the values in a layer to class codes: by a lookup table, a class name or the code itself."""

import csv
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lidarseg.core.errors import FileError, LidarsegError, attach_file_context, format_suggestion
from lidarseg.schema.class_map import CLASS_MAP_PRESETS, ClassMap
from lidarseg.schema.codes import ASPRS_CLASS_NAMES, MAX_CLASS_CODE

UNLABELED = 0
MAX_LOOKUP_BYTES = 4 << 20
LOOKUP_DELIMITERS = ("\t", ";", ",", "|", "=", ":", " ")
VALUE_COLUMN_NAMES = ("value", "from", "source")
CLASS_COLUMN_NAMES = ("class", "classification", "to", "target")
NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d*)?")


def normalize_value(value: object) -> str:
    """Return the key under which a value is compared: `6`, `6.0` and `"06"` agree, as do `Low_Veg` and `low veg`."""
    is_null = value is None or value != value  # NaN
    text = "" if is_null else unicodedata.normalize("NFKC", str(value)).strip()
    if NUMBER_PATTERN.fullmatch(text):
        whole, _, fraction = text.partition(".")
        return text.rstrip("0") if fraction.strip("0") else str(int(whole))
    return re.sub(r"[\s_-]+", " ", text.casefold())


def list_class_names(class_map: ClassMap) -> dict[str, int]:
    """Return the code of each normalized name: those of `class_map`, then the ASPRS names and those of the presets."""
    names = {normalize_value(name): code for code, name in ASPRS_CLASS_NAMES.items()}
    for preset in CLASS_MAP_PRESETS.values():
        names |= {normalize_value(entry.name): entry.code for entry in preset.classes if entry.name}
    # A map that gives a code a meaning of its own takes the code away from its standard names.
    redefined = {
        entry.code for entry in class_map.classes if entry.name and names.get(normalize_value(entry.name)) != entry.code
    }
    own_names = {normalize_value(class_map.get_class_definition(e.code).name): e.code for e in class_map.classes}
    return own_names | {name: code for name, code in names.items() if code not in redefined and name not in own_names}


def parse_class(value: object, class_names: Mapping[str, int]) -> int:
    """Return the code that `value` is or names."""
    key = normalize_value(value)
    if key in class_names:
        return class_names[key]
    if not NUMBER_PATTERN.fullmatch(key):
        raise LidarsegError(f"'{value}' is not a class name; {format_suggestion(key, class_names)}")
    if not key.isdecimal() or int(key) > MAX_CLASS_CODE:
        raise LidarsegError(f"{value} is not a class code, which is an integer from 0 to {MAX_CLASS_CODE}")
    return int(key)


@dataclass(frozen=True)
class LookupTable:
    """Class codes by normalized value. `header_errors` has, by first cell, why a leading row was not an entry."""

    path: Path
    codes: dict[str, int]
    header_errors: dict[str, str] = field(default_factory=dict)

    def find_code(self, value: object) -> int | None:
        """Return the code for a layer's value, or None if the table does not list it."""
        key = normalize_value(value)
        if key not in self.codes and key in self.header_errors:  # so the row was a mistyped entry, and not a header
            raise FileError(self.path, self.header_errors[key])
        return self.codes.get(key)


def read_lookup_table(path: Path, class_names: Mapping[str, int]) -> LookupTable:
    """Read delimited text with a value and a class in each row. Titles and a header may precede the rows."""
    with attach_file_context(path):
        if path.stat().st_size > MAX_LOOKUP_BYTES:
            raise LidarsegError(f"is larger than the {MAX_LOOKUP_BYTES >> 20} MB that a lookup table may have")
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
            candidates = [_split_rows(lines, delimiter) for delimiter in LOOKUP_DELIMITERS]
        except (UnicodeDecodeError, csv.Error):
            raise LidarsegError("is not UTF-8 text; save the lookup table as CSV UTF-8") from None
        rows = max(candidates, key=lambda rows: sum(_count_classes(cells[1:], class_names) > 0 for _, cells in rows))
        return _parse_rows(path, rows, class_names)


def _split_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the line number and cells of each row, without comments, blank rows and blank outer columns."""
    rows = []
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells) and not cells[0].startswith("#"):
            rows.append((reader.line_num, cells))
    first_column = min((next(index for index, cell in enumerate(cells) if cell) for _, cells in rows), default=0)
    return [(line_number, cells[first_column:]) for line_number, cells in rows]


def _count_classes(cells: list[str], class_names: Mapping[str, int]) -> int:
    return sum(key in class_names or key.isdecimal() for key in map(normalize_value, cells))


def _find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _parse_rows(path: Path, rows: list[tuple[int, list[str]]], class_names: Mapping[str, int]) -> LookupTable:
    value_column, class_column = 0, 1
    table = LookupTable(path, {})
    for line_number, cells in rows:
        keys = [normalize_value(cell) for cell in cells]
        named_class_column = _find_column(keys, CLASS_COLUMN_NAMES)
        if not table.codes and named_class_column is not None and not _count_classes(cells, class_names):
            named_value_column = _find_column(keys, VALUE_COLUMN_NAMES)
            other_columns = [index for index, key in enumerate(keys) if key and index != named_class_column]
            if other_columns and (named_class_column > 0 or named_value_column is not None):
                class_column = named_class_column
                value_column = other_columns[0] if named_value_column is None else named_value_column
            continue
        key = keys[value_column] if value_column < len(keys) else ""
        try:
            if max(value_column, class_column) >= len(cells) or not key:
                raise LidarsegError("expected a value and a class, such as 'asphalt,road'")
            code = parse_class(cells[class_column], class_names) if cells[class_column] else UNLABELED
        except LidarsegError as error:
            if table.codes:
                raise LidarsegError(f"line {line_number}: {error}") from None
            table.header_errors[key] = f"line {line_number}: {error}"
            continue
        if code == UNLABELED and not table.codes and not cells[class_column]:  # a title padded with delimiters
            continue
        if table.codes.setdefault(key, code) != code:
            raise LidarsegError(f"line {line_number}: the value '{cells[value_column]}' is given two classes")
    if not table.codes:
        cause = next(reversed(table.header_errors.values()), "expected rows such as 'asphalt,road'")
        raise LidarsegError(f"has no row with a value and a class; {cause}")
    return table
