"""`Client`: the shared methods, answered by a server."""

import copy
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

import httpx

from t5serve.client.backend import Route
from t5serve.client.connection import Connection, ServerError
from t5serve.client.methods import Methods
from t5serve.client.replies import read_bias, read_error, read_results
from t5serve.results import BiasResult


class Client(Methods):
    """Talks to a t5serve server in its binary form. A refusal raises `ServerError` with the server's message.

    429, 502, 503 and a lost connection are tried again, for up to `retry_seconds`. `timeout` limits the wait for one
    reply.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        retry_seconds: float = 120,
    ) -> None:
        super().__init__(ServerBackend(url, api_key, timeout, retry_seconds))


class ServerBackend:
    def __init__(
        self, url: str, api_key: str | None = None, timeout: float | None = 600, retry_seconds: float = 120
    ) -> None:
        if "://" not in url:
            url = f"http://{url}"
        headers = {"Accept": "application/x-safetensors"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        http = httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(timeout, connect=10))
        self._connection = Connection(http, retry_seconds)
        self._limits: dict[str, int] = {}  # asked for once, and shared with the copies that calls use
        self._models_seen: set[str | None] | None = None  # kept only within one call

    def for_one_call(self) -> Self:
        backend = copy.copy(self)
        backend._models_seen = set()
        return backend

    def max_inputs(self) -> int:
        if not self._limits:
            self._limits.update(self.info()["limits"])
        return self._limits["max_inputs"]

    def submit(self, route: Route, body: bytes) -> Future[list[Any]]:
        future: Future[list[Any]] = Future()
        # Not a pool's thread, for which Python would wait at exit, even after Ctrl-C.
        threading.Thread(target=self._post, args=(route, body, future), daemon=True).start()
        return future

    def bias(self, query: dict[str, Any]) -> BiasResult:
        return read_bias(self._send("GET", "/bias", params=query).content)

    def info(self) -> dict[str, Any]:
        return dict(self._send("GET", "/info").json())

    def refusal(self, message: str, param: str) -> ServerError:
        return ServerError(message, 422, "invalid_value", param)

    def close(self) -> None:
        self._connection.close()

    def _post(self, route: Route, body: bytes, future: Future[list[Any]]) -> None:
        headers = {"Content-Type": "application/json"}
        with suppress(InvalidStateError):  # the caller has cancelled it
            try:
                response = self._send("POST", f"/{route}", is_cancelled=future.cancelled, content=body, headers=headers)
                results = read_results(route, response.content)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(results)

    def _send(self, method: str, route: str, **options: Any) -> httpx.Response:
        response = self._connection.send(method, route, **options)
        model_id = response.headers.get("X-Model-Id")  # a proxy's own errors have none, nor has an older server
        if response.is_success or model_id:
            self._check_same_model(model_id)
        if not response.is_success:
            raise read_error(response)
        return response

    def _check_same_model(self, model_id: str | None) -> None:
        if self._models_seen is None:
            return
        self._models_seen.add(model_id)
        if len(self._models_seen) > 1:
            message = "The server changed its model during this call, and the results would mix the two. Start again."
            raise ServerError(message, code="model_changed")
