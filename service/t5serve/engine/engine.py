"""The engine's front. HTTP, `Model` and the file job are three thin callers of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self

from t5serve.bundle.folder import Bundle
from t5serve.engine.cost import BYTES_PER_TOKEN, Allowance, ReplyForm
from t5serve.engine.info import Info, describe
from t5serve.engine.limits import Limits
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.metrics import Metrics
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.outputs.bias import describe_bias
from t5serve.engine.queue.job import Job
from t5serve.engine.queue.workers import Queue
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, RerankRequest, TokenizeRequest, as_list
from t5serve.engine.tasks.decode import plan_decode
from t5serve.engine.tasks.encode import plan_encode
from t5serve.engine.tasks.rerank import plan_rerank
from t5serve.engine.tasks.task import Result, Task, run_turn
from t5serve.results import BiasResult, DecodeResult, EncodeResult, RerankResult, TokenizeResult
from t5serve.runtime.session import Session

# The KV caches of one request's sequences take up to this much at a time, and later sequences wait for room.
MAX_HELD_BYTES = 2**28
# Prose has about 4, so the work that is guessed from a request's characters is too low, if anything.
MOST_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class Pending(Generic[Result]):
    """A request that is in the queue. `job.future.cancel()` drops what has not run."""

    tasks: Sequence[Task[Result]]
    job: Job[Task[Any]]

    @property
    def num_tokens(self) -> int:
        return sum(task.num_tokens for task in self.tasks)

    def results(self) -> Iterator[Result]:
        """Waits, and then gives one result for each input, in order. bfloat16 tensors are their bits, as uint16."""
        self.job.future.result()
        return (task.result() for task in self.tasks)


class Engine:
    """Its methods may be called from any thread. Use it in a `with` block, or `close` it.

    A request is tokenized and checked in its caller's thread, so that bad input fails alone, and then queued.
    """

    def __init__(self, bundle: Bundle, session: Session, limits: Limits, mono_t5: MonoT5 | None = None) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self._model = LoadedBundle(bundle, session, limits)
        self._mono_t5 = mono_t5 or MonoT5()
        self._unmetered = partial(Allowance, limits, ReplyForm(), None)
        self.info: Info = describe(self._model, limits, bundle.fingerprint)
        run = partial(run_turn, session, self.metrics)
        self._queue: Queue[Task[Any]] = Queue(run, session.tuning, limits.max_queue_tokens)
        self.metrics.queue_tokens.set_function(self._queue.num_waiting_tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finishes the accepted work."""
        self._queue.close()

    @property
    def alive(self) -> bool:
        return self._queue.alive

    def encode(self, request: EncodeRequest, allowance: Allowance | None = None) -> Pending[EncodeResult]:
        return self._submit(partial(plan_encode, self._model, request), request.reading_size(), allowance)

    def decode(self, request: DecodeRequest, allowance: Allowance | None = None) -> Pending[DecodeResult]:
        return self._submit(partial(plan_decode, self._model, request), request.reading_size(), allowance)

    def rerank(self, request: RerankRequest, allowance: Allowance | None = None) -> Pending[RerankResult]:
        """The results are in the documents' order, not yet by score."""
        plan = partial(plan_rerank, self._model, request, self._mono_t5)
        return self._submit(plan, request.reading_size(), allowance)

    def bias(self, request: BiasRequest, allowance: Allowance | None = None) -> BiasResult:
        """Its matrices are read-only views."""
        return describe_bias(request, self._model.arch, self._model.bias_tables, allowance or self._unmetered())

    def tokenize(self, request: TokenizeRequest, allowance: Allowance) -> Iterator[TokenizeResult]:
        tokenizer = self._model.tokenizer
        texts = as_list(request.text)
        self.limits.check_texts(texts, "text")
        num_tokens = 0
        for encoding in tokenizer.split(texts):
            ids = tokenizer.ids_of(encoding)
            num_tokens += len(ids)
            allowance.check_reply(num_tokens * BYTES_PER_TOKEN, ["send fewer or shorter texts"])
            allowance.take(len(ids) * BYTES_PER_TOKEN)
            yield tokenizer.describe(tokenizer.whole(encoding, ids))

    def _submit(
        self, plan: Callable[[Allowance], Sequence[Task[Result]]], num_characters: int, allowance: Allowance | None
    ) -> Pending[Result]:
        """`plan` tokenizes and checks the request. A full queue refuses it before that work is spent."""
        allowance = allowance or self._unmetered()
        self._queue.check_room(num_characters // MOST_CHARACTERS_PER_TOKEN)
        tasks = plan(allowance)
        held_bytes = [task.held_bytes for task in tasks]
        max_held_bytes = min(MAX_HELD_BYTES, -(-self.limits.max_inflight_bytes // 2))
        allowance.take(min(sum(held_bytes), max_held_bytes + max(held_bytes)))
        job: Job[Task[Any]] = Job(tasks, max_held_bytes)
        self._queue.submit(job)
        allowance.on_abandon(job.future.cancel)
        return Pending(tasks, job)
