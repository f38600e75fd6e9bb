"""What the client returns. The fields are those of docs/api.md, and a tensor that was not asked for is None."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import numpy as np
import orjson
import safetensors
from numpy.typing import NDArray

Tensor = NDArray[Any]

NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "I32": np.int32}


def read_binary(content: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A binary reply's JSON part, and its tensors."""
    header = orjson.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    tensors = {}
    for name, entry in safetensors.deserialize(content):
        tensor: Tensor = np.frombuffer(entry["data"], NUMPY_TYPES[entry["dtype"]]).reshape(entry["shape"])
        # numpy has no bfloat16, which is the upper half of a float32.
        tensors[name] = (tensor.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else tensor
    return orjson.loads(header["__metadata__"]["response"]), tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result:
    @classmethod
    def _of(cls, values: dict[str, Any]) -> Self:
        """Skips the fields that a newer server adds."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})


@dataclass(frozen=True, eq=False, kw_only=True)
class _TextResult(_Result):
    tokens: list[str]
    input_ids: list[int]
    offsets: list[list[int]] | None = None
    truncated: bool
    unknown_tokens: int
    attentions: Tensor | None = None
    position_bias: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodeResult(_TextResult):
    attention_mask: list[int] | None = None
    encoding: Tensor | None = None
    embedding: Tensor | None = None
    span_embeddings: Tensor | None = None
    queries: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    hidden_states: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodeResult(_TextResult):
    target_tokens: list[str]
    target_ids: list[int]
    text: str
    logprobs: Tensor
    finish_reason: Literal["stop", "length"]
    cross_attentions: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class BiasResult(_Result):
    num_buckets: int
    max_distance: int
    bidirectional: bool
    ranges: list[dict[str, int | None]]
    table: Tensor
    relative_positions: Tensor | None = None
    buckets: Tensor | None = None
    position_bias: Tensor | None = None
