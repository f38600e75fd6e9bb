"""The replies' types, for the OpenAPI schema. Tensors never pass through them; the tests hold them true."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from t5serve.bundle.manifest import Positions, Precision, Verification
from t5serve.errors import Code

Matrix = list[list[float]]


class Reply(BaseModel):
    model_config = ConfigDict(extra="forbid")


def optional(description: str) -> Any:
    """A field that is absent, never null, where it does not apply."""
    return Field(default_factory=list, description=description)


class Tokenized(Reply):
    tokens: list[str] = Field(description="`[n]`", examples=[["▁Hello", "▁world", "</s>"]])
    input_ids: list[int] = Field(description="`[n]`", examples=[[8774, 296, 1]])
    offsets: list[tuple[int, int]] = optional(
        "`[n][2]`: start and end in code points of the text; `[0, 0]` for `</s>`. Absent for `input_ids`."
    )
    unknown_tokens: int = Field(description="How many tokens are `<unk>`.")


class Encoded(Tokenized):
    truncated: bool
    encoding: Matrix = optional("`[n][d_model]`, without `pooling`")
    embedding: list[float] = optional("`[d]`, with `pooling`")
    span_embeddings: Matrix = optional("`[spans][d]`, with `spans`")
    attention_mask: list[int] = optional("`[n]`, 0 on pads; with `pad_to`")
    attentions: list[list[Matrix]] = optional("`[layers][heads][n queries][n keys]`")
    position_bias: list[list[Matrix]] = optional("`[tables][heads][n][n]`; one table if the layers share it")
    queries: list[list[Matrix]] = optional("`[layers][heads][n][d_kv]`")
    keys: list[list[Matrix]] = optional("`[layers][heads][n][d_kv]`")
    values: list[list[Matrix]] = optional("`[layers][heads][n][d_kv]`")
    hidden_states: list[Matrix] = optional("`[selected][n][d_model]`")


class Decoded(Tokenized):
    """Row i is the step that predicts target token i, of m. `tokens`, `input_ids` and `offsets` are the source's."""

    truncated: bool
    target_tokens: list[str] = Field(description="`[m]`", examples=[["▁Danke", ".", "</s>"]])
    target_ids: list[int] = Field(description="`[m]`")
    text: str = Field(description="The target's tokens as text, without special ones.", examples=["Danke."])
    logprobs: list[float] = Field(description="`[m]`")
    finish_reason: Literal["stop", "length"]
    attentions: list[list[Matrix]] = optional("`[layers][heads][m][m]`, 0 on future tokens")
    cross_attentions: list[list[Matrix]] = optional("`[layers][heads][m][n]`")
    position_bias: list[list[Matrix]] = optional("`[tables][heads][m][m]`")


class Usage(Reply):
    tokens: int = Field(examples=[3])


class TokenizeReply(Reply):
    model: str = Field(examples=["google-t5/t5-small"])
    results: list[Tokenized] = Field(description="One for each input, in order.")
    usage: Usage


class EncodeReply(Reply):
    model: str = Field(examples=["google-t5/t5-small"])
    results: list[Encoded] = Field(description="One for each input, in order.")
    usage: Usage


class DecodeReply(Reply):
    model: str = Field(examples=["google-t5/t5-small"])
    results: list[Decoded] = Field(description="One for each input, in order.")
    usage: Usage = Field(description="Counts sources and targets.")


class Embedding(Reply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="With `base64`, little-endian float32.")
    truncated: bool = Field(False, description="Present only if the text was cut.")
    unknown_tokens: int = Field(0, description="Present only if the text has `<unk>` tokens.")


class EmbeddingsUsage(Reply):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Reply):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingsUsage


class ModelEntry(Reply):
    id: str = Field(examples=["google-t5/t5-small"])
    object: Literal["model"] = "model"
    created: int = Field(description="When the server started, in Unix time.")
    owned_by: str = "t5serve"


class Models(Reply):
    object: Literal["list"] = "list"
    data: list[ModelEntry]


class BucketRange(Reply):
    bucket: int = Field(examples=[24])
    min: int | None = Field(description="The lowest relative position; null for an open end.", examples=[8])
    max: int | None = Field(description="The highest relative position; null for an open end.", examples=[11])


class BiasReply(Reply):
    num_buckets: int = Field(examples=[32])
    max_distance: int = Field(examples=[128])
    bidirectional: bool
    ranges: list[BucketRange] = Field(description="One for each bucket that can occur.")
    table: list[Matrix] = Field(description="`[tables][num_buckets][heads]`: the learned values")
    relative_positions: list[list[int]] = optional("`[query_length][key_length]`: key minus query")
    buckets: list[list[int]] = optional("`[query_length][key_length]`")
    position_bias: list[list[Matrix]] = optional("`[tables][heads][query_length][key_length]`")


class DecoderInfo(Reply):
    num_layers: int
    num_heads: int


class Info(Reply):
    model: str = Field(examples=["google-t5/t5-small"])
    revision: str | None = Field(description="The commit on the Hub; null for a folder.")
    architecture: str = Field(examples=["t5"])
    d_model: int
    num_layers: int
    num_heads: int
    d_kv: int
    vocab_size: int
    attention_scale: float = Field(description="A score is this times q·k, plus any bias. 1 in T5.")
    positions: Positions = Field(description="`relative`, or the kind of absolute positions in the embeddings.")
    relative_bias: bool = Field(description="Whether /bias and `output_position_bias` work.")
    decoder: DecoderInfo | None = Field(description="Null if /decode is not served.")
    embedding_size: int = Field(description='The length of a vector from `"pooling": "model"`.')
    prompts: dict[str, str] = Field(description="The checkpoint's, by `prompt_name`.")
    default_prompt: str
    default_max_length: int = Field(description="The default of a request's `max_length`.")
    precision: Precision
    provider: str = Field(description="The one really in use.", examples=["CPUExecutionProvider"])
    limits: dict[str, int] = Field(examples=[{"max_length": 2048, "max_inputs": 2048}])
    truncate: bool = Field(description="The default of a request's `truncate`.")
    verification: Verification | None
    version: str = Field(description="Of t5serve.")


class Health(Reply):
    status: str = Field(examples=["ok"])


class Error(Reply):
    message: str = Field(description="The cause, the limit and the remedy.")
    type: str = Field(examples=["invalid_request_error"])
    param: str | None = Field(description="The field at fault.")
    code: Code


class ErrorReply(Reply):
    error: Error
