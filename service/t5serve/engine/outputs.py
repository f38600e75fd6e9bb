"""Which tensors a request wants of each text, and how they are made from what the graph returns."""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from t5serve.engine.bias import Bias
from t5serve.engine.requests import EncodeRequest, Pooling, select
from t5serve.errors import RequestError
from t5serve.runtime.graph import Floats
from t5serve.runtime.manifest import Architecture

Tensors = dict[str, NDArray[Any]]

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
POOLINGS: dict[Pooling, Callable[[Floats], Floats]] = {
    "mean": lambda encoding: encoding.mean(axis=0),
    "model": lambda encoding: encoding.mean(axis=0),
    "max": lambda encoding: encoding.max(axis=0),
    "first": lambda encoding: encoding[0],
    "last": lambda encoding: encoding[-1],
}
QKV = ("queries", "keys", "values")


class Outputs:
    """One request's options, checked against the model."""

    def __init__(self, request: EncodeRequest, arch: Architecture, bias: Bias) -> None:
        if request.normalize and request.pooling is None:
            message = 'normalize applies to pooled vectors. Add "pooling": "mean", or leave it out.'
            raise RequestError("invalid_value", message, "normalize")
        self._request, self._arch, self._bias = request, arch, bias
        self._layers = select(request.layers, arch.num_layers, "layers")
        self._heads = select(request.heads, arch.num_heads, "heads")
        wanted = request.output_hidden_states
        states = select(None if wanted is True else wanted or [], arch.num_layers + 1, "output_hidden_states")
        # transformers' last hidden state comes after the final norm: it is the encoding.
        self._states = [f"hidden_states.{i}" if i < arch.num_layers else "encoding" for i in states]
        self.head_mask = _read_head_mask(request.head_mask, arch)
        self.dtype = DTYPES[request.dtype]

        kinds = QKV if request.output_qkv else QKV[:2] if request.output_attentions else ()
        self.taps = {f"{kind}.{layer}" for kind in kinds for layer in self._layers}
        self.taps |= set(self._states) - {"encoding"}

    def num_values(self, length: int) -> int:
        """How many numbers `make` gives for a text of this length."""
        request, arch = self._request, self._arch
        num_layers, num_heads = len(self._layers), len(self._heads)
        num_tables = num_layers if arch.bias_per_layer else 1
        return (
            (1 if request.pooling else length) * arch.d_model
            + request.output_attentions * num_layers * num_heads * length**2
            + request.output_position_bias * num_tables * num_heads * length**2
            + request.output_qkv * 3 * num_layers * num_heads * length * arch.d_kv
            + len(self._states) * length * arch.d_model
        )

    def make(self, rows: Mapping[str, Floats]) -> Tensors:
        """One text's tensors, from its rows of the encoding and of each tap."""
        request, encoding = self._request, rows["encoding"]
        tensors = {"embedding": self._pool(encoding, request.pooling)} if request.pooling else {"encoding": encoding}
        if request.output_attentions or request.output_position_bias:
            bias = self._bias.select(self._layers, self._heads).position_bias(len(encoding), len(encoding))
            if request.output_attentions:
                tensors["attentions"] = self._attentions(rows, bias)
            if request.output_position_bias:
                tensors["position_bias"] = bias
        if request.output_qkv:
            for kind in QKV:
                tensors[kind] = np.stack([self._by_head(rows[f"{kind}.{layer}"]) for layer in self._layers])
        if self._states:
            tensors["hidden_states"] = np.stack([rows[name] for name in self._states])
        return {name: self._convert(name, tensor) for name, tensor in tensors.items()}

    def _pool(self, encoding: Floats, pooling: Pooling) -> Floats:
        vector = POOLINGS[pooling](encoding)
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if self._request.normalize else vector

    def _by_head(self, rows: Floats) -> Floats:
        """[n, all heads * d_kv] -> [selected heads, n, d_kv]"""
        return rows.reshape(len(rows), -1, self._arch.d_kv).swapaxes(0, 1)[self._heads]

    def _attentions(self, rows: Mapping[str, Floats], bias: Floats) -> Floats:
        """The fused kernel keeps no weights, so they are worked out again for the heads that are wanted."""
        attentions = np.empty((len(self._layers), *bias.shape[1:]), np.float32)
        biases = np.broadcast_to(bias, attentions.shape)
        for layer, weights, layer_bias in zip(self._layers, attentions, biases, strict=True):
            queries, keys = self._by_head(rows[f"queries.{layer}"]), self._by_head(rows[f"keys.{layer}"])
            np.matmul(queries, keys.mT, out=weights)
            weights += layer_bias
            weights -= weights.max(axis=-1, keepdims=True)
            np.exp(weights, out=weights)
            weights /= weights.sum(axis=-1, keepdims=True)
            if self.head_mask is not None:
                weights *= self.head_mask[layer, self._heads, None, None]
        return attentions

    def _convert(self, name: str, tensor: Floats) -> NDArray[Any]:
        if not np.isfinite(tensor).all():
            raise RequestError("inference_failed", f"The model gave a value in {name} that is not finite.")
        if self.dtype == np.float16 and (peak := np.abs(tensor).max()) > np.finfo(np.float16).max:
            raise RequestError(
                "invalid_value",
                f'{name} reaches {peak:.6g}, and float16 ends at 65504. Use "dtype": "bfloat16" or "float32".',
                "dtype",
            )
        # A view is copied, or it would keep its whole batch in memory.
        return tensor.astype(self.dtype, order="C", copy=tensor.base is not None)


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
