"""Which tasks run next. This goes by sizes alone: no threads and no tensors.

There are two lanes. Small requests have the express lane to themselves, so they never wait for a large batch to
end. All others take turns in the bulk lane, which runs several batches at once.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from t5serve.engine.tasks.task import Task, Turn
from t5serve.runtime.device import Tuning

Lane = Literal["express", "bulk"]

# Below this length, padding a text costs less than another pass over the weights would.
SHORT_TEXT = 48


class Job:
    """A request in the queue. Its `future` gets the finished tasks, and cancelling it drops the turns that are left.

    The queue's lock guards everything else.
    """

    def __init__(self, tasks: Sequence[Task[Any]], max_held_bytes: int) -> None:
        self.future: Future[Sequence[Task[Any]]] = Future()
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        # Of the tasks that wait: the work of all their turns, and the work and the tokens of their next ones.
        self.waiting_work = 0.0
        self.next_work = 0.0
        self.waiting_tokens = 0
        unfinished = [task for task in tasks if task.turn is not None]  # a repeated text needs no turn
        for task in unfinished:
            self._count_as_waiting(task, +1)

        self._tasks = tasks
        # Longest first, so that texts of similar length meet in a batch.
        self._fresh = deque(sorted(unfinished, key=attrgetter("turn.num_tokens"), reverse=True))
        self._started: deque[Task[Any]] = deque()
        self._num_unfinished = len(unfinished)
        self._held_bytes = 0
        self._max_held_bytes = max_held_bytes

    def upcoming(self) -> Iterator[Turn]:
        """The turns that may run now, in the order in which `take` gives their tasks."""
        can_start_another = self._fresh and self._held_bytes < self._max_held_bytes
        held_bytes = self._held_bytes
        for task in self._fresh if can_start_another else self._started:
            assert task.turn is not None
            yield task.turn
            held_bytes += task.held_bytes
            if can_start_another and held_bytes >= self._max_held_bytes:
                return

    def take(self) -> Task[Any]:
        if self._fresh and self._held_bytes < self._max_held_bytes:
            task = self._fresh.popleft()
            self._held_bytes += task.held_bytes
        else:
            task = self._started.popleft()
        self._count_as_waiting(task, -1)
        self.started_at = self.started_at or time.perf_counter()
        return task

    def hand_back(self, task: Task[Any], error: Exception | None) -> None:
        """The task has had its turn."""
        if error is not None:
            self.fail(error)
        if task.turn is not None and not self.future.done():
            self._started.append(task)
            self._count_as_waiting(task, +1)
            return
        task.release()
        self._held_bytes -= task.held_bytes
        self._num_unfinished -= 1
        if self._num_unfinished == 0:
            with suppress(InvalidStateError):  # the caller has left, or another task has failed
                self.future.set_result(self._tasks)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def release_waiting_tasks(self) -> None:
        while self._started:
            self._started.pop().release()

    def _count_as_waiting(self, task: Task[Any], sign: int) -> None:
        assert task.turn is not None
        self.waiting_work += sign * task.work
        self.next_work += sign * task.turn.work
        self.waiting_tokens += sign * task.turn.num_tokens


@dataclass(frozen=True)
class Choice:
    lane: Lane
    counts: dict[Job, int]  # how many of each job's upcoming turns to take


def lane_of(work: float, tuning: Tuning) -> Lane:
    """A request of up to a third of a batch is small."""
    return "express" if work <= tuning.max_batch_tokens / 3 else "bulk"


def choose_batch(line: Sequence[Job], running: Mapping[Lane, int], tuning: Tuning) -> Choice | None:
    """None if nothing can start now. The caller moves the jobs that it serves to the back of the line."""
    ready: dict[Lane, list[Job]] = {"express": [], "bulk": []}
    for job in line:
        if any(job.upcoming()):
            ready[lane_of(job.next_work, tuning)].append(job)

    if ready["express"] and running["express"] == 0:
        # The first in line, so that nobody starves, and then the smallest, so that a query passes a crowd of
        # paragraphs. A query waits for the running batch and then for its own, so each is half of a bulk batch.
        first, *others = ready["express"]
        smallest_first = sorted(others, key=attrgetter("next_work"))
        return Choice("express", _fill([first, *smallest_first], tuning.max_batch_tokens / 2, tuning))
    if ready["bulk"] and running["bulk"] < tuning.num_bulk_batches:
        return Choice("bulk", _fill(ready["bulk"], tuning.max_batch_tokens, tuning))
    return None


def _fill(line: Sequence[Job], max_work: float, tuning: Tuning) -> dict[Job, int]:
    """Start with the first turn in the line, however large, and add the others that fit."""
    counts: dict[Job, int] = {}
    batch: list[Turn] = []
    work = 0.0
    shortest = longest = 0
    for job in line:
        for turn in job.upcoming():
            lengths = (shortest, longest, turn.num_tokens) if batch else (turn.num_tokens,)
            if batch and (turn.group != batch[0].group or work + turn.work > max_work):
                break
            if batch and tuning.pads and not _pads_little(len(batch) + 1, min(lengths), max(lengths), max_work):
                break
            batch.append(turn)
            work += turn.work
            shortest, longest = min(lengths), max(lengths)
            counts[job] = counts.get(job, 0) + 1
    return counts


def _pads_little(num_texts: int, shortest: int, longest: int, max_tokens: float) -> bool:
    return num_texts * longest <= max_tokens and longest <= max(2 * shortest, SHORT_TEXT)
