"""What the engine makes, and `Model` and `Client` return.

The fields are those of docs/api.md, and one that was not asked for is None.
"""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

Tensor = NDArray[Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenizeResult:
    tokens: list[str]
    input_ids: list[int]
    offsets: list[list[int]] | None = None
    unknown_tokens: int


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodeResult(TokenizeResult):
    truncated: bool
    attention_mask: list[int] | None = None
    encoding: Tensor | None = None
    embedding: Tensor | None = None
    span_embeddings: Tensor | None = None
    attentions: Tensor | None = None
    position_bias: Tensor | None = None
    queries: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    hidden_states: Tensor | None = None
    head_entropy: Tensor | None = None
    head_distance: Tensor | None = None
    head_buckets: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodeResult(TokenizeResult):
    """`tokens`, `input_ids` and `offsets` are the source's."""

    truncated: bool
    target_tokens: list[str]
    target_ids: list[int]
    text: str
    finish_reason: Literal["stop", "length"]
    top_ids: list[list[int]] | None = None
    top_tokens: list[list[str]] | None = None
    logprobs: Tensor
    top_logprobs: Tensor | None = None
    attentions: Tensor | None = None
    cross_attentions: Tensor | None = None
    position_bias: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class RerankResult:
    index: int
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class BiasResult:
    num_buckets: int
    max_distance: int
    bidirectional: bool
    ranges: list[dict[str, int | None]]
    table: Tensor
    relative_positions: Tensor | None = None
    buckets: Tensor | None = None
    position_bias: Tensor | None = None
