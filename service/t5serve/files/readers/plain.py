"""Plain text: a file with a text on each line, or a folder with a text in each file."""

import os
from collections.abc import Iterator
from pathlib import Path

from t5serve.errors import SetupError
from t5serve.files.readers.lines import kind_of, read_lines
from t5serve.files.records import Item, Record, Reject


def read_txt(path: Path) -> Iterator[Item]:
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            yield Record(str(number), line.removesuffix("\n"), f"Line {number}")


def read_folder(folder: Path) -> Iterator[Item]:
    for path in _text_files(folder):
        name = path.relative_to(folder).as_posix()
        id = name[: name.lower().rindex(".txt")]
        try:
            text = "".join(read_lines(path))
        except (SetupError, OSError) as error:
            yield Reject(id, str(error))
        else:
            yield Record(id, text.rstrip("\n"), f"The file {name}")


def _text_files(folder: Path) -> Iterator[Path]:
    """In the order of their paths. Hidden ones, such as macOS's ._cat.txt and Jupyter's backups, are no captions."""
    for name in sorted(os.listdir(folder)):  # noqa: PTH208, as names take less memory than paths
        if name.startswith("."):
            continue
        path = folder / name
        if path.is_dir():
            yield from _text_files(path)
        elif kind_of(path) == ".txt":
            yield path
