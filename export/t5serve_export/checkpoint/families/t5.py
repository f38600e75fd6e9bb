"""T5 1.0 and 1.1, Flan, mT5, umT5, ByT5, CodeT5 and ProtT5."""

from functools import partial
from typing import Any

from pydantic import BaseModel, PositiveInt

from t5serve.bundle.manifest import Architecture
from t5serve_export.checkpoint.families.family import (
    TIED_TOKEN_TABLES,
    Family,
    StackFormat,
    in_layers,
    read_activation,
)


class Config(BaseModel):
    """The entries of config.json that shape the model. Early checkpoints leave out those with a default."""

    model_type: str
    vocab_size: PositiveInt
    d_model: PositiveInt
    d_kv: PositiveInt
    d_ff: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt | None = None
    num_heads: PositiveInt
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str | None = None
    dense_act_fn: str | None = None  # these two override what feed_forward_proj implies
    is_gated_act: bool | None = None
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None


def read(entries: dict[str, Any], *, decoder: bool = False) -> Architecture:
    config = Config.model_validate(entries)
    activation, gated = _feed_forward(config)
    num_layers = config.num_layers
    output_scale = 1.0
    if decoder:
        num_layers = config.num_decoder_layers or config.num_layers
        output_scale = _output_scale(config)
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        d_model=config.d_model,
        d_kv=config.d_kv,
        d_ff=config.d_ff,
        num_layers=num_layers,
        num_heads=config.num_heads,
        norm_epsilon=config.layer_norm_epsilon,
        activation=read_activation(activation),
        gated=gated,
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bias_per_layer=config.model_type == "umt5",
        output_scale=output_scale,
    )


def _feed_forward(config: Config) -> tuple[str, bool]:
    """The activation's name, and whether there is a gate."""
    kind = config.feed_forward_proj
    if kind is None:
        kind = "relu" if config.model_type == "t5" else "gated-gelu"
    activation = kind.removeprefix("gated-")
    if kind == "gated-gelu":
        activation = "gelu_new"  # the tanh approximation, whereas plain "gelu" is the exact function
    gated = config.is_gated_act
    if gated is None:
        gated = kind.startswith("gated-")
    return config.dense_act_fn or activation, gated


def _output_scale(config: Config) -> float:
    """The factor on the decoder's output. It is below 1 if the output layer was trained tied to the embeddings."""
    scaled = config.scale_decoder_outputs
    if scaled is None:
        scaled = config.tie_word_embeddings
    if scaled and config.model_type != "mt5":  # mT5's never was, whatever its config says
        return float(config.d_model**-0.5)
    return 1.0


SELF_ATTENTION = {
    "layer.0.layer_norm": "around_attention.norm",
    "layer.0.SelfAttention.q": "attention.query",
    "layer.0.SelfAttention.k": "attention.key",
    "layer.0.SelfAttention.v": "attention.value",
    "layer.0.SelfAttention.o": "attention.output",
}
CROSS_ATTENTION = {
    "layer.1.layer_norm": "around_cross_attention.norm",
    "layer.1.EncDecAttention.q": "cross_attention.query",
    "layer.1.EncDecAttention.k": "cross_attention.key",
    "layer.1.EncDecAttention.v": "cross_attention.value",
    "layer.1.EncDecAttention.o": "cross_attention.output",
}


def _feed_forward_names(block: str) -> dict[str, str]:
    return {
        f"{block}.layer_norm": "around_feed_forward.norm",
        f"{block}.DenseReluDense.wi": "feed_forward.expand",
        f"{block}.DenseReluDense.wi_0": "feed_forward.expand",
        f"{block}.DenseReluDense.wi_1": "feed_forward.gated",
        f"{block}.DenseReluDense.wo": "feed_forward.output",
    }


def _stack_names(stack: str, layer: dict[str, str]) -> dict[str, str]:
    return {
        f"{stack}.embed_tokens": "embedding.tokens",
        f"{stack}.block.{{}}.layer.0.SelfAttention.relative_attention_bias": "biases.{}",
        **in_layers(f"{stack}.block", layer),
        f"{stack}.final_layer_norm": "final_norm",
    }


def family(class_prefix: str) -> Family:
    encoder = StackFormat(
        read=read,
        reference=f"{class_prefix}EncoderModel",
        scope=("encoder.",),
        module_names=_stack_names("encoder", SELF_ATTENTION | _feed_forward_names("layer.1")),
    )
    decoder_layer = SELF_ATTENTION | CROSS_ATTENTION | _feed_forward_names("layer.2")
    decoder = StackFormat(
        read=partial(read, decoder=True),
        reference=f"{class_prefix}ForConditionalGeneration",
        scope=("decoder.", "lm_head."),
        module_names=_stack_names("decoder", decoder_layer) | {"lm_head": "head"},
        # The first conversions of T5 hold a table for cross attention, which the model never used.
        unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
    )
    return Family(encoder, decoder, TIED_TOKEN_TABLES)
