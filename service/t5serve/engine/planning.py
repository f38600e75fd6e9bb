"""Check a request against the model and the limits, and turn it into tasks. Nothing here runs the model."""

from dataclasses import dataclass
from functools import partial

from t5serve.bundle.manifest import Architecture
from t5serve.engine.inference import Task
from t5serve.engine.limits import JSON_BYTES_PER_VALUE, Limits
from t5serve.engine.outputs.attention import Internals
from t5serve.engine.outputs.bias import Bias
from t5serve.engine.outputs.pooling import Pooler
from t5serve.engine.requests import DecodeRequest, EncodeRequest, InternalsRequest, as_list
from t5serve.engine.tasks.decode import Decoder, Generation
from t5serve.engine.tasks.encode import Outputs
from t5serve.engine.text.reader import Inputs
from t5serve.engine.text.spans import span_rows, spans_by_text
from t5serve.engine.text.tokenizer import Tokenizer, Tokens, TooLong
from t5serve.errors import RequestError, brief
from t5serve.runtime.graph import Text

DEFAULT_NEW_TOKENS = 64
REMEDY = "Send fewer or shorter texts, select fewer layers and heads"


@dataclass(frozen=True)
class Model:
    arch: Architecture
    tokenizer: Tokenizer
    inputs: Inputs
    pooler: Pooler
    biases: dict[str, Bias]  # by stack, where it has one
    decoder: Decoder | None


@dataclass(frozen=True)
class Plan:
    inputs: list[Tokens]
    tasks: list[Task]
    num_bytes: int  # of the reply's tensors, and of what is kept to make them


def plan_encode(model: Model, limits: Limits, request: EncodeRequest, *, binary: bool) -> Plan:
    value_size = _value_size(request, binary)
    outputs = Outputs(request, model.arch, model.biases.get("encoder"), model.pooler)
    spans, inputs = spans_by_text(request), model.inputs.read(request)
    num_values = sum(
        outputs.num_values(request.pad_to or len(tokens.ids), 1 if spans is None else len(spans[index]))
        for index, tokens in enumerate(inputs)
    )
    num_bytes = limits.check_reply(num_values, value_size, REMEDY)

    if spans is not None:
        texts = as_list(request.text or "")
        parts = [span_rows(index, texts[index], tokens, spans[index]) for index, tokens in enumerate(inputs)]
    else:
        first = _first_pooled_row(model, request, inputs) if outputs.pooling == "model" else 0
        parts = [[slice(first, len(tokens.ids))] for tokens in inputs]
    if request.pad_to:
        inputs = [model.tokenizer.pad(tokens, request.pad_to) for tokens in inputs]
    tasks = [
        Task(outputs.text(tokens), outputs.taps, partial(outputs.make, tokens, rows))
        for tokens, rows in zip(inputs, parts, strict=True)
    ]
    return Plan(inputs, tasks, num_bytes)


def plan_decode(model: Model, limits: Limits, request: DecodeRequest, *, binary: bool) -> Plan:
    if (decoder := model.decoder) is None:
        message = "This bundle has no decoder. Serve or export a T5 or Marian model with --decoder."
        raise RequestError("unsupported_output", message)
    value_size, arch = _value_size(request, binary), decoder.settings.architecture
    internals = Internals(request, arch, model.biases.get("decoder"))
    inputs = model.inputs.read(EncodeRequest(**request.model_dump(include={"text", "max_length", "truncate"})))
    max_length = min(limits.max_length, arch.max_length or limits.max_length)
    if request.target is None:
        lengths = [_max_new_tokens(request, max_length)] * len(inputs)
        targets = None
    else:
        targets = _read_targets(decoder.tokenizer, limits, request, max_length)
        lengths = [len(tokens.ids) for tokens in targets]

    tasks, num_values = [], 0
    for index, (tokens, length) in enumerate(zip(inputs, lengths, strict=True)):
        generation = Generation(decoder, request, internals, targets[index].ids if targets else None, length)
        tasks.append(Task(Text(tokens.ids, len(tokens.ids)), (), generation.advance, num_more_tokens=length))
        num_values += length * (
            1
            + request.output_attentions * internals.num_maps * (length + len(tokens.ids))
            + request.output_position_bias * internals.num_bias_maps * length
        )
    cache = max(map(len, tasks)) * 2 * arch.num_layers * arch.num_heads * arch.d_kv * 4
    return Plan(inputs, tasks, limits.check_reply(num_values, value_size, REMEDY) + cache)


def _value_size(request: InternalsRequest, binary: bool) -> int:
    if not binary and request.dtype != "float32":
        message = f"dtype {request.dtype} needs the binary form. Send Accept: application/x-safetensors."
        raise RequestError("invalid_value", message, "dtype")
    return (4 if request.dtype == "float32" else 2) if binary else JSON_BYTES_PER_VALUE


def _first_pooled_row(model: Model, request: EncodeRequest, inputs: list[Tokens]) -> int:
    if model.pooler.model.pool_prompt or not (prompt := model.inputs.prompt(request)):
        return 0
    first = model.tokenizer.prompt_length(prompt)
    if any(len(tokens.ids) <= first for tokens in inputs):
        message = f"The prompt's {first} tokens are not pooled, and leave no others. Shorten it, or raise max_length."
        raise RequestError("invalid_value", message, "prompt")
    return first


def _max_new_tokens(request: DecodeRequest, limit: int) -> int:
    if request.max_new_tokens is not None and request.max_new_tokens > limit:
        message = f"max_new_tokens is {brief(request.max_new_tokens)}, and the limit is {limit}. Lower it."
        raise RequestError("invalid_value", message, "max_new_tokens")
    return request.max_new_tokens or min(DEFAULT_NEW_TOKENS, limit)


def _read_targets(tokenizer: Tokenizer, limits: Limits, request: DecodeRequest, max_length: int) -> list[Tokens]:
    assert request.target is not None
    targets, count = as_list(request.target), len(as_list(request.text))
    if request.max_new_tokens is not None:
        message = "A target is scored whole, so max_new_tokens does not apply. Leave out one of them."
        raise RequestError("invalid_value", message, "max_new_tokens")
    if len(targets) != count:
        message = f"There are {count} texts and {len(targets)} targets. Give one target for each text."
        raise RequestError("invalid_value", message, "target")
    limits.check_texts(targets, "target")
    try:
        return list(tokenizer.from_texts(targets, max_length))
    except TooLong as error:
        message = f"Target {error.index} has {error.length} tokens, and the limit is {max_length}. Shorten it."
        raise RequestError("input_too_long", message, "target") from None
