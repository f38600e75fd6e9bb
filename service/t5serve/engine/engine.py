"""The engine's front. A request's whole way is:

tasks, cost = engine.plan(request)  # tokenize and check it
admit(cost)                         # the caller's own limits, if it has any
job = engine.submit(tasks)          # run them, in batches with those of other requests
results = results_of(job.future.result())
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.engine.cost import Charge, Cost
from t5serve.engine.info import Info, describe
from t5serve.engine.limits import Limits
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.metrics import Metrics
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.outputs.bias import bias_cost, describe_bias
from t5serve.engine.queue.scheduling import Job
from t5serve.engine.queue.workers import Outcomes, Queue
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, RerankRequest, TokenizeRequest, as_list
from t5serve.engine.reranker import why_no_reranker
from t5serve.engine.tasks.decode import plan_decode
from t5serve.engine.tasks.encode import merge_repeats, plan_encode
from t5serve.engine.tasks.rerank import plan_rerank
from t5serve.engine.tasks.sequence import SequenceTask
from t5serve.engine.tasks.task import DECODER, Task, results_of
from t5serve.engine.tasks.windows import plan_windows
from t5serve.errors import RequestError
from t5serve.runtime.session import Session
from t5serve_client.results import BiasResult, TokenizeResult

Request = EncodeRequest | DecodeRequest | RerankRequest
Output = TypeVar("Output")

# The KV caches of one request's sequences take up to this much at a time, and later sequences wait for room.
MAX_HELD_BYTES = 2**28
# Prose has about 4, so the work that is guessed from a request's characters is too low, if anything.
MOST_CHARACTERS_PER_TOKEN = 8


class Engine:
    """Its methods may be called from any thread. Use it in a `with` block, or `close` it."""

    def __init__(self, bundle: Bundle, session: Session, limits: Limits, mono_t5: MonoT5 | None = None) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self._session = session
        self._model = LoadedBundle(bundle, session, limits, mono_t5 or MonoT5())
        self._max_held_bytes = min(MAX_HELD_BYTES, -(-limits.max_inflight_bytes // 2))
        self._no_reranker = why_no_reranker(self._model)
        self.info: Info = describe(self._model, can_rerank=self._no_reranker is None)
        self._queue = Queue(self._run_batch, session.tuning, limits.max_queue_tokens)
        self.metrics.queue_tokens.set_function(self._queue.num_waiting_tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, *, finish_work: bool = True) -> None:
        self._queue.close(finish_work=finish_work)

    @property
    def alive(self) -> bool:
        return self._queue.alive

    def plan(self, request: Request, charge: Charge | None = None) -> tuple[Sequence[Task[Any]], Cost]:
        """Runs in the caller's thread, so bad input fails alone. A full queue refuses before the tokenizing."""
        self._queue.check_room(request.reading_size() // MOST_CHARACTERS_PER_TOKEN)
        tasks: Sequence[Task[Any]]
        match request:
            case EncodeRequest(window=None):
                tasks, cost = plan_encode(self._model, request, charge)
            case EncodeRequest():
                tasks, cost = plan_windows(self._model, request, charge)
            case DecodeRequest():
                tasks, cost = plan_decode(self._model, request, charge)
            case RerankRequest():
                if self._no_reranker is not None:
                    raise RequestError("unsupported_output", self._no_reranker.cause, *self._no_reranker.remedies)
                tasks, cost = plan_rerank(self._model, request, charge)
        held_bytes = [task.held_bytes for task in tasks]
        cost.working_bytes += min(sum(held_bytes), self._max_held_bytes + max(held_bytes))
        return tasks, cost

    def submit(self, tasks: Sequence[Task[Any]]) -> Job:
        if len(tasks) > 1:
            merge_repeats(tasks)
        job = Job(tasks, self._max_held_bytes)
        self._queue.submit(job)
        return job

    def run(self, request: Request) -> list[Any]:
        """The whole way, for a caller with no limits of its own."""
        tasks, _ = self.plan(request)
        return list(results_of(self.submit(tasks).future.result()))

    def bias_cost(self, request: BiasRequest) -> Cost:
        return bias_cost(request, self._model.arch, self._model.bias_tables)

    def bias(self, request: BiasRequest) -> BiasResult:
        """Its matrices are read-only views."""
        return describe_bias(request, self._model.arch, self._model.bias_tables)

    def tokenize(self, request: TokenizeRequest, prompt: str = "") -> Iterator[TokenizeResult]:
        """Lazily, so that the caller can stop once the results are too large. Offsets include the prompt."""
        tokenizer = self._model.tokenizer
        texts = as_list(request.text)
        self.limits.check_texts(texts, "text", prompt)
        for encoding in tokenizer.split(texts, prompt):
            yield tokenizer.describe(tokenizer.whole(encoding, tokenizer.ids_of(encoding)))

    def prompt_named(self, name: str) -> str:
        return self._model.reader.prompt(EncodeRequest.model_construct(prompt_name=name))

    def _run_batch(self, tasks: list[Task[Any]]) -> Outcomes:
        """One turn of each task. They may come from different requests."""
        session = self._session
        assert tasks[0].turn is not None
        if tasks[0].turn.group == DECODER:
            assert session.decoder is not None
            sequences = [task for task in tasks if isinstance(task, SequenceTask)]
            steps = session.decoder.run([task.decoder_input() for task in sequences])
            num_before = sum(task.num_tokens for task in tasks)
            outcomes = [_deliver(task, task.after_decoder, step) for task, step in zip(sequences, steps, strict=True)]
            self.metrics.tokens.inc(sum(task.num_tokens for task in tasks) - num_before)
            return outcomes

        texts = {id(task.text): task.text for task in tasks}  # one text's several targets share it
        encodings = dict(zip(texts, session.encoder.run(list(texts.values())), strict=True))
        self.metrics.record_batch([len(text.ids) for text in texts.values()], padded=session.tuning.tiling is not None)
        self.metrics.tokens.inc(sum(task.num_tokens + task.num_pads for task in tasks))
        return [_deliver(task, task.after_encoder, encodings[id(task.text)]) for task in tasks]


def _deliver(task: Task[Any], receive: Callable[[Output], None], output: Output) -> Exception | None:
    """A failure here is the task's alone. Its neighbours have moved on, so the batch must not run again."""
    try:
        with np.errstate(invalid="ignore", over="ignore"):  # values that are not finite are reported when written
            receive(output)
    except RequestError as error:
        return error.with_traceback(None)  # its frames would keep the batch in memory
    except MemoryError:
        cause = "needs more memory for its outputs than there is."
        return RequestError("inference_failed", cause, "ask for fewer outputs", index=task.index)
    except Exception as error:
        return error
    return None
