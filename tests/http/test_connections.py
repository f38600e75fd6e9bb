"""Callers that offer an upgrade, stall, read slowly or hang up."""

import json
import select
import shutil
import subprocess
import time

import pytest

from t5serve.http import connections
from tests.support.serving import metric, wait_until
from tests.support.sockets import Gate, connect, reply_on, threaded, unanswered, wait_for_the_drop

STALL_SECONDS = 1
LARGE_REPLY = b"GET /bias?query_length=1000 HTTP/1.1\r\nHost: test\r\nAccept: application/x-safetensors\r\n\r\n"
HALF_A_BODY = b'POST /encode HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n\r\n{"text":'


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def server(tiny_bundle, gate, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", STALL_SECONDS)
    monkeypatch.setattr(connections, "TICK_SECONDS", STALL_SECONDS / 20)
    with threaded(tiny_bundle, gate.wrap) as server, gate:
        yield server


def count(server, route, status):
    return metric(server.client, f't5serve_requests_total{{route="{route}",status="{status}"}}')


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "options",
    [
        ["--data", '{"text": "the river"}'],
        ["--data", "the river", "--header", "Content-Type: text/plain"],
        ["--data", '{"text": "the river"}', "--header", "Transfer-Encoding: chunked"],
        ["--data", '{"text": "the river"}', "--header", "Expect: 100-continue"],
    ],
)
def test_an_offer_of_http2_does_not_lose_the_body(server, options):
    twice = [f"{server.url}/encode"] * 2  # on one connection
    command = ["curl", "--http2", "--verbose", "--noproxy", "*", "--write-out", r"\n", *options, *twice]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Upgrade: h2c" in result.stderr
    expected = server.client.post("/encode", json={"text": "the river"}).json()
    assert [json.loads(line) for line in result.stdout.splitlines()] == [expected, expected]


@pytest.mark.parametrize("sent", [b"", b"POST /encode HTTP/1.1\r\nHo"])
def test_a_connection_with_no_request_is_dropped(server, sent):
    with connect(server, sent) as connection:
        wait_for_the_drop(connection)


def test_a_header_that_trickles_for_ever_is_dropped(server):
    with connect(server, b"GET /health HTTP/1.1\r\nEndless: ") as connection, pytest.raises(ConnectionError):
        wait_until(lambda: connection.sendall(b"a"), seconds=30)


def test_a_caller_that_stalls_in_its_body_is_dropped(server):
    with connect(server, HALF_A_BODY) as connection:
        wait_for_the_drop(connection)
    wait_until(lambda: count(server, "/encode", 499) == 1)


def test_a_caller_that_never_reads_is_dropped(server):
    with connect(server, LARGE_REPLY):
        wait_until(lambda: count(server, "/bias", 499) == 1)
    assert count(server, "/bias", 200) == 0


def test_a_caller_that_never_reads_does_not_keep_the_server_from_stopping(server):
    with connect(server, LARGE_REPLY) as connection:
        assert select.select([connection], [], [], 60)[0]
        server.stop()


def test_a_hang_up_in_the_middle_of_the_reply_is_not_counted_as_200(server):
    with connect(server, LARGE_REPLY) as connection, reply_on(connection) as reply:
        assert len(reply.read(10**6)) == 10**6
    wait_until(lambda: count(server, "/bias", 499) == 1)
    assert count(server, "/bias", 200) == 0


def test_a_slow_reader_gets_its_whole_reply(server):
    with connect(server, LARGE_REPLY) as connection, reply_on(connection) as reply:
        size = reply.length
        num_read = 0
        for _ in range(60):  # a tenth of the reply, in three times the patience
            num_read += len(reply.read(size // 600))
            time.sleep(STALL_SECONDS / 20)
        assert num_read + len(reply.read()) == size
    wait_until(lambda: count(server, "/bias", 200) == 1)


def test_a_caller_that_waits_for_inference_is_not_dropped(server, gate):
    with unanswered(server, {"input_ids": [Gate.HELD]}) as waiting:
        gate.wait_for_a_batch()
        with connect(server) as later:
            wait_for_the_drop(later)
        gate.open()
        assert json.load(waiting.getresponse())["results"][0]["input_ids"] == [Gate.HELD]


@pytest.mark.parametrize("framing", [b"Content-Length: 1000000000", b"Transfer-Encoding: chunked"])
def test_a_huge_body_is_refused_long_before_its_end(tiny_bundle, framing):
    head = b"POST /encode HTTP/1.1\r\nHost: test\r\n" + framing + b"\r\n\r\n"
    with threaded(tiny_bundle) as server, connect(server, head) as connection:
        connection.sendall((b"100000\r\n" + b" " * 2**20 + b"\r\n") * 17)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
