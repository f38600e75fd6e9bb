"""Plain text: a file with a text on each line, or a folder with a text in each file."""

import mimetypes
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from t5serve.errors import SetupError
from t5serve.files.readers.lines import file_type, is_blank, read_lines
from t5serve.files.readers.options import ReaderOptions, note
from t5serve.files.records import MAX_RECORD_LENGTH, TOO_LONG, Item, Record, Reject

# Of files whose names differ only in these, the first is the caption.
CAPTION_TYPES = (".txt", ".caption", ".captions", ".cap", ".text", ".tags")
MEDIA = ("image", "video", "audio")


def read_txt(path: Path, options: ReaderOptions) -> Iterator[Item]:
    for number, line in enumerate(read_lines(path, options.encoding), start=1):
        if not is_blank(line):
            yield Record(str(number), line.removesuffix("\n"), f"Line {number}")


def read_folder(folder: Path, options: ReaderOptions) -> Iterator[Item]:
    skipped: Counter[str] = Counter()
    for path in _walk(folder, visited=[folder.resolve()]):
        if _is_caption(path):
            yield _read_caption(path, path.relative_to(folder).as_posix(), options.encoding)
        elif not (mimetypes.guess_type(path)[0] or "").startswith(MEDIA):
            skipped[file_type(path) or "other"] += 1
    if skipped:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common(5))
        kinds = ", ".join(CAPTION_TYPES)
        note(f"Some files of {folder} are skipped: {counts}. A name's caption is the first that it has of {kinds}.")


def _walk(folder: Path, visited: list[Path]) -> Iterator[Path]:
    """Yield files in the order of their paths. Hidden ones, such as macOS's ._cat.txt, are skipped."""
    for name in sorted(os.listdir(folder)):  # noqa: PTH208, as names take less memory than paths
        path = folder / name
        if name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not path.is_symlink():
            if path.resolve() not in visited:  # a link may have led here before
                yield from _walk(path, visited)
        elif _leads_somewhere_new(path, visited):
            visited.append(path.resolve())
            yield from _walk(path, visited)


def _leads_somewhere_new(link: Path, visited: list[Path]) -> bool:
    """`visited` has the input's folder, and then those that links have led to."""
    target = link.resolve()
    is_above_input = visited[0].is_relative_to(target)
    return not is_above_input and not any(target.is_relative_to(folder) for folder in visited)


def _is_caption(path: Path) -> bool:
    kind = file_type(path)
    if kind not in CAPTION_TYPES:
        return False
    preferred = CAPTION_TYPES[: CAPTION_TYPES.index(kind)]
    return not any(path.with_name(_without_suffix(path.name) + other).exists() for other in preferred)


def _read_caption(path: Path, name: str, encoding: str | None) -> Item:
    id, location = _without_suffix(name), f"The file {name}"
    if not path.is_file():
        return Reject(id, f"{location} is a broken link, a pipe or a device.")
    text = ""
    try:
        for line in read_lines(path, encoding):
            text += line
            if len(text) > MAX_RECORD_LENGTH:
                return Reject(id, f"{location} {TOO_LONG}")
    except (SetupError, OSError) as error:
        return Reject(id, f"{location} cannot be read. {error}")
    return Record(id, text.rstrip("\n"), location)


def _without_suffix(name: str) -> str:
    if name.lower().endswith(".gz"):
        name = name.rpartition(".")[0]
    return name.rpartition(".")[0]
