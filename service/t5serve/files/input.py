"""The job's INPUT: choose its reader, and read it once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from t5serve.errors import SetupError
from t5serve.files.readers.delimited import read_delimited
from t5serve.files.readers.fasta import read_fasta
from t5serve.files.readers.lines import file_type
from t5serve.files.readers.options import ReaderOptions
from t5serve.files.readers.plain import read_folder, read_txt
from t5serve.files.readers.tables import read_jsonl, read_parquet
from t5serve.files.records import Item, Record, reject_if_unusable
from t5serve.flags import flag_name

Reader = Callable[[Path, ReaderOptions], Iterator[Item]]

FASTA_TYPES = (".fasta", ".fa", ".faa", ".fas", ".fsa", ".fst", ".mpfa", ".aa", ".pep", ".pro", ".fna", ".ffn", ".frn")
READERS: dict[str, Reader] = {
    ".txt": read_txt,
    ".jsonl": read_jsonl,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
    **dict.fromkeys(FASTA_TYPES, read_fasta),
}

# The fields of `ReaderOptions` that each reader supports, beside `encoding`.
COLUMN_FIELDS = ("text_column", "id_column", "keep_columns")
SUPPORTED_FLAGS: dict[Reader, tuple[str, ...]] = {
    read_jsonl: COLUMN_FIELDS,
    read_parquet: COLUMN_FIELDS,
    read_delimited: (*COLUMN_FIELDS, "no_header", "delimiter", "quoting"),
    read_fasta: ("alphabet",),
}


@dataclass(frozen=True)
class InputFile:
    path: Path
    options: ReaderOptions

    @classmethod
    def named(cls, path: Path, options: ReaderOptions) -> "InputFile":
        """A link is read by its own suffix, as Hugging Face's cache needs, or else by its target's."""
        return cls(path.absolute() if file_type(path) in READERS else path.resolve(), options)

    @property
    def is_fasta(self) -> bool:
        return file_type(self.path) in FASTA_TYPES and not self.path.is_dir()

    def items(self) -> Iterator[Item]:
        """Yield the records and rejects. An error that spoils the whole file raises, at the latest after the last."""
        reader = self._choose_reader()
        self._check_flags(reader)
        before = self.path.stat()
        first_reject = None
        has_records = False
        for item in map(reject_if_unusable, reader(self.path, self.options)):
            if isinstance(item, Record):
                has_records = True
            elif first_reject is None:
                first_reject = item
            yield item
        if self.path.is_file() and self.path.stat().st_mtime_ns != before.st_mtime_ns:
            raise SetupError(f"{self.path} changed while it was read. Once it is final, run the same command again.")
        if has_records:
            return
        if first_reject is None:
            raise SetupError(f"{self.path} has no records.")
        raise SetupError(f"{self.path} has no usable record. {first_reject.reason}")

    def _choose_reader(self) -> Reader:
        if self.path.is_dir():
            return read_folder
        if not self.path.is_file():
            raise SetupError(f"{self.path} is not a file or a folder. Save what a pipe gives to a file first.")
        if file_type(self.path) not in READERS:
            kinds = ", ".join(READERS)
            raise SetupError(
                f"The name {self.path.name} does not say what it holds. It must end in {kinds}, or those and .gz."
            )
        return READERS[file_type(self.path)]

    def _check_flags(self, reader: Reader) -> None:
        for field in fields(ReaderOptions):
            is_given = getattr(self.options, field.name) != field.default
            if is_given and field.name not in ("encoding", *SUPPORTED_FLAGS.get(reader, ())):
                raise SetupError(f"{flag_name(field.name)} does not apply to an input such as {self.path}.")
