"""Tell whether a TSV file's quotation marks enclose fields, as in CSV, or belong to the texts.

Spreadsheets and pandas write the first kind. MS MARCO, databases and shell scripts write the second. Read as CSV, a
file of the second kind loses quotation marks, and a stray one swallows whole rows.
"""

from collections.abc import Iterator
from typing import Literal

from t5serve.errors import SetupError
from t5serve.files.readers.options import Quoting
from t5serve.files.readers.rows import Row, Table

# What a row shows about its file. "ambiguous" fits both kinds, with different results.
Evidence = Quoting | Literal["ambiguous"]

SPREADSHEETS_ALSO_ENCLOSE = ",;"
CHOICES = 'Add --quoting csv if quotation marks enclose fields, with "" for each one inside, or else --quoting none.'


def detect_quoting(table: Table, has_header: bool) -> Quoting:
    first_lines: dict[Evidence, int] = {}
    width = None
    for row in table.rows():
        is_header = has_header and width is None
        width = width or len(row.fields) or 1
        for evidence in _evidence_in_row(row, width, is_header):
            first_lines.setdefault(evidence, row.line_number)

    if "csv" in first_lines and "none" in first_lines:
        csv_line, other_line = first_lines["csv"], first_lines["none"]
        raise SetupError(f"Line {csv_line} of {table.path} is quoted like CSV, but line {other_line} is not. {CHOICES}")
    if "none" in first_lines:
        return "none"
    if "ambiguous" in first_lines and "csv" not in first_lines:
        line = first_lines["ambiguous"]
        raise SetupError(f"Line {line} of {table.path} has a quotation mark that can be read in two ways. {CHOICES}")
    return "csv"


def _evidence_in_row(row: Row, width: int, is_header: bool) -> Iterator[Evidence]:
    if row.error == "stray quote":
        yield "none"
    if row.error:
        return
    first, last = (line.removesuffix("\n").split("\t") for line in (row.lines[0], row.lines[-1]))
    if len(row.lines) > 1:
        could_be_rows = len(first) >= width and len(last) >= width
        yield "ambiguous" if could_be_rows else "csv"
    elif len(first) != len(row.fields):  # quotes enclose a tab
        yield "csv" if len(row.fields) == width else "ambiguous"
    elif len(first) > 1 and all(written.startswith('"') for written in first):
        yield "csv"
    else:
        for written, field in zip(first, row.fields, strict=True):
            if evidence := _evidence_in_field(written, field, is_header):
                yield evidence


def _evidence_in_field(written: str, field: str, is_header: bool) -> Evidence | None:
    if '"' not in written:
        return None
    if written == field:  # a writer of CSV would have enclosed it
        return "none"
    if '"' in field or is_header:
        return "csv"
    if not field or any(mark in field for mark in SPREADSHEETS_ALSO_ENCLOSE):
        return None  # read as CSV, unless another field speaks against that
    return "ambiguous"
