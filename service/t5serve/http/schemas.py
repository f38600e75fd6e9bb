"""The shapes of t5serve's own replies, for the OpenAPI schema. No tensor passes through them; tests hold them true."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from t5serve.errors import Code

Matrix = list[list[float]]
MatrixByHead = list[list[Matrix]]

MODEL: Any = Field(description="The model's name.", examples=["google-t5/t5-small"])
TRUNCATED: Any = Field(description="Whether the text was cut.")
IN_ORDER = "One for each input, in order."


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid")


def optional(description: str) -> Any:
    """A field that is absent, never null, where it does not apply."""
    return Field(default_factory=list, description=description)


class Tokenized(Schema):
    tokens: list[str] = Field(description="`[n]`: the text's tokens", examples=[["▁Hello", "▁world", "</s>"]])
    input_ids: list[int] = Field(description="`[n]`: their ids", examples=[[8774, 296, 1]])
    offsets: list[tuple[int, int]] = optional(
        "`[n][2]`: start and end in code points of the text; `[0, 0]` for `</s>`. Absent for `input_ids`."
    )
    unknown_tokens: int = Field(description="How many tokens are `<unk>`.")


class Encoded(Tokenized):
    truncated: bool = TRUNCATED
    encoding: Matrix = optional("`[n][d_model]`, without `pooling` or with `keep_encoding`")
    embedding: list[float] = optional("`[d]`, with `pooling`")
    span_embeddings: Matrix = optional("`[spans][d]`, with `spans`")
    attention_mask: list[int] = optional("`[n]`, 0 on pads; with `pad_to`")
    attentions: MatrixByHead = optional("`[layers][heads][queries][n keys]`")
    position_bias: MatrixByHead = optional("`[tables][heads][queries][n keys]`; one table if the layers share it")
    queries: MatrixByHead = optional("`[layers][heads][n][d_kv]`")
    keys: MatrixByHead = optional("`[layers][heads][n][d_kv]`")
    values: MatrixByHead = optional("`[layers][heads][n][d_kv]`")
    hidden_states: list[Matrix] = optional("`[selected][n][d_model]`")
    head_entropy: Matrix = optional("`[layers][heads]`: the mean entropy of a query's weights, in nats")
    head_distance: Matrix = optional("`[layers][heads]`: the mean distance from a query to its keys, in tokens")
    head_buckets: list[Matrix] = optional("`[layers][heads][num_buckets]`: the mean weight in each bucket")


class Decoded(Tokenized):
    """Row i is the step that predicts target token i, of m. `tokens`, `input_ids` and `offsets` are the source's."""

    truncated: bool = TRUNCATED
    target_tokens: list[str] = Field(description="`[m]`: the target's tokens", examples=[["▁Danke", ".", "</s>"]])
    target_ids: list[int] = Field(description="`[m]`: their ids")
    text: str = Field(description="The target's tokens as text, without special ones.", examples=["Danke."])
    logprobs: list[float] = Field(description="`[m]`: each target token's log-probability")
    finish_reason: Literal["stop", "length"] = Field(description="`stop` if the target ends in an end token.")
    top_ids: list[list[int]] = optional("`[m][k]`: each step's likeliest tokens, best first")
    top_tokens: list[list[str]] = optional("`[m][k]`: their names")
    top_logprobs: Matrix = optional("`[m][k]`: their log-probabilities")
    attentions: MatrixByHead = optional("`[layers][heads][m][m]`, 0 on future tokens")
    cross_attentions: MatrixByHead = optional("`[layers][heads][m][n]`")
    position_bias: MatrixByHead = optional("`[tables][heads][m][m]`")


class Usage(Schema):
    tokens: int = Field(description="Of all inputs and targets, without pads.", examples=[3])


class _ModelReply(Schema):
    model: str = MODEL
    usage: Usage = Field(description="What the request took.")


class TokenizeReply(_ModelReply):
    results: list[Tokenized] = Field(description=IN_ORDER)


class EncodeReply(_ModelReply):
    results: list[Encoded] = Field(description=IN_ORDER)


class DecodeReply(_ModelReply):
    results: list[Decoded] = Field(description=IN_ORDER)


class BucketRange(Schema):
    bucket: int = Field(description="Its row in the table.", examples=[24])
    min: int | None = Field(description="The lowest relative position; null for an open end.", examples=[8])
    max: int | None = Field(description="The highest relative position; null for an open end.", examples=[11])


class BiasReply(Schema):
    num_buckets: int = Field(description="The rows of a table.", examples=[32])
    max_distance: int = Field(description="Keys further away than this share the last bucket.", examples=[128])
    bidirectional: bool = Field(description="Whether later keys have buckets of their own, as in the encoder.")
    ranges: list[BucketRange] = Field(description="One for each bucket that can occur.")
    table: list[Matrix] = Field(description="`[tables][num_buckets][heads]`: the learned values")
    relative_positions: list[list[int]] = optional("`[query_length][key_length]`: key minus query")
    buckets: list[list[int]] = optional("`[query_length][key_length]`")
    position_bias: MatrixByHead = optional("`[tables][heads][query_length][key_length]`")


class Health(Schema):
    status: str = Field(description="Always `ok`.", examples=["ok"])


class ErrorDetails(Schema):
    message: str = Field(description="The cause, the limit and the remedy.")
    type: str = Field(description="OpenAI's name for this kind of error.", examples=["invalid_request_error"])
    param: str | None = Field(description="The field at fault.")
    code: Code = Field(description="For programs to act on.")
    index: int | None = Field(description="The input at fault.")


class ErrorReply(Schema):
    error: ErrorDetails = Field(description="Why the request was refused.")
