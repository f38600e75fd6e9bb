"""The queue, and the threads that run its batches.

This is dynamic batching with no timer: a batch takes whatever waits when its lane comes free, so a lone request
starts at once.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Generic

from t5serve.engine.queue.admission import check_queue
from t5serve.engine.queue.job import Item, Job
from t5serve.engine.queue.scheduling import Lane, choose_batch
from t5serve.errors import DeviceLost, RequestError
from t5serve.runtime.device import Tuning

log = logging.getLogger("t5serve")

Outcomes = Sequence[Exception | None]  # for each task of a batch, the error that is its alone


def stopped_error() -> RequestError:
    return RequestError("unavailable", "Inference has stopped.", "try again after a restart")


class Queue(Generic[Item]):
    def __init__(self, run: Callable[[list[Item]], Outcomes], tuning: Tuning, max_waiting_tokens: int) -> None:
        """`run` gives each task of a batch one turn."""
        self._run = run
        self._tuning = tuning
        self._max_waiting_tokens = max_waiting_tokens
        self._line: dict[Job[Item], None] = {}  # an ordered set of the jobs that are not done
        self._running: dict[Lane, int] = {"express": 0, "bulk": 0}
        self._closed = False
        self._changed = threading.Condition()
        self._workers = []
        for _ in range(1 + tuning.num_bulk_batches):
            worker = threading.Thread(target=self._work, name="inference", daemon=True)
            worker.start()
            self._workers.append(worker)

    @property
    def alive(self) -> bool:
        return not self._closed

    def num_waiting_tokens(self) -> int:
        with self._changed:
            return sum(job.waiting_tokens for job in self._line)

    def check_room(self, work: float) -> None:
        with self._changed:
            if self._closed:
                raise stopped_error()
            waiting = [job.waiting_work for job in self._line]
        check_queue(work, waiting, self._tuning, self._max_waiting_tokens)

    def submit(self, job: Job[Item]) -> None:
        with self._changed:
            self.check_room(job.waiting_work)
            self._line[job] = None
            job.future.add_done_callback(lambda _: self._remove(job))
            self._changed.notify()

    def close(self) -> None:
        """Finish the accepted work, and stop."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()

    def _remove(self, job: Job[Item]) -> None:
        with self._changed:
            del self._line[job]
            job.drop_waiting_tasks()
            if self._closed:
                self._changed.notify_all()

    def _work(self) -> None:
        try:
            while self._step():
                pass
        except BaseException:
            log.exception("Inference has died")
            with self._changed:
                self._closed = True
                for job in list(self._line):
                    job.fail(stopped_error())
                self._changed.notify_all()

    def _step(self) -> bool:
        """Schedule, run and finish one batch. False once the queue is closed and empty."""
        with self._changed:
            while not (choice := choose_batch(list(self._line), self._running, self._tuning)):
                if self._closed and not self._line:
                    return False
                self._changed.wait()
            batch = self._take(choice.counts)
            self._running[choice.lane] += 1
            if any(job.waiting_tokens for job in self._line):
                self._changed.notify()  # another worker may find a batch too

        outcomes = self._run_apart_on_failure(batch)

        with self._changed:
            self._running[choice.lane] -= 1
            for (job, task), error in zip(batch, outcomes, strict=True):
                job.hand_back(task, error)
        return True

    def _take(self, counts: dict[Job[Item], int]) -> list[tuple[Job[Item], Item]]:
        batch = []
        for job, count in counts.items():
            for _ in range(count):
                batch.append((job, job.take()))
            self._line[job] = self._line.pop(job)  # to the back of the line
        return batch

    def _run_apart_on_failure(self, batch: list[tuple[Job[Item], Item]]) -> Outcomes:
        """A batch that fails runs again in halves. That fits it into memory, or finds the task at fault."""
        try:
            return self._run([task for _, task in batch])
        except DeviceLost:
            raise
        except Exception as error:
            if len(batch) == 1:
                log.exception("Inference failed")
                [(job, task)] = batch
                index = job.index_of(task)
                cause = f"Input {index} made inference fail. The log has the cause."
                return [RequestError("inference_failed", cause, index=index)]
            log.warning("A batch of %d failed, and runs again in halves: %r", len(batch), error)
        # Only here is the error gone, and with it the frames that hold the failed run's memory.
        middle = len(batch) // 2
        return [*self._run_apart_on_failure(batch[:middle]), *self._run_apart_on_failure(batch[middle:])]
