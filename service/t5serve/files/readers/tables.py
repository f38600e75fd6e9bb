"""Tables whose values have types: JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from t5serve.errors import SetupError
from t5serve.files.readers.columns import ColumnError, Columns, find_column, find_id_column
from t5serve.files.readers.lines import is_blank, open_bytes, read_lines
from t5serve.files.readers.options import ReaderOptions
from t5serve.files.records import MAX_RECORD_LENGTH, TOO_LONG, Item, Record, Reject, reject_if_unusable


def read_parquet(path: Path, options: ReaderOptions) -> Iterator[Item]:
    import pyarrow.parquet  # slow to load, and only this kind needs it

    from t5serve.files.arrow import to_rows

    try:
        with open_bytes(path) as file, pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as table:
            columns = Columns.find(options, table.schema_arrow.names)
            columns.note_row_numbers(table.schema_arrow.names)
            needed = {columns.text, columns.id, *columns.kept.values()} - {None}
            rows = chain.from_iterable(map(to_rows, table.iter_batches(1024, columns=list(needed))))
            for number, row in enumerate(rows, start=1):
                yield columns.to_record(row, number, f"Row {number}")
    except ColumnError as error:
        raise SetupError(f"{path} {error}") from None
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise SetupError(f"{path} cannot be read as Parquet: {error}") from None


def read_jsonl(path: Path, options: ReaderOptions) -> Iterator[Item]:
    parser = _JsonLinesParser(path, options)
    number = 0
    for line_number, line in enumerate(read_lines(path, options.encoding), start=1):
        if not is_blank(line):
            number += 1
            yield parser.read(line, number, f"Line {line_number}")
    if parser.missing_columns:
        name = min(parser.missing_columns)
        raise SetupError(f"No line of {path} has the column {name!r}, which --keep-columns names.")


class _JsonLinesParser:
    """Makes records of lines, which each name their own columns. A missing kept column has no value."""

    def __init__(self, path: Path, options: ReaderOptions) -> None:
        self._path = path
        self._options = options
        self._has_ids = False
        self._first_numbered: str | None = None  # the location of the first record whose id is its number
        self._has_noted_numbers = False
        self.missing_columns = set(options.keep_columns)

    def read(self, line: str, number: int, location: str) -> Item:
        if len(line) > MAX_RECORD_LENGTH:
            return Reject(None, f"{location} {TOO_LONG}")
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            return Reject(None, f"{location} is not a JSON object. Each line must be one, and whole.")
        try:
            return self._to_record(row, number, location)
        except ColumnError as error:
            return Reject(self._id_of(row), f"{location} {error}")

    def _to_record(self, row: dict[str, Any], number: int, location: str) -> Item:
        for name in self._options.keep_columns:
            if find_column(name, row) is None:
                row[name] = None
            else:
                self.missing_columns.discard(name)
        columns = Columns.find(self._options, row)
        item = columns.to_record(row, number, location)
        # Ids and numbers cannot be mixed, since one record's number could be another's id.
        if columns.id is None and self._has_ids:
            raise ColumnError("has no id, though earlier lines have.")
        if columns.id is not None and self._first_numbered and isinstance(reject_if_unusable(item), Record):
            cause = f"{location} of {self._path} has an id, and {self._first_numbered.lower()} has none."
            raise SetupError(f"{cause} Give every line an id, or none.")
        if columns.id is not None:
            self._has_ids = not self._first_numbered
        elif isinstance(item, Record):
            self._first_numbered = self._first_numbered or location
            if len(row) > 1 and not self._has_noted_numbers:
                columns.note_row_numbers(row)
                self._has_noted_numbers = True
        return item

    def _id_of(self, row: dict[str, Any]) -> str | None:
        with suppress(ColumnError):
            if name := find_id_column(self._options, row):
                return str(row[name])
        return None
