"""Send a request, retry it while the server is busy or away, and disconnect as soon as it is cancelled."""

import os
import socket
import threading
import time
from collections import defaultdict
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import httpx
import numpy as np
import tenacity

from t5serve_client.errors import ServerError
from t5serve_client.urls import is_loopback, redact

RETRIED_STATUSES = (429, 502, 503)
LOST_CONNECTION = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
# A server that has never answered is more likely a wrong address than a restart.
FIRST_CONTACT_SECONDS = 10
BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=2)
JITTER = tenacity.wait_random(1, 1.5)  # so that refused clients do not return together

_ssl_context = cache(httpx.create_ssl_context)  # its certificates take 20 ms to load


class RawResponse(NamedTuple):
    response: httpx.Response  # for the status and the headers
    body: memoryview


class Connection:
    """Carries one request at a time, so that another thread can abort that request alone."""

    def __init__(self, url: httpx.URL, headers: dict[bytes, bytes], timeout: float | None) -> None:
        self.http = httpx.Client(
            base_url=url.copy_with(username="", password=""),  # httpx logs each URL
            auth=(url.username, url.password) if url.userinfo else None,
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=10),
            verify=_ssl_context(),
            trust_env=not is_loopback(url),  # HTTP_PROXY must not get the key and the texts that are for this machine
        )
        self.is_aborted = threading.Event()
        self._socket: socket.socket | None = None

    def request(self, method: str, route: str, options: dict[str, Any]) -> RawResponse:
        with self.http.stream(method, route, extensions={"trace": self._trace}, **options) as response:
            return RawResponse(response, _read_body(response))

    def abort(self) -> None:
        """Shut the socket down, so that the server drops the work. Closing it would not wake the thread that reads."""
        self.is_aborted.set()
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        """httpx calls this at each step of a request."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
        elif event.endswith("send_request_headers.started") and self.is_aborted.is_set():
            raise CancelledError


class ConnectionPool:
    """The connections to one server."""

    def __init__(
        self, url: httpx.URL, headers: dict[bytes, bytes], timeout: float | None, retry_seconds: float
    ) -> None:
        self._url = url
        self._headers = headers
        self._timeout = timeout
        self._retry_seconds = retry_seconds
        self._has_answered = False
        self._is_closed = False
        # By process: a forked one that used its parent's sockets would read the replies of others.
        self._idle: dict[int, list[Connection]] = defaultdict(list)

    def close(self) -> None:
        self._is_closed = True
        for connection in self._idle.pop(os.getpid(), []):
            connection.http.close()

    def send(self, method: str, route: str, **options: Any) -> Future[RawResponse]:
        """Start a request. The future gets the last response, which may be an error. Cancelling it aborts."""
        if self._is_closed:
            raise ServerError("This client is closed. Open a new one.", code="unavailable")
        try:
            connection = self._idle[os.getpid()].pop()
        except IndexError:
            connection = Connection(self._url, self._headers, self._timeout)
        future: Future[RawResponse] = Future()
        future.add_done_callback(lambda done: connection.abort() if done.cancelled() else None)
        # Not a pool's thread, for which Python would wait at exit, even after Ctrl-C.
        arguments = (future, connection, method, route, options)
        try:
            threading.Thread(target=self._run_request, args=arguments, daemon=True).start()
        except KeyboardInterrupt:  # `start` waits for the thread, and the caller has no future to cancel yet
            future.cancel()
            raise
        return future

    def _run_request(
        self, future: Future[RawResponse], connection: Connection, method: str, route: str, options: dict[str, Any]
    ) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled it
            try:
                raw = self._retrying(connection)(connection.request, method, route, options)
            except httpx.TransportError as cause:
                reason = str(cause) or type(cause).__name__
                future.set_exception(ServerError(f"No answer from {redact(self._url)}: {reason}"))
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(raw)
        if future.cancelled() or self._is_closed:
            connection.http.close()
        else:
            self._idle[os.getpid()].append(connection)

    def _retrying(self, connection: Connection) -> tenacity.Retrying:
        """The retry policy of one request. No request changes anything on the server, so any can be sent again."""
        first_failure = None

        def is_busy(raw: RawResponse) -> bool:
            self._has_answered = True
            return raw.response.status_code in RETRIED_STATUSES

        def gives_up(attempt: tenacity.RetryCallState) -> bool:
            nonlocal first_failure
            first_failure = first_failure or time.monotonic()
            patience = self._retry_seconds
            if not self._has_answered:
                patience = min(patience, FIRST_CONTACT_SECONDS)
            next_try = time.monotonic() + attempt.upcoming_sleep
            return next_try > first_failure + patience or connection.is_aborted.is_set()

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(LOST_CONNECTION) | tenacity.retry_if_result(is_busy),
            wait=_retry_delay,
            stop=gives_up,
            retry_error_callback=lambda attempt: attempt.outcome and attempt.outcome.result(),
        )


def _read_body(response: httpx.Response) -> memoryview:
    """Read a body into one array. httpx would keep every chunk and then join them, which takes twice the memory."""
    if "Content-Length" not in response.headers or "Content-Encoding" in response.headers:  # a proxy has rewritten it
        return memoryview(response.read())
    body = np.empty(int(response.headers["Content-Length"]), np.uint8).data
    size = 0
    for chunk in response.iter_raw():
        body[size : size + len(chunk)] = chunk
        size += len(chunk)
    return body[:size]


def _retry_delay(attempt: tenacity.RetryCallState) -> float:
    assert attempt.outcome is not None
    asked = "" if attempt.outcome.failed else attempt.outcome.result().response.headers.get("Retry-After", "")
    return max(BACKOFF(attempt), int(asked) if asked.isdecimal() else 0) * JITTER(attempt)
