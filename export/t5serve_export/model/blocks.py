"""The blocks that the encoder and the decoder are made of. x is [tokens, d_model] throughout.

T5 and the classic Transformer are the same few blocks, picked by an `Architecture`.
"""

from torch import Tensor, nn

from t5serve.bundle.manifest import Activation, Architecture
from t5serve_export.model import packed
from t5serve_export.model.packed import AttentionInputs, Inputs


def make_norm(arch: Architecture) -> nn.Module:
    """T5's RMSNorm, `x / sqrt(mean(x ** 2) + epsilon) * weight`, is a LayerNorm with no mean and no bias."""
    if arch.pre_norm:
        return nn.RMSNorm(arch.d_model, eps=arch.norm_epsilon)
    return nn.LayerNorm(arch.d_model, eps=arch.norm_epsilon)


def make_activation(name: Activation) -> nn.Module:
    return {"relu": nn.ReLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh"), "silu": nn.SiLU()}[name]


class Embedding(nn.Module):
    """The token embeddings. The classic Transformer adds a vector for each position, while T5 relies on its bias."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.tokens = nn.Embedding(arch.vocab_size, arch.d_model)
        if arch.num_segments:
            self.segments = nn.Embedding(arch.num_segments, arch.d_model)
        if arch.num_positions:
            self.positions = nn.Embedding(arch.num_positions, arch.d_model)
        if arch.embedding_norm:
            self.norm = make_norm(arch)

    def forward(self, inputs: Inputs) -> Tensor:
        x: Tensor = self.tokens(inputs["input_ids"])
        if self.arch.embedding_scale != 1:
            x = x * self.arch.embedding_scale
        if self.arch.num_segments:
            x = x + self.segments(inputs["token_type_ids"])
        if self.arch.num_positions:
            x = x + self.positions(inputs["positions"])
        if self.arch.embedding_norm:
            x = self.norm(x)
        return x


class Attention(nn.Module):
    """The four projections around attention. The layer calls them, since it taps what goes in and comes out."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.arch = arch
        self.layer = layer
        self.query = nn.Linear(arch.d_model, arch.attention_width, arch.linear_bias)
        self.key = nn.Linear(arch.d_model, arch.attention_width, arch.linear_bias)
        self.value = nn.Linear(arch.d_model, arch.attention_width, arch.linear_bias)
        self.output = nn.Linear(arch.attention_width, arch.d_model, arch.linear_bias)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, inputs: AttentionInputs) -> Tensor:
        """Each head's weighted sum of values, side by side: [tokens, heads * d_kv]."""
        arch = self.arch
        context: Tensor = packed.attend_packed(
            queries, keys, values, inputs, layer=self.layer, num_heads=arch.num_heads, scale=arch.attention_scale
        )
        return context


class FeedForward(nn.Module):
    """The feed-forward block. From T5 1.1 on it is gated: a second projection multiplies the activated one."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.is_gated = arch.gated
        self.expand = nn.Linear(arch.d_model, arch.d_ff, arch.linear_bias)
        self.activation = make_activation(arch.activation)
        if arch.gated:
            self.gated = nn.Linear(arch.d_model, arch.d_ff, arch.linear_bias)
        self.output = nn.Linear(arch.d_ff, arch.d_model, arch.linear_bias)

    def forward(self, x: Tensor) -> Tensor:
        """The activations, [tokens, d_ff], which `output` projects back."""
        if self.is_gated:
            hidden: Tensor = self.gated(x) * self.activation(self.expand(x))
        else:
            hidden = self.activation(self.expand(x))
        return hidden


class Residual(nn.Module):
    """How a block reads the residual stream x, and adds to it.

    T5 is pre-norm: the block reads a normalized copy, and x itself is never normalized. The classic Transformer is
    post-norm: the block reads x as it is, and the sum is normalized.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.pre_norm = arch.pre_norm
        self.norm = make_norm(arch)

    def read(self, x: Tensor) -> Tensor:
        if self.pre_norm:
            x = self.norm(x)
        return x

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        x = x + update
        if not self.pre_norm:
            x = self.norm(x)
        return x


class Stack(nn.Module):
    """What the encoder and the decoder have in common."""

    def __init__(self, arch: Architecture, layers: list[nn.Module]) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = Embedding(arch)
        # These tables are stored beside the graph, and come into it as an input, which a request may scale.
        self.biases = nn.ModuleList()
        for _ in range(arch.num_bias_tables):
            self.biases.append(nn.Embedding(arch.num_buckets, arch.num_heads))
        self.layers = nn.ModuleList(layers)
        if arch.pre_norm:
            self.final_norm = make_norm(arch)

    def finish(self, x: Tensor) -> Tensor:
        if self.arch.pre_norm:
            x = self.final_norm(x)
        return x
