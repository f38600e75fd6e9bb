"""`t5serve encode`, from its flags to its files."""

import json
import subprocess
import sys
import unicodedata

import h5py
import numpy as np
import pandas
import pytest
import safetensors.torch
import torch

from t5serve.files.encoder import Encoder
from t5serve.files.records import Record
from t5serve.files.writers import single_file
from tests.files.running import (
    OUTPUTS,
    assert_same_output,
    listing,
    read_descriptions,
    read_output,
    read_rejects,
    run_job,
)
from tests.support.reference import assert_close
from tests.support.serving import live, run


def expected_output(model, texts, fields, **options):
    expected = {}
    for id, result in zip(texts, model.encode(texts.values(), **options), strict=True):
        expected[id] = {field: getattr(result, field) for field in fields}
    return expected


@pytest.mark.parametrize("output_name", OUTPUTS)
@pytest.mark.parametrize(
    ("flags", "options", "fields"),
    [
        ("", {}, ["encoding"]),
        ("--pooling max --normalize", {"pooling": "max", "normalize": True}, ["embedding"]),
        ("--pooling mean --keep-encoding", {"pooling": "mean", "keep_encoding": True}, ["embedding", "encoding"]),
        (
            "--output-attentions --layers -1 --heads 2,0 --output-hidden-states --head-mask [[1,0,1],[1,1,0.5]]",
            {
                "output_attentions": True,
                "layers": [-1],
                "heads": [2, 0],
                "output_hidden_states": True,
                "head_mask": [[1, 0, 1], [1, 1, 0.5]],
            },
            ["encoding", "attentions", "hidden_states"],
        ),
        (
            "--pooling mean --output-head-stats --output-attentions --output-position-bias --query-positions -1,0",
            {
                "pooling": "mean",
                "output_head_stats": True,
                "output_attentions": True,
                "output_position_bias": True,
                "query_positions": [-1, 0],
            },
            ["embedding", "head_entropy", "head_distance", "head_buckets", "attentions", "position_bias"],
        ),
        ("--window 6 --overlap 1", {"window": 6, "overlap": 1}, ["embedding", "window_embeddings", "window_offsets"]),
        (
            "--pooling mean --output-hidden-states --pool-hidden-states --output-head-outputs --output-ffn --layers 1",
            {
                "pooling": "mean",
                "output_hidden_states": True,
                "pool_hidden_states": True,
                "output_head_outputs": True,
                "output_ffn": True,
                "layers": [1],
            },
            ["embedding", "layer_embeddings", "head_outputs", "ffn_activations"],
        ),
        (
            "--bias-override [[[1,0,2],[0,0,0],[3,0,0]],[[0,0,0],[1,2,3],[0,0,0]]]",
            {"bias_override": [[[1, 0, 2], [0, 0, 0], [3, 0, 0]], [[0, 0, 0], [1, 2, 3], [0, 0, 0]]]},
            ["encoding"],
        ),
        ("--bias-scale 0.5", {"bias_scale": 0.5}, ["encoding"]),
        (
            "--pad-to 12 --padding masked --truncate --prompt cat",
            {"pad_to": 12, "padding": "masked", "truncate": True, "prompt": "cat"},
            ["encoding", "attention_mask"],
        ),
    ],
)
def test_the_output_holds_what_the_model_gives(
    model, tiny_bundle, write_jsonl, texts, tmp_path, monkeypatch, output_name, flags, options, fields
):
    monkeypatch.setattr(single_file, "BATCH_BYTES", 6000)
    arguments = [write_jsonl(texts.items()), "-o", tmp_path / output_name, "--model", tiny_bundle, *flags.split()]
    ran = run_job(*arguments)
    assert ran.status == 0, ran.log
    assert "has finished before" in run_job(*arguments).log  # it has read every tensor back, and checked it
    assert_same_output(tmp_path / output_name, expected_output(model, texts, fields, **options))
    assert listing(tmp_path) == {"input.jsonl", output_name, f"{output_name}.job.json"}


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_the_output_says_what_it_is(model, tiny_bundle, write_jsonl, texts, tmp_path, output_name):
    run_job(write_jsonl(texts.items()), "-o", tmp_path / output_name, "--model", tiny_bundle, "--pooling", "max")
    [description] = read_descriptions(tmp_path / output_name)
    assert description["model"] == "tiny, fp32"
    assert description["fingerprint"] == model.info()["bundle_fingerprint"]
    assert description["options"] == {"pooling": "max", "max_length": 2048, "truncate": False}


