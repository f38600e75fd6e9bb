"""What `Client` has of its own: the network. test_methods.py has what it shares with `Model`."""

import base64
import gzip
import logging
import multiprocessing
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from t5serve import Client, Error, ServerError
from t5serve_client import connection
from tests.explorer.hosting import hosted
from tests.support.checkpoints import prose, save_t5
from tests.support.reference import assert_close
from tests.support.serving import BINARY, encode, live, metric, wait_until
from tests.support.sockets import WAIT, Gate, threaded


def test_a_refusal_is_a_server_error_with_its_status(tiny_bundle):
    with live(tiny_bundle, "--max-length", 80, "--max-body-bytes", 600, "--api-key", "key") as server:
        with Client(server.url) as keyless, pytest.raises(ServerError, match="needs an API key"):
            keyless.encode("a")
        refusals = [("a " * 200, 422, "input_too_long"), ("a " * 400, 413, "body_too_large"), (7, 422, "invalid_value")]
        for text, status, code in refusals:
            with Client(server.url, api_key="key") as client, pytest.raises(ServerError) as caught:
                client.encode(["a"] * 30 + [text], pooling="mean")
            assert (caught.value.status, caught.value.code, caught.value.index) == (status, code, 30)


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(address, retry_seconds=0.3) as client, pytest.raises(ServerError, match=address):
            client.encode("a")


def test_an_address_and_a_key_may_be_as_a_file_holds_them(tiny_bundle):
    with hosted(tiny_bundle, api_key="clé") as server:
        assert server.client.get("/info", headers={"Authorization": "Bearer cle"}).status_code == 401
        with Client(f" {server.url}/\n", api_key="clé\r\n") as client:
            assert client.tokenize("")[0].tokens == ["</s>"]
        with Client(f"{server.url}/v1", api_key="clé") as client, pytest.raises(ServerError, match="/v1/info"):
            client.encode("a")


@pytest.mark.parametrize(
    "given",
    [
        {"url": ""},
        {"url": "localhost:80x"},
        {"url": "http://user:secret/part@localhost"},
        {"api_key": "secret\nand a comment"},
        {"api_key": "secret\0"},
    ],
)
def test_an_unusable_address_or_key_is_refused_at_once(given):
    with pytest.raises(ServerError) as caught:
        Client(**given)
    assert [caught.value.param] == list(given)
    assert "secret" not in str(caught.value)


@contextmanager
def recording_server():
    """It answers 500. Yields its address, and the headers of each request."""
    seen = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_password_in_the_url_is_sent_and_never_shown(monkeypatch):
    logged = []
    monkeypatch.setattr(logging.getLogger("httpx"), "info", lambda *parts: logged.extend(map(str, parts)))
    with socket.socket() as unused, recording_server() as (address, seen):
        unused.bind(("127.0.0.1", 0))
        for host in (address, f"127.0.0.1:{unused.getsockname()[1]}"):
            client = Client(f"http://user:secret@{host}", retry_seconds=0)
            with client, pytest.raises(ServerError, match=host) as caught:
                client.info()
            assert "secret" not in f"{caught.value!r} {client!r} {logged}"
    assert f"http://{address}/info" in logged
    assert seen[0]["Authorization"] == "Basic " + base64.b64encode(b"user:secret").decode()


def test_only_another_machine_is_reached_through_a_proxy(monkeypatch):
    with recording_server() as (proxy, proxied), recording_server() as (address, direct):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        for host in ("127.0.0.1", "LocalHost", "0.0.0.0", "127.1", "gpu-box.invalid"):
            with Client(address.replace("127.0.0.1", host)) as client, pytest.raises(ServerError, match="500"):
                client.info()
    assert [headers["Host"].partition(":")[0] for headers in proxied] == ["gpu-box.invalid"]
    assert len(direct) == 4


def test_another_kind_of_server_is_quoted():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.handle_request)
        with Client(f"127.0.0.1:{server.server_port}") as client, pytest.raises(ServerError, match="501: <!DOCTYPE"):
            client.info()


