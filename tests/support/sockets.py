"""For tests of callers that misbehave: a real server in a thread, bare connections to it, and a model that waits."""

import json
import socket
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPResponse
from types import SimpleNamespace

import httpx

from t5serve.http.app import create_app
from t5serve.http.connections import DrainingServer
from tests.support.serving import engine_of

WAIT = 60


@dataclass
class Threaded:
    url: str
    client: httpx.Client
    uvicorn: DrainingServer
    thread: threading.Thread

    def stop(self):
        self.uvicorn.should_exit = True
        self.thread.join(WAIT)
        assert not self.thread.is_alive()


@contextmanager
def threaded(folder, wrap_session=lambda session: session, **limits):
    """Unlike `live`, it runs in this process, where a test can shorten its timeouts and hold its model."""
    with engine_of(folder, wrap_session, **limits) as engine, socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        uvicorn = DrainingServer(create_app(engine), is_alive=lambda: engine.alive)
        thread = threading.Thread(target=uvicorn.run, args=([listener],), daemon=True)
        thread.start()
        server = Threaded(url, httpx.Client(base_url=url, timeout=WAIT), uvicorn, thread)
        try:
            with server.client:
                yield server
        finally:
            server.stop()


def connect(server, first_bytes=b""):
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port), timeout=WAIT)
    connection.sendall(first_bytes)
    return connection


def wait_for_the_drop(connection):
    """Raises if the socket's own timeout comes first."""
    with suppress(ConnectionResetError):
        assert connection.recv(1) == b""


def reply_on(connection):
    """With its head read, and its body not yet."""
    response = HTTPResponse(connection)
    response.begin()
    return response


@contextmanager
def unanswered(server, fields, headers=None):
    """A request to /encode that has been sent. Leaving the block hangs up."""
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=WAIT)) as connection:
        connection.request("POST", "/encode", json.dumps(fields), headers or {})
        yield connection


def around_encoder(run):
    """A `wrap_session` under which `run(texts, the real run)` runs each batch."""

    def wrap(session):
        return replace(session, encoder=SimpleNamespace(run=lambda texts: run(texts, session.encoder.run)))

    return wrap


class Gate:
    """Holds each batch that has a text with the id HELD, until the gate is opened or its block is left."""

    HELD = 13

    def __init__(self):
        self.batches = []  # for each, the first id of its texts
        self.wrap = around_encoder(self._run)
        self._arrivals = threading.Semaphore(0)
        self._opened = threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()

    def open(self):
        self._opened.set()

    def wait_for_a_batch(self):
        assert self._arrivals.acquire(timeout=WAIT)

    def _run(self, texts, run):
        self.batches.append([int(text.ids[0]) for text in texts])
        if self.HELD in self.batches[-1]:
            self._arrivals.release()
            assert self._opened.wait(WAIT)
        return run(texts)
