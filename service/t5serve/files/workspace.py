"""The files beside OUTPUT, and the checksums by which the job knows its own.

OUTPUT.partial/         The unfinished job, which only its owner can read. Its job.json is written first, deleted last.
OUTPUT.job.json         The finished job's state.
OUTPUT.rejects.jsonl    The finished job's rejects.
OUTPUT.lock             Locked while a job runs.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import lock_descriptor
from pydantic import ValidationError

from t5serve.errors import SetupError
from t5serve.files.disk import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    copy_permissions,
    file_checksum,
    flush,
    open_private,
    set_mode,
)
from t5serve.files.records import Reject
from t5serve.files.state import Checksums, JobState

LOCK_CONTENT = b"t5serve encode locks this file while it runs.\n"


class Workspace:
    def __init__(self, output: Path, input: Path) -> None:
        self.output = output
        self._input = input
        self.lock = output.with_name(output.name + ".lock")
        self.rejects = output.with_name(output.name + ".rejects.jsonl")
        self._finished_state = output.with_name(output.name + ".job.json")

        self.partial = output.with_name(output.name + ".partial")
        self._unfinished_state = self.partial / "job.json"
        self.log = self.partial / "records"
        self.staged = self.partial / "results"
        self.new_output = self.partial / "output"
        self.scratch = self.partial / "t5serve-scratch"  # for what no later run needs

        # The states as this run found them
        self.unfinished: JobState | None = None
        self.finished: JobState | None = None
        self.checksums = Checksums()  # those of both states, and of what this run writes

    @property
    def earlier_state(self) -> JobState | None:
        return self.unfinished or self.finished

    @cached_property
    def default_mode(self) -> int:
        """The mode that a new file gets here, from the umask or the folder's access control list."""
        probe = self.scratch / "probe"
        probe.touch()
        mode = probe.stat().st_mode
        probe.unlink()
        return mode

    @contextmanager
    def open(self) -> Iterator[None]:
        for path in (self.output, self.rejects):
            if path.exists() and path.samefile(self._input):
                raise SetupError(f"{path} is the input, and the job would replace it. Choose another --output.")
        self.output.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self._read_states()
            shutil.rmtree(self.scratch, ignore_errors=True)
            try:
                self.partial.mkdir(PRIVATE_FOLDER, exist_ok=True)
                self.scratch.mkdir(PRIVATE_FOLDER)
                yield
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)
                with suppress(OSError):  # it holds an unfinished job, or something else
                    self.partial.rmdir()

    def check_rejects(self, overwrite: bool) -> None:
        """Stop now, and not after hours of work, if the job may not replace the rejects file."""
        if self.earlier_state is None and self.output.exists():
            return  # the state was deleted, so only this run's own rejects can vouch for the file
        if not (overwrite and self.checksums.rejects):
            self._require_own_rejects()

    def write_rejects(self, rejects: Iterable[Reject], state: JobState) -> None:
        new = self._write_scratch("rejects", (f"{reject.to_json()}\n" for reject in rejects))
        has_rejects = new.stat().st_size > 0
        if has_rejects:
            self.checksums.rejects.append(file_checksum(new))
            self.write_unfinished(state)
        self._require_own_rejects()
        if has_rejects:
            self._publish(new, self.rejects)
        else:
            self.rejects.unlink(missing_ok=True)

    def write_unfinished(self, state: JobState) -> None:
        state.checksums = self.checksums
        self._write_scratch("state", [state.model_dump_json(indent=2)]).replace(self._unfinished_state)

    def write_finished(self, state: JobState) -> None:
        """Of each file's versions, the last one is now in place."""
        rejects = self.checksums.rejects[-1:] if self.rejects.exists() else []
        state.checksums = Checksums(output=self.checksums.output[-1:], rejects=rejects)
        new = self._write_scratch("state", [state.model_dump_json(indent=2, exclude={"format_1"})])
        self._publish(new, self._finished_state)

    def discard_finished(self) -> None:
        self.rejects.unlink(missing_ok=True)
        self._finished_state.unlink(missing_ok=True)
        self.finished = None

    def discard_unfinished(self) -> None:
        self._unfinished_state.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system releases the lock when its process ends, however that happens."""
        with suppress(FileExistsError), self.lock.open("xb") as new:
            new.write(LOCK_CONTENT)
        if not self.lock.is_file():
            raise _name_taken(self.lock)
        with self.lock.open("r+b") as lock:
            # A run that ends deletes the file, and a lock on a deleted file keeps nobody out.
            if not lock_descriptor(lock.fileno(), blocking=False) or not os.fstat(lock.fileno()).st_nlink:
                raise SetupError(f"Another run is writing {self.output}. Wait for it, or choose another --output.")
            try:
                yield
            finally:
                if lock.read(len(LOCK_CONTENT) + 1) == LOCK_CONTENT:
                    self.lock.unlink(missing_ok=True)

    def _read_states(self) -> None:
        if os.path.lexists(self.partial) and not self.partial.is_dir():
            raise _name_taken(self.partial)
        self.finished = _read_state(self._finished_state)
        self.unfinished = _read_state(self._unfinished_state)
        for state in filter(None, (self.finished, self.unfinished)):
            self.checksums.output += state.checksums.output
            self.checksums.rejects += state.checksums.rejects
        for path in (self.log, self.staged, self.new_output):
            if self.unfinished is None and os.path.lexists(path):
                raise _name_taken(path)

    def _require_own_rejects(self) -> None:
        is_own = self.rejects.is_file() and file_checksum(self.rejects) in self.checksums.rejects
        if os.path.lexists(self.rejects) and not is_own:
            raise SetupError(f"{self.rejects} is not as a job wrote it. Move it away, or delete it.")

    def _write_scratch(self, name: str, pieces: Iterable[str]) -> Path:
        """Write a file that is then renamed, so that its readers see the old content or the new."""
        path = self.scratch / name
        with open_private(path, "wb") as file:
            file.writelines(piece.encode() for piece in pieces)
            flush(file)
        return path

    def _publish(self, new: Path, path: Path) -> None:
        """A new file beside OUTPUT tells of the input and the output, so it is no more open than either."""
        if path.exists():
            copy_permissions(path, new)
        else:
            mode = self.default_mode
            for source in filter(Path.exists, (self._input, self.output, self.new_output)):
                mode &= source.stat().st_mode
            set_mode(new, mode | PRIVATE_FILE)
        new.replace(path)


def _read_state(path: Path) -> JobState | None:
    if not os.path.lexists(path):
        return None
    if path.is_file():
        content = path.read_bytes()
        with suppress(ValidationError):
            state = JobState.model_validate_json(content)
            # An entry that the state lacks would be lost with the next write. Format 1 had two that no job needs.
            if state.format_version == 1 or state.model_dump(exclude_unset=True) == json.loads(content):
                return state
    raise SetupError(f"{path} was edited or is damaged, from a newer t5serve, or not a job's. Move it, or delete it.")


def _name_taken(path: Path) -> SetupError:
    return SetupError(f"The job needs the name {path}, and no job wrote that. Move it, or choose another --output.")
