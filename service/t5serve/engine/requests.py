"""What can be asked of the engine. These models check what needs no model to check, and document the API."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from t5serve.errors import RequestError, brief

T = TypeVar("T")
Pooling = Literal["mean", "max", "first", "last", "model"]

# Many programs write 100 as 100.0.
WHOLE = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
Count = Annotated[int, Field(ge=1), WHOLE]
# fail_fast: a million bad items make one error, not a million.
NonEmpty = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Indices = Annotated[list[Annotated[int, WHOLE]], Field(min_length=1, max_length=1024, fail_fast=True)]
Spans = Annotated[list[Annotated[list[int], Field(min_length=2, max_length=2)]], Field(fail_fast=True)]
Factor = Annotated[float, Field(ge=-1000, le=1000, allow_inf_nan=False)]

TEXT = "One text or a list of texts. It is never cleaned or respaced, and may be empty."
TRUNCATE = "Cut a longer text instead of refusing it. Default: false, or the server's --truncate."
PROMPT = 'A prefix for every text. Default: the checkpoint\'s. "" is none.'
PROMPT_NAME = "The name of one of the checkpoint's prompts, which /info lists."
LAYERS = "The layers to return, in this order. Negative counts from the end. Default: all."
HEADS = "The heads to return, in this order. Negative counts from the end. Default: all."


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class TokenizeRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "Hello world"}]})

    text: str | NonEmpty[str] = Field(description=TEXT)


class InternalsRequest(Body):
    """The options that /encode and /decode share."""

    max_length: Count | None = Field(
        None,
        description="The most tokens in one text, `</s>` included. Default: the server's or the checkpoint's limit.",
    )
    truncate: bool | None = Field(None, description=TRUNCATE)
    output_attentions: bool = Field(False, description="The attention weights, after the softmax.")
    output_position_bias: bool = Field(False, description="The learned bias alone, with no mask in it.")
    layers: Indices | None = Field(None, description=LAYERS)
    heads: Indices | None = Field(None, description=HEADS)
    dtype: Literal["float32", "float16", "bfloat16"] = Field(
        "float32", description="The type of the tensors. The 16-bit types are for the binary form only."
    )


class _EncodeInputs(Body):
    text: str | NonEmpty[str] | None = Field(None, description=TEXT)
    input_ids: NonEmpty[int] | NonEmpty[NonEmpty[int]] | None = Field(
        None, description="Token ids, or a list of such lists. Used as given: no `</s>` is added, nothing is cut."
    )


class EncodeRequest(InternalsRequest, _EncodeInputs):
    """Give either `text` or `input_ids`."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"text": "Hello world"},
                {"text": ["A first text.", "A second."], "pooling": "mean", "normalize": True},
                {"text": "The cat sat.", "output_attentions": True, "layers": [-1], "heads": [0, 1]},
                {"text": "One topic. Then another.", "spans": [[0, 10], [11, 24]]},
            ]
        }
    )

    pooling: Pooling | None = Field(
        None,
        description="Return one `embedding` in place of `encoding`. `</s>` counts, pads never. "
        "`model` is the checkpoint's sentence-transformers modules, else `mean`.",
    )
    normalize: bool = Field(False, description="Scale each pooled vector to unit length.")
    spans: Spans | NonEmpty[Spans] | None = Field(
        None,
        description="For each text, `[start, end)` ranges of characters, each pooled over the tokens that overlap it "
        "after one pass over the whole text. Returns `span_embeddings`; `pooling` defaults to `model`.",
    )
    prompt: str | None = Field(None, description=PROMPT)
    prompt_name: str | None = Field(None, description=PROMPT_NAME)
    pad_to: Count | None = Field(None, description="Pad every text to this many tokens. Needs `padding`.")
    padding: Literal["masked", "attended", "zeroed"] | None = Field(
        None,
        description="`masked`: pad keys are hidden and pad rows kept (PixArt). `attended`: no mask (FLUX, SD3). "
        "`zeroed`: masked, and pad rows of the encoding and hidden states are 0 (Wan).",
    )
    output_qkv: bool = Field(False, description="Queries, keys and values.")
    output_hidden_states: bool | Indices = Field(
        False, description="True for all, or indices into transformers' `hidden_states`; 0 is the embeddings."
    )
    head_mask: NonEmpty[NonEmpty[Factor]] | None = Field(
        None, description="`[all layers][all heads]` factors on the attention weights; 0 switches a head off."
    )


class DecodeRequest(InternalsRequest, TokenizeRequest):
    """With `target` it is scored. Without, the decoder predicts greedily. `layers` and `heads` are the decoder's."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"text": "translate English to German: The house is small."},
                {"text": "translate English to German: Thank you.", "target": "Danke.", "output_attentions": True},
            ]
        }
    )

    target: str | NonEmpty[str] | None = Field(None, description="One for each text. It is never cut.")
    max_new_tokens: Count | None = Field(None, description="The most tokens to predict. Default: 64.")


class BiasRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    query_length: int | None = Field(
        None, ge=1, le=10**18, description="Without it, the reply has only the ranges and the table.", examples=[15]
    )
    key_length: int | None = Field(None, ge=1, le=10**18, description="Default: `query_length`.")
    stack: Literal["encoder", "decoder"] = Field("encoder", description="The decoder's buckets look back only.")
    layers: Indices | None = Field(None, description=LAYERS)
    heads: Indices | None = Field(None, description=HEADS)


def as_list(text: str | list[str]) -> list[str]:
    return [text] if isinstance(text, str) else text


def select(indices: list[int] | None, count: int, param: str) -> list[int]:
    """Resolve a request's indices into `count` things. None selects them all."""
    if indices is None:
        return list(range(count))
    for index in indices:
        if not -count <= index < count:
            raise RequestError(
                "invalid_value",
                f"{param} has the index {brief(index)}, but this model has {count}. Use {-count} to {count - 1}.",
                param,
            )
    return [index % count for index in indices]
