"""Open an input file, and read it as lines of text."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from t5serve.errors import SetupError


def kind_of(path: Path) -> str:
    """The suffix that says what a file holds: ".csv" for both a.csv and A.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".gz":
        with path.open("rb") as file:
            yield file
        return
    try:
        with gzip.open(path) as unzipped:
            yield cast(IO[bytes], unzipped)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"{path} is not a whole gzip file: {error}.") from None


def read_lines(path: Path) -> Iterator[str]:
    """With no byte order mark, and with "\\n" for each kind of line ending."""
    # surrogateescape lets a bad byte through as far as its own line, so that the message can give that line's number.
    with open_bytes(path) as file, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(text, start=1):
            if not is_unicode(line):
                raise SetupError(f"Line {number} of {path} is not UTF-8. Save the file as UTF-8.")
            yield line


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
