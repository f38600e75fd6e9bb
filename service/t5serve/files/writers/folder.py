"""An output that is a folder, with a safetensors file for each record.

It may be far too large to exist twice, so each result is staged as the file that it will be. A new folder is filled in
the workspace, and then renamed. An existing one is changed where it is, so that the user's own files never move.
"""

import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path

import safetensors

from t5serve.errors import SetupError
from t5serve.files.disk import PRIVATE_FOLDER, copy_permissions, open_private, set_mode, sync
from t5serve.files.index import Entry, Index
from t5serve.files.records import Record
from t5serve.files.results import DESCRIPTION, EncodeConfig, StoredResult, labels_as_text
from t5serve.files.workspace import Workspace
from t5serve.files.writers.names import SUFFIX, file_names, without_case
from t5serve.files.writers.tensor_file import pack, unpack
from t5serve.files.writers.writer import Conflict, LocatedResult, Writer

STAGED_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
RESULT_LABELS = {"id", "truncated", "unknown_tokens"}  # those that every format has


class FolderWriter(Writer):
    COPIES_RESULTS = False

    def __init__(self, workspace: Workspace, index: Index) -> None:
        super().__init__(workspace, index)
        self._ignores_case = ignores_case(workspace.scratch)
        self._descriptions: set[str] = set()  # those of the files that were found

    def names(self, id: str) -> list[str]:
        return file_names(id)

    def name_key(self, name: str) -> str:
        return without_case(name) if self._ignores_case else name

    def read_output(self) -> Generator[LocatedResult, None, None]:
        """The user's own files are skipped, unless a record needs their name or the folder has nothing else."""
        root = self._root()
        other_file = None
        has_results = False
        for name in _walk(root):
            if result := self._load(root, name):
                has_results = True
                yield name, result
            elif self._is_or_was_a_result(root, name):
                if root == self.path:
                    raise _changed(root / name)
                (root / name).unlink()  # unfinished work in the job's own folder
            elif self.index.needs_path(self.name_key(name)):
                raise _not_a_result(root, name)
            else:
                other_file = name
        if other_file and not has_results and self.workspace.unfinished is None:
            raise _not_a_result(root, other_file)

    def read_staged(self) -> Generator[LocatedResult, None, None]:
        for name in self._staged_names():
            with suppress(ValueError):
                yield name, self._read_result(self.workspace.staged / name)

    def stage(self, results: list[StoredResult]) -> list[LocatedResult]:
        self.workspace.staged.mkdir(PRIVATE_FOLDER, exist_ok=True)
        staged = [(_staged_name(result), result) for result in results]
        for name, result in staged:
            _write(self.workspace.staged / name, result)
        for name, _ in staged:  # afterwards, so that the disk can take many at once
            sync(self.workspace.staged / name)
        return staged

    def assemble(self, config: EncodeConfig, advance: Callable[[], None]) -> None:
        """A result is deleted only when no record needs it, or once it has been staged for each that does."""
        if self.path.exists() and not any(self.path.iterdir()) and not self.workspace.new_output.exists():
            self.path.rename(self.workspace.new_output)  # an empty folder is filled out of sight too
        root = self._root()
        root.mkdir(exist_ok=True)
        for entry in self.index.entries():
            if not entry.is_own:
                source = (self.workspace.staged if entry.is_staged else root) / entry.location
                self.stage([self.reload(source.read_bytes(), entry.record, config)])
        for name in _walk(root):
            if not self.index.keeps_file(name, self.name_key(name)) and self._load(root, name):
                _remove(root, name)
        for entry in self.index.entries():
            self._put_in_place(entry, root, config)
            advance()

    def publish(self) -> None:
        if self._root() != self.path:
            self.workspace.new_output.rename(self.path)

    def check_overwritable(self) -> None:
        root = self._root()
        for name in _walk(root):
            if not self._is_or_was_a_result(root, name):
                raise SetupError(f"--overwrite would delete {root / name}, which no job wrote. Move it away.")

    def discard_output(self) -> None:
        """The folder itself is used again, so it keeps its permissions."""
        root = self.workspace.new_output
        if self._root() == self.path:
            self.path.rename(root)
        for name in _walk(root):
            _remove(root, name)

    def discard_staged(self) -> None:
        for name in self._staged_names():
            (self.workspace.staged / name).unlink()
        with suppress(OSError):  # it is not there, or it holds something else
            self.workspace.staged.rmdir()

    def _root(self) -> Path:
        """The folder that has the output's files: OUTPUT, or a new one in the workspace."""
        if not self.path.exists():
            return self.workspace.new_output
        if not self.workspace.new_output.exists():
            return self.path
        if any(self.path.iterdir()):
            raise SetupError(f"{self.path} holds other files, and the unfinished job needs its name. Move it away.")
        return self.workspace.new_output

    def _load(self, root: Path, name: str) -> StoredResult | None:
        """Load a file's result, or return None unless it is just as a job wrote it."""
        path = root / name
        # Of a file that has no record's name, only the header is read first, since it may be large.
        if (self.index.name_with_key(self.name_key(name)) and _is_plain_file(path)) or _has_own_name(root, name):
            with suppress(ValueError):
                result = self._read_result(path)
                return result if _is_name_of(result.id, name) else None
        return None

    def _read_result(self, path: Path) -> StoredResult:
        result = self.load_result(*unpack(path.read_bytes()))
        self._descriptions.add(result.config.description)
        return result

    def _is_or_was_a_result(self, root: Path, name: str) -> bool:
        """Whether --overwrite may delete a file. Without the flag, it must also pass `_load`."""
        if _has_own_name(root, name):
            return True
        labels = _read_labels(root / name)
        is_other_tensor_file = labels is not None and not labels.keys() >= RESULT_LABELS
        has_records_name = self.workspace.earlier_state and self.index.name_with_key(self.name_key(name))
        return bool(has_records_name) and _is_plain_file(root / name) and not is_other_tensor_file

    def _put_in_place(self, entry: Entry, root: Path, config: EncodeConfig) -> None:
        assert entry.name is not None
        path = root / entry.name
        is_in_place = entry.is_own and not entry.is_staged
        new = path if is_in_place else self.workspace.staged / _staged_name(entry.record)
        may_have_other_labels = config.kept_columns or not self._descriptions <= {config.description}
        if may_have_other_labels and not _has_labels_of(new, entry.record, config):
            result = self.reload(new.read_bytes(), entry.record, config)
            new = self.workspace.scratch / "result"
            _write(new, result)
            sync(new)
        if new == path:
            return
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            set_mode(new, self.workspace.default_mode)
        elif self._load(root, entry.name):
            copy_permissions(path, new)
        else:
            raise _changed(path)
        new.replace(path)

    def _staged_names(self) -> Iterator[str]:
        return filter(STAGED_NAME.fullmatch, _walk(self.workspace.staged))