@pytest.mark.parametrize("compresses", [False, True])
def test_a_proxy_may_compress_a_reply_or_leave_out_its_length(tiny, compresses):
    class Proxy(BaseHTTPRequestHandler):
        def relay(self):
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = tiny.request(self.command, self.path, content=request, headers=BINARY).content
            self.send_response(200)
            if compresses:
                body = gzip.compress(body)
                self.send_header("Content-Encoding", "gzip")
                self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = relay

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy, Client(f"127.0.0.1:{proxy.server_port}") as client:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        [result] = client.encode("the cat sat")
        proxy.shutdown()
    assert_close(result.encoding, encode(tiny, text="the cat sat")[0]["encoding"])


def held_texts(count, length):
    """Ids that a `Gate` holds. They differ, since equal texts are encoded once."""
    return [[Gate.HELD] * (length - 1) + [5 + index] for index in range(count)]


def test_a_full_server_is_asked_again(tiny_bundle):
    gate = Gate()
    input_ids = held_texts(30, length=400)
    with (
        threaded(tiny_bundle, gate.wrap, max_queue_tokens=1) as server,
        Client(server.url) as client,
        ThreadPoolExecutor() as pool,
        gate,
    ):
        counts = pool.map(lambda _: len(client.encode(input_ids=input_ids, pooling="mean")), range(3))
        wait_until(lambda: metric(server.client, 't5serve_requests_total{route="/encode",status="429"}') > 0)
        gate.open()
        assert list(counts) == [30] * 3


def test_50000_texts_in_one_call_through_a_restart(tiny_bundle, tiny):
    distinct = [prose(4, seed) for seed in range(997)]
    with ThreadPoolExecutor() as pool, live(tiny_bundle) as first, Client(first.url) as client:
        call = pool.submit(client.encode, [distinct[i % 997] for i in range(50_000)], pooling="mean")
        wait_until(lambda: metric(first.client, "t5serve_tokens_total") > 20_000)
        first.process.kill()
        first.process.wait()
        with live(tiny_bundle, "--port", first.url.rpartition(":")[2]) as second:
            results = call.result()
            assert metric(second.client, "t5serve_tokens_total") > 0
    expected = np.stack([result["embedding"] for result in encode(tiny, text=distinct, pooling="mean")])
    assert_close(np.stack([result.embedding for result in results]), expected[np.arange(50_000) % 997])


def test_a_restart_with_another_model_ends_the_call_and_a_client_with_a_fingerprint(tiny_bundle, bundle_of, tmp_path):
    namesake = bundle_of(save_t5(tmp_path / "tiny", seed=1))
    with live(tiny_bundle, "--max-inputs", 2) as first, Client(first.url) as client:
        results = client.iter_encode(["the cat"] * 100, pooling="mean")
        before = next(results).embedding
        pinned = Client(first.url, fingerprint=client.info()["bundle_fingerprint"])
        assert_close(pinned.encode("the cat", pooling="mean")[0].embedding, before, 1e-5)
        first.process.kill()
        first.process.wait()
        with live(namesake, "--port", first.url.rpartition(":")[2]):
            with pytest.raises(ServerError, match="changed its model") as caught:
                for result in results:
                    assert_close(result.embedding, before, 1e-5)
            assert caught.value.code == "model_changed"
            assert np.abs(client.encode("the cat", pooling="mean")[0].embedding - before).max() > 0.1
            copy = pickle.loads(pickle.dumps(pinned))
            for call in (lambda: pinned.encode("a"), lambda: copy.tokenize("a"), pinned.bias, pinned.info):
                with pytest.raises(ServerError, match="expected weights") as caught:
                    call()
                assert caught.value.code == "wrong_model"


def test_a_fingerprint_from_before_a_migration_matches(request, bundle_of):
    with threaded(bundle_of(request.config.rootpath / "tests/compatibility/format-2/t5")) as server:
        [earlier] = server.client.get("/info").json()["migrated_from"]
        with Client(server.url, fingerprint=earlier) as client:
            assert client.encode(input_ids=[5, 1])[0].input_ids == [5, 1]


def test_a_restart_with_other_limits_shows_in_the_fingerprint_and_lets_a_call_go_on(tiny_bundle):
    with live(tiny_bundle, "--max-inputs", 2) as first:
        before = first.client.get("/info").json()
        client = Client(first.url, fingerprint=before["bundle_fingerprint"])
        results = client.iter_encode(["the cat"] * 20, pooling="mean")
        next(results)
        first.process.kill()
        first.process.wait()
        with live(tiny_bundle, "--max-inputs", 1, "--port", first.url.rpartition(":")[2]):
            assert len(list(results)) == 19
            after = client.info()
    assert after["fingerprint"] != before["fingerprint"]
    assert after["bundle_fingerprint"] == before["bundle_fingerprint"]


