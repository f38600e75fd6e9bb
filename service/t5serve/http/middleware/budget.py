"""Bound the memory of all requests in flight, from a body's first byte to the reply's last."""

import threading

from starlette.types import ASGIApp, Receive, Scope, Send

from t5serve.errors import RequestError

# This much of each request is not counted, so that large replies in flight never lock small requests out.
ALLOWANCE = 65536
# A client that sends or reads nothing for this long is dropped, or it could keep its share for ever.
STALL_SECONDS = 30


class Budget:
    """Middleware that gives each request a `Lease`, as `request.state.lease`, and ends it with the request."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app, self.max_bytes = app, max_bytes
        self.held = 0
        self.lock = threading.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lease = scope.setdefault("state", {})["lease"] = Lease(self)
        try:
            await self._app(scope, receive, send)
        finally:
            lease.end()


class Lease:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._asked = self._held = 0
        self._ended = False

    def take(self, num_bytes: int) -> None:
        """Call before the memory is used. A request that is alone gets what it asks for."""
        budget = self._budget
        with budget.lock:
            self._asked += num_bytes
            more = self._asked - ALLOWANCE - self._held
            if more <= 0 or self._ended:
                return
            if budget.held > self._held and budget.held + more > budget.max_bytes:
                raise RequestError(
                    "overloaded",
                    f"Requests in flight hold {budget.held} bytes, this one needs {more} more, and the limit is "
                    f"{budget.max_bytes}. Try again shortly, or raise the server's --max-inflight-bytes.",
                )
            budget.held += more
            self._held += more

    def end(self) -> None:
        with self._budget.lock:
            self._budget.held -= self._held
            self._held, self._ended = 0, True
