"""The input's records and the results on disk, side by side in SQLite, so that memory does not grow with them.

Each run builds its index anew, and deletes it. It holds a copy of the records, so the job reads its input only once,
and nothing that happens to the input later can reach the output.
"""

import hashlib
import pickle
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from t5serve.files.disk import PRIVATE_FILE
from t5serve.files.records import Item, Record, Reject
from t5serve.files.results import StoredResult

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
BEGIN;  -- and never commit, so that only what the cache cannot hold is written

CREATE TABLE items (position INTEGER PRIMARY KEY, item BLOB);
CREATE TABLE rejects (position INTEGER PRIMARY KEY, reject BLOB);

-- The items that should have a result. `name` and `name_key` are theirs in the output, if it has names.
CREATE TABLE records (
    position INTEGER PRIMARY KEY, id TEXT, text_checksum TEXT, length INTEGER, name TEXT, name_key TEXT UNIQUE
);
CREATE INDEX records_by_text ON records (text_checksum, id);

-- The results that this job can use: staged, or else in the output. Only a folder's files have a `name_key`.
CREATE TABLE results (
    is_staged INTEGER, location TEXT, name_key TEXT, id TEXT, text_checksum TEXT, truncated INTEGER, num_bytes INTEGER,
    UNIQUE (is_staged, location)
);
CREATE INDEX results_by_text ON results (text_checksum, is_staged, id);
CREATE INDEX results_by_name_key ON results (name_key) WHERE name_key IS NOT NULL;

CREATE TABLE pending (position INTEGER PRIMARY KEY);

-- The records whose own result is already in the output, under their own name.
CREATE VIEW in_place AS
    SELECT position, name_key, results.rowid AS result
    FROM records JOIN results USING (name_key, id, text_checksum);

-- Each record that has a result, with the one that is the least work to put in the output.
CREATE VIEW entries AS
    SELECT position, name, is_staged, location, truncated, num_bytes,
        results.id = records.id AND (is_staged OR results.name_key = records.name_key) AS is_own
    FROM records CROSS JOIN results ON results.rowid = coalesce(
        (SELECT result FROM in_place WHERE position = records.position),
        (SELECT rowid FROM results WHERE text_checksum = records.text_checksum AND is_staged = 1 AND id = records.id),
        (SELECT rowid FROM results WHERE text_checksum = records.text_checksum ORDER BY is_staged DESC)
    );
