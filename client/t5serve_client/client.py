"""`Client`: the shared methods, answered by a server."""

import json
import math
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from t5serve_client.backend import Reply, Route, Submission
from t5serve_client.connection import ConnectionPool, RawResponse
from t5serve_client.errors import ServerError, brief
from t5serve_client.methods import Methods
from t5serve_client.replies import read_bias, read_error, read_results
from t5serve_client.results import BiasResult
from t5serve_client.urls import redact


class Client(Methods):
    """Calls a t5serve server, and gets its replies as safetensors. An error reply raises `ServerError`.

    429, 502, 503 and a lost connection are retried for up to `retry_seconds`. `timeout` limits the wait for one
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
            cause = f"timeout is {timeout}. Give a number of seconds, or None for no limit."
            raise self._invalid_value(cause, "timeout")
        if math.isnan(retry_seconds):
            raise self._invalid_value("retry_seconds is nan. Give a number of seconds.", "retry_seconds")
        self._clone = partial(
            type(self), url, api_key=api_key, timeout=timeout, retry_seconds=retry_seconds, fingerprint=fingerprint
        )
        headers = {b"Accept": b"application/x-safetensors", b"X-Error-Parts": b"true"}
        if api_key:
            headers[b"Authorization"] = self._authorization(api_key)
        self._pool = ConnectionPool(self._parse_url(url), headers, timeout, retry_seconds)
        weakref.finalize(self, self._pool.close)  # nobody else can close the one in a `TextEncoder`
        self._cached_max_inputs = 0
        self._fingerprint = fingerprint
        self._verified_model_ids: set[str] = set()  # those that /info has shown to have these weights

    def __reduce__(self) -> tuple[Any, ...]:
        return self._clone, ()

    def close(self) -> None:
        self._pool.close()

    def info(self) -> dict[str, Any]:
        info = dict(json.loads(bytes(self._get("/info").body)))
        if self._fingerprint is not None:
            if self._fingerprint not in (info["bundle_fingerprint"], *info.get("migrated_from", ())):
                served = f"{info['model']} in {info['precision']}"
                raise self._wrong_model(f"The server has {served}, with the fingerprint {info['bundle_fingerprint']}")
            self._verified_model_ids.add(_without_limits(info["fingerprint"]))
        return info

    def _submit(self, route: Route, fields: dict[str, Any]) -> Submission:
        body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
        future = self._pool.send("POST", f"/{route}", content=body, headers={"Content-Type": "application/json"})
        return HttpSubmission(route, future, self._verify_model)

    def _bias(self, query: dict[str, Any]) -> BiasResult:
        response, body = self._get("/bias", params=query)
        self._verify_model(response)
        return read_bias(body)

    @property
    def _max_inputs(self) -> int:
        if not self._cached_max_inputs:
            self._cached_max_inputs = self.info()["limits"]["max_inputs"]
        return self._cached_max_inputs

    def _get(self, route: str, **options: Any) -> RawResponse:
        future = self._pool.send("GET", route, **options)
        try:
            raw = future.result()
        finally:  # on Ctrl-C
            future.cancel()
        if not raw.response.is_success:
            raise read_error(raw.response, raw.body)
        return raw

    def _verify_model(self, response: httpx.Response) -> str:
        """Return the reply's model id. Raises if the reply is from other weights than those of `fingerprint`."""
        model_id = _without_limits(response.headers.get("X-Model-Id", ""))
        is_proxys_error = not model_id and not response.is_success
        if self._fingerprint is None or model_id in self._verified_model_ids or is_proxys_error:
            return model_id
        self.info()
        if model_id and model_id not in self._verified_model_ids:
            raise self._wrong_model("A reply came from another model than the one that /info describes")
        return model_id

    def _wrong_model(self, finding: str) -> ServerError:
        cause = f"{finding}. The expected weights have the fingerprint {self._fingerprint}."
        return ServerError(f"{cause} Serve those, or connect again to accept the new ones.", code="wrong_model")

    def _invalid_value(self, cause: str, param: str, index: int | None = None) -> ServerError:
        return ServerError(cause, 422, "invalid_value", param, index)

    def _parse_url(self, address: str) -> httpx.URL:
        address = address.strip()
        try:
            url = httpx.URL(address if "://" in address else f"http://{address}")
        except httpx.InvalidURL:
            url = httpx.URL()
        if not url.host:
            cause = f"url is {brief(redact(address))}. Give a server's, such as http://127.0.0.1:8000."
            if "@" in address:
                cause += " Percent-encode any / ? or # in a password."
            raise self._invalid_value(cause, "url")
        return url

    def _authorization(self, api_key: str) -> bytes:
        """The header's value. httpx would refuse a control character too, but with the key in its message."""
        key = api_key.strip()
        if not key.isprintable():
            raise self._invalid_value("api_key has several lines, or a control character. Give it alone.", "api_key")
        return f"Bearer {key}".encode()


@dataclass
class HttpSubmission(Submission):
    route: Route
    future: Future[RawResponse]
    verify_model: Callable[[httpx.Response], str]

    def receive(self) -> Reply:
        response, body = self.future.result()
        model_id = self.verify_model(response)
        if not response.is_success:
            return Reply(read_error(response, body), model_id)
        unknown_share = float(response.headers.get("X-Unknown-Share", 0))
        return Reply(read_results(self.route, body), model_id, unknown_share)

    def cancel(self) -> None:
        self.future.cancel()


def _without_limits(model_id: str) -> str:
    """The part of `X-Model-Id` that decides results. What follows the hyphen stands for the server's limits."""
    return model_id.partition("-")[0]
