"""The job's OUTPUT, and the state beside it that lets a killed run go on.

OUTPUT.partial/     The unfinished job: its records, its rejects, and job.json, which says how much of them counts.
OUTPUT              Appears by one rename, once it is whole.
OUTPUT.job.json     The finished job's state.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from t5serve.errors import SetupError, brief
from t5serve.files.durable import append_at, replace_content
from t5serve.files.records import Finished
from t5serve.files.writers.forms import Form, Track
from t5serve.files.writers.names import SUFFIX
from t5serve.flags import flag_name


class Identity(BaseModel):
    """All that decides a job's result."""

    input_checksum: str
    model: str  # for people to read: the fingerprint decides
    fingerprint: str
    options: dict[str, Any]

    def difference_from(self, earlier: "Identity") -> str | None:
        if self.input_checksum != earlier.input_checksum:
            return "another input"
        if self.fingerprint != earlier.fingerprint:
            return f"another model, or another export of it ({earlier.model})"
        for name in sorted(self.options.keys() | earlier.options.keys()):
            then, now = earlier.options.get(name), self.options.get(name)
            if then != now:
                return f"another {flag_name(name)} ({brief(then)}, and now {brief(now)})"
        return None


class State(BaseModel):
    format_version: Literal[1] = 1
    identity: Identity
    written: int = 0
    truncated: int = 0
    rejected: int = 0
    record_bytes: int = 0
    reject_bytes: int = 0

    @property
    def num_done(self) -> int:
        return self.written + self.rejected


class Output:
    def __init__(self, path: Path, form: Form, overwrite: bool) -> None:
        self.path = path
        self.rejects = path.with_name(path.name + ".rejects.jsonl")
        self._form = form
        self._overwrite = overwrite
        self._work = path.with_name(path.name + ".partial")
        self._finished_state = path.with_name(path.name + ".job.json")
        self._lock = path.with_name(path.name + ".lock")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The system releases the lock when its process ends, however that happens."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock).acquire(blocking=False)
        except Timeout:
            raise SetupError(f"Another run is writing {self.path}. Wait for it, or choose another --output.") from None
        with lock:
            try:
                self._check_replaceable()
                yield
            finally:
                self._lock.unlink(missing_ok=True)

    def exists(self) -> bool:
        """An empty folder, made in advance, does not count."""
        if self.path.is_dir():
            return any(self.path.iterdir())
        return self.path.exists()

    def open(self, identity: Identity) -> State:
        """The state of this same job, if it was begun before. Otherwise it is begun now."""
        earlier = self._earlier_state()
        if earlier is None:
            return self._begin(identity)
        if difference := identity.difference_from(earlier.identity):
            if self._overwrite:
                return self._begin(identity)
            raise SetupError(f"{self.path} was begun with {difference}. To discard that work, add --overwrite.")
        if self.exists():
            if self._overwrite:
                return self._begin(identity)
            self._discard_work()
        return earlier

    def save(self, state: State, window: Finished) -> State:
        """The data goes to disk first, so the state never counts anything that is not there."""
        records, rejects = window.encoded(), window.rejects()
        reject_lines = [f"{reject.to_json()}\n".encode() for reject in rejects]
        state = State(
            identity=state.identity,
            written=state.written + len(records),
            truncated=state.truncated + sum(record.truncated for record in records),
            rejected=state.rejected + len(rejects),
            record_bytes=self._form.store(self._work, records, state.record_bytes),
            reject_bytes=append_at(self._work / "rejects.jsonl", state.reject_bytes, reject_lines),
        )
        _write_state(self._work / "job.json", state)
        return state

    def finish(self, state: State, track: Track) -> None:
        """Each step before the rename can be done again."""
        whole = self._form.assemble(self._work, state.record_bytes, track)
        if state.rejected:
            replace_content(self.rejects, (self._work / "rejects.jsonl").read_bytes())
        _write_state(self._finished_state, state)
        self._remove_empty_folder()
        whole.replace(self.path)
        self._discard_work()

    def _check_replaceable(self) -> None:
        """What can be told at once, before a model is loaded."""
        if self.path.is_mount():
            raise SetupError(f"{self.path} is a mount point, which cannot be renamed onto. Name a folder inside it.")
        if not self.exists():
            return
        is_ours = self._finished_state.exists()
        if self.path.is_dir() and not is_ours:
            raise SetupError(f"{self.path} is a folder that holds other files. Name a new or an empty one.")
        if not is_ours and not self._overwrite:
            raise SetupError(f"{self.path} exists. To replace it, add --overwrite.")
        if self.path.is_dir() and self._overwrite:
            for path in self.path.rglob("*"):
                if not path.is_dir() and not path.name.endswith(SUFFIX):
                    raise SetupError(f"--overwrite would delete {path}, which no job wrote. Move it away first.")

    def _earlier_state(self) -> State | None:
        path = self._finished_state if self.exists() else self._work / "job.json"
        if not path.exists():
            return None
        try:
            return State.model_validate_json(path.read_bytes())
        except ValidationError:
            if self._overwrite:
                return None
            raise SetupError(f"{path} is damaged, or from a newer t5serve. To start again, add --overwrite.") from None

    def _begin(self, identity: Identity) -> State:
        """An old output goes first, so that a killed run cannot leave it to be taken for the new one."""
        self._discard_work()
        self._work.mkdir()
        if self.exists():
            self.path.rename(self._work / "old")
            self._discard_work()
            self._work.mkdir()
        self._finished_state.unlink(missing_ok=True)
        self.rejects.unlink(missing_ok=True)
        return State(identity=identity)

    def _remove_empty_folder(self) -> None:
        if self.path.is_dir():
            self.path.rmdir()

    def _discard_work(self) -> None:
        if self._work.exists():
            (self._work / "job.json").unlink(missing_ok=True)  # first, so that no half-deleted job is resumed
            shutil.rmtree(self._work)


def _write_state(path: Path, state: State) -> None:
    replace_content(path, state.model_dump_json(indent=2).encode())
