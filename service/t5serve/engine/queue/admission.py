"""Decide whether there is room for a request: in the queue for its work, and in memory for its bytes."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from t5serve.engine.queue.scheduling import lane_of
from t5serve.errors import RequestError, raise_limit
from t5serve.runtime.device import Tuning

# This much of each request is not counted, so that large replies in flight never lock small requests out.
FREE_BYTES = 65536


def check_queue(work: float, waiting: Sequence[float], tuning: Tuning, max_tokens: int) -> None:
    """Refuse a request that would wait for too much. `waiting` has the work of each request in the queue.

    A small request waits only for other small ones. The rest take turns, so of each other request it waits for one
    batch, or for as much work as it has itself. None counts for over half the limit, or one would shut out the next.
    """
    if lane_of(work, tuning) == "express":
        waiting = [other for other in waiting if lane_of(other, tuning) == "express"]
    most_of_each = min(max(work, tuning.max_batch_tokens), max_tokens / 2)
    if sum(min(other, most_of_each) for other in waiting) >= max_tokens:
        cause = f"The queue is at its limit of {max_tokens} tokens."
        raise RequestError("overloaded", cause, "try again shortly", raise_limit("max_queue_tokens"))


class MemoryBudget:
    """The bytes that all requests in flight may hold together."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self.lock = threading.Lock()


class Lease:
    """One request's share of the budget, from its body's first byte to its reply's last."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._asked_bytes = 0
        self._held_bytes = 0
        self._ended: Future[None] = Future()

    def take(self, num_bytes: int) -> None:
        """Call before the memory is used. A request that is alone gets what it asks for.

        Once the lease has ended this raises, which stops a thread that still works for the request.
        """
        budget = self._budget
        with budget.lock:
            if self._ended.done():
                raise RequestError("caller_left", "The caller has left.")
            self._asked_bytes += num_bytes
            more = self._asked_bytes - FREE_BYTES - self._held_bytes
            if more <= 0:
                return
            is_alone = budget.held_bytes == self._held_bytes
            if not is_alone and budget.held_bytes + more > budget.max_bytes:
                cause = (
                    f"Requests in flight hold {budget.held_bytes} bytes, this one needs {more} more, "
                    f"and the limit is {budget.max_bytes}."
                )
                raise RequestError("overloaded", cause, "try again shortly", raise_limit("max_inflight_bytes"))
            budget.held_bytes += more
            self._held_bytes += more

    def on_end(self, callback: Callable[[], object]) -> None:
        """Calls back at once if the lease has ended already."""
        self._ended.add_done_callback(lambda _: callback())

    def end(self) -> None:
        self._ended.set_result(None)
        with self._budget.lock:
            self._budget.held_bytes -= self._held_bytes
            self._held_bytes = 0
