"""The job's INPUT: choose its reader, and read it through once before any work."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from t5serve.errors import SetupError, brief
from t5serve.files.readers import plain, tables
from t5serve.files.readers.lines import is_unicode, kind_of
from t5serve.files.records import Item, Record, Reject

FASTA_KINDS = (".fasta", ".fa", ".faa")
TABLE_READERS = {
    ".jsonl": tables.read_jsonl,
    ".csv": tables.read_csv,
    ".tsv": tables.read_csv,
    ".parquet": tables.read_parquet,
}


class Survey:
    """The count and the checksum of the items seen so far. The checksum is of the records, however they were saved."""

    def __init__(self) -> None:
        self.num_items = 0
        self._hash = hashlib.sha256()

    def add(self, item: Item) -> None:
        self.num_items += 1
        text = item.text if isinstance(item, Record) else None
        self._hash.update(ascii((item.id, text)).encode())

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()


@dataclass(frozen=True)
class Input:
    path: Path
    columns: tables.Columns

    @property
    def is_fasta(self) -> bool:
        return kind_of(self.path) in FASTA_KINDS and not self.path.is_dir()

    def survey(self) -> Survey:
        """A fault that spoils the whole file shows here, and not after hours of work."""
        survey = Survey()
        first_reject = None
        has_records = False
        for item in self.items():
            survey.add(item)
            if isinstance(item, Record):
                has_records = True
            elif first_reject is None:
                first_reject = item
        if has_records:
            return survey
        if first_reject is None:
            raise SetupError(f"{self.path} has no records.")
        raise SetupError(f"{self.path} has no usable record. {first_reject.reason}")

    def read(self, checksum: str) -> Iterator[Item]:
        """The items that the survey saw."""
        survey = Survey()
        for item in self.items():
            survey.add(item)
            yield item
        if survey.checksum != checksum:
            raise SetupError(f"{self.path} changed while it was read. Once it is final, start again with --overwrite.")

    def items(self) -> Iterator[Item]:
        for item in self._choose_reader():
            if isinstance(item, Record) and (not is_unicode(item.id) or "\0" in item.id):
                yield Reject(item.id, f"{item.place} has the id {brief(item.id)}, which is not valid text.")
            else:
                yield item

    def _choose_reader(self) -> Iterator[Item]:
        kind = kind_of(self.path)
        if self.path.is_file() and kind in TABLE_READERS:
            return TABLE_READERS[kind](self.path, self.columns)
        if self.columns != tables.Columns():
            raise SetupError(f"{self.path} has no columns, so --text-column and --id-column do not apply.")
        if self.path.is_dir():
            return plain.read_folder(self.path)
        if not self.path.is_file():
            raise SetupError(f"{self.path} is not a file or a folder. The input is read twice, so it cannot be a pipe.")
        if kind == ".txt":
            return plain.read_txt(self.path)
        if kind in FASTA_KINDS:
            from t5serve.files.readers.fasta import read_fasta  # Biopython is slow to load

            return read_fasta(self.path)
        kinds = ", ".join([".txt", *TABLE_READERS, *FASTA_KINDS])
        raise SetupError(
            f"The name {self.path.name} does not say what it holds. It must end in {kinds}, or those and .gz."
        )