def test_equal_texts_in_a_chunk_are_encoded_once_and_count_their_pads(model, monkeypatch):
    encoder = Encoder(model, {"pad_to": 12, "padding": "masked"})
    given = []
    iter_encode = model.iter_encode

    def watched(texts, **options):
        given.extend(texts)
        return iter_encode(texts, **options)

    monkeypatch.setattr(model, "iter_encode", watched)
    texts = ["the cat", "a " * 20, "rain", "the cat", "a " * 20]
    result = encoder.encode_chunk({line: Record("", text, f"Line {line}") for line, text in enumerate(texts, 1)})
    assert sorted(given) == sorted(set(texts))
    assert [reject.reason[:6] for reject in result.rejects.values()] == ["Line 2", "Line 5"]
    for record, output in result.encoded:
        assert output.num_tokens == 12
        assert_close(output.tensors["encoding"], next(iter_encode(record.text, pad_to=12, padding="masked")).encoding)
    assert len(result.encoded) == 3


def test_the_command_reports_progress_and_counts_and_exits_with_3(model, tiny_bundle, tmp_path):
    (tmp_path / "in.txt").write_text(f"the cat\n\n{'river ' * 50}\n")
    options = ["--model", tiny_bundle, "--max-length", 20, "--pooling", "mean"]
    strict = run("encode", "in.txt", *options, "-o", "strict.parquet", cwd=tmp_path)
    assert (strict.returncode, strict.stdout) == (3, "")
    assert "2 of 2 records" in strict.stderr and "tokens/s), 0:00:00 left" in strict.stderr
    assert "1 written, 0 cut, 1 rejected" in strict.stderr.splitlines()[-1]
    [reject] = read_rejects(tmp_path / "strict.parquet")
    num_tokens = len(model.encode("river " * 50)[0].tokens)
    assert reject["id"] == "3"
    assert reject["reason"].startswith(f"Line 3 has {num_tokens} tokens, and the limit is 20. Add --truncate, ")
    assert "raise --max-length" in reject["reason"]

    cutting = run_job(tmp_path / "in.txt", *options, "-o", tmp_path / "cut.parquet", "--truncate")
    assert cutting.status == 0
    assert "2 written, 1 cut, 0 rejected" in cutting.log
    table = pandas.read_parquet(tmp_path / "cut.parquet")
    assert list(table.columns) == ["id", "truncated", "unknown_tokens", "embedding"]
    assert list(table.truncated) == [False, True]


def test_a_server_gives_the_same_output_and_rejects(model, tiny_bundle, write_jsonl, texts, tmp_path):
    source = write_jsonl([("long", "a " * 300), *texts.items(), ("half", "rain \ud83d")])
    with live(tiny_bundle, "--max-inputs", 5, "--max-length", 200, "--api-key", "key") as server:
        ran = run_job(source, "-o", tmp_path / "out.h5", "--url", server.url, "--api-key", "key")
        assert "needs an API key" in run_job(source, "-o", tmp_path / "other.h5", "--url", server.url).log
    assert ran.status == 3
    assert_same_output(tmp_path / "out.h5", expected_output(model, texts, ["encoding"]))
    long, half = read_rejects(tmp_path / "out.h5")
    assert long["id"] == "long" and "the limit is 200" in long["reason"]
    assert half["id"] == "half" and half["reason"].startswith("Line 42 holds half of a surrogate pair")