def test_forked_workers_and_a_pickled_copy_each_get_their_own_results(tiny_bundle):
    texts = [prose(3, seed) for seed in range(8)]
    fork = multiprocessing.get_context("fork")
    with live(tiny_bundle, "--api-key", "key") as server, Client(server.url, api_key="key") as client:
        expected = [result.input_ids for result in client.encode(texts)]  # which leaves a connection open
        start = fork.Barrier(len(texts))

        def work(index):
            start.wait(WAIT)
            sys.exit(any(client.encode(texts[index])[0].input_ids != expected[index] for _ in range(10)))

        workers = [fork.Process(target=work, args=(index,), daemon=True) for index in range(len(texts))]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(WAIT)
        assert [worker.exitcode for worker in workers] == [0] * len(texts)
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.encode(texts[0])[0].input_ids == client.encode(texts[0])[0].input_ids == expected[0]


def test_an_iteration_cannot_go_on_in_a_forked_child_and_the_parents_is_unharmed(tiny_bundle):
    gate = Gate()
    with threaded(tiny_bundle, gate.wrap, max_inputs=1) as server, Client(server.url, retry_seconds=0) as client, gate:
        results = client.iter_encode(input_ids=[[5], [6], [Gate.HELD]])
        next(results)  # only this reply is sure to come: the second text may share the held one's batch
        gate.wait_for_a_batch()

        def go_on():
            with pytest.raises(Error, match="started in another process"):
                next(results)

        child = multiprocessing.get_context("fork").Process(target=go_on, daemon=True)
        child.start()
        child.join(WAIT)
        assert child.exitcode == 0
        gate.open()
        assert [result.input_ids for result in results] == [[6], [Gate.HELD]]


def test_ctrl_c_drops_the_servers_work_and_leaves_the_client_usable(tiny_bundle):
    gate = Gate()
    main_thread = threading.get_ident()

    def interrupt():
        gate.wait_for_a_batch()
        signal.pthread_kill(main_thread, signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with threaded(tiny_bundle, gate.wrap) as server, Client(server.url) as client, gate:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            client.encode(input_ids=held_texts(100, length=500), pooling="mean")
        wait_until(lambda: metric(server.client, 't5serve_requests_total{route="/encode",status="499"}') > 0, WAIT)
        wait_until(lambda: metric(server.client, "t5serve_queue_tokens") == 0, WAIT)
        assert client.encode(input_ids=[5, 1])[0].input_ids == [5, 1]
    signal.signal(signal.SIGINT, previous_handler)
    assert sum(map(len, gate.batches)) < 10


def test_ctrl_c_while_a_request_starts_drops_that_request_too(tiny_bundle, monkeypatch):
    gate = Gate()

    class Interrupted(threading.Thread):
        def start(self):
            super().start()
            gate.wait_for_a_batch()
            raise KeyboardInterrupt

    with threaded(tiny_bundle, gate.wrap) as server, Client(server.url) as client, gate:
        client.tokenize("a")  # it asks for the server's limits
        monkeypatch.setattr(connection, "threading", SimpleNamespace(Thread=Interrupted, Event=threading.Event))
        with pytest.raises(KeyboardInterrupt):
            client.encode(input_ids=[Gate.HELD])
        wait_until(lambda: metric(server.client, 't5serve_requests_total{route="/encode",status="499"}') > 0, WAIT)


def test_a_closed_client_says_so():
    client = Client()
    client.close()
    with pytest.raises(ServerError, match="closed"):
        client.encode("a")


@pytest.mark.parametrize("option", ["timeout", "retry_seconds"])
def test_seconds_that_are_not_a_number_are_refused(option):
    with pytest.raises(ServerError, match=f"^{option} is nan"):
        Client(**{option: float("nan")})


def test_importing_it_loads_no_server():
    code = "from t5serve import Client; from t5serve_client import *; import sys; "
    code += "print({'onnxruntime', 'fastapi', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
