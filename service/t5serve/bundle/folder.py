"""Open a bundle: the self-contained folder that an export writes."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from t5serve.bundle.manifest import FORMAT_VERSION, Manifest
from t5serve.bundle.memory import check_weights_fit
from t5serve.errors import SetupError


class StackFiles(NamedTuple):
    graph: str
    half_graph: str  # for a GPU, in a 16-bit bundle
    weights: str


MANIFEST = "t5serve.json"
ENCODER = StackFiles("encoder.onnx", "encoder.half.onnx", "encoder.weights")
DECODER = StackFiles("decoder.onnx", "decoder.half.onnx", "decoder.weights")
TOKENIZER = "tokenizer.json"
TARGET_TOKENIZER = "target_tokenizer.json"
BIAS = "bias.safetensors"
MODULES = "modules.safetensors"
FILES = (MANIFEST, *ENCODER, *DECODER, TOKENIZER, TARGET_TOKENIZER, BIAS, MODULES)

# The manifest's entry that holds the checksum of all its other entries.
OWN_CHECKSUM = "manifest_checksum"


class _Versioned(BaseModel):
    format_version: int


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder and manifest. Each file is checked against its checksum as it is read."""

    folder: Path
    manifest: Manifest
    # Mapped weights are shared between processes, and the system can take their pages back. But overwriting the file
    # would change a running model, so this is only for folders that t5serve alone writes to, by renaming.
    mapped: bool = False
    checksum_of: Callable[[Path], str] = field(default=checksum, compare=False)  # for mapped weights

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = _read_manifest(folder)
        for name in manifest.checksums:
            if not (folder / name).is_file():
                raise _damaged(folder, f"{name} is missing")
        return cls(folder, manifest)

    @property
    def is_current(self) -> bool:
        """Whether the bundle is in today's format, the only one that can be run. The exporter migrates an older one."""
        return self.manifest.format_version == FORMAT_VERSION

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the manifest. Two bundles with the same fingerprint give the same results."""
        entries = self.manifest.model_dump(mode="json", exclude={"verification", "probe"}, exclude_defaults=True)
        return _checksum_of_entries(entries)[:16]

    def read(self, name: str) -> bytes:
        content = (self.folder / name).read_bytes()
        self._check(name, hashlib.sha256(content).hexdigest())
        return content

    def read_weights(self, name: str) -> mmap.mmap:
        """Map or copy a file of weights. Either way it starts at a page, which suits vector loads."""
        path = self.folder / name
        size = path.stat().st_size
        if size == 0:
            raise _damaged(self.folder, f"{name} is empty")
        check_weights_fit(path, size, mapped=self.mapped)
        with path.open("rb") as file:
            if self.mapped:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                _ask_for_huge_pages(content)
                self._check(name, self.checksum_of(path))
            else:
                content = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
                _ask_for_huge_pages(content)
                file.readinto(content)
                self._check(name, hashlib.sha256(content).hexdigest())
        return content

    def check_files(self) -> None:
        """Hash every file now, whatever the cache's index remembers."""
        for name in self.manifest.checksums:
            self._check(name, checksum(self.folder / name))

    def _check(self, name: str, found: str) -> None:
        if found != self.manifest.checksums.get(name):
            raise _damaged(self.folder, f"{name} does not match its checksum")


def is_bundle(folder: Path) -> bool:
    """Whether the folder holds a bundle, whole or not."""
    return (folder / MANIFEST).exists() or (folder / ENCODER.weights).exists()


def hidden_sibling(folder: Path, role: str) -> Path:
    """A hidden name next to a bundle, for its lock or for work in progress on it."""
    return folder.with_name(f".{folder.name}.{role}")


def can_write(folder: Path) -> bool:
    """Whether this process may write to a folder, or make it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return os.access(existing, os.W_OK)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    entries = manifest.model_dump(mode="json")
    entries[OWN_CHECKSUM] = _checksum_of_entries(entries)
    (folder / MANIFEST).write_text(json.dumps(entries, indent=2) + "\n")


def _ask_for_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # macOS, or a Linux with no transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)


def _checksum_of_entries(entries: dict[str, Any]) -> str:
    """Hash the manifest's values, so that a change of line endings or of indentation is no damage."""
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def _read_manifest(folder: Path) -> Manifest:
    try:
        entries = json.loads((folder / MANIFEST).read_bytes())
        version = _Versioned.model_validate(entries).format_version
    except FileNotFoundError:
        raise _damaged(folder, f"{MANIFEST} is missing") from None
    except ValueError:
        raise _damaged(folder, f"{MANIFEST} is not valid JSON with a format_version") from None
    if version > FORMAT_VERSION:
        raise _too_new(folder, f"format version {version}")

    own_checksum = entries.pop(OWN_CHECKSUM, None)
    is_intact = own_checksum == _checksum_of_entries(entries)
    if not is_intact and (version > 1 or own_checksum is not None):  # format 1 has none
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    try:
        return Manifest.model_validate(entries)
    except ValidationError as error:
        first = error.errors()[0]
        entry = ".".join(map(str, first["loc"]))
        if is_intact or first["type"] == "extra_forbidden":
            raise _too_new(folder, f"the entry {entry}") from None
        raise _damaged(folder, f"{MANIFEST} is not valid ({entry}: {first['msg']})") from None


def _too_new(folder: Path, what: str) -> SetupError:
    return SetupError(
        f"The bundle in {folder} has {what}, which this t5serve cannot read. "
        "Upgrade t5serve, or export the model again."
    )


def _damaged(folder: Path, cause: str) -> SetupError:
    return SetupError(f"The bundle in {folder} is damaged: {cause}. Delete it and export the model again.")
