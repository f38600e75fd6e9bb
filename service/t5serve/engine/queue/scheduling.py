"""The scheduler, which chooses the next batch. It goes by sizes alone: no threads and no tensors.

There are two lanes. Small requests have the express lane to themselves, so they never wait for a large batch to
end. All others are served round-robin in the bulk lane, which runs several batches at once.
"""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from t5serve.engine.tasks.task import OUTPUTS, Task
from t5serve.runtime.device import Tuning

Lane = Literal["express", "bulk"]

# Below this length, padding a text costs less than another pass over the weights would.
SHORT_TEXT = 48


class Job:
    """A request in the queue. Its `future` gets the finished tasks, and cancelling it drops the steps that are left.

    The queue's lock guards everything else.
    """

    def __init__(self, tasks: Sequence[Task[Any]], max_held_bytes: int) -> None:
        self.future: Future[Sequence[Task[Any]]] = Future()
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        # Of the tasks that wait: the work of all their steps, and the work and the tokens of their next ones.
        self.waiting_work = 0.0
        self.next_work = 0.0
        self.waiting_tokens = 0
        unfinished = [task for task in tasks if task.step is not None]  # a repeated text needs no step
        for task in unfinished:
            self._count_as_waiting(task, +1)

        self._tasks = tasks
        # Longest first, so that texts of similar length meet in a batch.
        self._new = deque(sorted(unfinished, key=attrgetter("step.num_tokens"), reverse=True))
        self._started: deque[Task[Any]] = deque()
        self._num_unfinished = len(unfinished)
        self.cache_tokens = 0  # that its started tasks hold
        self._held_bytes = 0
        self._max_held_bytes = max_held_bytes

    def upcoming(self, free_cache_tokens: float) -> Iterator[Task[Any]]:
        """The tasks that may run now: the new ones that there is room for, or else those that have started.

        A job holds no more of the KV cache than is still free, so later requests find room too.
        """
        held_bytes = self._held_bytes
        cache_tokens = self.cache_tokens
        has_room = False
        for task in self._new:
            cache_tokens += task.cache_tokens
            if held_bytes >= self._max_held_bytes or cache_tokens > free_cache_tokens:
                break
            has_room = True
            yield task
            held_bytes += task.held_bytes
            free_cache_tokens -= task.cache_tokens
        if not has_room:
            yield from self._started

    def is_blocked(self, free_cache_tokens: float) -> bool:
        """Whether not even one of its sequences fits into the KV cache."""
        return bool(self._new) and not self.cache_tokens and self._new[0].cache_tokens > free_cache_tokens

    def take(self, task: Task[Any]) -> None:
        """Take the first of the upcoming tasks, to run its step."""
        if self._new and task is self._new[0]:
            self._new.popleft()
            self._held_bytes += task.held_bytes
            self.cache_tokens += task.cache_tokens
        else:
            self._started.popleft()
        self._count_as_waiting(task, -1)
        self.started_at = self.started_at or time.perf_counter()

    def hand_back(self, task: Task[Any], error: Exception | None) -> None:
        """Queue a task whose step has run for its next one, or finish it."""
        if error is not None:
            self.fail(error)
        if task.step is not None and not self.future.done():
            if task.step.group == OUTPUTS:
                self._started.appendleft(task)  # between the decoder's steps, it would split their batch
            else:
                self._started.append(task)
            self._count_as_waiting(task, +1)
            return
        self._release(task)
        self._num_unfinished -= 1
        if self._num_unfinished == 0:
            with suppress(InvalidStateError):  # the caller has left, or another task has failed
                self.future.set_result(self._tasks)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def release_waiting_tasks(self) -> None:
        while self._started:
            self._release(self._started.pop())

    def _release(self, task: Task[Any]) -> None:
        task.release()
        self._held_bytes -= task.held_bytes
        self.cache_tokens -= task.cache_tokens

    def _count_as_waiting(self, task: Task[Any], sign: int) -> None:
        assert task.step is not None
        self.waiting_work += sign * task.work
        self.next_work += sign * task.step.work
        self.waiting_tokens += sign * task.step.num_tokens


@dataclass(frozen=True)
class Batch:
    lane: Lane
    tasks: list[tuple[Job, Task[Any]]]


def lane_of(work: float, tuning: Tuning) -> Lane:
    """The lane for a request's work. Up to a third of a batch is small."""
    return "express" if work <= tuning.max_batch_tokens / 3 else "bulk"


def schedule(waiting: Sequence[Job], running: Mapping[Lane, int], tuning: Tuning, cache_tokens: int) -> Batch | None:
    """Choose the next batch, or None if nothing can start now. `cache_tokens` of the KV cache are in use.

    The caller moves the jobs that it serves to the back of `waiting`.
    """
    free_tokens = math.inf
    if tuning.cache_tokens is not None:
        free_tokens = tuning.cache_tokens - cache_tokens
        if any(job.is_blocked(free_tokens) for job in waiting):
            free_tokens = 0  # no other sequence starts, or short ones could keep a long one out for ever

    ready: dict[Lane, list[Job]] = {"express": [], "bulk": []}
    for job in waiting:
        if any(job.upcoming(free_tokens)):
            ready[lane_of(job.next_work, tuning)].append(job)

    if ready["express"] and running["express"] == 0:
        # The oldest, so that nobody starves, and then the smallest, so that a query passes a crowd of paragraphs.
        # A query waits for the running batch and then for its own, so each is half of a bulk batch.
        first, *others = ready["express"]
        smallest_first = sorted(others, key=attrgetter("next_work"))
        return Batch("express", _fill([first, *smallest_first], tuning.max_batch_tokens / 2, free_tokens, tuning))
    if ready["bulk"] and running["bulk"] < tuning.num_bulk_batches:
        return Batch("bulk", _fill(ready["bulk"], tuning.max_batch_tokens, free_tokens, tuning))
    return None


def _fill(jobs: Sequence[Job], max_work: float, free_tokens: float, tuning: Tuning) -> list[tuple[Job, Task[Any]]]:
    """Start with the first job's first step, however large, and add the others that fit."""
    batch: list[tuple[Job, Task[Any]]] = []
    group = None
    work = 0.0
    shortest = longest = 0
    for job in jobs:
        for task in job.upcoming(free_tokens):
            step = task.step
            assert step is not None
            lengths = (shortest, longest, step.num_tokens) if batch else (step.num_tokens,)
            if batch and (step.group != group or work + step.work > max_work):
                break
            if batch and tuning.pads and not _pads_little(len(batch) + 1, min(lengths), max(lengths), max_work):
                break
            batch.append((job, task))
            group = step.group
            work += step.work
            free_tokens -= step.cache_tokens
            shortest, longest = min(lengths), max(lengths)
    return batch


def _pads_little(num_texts: int, shortest: int, longest: int, max_tokens: float) -> bool:
    return num_texts * longest <= max_tokens and longest <= max(2 * shortest, SHORT_TEXT)
