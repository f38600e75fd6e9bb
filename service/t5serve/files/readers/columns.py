"""Find the columns that the flags name, and make a record of a row. Every kind of table shares this."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Self

from t5serve.files.readers.options import DEFAULT_ENCODING, ReaderOptions, note
from t5serve.files.records import Item, Record, Reject
from t5serve_client.errors import brief

USUAL_ID_COLUMNS = ("id", "_id")  # the second is BEIR's and MongoDB's
MAX_COLUMNS_LISTED = 30


class ColumnError(Exception):
    """A column is missing or ambiguous. The message is the rest of a sentence about the header, or about the record."""


@dataclass(frozen=True)
class Columns:
    """The columns that the job reads, named as in the file."""

    text: str
    id: str | None
    kept: dict[str, str]  # by the name that the user gave
    encoding: str  # of a text or an id that is stored as bytes

    @classmethod
    def find(cls, options: ReaderOptions, names: Collection[str]) -> Self:
        text = _require(options.text_column, names, "--text-column")
        kept = {name: _require(name, names, "--keep-columns") for name in options.keep_columns}
        return cls(text, find_id_column(options, names), kept, options.encoding or DEFAULT_ENCODING)

    def note_row_numbers(self, names: Collection[str]) -> None:
        """Tell the user that the ids are row numbers, if the real ones may be in another column."""
        others = [name for name in names if name != self.text]
        if self.id is None and others:
            note(f"The ids are row numbers, from 1. To take them from one of {format_names(others)}, add --id-column.")

    def to_record(self, row: Mapping[str, object], number: int, location: str) -> Item:
        id = number if self.id is None else self._decoded(row[self.id])
        if not _is_usable_id(id):
            return Reject(None, f"{location} has no usable id: it is {brief(id)}.")
        text = self._decoded(row[self.text])
        if isinstance(text, bytes):
            return Reject(str(id), f"{location} has a text that is not {self.encoding}. Name its --encoding.")
        if not isinstance(text, str):
            return Reject(str(id), f"{location} has {brief(text)} for its text, which must be a string.")
        return Record(str(id), text, location, {name: row[column] for name, column in self.kept.items()})

    def _decoded(self, value: object) -> object:
        if isinstance(value, bytes):
            with suppress(UnicodeError):
                return value.decode(self.encoding)
        return value


def find_column(wanted: str, names: Collection[str]) -> str | None:
    """Find the exact name, or else the one that differs only in case and surrounding spaces."""
    matches = [name for name in names if name == wanted]
    if not matches:
        matches = [name for name in names if is_same_name(name, wanted)]
    if len(matches) > 1:
        raise ColumnError(f"has several columns that could be {wanted!r}: {brief(matches)}. Rename all but one.")
    return next(iter(matches), None)


def find_id_column(options: ReaderOptions, names: Collection[str]) -> str | None:
    if options.id_column is not None:
        return _require(options.id_column, names, "--id-column")
    for usual in USUAL_ID_COLUMNS:
        if found := find_column(usual, names):
            return found
    return None


def is_same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.casefold()


def format_names(names: Collection[str]) -> str:
    """List names for a message from which the user picks a column. `brief` would show only the first four."""
    shown = [brief(name) for name in islice(names, MAX_COLUMNS_LISTED)]
    if len(names) > MAX_COLUMNS_LISTED:
        shown.append("...")
    return f"[{', '.join(shown)}]"


def _require(wanted: str, names: Collection[str], flag: str) -> str:
    found = find_column(wanted, names)
    if found is None:
        raise ColumnError(f"has no column {wanted!r}. It has {format_names(names)}. Name one with {flag}.")
    return found


def _is_usable_id(id: object) -> bool:
    if id is None or isinstance(id, list | dict | bytes):
        return False
    if isinstance(id, float):  # pandas writes NaN for a missing number
        return math.isfinite(id)
    return bool(str(id).strip())
