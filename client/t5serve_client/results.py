"""What the engine makes, and `Model` and `Client` return. A field that was not asked for is None.

The server's OpenAPI schema is made from these fields and their descriptions.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from t5serve_client.errors import brief

Tensor = NDArray[Any]


def always(description: str, shape: str = "") -> Any:
    return field(metadata={"description": description, "shape": shape})


def on_request(description: str, shape: str = "") -> Any:
    return field(default=None, metadata={"description": description, "shape": shape})


class Result:
    def __repr__(self) -> str:
        """The fields that are present, each in a few characters."""
        shown = []
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                shown.append(f"{name}=<{value.dtype} array of shape {value.shape}>")
            elif value is not None:
                shown.append(f"{name}={brief(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TokenizeResult(Result):
    """How the model reads a text of n tokens."""

    tokens: list[str] = always("The text's tokens.", "[n]")
    input_ids: list[int] = always("Their ids.", "[n]")
    offsets: list[list[int]] | None = on_request(
        "Each token's start and end in code points; `[0, 0]` for `</s>`. Absent for `input_ids`.", "[n][2]"
    )
    unknown_tokens: int = always("How many tokens are `<unk>`.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EncodeResult(TokenizeResult):
    """The tensors of a text of n tokens."""

    truncated: bool = always("Whether the text was truncated.")
    attention_mask: list[int] | None = on_request("0 on pads. With `pad_to` or `attention_mask`.", "[n]")
    encoding: Tensor | None = on_request("Without `pooling`, or with `keep_encoding`.", "[n][d_model]")
    embedding: Tensor | None = on_request("With `pooling` or `window`.", "[d]")
    span_embeddings: Tensor | None = on_request("With `spans`.", "[spans][d]")
    window_embeddings: Tensor | None = on_request("With `window`.", "[windows][d]")
    window_offsets: list[list[int]] | None = on_request("Each window's start and end in code points.", "[windows][2]")
    attentions: Tensor | None = on_request("The weights after the softmax.", "[layers][heads][queries][n]")
    position_bias: Tensor | None = on_request("One table if the layers share it.", "[tables][heads][queries][n]")
    queries: Tensor | None = on_request("With `output_qkv`.", "[layers][heads][n][d_kv]")
    keys: Tensor | None = on_request("With `output_qkv`.", "[layers][heads][n][d_kv]")
    values: Tensor | None = on_request("With `output_qkv`.", "[layers][heads][n][d_kv]")
    hidden_states: Tensor | None = on_request("With `output_hidden_states`.", "[selected][n][d_model]")
    layer_embeddings: Tensor | None = on_request("With `pool_hidden_states`.", "[selected][d_model]")
    head_outputs: Tensor | None = on_request("With `output_head_outputs`.", "[layers][heads][n][d_kv]")
    ffn_activations: Tensor | None = on_request("With `output_ffn`.", "[layers][n][d_ff]")
    head_entropy: Tensor | None = on_request("The mean entropy of a query's weights, in nats.", "[layers][heads]")
    head_distance: Tensor | None = on_request("The mean distance from a query to its keys.", "[layers][heads]")
    head_buckets: Tensor | None = on_request("The mean weight in each bucket.", "[layers][heads][num_buckets]")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DecodeResult(TokenizeResult):
    """Row i is the step that predicts target token i, of m. `tokens`, `input_ids` and `offsets` are the source's."""

    truncated: bool = always("Whether the source was truncated.")
    target_tokens: list[str] = always("The target's tokens.", "[m]")
    target_ids: list[int] = always("Their ids.", "[m]")
    text: str = always("The target's tokens as text, without special ones.")
    finish_reason: Literal["stop", "length"] = always("`stop` if the target ends in an end token.")
    top_ids: list[list[int]] | None = on_request("Each step's likeliest tokens, best first.", "[m][k]")
    top_tokens: list[list[str]] | None = on_request("Their names.", "[m][k]")
    logprobs: Tensor = always("Each target token's log-probability.", "[m]")
    top_logprobs: Tensor | None = on_request("The likeliest tokens' log-probabilities.", "[m][k]")
    candidate_logprobs: Tensor | None = on_request("Each of `candidates` at each step.", "[m][k]")
    attentions: Tensor | None = on_request("0 on future tokens.", "[layers][heads][m][m]")
    cross_attentions: Tensor | None = on_request("On the source's tokens.", "[layers][heads][m][n]")
    position_bias: Tensor | None = on_request("One table if the layers share it.", "[tables][heads][m][m]")


@dataclass(frozen=True, eq=False, kw_only=True)
class RerankResult:
    index: int
    score: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BiasResult(Result):
    """The buckets of relative positions, and the bias that each head has learned for them."""

    num_buckets: int = always("The rows of a table.")
    max_distance: int = always("Keys further away than this share the last bucket.")
    bidirectional: bool = always("Whether later keys have buckets of their own, as in the encoder.")
    ranges: list[dict[str, int | None]] = always(
        "For each `bucket` that can occur, its `min` and `max` relative position. null is an open end."
    )
    table: Tensor = always("The learned values.", "[tables][num_buckets][heads]")
    relative_positions: Tensor | None = on_request("Key minus query.", "[query_length][key_length]")
    buckets: Tensor | None = on_request("Their buckets.", "[query_length][key_length]")
    position_bias: Tensor | None = on_request("Their values.", "[tables][heads][query_length][key_length]")


def tensors_of(result: object) -> dict[str, Tensor]:
    return {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}
