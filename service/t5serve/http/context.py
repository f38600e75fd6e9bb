"""The state of one request, from its first byte to its last: its id, memory and timings, and its connection."""

import asyncio
import os
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

from starlette.types import Receive

from t5serve.errors import Code, RequestError
from t5serve.http.admission import Admission, Reservation

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
# A cost is measured in characters to tokenize. Parsing a byte of JSON, or writing a number, is this much quicker.
VALUES_PER_CHARACTER = 16
# A cost below the first size takes a millisecond or two, and is paid on the event loop. Each size starts a range that
# has one thread. So nothing waits behind work that is far larger, and however many large bodies come, only a few are
# tokenized at once, which takes hundreds of times their size in memory.
SIZE_CLASSES = (2**12, 2**15, 2**18, 2**21)
_threads = [ThreadPoolExecutor(1, "bodies") for _ in SIZE_CLASSES]


class RequestContext:
    """What the middleware and a route share of one request. It is `request.state.context`."""

    def __init__(self, given_id: str, admission: Admission, receive: Receive) -> None:
        self.id = given_id if REQUEST_ID.fullmatch(given_id) else os.urandom(8).hex()
        self.admission = admission
        self.memory = Reservation(admission.budget)

        # For the log and the headers, also of a request that fails.
        self.start = time.perf_counter()
        self.timings: dict[str, float] = {}  # in seconds
        self.num_tokens = 0  # pads included
        self.num_unknown = 0
        self.unknown_share = 0.0
        self.error_code: Code | None = None

        # For an error's message, which offers only what this caller can do.
        self.field_names: Container[str] = ()  # that the route takes
        self.param_names: Mapping[str, str] = {}  # the route's names for the engine's fields
        self.offers_binary = False  # the route has safetensors, and the caller has not asked for it
        self.offers_truncate_flag = False  # the route is another server's, whose clients may not send `truncate`

        self._receive = receive
        self._disconnected: asyncio.Future[Any] | None = None

    async def offload(self, cost: int, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call the function on a thread, so that the event loop goes on, or at once if its cost is small."""
        size_class = bisect_right(SIZE_CLASSES, cost)
        if size_class == 0:
            return function(*arguments)
        return await self.wait(_threads[size_class - 1].submit(function, *arguments))

    async def wait(self, future: Future[T]) -> T:
        """Wait for the future, and cancel it if the caller disconnects first."""
        result = asyncio.wrap_future(future)
        disconnected = self.disconnected()
        disconnected.add_done_callback(result.cancel)
        try:
            return await result
        except asyncio.CancelledError:
            if not disconnected.done():
                raise
            raise RequestError("caller_left", "The connection closed before the reply was ready.") from None
        finally:
            disconnected.remove_done_callback(result.cancel)

    def disconnected(self) -> asyncio.Future[Any]:
        """A future that is done once the caller has disconnected. The body must have been read."""
        if self._disconnected is None:
            self._disconnected = asyncio.ensure_future(self._receive())
        return self._disconnected

    def close(self) -> None:
        self.memory.release()
        if self._disconnected is not None:
            self._disconnected.cancel()
