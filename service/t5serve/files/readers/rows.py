"""Split a CSV or TSV file into rows, with the standard library's parser."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, Self

from t5serve.files.readers.lines import read_lines
from t5serve.files.readers.options import Quoting
from t5serve.files.records import MAX_RECORD_LENGTH

NO_DELIMITER = "\x1f"  # for a table of one column: a control character that no text holds


@dataclass(frozen=True)
class Row:
    line_number: int  # where it starts
    lines: list[str]  # as the file has them
    fields: list[str]
    error: Literal["too long", "stray quote"] | None = None  # it then has no fields

    @property
    def location(self) -> str:
        return f"Line {self.line_number}"

    @property
    def next_line_number(self) -> int:
        return self.line_number + len(self.lines)

    @property
    def num_filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


@dataclass(frozen=True)
class Table:
    path: Path
    encoding: str | None
    delimiter: str
    quoting: Quoting = "csv"
    first_line: int = 1  # what stands above it is no part of the table
    is_spaced: bool = False  # a space follows each delimiter, as people type it

    def rows(self) -> Iterator[Row]:
        """Yield the rows that are not blank."""
        lines = _RowLines(islice(read_lines(self.path, self.encoding), self.first_line - 1, None), self.quoting)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoting == "csv" else csv.QUOTE_NONE
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.is_spaced, strict=True
        )
        while True:
            line_number = self.first_line + lines.num_read
            taken = lines.start_row()
            try:
                row = Row(line_number, taken, next(reader))
            except StopIteration:
                return
            except csv.Error:
                row = Row(line_number, taken, [], "stray quote")
            except _RowTooLong:
                row = Row(line_number, [], [], "too long")
            if row.error or row.num_filled:
                yield row


class _RowTooLong(Exception):
    pass


class _RowLines:
    """Hands lines to the parser, and takes those of a row that grows too long away from it."""

    def __init__(self, lines: Iterator[str], quoting: Quoting) -> None:
        self._lines = lines
        self._quoting = quoting
        self._taken: list[str] = []
        self._length = 0
        self.num_read = 0

    def start_row(self) -> list[str]:
        """Start a row, and return the list that will hold its lines."""
        self._taken = []
        self._length = 0
        return self._taken

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self.num_read += 1
        self._taken.append(line)
        self._length += len(line)
        if self._length <= MAX_RECORD_LENGTH:
            return line
        if self._quoting == "csv":
            self._skip_to_closing_quote()
        raise _RowTooLong

    def _skip_to_closing_quote(self) -> None:
        num_quotes = sum(line.count('"') for line in self._taken)
        while num_quotes % 2:
            line = next(self._lines, None)
            if line is None:
                raise csv.Error("a quote is never closed")
            self.num_read += 1
            num_quotes += line.count('"')
