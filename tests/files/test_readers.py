"""Files as people save them give the records that clean ones give."""

import gzip
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from t5serve.errors import SetupError
from t5serve.files.input import InputFile
from t5serve.files.readers.options import ReaderOptions
from t5serve.files.records import MAX_RECORD_LENGTH, Record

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
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line break": lambda text: text.rstrip("\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    """Each record's id and text, and each reject's id and reason."""

    def read(name, content=None, **flags):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        items = InputFile.named(path, ReaderOptions(**flags)).items()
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
        'sep=;\nid;text\n007;"Rain, then sun; café"\na/b;"She said ""no"".\nTwice."\n',
        'sep=|\nid|text\n007|Rain, then sun; café\na/b|"She said ""no"".\nTwice."\n',
        CSV.replace("id,", "id, ").replace(',"', ', "'),
        "Weather; all of it,\n,\n" + CSV,
        'Exported,2024\n"Low Tide" and others\n' + CSV,
        "Weather, all of it\n" + CSV,
        "Exported,2024\nSource,a diary\n\n" + CSV,
    ],
)
def test_tables_from_spreadsheets(read, content):
    assert read("a.csv", content) == TABLE


def test_the_header_tells_the_delimiter_whatever_the_suffix(read):
    assert read("a.tsv", CSV) == TABLE
    assert read("a.csv", CLEAN_FILES["a.tsv"][0]) == TABLE
    assert read("a.tsv", "text\nRain, sun\n") == [("1", "Rain, sun")]


def test_columns_are_chosen_and_records_are_numbered_without_an_id(read):
    assert read("a.csv", "key,body,Body\nk,lower,upper\n", text_column="Body", id_column="key") == [("k", "upper")]
    assert read("a.csv", 'text\nRain, sun\n\n"a\nb"\n') == [("1", "Rain, sun"), ("2", "a\nb")]
    assert read("a.jsonl", '\n{"Text": "a"}\n{"Text": "b"}') == [("1", "a"), ("2", "b")]
    assert read("a.csv", f"text\n{'a' * 200_000}") == [("1", "a" * 200_000)]


def test_an_encoding_is_named_unless_the_file_has_a_mark(read):
    with pytest.raises(SetupError, match=r"Line 2 of .* is not UTF-8.*--encoding windows-1252"):
        read("a.csv", CSV.encode("cp1252"))
    assert read("a.csv", encoding="windows-1252") == TABLE
    assert read("a.csv", CSV.encode("utf-8-sig"), encoding="windows-1252") == TABLE
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le"):
        assert read("a.txt", "一天下雨\n".encode(encoding), encoding=encoding) == [("1", "一天下雨")]
    assert read("a.csv", CSV.encode("utf-16-be"), encoding="utf-16") == TABLE


def test_the_delimiter_is_the_one_that_fits_and_two_that_fit_need_the_flag(read):
    assert read("a.csv", '1,"It rained; we stayed in"\n', no_header=True) == [("1", "It rained; we stayed in")]
    assert read("a.csv", '1;"It rained, we stayed in"\n', no_header=True) == [("1", "It rained, we stayed in")]
    assert read("a.csv", "1;Rain;1,5\n", no_header=True) == [("1", "Rain")]
    assert read("a.csv", "1;a, b\n" * 40 + "2;c\n", no_header=True)[0] == ("1", "a, b")
    with pytest.raises(SetupError, match=r"could be separated by ';' or ','. Name the one with --delimiter"):
        read("a.csv", "1,It rained; we stayed in\n", no_header=True)
    assert read("a.csv", no_header=True, delimiter=",") == [("1", "It rained; we stayed in")]
    assert read("a.tsv", "id|text\n1|a, b\n", delimiter="|") == [("1", "a, b")]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_a_table_with_no_header(read, name):
    delimiter = "\t" if name == "a.tsv" else ";"
    content = "501|when, if ever|x\n502|text|y\n".replace("|", delimiter)
    with pytest.raises(SetupError, match="Add --no-header"):
        read(name, content)
    assert read(name, no_header=True) == [("501", "when, if ever"), ("502", "text")]
    assert read(name, no_header=True, id_column="3", text_column="1") == [("x", "501"), ("y", "502")]
    assert read(name, no_header=True, text_column="1") == [("1", "501"), ("2", "502")]
    assert read(name, f'"501"{delimiter}"when"', no_header=True) == [("501", "when")]


@pytest.mark.parametrize(
    ("written", "texts"),
    [
        (['"Low Tide" is a song.', "b"], None),
        (['"Low Tide', 'a 12" single', '"Hello"'], None),
        (['"Low Tide', "never closed"], None),
        (['"She said ""no"""', '"Hello"'], ['She said "no"', "Hello"]),
        (['"a\tb"', '"c\nd"'], ["a\tb", "c\nd"]),
        (['"Rain, then sun"', "b"], ["Rain, then sun", "b"]),
    ],
)
def test_a_tsv_file_shows_what_its_quotation_marks_mean(read, written, texts):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(written))
    assert [text for _, text in read("a.tsv", content)] == (texts or written)


