"""Only the records that have no result are encoded: after a change to the input, a missing file, or a reject."""

import numpy as np
import pytest

from t5serve.engine.engine import Engine
from t5serve.engine.outputs.tensors import Tensors
from t5serve.files.encoder import Encoder
from tests.files.mishaps import live_through_mishaps
from tests.files.running import OUTPUTS, assert_same_output, read_descriptions, read_output, read_rejects, run_job
from tests.support.sockets import threaded


@pytest.fixture
def run(tiny_bundle, tmp_path):
    def run(source, output_name, *flags):
        return run_job(source, "-o", tmp_path / output_name, "--model", tiny_bundle, "--pooling", "mean", *flags)

    return run


def embeddings(model, texts, **options):
    results = model.encode(list(texts.values()), pooling="mean", **options)
    return {id: {"embedding": result.embedding} for id, result in zip(texts, results, strict=True)}


@pytest.mark.parametrize("output_name", OUTPUTS)
@pytest.mark.parametrize(
    ("seed", "num_rounds"), [(6, 5), *(pytest.param(seed, 10, marks=pytest.mark.slow) for seed in range(6))]
)
def test_any_mix_of_kills_edits_and_changes_loses_nothing(tiny_bundle, tmp_path, output_name, seed, num_rounds):
    num_stops = live_through_mishaps(tmp_path, output_name, ["--model", tiny_bundle], seed, num_rounds)
    assert num_stops


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_an_update_encodes_what_is_new_and_drops_what_is_gone(
    model, run, write_jsonl, texts, tmp_path, encoded_ids, output_name
):
    run(write_jsonl(texts.items()), output_name)
    before = read_output(tmp_path / output_name)
    changed = dict(reversed(texts.items())) | {"007": "a changed text", "new": "a new text", "copy": texts["014"]}
    changed["renamed"] = changed.pop("021")
    del changed["028"]
    source = write_jsonl(changed.items())
    assert "add --update" in run(source, output_name).log
    assert_same_output(tmp_path / output_name, before)

    encoded_ids()
    ran = run(source, output_name, "--update")
    assert ran.status == 0 and "Keeping the results of 39 of 41 records" in ran.log, ran.log
    assert encoded_ids() == ["007", "new"]
    assert_same_output(tmp_path / output_name, embeddings(model, changed))
    assert np.array_equal(read_output(tmp_path / output_name)["035"]["embedding"], before["035"]["embedding"])
    assert "has finished before" in run(source, output_name).log


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_a_line_added_at_the_top_renumbers_the_others_without_encoding_them(
    model, run, tmp_path, encoded_ids, output_name
):
    (tmp_path / "in.txt").write_text("the cat\na river\n")
    run(tmp_path / "in.txt", output_name)
    (tmp_path / "in.txt").write_text("winter\nthe cat\na river\n")
    run(tmp_path / "in.txt", output_name, "--update")
    assert encoded_ids() == ["1", "2", "1"]
    assert_same_output(tmp_path / output_name, embeddings(model, {"1": "winter", "2": "the cat", "3": "a river"}))


def test_an_input_that_is_rewritten_during_the_job_does_not_reach_the_output(
    model, run, write_jsonl, texts, tmp_path, monkeypatch
):
    encode = Encoder.encode_chunk

    def rewrite_and_encode(self, chunk):
        write_jsonl((id, "another text " * 999) for id in texts)
        return encode(self, chunk)

    monkeypatch.setattr(Encoder, "encode_chunk", rewrite_and_encode)
    assert run(write_jsonl(texts.items()), "out.h5").status == 0
    assert_same_output(tmp_path / "out.h5", embeddings(model, texts))


@pytest.mark.parametrize("output_name", OUTPUTS)
def test_what_is_missing_is_made_again(model, run, write_jsonl, texts, tmp_path, encoded_ids, output_name):
    source = write_jsonl(texts.items())
    run(source, output_name)
    (tmp_path / ("out/007.safetensors" if output_name == "out" else output_name)).unlink()
    encoded_ids()
    assert run(source, output_name).status == 0
    assert encoded_ids() == (["007"] if output_name == "out" else list(texts))
    assert_same_output(tmp_path / output_name, embeddings(model, texts))


@pytest.mark.parametrize("output_name", OUTPUTS)
@pytest.mark.parametrize(("advice", "limit"), [("--truncate", 30), ("--max-length=200", 200)])
def test_following_a_rejects_advice_encodes_only_the_rejects(
    model, run, write_jsonl, tmp_path, encoded_ids, output_name, advice, limit
):
    texts = {"a": "the cat", "long": "a " * 50, "b": "a river"}
    source = write_jsonl(texts.items())
    assert run(source, output_name, "--max-length", 30).status == 3
    encoded_ids()
    assert run(source, output_name, "--max-length", 30, advice).status == 0
    assert encoded_ids() == ["long"]
    assert_same_output(tmp_path / output_name, embeddings(model, texts, max_length=limit, truncate=True))
    assert read_rejects(tmp_path / output_name) == []
    [description] = read_descriptions(tmp_path / output_name)
    assert description["options"] == {"pooling": "mean", "max_length": limit, "truncate": advice == "--truncate"}
    assert "To discard that work" in run(source, output_name, "--max-length", 30).log


@pytest.mark.parametrize("place", [(Tensors, "write"), (Encoder, "_to_output")], ids=["engine", "job"])
def test_a_record_that_runs_out_of_memory_is_rejected_and_tried_again(
    model, tiny_bundle, write_jsonl, tmp_path, monkeypatch, encoded_ids, place
):
    texts = {"a": "the cat", "large": "a " * 50, "b": "a river"}
    arguments = [write_jsonl(texts.items()), "-o", tmp_path / "out.h5", "--model", tiny_bundle]
    method = getattr(*place)

    def short_of_memory(self, *values, **keywords):
        if len(getattr(values[-1], "encoding", values[-1])) > 50:
            raise MemoryError
        return method(self, *values, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(*place, short_of_memory)
        assert run_job(*arguments).status == 3
    assert [reject["id"] for reject in read_rejects(tmp_path / "out.h5")] == ["large"]
    encoded_ids()
    assert run_job(*arguments).status == 0
    assert encoded_ids() == ["large"]
    assert read_output(tmp_path / "out.h5").keys() == texts.keys()


def test_a_record_that_fails_while_a_server_is_short_of_memory_is_tried_again(
    model, tiny_bundle, write_jsonl, tmp_path, monkeypatch, encoded_ids
):
    texts = {"a": "the cat", "large": "a " * 50, "b": "a river"}
    run_batch = Engine._run_batch

    def short_of_memory(self, tasks):
        if sum(task.num_tokens for task in tasks) > 50:
            raise MemoryError
        return run_batch(self, tasks)

    def run_on_a_server():
        with threaded(tiny_bundle) as server:
            return run_job(write_jsonl(texts.items()), "-o", tmp_path / "out", "--url", server.url, "--pooling", "mean")

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_run_batch", short_of_memory)
        assert run_on_a_server().status == 3
    assert [reject["id"] for reject in read_rejects(tmp_path / "out")] == ["large"]
    encoded_ids()
    assert run_on_a_server().status == 0
    assert encoded_ids() == ["large"]
    assert_same_output(tmp_path / "out", embeddings(model, texts))
