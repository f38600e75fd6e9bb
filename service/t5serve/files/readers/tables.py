"""Inputs with named columns: JSON Lines, CSV, TSV and Parquet."""

import csv
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from t5serve.errors import SetupError, brief
from t5serve.files.readers.lines import kind_of, open_bytes, read_lines
from t5serve.files.records import Item, Record, Reject

DELIMITERS = ",;\t"
NO_DELIMITER = "\x1f"  # a control character that no text holds
LONGEST_FIELD = 2**31 - 1


class ColumnError(Exception):
    """The message is the rest of a sentence about the header, or about the record."""


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. Without `id`, a column named "id" is used if there is one."""

    text: str = "text"
    id: str | None = None

    def find(self, names: Collection[str]) -> "Columns":
        """The names as the file spells them."""
        text = _find_column(self.text, names)
        id = _find_column(self.id or "id", names)
        if text is None:
            raise ColumnError(_missing(self.text, names, "--text-column"))
        if id is None and self.id is not None:
            raise ColumnError(_missing(self.id, names, "--id-column"))
        return Columns(text, id)

    def pick(self, row: Mapping[str, object], number: int, place: str) -> Item:
        id = number if self.id is None else row[self.id]
        if id is None or isinstance(id, list | dict | bytes) or not str(id).strip():
            return Reject(None, f"{place} has no usable id: it is {brief(id)}.")
        text = row[self.text]
        if not isinstance(text, str):
            return Reject(str(id), f"{place} has {brief(text)} for its text, which must be a string.")
        return Record(str(id), text, place)


def read_jsonl(path: Path, columns: Columns) -> Iterator[Item]:
    number = 0
    for line_number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            number += 1
            yield _read_object(line, columns, number, f"Line {line_number}")


def read_csv(path: Path, columns: Columns) -> Iterator[Item]:
    rows = _read_rows(path)
    header_place, header = next(rows, ("", None))
    if header is None:
        return
    try:
        columns = columns.find(header)
    except ColumnError as fault:
        raise SetupError(f"{header_place} of {path}, its header, {fault}") from None
    for number, (place, fields) in enumerate(rows, start=1):
        if len(fields) < len(header) or any(fields[len(header) :]):
            counts = f"{len(fields)} fields, and the header has {len(header)}"
            yield Reject(None, f"{place} has {counts}. A text that holds the delimiter or a line break needs quotes.")
        else:
            yield columns.pick(dict(zip(header, fields, strict=False)), number, place)


def read_parquet(path: Path, columns: Columns) -> Iterator[Item]:
    import pyarrow.parquet  # slow to load, and only this kind needs it

    try:
        with open_bytes(path) as file, pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as table:
            columns = columns.find(table.schema_arrow.names)
            batches = table.iter_batches(1024, columns=list({columns.text, columns.id} - {None}))
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, start=1):
                yield columns.pick(row, number, f"Row {number}")
    except ColumnError as fault:
        raise SetupError(f"{path} {fault}") from None
    except pyarrow.ArrowException as error:
        raise SetupError(f"{path} cannot be read as Parquet: {error}") from None


def _read_object(line: str, columns: Columns, number: int, place: str) -> Item:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        return Reject(None, f"{place} is not a JSON object. Each line must be one, and whole.")
    try:
        return columns.find(row).pick(row, number, place)
    except ColumnError as fault:
        id_name = columns.id or "id"
        return Reject(str(row[id_name]) if id_name in row else None, f"{place} {fault}")


def _read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank, after the line on which it starts."""
    csv.field_size_limit(LONGEST_FIELD)
    reader = csv.reader(read_lines(path), delimiter=_find_delimiter(path), strict=True)
    place = "Line 1"
    try:
        for fields in reader:
            if "".join(fields).strip():
                yield place, fields
            place = f"Line {reader.line_num + 1}"
    except csv.Error:
        raise SetupError(
            f"{place} of {path} has a field that starts with a quote, and does not end with one. "
            'Put the whole field in quotes, and write "" for each quote inside it.'
        ) from None


def _find_delimiter(path: Path) -> str:
    """Where the decimal mark is a comma, spreadsheets save a .csv with semicolons. The header tells which it has."""
    if kind_of(path) == ".tsv":
        return "\t"
    header = next((line for line in read_lines(path) if line.strip()), "")
    outside_quotes = "".join(header.split('"')[::2])
    delimiter = max(DELIMITERS, key=outside_quotes.count)
    return delimiter if delimiter in outside_quotes else NO_DELIMITER


def _find_column(wanted: str, names: Collection[str]) -> str | None:
    """The exact name, or else the one that differs only in case and surrounding spaces."""
    matches = [name for name in names if name == wanted]
    if not matches:
        matches = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if len(matches) > 1:
        raise ColumnError(f"has several columns that could be {wanted!r}: {brief(matches)}. Rename all but one.")
    return next(iter(matches), None)


def _missing(wanted: str, names: Collection[str], flag: str) -> str:
    return f"has no column {wanted!r}. It has {brief(list(names))}. Name one with {flag}."
