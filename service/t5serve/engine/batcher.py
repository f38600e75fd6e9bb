"""Merge concurrent requests into batches, and run them on one thread.

There is no timer: a batch is whatever waits when the previous one ends, so a lone request starts at once.
"""

import logging
import threading
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Generic, TypeVar

from t5serve.engine.scheduling import Waiting, choose_batch
from t5serve.errors import RequestError

log = logging.getLogger("t5serve")

Item = TypeVar("Item", bound=Sized)
Result = TypeVar("Result")


class _Job(Generic[Item, Result]):
    """One request: its items that have not run yet, and the results of those that have."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        self.pending = sorted(range(len(items)), key=lambda index: len(items[index]))
        self.lengths = [len(items[index]) for index in self.pending]
        self.num_tokens = sum(self.lengths)
        self.results: dict[int, Result] = {}
        self.future: Future[list[Result]] = Future()

    def take_longest(self) -> int:
        self.num_tokens -= self.lengths.pop()
        return self.pending.pop()

    def settle(self, index: int, outcome: Result | Exception) -> None:
        with suppress(InvalidStateError):  # the caller has left, or another of its items has failed
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
                return
            self.results[index] = outcome
            if len(self.results) == len(self.items):
                self.future.set_result([self.results[index] for index in range(len(self.items))])


class Batcher(Generic[Item, Result]):
    def __init__(self, run: Callable[[list[Item]], Sequence[Result | Exception]], max_tokens: int) -> None:
        """`run` gives, for each item of a batch, its result or its own error. `len(item)` is its tokens."""
        self._run, self._max_tokens = run, max_tokens
        self._line: list[_Job[Item, Result]] = []
        self._overtaken = 0
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="inference", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._closed

    def submit(self, items: Sequence[Item]) -> Future[list[Result]]:
        """The results, in the order of `items`. Cancelling the future drops the items that have not run."""
        job: _Job[Item, Result] = _Job(items)
        with self._changed:
            if not self.alive:
                raise RequestError("unavailable", "Inference has stopped. Try again when the server is back.")
            self._line.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        """Finish the accepted work, and stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._run_next_batch():
            pass

    def _run_next_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._line or self._closed)
            self._line = [job for job in self._line if not job.future.done()]
            if not self._line:
                return not self._closed
            waiting = [Waiting(job.lengths, job.num_tokens) for job in self._line]
            counts, self._overtaken = choose_batch(waiting, self._max_tokens, self._overtaken)
            served = {self._line[place]: count for place, count in counts.items()}
            batch = [(job, job.take_longest()) for job, count in served.items() for _ in range(count)]
            self._line = [job for job in self._line if job not in served]
        self._execute(batch)
        with self._changed:  # to the back of the line, behind those that came meanwhile
            self._line += [job for job in served if job.pending]
        return True

    def _execute(self, batch: list[tuple[_Job[Item, Result], int]]) -> None:
        try:
            outcomes = self._run([job.items[index] for job, index in batch])
        except Exception:
            if len(batch) > 1:  # find the item at fault, so that its neighbours still get their answers
                for entry in batch:
                    self._execute([entry])
                return
            log.exception("Inference failed")
            outcomes = [RequestError("inference_failed", "Inference failed. The server's log has the cause.")]
        for (job, index), outcome in zip(batch, outcomes, strict=True):
            job.settle(index, outcome)
