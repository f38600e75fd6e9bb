"""`Client`: the shared methods, answered by a server."""

import json
import math
import weakref
from concurrent.futures import Future
from functools import partial
from typing import Any

import httpx

from t5serve_client.connection import Answer, Server
from t5serve_client.errors import ServerError, brief
from t5serve_client.methods import Methods
from t5serve_client.replies import read_bias, read_error, read_results
from t5serve_client.results import BiasResult
from t5serve_client.stream import Reply, Route, results_part


class Client(Methods):
    """Talks to a t5serve server in its binary form. A refusal raises `ServerError` with the server's message.

    429, 502, 503 and a lost connection are tried again, for up to `retry_seconds`. `timeout` limits the wait for one
    reply. With a `fingerprint`, which is `bundle_fingerprint` in `info()`, a reply from any other weights raises
    `wrong_model`. A client can be pickled, and used after a fork.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        retry_seconds: float = 120,
        fingerprint: str | None = None,
    ) -> None:
        if timeout is not None and not math.isfinite(timeout):
            raise self._refusal(f"timeout is {timeout}. Give a number of seconds, or None for no limit.", "timeout")
        if math.isnan(retry_seconds):
            raise self._refusal("retry_seconds is nan. Give a number of seconds.", "retry_seconds")
        self._open_again = partial(
            type(self), url, api_key=api_key, timeout=timeout, retry_seconds=retry_seconds, fingerprint=fingerprint
        )
        headers = {b"Accept": b"application/x-safetensors", b"X-Error-Parts": b"true"}
        if api_key:
            headers[b"Authorization"] = self._authorization(api_key)
        self._server = Server(self._whole_url(url), headers, timeout, retry_seconds)
        weakref.finalize(self, self._server.close)  # nobody else can close the one in a `TextEncoder(url)`
        self._servers_max_inputs = 0  # asked for once
        self._fingerprint = fingerprint
        self._checked_model_ids: set[str] = set()  # of the servers that were found to have those weights

    def __reduce__(self) -> tuple[Any, ...]:
        return self._open_again, ()

    def close(self) -> None:
        self._server.close()

    def info(self) -> dict[str, Any]:
        info = dict(json.loads(bytes(self._get("/info").body)))
        if self._fingerprint is not None:
            if self._fingerprint not in (info["bundle_fingerprint"], *info.get("migrated_from", ())):
                served = f"{info['model']} in {info['precision']}"
                raise self._wrong_model(f"The server has {served}, with the fingerprint {info['bundle_fingerprint']}")
            self._checked_model_ids.add(results_part(info["fingerprint"]))
        return info

    def _check_weights(self, response: httpx.Response) -> None:
        """Raises unless the reply is from the weights of `fingerprint`. A server's model id is looked up once."""
        if self._fingerprint is None:
            return
        model_id = results_part(response.headers.get("X-Model-Id", ""))
        if model_id in self._checked_model_ids or not (model_id or response.is_success):  # or a proxy's own error
            return
        self.info()
        if model_id and model_id not in self._checked_model_ids:
            raise self._wrong_model("A reply came from another model than the one that /info describes")

    def _wrong_model(self, finding: str) -> ServerError:
        cause = f"{finding}, and the weights that are expected have the fingerprint {self._fingerprint}."
        return ServerError(f"{cause} Serve those, or connect anew to accept the others.", code="wrong_model")

    def _submit(self, route: Route, fields: dict[str, Any]) -> Future[Answer]:
        body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
        return self._server.send("POST", f"/{route}", content=body, headers={"Content-Type": "application/json"})

    def _receive(self, route: Route, future: Future[Answer]) -> Reply:
        response, body = future.result()
        self._check_weights(response)
        fingerprint = response.headers.get("X-Model-Id")  # a proxy's own errors have none
        if not response.is_success:
            return Reply(read_error(response, body), fingerprint)
        unknown_share = float(response.headers.get("X-Unknown-Share", 0))
        return Reply(read_results(route, body), fingerprint, unknown_share)

    def _bias(self, query: dict[str, Any]) -> BiasResult:
        response, body = self._get("/bias", params=query)
        self._check_weights(response)
        return read_bias(body)

    def _max_inputs(self) -> int:
        if not self._servers_max_inputs:
            self._servers_max_inputs = self.info()["limits"]["max_inputs"]
        return self._servers_max_inputs

    def _refusal(self, cause: str, param: str, index: int | None = None) -> ServerError:
        return ServerError(cause, 422, "invalid_value", param, index)

    def _whole_url(self, address: str) -> str:
        address = address.strip()
        url = address if "://" in address else f"http://{address}"
        try:
            has_host = bool(httpx.URL(url).host)
        except httpx.InvalidURL:
            has_host = False
        if not has_host:
            raise self._refusal(f"url is {brief(address)}. Give a server's, such as http://127.0.0.1:8000.", "url")
        return url

    def _authorization(self, api_key: str) -> bytes:
        """httpx would refuse a line break too, but with the key in its message."""
        key = api_key.strip()
        if len(key.splitlines()) > 1:
            raise self._refusal("api_key has several lines. Give the key alone.", "api_key")
        return f"Bearer {key}".encode()

    def _get(self, route: str, **options: Any) -> Answer:
        future = self._server.send("GET", route, **options)
        try:
            response, body = future.result()
        finally:  # on Ctrl-C
            future.cancel()
        if not response.is_success:
            raise read_error(response, body)
        return Answer(response, body)