def test_16_bit_types_are_stored_as_such(model, tiny_bundle, write_jsonl, tmp_path):
    source = write_jsonl([("a", "the cat")])
    for output_name, dtype in [("out", "bfloat16"), ("out.h5", "float16"), ("out.parquet", "float16")]:
        run_job(source, "-o", tmp_path / output_name, "--model", tiny_bundle, "--dtype", dtype, "--pooling", "mean")
    exact = model.encode("the cat", pooling="mean")[0].embedding
    stored = safetensors.torch.load_file(tmp_path / "out/a.safetensors")["embedding"]
    assert stored.dtype == torch.bfloat16 and torch.equal(stored, torch.from_numpy(exact).bfloat16())
    for half in (read_output(tmp_path / "out.h5")["a"], pandas.read_parquet(tmp_path / "out.parquet").iloc[0]):
        assert half["embedding"].dtype == np.float16
        assert_close(half["embedding"], exact.astype(np.float16), 0)


@pytest.mark.parametrize("output_name", ["out.h5", "out"])
def test_any_id_is_kept_exactly_and_leads_nowhere_else(model, tiny_bundle, write_jsonl, texts, tmp_path, output_name):
    outside = tmp_path / "escaped"
    ids = ["a/b", "a_b", "a", "a.safetensors/c", "../escaped", "../../escaped", str(outside), ".", "..", "x//y", "z/"]
    ids += ["back\\slash", "new\nline", "日本", "007", "7"]
    records = dict(zip(ids, texts.values(), strict=False))
    output = tmp_path / "deep" / output_name
    ran = run_job(write_jsonl([*records.items(), ("a/b", "again")]), "-o", output, "--model", tiny_bundle)
    assert ran.status == 3
    assert_same_output(output, expected_output(model, records, ["encoding"]))
    [reject] = read_rejects(output)
    assert reject["id"] == "a/b" and reject["reason"].startswith("Line 17 has a duplicate id")
    assert listing(tmp_path) == {"input.jsonl", "deep"}
    assert listing(output.parent) == {output_name, f"{output_name}.job.json", f"{output_name}.rejects.jsonl"}
    if output_name == "out":
        assert (output / "a/b.safetensors").exists()
    else:
        with h5py.File(output) as file:
            assert file["a%2Fb"].attrs["id"] == file["a%2Fb"].attrs["original_id"] == "a/b"


def test_ids_that_differ_in_case_get_two_files_where_case_is_ignored(
    model, tiny_bundle, write_jsonl, tmp_path, monkeypatch
):
    records = {"Cat": "the cat", "cat": "a river", "caf\u00e9": "rain", "cafe\u0301": "winter"}
    source = write_jsonl([*records.items(), ("cat", "again")])
    run_job(source, "-o", tmp_path / "plain", "--model", tiny_bundle)
    assert listing(tmp_path / "plain") == {f"{id}.safetensors" for id in records}

    monkeypatch.setattr("t5serve.files.writers.folder.ignores_case", lambda folder: True)
    assert run_job(source, "-o", tmp_path / "out", "--model", tiny_bundle).status == 3
    assert len({unicodedata.normalize("NFC", name).lower() for name in listing(tmp_path / "out")}) == 4
    assert_same_output(tmp_path / "out", expected_output(model, records, ["encoding"]))
    assert "duplicate id" in read_rejects(tmp_path / "out")[0]["reason"]

    del records["Cat"]
    run_job(write_jsonl(records.items()), "-o", tmp_path / "out", "--model", tiny_bundle, "--update")
    assert "cat.safetensors" in listing(tmp_path / "out")
    assert_same_output(tmp_path / "out", expected_output(model, records, ["encoding"]))


