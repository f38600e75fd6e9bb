"""Send a request until the server takes it, or say why it did not."""

import random
import time
from typing import Any

import httpx

RETRIED = (429, 502, 503)
LOST = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
# A server that has never answered is more likely a wrong address than a restart.
FIRST_CONTACT_SECONDS = 10


class ServerError(Exception):
    """The server refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None, param: str | None = None):
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Connection:
    def __init__(self, http: httpx.Client, retry_seconds: float) -> None:
        self._http, self._retry_seconds = http, retry_seconds
        self._has_answered = False

    def send(self, method: str, route: str, **options: Any) -> httpx.Response:
        """No request changes anything on the server, so any can be sent again."""
        pause, first_failure = 0.1, None
        while True:
            try:
                response = self._http.request(method, route, **options)
            except httpx.TransportError as cause:
                error = ServerError(f"No answer from {self._http.base_url}: {cause or type(cause).__name__}")
                if not isinstance(cause, LOST):
                    raise error from cause
            else:
                self._has_answered = True
                if response.is_success:
                    return response
                error = _read_error(response)
                if response.status_code not in RETRIED:
                    raise error
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = max(pause, int(asked))
            first_failure = first_failure or time.monotonic()
            patience = self._retry_seconds if self._has_answered else min(self._retry_seconds, FIRST_CONTACT_SECONDS)
            if time.monotonic() + pause - first_failure > patience:
                raise error
            time.sleep(pause * random.uniform(1, 1.5))  # so that refused clients do not return together
            pause = min(2 * pause, 2)


def _read_error(response: httpx.Response) -> ServerError:
    try:
        error = response.json()["error"]
        return ServerError(error["message"], response.status_code, error["code"], error["param"])
    except (ValueError, KeyError, TypeError):  # from a proxy, or another kind of server
        return ServerError(
            f"{response.url} answered {response.status_code}: {response.text[:200]}", response.status_code
        )
