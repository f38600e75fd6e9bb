"""Open an input file, and read it as lines of text."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from t5serve.errors import SetupError
from t5serve.files.readers.options import DEFAULT_ENCODING
from t5serve.files.records import MAX_RECORD_LENGTH

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def file_type(path: Path) -> str:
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


def read_lines(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Yield a file's lines, with "\\n" for each kind of line ending.

    Of a line that is longer than a record may be, only enough is read to show that.
    """
    with open_bytes(path) as file:
        encoding = _choose_encoding(file.read(4), encoding)
        file.seek(0)
        # surrogateescape lets a bad byte through as far as its own line, so that the message can give its number.
        with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            number = 1
            try:
                while line := _read_line(text):
                    line.encode()
                    yield line
                    number += 1
            except UnicodeError:
                raise SetupError(
                    f"Line {number} of {path} is not {encoding}. Save the file as UTF-8, or name its encoding: "
                    "for Excel's files in Western languages, that is --encoding windows-1252."
                ) from None


def _choose_encoding(head: bytes, named: str | None) -> str:
    """Only a byte order mark overrules a named encoding. `utf-16` names no byte order, so that is still detected."""
    detected = json.detect_encoding(head)  # from a mark, or else from where the zero bytes are
    if named is None:
        return DEFAULT_ENCODING if detected == "utf-8" else detected
    if head.startswith(BYTE_ORDER_MARKS) or detected.startswith(f"{codecs.lookup(named).name}-"):
        return detected
    return named


def _read_line(text: IO[str]) -> str:
    line = text.readline(MAX_RECORD_LENGTH + 1)
    rest = line
    num_skipped_quotes = 0
    while len(rest) > MAX_RECORD_LENGTH and not rest.endswith("\n"):
        rest = text.readline(MAX_RECORD_LENGTH + 1)
        num_skipped_quotes += rest.count('"')
    if num_skipped_quotes % 2:  # so that a table's reader still knows whether the line ends inside quotes
        return line + '"'
    return line


def is_blank(line: str) -> bool:
    return len(line) <= MAX_RECORD_LENGTH and not line.strip()
