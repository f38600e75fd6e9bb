"""Overload, faults, callers that leave, and shutdown."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import numpy as np
import pytest

from t5serve_export.verify.samples import PROSE
from tests.support.checkpoints import T5_SMALL
from tests.support.reference import assert_close
from tests.support.serving import BINARY, encode, error_of, in_process, live, metric, wait_until


def before_each_run(action):
    """For `in_process`: call `action` with each batch's texts, and pass the outputs through what it returns."""

    def wrap(session):
        run = session.run
        session.run = lambda texts, taps: (action(texts) or dict)(run(texts, taps))
        return session

    return wrap


@contextmanager
def unanswered(server, fields, headers=None):
    """A request that has been sent, and whose reply nobody reads."""
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST", "/encode", json.dumps(fields), headers or {})
        yield connection


def test_a_full_queue_answers_429_and_recovers(tiny_bundle):
    started, go = threading.Event(), threading.Event()
    hold = before_each_run(lambda _: started.set() or (go.wait(60) and None))
    with in_process(tiny_bundle, hold, max_queue_tokens=20) as client, ThreadPoolExecutor() as pool:
        accepted = [pool.submit(encode, client, input_ids=[5] * 100)]  # an idle server takes any size
        assert started.wait(60)
        for length, waiting in ((500, 500), (10, 510)):  # a large request leaves room for others
            accepted.append(pool.submit(encode, client, input_ids=[5] * length))
            wait_until(lambda waiting=waiting: metric(client, "t5serve_queue_tokens") == waiting)
        for route, fields in (("/encode", {"text": "a"}), ("/v1/embeddings", {"input": "a"})):
            refused = client.post(route, json=fields)
            assert "--max-queue-tokens" in error_of(refused, 429)["message"]
            assert refused.headers["Retry-After"] == "1"
        assert client.get("/health").status_code == 200
        go.set()
        assert [len(future.result()[0]["encoding"]) for future in accepted] == [100, 500, 10]
        assert client.post("/encode", json={"text": "a"}).status_code == 200


def test_a_slow_readers_reply_counts_against_the_memory_in_flight(tiny_bundle):
    large = {"input_ids": [5] * 1500, "output_attentions": True}  # 54 MB
    with live(tiny_bundle, "--max-inflight-bytes", "40MB") as server:

        def status():
            return server.client.get("/bias?query_length=300", headers=BINARY).status_code

        with unanswered(server, large, BINARY) as connection:
            assert connection.getresponse().status == 200
            assert (
                "--max-inflight-bytes"
                in error_of(server.client.post("/encode", json=large, headers=BINARY), 429)["message"]
            )
            assert status() == 429
            assert server.client.post("/encode", json={"text": "Hello"}).status_code == 200
        wait_until(lambda: status() == 200)


def test_the_work_of_a_caller_that_left_is_dropped(t5_small):
    client = t5_small.client
    before = metric(client, "t5serve_tokens_total")
    with unanswered(t5_small, {"text": [PROSE] * 1500, "pooling": "mean"}):
        wait_until(lambda: metric(client, "t5serve_tokens_total") > before)
        queued = metric(client, "t5serve_queue_tokens")
        [meanwhile] = encode(client, text=PROSE, pooling="mean")
    wait_until(lambda: metric(client, "t5serve_queue_tokens") == 0)
    assert_close(meanwhile["embedding"], encode(client, text=PROSE, pooling="mean")[0]["embedding"])
    assert metric(client, "t5serve_tokens_total") - before < queued / 2
    assert metric(client, 't5serve_requests_total{route="/encode",status="499"}') >= 1


def test_sigterm_under_load_loses_no_accepted_request(bundle_of):
    with live(bundle_of(T5_SMALL)) as server, ThreadPoolExecutor(12) as pool:
        [expected] = encode(server.client, text=PROSE, pooling="mean")
        length = len(expected["tokens"])
        replies = [pool.submit(encode, server.client, text=[PROSE] * 8, pooling="mean") for _ in range(12)]

        def all_are_in():  # a batch in progress is in neither figure, and is smaller than a request
            text = server.client.get("/metrics").text
            return metric(text, "t5serve_queue_tokens") + metric(text, "t5serve_tokens_total") > (1 + 11 * 8) * length

        wait_until(all_are_in)
        assert not all(reply.done() for reply in replies)
        server.process.terminate()
        for reply in replies:
            assert_close([result["embedding"] for result in reply.result()], [expected["embedding"]] * 8)
        assert server.process.wait(60) == 0


def test_nan_fails_only_the_request_that_has_it(tiny_bundle):
    def poison(texts):
        bad = np.concatenate([text.ids for text in texts]) == 13
        return lambda outputs: outputs | {"encoding": np.where(bad[:, None], np.float32("nan"), outputs["encoding"])}

    with in_process(tiny_bundle, before_each_run(poison)) as client, ThreadPoolExecutor(10) as pool:
        requests = [{"input_ids": [5, id_], "pooling": pooling} for id_ in range(10, 15) for pooling in ("max", None)]
        responses = list(pool.map(lambda fields: client.post("/encode", json=fields), requests))
    assert [response.status_code for response in responses] == [200] * 6 + [500] * 2 + [200] * 2
    assert "not finite" in error_of(responses[6], 500)["message"]


def test_a_dead_inference_thread_turns_health_to_503(tiny_bundle):
    def die(_):
        raise SystemExit

    with in_process(tiny_bundle, before_each_run(die)) as client:
        assert client.get("/health").status_code == 200
        for _ in range(2):  # the request that it died on, and a later one
            assert error_of(client.post("/encode", json={"text": "a"}), 503)["code"] == "unavailable"
        error_of(client.get("/health"), 503)


@pytest.mark.parametrize("framing", [b"Content-Length: 1000000000", b"Transfer-Encoding: chunked"])
def test_a_huge_body_is_refused_long_before_its_end(t5_small, framing):
    url = httpx.URL(t5_small.url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(b"POST /encode HTTP/1.1\r\nHost: test\r\n" + framing + b"\r\n\r\n")
        connection.sendall((b"100000\r\n" + b" " * 2**20 + b"\r\n") * 17)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_one_huge_word_is_refused_before_it_is_tokenized(t5_small):
    response = t5_small.client.post("/encode", json={"text": "a" * 10**7, "truncate": True})
    assert "10000000 bytes" in error_of(response, 422)["message"]
