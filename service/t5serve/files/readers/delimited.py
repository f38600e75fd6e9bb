"""CSV and TSV: find the delimiter and the header, and read the rows below it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import dropwhile, islice
from pathlib import Path

from t5serve.errors import SetupError
from t5serve.files.readers.columns import USUAL_ID_COLUMNS, ColumnError, Columns, format_names, is_same_name
from t5serve.files.readers.lines import file_type, read_lines
from t5serve.files.readers.options import ReaderOptions, note
from t5serve.files.readers.quoting import detect_quoting
from t5serve.files.readers.rows import NO_DELIMITER, Row, Table
from t5serve.files.records import TOO_LONG, Item, Reject

DELIMITERS = "\t;,"  # where the decimal mark is a comma, spreadsheets save a .csv with semicolons
DELIMITER_LINE = re.compile(r'"?sep=([^"\n])"?[\t;,]*\s*', re.IGNORECASE)  # Excel's
DECIMAL_COMMA_NUMBER = re.compile(r"-?[\d.]+,\d+")
NUM_OPENING_ROWS = 30  # among which the header is sought


def read_delimited(path: Path, options: ReaderOptions) -> Iterator[Item]:
    table = _find_table(path, options)
    if options.quoting is None and table.delimiter == "\t":
        table = replace(table, quoting=detect_quoting(table, has_header=not options.no_header))
    first = next(table.rows(), None)
    if first is None:
        return
    _check_quotes(first, path)
    names, columns = _find_columns(first, path, options)
    columns.note_row_numbers(names)

    rows = table.rows() if options.no_header else islice(table.rows(), 1, None)
    for number, row in enumerate(rows, start=1):
        _check_quotes(row, path)
        if row.error == "too long":
            yield Reject(None, f"{row.location} {TOO_LONG}")
        elif len(row.fields) < len(names) or any(row.fields[len(names) :]):
            standard = "the first row" if options.no_header else "the header"
            counts = f"{len(row.fields)} fields, and {standard} has {len(names)}"
            yield Reject(None, f"{row.location} has {counts}. A text with the delimiter or a line break needs quotes.")
        else:
            yield columns.to_record(dict(zip(names, row.fields, strict=False)), number, row.location)


def _find_table(path: Path, options: ReaderOptions) -> Table:
    delimiters, first_line = options.delimiter or DELIMITERS, 1
    if named := DELIMITER_LINE.fullmatch(next(read_lines(path, options.encoding), "")):
        delimiters, first_line = options.delimiter or named[1], 2
    tables = [Table(path, options.encoding, each, options.quoting or "csv", first_line) for each in delimiters]
    openings = {table: list(islice(table.rows(), NUM_OPENING_ROWS)) for table in tables}
    if not options.no_header and (table := _table_below_header(openings, options)):
        return table
    if file_type(path) == ".tsv":
        return tables[0]
    best = _best_fitting(openings)
    if len(best) > 1 and options.no_header:
        best = _best_fitting({table: table.rows() for table in best})
    if len(best) > 1 and options.no_header:
        delimiters = " or ".join(repr(table.delimiter) for table in best)
        raise SetupError(f"The fields of {path} could be separated by {delimiters}. Name the one with --delimiter.")
    return best[0]


def _table_below_header(openings: dict[Table, list[Row]], options: ReaderOptions) -> Table | None:
    """The header is the first row that names the text column, by the delimiter that finds most columns in it."""
    found = []
    for table, rows in openings.items():
        for index, row in enumerate(rows):
            if _is_header(row, rows[:index], options):
                found.append((table, row, rows[:index]))
    if not found:
        return None
    table, header, above = min(found, key=lambda each: (each[1].line_number, -len(each[1].fields)))
    if above:
        note(f"The header of {table.path} is line {header.line_number}. What stands above it is skipped.")
    if len(header.fields) == 1 and file_type(table.path) != ".tsv":
        table = replace(table, delimiter=NO_DELIMITER)
    is_spaced = len(header.fields) > 1 and all(name.startswith(" ") for name in header.fields[1:])
    return replace(table, first_line=header.line_number, is_spaced=is_spaced and table.delimiter != "\t")


def _is_header(row: Row, above: list[Row], options: ReaderOptions) -> bool:
    """A record's text may be "text" too. So rows above count as a title only if they are narrower, or ids are named."""

    def names(wanted: str) -> bool:
        return any(is_same_name(field, wanted) for field in row.fields)

    if not names(options.text_column):
        return False
    if all(other.num_filled < row.num_filled for other in above):
        return True
    id_names = USUAL_ID_COLUMNS if options.id_column is None else [options.id_column]
    return any(map(names, id_names)) and not _continues_a_table(row, above)


