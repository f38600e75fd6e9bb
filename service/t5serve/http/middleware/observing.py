"""What every request leaves behind: an id, a Server-Timing header, its metrics and one line in the log."""

import logging
import os
import re
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from t5serve.engine.metrics import SECONDS
from t5serve.errors import RequestError
from t5serve.http.errors import STATUS, error_response

log = logging.getLogger("t5serve.requests")

REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
METHODS = ("GET", "HEAD", "OPTIONS", "POST")


class Trace:
    """One request's stages. Handlers find it as `request.state.trace`."""

    def __init__(self) -> None:
        self.start = self._last = time.perf_counter()
        self.stages: dict[str, float] = {}
        self.num_tokens = 0

    def lap(self, stage: str, at: float | None = None) -> None:
        """The time since the last lap went to this stage."""
        now = max(self._last, at or time.perf_counter())
        self.stages[stage], self._last = now - self._last, now

    def server_timing(self) -> bytes:
        stages = self.stages | {"total": time.perf_counter() - self.start}
        return ", ".join(f"{stage};dur={1000 * seconds:.2f}" for stage, seconds in stages.items()).encode()


class Observe:
    """Records only values from fixed sets, and numbers: never a path, a query or a body, which are the user's."""

    def __init__(self, app: ASGIApp, routes: set[str], registry: CollectorRegistry) -> None:
        self._app, self._routes = app, routes
        self._requests = Counter("t5serve_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._latency = Histogram(
            "t5serve_request_seconds", "Until a reply's last byte.", ["route"], buckets=SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        trace = scope.setdefault("state", {})["trace"] = Trace()
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
        status = 0

        async def send_labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", request_id.encode()), (b"server-timing", trace.server_timing())]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        try:
            await self._app(scope, receive, send_labelled)
        except Exception:
            log.exception("Request %s failed", request_id)
            if not status:
                error = RequestError("internal_error", f"The server failed. Its log has the cause, under {request_id}.")
                await error_response(error)(scope, receive, send_labelled)
        finally:  # also when the server cancels the request of a caller that has left, as Ray does
            self._record(scope, trace, request_id, status or STATUS["caller_left"])

    def _record(self, scope: Scope, trace: Trace, request_id: str, status: int) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route, seconds = path if path in self._routes else "other", time.perf_counter() - trace.start
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)
        fields = {
            "method": scope["method"] if scope["method"] in METHODS else "other",
            "route": route,
            "status": status,
            "ms": round(1000 * seconds, 1),
            "tokens": trace.num_tokens,
            "request_id": request_id,
        }
        log.info("%(method)s %(route)s %(status)d %(ms).1f ms, %(tokens)d tokens, id %(request_id)s", fields)