"""


@dataclass(frozen=True)
class Entry:
    """A record of the new output, and where its result is now."""

    record: Record
    name: str | None
    is_staged: bool
    location: str
    is_own: bool  # if not, the result is that of another record with the same text


@dataclass(frozen=True)
class EntryTotals:
    num_entries: int
    num_truncated: int
    num_bytes: int


class Index:
    def __init__(self, path: Path) -> None:
        path.touch(PRIVATE_FILE)
        self._database = sqlite3.connect(path)
        self._database.executescript(SCHEMA)
        self._input_hash = hashlib.sha256()
        self.num_items = 0

    def close(self) -> None:
        self._database.close()

    # The input

    def add_item(self, item: Item) -> int:
        """Add a record or a reject, and return its position, from 1."""
        self.num_items += 1
        self._run("INSERT INTO items VALUES (?, ?)", self.num_items, pickle.dumps(item))
        content = (item.text_checksum, item.kept) if isinstance(item, Record) else None
        self._input_hash.update(ascii((item.id, content)).encode())
        return self.num_items

    def add_record(self, position: int, record: Record, name: str | None = None, name_key: str | None = None) -> None:
        values = (position, record.id, record.text_checksum, len(record.text), name, name_key)
        self._run("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", *values)

    def add_reject(self, position: int, reject: Reject) -> None:
        self._run("INSERT INTO rejects VALUES (?, ?)", position, pickle.dumps(reject))

    @property
    def input_checksum(self) -> str:
        """The checksum of the records, which does not depend on how their file was saved."""
        return self._input_hash.hexdigest()

    def items(self) -> Iterator[tuple[int, Item, bool]]:
        """Each item with its position, and whether it should have a result."""
        query = "SELECT position, item, position IN (SELECT position FROM records) FROM items ORDER BY position"
        for position, item, is_accepted in self._run(query):
            yield position, pickle.loads(item), bool(is_accepted)

    def sample(self) -> Iterator[tuple[int, Record]]:
        """The records in the order of their texts' checksums, which is as good as shuffled."""
        return self._records("records", order="text_checksum")

    def rejects(self) -> Iterator[Reject]:
        for [reject] in self._run("SELECT reject FROM rejects ORDER BY position"):
            yield pickle.loads(reject)

    def record_with_text(self, text_checksum: str) -> Record | None:
        item = self._value(
            "SELECT item FROM records JOIN items USING (position) WHERE text_checksum = ?", text_checksum
        )
        return None if item is None else pickle.loads(item)

    def name_with_key(self, name_key: str) -> str | None:
        name: str | None = self._value("SELECT name FROM records WHERE name_key = ?", name_key)
        return name

    def needs_path(self, name_key: str) -> bool:
        """Whether a record's file needs this path, as its name or as a folder. "0" is the character after "/"."""
        query = "SELECT 1 FROM records WHERE name_key = ? OR (name_key > ? AND name_key < ?)"
        return bool(self._value(query, name_key, f"{name_key}/", f"{name_key}0"))

    # The results

    def add_result(self, result: StoredResult, location: str, is_staged: bool, name_key: str | None = None) -> None:
        output = result.output
        values = (is_staged, location, name_key, result.id, result.text_checksum, output.truncated, output.num_bytes)
        self._run("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", *values)

    def forget_results(self) -> None:
        self._run("DELETE FROM results")

    def list_pending(self) -> int:
        """Note the records that have no result, and count them."""
        query = """INSERT INTO pending SELECT position FROM records
            WHERE NOT EXISTS (SELECT 1 FROM results WHERE text_checksum = records.text_checksum)"""
        return self._run(query).rowcount

    def pending(self) -> Iterator[tuple[int, Record]]:
        return self._records("pending", order="position")

    def pending_totals(self) -> tuple[int, int]:
        """The number of pending records, and of their characters."""
        count, length = self._run(
            "SELECT count(*), total(length) FROM pending JOIN records USING (position)"
        ).fetchone()
        return count, int(length)

    def entries(self) -> Iterator[Entry]:
        """The records that have a result, in the input's order."""
        query = """SELECT item, name, is_staged, location, is_own
            FROM entries JOIN items USING (position) ORDER BY position"""
        for item, name, is_staged, location, is_own in self._run(query):
            yield Entry(pickle.loads(item), name, bool(is_staged), location, bool(is_own))

    def entry_totals(self) -> EntryTotals:
        totals = self._run("SELECT count(*), total(truncated), total(num_bytes) FROM entries").fetchone()
        return EntryTotals(*map(int, totals))

    def keeps_file(self, name: str, name_key: str) -> bool:
        """Whether a file of the output folder stays as it is, or is replaced by another of the same name."""
        in_place = "SELECT 1 FROM in_place WHERE name_key = ?"
        query = "SELECT 1 FROM records JOIN results USING (text_checksum) WHERE records.name_key = ? AND name = ?"
        return bool(self._value(query, name_key, name) or self._value(in_place, name_key))

    def output_has_other_records(self) -> bool:
        query = """SELECT 1 FROM results WHERE is_staged = 0
            AND NOT EXISTS (SELECT 1 FROM records WHERE text_checksum = results.text_checksum AND id = results.id)"""
        return bool(self._value(query))

    def needs_staging(self, location: str) -> bool:
        """Whether a record has the text of this result in the output, and the result is not staged yet."""
        query = """SELECT 1 FROM results AS old WHERE is_staged = 0 AND location = ?
            AND EXISTS (SELECT 1 FROM records WHERE text_checksum = old.text_checksum)
            AND NOT EXISTS (
                SELECT 1 FROM results WHERE text_checksum = old.text_checksum AND is_staged = 1 AND id = old.id
            )"""
        return bool(self._value(query, location))

    def _records(self, table: str, order: str) -> Iterator[tuple[int, Record]]:
        query = f"SELECT position, item FROM {table} JOIN items USING (position) ORDER BY {order}"
        for position, item in self._run(query):
            yield position, pickle.loads(item)

    def _run(self, query: str, *values: object) -> sqlite3.Cursor:
        return self._database.execute(query, values)

    def _value(self, query: str, *values: object) -> Any:
        row = self._run(f"{query} LIMIT 1", *values).fetchone()
        return None if row is None else row[0]
