"""The server that `url` names. Workflows get shared, so they neither hold its key nor choose who gets it."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from t5serve_client import Client, EncodeResult, Error, ServerError
from t5serve_client.urls import redact

from .ui import Result, run_cancellable

KEY_VARIABLE = "T5SERVE_API_KEY"
HOSTS_VARIABLE = "COMFYUI_T5SERVE_HOSTS"  # a server in the same shell would refuse an unknown T5SERVE_ variable
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
RETRY_SECONDS = 10

_last_fingerprints: dict[str, str] = {}  # by URL


class RemoteServer:
    """A connection to the weights that a server has now. It refuses replies from any others."""

    def __init__(self, url: str, serve_command: str) -> None:
        self.serve_command = serve_command
        self._url = url
        with _open_client(url, retry_seconds=RETRY_SECONDS) as client:
            fingerprint = self._call(client.info)["bundle_fingerprint"]
        self._client = _open_client(url, retry_seconds=RETRY_SECONDS, fingerprint=fingerprint)

    def encode(self, **options: Any) -> list[EncodeResult]:
        return self._call(lambda: self._client.encode(**options))

    def _call(self, request: Callable[[], Result]) -> Result:
        """Make a request, and give its errors the advice that a ComfyUI user can follow."""
        try:
            return run_cancellable(request)
        except ServerError as error:
            if error.status == 401:
                message = f"The server at {redact(self._url)} needs its API key. {_key_advice(self._url)}"
            elif error.code in ("wrong_model", "model_changed"):
                message = f"The server at {redact(self._url)} has changed its model. Queue the prompt again."
            elif error.status is None:
                advice = f"Choose your T5's file as t5_name, or start a server: {self.serve_command}"
                message = f"{str(error).rstrip('.')}. {advice}"
            else:
                raise
            raise Error(message, error.code) from None


def served_fingerprint(url: str) -> str | None:
    """The fingerprint of a server's weights. While the server is down, it is the last one that was seen."""
    with suppress(Error), _open_client(url, retry_seconds=0, timeout=5) as client:
        _last_fingerprints[url] = client.info()["bundle_fingerprint"]
    return _last_fingerprints.get(url)


def _open_client(url: str, **options: Any) -> Client:
    api_key = os.environ.get(KEY_VARIABLE) if _host_of(url) in _trusted_hosts() else None
    return Client(url, api_key=api_key, **options)


def _host_of(url: str) -> str:
    url = url.strip()
    try:
        return httpx.URL(url if "://" in url else f"http://{url}").host
    except httpx.InvalidURL:
        return ""  # the client explains what is wrong with it


def _trusted_hosts() -> list[str]:
    listed = os.environ.get(HOSTS_VARIABLE, "").lower().replace(",", " ").split()
    return [*LOCAL_HOSTS, *listed]


def _key_advice(url: str) -> str:
    advice = f"Start ComfyUI with the server's key in {KEY_VARIABLE}"
    host = _host_of(url)
    if host in _trusted_hosts():
        return f"{advice}."
    return f"{advice}, and with {host} in {HOSTS_VARIABLE} if you trust that host with it."
