"""Give every request a `RequestContext`, add the common headers, and record it in the log and the metrics."""

import asyncio
import logging
import re
import time

from prometheus_client import Counter, Gauge, Histogram, Info
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from t5serve.engine.engine import Engine
from t5serve.errors import RequestError
from t5serve.http.admission import Admission
from t5serve.http.context import RequestContext
from t5serve.http.errors import STATUS, error_response

log = logging.getLogger("t5serve.requests")

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
METHODS = ("GET", "HEAD", "OPTIONS", "POST")
MONITORING_ROUTES = ("/health", "/metrics")
# W3C Trace Context: the version, the trace's id, the caller's span and flags. Later versions may add more.
TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")


class TrackRequests:
    """Logs and counts requests. It records numbers, ids and values from fixed sets: never a path, query or body."""

    def __init__(self, app: ASGIApp, engine: Engine, routes: set[str]) -> None:
        self._app = app
        self._routes = routes
        self._admission = Admission(engine)
        self._model_id = engine.info.fingerprint.encode()
        registry = engine.metrics.registry
        self._requests = Counter("t5serve_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._latency = Histogram(
            "t5serve_request_seconds", "Until a reply's last byte.", ["route"], buckets=SECONDS, registry=registry
        )
        self._queue_wait = Histogram(
            "t5serve_queue_wait_seconds", "Until a request's first batch.", buckets=SECONDS, registry=registry
        )
        self._in_flight = Gauge("t5serve_requests_in_flight", "Requests in progress.", registry=registry)
        labels = {"version": engine.info.version, "model": engine.info.model, "fingerprint": engine.info.fingerprint}
        Info("t5serve", "What is being served.", registry=registry).info(labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        context = RequestContext(Headers(scope=scope).get("x-request-id", ""), self._admission, receive)
        scope.setdefault("state", {})["context"] = context
        route = self._route_of(scope)
        weight = 0 if route in MONITORING_ROUTES else 1  # so that a scrape of an idle server finds 0
        status = 0
        is_answered = False

        async def send_with_headers(message: Message) -> None:
            nonlocal status, is_answered
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *self._headers(context)]
            await send(message)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")

        self._in_flight.inc(weight)
        try:
            await self._app(scope, receive, send_with_headers)
        except Exception:
            log.exception("Request %s failed", context.id)
            if not status:
                cause = f"The server failed. Its log has the cause, under {context.id}."
                response = error_response(Request(scope), RequestError("internal_error", cause))
                await response(scope, receive, send_with_headers)
        finally:  # also when the server cancels the request of a caller that has left, as Ray does
            context.close()
            self._in_flight.dec(weight)
            if not is_answered:
                status = STATUS["caller_left"]
            # uvloop sends the reply when this task yields, so the log must not come first.
            asyncio.get_running_loop().call_soon(self._record, scope, route, context, status)

    def _headers(self, context: RequestContext) -> list[tuple[bytes, bytes]]:
        timings = context.timings | {"total": time.perf_counter() - context.start}
        timing = ", ".join(f"{stage};dur={1000 * seconds:.2f}" for stage, seconds in timings.items())
        headers = [
            (b"x-request-id", context.id.encode()),
            (b"x-model-id", self._model_id),
            (b"server-timing", timing.encode()),
        ]
        if context.num_unknown:
            headers.append((b"x-unknown-tokens", b"%d" % context.num_unknown))
        if context.unknown_share:
            headers.append((b"x-unknown-share", b"%.6f" % context.unknown_share))
        return headers

    def _route_of(self, scope: Scope) -> str:
        path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in self._routes:
            return path
        for folder in ("/static", "/v1/models"):
            if path.startswith(f"{folder}/"):
                return folder
        return "other"

    def _record(self, scope: Scope, route: str, context: RequestContext, status: int) -> None:
        seconds = time.perf_counter() - context.start
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)
        if "queue" in context.timings:
            self._queue_wait.observe(context.timings["queue"])
        if route == "/health" and status == 200:
            return
        line = "%(method)s %(route)s %(status)d %(ms).1f ms, %(tokens)d tokens, id %(request_id)s"
        fields = {
            "method": scope["method"] if scope["method"] in METHODS else "other",
            "route": route,
            "status": status,
            "ms": round(1000 * seconds, 1),
            "tokens": context.num_tokens,
            "request_id": context.id,
        }
        if context.error_code:
            line += ", code %(code)s"
            fields["code"] = context.error_code
        if trace := TRACEPARENT.fullmatch(Headers(scope=scope).get("traceparent", "")):
            line += ", trace %(trace_id)s"
            fields["trace_id"] = trace[1]
        log.info(line, fields)
