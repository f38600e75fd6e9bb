"""Check a request to /decode against the model: its sources, targets and outputs."""

from dataclasses import dataclass, replace

from t5serve.engine.cost import Reserve
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.attention import HeadSelection, refuse_idle_selection
from t5serve.engine.requests import DecodeRequest, EncodeRequest
from t5serve.engine.tasks.edits import NO_EDITS, read_edits
from t5serve.engine.tasks.interventions import read_bias_override, read_bias_scale, read_head_masks
from t5serve.engine.tasks.pads import apply_mask
from t5serve.engine.tasks.sequence import decoding_of
from t5serve.engine.tasks.targets import read_candidates, read_targets
from t5serve.engine.text.ids import refuse_unmasked_pad
from t5serve.engine.text.tokenizer import Tokens
from t5serve.errors import RequestError, raise_limit
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.decoder import DECODER_TAPS
from t5serve.runtime.encoder import EncoderInput
from t5serve_client.errors import brief

DEFAULT_NEW_TOKENS = 64


@dataclass(frozen=True)
class DecodeSource:
    """One text of the request, with its masks and edits."""

    tokens: Tokens
    text: EncoderInput
    edit_work: float
    decoder_mask: Floats | None
    cross_mask: Floats | None


def read_sources(
    model: LoadedBundle, request: DecodeRequest, reserve: Reserve | None
) -> tuple[list[DecodeSource], int]:
    """The sources, and the bytes that their edits will take."""
    shared = ("text", "input_ids", "attention_mask", "max_length", "truncate")
    as_encoded = EncodeRequest.model_construct(**{name: getattr(request, name) for name in shared})
    inputs = model.reader.read(as_encoded, model.reader.prompt(as_encoded), reserve)

    decoder = decoding_of(model).architecture
    masks = read_head_masks(request.head_mask, model.arch, len(inputs), "head_mask")
    decoder_masks = read_head_masks(request.decoder_head_mask, decoder, len(inputs), "decoder_head_mask")
    cross_masks = read_head_masks(request.cross_attn_head_mask, decoder, len(inputs), "cross_attn_head_mask")
    bias_scale = read_bias_scale(request, model.arch)
    bias_override = read_bias_override(request.bias_override, model) if request.bias_override else None
    edits, edit_bytes = [NO_EDITS] * len(inputs), 0
    if request.edits:
        edits, edit_bytes = read_edits(model, request.edits, [len(tokens.ids) for tokens in inputs], reserve)

    learned_bias = model.bias_tables.get("encoder")
    sources = []
    for index, tokens in enumerate(inputs):
        text = EncoderInput(
            ids=tokens.ids,
            head_mask=masks[index],
            bias_scale=bias_scale,
            bias_override=bias_override,
            edits=edits[index].edits,
        )
        if tokens.mask is not None:
            text = apply_mask(text, tokens.mask, model.arch, learned_bias, index, reads_pads=False)
            # Cross attention has no positions, so leaving the hidden rows out of the encoding equals masking them.
            text = replace(text, tap_rows=text.key_positions)
        elif request.input_ids is not None:
            refuse_unmasked_pad(tokens.ids[-1], model.manifest.tokenization.pad_id, index)
        sources.append(DecodeSource(tokens, text, edits[index].work, decoder_masks[index], cross_masks[index]))
    return sources, edit_bytes


class DecodePlan:
    """The options that all sequences of a request share, checked against the model."""

    def __init__(self, model: LoadedBundle, request: DecodeRequest) -> None:
        arch = decoding_of(model).architecture
        assert model.target_tokenizer is not None
        self.model = model
        self.request = request
        self.tokenizer = model.target_tokenizer
        self.selection = HeadSelection(request, arch, model.bias_tables.get("decoder"))
        self._limits = model.limits
        self._max_length = min(self._limits.max_length, arch.max_length or self._limits.max_length)
        self._longer_limit = [] if self._max_length == arch.max_length else [raise_limit("max_length")]

        self.taps = self.selection.taps(DECODER_TAPS) if request.output_attentions else []
        if not (request.output_attentions or request.output_position_bias):
            refuse_idle_selection(request)

        self.candidates = read_candidates(request.candidates or [], self.tokenizer)

    def max_new_tokens(self) -> int:
        asked = self.request.max_new_tokens
        if asked is not None and asked > self._max_length:
            cause = f"max_new_tokens is {brief(asked)}, and the limit is {self._max_length}."
            raise RequestError("invalid_value", cause, "lower it", *self._longer_limit, param="max_new_tokens")
        return asked or min(DEFAULT_NEW_TOKENS, self._max_length)

    def read_targets(self, num_sources: int) -> list[Integers]:
        targets = read_targets(self.request, self.tokenizer, self._limits, self._max_length, self._longer_limit)
        if num_sources not in (1, len(targets)):
            cause = f"There are {num_sources} texts and {len(targets)} targets."
            param = "target_ids" if self.request.target_ids else "target"
            raise RequestError("invalid_value", cause, "give one target for each text", "send one text", param=param)
        return targets
