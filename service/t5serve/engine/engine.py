"""The engine's front: answer a request at once, or queue it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from t5serve.bundle.folder import Bundle
from t5serve.engine.inference import Fields, Task, infer
from t5serve.engine.limits import JSON_BYTES_PER_VALUE, Limits
from t5serve.engine.metrics import Metrics
from t5serve.engine.outputs.bias import describe_bias, load_biases
from t5serve.engine.outputs.pooling import Pooler
from t5serve.engine.planning import Model, Plan, plan_decode, plan_encode
from t5serve.engine.queue.batcher import Batcher, Job
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, TokenizeRequest, as_list
from t5serve.engine.tasks.decode import Decoder
from t5serve.engine.text.reader import Inputs
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.runtime.session import Runner

# Is told how many bytes a reply will take before they are used, and may refuse by raising.
Reserve = Callable[[int], object]
BYTES_PER_TOKEN = 80  # its name, id and offsets, as arrays and as JSON


def _unbounded(num_bytes: int) -> None:
    pass


@dataclass(frozen=True)
class Accepted:
    readings: list[Fields]  # how each input was tokenized
    job: Job[Task, Fields]
    num_tokens: int  # of the inputs, without pads

    def result(self) -> list[Fields]:
        """One result for each input. Waits for the job."""
        return [reading | made for reading, made in zip(self.readings, self.job.result(), strict=True)]


class Engine:
    """Its methods may be called from any thread. `binary` is the reply's form. Use it in a `with` block."""

    def __init__(self, bundle: Bundle, session: Runner, limits: Limits) -> None:
        self.manifest = manifest = bundle.manifest
        self.limits, self.provider = limits, session.provider
        tokenizer, decoder = Tokenizer(bundle), None
        if session.decoder and manifest.decoding:
            decoder = Decoder(session.decoder, Tokenizer(bundle, target=True), manifest.decoding)
        inputs = Inputs(tokenizer, manifest, limits)
        self.model = Model(manifest.architecture, tokenizer, inputs, Pooler(bundle), load_biases(bundle), decoder)
        self.metrics = Metrics()
        self._batcher: Batcher[Task, Fields] = Batcher(
            partial(infer, session, self.metrics), session.tuning.max_batch_tokens, limits.max_queue_tokens
        )
        self.metrics.queue_tokens.set_function(self._batcher.num_waiting_tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._batcher.close()

    @property
    def alive(self) -> bool:
        return self._batcher.alive

    def check_room(self) -> None:
        """Lets a caller learn that the queue is full before it spends anything on a request."""
        self._batcher.check_room()

    def encode(self, request: EncodeRequest, *, binary: bool = True, reserve: Reserve = _unbounded) -> Accepted:
        """Tokenizes in the caller's thread, so that bad input fails alone, and queues the inference."""
        return self._submit(plan_encode(self.model, self.limits, request, binary=binary), reserve)

    def decode(self, request: DecodeRequest, *, binary: bool = True, reserve: Reserve = _unbounded) -> Accepted:
        return self._submit(plan_decode(self.model, self.limits, request, binary=binary), reserve)

    def tokenize(self, request: TokenizeRequest, reserve: Reserve = _unbounded) -> list[Fields]:
        texts = as_list(request.text)
        self.limits.check_texts(texts)
        results, num_tokens = [], 0
        for tokens in self.model.tokenizer.from_texts(texts):  # checked as it grows: the reply can be 80 times the body
            num_tokens += len(tokens.ids)
            self.limits.check_reply(num_tokens, BYTES_PER_TOKEN, "Send fewer or shorter texts")
            reserve(BYTES_PER_TOKEN * len(tokens.ids))
            results.append(self.model.tokenizer.describe(tokens))
        return results

    def bias(self, request: BiasRequest, *, binary: bool = True, reserve: Reserve = _unbounded) -> Fields:
        def check_size(num_values: int) -> None:
            remedy = "Lower query_length or key_length, select fewer heads"
            reserve(self.limits.check_reply(num_values, 4 if binary else JSON_BYTES_PER_VALUE, remedy))

        return describe_bias(request, self.model.arch, self.model.biases, check_size)

    def _submit(self, plan: Plan, reserve: Reserve) -> Accepted:
        reserve(plan.num_bytes + BYTES_PER_TOKEN * sum(len(tokens.ids) for tokens in plan.inputs))
        # Described first: once inference runs, it needs every core.
        describe = self.model.tokenizer.describe
        readings = [describe(tokens) | {"truncated": tokens.cut_off is not None} for tokens in plan.inputs]
        return Accepted(readings, self._batcher.submit(plan.tasks), sum(tokens.num_real for tokens in plan.inputs))
