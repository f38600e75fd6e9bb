"""Sequences from all requests share the decoder's steps. They join and leave between steps, and change no other."""

from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import pytest

from t5serve.bundle.folder import Bundle
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.requests import DecodeRequest, EncodeRequest
from t5serve.errors import RequestError
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.session import load_on
from tests.engine.watching import start, wait_for, watched_engine
from tests.support.checkpoints import prose
from tests.support.reference import assert_close, decoder_reference, greedy_ids


@pytest.fixture
def umt5(family):
    """Its predictions vary, and seldom end."""
    return family("umt5")


def positions_by_step(decoder):
    return [sorted(sequence.position for sequence in batch) for batch in decoder.batches]


def assert_matches(model, result):
    assert_close(result.logprobs, decoder_reference(model, result.input_ids, result.target_ids)["logprobs"])


def test_sequences_join_a_running_one_and_leave_before_it(umt5):
    with watched_engine(umt5) as (engine, _, decoder):
        first = DecodeRequest(text=prose(9), max_new_tokens=8)
        with decoder.holding(2, lambda: start(engine, first)) as running:
            predicting = start(engine, DecodeRequest(text=prose(4, seed=1), max_new_tokens=2))
            scoring = start(engine, DecodeRequest(text=prose(6, seed=2), target="the cat"))
        [long], [short], [scored] = wait_for(running), wait_for(predicting), wait_for(scoring)

    steps = positions_by_step(decoder)
    joined = [len(step) for step in steps].index(3)
    assert joined in (3, 4)  # the running one may have a step before their sources are encoded
    assert steps[joined : joined + 3] == [[0, 0, joined], [1, joined + 1], [joined + 2]]
    assert len(steps) == 8

    assert long.target_ids == greedy_ids(umt5.model, long.input_ids, 8)
    assert short.target_ids == greedy_ids(umt5.model, short.input_ids, 2)
    for result in (long, short, scored):
        assert_matches(umt5.model, result)


def test_the_texts_of_one_request_share_every_step(umt5):
    with watched_engine(umt5) as (engine, _, decoder):
        texts = [prose(3 + seed, seed) for seed in range(32)]
        results = engine.run(DecodeRequest(text=texts, max_new_tokens=5))
    lengths = np.array([len(result.target_ids) for result in results])
    assert positions_by_step(decoder) == [[step] * np.sum(lengths > step) for step in range(5)]


def test_a_result_does_not_depend_on_its_neighbours(umt5):
    options = [
        {"max_new_tokens": 3},
        {"max_new_tokens": 40, "top_logprobs": 3},
        {"max_new_tokens": 9, "output_attentions": True, "layers": [2, 0]},
        {"target": prose(5), "output_attentions": True, "layers": [1]},
        {"target": prose(70), "top_logprobs": 20},
    ]
    requests = [DecodeRequest(text=prose(2 + 3 * seed, seed), **options[seed % 5]) for seed in range(15)]
    with watched_engine(umt5) as (engine, encoder, decoder):
        with encoder.holding(0, lambda: start(engine, EncodeRequest(text="a"))):
            together = [start(engine, request) for request in requests]
        results = [wait_for(pending)[0] for pending in together]
        assert max(map(len, decoder.batches)) >= 9

        for request, result in zip(requests, results, strict=True):
            [alone] = engine.run(request)
            for name, value in vars(alone).items():
                if isinstance(value, np.ndarray):
                    assert_close(getattr(result, name), value)
                else:
                    assert getattr(result, name) == value


def test_a_caller_that_leaves_frees_its_place_for_the_next(umt5):
    with watched_engine(umt5) as (engine, _, decoder):
        abandoned = DecodeRequest(text=[prose(30), prose(2)], max_new_tokens=500)
        with decoder.holding(5, lambda: start(engine, abandoned)) as pending:
            pending.cancel()
            following = start(engine, DecodeRequest(text=prose(7, seed=1), max_new_tokens=4))
        [result] = wait_for(following)
        with pytest.raises(CancelledError):
            wait_for(pending)
    assert positions_by_step(decoder)[5:] == [[5, 5], [0], [1], [2], [3]]
    assert_matches(umt5.model, result)


def test_an_encoding_does_not_wait_for_a_generation_to_end(umt5):
    with watched_engine(umt5) as (engine, _, decoder):
        long = DecodeRequest(text=prose(9), max_new_tokens=20)
        with decoder.holding(0, lambda: start(engine, long)) as generation:
            encoding = start(engine, EncodeRequest(text="Hello"))
            steps_before = []
            encoding.add_done_callback(lambda _: steps_before.append(len(decoder.batches)))
        [result] = wait_for(generation)
    assert len(result.target_ids) == 20
    assert steps_before in ([1], [2])


def test_sequences_wait_for_room_for_their_caches(umt5):
    texts = [prose(20, seed) for seed in range(12)]
    with watched_engine(umt5, max_inflight_bytes=200_000) as (engine, _, decoder):
        results = engine.run(DecodeRequest(text=texts, max_new_tokens=4))
    assert 1 < max(map(len, decoder.batches)) < len(texts)
    for result in results:
        assert_matches(umt5.model, result)


def test_a_fixed_kv_cache_gives_the_same_results_and_refuses_a_sequence_that_it_cannot_hold(umt5):
    bundle = Bundle.open(umt5.bundle)
    cpu = Cpu(umt5.device)
    cpu.tuning = replace(cpu.tuning, cache_tokens=100)  # as on a GPU
    requests = [DecodeRequest(input_ids=[[id_] * 20 for id_ in range(5, 12)], max_new_tokens=n) for n in (3, 9, 80)]
    with Engine(bundle, load_on(cpu, bundle), Limits()) as engine:
        for pending in [start(engine, request) for request in requests]:
            for result in wait_for(pending):
                assert_matches(umt5.model, result)
        with pytest.raises(RequestError, match="up to 101 tokens with its target, and the GPU's KV cache holds 100"):
            engine.plan(DecodeRequest(input_ids=[5] * 20, max_new_tokens=81))
