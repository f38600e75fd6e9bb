"""The attention's internals for the layers and heads that a request selects, in either half of the model."""

from collections.abc import Mapping

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.engine.outputs.bias import Bias, no_bias_error
from t5serve.engine.requests import InternalsRequest, select
from t5serve.runtime.graph import Floats


class Internals:
    def __init__(self, request: InternalsRequest, arch: Architecture, bias: Bias | None) -> None:
        if request.output_position_bias and bias is None:
            raise no_bias_error(arch, "output_position_bias")
        self._arch, self._bias = arch, bias
        self.layers = select(request.layers, arch.num_layers, "layers")
        self.heads = select(request.heads, arch.num_heads, "heads")
        self.num_maps = len(self.layers) * len(self.heads)
        self.num_bias_maps = self.num_maps if arch.bias_per_layer else len(self.heads)

    def position_bias(self, length: int) -> Floats:
        """[tables, heads, n, n], or a zero that broadcasts to it."""
        if self._bias is None:
            return np.zeros((1, 1, 1, 1), np.float32)
        return self._bias.select(self.layers, self.heads).position_bias(length, length)

    def by_head(self, rows: Floats) -> Floats:
        """[n, all heads * d_kv] -> [selected heads, n, d_kv]"""
        return rows.reshape(len(rows), -1, self._arch.d_kv).swapaxes(0, 1)[self.heads]

    def attentions(
        self, rows: Mapping[str, Floats], bias: Floats | None, mask: Floats | None, kind: str = ""
    ) -> Floats:
        """The fused kernel keeps no weights, so they are worked out again from the queries and keys in `rows`.

        `mask` is added to every head's scores. `kind` is the prefix of the rows' names.
        """
        num_queries, num_keys = (len(rows[f"{kind}{name}.{self.layers[0]}"]) for name in ("queries", "keys"))
        attentions = np.empty((len(self.layers), len(self.heads), num_queries, num_keys), np.float32)
        # The bias of a diagonal is a view that runs backwards: a copy is added several times faster.
        biases = None if bias is None else np.broadcast_to(np.ascontiguousarray(bias), attentions.shape)
        for place, layer in enumerate(self.layers):
            queries, keys = (self.by_head(rows[f"{kind}{name}.{layer}"]) for name in ("queries", "keys"))
            weights = np.matmul(queries * self._arch.attention_scale, keys.mT, out=attentions[place])
            if biases is not None:
                weights += biases[place]
            if mask is not None:
                weights += mask
            weights -= weights.max(axis=-1, keepdims=True)
            np.exp(weights, out=weights)
            weights *= 1 / weights.sum(axis=-1, keepdims=True)
        return attentions
