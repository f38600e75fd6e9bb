"""--keep-columns copies values beside the tensors, and loses none."""

import datetime
import json
import tracemalloc

import h5py
import pyarrow
import pyarrow.parquet
import pytest
import safetensors

from t5serve.files.arrow import common_type, to_array
from tests.files.running import OUTPUTS, run_job


@pytest.fixture
def run(tiny_bundle, tmp_path):
    def run(source, output_name, *flags):
        return run_job(source, "-o", tmp_path / output_name, "--model", tiny_bundle, "--pooling", "mean", *flags)

    return run


def test_kept_columns_keep_their_types_in_parquet(run, tmp_path):
    day = datetime.date(2024, 5, 1)
    columns = {"label": [None, 3], "day": [day, day], "tags": [[], ["x"]], "text": ["the cat", "a river"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    run(tmp_path / "in.parquet", "out.parquet", "--keep-columns", "label, day,tags,text")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").select(list(columns)).to_pydict() == columns


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_kept_columns_follow_the_input_without_any_encoding(run, tmp_path, encoded_ids, output_name):
    source = tmp_path / "in.jsonl"
    for label in ("cat", "dog"):
        rows = [{"id": "a", "text": "a", "Label": label, "n": 1, "mixed": [1]}, {"id": "b", "text": "b", "mixed": "x"}]
        source.write_text("\n".join(map(json.dumps, rows)))
        assert run(source, output_name, "--keep-columns", "label,n,mixed", "--update").status == 0
    assert encoded_ids() == ["a", "b"]
    assert "has finished before" in run(source, output_name, "--keep-columns", "label,n,mixed").log
    if output_name == "out.parquet":
        found = pyarrow.parquet.read_table(tmp_path / output_name, columns=["label", "n", "mixed"]).to_pydict()
        assert found == {"label": ["dog", None], "n": [1, None], "mixed": ["[1]", "x"]}
    elif output_name == "out.h5":
        with h5py.File(tmp_path / output_name) as file:
            assert [file["a"].attrs[name] for name in ("label", "n", "mixed")] == ["dog", 1, "[1]"]
            assert "label" not in file["b"].attrs
    else:
        with safetensors.safe_open(tmp_path / "out/a.safetensors", "numpy") as file:
            assert [file.metadata()[name] for name in ("label", "n", "mixed")] == ["dog", "1", "[1]"]


def test_nanoseconds_are_kept(run, tmp_path):
    counts = [1000, 1_234_567_891, None]
    types = {"at": pyarrow.timestamp("ns", "UTC"), "time": pyarrow.time64("ns"), "took": pyarrow.duration("ns")}
    columns = {name: pyarrow.array(counts, type) for name, type in types.items()}
    nested = pyarrow.array([[count] for count in counts], pyarrow.list_(pyarrow.timestamp("ns")))
    pyarrow.parquet.write_table(pyarrow.table(columns | {"all": nested, "text": list("abc")}), tmp_path / "in.parquet")
    for output_name in OUTPUTS:
        assert run(tmp_path / "in.parquet", output_name, "--keep-columns", "at,time,took,all").status == 0
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert table.select(list(columns)).equals(pyarrow.table(columns))
    assert table["all"][1].as_py() == '["1970-01-01 00:00:01.234567891"]'
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["2"].attrs["at"] == "1970-01-01 00:00:01.234567891Z"


@pytest.mark.parametrize(
    ("values", "last_two"),
    [
        ([2**62 + 1] * 1024 + [float("nan")], [str(2**62 + 1), "NaN"]),
        ([1] * 1024 + [0.5], [1.0, 0.5]),
        ([{"a": 1}] * 1024 + [{"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        ([1, "a"], ["1", "a"]),
        ([1, 2**64], ["1", str(2**64)]),
        ([{}, {}], ["{}", "{}"]),
    ],
)
def test_a_column_gets_a_type_that_fits_all_its_values(values, last_two):
    assert to_array(values, common_type(lambda: iter(values))).to_pylist()[-2:] == last_two


def test_objects_whose_keys_differ_in_each_row_become_text_in_flat_memory():
    tracemalloc.start()
    column_type = common_type(lambda: ({f"key {number}": number} for number in range(100_000)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert column_type is None and peak < 2 * 2**20
