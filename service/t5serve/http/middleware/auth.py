"""The API key."""

import hashlib
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from t5serve.errors import RequestError
from t5serve.http.errors import error_response

OPEN_PATHS = ("/", "/docs", "/health", "/openapi.json")


class RequireKey:
    """Checks the API key. It comes before routing, so a new route is closed until it is listed as open."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        # curl and httpx send a header in UTF-8, while browsers and requests send it in Latin-1.
        spellings = [key.encode()]
        with suppress(UnicodeEncodeError):
            spellings.append(key.encode("latin-1"))
        self._digests = [hashlib.sha256(spelling).digest() for spelling in spellings]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if is_open(scope["method"], scope["path"].removeprefix(scope.get("root_path", ""))):
            return await self._app(scope, receive, send)
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        # Digests have one length, so the time taken tells nothing, not even how long the key is.
        digest = hashlib.sha256(given.encode("latin-1").strip()).digest()
        if is_bearer and any(hmac.compare_digest(digest, right) for right in self._digests):
            return await self._app(scope, receive, send)
        cause = "The API key is wrong." if is_bearer else "This server needs an API key."
        error = RequestError("invalid_api_key", cause, "send the header Authorization: Bearer YOUR_KEY")
        await error_response(Request(scope), error)(scope, receive, send)


def is_open(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in OPEN_PATHS or path.startswith("/static/"))
