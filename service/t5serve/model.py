"""`Model`: the methods that it shares with `Client`, answered by an engine in this process."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from t5serve.bundle.options import DEFAULT_MODEL
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.queue.workers import WORKER_NAME
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, RerankRequest, TokenizeRequest
from t5serve.engine.tasks.task import Task, results_of, unknown_share
from t5serve.engine.validation import validate
from t5serve.errors import SetupError
from t5serve.loader import open_engine
from t5serve.settings import ModelSettings
from t5serve_client.backend import Reply, Route, Submission
from t5serve_client.errors import Error
from t5serve_client.methods import Methods
from t5serve_client.results import BiasResult, tensors_of

# A call is split into requests, and a request's tasks into slices, so that `iter_encode` takes bounded memory.
REQUEST_INPUTS = 2048
SLICE_RESULT_BYTES = 256 * 2**20
REQUESTS: dict[Route, type[EncodeRequest | DecodeRequest | RerankRequest]] = {
    "encode": EncodeRequest,
    "decode": DecodeRequest,
    "rerank": RerankRequest,
}
CLOSED = "This model is closed. Open a new one."
ONE_PROCESS = (
    "A Model runs on threads of the process that opened it, and cannot be used in another. "
    "Open it in the process that uses it, or start a server and give each process a Client."
)


class Model(Methods):
    """Runs MODEL, a Hugging Face id, a checkpoint or a bundle, in this process. Bad input raises `Error`.

    `options` are those of `t5serve serve` that are not about HTTP, such as `precision`, `decoder` and `device`.
    """

    _max_inputs = REQUEST_INPUTS

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        given = {name: _expand_path(value) for name, value in {"model": model, **options}.items()}
        settings = validate(ModelSettings, given)
        try:
            engine = open_engine(settings, Limits.in_process(settings))
        except SetupError as error:
            raise Error(str(error)) from None
        self._engine: Engine | None = engine
        self._process_id = os.getpid()
        # The engine's threads would keep it alive, so a notebook cell that is run again would hold two models.
        self._stop = weakref.finalize(self, _stop, engine, self._process_id)

    def __reduce__(self) -> NoReturn:
        raise Error(ONE_PROCESS, "unavailable")

    def close(self) -> None:
        if os.getpid() == self._process_id:
            self._engine = None
            self._stop()

    def info(self) -> dict[str, Any]:
        info = self._running_engine().info
        return info.model_dump(mode="json") | {"limits": {"max_length": info.limits["max_length"]}}

    def _submit(self, route: Route, fields: dict[str, Any]) -> Submission:
        engine = self._running_engine()
        try:
            if route == "tokenize":
                return FinishedSubmission(list(engine.tokenize(validate(TokenizeRequest, fields))))
            tasks, cost = engine.plan(validate(REQUESTS[route], fields))
            has_one_input = tasks[-1].index == 0
            slices = deque([tasks] if has_one_input else _slice_tasks(tasks, cost.result_bytes()))
            return EngineSubmission(engine, route, engine.submit(slices.popleft()).future, slices)
        except Error as error:  # it is raised at its turn, as a server's would be
            return FinishedSubmission(error.with_traceback(None))  # its frames would keep the request alive

    def _bias(self, query: dict[str, Any]) -> BiasResult:
        result = self._running_engine().bias(validate(BiasRequest, query))
        copies: dict[str, Any] = {name: view.copy() for name, view in tensors_of(result).items()}
        return replace(result, **copies)

    def _running_engine(self) -> Engine:
        if os.getpid() != self._process_id:
            raise Error(ONE_PROCESS, "unavailable")
        engine = self._engine
        if engine is None:
            raise Error(CLOSED, "unavailable")
        return engine


@dataclass
class FinishedSubmission(Submission):
    outcome: list[Any] | Error

    def receive(self) -> Reply:
        return Reply(self.outcome)

    def cancel(self) -> None:
        """Nothing is left to cancel."""


@dataclass
class EngineSubmission(Submission):
    """Runs a request's tasks one slice at a time. The next slice starts when the results of the last are taken."""

    engine: Engine
    route: Route
    future: Future[Sequence[Task[Any]]]  # of the slice that is running
    waiting_slices: deque[Sequence[Task[Any]]]
    num_received: int = 0

    def receive(self) -> Reply:
        try:
            error = self.future.exception()
        except CancelledError:
            raise Error(CLOSED, "unavailable") from None
        if isinstance(error, Error):
            if error.index is not None:
                error.index -= self.num_received
            return Reply(error.with_traceback(None))  # its frames would keep the request's tensors alive
        tasks = self.future.result()
        if self.waiting_slices:
            self.future = self.engine.submit(self.waiting_slices.popleft()).future
        results = list(results_of(tasks))
        self.num_received += len(results)
        if self.route == "rerank":
            results = [result.score for result in results]
        return Reply(results, unknown_share=unknown_share(tasks))

    def cancel(self) -> None:
        self.future.cancel()


def _slice_tasks(tasks: Sequence[Task[Any]], result_bytes: int) -> list[Sequence[Task[Any]]]:
    """Split tasks into slices whose results fit in `SLICE_RESULT_BYTES`. One input's tasks stay in one slice."""
    if result_bytes <= SLICE_RESULT_BYTES:
        return [tasks]
    max_values = sum(task.num_values for task in tasks) * SLICE_RESULT_BYTES / result_bytes
    slices = []
    start = 0
    num_values = 0
    for position, task in enumerate(tasks):
        if num_values + task.num_values > max_values and position > start and task.index != tasks[position - 1].index:
            slices.append(tasks[start:position])
            start = position
            num_values = 0
        num_values += task.num_values
    return [*slices, tasks[start:]]


def _expand_path(value: object) -> object:
    """Turn a path into the string that a shell would have passed to the command."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith("~/")):
        return str(Path(value).expanduser())
    return value


def _stop(engine: Engine, process_id: int) -> None:
    """Close the engine. The garbage collector may call this on any thread, even on a worker that closing waits for."""
    if os.getpid() != process_id:
        return
    if threading.current_thread().name == WORKER_NAME:
        threading.Thread(target=engine.close, kwargs={"finish_work": False}, daemon=False).start()
    else:
        engine.close(finish_work=False)