@pytest.mark.parametrize(
    ("written", "as_csv"),
    [
        (['"Low Tide', "a song", 'on a 12"'], ["Low Tide\n1\ta song\n2\ton a 12"]),
        (['"Hello"', "b"], ["Hello", "b"]),
        (['"a ""b"""', '12" long'], ['a "b"', '12" long']),
    ],
)
def test_quotation_marks_that_can_be_read_in_two_ways_need_the_flag(read, written, as_csv):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(written))
    with pytest.raises(SetupError, match=r"Line 2 of .* --quoting csv .* --quoting none"):
        read("a.tsv", content)
    assert [text for _, text in read("a.tsv", quoting="none")] == written
    assert [text for _, text in read("a.tsv", quoting="csv")] == as_csv


def test_ids_may_be_in_underscore_id_and_row_numbers_are_pointed_out(read, capsys):
    assert read("a.jsonl", '{"_id": "MED-10", "title": "t", "text": "a"}') == [("MED-10", "a")]
    assert read("a.csv", "text\na\n") == [("1", "a")]
    assert capsys.readouterr().err == ""
    for name, content in [("a.csv", "docno,text\nx,a\ny,b"), ("a.jsonl", '{"docno": 5, "text": "a"}\n' * 2)]:
        assert [id for id, _ in read(name, content)] == ["1", "2"]
        [line] = capsys.readouterr().err.splitlines()
        assert "row numbers" in line and "['docno'], add --id-column" in line


def test_parquet_with_plain_bytes_and_a_missing_number(read, tmp_path):
    table = pyarrow.table({"id": [1.5, float("nan"), 3.5], "text": ["café".encode(), b"b", "café".encode("cp1252")]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read("a.parquet") == [
        ("1.5", "café"),
        (None, "Row 2 has no usable id: it is nan."),
        ("3.5", "Row 3 has a text that is not UTF-8. Name its --encoding."),
    ]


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
        read("a.parquet", text_column="body")


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "a,b,c,d,e,caption\n"), ("a.jsonl", '{"a": 1, "b": 1, "c": 1, "d": 1, "e": 1, "caption": "x"}')],
    ids=["csv", "jsonl"],
)
def test_a_missing_columns_message_shows_the_one_to_choose(read, name, content):
    with pytest.raises(SetupError, match=r"'e', 'caption'\]"):
        read(name, content)


def test_sequences_may_be_wrapped_in_lower_case_and_end_in_a_stop(read):
    assert read("a.faa", "; a comment\n\n>sp|P1|A a protein\nmkt \nAY\tu*\n\n> b/2\nA C D\n*\n") == [
        ("sp|P1|A", "mktAYu"),
        ("b/2", "ACD"),
    ]
    assert read("a.pro", "Made by hand, in 2024\n# one\n>sp|P1|A\n#two\nMKT\n;three\nAYU\n!four\n>b/2\nACD") == PROTEINS


def test_nucleotides_are_refused_unless_they_are_said_to_be_protein(read):
    gene = "ACGGTUNACT" * 6
    with pytest.raises(SetupError, match=r"a.fna looks like DNA or RNA.*--alphabet protein"):
        read("a.fna", ">a\nacgtacgt\n>b\nGGAU\n")
    assert read("a.fna", alphabet="protein") == [("a", "acgtacgt"), ("b", "GGAU")]
    protein, peptide, (_, reason) = read("a.fa", f">a\n{'MKLVE' * 9}\n>b\nGATTACA\n>c\n{gene}\n")
    assert (protein, peptide) == (("a", "MKLVE" * 9), ("b", "GATTACA"))
    assert reason.startswith("The sequence at line 5 looks like DNA")


def test_a_folder_of_captions(read, tmp_path, capsys):
    files = {
        "b.v2.txt": "\ufeffa dog\r\nrunning\r\n".encode(),
        "a/cat.TXT": b"a cat\n",
        "empty.txt": b"",
        "latin.txt": "café".encode("latin-1"),
        "a/dog.caption": b"a dog",
        "empty.caption": b"second choice",
        "notes.json": b"{}",
        "cat.png": b"\x89PNG",
        "._b.txt": b"\x00\x05",
        ".ipynb_checkpoints/b.txt": b"old",
    }
    for name, content in files.items():
        (tmp_path / "captions" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "captions" / name).write_bytes(content)
    *good, (bad_id, reason) = read("captions")
    assert good == [("a/cat", "a cat"), ("a/dog", "a dog"), ("b.v2", "a dog\nrunning"), ("empty", "")]
    assert bad_id == "latin" and "latin.txt is not UTF-8" in reason
    assert "are skipped: 1 .caption, 1 .json." in capsys.readouterr().err


