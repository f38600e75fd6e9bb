"""The keyword arguments of `Model` and `Client`, for editors and type checkers. docs/api.md explains each."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypedDict

from numpy.typing import ArrayLike

Texts = str | Iterable[str]
Ids = Sequence[int] | Iterable[Sequence[int]]
Spans = Sequence[Sequence[int]]


class Edit(TypedDict, total=False):
    site: Literal["residual", "head", "ffn"]
    layer: int
    head: int
    positions: ArrayLike
    input: int
    set: ArrayLike
    add: ArrayLike


class SharedOptions(TypedDict, total=False):
    input_ids: Ids
    attention_mask: Ids
    max_length: int
    truncate: bool
    output_attentions: bool
    output_position_bias: bool
    layers: Sequence[int]
    heads: Sequence[int]
    head_mask: ArrayLike
    bias_scale: ArrayLike
    bias_override: ArrayLike
    edits: Iterable[Edit]
    dtype: Literal["float32", "float16", "bfloat16"]


class EncodeOptions(SharedOptions, total=False):
    token_type_ids: Ids
    pooling: Literal["mean", "max", "first", "last", "model"]
    normalize: bool
    keep_encoding: bool
    spans: Spans | Iterable[Spans]
    window: int
    overlap: int
    prompt: str
    prompt_name: str
    pad_to: int
    padding: Literal["masked", "attended", "zeroed"]
    query_positions: Sequence[int]
    output_qkv: bool
    output_hidden_states: bool | Sequence[int]
    pool_hidden_states: bool
    output_head_outputs: bool
    output_ffn: bool
    output_head_stats: bool


class DecodeOptions(SharedOptions, total=False):
    target: Texts
    target_ids: Ids
    candidates: Sequence[int | str]
    max_new_tokens: int
    top_logprobs: int
    decoder_head_mask: ArrayLike
    cross_attn_head_mask: ArrayLike
