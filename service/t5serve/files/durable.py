"""Writes that a kill or a full disk cannot leave half done."""

import os
from collections.abc import Iterable
from pathlib import Path

from t5serve.errors import SetupError


def replace_content(path: Path, content: bytes) -> None:
    """Whoever reads the file sees the old content or the new."""
    temporary = path.with_name(path.name + ".tmp")
    append_at(temporary, 0, [content])
    temporary.replace(path)


def append_at(path: Path, size: int, pieces: Iterable[bytes]) -> int:
    """Write after the first `size` bytes, in the place of whatever a killed run left there. Returns the new size."""
    with path.open("ab") as file:
        if file.tell() < size:
            raise SetupError(f"{path} has lost some of its content. Delete {path.parent}, and start again.")
        file.truncate(size)
        file.seek(size)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())
