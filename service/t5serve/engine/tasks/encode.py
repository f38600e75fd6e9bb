"""Which tensors an /encode request wants of each text, and how they are made from what the graph returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.engine.outputs.attention import Internals
from t5serve.engine.outputs.bias import Bias
from t5serve.engine.outputs.dtypes import finish
from t5serve.engine.outputs.pooling import Pooler, normalize
from t5serve.engine.requests import EncodeRequest, Pooling, select
from t5serve.engine.text.tokenizer import Tokens
from t5serve.errors import RequestError
from t5serve.runtime.graph import Floats, Text

QKV = ("queries", "keys", "values")


class Outputs:
    """One request's options, checked against the model."""

    def __init__(self, request: EncodeRequest, arch: Architecture, bias: Bias | None, pooler: Pooler) -> None:
        self.pooling: Pooling | None = request.pooling or (None if request.spans is None else "model")
        if request.normalize and self.pooling is None:
            message = 'normalize applies to pooled vectors. Add "pooling": "mean", or leave it out.'
            raise RequestError("invalid_value", message, "normalize")
        self._request, self._arch, self._pooler = request, arch, pooler
        self._internals = Internals(request, arch, bias)
        self._head_mask = _read_head_mask(request.head_mask, arch)
        wanted = request.output_hidden_states
        states = select(None if wanted is True else wanted or [], arch.num_layers + 1, "output_hidden_states")
        # transformers' last hidden state comes after the final norm: it is the encoding.
        self._states = [f"hidden_states.{i}" if i < arch.num_layers else "encoding" for i in states]

        kinds = QKV if request.output_qkv else QKV[:2] if request.output_attentions else ()
        self.taps = {f"{kind}.{layer}" for kind in kinds for layer in self._internals.layers}
        self.taps |= set(self._states) - {"encoding"}

    def num_values(self, length: int, num_vectors: int) -> int:
        """How many numbers `make` gives for a text of this length, which is pooled into so many vectors."""
        request, arch, internals = self._request, self._arch, self._internals
        return (
            (num_vectors * self._pooler.width(self.pooling) if self.pooling else length * arch.d_model)
            + request.output_attentions * internals.num_maps * length**2
            + request.output_position_bias * internals.num_bias_maps * length**2
            + request.output_qkv * 3 * internals.num_maps * length * arch.d_kv
            + len(self._states) * length * arch.d_model
        )

    def text(self, tokens: Tokens) -> Text:
        """What the graph must run. Pads that nothing attends to and nobody will read are left out."""
        padding = self._request.padding
        if padding == "attended":
            return Text(tokens.ids, len(tokens.ids), self._head_mask)
        unread = not self.taps and not self._states and (self.pooling or padding == "zeroed")
        return Text(tokens.ids[: tokens.num_real] if unread else tokens.ids, tokens.num_real, self._head_mask)

    def make(self, tokens: Tokens, parts: Sequence[slice], rows: Mapping[str, Floats]) -> dict[str, Any]:
        """One text's tensors, from its rows of the encoding and of each tap. `parts` are the rows to pool."""
        request, internals = self._request, self._internals
        if self.pooling:
            vectors = self._pooler.pool(self.pooling, rows["encoding"], parts)
            vectors = normalize(vectors) if request.normalize else vectors
            tensors = {"embedding": vectors[0]} if request.spans is None else {"span_embeddings": vectors}
        else:
            tensors = {"encoding": self._pad_rows(tokens, rows["encoding"])}
        if request.output_attentions:
            tensors["attentions"] = self._attentions(tokens, rows)
        if request.output_position_bias:
            tensors["position_bias"] = internals.position_bias(len(tokens.ids))
        for kind in QKV if request.output_qkv else ():
            tensors[kind] = np.stack([internals.by_head(rows[f"{kind}.{layer}"]) for layer in internals.layers])
        if self._states:
            tensors["hidden_states"] = np.stack([self._pad_rows(tokens, rows[name]) for name in self._states])
        return finish(tensors, request.dtype)

    def _pad_rows(self, tokens: Tokens, rows: Floats) -> Floats:
        if self._request.padding != "zeroed":
            return rows
        return np.pad(rows[: tokens.num_real], ((0, tokens.num_pads or 0), (0, 0)))

    def _attentions(self, tokens: Tokens, rows: Mapping[str, Floats]) -> Floats:
        internals, length, mask = self._internals, len(tokens.ids), None
        if tokens.num_pads and self._request.padding != "attended":
            mask = np.where(np.arange(length) < tokens.num_real, np.float32(0), np.float32(-np.inf))
        attentions = internals.attentions(rows, internals.position_bias(length), mask)
        if self._head_mask is not None:
            attentions *= self._head_mask[np.ix_(internals.layers, internals.heads)][..., None, None]
        return attentions


def _read_head_mask(factors: list[list[float]] | None, arch: Architecture) -> Floats | None:
    if factors is None:
        return None
    odd = next((row for row in factors if len(row) != arch.num_heads), None)
    if len(factors) != arch.num_layers or odd is not None:
        found = f"{len(factors)} rows" if odd is None else f"a row of {len(odd)}"
        raise RequestError(
            "invalid_value",
            f"head_mask has {found}. It needs {arch.num_layers} rows of {arch.num_heads}: a factor for every "
            "layer and head, whatever layers and heads select.",
            "head_mask",
        )
    return np.array(factors, np.float32)
