"""Splitting a line of a text table into cells, and recognizing the kinds of line and cell."""

import csv
import math
import re
from collections.abc import Sequence

WHITESPACE = " "  # as a separator: any run of white space
SEPARATORS = ("\t", ";", "|", ",", WHITESPACE)
MAX_LINE_CHARACTERS = 1 << 16
MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none", "-")
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
NUMBER = re.compile(r"[-+]?((\d+(,\d+|\.\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}([.,'\u2019\s]\d{3})+([.,]\d+)?")  # with thousands separators

_SPACE_BEFORE_UNIT = re.compile(r"\s+(?=[(\[])")  # as in "X (m)"
_MIN_ROW_NUMBERS = 3  # x, y and z
_MAX_COUNT_DIGITS = 18
_SEPARATOR_SAMPLE_LINES = 50  # taken from each end of the given lines


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of `line` without quotes and surrounding white space."""
    if '"' not in line:
        return line.split() if separator == WHITESPACE else [cell.strip() for cell in line.split(separator)]
    line = " ".join(line.split()) if separator == WHITESPACE else line[:MAX_LINE_CHARACTERS]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def split_header(line: str, separator: str) -> list[str]:
    """Return the cells of `line` as column names. CloudCompare starts its header with //, and NumPy with #."""
    line = line.lstrip(" ").lstrip("#/%")
    if separator == WHITESPACE:
        line = _SPACE_BEFORE_UNIT.sub("", line)
    return trim_empty_cells(split_cells(line, separator))


def trim_empty_cells(cells: list[str]) -> list[str]:
    """Remove the trailing empty cells that spreadsheets add."""
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def is_numeric(cell: str) -> bool:
    """Return whether `cell` is a number, with or without thousands separators."""
    return bool(NUMBER.fullmatch(cell) or GROUPED_NUMBER.fullmatch(cell))


def is_comment(cells: list[str]) -> bool:
    """Return whether the line is a comment. A data row may start with # too: "#DIV/0!", or a point's name."""
    first_cell = cells[0] if cells else ""
    if not first_cell.startswith(("#", "//")):
        return False
    return first_cell in ("#", "//") or first_cell.startswith("# ") or not is_data_row(cells)


def is_point_count(cells: list[str]) -> bool:
    """Return whether the line has only a row count, as in PTS files and optionally in CloudCompare's exports."""
    return len(trim_empty_cells(cells)) == 1 and cells[0].isdecimal() and len(cells[0]) <= _MAX_COUNT_DIGITS


def is_data_row(cells: list[str]) -> bool:
    """Return whether most filled cells are numbers, or at least three are and the first is one of them."""
    number_count = sum(map(is_numeric, cells))
    if number_count >= _MIN_ROW_NUMBERS and NUMBER.fullmatch(cells[0]):
        return True
    return number_count >= 2 and 2 * number_count > _count_filled_cells(cells)


def detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that splits `lines` into the most numbers or, if there are none, the most names."""
    sample = [*lines[-_SEPARATOR_SAMPLE_LINES:], *lines[:_SEPARATOR_SAMPLE_LINES]]
    return max(SEPARATORS, key=lambda separator: _score_separator(sample, separator))


def _score_separator(lines: Sequence[str], separator: str) -> tuple[float, int]:
    rows = [trim_empty_cells(split_cells(line, separator)) for line in lines]
    numeric_score = 0.0
    for row in rows:
        number_count = sum(map(is_numeric, row))
        if number_count >= _MIN_ROW_NUMBERS:
            numeric_score += number_count / _count_filled_cells(row)
    if not numeric_score:
        return 0, max(map(len, rows), default=0)
    weight = 1 if separator in (",", WHITESPACE) else 2  # commas and spaces also occur inside cells
    return weight * numeric_score, 0


def _count_filled_cells(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def parse_number(cell: str, has_decimal_comma: bool, is_required: bool) -> float:
    """Return the value of `cell`, or NaN for a missing value. Raises `ValueError` with advice for the user."""
    cell = cell.replace("\u2212", "-")
    other_decimal_mark = "." if has_decimal_comma else ","
    if NUMBER.fullmatch(cell) and other_decimal_mark not in cell:
        value = float(cell.replace(",", "."))
    elif is_numeric(cell):
        raise ValueError("save the numbers with one kind of decimal mark and no thousands separators")
    elif cell.lower() in BOOLEAN_VALUES:
        value = BOOLEAN_VALUES[cell.lower()]
    elif cell.lower() in MISSING_VALUES or is_required:
        value = math.nan
    else:
        raise ValueError("a number is needed, so correct it, or skip the column with _ in --columns")
    if is_required and not math.isfinite(value):
        raise ValueError("a number is needed")
    return value
