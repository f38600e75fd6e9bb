"""The base class of the writers, and the rule that they keep.

Without --overwrite, a writer replaces or deletes only what is exactly as a job wrote it, by a recorded checksum.
What is missing is made again. What is there and differs stops the job.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import ClassVar

from t5serve.errors import SetupError
from t5serve.files.index import Index
from t5serve.files.records import Record
from t5serve.files.results import EncodeConfig, Labels, StoredResult, Tensors, load_result
from t5serve.files.workspace import Workspace
from t5serve.files.writers.tensor_file import unpack

LocatedResult = tuple[str, StoredResult]  # where the writer finds a result, and the result


class Conflict(SetupError):
    """Going on would lose something that is on disk."""


class Writer(ABC):
    """New results are first staged in the workspace, where a kill cannot harm them. OUTPUT changes only at the end."""

    COPIES_RESULTS: ClassVar[bool]  # whether the whole output is written anew, beside the staged results

    def __init__(self, workspace: Workspace, index: Index) -> None:
        self.path = workspace.output
        self.workspace = workspace
        self.index = index
        self.load_result: Callable[[Labels, Tensors], StoredResult] = load_result

    def names(self, id: str) -> list[str] | None:
        """The names that a record may have in the output, best first. None if it needs none."""
        return None

    def name_key(self, name: str) -> str:
        """The key under which the output stores a name. Two names with one key cannot both be used."""
        return name

    @abstractmethod
    def read_output(self) -> Generator[LocatedResult, None, None]:
        """Yield the output's results. Raises `Conflict` if the output is not as a job wrote it."""

    @abstractmethod
    def read_staged(self) -> Generator[LocatedResult, None, None]:
        """Yield the staged results, without those that a kill has left half written."""

    @abstractmethod
    def stage(self, results: list[StoredResult]) -> list[LocatedResult]: ...

    @abstractmethod
    def assemble(self, config: EncodeConfig, advance: Callable[[], None]) -> None:
        """Make the new output, with a result for each of the index's entries."""

    @abstractmethod
    def publish(self) -> None:
        """Give the assembled output its name."""

    def check_overwritable(self) -> None:  # noqa: B027, as only a folder has anything to check
        """Raise if --overwrite would delete more than it may."""

    @abstractmethod
    def discard_output(self) -> None: ...

    @abstractmethod
    def discard_staged(self) -> None: ...

    def reload(self, content: bytes, record: Record, config: EncodeConfig) -> StoredResult:
        """Check a stored result once more, and label it as this record's."""
        with suppress(ValueError):
            result = self.load_result(*unpack(content))
            if result.text_checksum == record.text_checksum:
                return StoredResult.of(record, result.output, config)
        raise self.changed_during_job()

    def changed_during_job(self) -> SetupError:
        return SetupError(f"{self.path} or its unfinished work changed during the job. Run the same command again.")
