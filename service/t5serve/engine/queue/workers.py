"""The queue, and the threads that run its batches.

This is dynamic batching with no timer: a batch takes whatever waits when its lane comes free, so a lone request
starts at once.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from t5serve.engine.queue.scheduling import Job, Lane, lane_of, schedule
from t5serve.engine.tasks.task import Task
from t5serve.errors import DeviceLost, RequestError, SetupError, raise_limit
from t5serve.runtime.device import Tuning

log = logging.getLogger("t5serve")

Outcomes = Sequence[Exception | None]  # for each task of a batch, the error that is its alone

WORKER_NAME = "inference"


def stopped_error() -> RequestError:
    return RequestError("unavailable", "Inference has stopped.", "try again after a restart")


class Queue:
    def __init__(self, run: Callable[[list[Task[Any]]], Outcomes], tuning: Tuning, max_waiting_tokens: int) -> None:
        """`run` runs the next step of each task of a batch."""
        self._run = run
        self._tuning = tuning
        self._max_waiting_tokens = max_waiting_tokens
        self._waiting: dict[Job, None] = {}  # an ordered set
        self._running: dict[Lane, int] = {"express": 0, "bulk": 0}
        self._closed = False
        self._changed = threading.Condition()
        self._workers = []
        for _ in range(1 + tuning.num_bulk_batches):
            worker = threading.Thread(target=self._work, name=WORKER_NAME, daemon=True)
            try:
                worker.start()
            except RuntimeError:
                self.close()
                raise SetupError("No thread can be started. Raise the limits of `ulimit -v` and `ulimit -u`.") from None
            self._workers.append(worker)

    @property
    def alive(self) -> bool:
        return not self._closed

    def num_waiting_tokens(self) -> int:
        with self._changed:
            return sum(job.waiting_tokens for job in self._live_jobs())

    def check_room(self, work: float) -> None:
        """Refuse a request that would wait for too much.

        A small request waits only for other small ones. The rest are served round-robin, so of each other request it
        waits for one batch, or for as much work as it has itself. None counts for over half the limit, or one would
        shut out the next.
        """
        with self._changed:
            if self._closed:
                raise stopped_error()
            waiting = [job.waiting_work for job in self._live_jobs()]
        if lane_of(work, self._tuning) == "express":
            waiting = [other for other in waiting if lane_of(other, self._tuning) == "express"]
        most_of_each = min(max(work, self._tuning.max_batch_tokens), self._max_waiting_tokens / 2)
        if sum(min(other, most_of_each) for other in waiting) >= self._max_waiting_tokens:
            cause = f"The queue is at its limit of {self._max_waiting_tokens} tokens."
            raise RequestError("overloaded", cause, "try again shortly", raise_limit("max_queue_tokens"))

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room(job.waiting_work)
            self._waiting[job] = None
            self._changed.notify()

    def close(self, *, finish_work: bool = True) -> None:
        """Accept no more jobs, and wait for the workers to stop."""
        with self._changed:
            self._closed = True
            if not finish_work:
                for job in self._waiting:
                    job.future.cancel()
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _live_jobs(self) -> list[Job]:
        """The jobs that are not done. The others leave the queue here, once their running steps have ended.

        Cancelling a job touches nothing but its future, so it is safe anywhere: the garbage collector may do it on a
        worker, in the middle of a step.
        """
        live = []
        for job in list(self._waiting):
            if not job.future.done():
                live.append(job)
                continue
            job.release_waiting_tasks()
            if not job.cache_tokens:
                del self._waiting[job]
        return live

    def _work(self) -> None:
        try:
            while self._step():
                pass
        except BaseException:
            log.exception("Inference has died")
            with self._changed:
                self._closed = True
                for job in self._waiting:
                    job.fail(stopped_error())
                self._changed.notify_all()

    def _step(self) -> bool:
        """Schedule, run and finish one batch. False once the queue is closed and empty."""
        with self._changed:
            while True:
                jobs = self._live_jobs()
                cache_tokens = sum(map(attrgetter("cache_tokens"), self._waiting))
                if batch := schedule(jobs, self._running, self._tuning, cache_tokens):
                    break
                if self._closed and not self._waiting:
                    self._changed.notify_all()
                    return False
                self._changed.wait()
            tasks = []
            for job, task in batch.tasks:
                job.take(task)
                tasks.append(task)
                self._waiting[job] = self._waiting.pop(job)  # to the back
            self._running[batch.lane] += 1
            if any(map(attrgetter("waiting_tokens"), self._waiting)):
                self._changed.notify()  # another worker may find a batch too

        outcomes = self._run_or_bisect(tasks)

        with self._changed:
            self._running[batch.lane] -= 1
            for (job, task), error in zip(batch.tasks, outcomes, strict=True):
                job.hand_back(task, error)
        return True

    def _run_or_bisect(self, tasks: list[Task[Any]]) -> Outcomes:
        """Run a batch, and if it fails, each half. That fits it into memory, or finds the task at fault."""
        try:
            return self._run(tasks)
        except DeviceLost:
            raise
        except Exception as error:
            if len(tasks) == 1:
                log.exception("Inference failed")
                cause = "made inference fail. The log has the cause."
                return [RequestError("inference_failed", cause, index=tasks[0].index)]
            log.warning("A batch of %d failed, and runs again in halves: %r", len(tasks), error)
        # Only here is the error gone, and with it the frames that hold the failed run's memory.
        middle = len(tasks) // 2
        return [*self._run_or_bisect(tasks[:middle]), *self._run_or_bisect(tasks[middle:])]
