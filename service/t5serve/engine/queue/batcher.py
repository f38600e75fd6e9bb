"""Merge concurrent requests into batches, and run them on one thread.

There is no timer: a batch is whatever waits when the previous one ends, so a lone request starts at once.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Generic, TypeVar

from t5serve.engine.queue.scheduling import Waiting, choose_batch
from t5serve.errors import RequestError

log = logging.getLogger("t5serve")

Item = TypeVar("Item", bound=Sized)
Result = TypeVar("Result")

STOPPED = "Inference has stopped. Try again when the server is back."


class Job(Future[list[Result]], Generic[Item, Result]):
    """One request, and the future of its results in order. Cancelling it drops the items that have not run."""

    def __init__(self, items: Sequence[Item]) -> None:
        super().__init__()
        self.items = items
        self.pending = sorted(range(len(items)), key=lambda index: len(items[index]))
        self.lengths = [len(items[index]) for index in self.pending]
        self.num_tokens = sum(self.lengths)
        self.load = 0  # what it counts for against the queue's limit
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        self._results: dict[int, Result] = {}

    def take_longest(self) -> int:
        self.num_tokens -= self.lengths.pop()
        return self.pending.pop()

    def put_back(self, index: int) -> None:
        self.pending.append(index)
        self.lengths.append(len(self.items[index]))
        self.num_tokens += self.lengths[-1]

    def settle(self, index: int, outcome: Result | Exception) -> None:
        with suppress(InvalidStateError):  # the caller has left, or another of its items has failed
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
                return
            self._results[index] = outcome
            if len(self._results) == len(self.items):
                self.set_result([self._results[index] for index in range(len(self.items))])


class Batcher(Generic[Item, Result]):
    def __init__(
        self, run: Callable[[list[Item]], Sequence[Result | Exception | None]], max_tokens: int, max_queue_tokens: int
    ) -> None:
        """`run` gives, for each item of a batch, its result, its own error, or None if it needs another turn.

        `len(item)` is its tokens, and `max_tokens` a batch's.
        """
        self._run, self._max_tokens, self._max_load = run, max_tokens, max_queue_tokens
        self._line: list[Job[Item, Result]] = []
        self._served: list[Job[Item, Result]] = []
        self._load = self._overtaken = 0
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="inference", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._closed

    def num_waiting_tokens(self) -> int:
        with self._changed:
            return sum(job.num_tokens for job in self._line + self._served if not job.done())

    def check_room(self) -> None:
        """Needs no tokens, so a full server can refuse a request before it spends anything on it."""
        if self._closed:
            raise RequestError("unavailable", STOPPED)
        if self._load >= self._max_load:
            raise RequestError(
                "overloaded",
                f"The queue is at its limit of {self._max_load} tokens. "
                "Try again shortly, or raise the server's --max-queue-tokens.",
            )

    def submit(self, items: Sequence[Item]) -> Job[Item, Result]:
        job: Job[Item, Result] = Job(items)
        job.add_done_callback(self._weigh)  # type: ignore[arg-type]
        with self._changed:
            self.check_room()
            self._weigh(job)
            self._line.append(job)
            self._changed.notify()
        return job

    def close(self) -> None:
        """Finish the accepted work, and stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _weigh(self, job: Job[Item, Result]) -> None:
        """A request counts for at most half the limit, so that one large one does not shut all others out."""
        with self._changed:
            load = 0 if job.done() else min(job.num_tokens, -(-self._max_load // 2))
            self._load += load - job.load
            job.load = load

    def _work(self) -> None:
        try:
            while self._run_next_batch():
                pass
        except BaseException:
            log.exception("The inference thread died")
            with self._changed:
                self._closed = True
            for job in self._line + self._served:
                job.settle(0, RequestError("unavailable", STOPPED))

    def _run_next_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._line or self._closed)
            self._line = [job for job in self._line if not job.done()]
            if not self._line:
                return not self._closed
            waiting = [Waiting(job.lengths, job.num_tokens) for job in self._line]
            counts, self._overtaken = choose_batch(waiting, self._max_tokens, self._overtaken)
            self._served = [self._line[place] for place in counts]
            batch = [(self._line[p], self._line[p].take_longest()) for p in counts for _ in range(counts[p])]
            self._line = [job for place, job in enumerate(self._line) if place not in counts]
            for job in self._served:
                job.started_at = job.started_at or time.perf_counter()
                self._weigh(job)
        outcomes = self._execute([job.items[index] for job, index in batch])
        for (job, index), outcome in reversed(list(zip(batch, outcomes, strict=True))):
            if outcome is None:
                job.put_back(index)
                self._weigh(job)
            else:
                job.settle(index, outcome)
        with self._changed:  # to the back of the line, behind those that came meanwhile
            self._line += [job for job in self._served if job.pending]
            self._served = []
        return True

    def _execute(self, items: list[Item]) -> Sequence[Result | Exception | None]:
        try:
            return self._run(items)
        except Exception:
            if len(items) == 1:
                log.exception("Inference failed")
                return [RequestError("inference_failed", "Inference failed. The server's log has the cause.")]
        # Find the item at fault, so that its neighbours still get their answers.
        return [outcome for item in items for outcome in self._execute([item])]
