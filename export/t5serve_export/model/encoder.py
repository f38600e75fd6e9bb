"""The encoder, from token ids to encodings."""

from torch import Tensor, nn

from t5serve.bundle.manifest import Architecture
from t5serve_export.model import packed
from t5serve_export.model.blocks import Attention, FeedForward, Residual, Stack
from t5serve_export.model.packed import AttentionInputs, Inputs, Taps


class EncoderLayer(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        super().__init__()
        self.index = index
        self.attention = Attention(arch, index)
        self.around_attention = Residual(arch)
        self.feed_forward = FeedForward(arch)
        self.around_feed_forward = Residual(arch)

    def forward(self, x: Tensor, attention_inputs: AttentionInputs, taps: Taps, read_rows: Tensor | None) -> Tensor:
        """Run one layer. The last is given `read_rows`, and drops all other rows after its attention."""
        x = taps.site(f"hidden_states.{self.index}", x)
        normed = self.around_attention.read(x)
        queries = self.attention.query(normed)
        keys = self.attention.key(normed)
        values = self.attention.value(normed)
        taps.record(f"queries.{self.index}", queries)
        taps.record(f"keys.{self.index}", keys)
        taps.record(f"values.{self.index}", values)
        heads = self.attention(queries, keys, values, attention_inputs)
        heads = taps.site(f"head_outputs.{self.index}", heads)
        if read_rows is not None:
            x = packed.take_rows(x, read_rows)
            heads = packed.take_rows(heads, read_rows)
        x = self.around_attention.add(x, self.attention.output(heads))

        hidden = self.feed_forward(self.around_feed_forward.read(x))
        hidden = taps.site(f"ffn_activations.{self.index}", hidden)
        return self.around_feed_forward.add(x, self.feed_forward.output(hidden))


class Encoder(Stack):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch, [EncoderLayer(arch, index) for index in range(arch.num_layers)])

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Takes and returns the graph's tensors by name. docs/bundles.md lists them."""
        taps = Taps(inputs)
        attention_inputs = AttentionInputs.read(inputs)
        x = self.embedding(inputs)
        for layer in self.layers:
            read_rows = inputs["read_rows"] if layer is self.layers[-1] else None
            x = layer(x, attention_inputs, taps, read_rows)
        encoding = self.finish(x)

        taps.record("encoding", encoding)
        means = packed.average_rows(encoding, inputs["mean_rows"], inputs["mean_weights"])
        return {**taps.outputs, "means": means}
