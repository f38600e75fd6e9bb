"""Files as people save them give the records that clean ones give."""

import gzip

import pyarrow
import pyarrow.parquet
import pytest

from t5serve.errors import SetupError
from t5serve.files.input import Input
from t5serve.files.readers.tables import Columns
from t5serve.files.records import Record

TABLE = [("007", "Rain, then sun; café"), ("a/b", 'She said "no".\nTwice.')]
CSV = 'id,text\n007,"Rain, then sun; café"\na/b,"She said ""no"".\nTwice."\n'
PROTEINS = [("sp|P1|A", "MKTAYU"), ("b/2", "ACD")]
CLEAN_FILES = {
    "a.txt": ("one\n\n \n two \n", [("1", "one"), ("4", " two ")]),
    "a.csv": (CSV, TABLE),
    "a.tsv": ('id\ttext\n007\tRain, then sun; café\na/b\t"She said ""no"".\nTwice."\n', TABLE),
    "a.jsonl": ('{"id": "007", "text": "a\u2028b"}\n\n{"id": 8, "text": ""}\n', [("007", "a\u2028b"), ("8", "")]),
    "a.fasta": (">sp|P1|A a protein\nMKTAYU\n>b/2\nACD\n", PROTEINS),
}
WAYS_TO_SAVE = {
    "clean": lambda text: text.encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line break": lambda text: text.rstrip("\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    """Each record's id and text, and each reject's id and reason."""

    def read(name, content=None, **columns):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = Input(path, Columns(**columns))
        items = source.read(source.survey().checksum)
        return [(item.id, item.text if isinstance(item, Record) else item.reason) for item in items]

    return read


@pytest.mark.parametrize("name", CLEAN_FILES)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_each_kind_saved_in_each_way(read, name, way):
    text, expected = CLEAN_FILES[name]
    content = WAYS_TO_SAVE[way](text)
    assert read(name, content) == expected
    assert read(f"{name.upper()}.gz", gzip.compress(content)) == expected


@pytest.mark.parametrize(
    "content",
    [
        'id;text\n007;"Rain, then sun; café"\na/b;"She said ""no"".\nTwice."\n',
        '"ID";"Text";"price, net, in €"\n007;"Rain, then sun; café";1,5\n;;\na/b;"She said ""no"".\nTwice.";2\n',
        "\n" + CSV.replace("id,text", "Id, Text ").replace("\na/b", "\n\n,\na/b"),
        CSV.replace('"\n', '",\n'),
    ],
)
def test_tables_from_spreadsheets(read, content):
    assert read("a.csv", content) == TABLE


def test_columns_are_chosen_and_records_are_numbered_without_an_id(read):
    assert read("a.csv", "key,body,Body\nk,lower,upper\n", text="Body", id="key") == [("k", "upper")]
    assert read("a.csv", 'text\nRain, sun\n\n"a\nb"\n') == [("1", "Rain, sun"), ("2", "a\nb")]
    assert read("a.jsonl", '\n{"Text": "a"}\n{"Text": "b"}') == [("1", "a"), ("2", "b")]
    assert read("a.csv", f"text\n{'a' * 200_000}") == [("1", "a" * 200_000)]


def test_parquet(read, tmp_path):
    table = pyarrow.table({"ID": [7, 8, None], "text": ["a", None, "c"], "other": [b"", b"", b""]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    expected = [
        ("7", "a"),
        ("8", "Row 2 has None for its text, which must be a string."),
        (None, "Row 3 has no usable id: it is None."),
    ]
    assert read("a.parquet") == expected
    assert read("a.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes())) == expected
    with pytest.raises(SetupError, match=r"no column 'body'. It has \['ID', 'text', 'other'\]"):
        read("a.parquet", text="body")


def test_sequences_may_be_wrapped_in_lower_case_and_end_in_a_stop(read):
    assert read("a.faa", "; a comment\n\n>sp|P1|A a protein\nmkt \nAY\tu*\n\n> b/2\nA C D\n*\n") == PROTEINS


def test_a_folder_of_captions(read, tmp_path):
    files = {
        "b.v2.txt": "\ufeffa dog\r\nrunning\r\n".encode(),
        "a/cat.TXT": b"a cat\n",
        "empty.txt": b"",
        "latin.txt": "café".encode("latin-1"),
        "cat.png": b"\x89PNG",
        "._b.txt": b"\x00\x05",
        ".ipynb_checkpoints/b.txt": b"old",
    }
    for name, content in files.items():
        (tmp_path / "captions" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "captions" / name).write_bytes(content)
    *good, (bad_id, reason) = read("captions")
    assert good == [("a/cat", "a cat"), ("b.v2", "a dog\nrunning"), ("empty", "")]
    assert bad_id == "latin" and "latin.txt is not UTF-8" in reason


@pytest.mark.parametrize(
    ("name", "content", "id", "reason"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,rain, sun\n', None, "Line 4 has 3 fields, and the header has 2."),
        ("a.csv", "id,text\n1,a\n ,b\n", None, "Line 3 has no usable id"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', None, "Line 2 is not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"id": "x", "body": "b"}', "x", "Line 2 has no column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "2", "Line 2 has ['b'] for its text"),
        ("a.jsonl", '{"text": "a"}\n{"id": "\\ud83d", "text": "b"}', "\ud83d", "Line 2 has the id '\\ud83d'"),
        ("a.fa", ">a\nMK\nT\n>b\nMK-T\n", "b", "The sequence at line 4 has '-' at position 3"),
        ("a.fa", ">a\nMK\n>b\nMK*T\n", "b", "The sequence at line 3 has '*' at position 3"),
        ("a.fa", ">a\nMK\n>b\n", "b", "The sequence at line 3 has no residues"),
        ("a.fa", ">a\nMK\n>\nMK\n", None, "The sequence at line 3 has no name"),
    ],
)
def test_a_malformed_record_is_rejected_by_its_line(read, name, content, id, reason):
    _, rejected = read(name, content)
    assert rejected[0] == id
    assert rejected[1].startswith(reason)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\nb\ncafé\n".encode("cp1252"), "Line 3 of .*a.txt is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "Line 1 of .* is not UTF-8"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "Line 3 of .* starts with a quote"),
        ("a.csv", "1,Rain\n2,Sun\n", r"Line 1 of .*, its header, has no column 'text'. It has \['1', 'Rain'\]"),
        ("a.csv", "Text,TEXT\na,b\n", "several columns that could be 'text'"),
        ("a.jsonl", '{"body": "a"}\n', "no usable record. Line 1 has no column 'text'.*--text-column"),
        ("a.fasta", "MKT\n>a\nMKT\n", "Line 1 of .* comes before any header"),
        ("a.txt", "\n", "has no records"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "not a whole gzip file"),
        ("a.txt.gz", "plain", "not a whole gzip file"),
        ("a.parquet", "plain", "cannot be read as Parquet"),
        ("a.docx", "plain", r"must end in \.txt, \.jsonl"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(read, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(name, content)


def test_a_named_column_must_be_there(read):
    with pytest.raises(SetupError, match=r"no column 'key'.*--id-column"):
        read("a.csv", CSV, id="key")
    with pytest.raises(SetupError, match="has no columns"):
        read("a.txt", "a", text="body")


def test_an_input_that_changes_between_its_two_readings_is_noticed(tmp_path):
    source = Input(tmp_path / "a.txt", Columns())
    source.path.write_text("a\n")
    checksum = source.survey().checksum
    source.path.write_text("b\n")
    with pytest.raises(SetupError, match="changed while it was read"):
        list(source.read(checksum))
