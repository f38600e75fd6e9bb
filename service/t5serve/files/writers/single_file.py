"""The base class for an output that is one file.

A kill can corrupt an open Parquet or HDF5 file. So results are staged in a log, and the file is written at the end.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, ClassVar

from t5serve.files.disk import PRIVATE_FILE, copy_permissions, file_checksum, flush, open_private, set_mode, sync
from t5serve.files.results import EncodeConfig, Labels, StoredResult, Tensors
from t5serve.files.writers.tensor_file import pack, unpack
from t5serve.files.writers.writer import Conflict, LocatedResult, Writer

SIZE_BYTES = 8  # each entry of the log is its size, and then a safetensors file
BATCH_BYTES = 8 * 2**20  # a row group in Parquet
OVERHEAD_BYTES = 1000  # of a result's objects, beside its tensors


class SingleFileWriter(Writer):
    COPIES_RESULTS = True
    LIBRARY_ERROR: ClassVar[type[Exception]]  # beside the built-in errors that a damaged file causes

    _checked_version: tuple[int, int] | None = None

    @abstractmethod
    def read(self) -> Iterator[tuple[Labels, Tensors]]:
        """Yield what the file holds for each result. Raises `ValueError` if it holds anything else."""

    @abstractmethod
    def write(self, path: Path, results: Iterable[StoredResult], config: EncodeConfig) -> None: ...

    def is_safe_to_read(self) -> bool:
        """Whether the format's library can be given a file that has no recorded checksum."""
        return True

    def read_output(self) -> Generator[LocatedResult, None, None]:
        if not self.path.exists():
            return
        self._check_output()
        if self.path.stat().st_size == 0:  # as mktemp makes it
            return
        try:
            for number, (labels, tensors) in enumerate(self.read()):
                yield str(number), self.load_result(labels, tensors)
        except (ValueError, OSError, KeyError, TypeError, AttributeError, self.LIBRARY_ERROR):
            raise self._changed() from None

    def read_staged(self) -> Generator[LocatedResult, None, None]:
        """This also cuts off a half-written end, so that the log can go on."""
        if not self.workspace.log.exists():
            return
        with self.workspace.log.open("r+b") as log:
            start = end = 0
            while content := self._read_entry(log):
                with suppress(ValueError):
                    yield str(start), self.load_result(*unpack(content))
                    end = log.tell()
                start = log.tell()
            log.truncate(end)

    def stage(self, results: list[StoredResult]) -> list[LocatedResult]:
        staged = []
        with open_private(self.workspace.log, "ab") as log:
            for result in results:
                staged.append((str(log.tell()), result))
                pieces = pack(result)
                log.write(sum(map(len, pieces)).to_bytes(SIZE_BYTES, "little"))
                log.writelines(pieces)
            flush(log)
        return staged

    def assemble(self, config: EncodeConfig, advance: Callable[[], None]) -> None:
        self._require_same_version()
        # The input's order may have changed, and unlike the old output, the log can be read in any order.
        staying = (result for location, result in self.read_output() if self.index.needs_staging(location))
        for batch in in_batches(staying):
            for location, result in self.stage(batch):
                self.index.add_result(result, location, is_staged=True)
        self._assembled.touch(PRIVATE_FILE)
        self.write(self._assembled, self._read_entries(config, advance), config)
        sync(self._assembled)
        self.workspace.checksums.output.append(file_checksum(self._assembled))

    def publish(self) -> None:
        self._require_same_version()
        if earlier := next(filter(Path.exists, (self.path, self.workspace.new_output)), None):
            copy_permissions(earlier, self._assembled)
        else:
            set_mode(self._assembled, self.workspace.default_mode)
        self._assembled.replace(self.path)

    def discard_output(self) -> None:
        """An empty file in the workspace keeps the output's permissions for the new one."""
        if self.path.exists():
            self.workspace.new_output.touch(PRIVATE_FILE)
            copy_permissions(self.path, self.workspace.new_output)
            self.path.unlink()
        self._checked_version = None

    def discard_staged(self) -> None:
        self.workspace.log.unlink(missing_ok=True)
        if self.path.exists():
            self.workspace.new_output.unlink(missing_ok=True)

    @property
    def _assembled(self) -> Path:
        return self.workspace.scratch / "output"

    def _check_output(self) -> None:
        """Compare the file with its recorded checksum, before a library parses it.

        An older job recorded none, and a state may have been deleted. Then only the results' own checksums count.
        """
        version = self._version()
        if version == self._checked_version:
            return
        recorded = self.workspace.checksums.output
        checksum = file_checksum(self.path)
        if not (checksum in recorded if recorded else self.is_safe_to_read()):
            raise self._changed()
        recorded.append(checksum)
        self._checked_version = version

    def _read_entries(self, config: EncodeConfig, advance: Callable[[], None]) -> Iterator[StoredResult]:
        with open_private(self.workspace.log, "a+b") as log:
            for entry in self.index.entries():
                log.seek(int(entry.location))
                yield self.reload(self._read_entry(log), entry.record, config)
                advance()

    def _read_entry(self, log: IO[bytes]) -> bytes:
        size = int.from_bytes(log.read(SIZE_BYTES), "little")
        return log.read(size) if size <= self.workspace.log.stat().st_size - log.tell() else b""

    def _version(self) -> tuple[int, int] | None:
        if not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _require_same_version(self) -> None:
        if self._version() != self._checked_version:
            raise self.changed_during_job()

    def _changed(self) -> Conflict:
        return Conflict(
            f"{self.path} is not as a job wrote it: it was changed or damaged, or it is another program's. "
            "To keep it, move it away or choose another --output. To replace it, add --overwrite."
        )


def in_batches(results: Iterable[StoredResult]) -> Iterator[list[StoredResult]]:
    batch: list[StoredResult] = []
    num_bytes = 0
    for result in results:
        batch.append(result)
        num_bytes += result.output.num_bytes + OVERHEAD_BYTES
        if num_bytes >= BATCH_BYTES:
            yield batch
            batch = []
            num_bytes = 0
    if batch:
        yield batch
