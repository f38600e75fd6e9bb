"""What can be asked of the engine. These models check what needs no model to check, and document the API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from t5serve.engine.fields import (
    HEADS,
    LAYERS,
    OVERLAP,
    PROMPT,
    PROMPT_NAME,
    TEXT,
    TRUNCATE,
    BiasOverride,
    BiasScale,
    Body,
    Candidates,
    CharacterRanges,
    Count,
    CountOrZero,
    Dtype,
    EditValues,
    HeadMask,
    Ids,
    Indices,
    Integer,
    NonEmpty,
    Pooling,
    Positions,
    Site,
    String,
    TopCount,
    examples,
)
from t5serve_client.nested import size_of

MAX_EDITS = 2**14
# `tokenize_cost` estimates the work of planning a request, in characters of text that take as long to tokenize.
CHARACTERS_PER_INPUT = 64
CHARACTERS_PER_EDITED_TEXT = 8
NUMBERS_PER_CHARACTER = 8
# Planning goes through these lists again for each text.
READ_FOR_EACH_TEXT = ("layers", "heads", "query_positions", "output_hidden_states")


class TokenizeRequest(Body):
    model_config = examples({"text": "Hello world"})

    entry_depths: ClassVar = {"text": 0}

    text: String | NonEmpty[String] = Field(description=TEXT)

    def tokenize_cost(self) -> int:
        return _cost_of_inputs(self.text)


class Edit(Body):
    """A write to one of the encoder's tensors. Give either `set` or `add`."""

    site: Site = Field(
        description="`residual`: the stream as it enters the layer, `d_model` wide. `head`: one head's weighted sum "
        "of values, `d_kv` wide. `ffn`: the input of the feed-forward block's last projection, `d_ff` wide."
    )
    layer: Integer = Field(description="Negative counts from the end.")
    head: Integer | None = Field(None, description="With the site `head`. Negative counts from the end.")
    positions: Positions | None = Field(
        None, description="Token indices, all different. Negative counts from the end. Default: all tokens."
    )
    input: CountOrZero | None = Field(None, description="A text's index. Default: all texts.")
    set: EditValues | None = Field(
        None, description="The new values: `[positions][width]`, or `[width]` for every position."
    )
    add: EditValues | None = Field(None, description="Values to add, shaped as for `set`.")


class SharedOptions(Body):
    """The options that /encode and /decode share."""

    entry_depths: ClassVar = {
        **dict.fromkeys(["text", "target"], 0),
        **dict.fromkeys(["input_ids", "target_ids", "token_type_ids", "attention_mask"], 1),
        **dict.fromkeys(["spans", "head_mask", "decoder_head_mask", "cross_attn_head_mask"], 2),
    }

    max_length: Count | None = Field(
        None,
        description="The most tokens in one text, `</s>` included. Default: the server's or the checkpoint's limit.",
    )
    truncate: bool | None = Field(None, description=TRUNCATE)
    output_attentions: bool = Field(False, description="The attention weights, after the softmax.")
    output_position_bias: bool = Field(False, description="The position bias alone, with no mask in it.")
    layers: Indices | None = Field(None, description=LAYERS)
    heads: Indices | None = Field(None, description=HEADS)
    head_mask: HeadMask | None = Field(
        None,
        description="`[all layers][all heads]` factors on the encoder's attention weights; 0 switches a head off. "
        "`[texts][all layers][all heads]` gives each text its own.",
    )
    bias_scale: BiasScale | None = Field(
        None,
        description="A factor on the encoder's position bias, or `[all layers][all heads]` factors. "
        "0 leaves a head blind to order.",
    )
    bias_override: BiasOverride | None = Field(
        None,
        description="`[all heads][2D + 1]` or `[all layers][all heads][2D + 1]`: the encoder's bias at the relative "
        "positions -D to D, in place of the learned one. Farther positions take the ends. `bias_scale` multiplies it.",
    )
    edits: Annotated[list[Edit], Field(max_length=MAX_EDITS, fail_fast=True)] | None = Field(
        None, description="Writes to the encoder's activations, applied in order."
    )
    dtype: Dtype = Field(
        "float32", description="The type of the tensors. The 16-bit types are for the binary form only."
    )

    def _cost_of_lists(self, num_texts: int) -> int:
        """The part of `tokenize_cost` that is for the numbers in all lists, such as masks and edits."""
        num_numbers = 0
        for name, value in vars(self).items():
            if isinstance(value, list) and name not in ("text", "target", "edits"):
                num_numbers += size_of(value) * (num_texts if name in READ_FOR_EACH_TEXT else 1)
        cost = 0
        for edit in self.edits or ():
            num_edited_texts = num_texts if edit.input is None else 1
            cost += CHARACTERS_PER_INPUT + CHARACTERS_PER_EDITED_TEXT * num_edited_texts
            num_numbers += size_of(edit.set or edit.add) + len(edit.positions or ()) * num_edited_texts
        return cost + num_numbers // NUMBERS_PER_CHARACTER


class _TextOrIds(Body):
    text: String | NonEmpty[String] | None = Field(None, description=TEXT)
    input_ids: Ids | None = Field(
        None, description="Token ids, or a list of such lists. Used as given: no `</s>` is added, nothing is truncated."
    )
    attention_mask: Ids | None = Field(
        None,
        description="Ones and zeros, shaped like `input_ids`. "
        "A token with a zero is hidden as a key, and keeps its row and its position, as in transformers.",
    )