def test_links_and_pipes_in_a_folder_neither_hang_nor_repeat_records(read, tmp_path):
    for name in ("captions/a/cat.txt", "elsewhere/deep/dog.txt", "blob"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {
        "0-same": "a",
        "a/loop": "..",
        "above": "..",
        "b": "../elsewhere/deep",
        "c": "../elsewhere",
        "d": "../elsewhere",
        "gone.txt": "nowhere",
        "linked.txt": "../blob",
        "self.txt": "self.txt",
        "zero.txt": "/dev/zero",
    }
    for name, target in links.items():
        (tmp_path / "captions" / name).symlink_to(target)
    os.mkfifo(tmp_path / "captions/pipe.txt")
    found = read("captions")
    assert [id for id, _ in found] == ["a/cat", "b/dog", "gone", "linked", "pipe", "self", "zero"]
    assert [id for id, text in found if "a broken link, a pipe or a device" not in text] == ["a/cat", "b/dog", "linked"]


def test_a_link_is_read_by_its_own_name_and_a_pipe_is_refused(read, tmp_path):
    for link, target in [("train.csv", "0a1b2c"), ("test.csv", "other.txt"), ("latest", "b.csv")]:
        (tmp_path / target).write_text(CSV)
        (tmp_path / link).symlink_to(target)
        assert read(link) == TABLE
    os.mkfifo(tmp_path / "pipe.txt")
    with pytest.raises(SetupError, match="is not a file or a folder"):
        read("pipe.txt")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.txt", "a\n{}\nb\n"),
        ("a.jsonl", '{{"text": "a"}}\n{{"text": "{}"}}\n{{"text": "b"}}\n'),
        ("a.csv", 'id,text\n1,a\n2,"{}"\n3,b\n'),
        ("a.tsv", 'id\ttext\n1\ta\n2\t"one\n{}\ntwo"\n3\tb\n'),
        ("a.fa", ">1\na\n>2\n{}\n>3\nb\n"),
    ],
)
def test_a_huge_record_is_rejected_and_never_held_whole(read, tmp_path, name, layout):
    peaks = []
    for length in (3 * MAX_RECORD_LENGTH, 6 * MAX_RECORD_LENGTH):
        (tmp_path / name).write_text(layout.format("x" * length))
        tracemalloc.start()
        first, (_, reason), last = read(name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (first, last) == (("1", "a"), ("3", "b"))
        assert "has more than 4,000,000 characters" in reason
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("name", "content", "id", "reason"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,rain, sun\n', None, "Line 4 has 3 fields, and the header has 2."),
        ("a.csv", "id,text\n1,a\n ,b\n", None, "Line 3 has no usable id"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', None, "Line 2 is not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"id": "x", "body": "b"}', "x", "Line 2 has no column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "2", "Line 2 has ['b'] for its text"),
        ("a.jsonl", '{"text": "a"}\n{"id": "\\ud83d", "text": "b"}', "\ud83d", "Line 2 has the id '\\ud83d'"),
        ("a.jsonl", '{"id": 2, "text": "a"}\n{"text": "b"}', None, "Line 2 has no id, though earlier lines have"),
        ("a.jsonl", '{"id": 1, "text": "a"}\n{"id": NaN, "text": "b"}', None, "Line 2 has no usable id: it is nan"),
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
        ("a.csv", CSV.encode("utf-16")[:-1], "is not utf-16"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "Line 3 of .* starts with a quote"),
        ("a.csv", "1,Rain\n2,Sun\n", r"no column 'text'. Line 1 has \['1', 'Rain'\]. .* Add --no-header.$"),
        ("a.csv", "q1,Rain\nq2,text\nq3,Sun\n", "If that is a record, add --no-header. .* --text-column"),
        ("a.csv", "key,body\n1,Rain\nid,text\n2,Sun\n", r"no column 'text'. Line 1 has \['key', 'body'\]"),
        ("a.csv", "key,body\n\n1,Rain\n\nid,text\n\n2,Sun\n", "no column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"id": 1, "text": "b"}', "Line 2 of .* has an id, and line 1 has none"),
        ("a.csv", "Text,TEXT\na,b\n", "several columns that could be 'text'"),
        ("a.jsonl", '{"body": "a"}\n', "no usable record. Line 1 has no column 'text'.*--text-column"),
        ("a.fasta", "MKT\n>a\nMKT\n", "Line 1 of .* comes before any header"),
        ("a.txt", "\n", "has no records"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "not a whole gzip file"),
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
        read("a.csv", CSV, id_column="key")
    with pytest.raises(SetupError, match="--text-column does not apply"):
        read("a.txt", "a", text_column="body")


def test_an_input_that_changes_while_it_is_read_is_noticed(tmp_path):
    (tmp_path / "a.txt").write_text("a\n")
    items = InputFile(tmp_path / "a.txt", ReaderOptions()).items()
    next(items)
    os.utime(tmp_path / "a.txt", (0, 0))
    with pytest.raises(SetupError, match="changed while it was read"):
        list(items)
