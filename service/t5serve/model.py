"""`Model`: the shared methods, answered by an engine in this process."""

import os
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson

from t5serve.bundle.source import DEFAULT_MODEL
from t5serve.client.backend import Route
from t5serve.client.methods import Methods
from t5serve.client.replies import widen_bfloat16
from t5serve.engine.cost import Allowance, ReplyForm
from t5serve.engine.engine import Engine, Pending
from t5serve.engine.limits import Limits
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, RerankRequest
from t5serve.engine.validation import validate
from t5serve.errors import Error, SetupError
from t5serve.opening import open_engine
from t5serve.results import BiasResult, DecodeResult, EncodeResult, RerankResult
from t5serve.settings import ModelSettings

# A call is split into requests of at most this size, so that `iter_encode` takes bounded memory.
# That refuses nothing: a request with one input has no limit.
REQUEST_INPUTS = 2048
REQUEST_RESULT_BYTES = 256 * 2**20
CLOSED = "This model is closed. Open a new one."


class Model(Methods):
    """Runs MODEL, a Hugging Face id, a checkpoint or a bundle, in this process. A refusal raises `Error`.

    `options` are those of `t5serve serve` that are not about HTTP, such as `precision`, `decoder` and `device`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        given = {name: _expand_path(value) for name, value in {"model": model, **options}.items()}
        try:
            backend = EngineBackend(validate(ModelSettings, given))
        except SetupError as error:
            raise Error(str(error)) from None
        super().__init__(backend)


@dataclass(frozen=True)
class Queued:
    """A request in the engine's queue."""

    pending: Pending[Any]

    def result(self) -> list[Any]:
        try:
            return [_for_the_caller(result) for result in self.pending.results()]
        except Error as error:
            raise _plain(error) from None
        except CancelledError:
            raise Error(CLOSED, "unavailable") from None

    def cancel(self) -> None:
        self.pending.job.future.cancel()


class EngineBackend:
    def __init__(self, settings: ModelSettings) -> None:
        engine = open_engine(settings, Limits.in_process(settings))
        self._engine: Engine | None = engine
        self._request_limits = engine.limits.model_copy(update={"max_response_bytes": REQUEST_RESULT_BYTES})
        self._futures: weakref.WeakSet[Future[None]] = weakref.WeakSet()
        self._futures_lock = threading.Lock()
        # The engine's threads would keep it alive, so a notebook cell that is run again would hold two models.
        self._stop = weakref.finalize(self, _stop, engine, self._futures, self._futures_lock)

    def for_one_call(self) -> Self:
        return self

    def max_inputs(self) -> int:
        return REQUEST_INPUTS

    def submit(self, route: Route, body: bytes) -> Queued | Future[list[Any]]:
        try:
            pending = self._queue(route, orjson.loads(body))
        except Error as error:  # it is raised at its turn, as a server's would be
            refused: Future[list[Any]] = Future()
            refused.set_exception(_plain(error))
            return refused
        with self._futures_lock:
            self._futures.add(pending.job.future)
        return Queued(pending)

    def bias(self, query: dict[str, Any]) -> BiasResult:
        try:
            result = self._open_engine().bias(validate(BiasRequest, query))
        except Error as error:
            raise _plain(error) from None
        # The engine's are read-only views.
        return replace(result, **{name: tensor.copy() for name, tensor in _tensors(result).items()})

    def info(self) -> dict[str, Any]:
        info = self._open_engine().info
        return info.model_dump(mode="json") | {"limits": {"max_length": info.limits["max_length"]}}

    def refusal(self, message: str, param: str) -> Error:
        return Error(message, "invalid_value", param)

    def close(self) -> None:
        self._engine = None
        self._stop()

    def _open_engine(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise Error(CLOSED, "unavailable")
        return engine

    def _queue(self, route: Route, fields: dict[str, Any]) -> Pending[Any]:
        engine = self._open_engine()
        if route == "rerank":
            return engine.rerank(validate(RerankRequest, fields))
        allowance = None
        if len(fields.get("text") or fields["input_ids"]) > 1:
            allowance = Allowance(self._request_limits, ReplyForm(), lease=None)
        if route == "decode":
            return engine.decode(validate(DecodeRequest, fields), allowance)
        return engine.encode(validate(EncodeRequest, fields), allowance)


def _expand_path(value: object) -> object:
    """A path becomes the string that a shell would have passed to the command."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith("~/")):
        return str(Path(value).expanduser())
    return value


def _stop(engine: Engine, futures: Iterable[Future[None]], lock: threading.Lock) -> None:
    """The engine would finish what an abandoned `iter_encode` has left in its queue."""
    with lock:
        for future in futures:
            future.cancel()
    engine.close()


def _for_the_caller(result: EncodeResult | DecodeResult | RerankResult) -> EncodeResult | DecodeResult | float:
    if isinstance(result, RerankResult):
        return result.score
    widened: dict[str, Any] = {}
    for name, tensor in _tensors(result).items():
        if tensor.dtype == np.uint16:
            widened[name] = widen_bfloat16(tensor)
    return replace(result, **widened) if widened else result


def _tensors(result: object) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}


def _plain(error: Error) -> Error:
    """The engine's own kind cannot be pickled, and its traceback would keep the request's tensors alive."""
    return Error(str(error), error.code, error.param, error.index)