class EncodeRequest(SharedOptions, _TextOrIds):
    """Give either `text` or `input_ids`."""

    model_config = examples(
        {"text": "Hello world"},
        {"text": ["A first text.", "A second."], "pooling": "model", "normalize": True},
        {"text": "The cat sat.", "output_attentions": True, "layers": [-1], "heads": [0, 1]},
        {"text": "One topic. Then another.", "spans": [[0, 10], [11, 24]]},
    )

    token_type_ids: Ids | None = Field(
        None, description="Each token's segment, shaped like `input_ids`, for a model that has segments. Default: 0."
    )
    pooling: Pooling | None = Field(
        None,
        description="Return one `embedding` in place of `encoding`. `</s>` counts, pads never. "
        "`model` is the checkpoint's sentence-transformers modules, else `mean`.",
    )
    normalize: bool = Field(False, description="Scale each pooled vector to unit length.")
    keep_encoding: bool = Field(False, description="Return `encoding` beside the pooled vectors.")
    spans: CharacterRanges | NonEmpty[CharacterRanges] | None = Field(
        None,
        description="For each text, `[start, end)` ranges of characters, each pooled over the tokens that overlap it "
        "after one pass over the whole text. Returns `span_embeddings`; `pooling` defaults to `model`.",
    )
    window: Count | None = Field(
        None,
        description="Split each text into windows of up to this many tokens, special tokens and prompt included. "
        "Returns `window_embeddings`, and their mean as `embedding`; `pooling` defaults to `model`.",
    )
    overlap: CountOrZero | None = Field(None, description=OVERLAP)
    prompt: String | None = Field(None, description=PROMPT)
    prompt_name: String | None = Field(None, description=PROMPT_NAME)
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
    pool_hidden_states: bool = Field(
        False, description="With `pooling` and `output_hidden_states`: `layer_embeddings` in place of `hidden_states`."
    )
    output_head_outputs: bool = Field(
        False, description="Each head's weighted sum of values, after `head_mask` and before the output projection."
    )
    output_ffn: bool = Field(False, description="The input of each feed-forward block's last projection.")
    output_head_stats: bool = Field(
        False, description="Each selected head's entropy, distance and weight by bucket, averaged over the queries."
    )
    query_positions: Indices | None = Field(
        None,
        description="Token indices; negative counts from the end. "
        "`attentions` and `position_bias` then have only these rows, in this order.",
    )

    def tokenize_cost(self) -> int:
        inputs = as_id_lists(self.input_ids) if self.input_ids else self.text or ""
        size = _cost_of_inputs(inputs, added_to_each=len(self.prompt or "") + (self.pad_to or 0))
        if self.spans:
            size += CHARACTERS_PER_INPUT * size_of(self.spans)
        return size + self._cost_of_lists(1 if isinstance(inputs, str) else len(inputs))


class DecodeRequest(SharedOptions, _TextOrIds):
    """With `target` it is scored. Without, the decoder predicts greedily. `layers` and `heads` are the decoder's."""

    model_config = examples(
        {"text": "translate English to German: The house is small."},
        {"text": "translate English to German: Thank you.", "target": "Danke.", "output_attentions": True},
    )

    target: String | NonEmpty[String] | None = Field(
        None, description="One for each text, or several for one text. It is never truncated."
    )
    target_ids: Ids | None = Field(None, description="In place of `target`. Used as given: no end token is added.")
    candidates: Candidates | None = Field(
        None,
        description="Tokens whose log-probabilities to return at each step. "
        "Each is an id, a text that the model writes as one token, or a marked piece such as `▁`.",
    )
    max_new_tokens: Count | None = Field(None, description="The most tokens to predict. Default: 64.")
    top_logprobs: TopCount | None = Field(
        None, description="Also return this many of the likeliest tokens at each step."
    )
    decoder_head_mask: HeadMask | None = Field(None, description="As `head_mask`, for the decoder's masked attention.")
    cross_attn_head_mask: HeadMask | None = Field(None, description="As `head_mask`, for the cross attention.")

    def tokenize_cost(self) -> int:
        inputs = as_id_lists(self.input_ids) if self.input_ids else as_list(self.text or "")
        targets = as_id_lists(self.target_ids) if self.target_ids else self.target or ""
        size = _cost_of_inputs(inputs) + _cost_of_inputs(targets) + CHARACTERS_PER_INPUT * len(self.candidates or ())
        return size + self._cost_of_lists(len(inputs))


class RerankRequest(Body):
    entry_depths: ClassVar = {"texts": 0}

    query: String
    texts: NonEmpty[String]
    truncate: bool | None = None
    max_document_tokens: Count | None = None  # a longer document is truncated, whatever `truncate` says
    window: Count | None = None  # of the document's tokens
    overlap: CountOrZero | None = None
    raw_scores: bool = False  # logits, in place of probabilities

    def tokenize_cost(self) -> int:
        return _cost_of_inputs(self.texts, len(self.query))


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


def as_id_lists(ids: list[Any]) -> list[list[int]]:
    return [ids] if isinstance(ids[0], int) else ids


def _cost_of_inputs(inputs: str | list[str] | list[list[int]], added_to_each: int = 0) -> int:
    if isinstance(inputs, str):
        inputs = [inputs]
    return len(inputs) * (CHARACTERS_PER_INPUT + added_to_each) + sum(map(len, inputs))
