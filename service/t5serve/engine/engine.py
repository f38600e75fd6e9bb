"""The engine, which plans requests and runs them in batches. A caller takes these steps:

tasks, memory = engine.plan(request)  # tokenize and check it
admit(memory)                         # the caller's own limits, if it has any
job = engine.submit(tasks)            # run them, in batches with those of other requests
results = results_of(job.future.result())
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVarTuple

import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.engine.cost import FEWER_TEXTS, MemoryEstimate, Reserve
from t5serve.engine.info import Info, describe
from t5serve.engine.limits import Limits
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.metrics import Metrics
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.outputs.bias import bias_memory, describe_bias
from t5serve.engine.queue.scheduling import Job
from t5serve.engine.queue.workers import Outcomes, Queue
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, RerankRequest, TokenizeRequest, as_list
from t5serve.engine.reranker import why_no_reranker
from t5serve.engine.tasks.decode import DecodeTask, plan_decode
from t5serve.engine.tasks.encode import merge_repeats, plan_encode
from t5serve.engine.tasks.rerank import plan_rerank
from t5serve.engine.tasks.sequence import SequenceTask
from t5serve.engine.tasks.task import DECODER, OUTPUTS, Task, results_of
from t5serve.engine.tasks.windows import plan_windows
from t5serve.errors import RequestError
from t5serve.runtime.session import Session
from t5serve_client.results import BiasResult, TokenizeResult

Request = EncodeRequest | DecodeRequest | RerankRequest
Arguments = TypeVarTuple("Arguments")

# One request's sequences hold up to this much of the host's memory at a time, and later sequences wait for room.
MAX_HELD_BYTES = 2**28
# Prose has about 4, so the work that is guessed from a request's characters is too low, if anything.
MOST_CHARACTERS_PER_TOKEN = 8


class Engine:
    """A loaded model with its queue. Any thread may call it. Use it in a `with` block, or `close` it."""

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

    def check_room(self, tokenize_cost: int) -> None:
        """Refuse a request that the queue has no room for, before the work of planning it. `submit` checks again."""
        self._queue.check_room(tokenize_cost // MOST_CHARACTERS_PER_TOKEN)

    def plan(self, request: Request, reserve: Reserve | None = None) -> tuple[Sequence[Task[Any]], MemoryEstimate]:
        """Tokenize and check a request, on the caller's thread."""
        tasks: Sequence[Task[Any]]
        match request:
            case EncodeRequest(window=None):
                tasks, memory = plan_encode(self._model, request, reserve)
            case EncodeRequest():
                tasks, memory = plan_windows(self._model, request, reserve)
            case DecodeRequest():
                tasks, memory = plan_decode(self._model, request, reserve)
            case RerankRequest():
                if self._no_reranker is not None:
                    raise RequestError("unsupported_output", self._no_reranker.cause, *self._no_reranker.remedies)
                tasks, memory = plan_rerank(self._model, request, reserve)
        held_bytes = [task.held_bytes for task in tasks]
        memory.working_bytes += min(sum(held_bytes), self._max_held_bytes + max(held_bytes))
        return tasks, memory

    def submit(self, tasks: Sequence[Task[Any]]) -> Job:
        if len(tasks) > 1:
            merge_repeats(tasks)
        job = Job(tasks, self._max_held_bytes)
        self._queue.submit(job)
        return job

    def run(self, request: Request) -> list[Any]:
        """Plan, submit and wait, for a caller with no limits of its own."""
        tasks, _ = self.plan(request)
        return list(results_of(self.submit(tasks).future.result()))

    def bias_memory(self, request: BiasRequest) -> MemoryEstimate:
        return bias_memory(request, self._model.arch, self._model.bias_tables)

    def bias(self, request: BiasRequest) -> BiasResult:
        """The position bias and its buckets. The matrices are read-only views."""
        return describe_bias(request, self._model.arch, self._model.bias_tables)

    def tokenize(self, request: TokenizeRequest, prompt: str = "") -> Iterator[TokenizeResult]:
        """Tokenize lazily, so that the caller can stop once the results are too large. Offsets include the prompt."""
        tokenizer = self._model.tokenizer
        texts = as_list(request.text)
        self.limits.check_texts(texts, "text", prompt)
        for encoding in tokenizer.split(texts, prompt):
            yield tokenizer.describe(tokenizer.whole(encoding, tokenizer.ids_of(encoding)))

    def vocabulary(self) -> list[str]:
        """The names of the encoder's tokens, by id."""
        tokenizer = self._model.tokenizer
        return tokenizer.names(np.arange(tokenizer.vocab_size))

    def prompt_named(self, name: str) -> str:
        return self._model.reader.prompt(EncodeRequest.model_construct(prompt_name=name))

    def _run_batch(self, tasks: list[Task[Any]]) -> Outcomes:
        """Run the next step of each task. They may come from different requests."""
        session = self._session
        assert tasks[0].step is not None
        if tasks[0].step.group == OUTPUTS:
            return [_try_alone(task, task.make_matrices) for task in tasks if isinstance(task, DecodeTask)]

        if tasks[0].step.group == DECODER:
            assert session.decoder is not None
            sequences = [task for task in tasks if isinstance(task, SequenceTask)]
            steps = session.decoder.run([task.decoder_input() for task in sequences])
            num_before = sum(task.num_tokens for task in tasks)
            outcomes = [_try_alone(task, task.after_decoder, step) for task, step in zip(sequences, steps, strict=True)]
            self.metrics.tokens.inc(sum(task.num_tokens for task in tasks) - num_before)
            return outcomes

        texts = {id(task.text): task.text for task in tasks}  # one text's several targets share it
        encodings = dict(zip(texts, session.encoder.run(list(texts.values())), strict=True))
        self.metrics.record_batch([len(text.ids) for text in texts.values()], padded=session.tuning.tiling is not None)
        self.metrics.tokens.inc(sum(task.num_tokens + task.num_pads for task in tasks))
        return [_try_alone(task, task.after_encoder, encodings[id(task.text)]) for task in tasks]


def _try_alone(task: Task[Any], function: Callable[[*Arguments], None], *arguments: *Arguments) -> Exception | None:
    """Do one task's part of a batch, and return any error. The others have moved on, so the batch is not retried."""
    try:
        with np.errstate(invalid="ignore", over="ignore"):  # values that are not finite are reported when written
            function(*arguments)
    except RequestError as error:
        return error.with_traceback(None)  # its frames would keep the batch in memory
    except MemoryError:
        cause = "needs more memory than there is."
        return RequestError("inference_failed", cause, FEWER_TEXTS, "ask for fewer outputs", index=task.index)
    except Exception as error:
        return error
    return None
