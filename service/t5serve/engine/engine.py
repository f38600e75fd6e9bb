"""The engine's front: check a request against the model and the limits, then answer or queue it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

from t5serve.engine.batcher import Batcher, Job
from t5serve.engine.bias import load_biases, relative_positions
from t5serve.engine.inference import Task, infer
from t5serve.engine.limits import JSON_BYTES_PER_VALUE, Limits
from t5serve.engine.metrics import Metrics
from t5serve.engine.outputs import Outputs, Tensors
from t5serve.engine.requests import BiasRequest, EncodeRequest, TokenizeRequest, as_list, select
from t5serve.engine.tokenizer import Tokenizer, Tokens
from t5serve.errors import RequestError
from t5serve.runtime.bundle import Bundle
from t5serve.runtime.graph import Text
from t5serve.runtime.session import Runner

Fields = dict[str, Any]
# Is told how many bytes a reply will take before they are used, and may refuse by raising.
Reserve = Callable[[int], object]
BYTES_PER_TOKEN = 80  # its name, id and offsets, as arrays and as JSON


def _unbounded(num_bytes: int) -> None:
    pass


@dataclass(frozen=True)
class Encoding:
    """A request that has been accepted."""

    readings: list[Fields]  # how each input was tokenized
    job: Job[Task, Tensors]
    num_tokens: int

    def result(self) -> list[Fields]:
        """One result for each input. Waits for the tensors."""
        return [reading | tensors for reading, tensors in zip(self.readings, self.job.result(), strict=True)]


class Engine:
    """Its methods may be called from any thread. Close it, or use it in a `with` block."""

    def __init__(self, bundle: Bundle, session: Runner, limits: Limits) -> None:
        self.manifest, self.limits, self.provider = bundle.manifest, limits, session.provider
        self._arch = bundle.manifest.architecture
        self._tokenizer = Tokenizer(bundle)
        self._biases = load_biases(bundle)
        self.metrics = Metrics()
        self._batcher: Batcher[Task, Tensors] = Batcher(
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

    def encode(self, request: EncodeRequest, *, binary: bool = True, reserve: Reserve = _unbounded) -> Encoding:
        """Tokenize here, so that bad input fails alone, and queue the inference. `binary` is the reply's form."""
        if not binary and request.dtype != "float32":
            message = f"dtype {request.dtype} needs the binary form. Send Accept: application/x-safetensors."
            raise RequestError("invalid_value", message, "dtype")
        outputs = Outputs(request, self._arch, self._biases["encoder"])
        self._batcher.check_room()
        inputs = self._read_inputs(request)
        size = self.limits.check_reply(
            sum(outputs.num_values(len(tokens.ids)) for tokens in inputs),
            outputs.dtype.itemsize if binary else JSON_BYTES_PER_VALUE,
            "Send fewer or shorter texts, select fewer layers and heads",
        )
        num_tokens = sum(len(tokens.ids) for tokens in inputs)
        reserve(size + BYTES_PER_TOKEN * num_tokens)
        job = self._batcher.submit(
            [Task(Text(tokens.ids, len(tokens.ids), outputs.head_mask), outputs) for tokens in inputs]
        )
        readings = [self._tokenizer.describe(tokens) | {"truncated": tokens.truncated} for tokens in inputs]
        return Encoding(readings, job, num_tokens)

    def tokenize(self, request: TokenizeRequest, reserve: Reserve = _unbounded) -> list[Fields]:
        texts = as_list(request.text)
        self.limits.check_texts(texts)
        inputs = self._tokenizer.from_texts(texts)
        reserve(BYTES_PER_TOKEN * sum(len(tokens.ids) for tokens in inputs))
        return [self._tokenizer.describe(tokens) for tokens in inputs]

    def bias(self, request: BiasRequest, *, binary: bool = True, reserve: Reserve = _unbounded) -> Fields:
        if request.stack not in self._biases:
            message = "This checkpoint holds only an encoder, so there is no decoder table. Use stack=encoder."
            raise RequestError("unsupported_output", message, "stack")
        if request.query_length is None and request.key_length is not None:
            raise RequestError("invalid_value", "key_length needs query_length. Give both.", "query_length")
        bias = self._biases[request.stack].select(
            select(request.layers, self._arch.num_layers, "layers"),
            select(request.heads, self._arch.num_heads, "heads"),
        )
        num_tables, num_buckets, num_heads = bias.tables.shape
        num_queries = request.query_length or 0
        num_keys = request.key_length or num_queries
        size = self.limits.check_reply(
            bias.tables.size + (2 + num_tables * num_heads) * num_queries * num_keys,
            4 if binary else JSON_BYTES_PER_VALUE,
            "Lower query_length or key_length, select fewer heads",
        )
        reserve(size)
        fields: Fields = {
            "num_buckets": num_buckets,
            "max_distance": bias.max_distance,
            "bidirectional": request.stack == "encoder",
            "ranges": bias.ranges(),
            "table": bias.tables,
        }
        if num_queries:
            fields["relative_positions"] = relative_positions(num_queries, num_keys)
            fields["buckets"] = bias.buckets(num_queries, num_keys)
            fields["position_bias"] = bias.position_bias(num_queries, num_keys)
        return fields

    def _read_inputs(self, request: EncodeRequest) -> list[Tokens]:
        max_length = request.max_length or self.limits.max_length
        if max_length > self.limits.max_length:
            raise RequestError(
                "invalid_value",
                f"max_length is {max_length}, above the server's limit of {self.limits.max_length}. "
                "Lower it, or raise the server's --max-length.",
                "max_length",
            )
        if request.text is not None and request.input_ids is None:
            texts = as_list(request.text)
            self.limits.check_texts(texts)
            truncate = self.limits.truncate if request.truncate is None else request.truncate
            return self._tokenizer.from_texts(texts, max_length, truncate)
        if request.input_ids is not None and request.text is None:
            ids = request.input_ids
            lists = cast(list[list[int]], [ids] if isinstance(ids[0], int) else ids)
            self.limits.check_count(len(lists), "input_ids")
            return self._tokenizer.from_ids(lists, max_length)
        raise RequestError("invalid_value", 'Give either text or input_ids, as in {"text": "Hello"}.', "text")