def _continues_a_table(row: Row, above: list[Row]) -> bool:
    """Whether the rows above are a header as wide as this row, and records. Blank lines may set a title apart."""
    table = [
        other for other in dropwhile(lambda other: other.num_filled < row.num_filled, above) if other.num_filled > 1
    ]
    if len(table) < 2:
        return False
    return row.line_number - above[-1].next_line_number <= above[-1].line_number - above[-2].next_line_number


def _best_fitting(rows_by_table: Mapping[Table, Iterable[Row]]) -> list[Table]:
    """The tables whose delimiters fit best. If none fits, the first stands for all."""
    scores = {table: _fit(rows) for table, rows in rows_by_table.items()}
    top = max(scores.values())
    best = [table for table, score in scores.items() if score == top]
    return best if top[0] else best[:1]


def _fit(rows: Iterable[Row]) -> tuple[int, int]:
    """Score a delimiter: by the rows that it gives one width, and then by the quotes and commas that it explains."""
    widths: Counter[int] = Counter()
    num_explained = 0
    for row in rows:
        if len(row.fields) > 1:
            widths[len(row.fields)] += 1
            num_explained += "".join(row.lines).count('"') - "".join(row.fields).count('"')
            num_explained += sum(bool(DECIMAL_COMMA_NUMBER.fullmatch(field)) for field in row.fields)
    return max(widths.values(), default=0), num_explained


def _find_columns(first: Row, path: Path, options: ReaderOptions) -> tuple[list[str], Columns]:
    """Return the names of all columns, and those that the job reads. Without a header, names are numbers."""
    if first.error == "too long":
        raise SetupError(f"{first.location} of {path}, its first row, {TOO_LONG}")
    names = first.fields
    if options.no_header:
        names = [str(number) for number in range(1, len(names) + 1)]
        text = "2" if options.text_column == ReaderOptions.text_column else options.text_column
        options = replace(options, text_column=text, id_column=options.id_column or (None if text == "1" else "1"))
    try:
        return names, Columns.find(options, names)
    except ColumnError as error:
        if options.no_header:
            raise SetupError(f"{first.location} of {path}, its first row, {error}") from None
        if any(is_same_name(name, options.text_column) for name in names):
            raise SetupError(f"{first.location} of {path}, its header, {error}") from None
        raise SetupError(_lacks_text_column(first, path, options.text_column)) from None


def _lacks_text_column(first: Row, path: Path, wanted: str) -> str:
    """Word the error with care: naming one of a record's values as the column would lose that record."""
    cause = f"{path} has no column {wanted!r}. {first.location} has {format_names(first.fields)}."
    if any(field.strip().isdecimal() for field in first.fields):
        return f"{cause} That looks like a record, not a header. Add --no-header."
    return f"{cause} If that is a record, add --no-header. If it is the header, name a column with --text-column."


def _check_quotes(row: Row, path: Path) -> None:
    if row.error == "stray quote":
        raise SetupError(
            f"{row.location} of {path} has a field that starts with a quote, and does not end with one. "
            'Put the whole field in quotes, and write "" for each quote inside it. '
            "If quotation marks never enclose fields in this file, add --quoting none."
        )
