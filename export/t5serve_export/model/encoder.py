"""The encoder, from token ids to encodings. Attention and the shapes' names are in `attention.py`.

T5 and the classic Transformer are the same few blocks, picked by an `Architecture`.
"""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn

from t5serve.bundle.manifest import Activation, Architecture
from t5serve_export.model.attention import Attention, Layout, RelativeBias, no_bias, pick

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
    "silu": nn.functional.silu,
}


def make_norm(arch: Architecture) -> nn.Module:
    """T5's RMS norm, `x / sqrt(mean(x ** 2) + epsilon) * weight`, is a LayerNorm with no mean and no bias."""
    return (nn.RMSNorm if arch.norm == "rms_before" else nn.LayerNorm)(arch.d_model, eps=arch.norm_epsilon)


class Embedding(nn.Module):
    """The classic Transformer adds a vector for each position. T5 adds nothing: position is its bias's job."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.scale = arch.embedding_scale
        self.tokens = nn.Embedding(arch.vocab_size, arch.d_model)
        self.positions = nn.Embedding(arch.num_positions, arch.d_model) if arch.num_positions else None
        self.norm = make_norm(arch) if arch.embedding_norm else nn.Identity()

    def forward(self, input_ids: Tensor, positions: Tensor | None) -> Tensor:
        x = self.tokens(input_ids).float() * self.scale
        embedded: Tensor = self.norm(x if self.positions is None else x + self.positions(positions))
        return embedded


class FeedForward(nn.Module):
    """Plain in T5 1.0. From 1.1 on it is gated: a second projection multiplies the activated one."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[arch.activation]
        self.expand = nn.Linear(arch.d_model, arch.d_ff, arch.linear_bias)
        self.gated = nn.Linear(arch.d_model, arch.d_ff, arch.linear_bias) if arch.gated else None
        self.output = nn.Linear(arch.d_ff, arch.d_model, arch.linear_bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.expand(x))
        if self.gated is not None:
            hidden = hidden * self.gated(x)
        update: Tensor = self.output(hidden)
        return update


class Residual(nn.Module):
    """How a block reads the residual stream x, and adds to it.

    In T5 the block reads a normalized copy, and x itself is never normalized. In the classic Transformer the
    block reads x as it is, and the sum is normalized.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.norm, self.norm_first = make_norm(arch), arch.norm == "rms_before"

    def read(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm_first else x

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return x + update if self.norm_first else self.norm(x + update)


class Layer(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.attention, self.around_attention = Attention(arch), Residual(arch)
        self.feed_forward, self.around_feed_forward = FeedForward(arch), Residual(arch)

    def forward(self, x: Tensor, layout: Layout, bias: Tensor, head_mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        update, internals = self.attention(self.around_attention.read(x), layout, bias, head_mask=head_mask)
        return self.feed(self.around_attention.add(x, update)), internals

    def feed(self, x: Tensor) -> Tensor:
        return self.around_feed_forward.add(x, self.feed_forward(self.around_feed_forward.read(x)))


class Stack(nn.Module):
    """What the encoder and the decoder have in common."""

    def __init__(self, arch: Architecture, layer: type[Layer], *, bidirectional: bool) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = Embedding(arch)
        self.biases = nn.ModuleList(RelativeBias(arch, bidirectional) for _ in range(arch.num_bias_tables))
        self.layers = nn.ModuleList(layer(arch) for _ in range(arch.num_layers))
        self.final_norm = make_norm(arch) if arch.norm == "rms_before" else nn.Identity()

    def bias_by_layer(self, layout: Layout, first_query: int = 0) -> Iterator[Tensor]:
        """A layer with no table of its own takes the bias of the layer before."""
        bias = no_bias(layout)
        for index in range(len(self.layers)):
            if index < len(self.biases):
                bias = self.biases[index](layout, first_query)
            yield bias


class Encoder(Stack):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch, Layer, bidirectional=True)

    def forward(
        self,
        input_ids: Tensor,
        layout: Layout,
        head_mask: Tensor,
        taps: dict[str, Tensor],
        positions: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """input_ids, positions: [T]. head_mask: [layers, T, H, 1]. Returns the encodings [T, d_model] and the taps.

        `taps` maps the name of an internal tensor, such as `keys.3`, to the rows that are wanted of it.
        onnxruntime runs every node of a graph, so an empty list of rows is how not to pay for one.
        """
        x = self.embedding(input_ids, positions)
        tapped = {}
        for index, (layer, bias) in enumerate(zip(self.layers, self.bias_by_layer(layout), strict=True)):
            before = x
            x, internals = layer(x, layout, bias, head_mask[index])
            for kind, tensor in {**internals, "hidden_states": before}.items():
                tapped[f"{kind}.{index}"] = pick(tensor, taps[f"{kind}.{index}"]).float()
        return self.final_norm(x), tapped
