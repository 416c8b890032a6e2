"""Text tables: locating the header and the first row, and reading the rows as numbers."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.tabular.cells import (
    BOOLEAN_VALUES,
    MAX_LINE_CHARACTERS,
    MISSING_VALUES,
    NUMBER,
    WHITESPACE,
    detect_separator,
    is_comment,
    is_data_row,
    is_numeric,
    is_point_count,
    parse_number,
    split_cells,
    split_header,
    trim_empty_cells,
)
from lidarseg.io.tabular.columns import AXES, has_coordinate_columns

MAX_PREAMBLE_LINES = 1000  # the first row must be among these
MAX_HEADER_DELAY_LINES = 10  # a title row that resembles data may precede the header by this much
MAX_DISTINCT_TEXTS = 1_000_000
CHUNK_CHARACTERS = 1 << 22
TEXT_CODE_BYTES = 6  # a float64 holds such a code exactly

_SWAP_DECIMAL_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read, by their index in the table."""

    names: Sequence[str]  # of all columns, for error messages
    indices: Sequence[int]
    required_indices: Collection[int]  # must hold a finite number in every row
    text_indices: Collection[int] = ()  # hold texts, which are read as the codes in `TextTable.text_codes`


class TextTable:
    """A UTF-8 table whose format has been detected from its first lines.

    `header` is empty if the table has none. `text_codes` maps each text that has been read to its numeric code.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text_codes: dict[str, int] = {}
        with self._open_stream() as stream:
            lines = list(islice(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), MAX_PREAMBLE_LINES))
        if "\0" in "".join(lines[:2]):
            raise LidarsegError("is not UTF-8 text; if it is UTF-16, as 'Unicode text' is, save it as CSV UTF-8")
        self._separator = detect_separator(lines)
        rows = [split_cells(line, self._separator) for line in lines]
        data_indices = [index for index, row in enumerate(rows) if is_data_row(row) and not is_comment(row)]
        self.header, self._first_row_index = self._locate_header(lines, rows, data_indices)

        data_rows = [rows[index] for index in data_indices if index >= self._first_row_index]
        self.column_count = len(self.header) or _count_columns(data_rows)
        self._has_decimal_comma = _has_decimal_comma(data_rows)
        self._sample_rows = [
            row for row in rows[self._first_row_index :] if len(row) >= self.column_count and not is_comment(row)
        ]
        preamble = [row for row in rows[: self._first_row_index] if any(row)]
        self._declared_row_count = int(preamble[-1][0]) if preamble and is_point_count(preamble[-1]) else None

    def _open_stream(self) -> IO[str]:
        return self.path.open(encoding="utf-8-sig", errors="replace")

    def _locate_header(self, lines: list[str], rows: list[list[str]], data_indices: list[int]) -> tuple[list[str], int]:
        """Return the column names, and the index of the line with the first row."""
        search_end = data_indices[0] + MAX_HEADER_DELAY_LINES if data_indices else len(lines)
        candidates = [split_header(line, self._separator) for line in lines[:search_end]]
        for header_index, names in enumerate(candidates):
            if has_coordinate_columns(names):
                return names, _find_first_row(rows, header_index + 1)
        if not data_indices:
            raise LidarsegError("has no rows of three or more numbers, so it is not a table of points")

        first_index = data_indices[0]
        first_row = trim_empty_cells(rows[first_index])
        preamble = [names for names, line in zip(candidates[:first_index], lines) if not line.startswith("#")]
        header = next((names for names in reversed(preamble) if len(names) == len(first_row)), [])
        # pandas writes the header 0, 1, 2, ... for unnamed columns.
        is_pandas_header = len(first_row) > len(AXES) and first_row == [str(i) for i in range(len(first_row))]
        if is_pandas_header and len(data_indices) > 1:
            first_index += 1
        return header, first_index

    def is_text_column(self, index: int) -> bool:
        """Return whether most cells of a column are texts, as opposed to numbers with a few errors among them."""
        cells = [row[index] for row in self._sample_rows]
        cells = [cell for cell in cells if cell.lower() not in (*MISSING_VALUES, *BOOLEAN_VALUES)]
        return 2 * sum(not is_numeric(cell) for cell in cells) > len(cells)

    def iter_rows(self, selection: ColumnSelection) -> Iterator[np.ndarray]:
        """Yield float64 chunks of shape (row_count, len(selection.indices)). An empty cell is NaN."""
        line_number, row_count = self._first_row_index + 1, 0
        with self._open_stream() as stream:
            for _ in range(self._first_row_index):
                stream.readline(MAX_LINE_CHARACTERS)
            while text := stream.read(CHUNK_CHARACTERS):
                line_end = stream.readline(MAX_LINE_CHARACTERS)
                if len(line_end) == MAX_LINE_CHARACTERS:
                    raise LidarsegError(f"has a line of more than {MAX_LINE_CHARACTERS:,} characters")
                text += line_end
                values = self._parse_rows_in_bulk(text, selection)
                if values is None:
                    values = self._parse_rows_individually(text, line_number, selection)
                line_number += text.count("\n")
                row_count += len(values)
                yield values
        if self._declared_row_count is not None and row_count < self._declared_row_count:
            raise LidarsegError(f"is truncated: it declares {self._declared_row_count:,} points, and has {row_count:,}")

    def _parse_rows_in_bulk(self, text: str, selection: ColumnSelection) -> np.ndarray | None:
        """Parse `text` with NumPy. Returns None if it has empty cells, comments or errors."""
        if self._has_decimal_comma:
            if self._separator == ",":
                return None
            text = text.translate(_SWAP_DECIMAL_MARKS)
        trailing_characters = f" \t\r\n{self._separator}"
        lines = [trimmed for line in text.split("\n") if (trimmed := line.rstrip(trailing_characters))]
        if not lines:
            return None
        column_types = dict.fromkeys(range(self.column_count), "U1")  # the cheapest type for a skipped column
        column_types |= dict.fromkeys(selection.indices, "f8") | dict.fromkeys(selection.text_indices, "O")
        dtype = np.dtype([(str(index), column_type) for index, column_type in column_types.items()])
        delimiter = None if self._separator == WHITESPACE else self._separator
        try:
            table = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
        except ValueError:
            return None
        is_complete = all(np.isfinite(table[str(index)]).all() for index in selection.required_indices)
        if len(table) != len(lines) or not is_complete:
            return None
        for index in selection.text_indices:
            cells = table[str(index)].tolist()
            if self._has_decimal_comma:
                cells = [cell.translate(_SWAP_DECIMAL_MARKS) for cell in cells]
            table[str(index)] = [self._encode_text(cell.strip()) for cell in cells]
        return np.stack([table[str(index)].astype(float) for index in selection.indices], axis=1)

    def _parse_rows_individually(self, text: str, first_line_number: int, selection: ColumnSelection) -> np.ndarray:
        rows = []
        for line_number, line in enumerate(text.split("\n"), first_line_number):
            cells = split_cells(line, self._separator)
            filled_cells = trim_empty_cells(cells)
            if not filled_cells or is_comment(filled_cells):
                continue
            if self._declared_row_count is not None and is_point_count(filled_cells):  # the next scan of a PTS file
                self._declared_row_count += int(filled_cells[0])
                continue
            if filled_cells == self.header:  # in concatenated files
                continue
            if not len(filled_cells) <= self.column_count <= len(cells):
                if line.count('"') % 2:
                    raise LidarsegError(f"line {line_number} has an unmatched quote; remove line breaks inside cells")
                noun = "column" if len(filled_cells) == 1 else "columns"
                raise LidarsegError(
                    f"line {line_number} has {len(filled_cells)} {noun} where {self.column_count} are expected:"
                    f" {line.strip()[:80]!r}"
                )
            rows.append([self._parse_cell(cells[index], index, line_number, selection) for index in selection.indices])
        return np.array(rows, float).reshape(-1, len(selection.indices))

    def _parse_cell(self, cell: str, index: int, line_number: int, selection: ColumnSelection) -> float:
        if index in selection.text_indices:
            return self._encode_text(cell)
        try:
            return parse_number(cell, self._has_decimal_comma, index in selection.required_indices)
        except ValueError as error:
            name = selection.names[index]
            raise LidarsegError(f"line {line_number} has {cell[:40]!r} as '{name}'; {error}") from None

    def _encode_text(self, text: str) -> int:
        """Return a hash of `text`, so that the same text has the same code in every file."""
        if text not in self.text_codes:
            if len(self.text_codes) == MAX_DISTINCT_TEXTS:
                raise LidarsegError(f"has over {MAX_DISTINCT_TEXTS:,} distinct texts; skip them with _ in --columns")
            self.text_codes[text] = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=TEXT_CODE_BYTES).digest())
        return self.text_codes[text]


def _find_first_row(rows: list[list[str]], start_index: int) -> int:
    """Return the index of the first row from `start_index`. Units, rules and comments may follow a header."""
    for index in range(start_index, len(rows)):
        row = rows[index]
        if any(map(NUMBER.fullmatch, row)) and not is_point_count(row) and not is_comment(row):
            return index
    return len(rows)


def _count_columns(data_rows: list[list[str]]) -> int:
    """Count the columns of a table without a header. Trailing empty cells count if another row fills them."""
    filled_counts = [len(trim_empty_cells(row)) for row in data_rows]
    return max(filled_counts[0], min(max(filled_counts), len(data_rows[0])))


def _has_decimal_comma(data_rows: list[list[str]]) -> bool:
    numbers = [cell for row in data_rows for cell in row if NUMBER.fullmatch(cell)]
    return sum("," in number for number in numbers) > sum("." in number for number in numbers)