def ignores_case(folder: Path) -> bool:
    return folder.with_name(folder.name.swapcase()).exists()


def _changed(path: Path) -> Conflict:
    return Conflict(
        f"{path} is not as a job wrote it: it was changed or damaged. Move it away or delete it, and the job makes "
        "what is missing. To replace the whole output, add --overwrite."
    )


def _not_a_result(root: Path, name: str) -> Conflict:
    return Conflict(f"{root} holds {name!r}, which no job wrote. Move that away, or name a new or an empty folder.")


def _walk(root: Path, below: str = "") -> Iterator[str]:
    """Yield the relative paths of all that is not a folder. A link is not followed."""
    if not (root / below).is_dir():
        return
    for name in os.listdir(root / below):  # noqa: PTH208, as names take less memory than paths
        path = root / below / name
        if path.is_dir() and not path.is_symlink():
            yield from _walk(root, f"{below}{name}/")
        else:
            yield below + name


def _staged_name(item: Record | StoredResult) -> str:
    return hashlib.sha256(f"{item.text_checksum}{item.id}".encode()).hexdigest()[:32] + SUFFIX


def _write(path: Path, result: StoredResult) -> None:
    with open_private(path, "wb") as file:
        file.writelines(pack(result))


def _remove(root: Path, name: str) -> None:
    """Remove a file, and the subfolders that this leaves empty."""
    (root / name).unlink()
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (root / parent).rmdir()


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _read_labels(path: Path) -> dict[str, str] | None:
    """Read a safetensors file's metadata, or return None for anything else."""
    if path.name.endswith(SUFFIX) and _is_plain_file(path):
        with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    return None


def _has_own_name(root: Path, name: str) -> bool:
    """Whether a file has a result's labels, and the name that its id gives. A copy is the user's own file."""
    labels = _read_labels(root / name) or {}
    return labels.keys() >= RESULT_LABELS and _is_name_of(labels["id"], name)


def _is_name_of(id: str, name: str) -> bool:
    return name == id + SUFFIX or without_case(name) in map(without_case, file_names(id))


def _has_labels_of(path: Path, record: Record, config: EncodeConfig) -> bool:
    """A result outlives a change of the length options or of the kept columns, but its file must say so."""
    labels = _read_labels(path) or {}
    expected = {DESCRIPTION: config.description} | record.kept
    return {name: labels[name] for name in expected if name in labels} == labels_as_text(expected)
