"""POST /decode against transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf

from t5serve.http import schemas
from t5serve_export.verify.samples import PROSE
from tests.export.test_families import mt5, umt5
from tests.support.checkpoints import FLAN_SMALL, T5_SMALL
from tests.support.reference import assert_close, tokenizer_of
from tests.support.serving import encode, error_of, in_process, wait_until

SOURCES = ["translate English to German: The house is wonderful.", f"summarize: {PROSE}", ""]


@cache
def seq2seq(checkpoint):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, attn_implementation="eager", dtype=torch.float32)
    return model.requires_grad_(False)


def decode(client, **fields):
    return encode(client, "/decode", **fields)


def assert_matches(checkpoint, result):
    model, ids = seq2seq(checkpoint), result["target_ids"]
    output = model(
        torch.tensor([result["input_ids"]]), labels=torch.tensor([ids]), output_attentions=True, use_cache=False
    )
    assert_close(result["logprobs"], output.logits[0].log_softmax(-1)[range(len(ids)), ids], 1e-3)
    assert_close(result["attentions"], torch.cat(output.decoder_attentions))
    assert_close(result["cross_attentions"], torch.cat(output.cross_attentions))
    assert not np.triu(result["attentions"], 1).any()


@pytest.fixture(scope="module", params=[T5_SMALL, FLAN_SMALL])  # tied and untied output weights
def real(request, bundle_of):
    with in_process(bundle_of(request.param, decoder=True)) as client:
        yield request.param, client


def test_greedy_output_equals_generate(real):
    name, client = real
    tokenizer = tokenizer_of(name)
    for source, result in zip(
        SOURCES, decode(client, text=SOURCES, max_new_tokens=24, output_attentions=True), strict=True
    ):
        expected = seq2seq(name).generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=24)[0, 1:].tolist()
        assert result["target_ids"] == expected
        assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert result["finish_reason"] == ("stop" if expected[-1] == 1 else "length")
        assert_matches(name, result)


def test_a_target_is_scored(real):
    name, client = real
    targets = ["Das Haus ist schön.", PROSE * 2, ""]  # the second takes two turns
    results = decode(client, text=SOURCES, target=targets, output_attentions=True, output_position_bias=True)
    for target, result in zip(targets, results, strict=True):
        assert result["target_ids"] == tokenizer_of(name)(target).input_ids
        assert_matches(name, result)
        m = len(result["target_ids"])
        assert_close(
            result["position_bias"], seq2seq(name).decoder.block[0].layer[0].SelfAttention.compute_bias(m, m), 0
        )


def test_stepping_and_scoring_agree(real):
    _, client = real
    [stepped] = decode(client, text=SOURCES[0], output_attentions=True)
    [scored] = decode(client, text=SOURCES[0], target=stepped["text"], output_attentions=True, layers=[-1], heads=[1])
    assert scored["target_ids"] == stepped["target_ids"]
    assert_close(scored["logprobs"], stepped["logprobs"], 1e-3)
    assert_close(scored["cross_attentions"], stepped["cross_attentions"][-1:, 1:2])

    response = client.post("/decode", json={"text": SOURCES[0], "output_attentions": True})
    reply = schemas.DecodeReply.model_validate_json(response.content, strict=True)
    assert reply.usage.tokens == len(stepped["tokens"]) + len(stepped["target_ids"])


@pytest.mark.parametrize("save", [mt5, umt5])
def test_other_members_of_the_family(bundle_of, tmp_path, save):
    save(folder := tmp_path / save.__name__)
    with in_process(bundle_of(folder, decoder=True)) as client:
        assert_matches(folder, decode(client, text="the cat sat", max_new_tokens=40, output_attentions=True)[0])


def test_a_generation_does_not_hold_up_an_encoding(bundle_of):
    steps, steps_before_each_encoding, go = [], [], threading.Event()

    def watch(session):
        run, step = session.run, session.decoder.run
        session.run = lambda *arguments: (steps_before_each_encoding.append(len(steps)), run(*arguments))[1]
        session.decoder.run = lambda *arguments: (steps.append(1), go.wait(60), step(*arguments))[2]
        return session

    with in_process(bundle_of(T5_SMALL, decoder=True), watch) as client, ThreadPoolExecutor() as pool:
        generation = pool.submit(decode, client, text=SOURCES[1], max_new_tokens=20)
        wait_until(lambda: steps)
        encoding = pool.submit(encode, client, text="Hello")
        wait_until(lambda: "t5serve_queue_tokens 2.0" in client.get("/metrics").text)
        go.set()
        assert len(generation.result()[0]["target_ids"]) == 20
        assert encoding.result()[0]["encoding"].shape == (2, 512)
    assert steps_before_each_encoding == [0, 4]


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"text": ["a", "b"], "target": "c"}, "invalid_value", "2 texts and 1 targets"),
        ({"text": "a", "target": "b", "max_new_tokens": 3}, "invalid_value", "scored whole"),
        ({"text": "a", "max_new_tokens": 5000}, "invalid_value", "2048"),
        ({"text": "a", "target": PROSE * 20, "truncate": True}, "input_too_long", "Input 0 has a target"),
        ({"text": "a", "max_new_tokens": 2048, "output_attentions": True}, "response_too_large", "fewer layers"),
        ({"text": "a", "pooling": "mean"}, "invalid_value", "Unknown field"),
    ],
)
def test_a_bad_request_is_explained(real, fields, code, cause):
    error = error_of(real[1].post("/decode", json=fields), 422)
    assert error["code"] == code
    assert cause in error["message"]


def test_a_bundle_without_a_decoder_has_no_trace_of_one(tiny, tiny_bundle):
    assert "--decoder" in error_of(tiny.post("/decode", json={"text": "a"}), 422)["message"]
    assert not list(tiny_bundle.glob("decoder*"))