def test_parquet_keeps_duplicate_ids_and_a_folder_rejects_a_long_one(tiny_bundle, write_jsonl, tmp_path):
    source = write_jsonl([("é" * 130, "a"), ("b", "a"), ("b", "cat")])
    assert run_job(source, "-o", tmp_path / "out.parquet", "--model", tiny_bundle).status == 0
    assert list(pandas.read_parquet(tmp_path / "out.parquet").id) == ["é" * 130, "b", "b"]
    run_job(source, "-o", tmp_path / "out", "--model", tiny_bundle)
    assert "too long for a file's name" in read_rejects(tmp_path / "out")[0]["reason"]


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_an_output_with_every_record_rejected_is_empty(tiny_bundle, write_jsonl, tmp_path, output_name):
    ran = run_job(
        write_jsonl([("a", "cat " * 9)]), "-o", tmp_path / output_name, "--model", tiny_bundle, "--max-length", 3
    )
    assert (ran.status, read_output(tmp_path / output_name)) == (3, {})


def test_many_unknown_tokens_bring_one_early_warning(tiny_bundle, write_jsonl, texts, tmp_path):
    chinese = run_job(write_jsonl(enumerate(["今天下雨"] * 100)), "-o", tmp_path / "a", "--model", tiny_bundle)
    assert chinese.log.startswith("Warning: 33% of the tokens in the last 8 records are <unk>")
    assert chinese.log.count("Warning") == 1
    assert "Warning" not in run_job(write_jsonl(texts.items()), "-o", tmp_path / "b", "--model", tiny_bundle).log


def test_max_length_may_exceed_a_servers_default(tiny_bundle, write_jsonl, tmp_path):
    source = write_jsonl([("a", "a " * 3000)])
    run_job(source, "-o", tmp_path / "out", "--model", tiny_bundle, "--max-length", 2100, "--truncate")
    assert len(read_output(tmp_path / "out")["a"]["encoding"]) == 2100


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("out.h5", "--normalize", "Error: --normalize applies to pooled vectors. Add --pooling model"),
        ("out.h5", "--query-positions 0", "Add --output-attentions"),
        ("out.h5", "--pad-to 8", "Error: Give both --pad-to and --padding"),
        ("out.h5", "--prompt-name window", "Error: --prompt-name: This model has no prompt named 'window'"),
        ("out.h5", "--layers 9 --output-qkv", "Error: --layers has the index 9"),
        ("out.h5", "--layers first", "Invalid value for '--layers'"),
        ("out.h5", "--head-mask [[[1]]]", "which all records share"),
        ("out.h5", "--dtype bfloat16", "cannot hold bfloat16"),
        ("out.h5", "--url 127.0.0.1:1", "--model does not go with --url"),
        ("out.h5", "--threads 0", "--threads cannot be '0'"),
        ("out.h5", "--update --overwrite", "Give one of the two"),
        ("out.h5", "--encoding rot13", "'rot13' is not an encoding"),
        ("out.h5", "--keep-columns embedding", "the output uses that name itself"),
        ("out.h5", "--keep-columns label", "has the column 'label'"),
        ("out.h5", "--pooling sum", "--pooling cannot be 'sum'"),
        ("out.h5", "--delimiter ab", "'ab' cannot separate fields"),
        ("out.h5", "--no-header", "--no-header does not apply"),
        ("out.npy", "", "--output cannot be a .npy file"),
    ],
)
def test_a_bad_option_stops_the_job_and_leaves_nothing(tiny_bundle, write_jsonl, tmp_path, output, flags, message):
    ran = run_job(write_jsonl([("a", "cat")]), "-o", tmp_path / output, "--model", tiny_bundle, *flags.split())
    assert ran.status in (1, 2) and message in ran.log
    assert [path.name for path in tmp_path.iterdir()] == ["input.jsonl"]


def test_help_loads_no_heavy_library():
    code = "import json, sys, t5serve.files.command; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"pyarrow", "h5py", "Bio", "onnxruntime", "numpy", "httpx", "ray"} & set(loaded)
