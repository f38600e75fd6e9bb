"""The forms of OUTPUT, and how each keeps finished records safe from a kill until the last one is in."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from t5serve.errors import SetupError
from t5serve.files.durable import append_at, sync
from t5serve.files.records import Encoded, Item
from t5serve.files.writers.names import file_name, hdf5_name, with_unique_names

# Those who write these mean a file, and would not expect a folder of that name.
OTHER_FORMATS = (".arrow", ".csv", ".gz", ".json", ".jsonl", ".npy", ".npz", ".pkl", ".pt", ".safetensors", ".tsv")

# Is given the records, and yields them again as it counts them.
Track = Callable[[Iterable[Encoded]], Iterable[Encoded]]


class Form(Protocol):
    """`work` is the folder that holds the unfinished job."""

    def check_ids(self, items: Iterable[Item]) -> Iterable[Item]: ...

    def store(self, work: Path, records: list[Encoded], num_stored_bytes: int) -> int:
        """Put records on disk, after those that took so many bytes. Returns the bytes that all have taken."""

    def assemble(self, work: Path, num_stored_bytes: int, track: Track) -> Path:
        """Returns the whole output, still inside `work`."""


class Folder:
    """Each record goes straight to its own file. A half-written one is written again when the job goes on."""

    def check_ids(self, items: Iterable[Item]) -> Iterable[Item]:
        return with_unique_names(items, file_name)

    def store(self, work: Path, records: list[Encoded], num_stored_bytes: int) -> int:
        (work / "output").mkdir(exist_ok=True)
        paths = [work / "output" / file_name(record.id) for record in records]
        for path, record in zip(paths, records, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(record.content)
        for path in paths:  # afterwards, so that the disk can take many at once
            sync(path)
        return num_stored_bytes + sum(len(record.content) for record in records)

    def assemble(self, work: Path, num_stored_bytes: int, track: Track) -> Path:
        return work / "output"


class SingleFile:
    """A kill can corrupt an open Parquet or HDF5 file. So records are appended to a log, and converted at the end."""

    def store(self, work: Path, records: list[Encoded], num_stored_bytes: int) -> int:
        pieces = []
        for record in records:
            pieces += [len(record.content).to_bytes(8, "little"), record.content]
        return append_at(work / "records", num_stored_bytes, pieces)

    def assemble(self, work: Path, num_stored_bytes: int, track: Track) -> Path:
        self.write(track(_read_log(work / "records", num_stored_bytes)), work / "output")
        sync(work / "output")
        return work / "output"

    def write(self, records: Iterable[Encoded], path: Path) -> None:
        raise NotImplementedError


class Parquet(SingleFile):
    def check_ids(self, items: Iterable[Item]) -> Iterable[Item]:
        return items

    def write(self, records: Iterable[Encoded], path: Path) -> None:
        from t5serve.files.writers.parquet import write_parquet

        write_parquet(records, path)


class Hdf5(SingleFile):
    def check_ids(self, items: Iterable[Item]) -> Iterable[Item]:
        return with_unique_names(items, hdf5_name)

    def write(self, records: Iterable[Encoded], path: Path) -> None:
        from t5serve.files.writers.hdf5 import write_hdf5

        write_hdf5(records, path)


def choose_form(output: Path, dtype: str | None) -> Form:
    suffix = output.suffix.lower()
    if suffix in OTHER_FORMATS:
        raise SetupError(f"--output cannot be a {suffix} file. Name a .parquet file, a .h5 file or a folder.")
    if suffix not in (".parquet", ".h5", ".hdf5"):
        return Folder()
    if dtype == "bfloat16":
        raise SetupError(f"A {suffix} file cannot hold bfloat16. Use --dtype float16, or write to a folder.")
    return Parquet() if suffix == ".parquet" else Hdf5()


def _read_log(path: Path, num_bytes: int) -> Iterator[Encoded]:
    """Each record is its size in eight bytes, and then its content."""
    with path.open("rb") as log:
        while log.tell() < num_bytes:
            size = int.from_bytes(log.read(8), "little")
            yield Encoded.read(log.read(size))
