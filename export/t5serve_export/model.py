"""The T5 encoder, from token ids to encodings. Attention and the shapes' names are in `attention.py`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from t5serve.runtime.manifest import Activation, Architecture
from t5serve_export.attention import Layout, RelativeBias, SelfAttention, pick

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
    "silu": nn.functional.silu,
}


def rms_norm(arch: Architecture) -> nn.Module:
    """`x / sqrt(mean(x ** 2) + epsilon) * weight`: a LayerNorm that subtracts no mean and adds no bias."""
    return nn.RMSNorm(arch.d_model, eps=arch.norm_epsilon)


class FeedForward(nn.Module):
    """Plain in T5 1.0. From 1.1 on it is gated: a second projection multiplies the activated one."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[arch.activation]
        self.expand = nn.Linear(arch.d_model, arch.d_ff, bias=False)
        self.gated = nn.Linear(arch.d_model, arch.d_ff, bias=False) if arch.gated else None
        self.output = nn.Linear(arch.d_ff, arch.d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.expand(x))
        if self.gated is not None:
            hidden = hidden * self.gated(x)
        update: Tensor = self.output(hidden)
        return update


class Layer(nn.Module):
    """Each half reads a normalized copy of the residual stream x and adds to x, which is never normalized."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.attention_norm = rms_norm(arch)
        self.attention = SelfAttention(arch)
        self.feed_forward_norm = rms_norm(arch)
        self.feed_forward = FeedForward(arch)

    def forward(self, x: Tensor, layout: Layout, bias: Tensor, head_mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        update, internals = self.attention(self.attention_norm(x), layout, bias, head_mask)
        x = x + update
        return x + self.feed_forward(self.feed_forward_norm(x)), internals


class Encoder(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = nn.Embedding(arch.vocab_size, arch.d_model)
        num_tables = arch.num_layers if arch.bias_per_layer else 1
        self.biases = nn.ModuleList(RelativeBias(arch) for _ in range(num_tables))
        self.layers = nn.ModuleList(Layer(arch) for _ in range(arch.num_layers))
        self.final_norm = rms_norm(arch)

    def forward(
        self, input_ids: Tensor, layout: Layout, head_mask: Tensor, taps: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """input_ids: [T]. head_mask: [layers, T, H, 1]. Returns the encodings [T, d_model] and the taps.

        `taps` maps the name of an internal tensor, such as `keys.3`, to the rows that are wanted of it.
        onnxruntime runs every node of a graph, so an empty list of rows is how not to pay for one.
        """
        x = self.embedding(input_ids).float()  # nothing is added for position: that is the bias's job
        tapped = {}
        for index, layer in enumerate(self.layers):
            if index < len(self.biases):
                bias = self.biases[index](layout)
            before = x
            x, internals = layer(x, layout, bias, head_mask[index])
            for kind, tensor in {**internals, "hidden_states": before}.items():
                tapped[f"{kind}.{index}"] = pick(tensor, taps[f"{kind}.{index}"]).float()
        return self.final_norm(x), tapped
