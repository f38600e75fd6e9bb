"""Send a request until the server takes it, or say why it did not."""

import random
import time
from collections.abc import Callable
from typing import Any

import httpx

from t5serve.errors import Error

RETRIED_STATUSES = (429, 502, 503)
LOST_CONNECTION = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
# A server that has never answered is more likely a wrong address than a restart.
FIRST_CONTACT_SECONDS = 10
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 2


class ServerError(Error):
    """The server refused a request. `status` is None if it could not be reached, or changed its model."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        index: int | None = None,
    ) -> None:
        super().__init__(message, code, param, index)
        self.status = status


class Connection:
    def __init__(self, http: httpx.Client, retry_seconds: float) -> None:
        self._http = http
        self._retry_seconds = retry_seconds
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def send(
        self, method: str, route: str, is_cancelled: Callable[[], bool] = lambda: False, **options: Any
    ) -> httpx.Response:
        """The server's last answer, which may be a refusal. No request changes anything, so any can be sent again."""
        pause = FIRST_PAUSE_SECONDS
        first_failure = None
        while True:
            outcome = self._try_once(method, route, options)
            if isinstance(outcome, httpx.Response):
                if outcome.status_code not in RETRIED_STATUSES:
                    return outcome
                pause = max(pause, _seconds_asked_for(outcome))
            first_failure = first_failure or time.monotonic()
            if time.monotonic() + pause > first_failure + self._patience() or is_cancelled():
                break
            time.sleep(pause * random.uniform(1, 1.5))  # so that refused clients do not return together
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        if isinstance(outcome, ServerError):
            raise outcome
        return outcome

    def _try_once(self, method: str, route: str, options: dict[str, Any]) -> httpx.Response | ServerError:
        """Returns a failure that may pass, and raises one that will not."""
        try:
            response = self._http.request(method, route, **options)
        except httpx.TransportError as cause:
            error = ServerError(f"No answer from {self._http.base_url}: {str(cause) or type(cause).__name__}")
            if isinstance(cause, LOST_CONNECTION):
                return error
            raise error from cause
        self._has_answered = True
        return response

    def _patience(self) -> float:
        if self._has_answered:
            return self._retry_seconds
        return min(self._retry_seconds, FIRST_CONTACT_SECONDS)


def _seconds_asked_for(response: httpx.Response) -> int:
    asked = response.headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0
