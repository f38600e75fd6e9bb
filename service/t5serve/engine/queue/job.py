"""A request in the queue: a job, with one task for each of its inputs."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


@dataclass(frozen=True)
class Turn:
    """A task's next pass through a graph."""

    group: Hashable  # only turns of one group can share a batch
    num_tokens: int
    work: float  # in tokens: see cost.py


class Schedulable(Protocol):
    """All that the queue knows of a task."""

    turn: Turn | None  # None once the task is finished
    work: float  # of all its turns
    held_bytes: int  # what it holds from its first turn to its last

    def release(self) -> None:
        """Give back what it holds."""


Item = TypeVar("Item", bound=Schedulable)


class Job(Generic[Item]):
    """Cancelling `future` drops the turns that have not run. The queue's lock guards everything else."""

    def __init__(self, tasks: Sequence[Item], max_held_bytes: int) -> None:
        self.future: Future[None] = Future()
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        self.waiting_work = sum(task.work for task in tasks)
        self.next_work = sum(_turn_of(task).work for task in tasks)  # of one turn for each task that waits
        self.waiting_tokens = sum(_turn_of(task).num_tokens for task in tasks)

        # Longest first, so that texts of similar length meet in a batch.
        self._fresh = deque(sorted(tasks, key=lambda task: -_turn_of(task).num_tokens))
        self._started: deque[Item] = deque()
        self._indices = {id(task): index for index, task in enumerate(tasks)}  # by id, so as to keep no task alive
        self._num_unfinished = len(tasks)
        self._held_bytes = 0
        self._max_held_bytes = max_held_bytes

    def index_of(self, task: Item) -> int:
        return self._indices[id(task)]

    def upcoming(self) -> Iterator[Turn]:
        """The turns that may run now, in the order in which `take` gives their tasks."""
        if not self._can_start_another():
            yield from map(_turn_of, self._started)
            return
        held_bytes = self._held_bytes
        for task in self._fresh:
            if held_bytes >= self._max_held_bytes:
                return
            yield _turn_of(task)
            held_bytes += task.held_bytes

    def take(self) -> Item:
        if self._can_start_another():
            task = self._fresh.popleft()
            self._held_bytes += task.held_bytes
        else:
            task = self._started.popleft()
        self._count_as_waiting(task, -1)
        self.started_at = self.started_at or time.perf_counter()
        return task

    def hand_back(self, task: Item, error: Exception | None) -> None:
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
                self.future.set_result(None)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def drop_waiting_tasks(self) -> None:
        while self._started:
            self._started.pop().release()
        self._fresh.clear()

    def _can_start_another(self) -> bool:
        return bool(self._fresh) and self._held_bytes < self._max_held_bytes

    def _count_as_waiting(self, task: Item, sign: int) -> None:
        turn = _turn_of(task)
        self.waiting_work += sign * task.work
        self.next_work += sign * turn.work
        self.waiting_tokens += sign * turn.num_tokens


def _turn_of(task: Schedulable) -> Turn:
    assert task.turn is not None
    return task.turn
