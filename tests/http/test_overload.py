"""Callers that share the server: batches, the limits on the queue and on memory, and work that nobody waits for."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.http.admission import FREE_BYTES, MemoryBudget
from tests.support.checkpoints import prose
from tests.support.serving import BINARY, encode, error_of, metric, wait_until
from tests.support.sockets import WAIT, Gate, connect, threaded, unanswered

HELD = Gate.HELD
BULK = {"input_ids": [[HELD] * 499 + [last] for last in range(100)], "pooling": "mean"}  # equal texts would run once


@pytest.fixture
def gate():
    return Gate()


def queued(server):
    return metric(server.client, "t5serve_queue_tokens")


def num_left(server):
    return metric(server.client, 't5serve_requests_total{route="/encode",status="499"}')


def test_concurrent_requests_share_a_batch_and_each_gets_its_own_result(tiny, tiny_bundle, gate):
    with threaded(tiny_bundle, gate.wrap) as server, ThreadPoolExecutor(9) as pool, gate:
        pool.submit(encode, server.client, input_ids=[HELD])
        gate.wait_for_a_batch()
        replies = {id_: pool.submit(encode, server.client, input_ids=[id_, 1]) for id_ in range(20, 28)}
        wait_until(lambda: queued(server) == 16)
    assert [sorted(batch) for batch in gate.batches] == [[HELD], list(replies)]
    for id_, reply in replies.items():
        [expected] = encode(tiny, input_ids=[id_, 1])
        np.testing.assert_allclose(reply.result()[0]["encoding"], expected["encoding"], atol=1e-5)


def test_a_short_text_is_answered_while_a_long_one_runs(tiny_bundle, gate):
    with threaded(tiny_bundle, gate.wrap) as server, gate, unanswered(server, {"input_ids": [HELD] * 2048}):
        gate.wait_for_a_batch()
        assert encode(server.client, input_ids=[5, 1])[0]["input_ids"] == [5, 1]


def test_two_bulk_requests_fill_the_queue_for_a_third_but_not_for_a_small_one(tiny_bundle, gate):
    with threaded(tiny_bundle, gate.wrap) as server, gate, unanswered(server, BULK), unanswered(server, BULK):
        wait_until(lambda: queued(server) > 50_000)
        for route, fields in (("/encode", BULK), ("/v1/embeddings", {"input": [prose(100)] * 200})):
            refused = server.client.post(route, json=fields)
            assert "--max-queue-tokens" in error_of(refused, 429)["message"]
            assert refused.headers["Retry-After"] == "1"
        assert server.client.get("/health").status_code == 200
        assert server.client.post("/encode", json={"text": "a"}).status_code == 200
        padded_body = b'{"text": "a"}' + b" " * 100_000
        assert server.client.post("/encode", content=padded_body).status_code == 200


def test_a_full_queue_refuses_a_large_request_before_tokenizing_it(tiny_bundle, gate, monkeypatch):
    with threaded(tiny_bundle, gate.wrap) as server, gate, unanswered(server, BULK), unanswered(server, BULK):
        wait_until(lambda: queued(server) > 50_000)
        monkeypatch.delattr(Tokenizer, "split")
        error_of(server.client.post("/encode", json={"text": [prose(100)] * 500}), 429)


def test_the_work_of_a_caller_that_left_is_dropped(tiny_bundle, gate):
    with threaded(tiny_bundle, gate.wrap) as server, gate:
        with unanswered(server, BULK):
            gate.wait_for_a_batch()
        wait_until(lambda: num_left(server) == 1)
        assert queued(server) == 0
    assert sum(map(len, gate.batches)) < 20


@pytest.fixture
def slow_tokenizer(monkeypatch):
    """Holds a text that starts with "slow". `seen` has the first word of every text that it was given."""

    class Slow:
        def __init__(self):
            self.seen = []
            self.go = threading.Event()

    slow = Slow()
    split = Tokenizer.split

    def held_split(self, texts, *arguments):
        slow.seen.append(texts[0].partition(" ")[0])
        if texts[0].startswith("slow"):
            assert slow.go.wait(WAIT)
        return split(self, texts, *arguments)

    monkeypatch.setattr(Tokenizer, "split", held_split)
    yield slow
    slow.go.set()


def cut(first_word, size):
    return {"text": first_word + " a" * (size // 2), "truncate": True, "max_length": 8}


@pytest.mark.parametrize("size", [5_000, 40_000, 260_000, 265_000, 1_000_000])
def test_large_texts_are_tokenized_one_at_a_time_and_hold_up_no_small_one(tiny_bundle, slow_tokenizer, size):
    with threaded(tiny_bundle) as server, ExitStack() as callers:
        for _ in range(3):
            callers.enter_context(unanswered(server, cut("slow", size)))
        wait_until(lambda: slow_tokenizer.seen)
        # Its reply has 32,000 numbers, which must not wait for the tokenizer's thread either.
        assert server.client.post("/encode", json={"text": "small", "pad_to": 1000, "padding": "masked"}).is_success
        assert slow_tokenizer.seen == ["slow", "small"]
        slow_tokenizer.go.set()


@pytest.mark.parametrize("fields", [{"prompt": "a " * 2000}, {"pad_to": 2000, "padding": "masked"}])
def test_what_is_added_to_every_text_keeps_a_small_body_off_the_event_loop(tiny_bundle, slow_tokenizer, fields):
    with threaded(tiny_bundle) as server, unanswered(server, {"text": ["slow"] * 20, **fields}):
        wait_until(lambda: slow_tokenizer.seen)
        assert server.client.get("/health", timeout=WAIT / 2).status_code == 200
        slow_tokenizer.go.set()


def test_a_body_whose_caller_has_left_is_not_tokenized(tiny_bundle, slow_tokenizer):
    with threaded(tiny_bundle) as server, unanswered(server, cut("slow", 50_000)):
        wait_until(lambda: slow_tokenizer.seen)
        with unanswered(server, cut("left", 50_000)):
            assert server.client.post("/encode", json=cut("other", 400_000)).status_code == 200
        wait_until(lambda: num_left(server) == 1)
        slow_tokenizer.go.set()
        assert server.client.post("/encode", json=cut("last", 50_000)).status_code == 200
    assert slow_tokenizer.seen == ["slow", "other", "last"]


def test_a_slow_readers_reply_counts_against_the_memory_in_flight(tiny_bundle):
    large = {"input_ids": [5] * 1500, "output_attentions": True}  # 54 MB
    with threaded(tiny_bundle, max_inflight_bytes="40MB") as server:

        def bias_status():
            return server.client.get("/bias?query_length=300", headers=BINARY).status_code

        with unanswered(server, large, BINARY) as connection, connection.getresponse() as reply:
            assert reply.status == 200
            refused = server.client.post("/encode", json=large, headers=BINARY)
            assert "--max-inflight-bytes" in error_of(refused, 429)["message"]
            assert bias_status() == 429
            assert server.client.post("/encode", json={"text": "Hello"}).status_code == 200
        wait_until(lambda: bias_status() == 200)


def test_a_body_counts_as_what_it_will_be_parsed_into(tiny_bundle, monkeypatch):
    """A megabyte of ids becomes 10 MB of Python's integers."""
    budget = MemoryBudget(max_bytes=10_000_000)
    monkeypatch.setattr("t5serve.http.admission.MemoryBudget", lambda _: budget)
    head = b"POST /encode HTTP/1.1\r\nHost: test\r\nContent-Length: 2000000\r\n\r\n"
    with threaded(tiny_bundle) as server, connect(server, head + b"300," * 250_000):
        # A request that came before the body had arrived could take the room, and have the body refused instead.
        wait_until(lambda: budget.held_bytes >= budget.max_bytes - FREE_BYTES, seconds=20)
        assert server.client.get("/bias?query_length=100").status_code == 429
