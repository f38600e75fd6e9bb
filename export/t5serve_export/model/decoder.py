"""The decoder, for one text: the encoder's blocks, with a causal mask and a second attention on the encoding.

One call reads m target tokens after the p that earlier calls have read, whose keys and values it is handed. So the
same graph scores a whole target (p = 0) and predicts a token at a time (m = 1).
"""

import torch
from torch import Tensor, nn

from t5serve.bundle.manifest import Architecture
from t5serve_export.model.attention import Attention, Layout, no_bias
from t5serve_export.model.encoder import Layer, Residual, Stack


def one_text(num_queries: int, num_keys: int) -> Layout:
    queries = torch.arange(num_queries)
    return Layout(queries[None, None], torch.arange(num_keys)[None], torch.zeros(1, num_keys), queries)


class DecoderLayer(Layer):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.cross_attention, self.around_cross_attention = Attention(arch), Residual(arch)

    def decode(
        self, x: Tensor, encoding: Tensor, own: Layout, cross: Layout, bias: Tensor, past: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        update, internals = self.attention(
            self.around_attention.read(x), own, bias, past=(past["keys"], past["values"])
        )
        x = self.around_attention.add(x, update)
        # Position plays no part here: a target token looks for its source by content.
        update, crossed = self.cross_attention(
            self.around_cross_attention.read(x),
            cross,
            no_bias(cross),
            source=encoding,
            past=(past["cross_keys"], past["cross_values"]),
        )
        x = self.around_cross_attention.add(x, update)
        return self.feed(x), internals | {f"cross_{kind}": tensor for kind, tensor in crossed.items()}


class Decoder(Stack):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch, DecoderLayer, bidirectional=False)
        self.head = nn.Linear(arch.d_model, arch.vocab_size, arch.linear_bias)

    def forward(
        self, input_ids: Tensor, encoding: Tensor, past: list[dict[str, Tensor]], positions: Tensor | None = None
    ) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """Returns the log-probabilities of each next token, [m, vocabulary], and each layer's internals.

        `encoding` is [n, d_model] in the first call. Later it has no rows, since its keys and values are past.
        """
        num_past, num_new = past[0]["keys"].shape[0], input_ids.shape[0]
        own = one_text(num_new, num_past + num_new)
        cross = one_text(num_new, past[0]["cross_keys"].shape[0] + encoding.shape[0])
        future = own.key_rows > num_past + own.token_slots[:, None]  # [m, p + m], a triangle at its right end
        causal_mask = torch.where(future, -torch.inf, 0.0)

        x = self.embedding(input_ids, positions)
        internals = []
        for layer, bias, layer_past in zip(self.layers, self.bias_by_layer(own, num_past), past, strict=True):
            assert isinstance(layer, DecoderLayer)
            x, found = layer.decode(x, encoding, own, cross, bias + causal_mask, layer_past)
            internals.append(found)
        return self.head(self.final_norm(x) * self.arch.output_scale).log_softmax(dim=-1), internals
