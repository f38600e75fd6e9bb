"""T5 1.0 and 1.1, Flan, mT5, umT5, ByT5, CodeT5 and ProtT5."""

from functools import partial
from typing import Any

from pydantic import BaseModel, PositiveInt

from t5serve.bundle.manifest import Architecture
from t5serve_export.checkpoint.families.family import Family, StackFormat, in_layers, read_activation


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
    dense_act_fn: str | None = None
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None


def read(entries: dict[str, Any], *, decoder: bool = False) -> Architecture:
    config = Config.model_validate(entries)
    # For historical reasons "gated-gelu" means the tanh approximation, and plain "gelu" the exact function.
    kind = config.feed_forward_proj or ("relu" if config.model_type == "t5" else "gated-gelu")
    activation = config.dense_act_fn or ("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    # An output layer that was trained tied to the embeddings expects smaller inputs. mT5's never was.
    tied = config.tie_word_embeddings if config.scale_decoder_outputs is None else config.scale_decoder_outputs
    return Architecture(
        family=config.model_type,
        **config.model_dump(include={"vocab_size", "d_model", "d_kv", "d_ff", "num_heads"}),
        num_layers=(decoder and config.num_decoder_layers) or config.num_layers,
        norm_epsilon=config.layer_norm_epsilon,
        activation=read_activation(activation),
        gated=kind.startswith("gated-"),
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bias_per_layer=config.model_type == "umt5",
        output_scale=config.d_model**-0.5 if decoder and tied and config.model_type != "mt5" else 1,
    )


def _attention(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}.{name[0]}": f"{ours}.{name}" for name in ("query", "key", "value", "output")}


def _names(stack: str, feed_forward: str) -> dict[str, str]:
    layer = {
        "layer.0.layer_norm": "around_attention.norm",
        **_attention("layer.0.SelfAttention", "attention"),
        f"{feed_forward}.layer_norm": "around_feed_forward.norm",
        f"{feed_forward}.DenseReluDense.wi": "feed_forward.expand",
        f"{feed_forward}.DenseReluDense.wi_0": "feed_forward.expand",
        f"{feed_forward}.DenseReluDense.wi_1": "feed_forward.gated",
        f"{feed_forward}.DenseReluDense.wo": "feed_forward.output",
    }
    return {
        "shared": "embedding.tokens",
        f"{stack}.embed_tokens": "embedding.tokens",
        f"{stack}.block.{{}}.layer.0.SelfAttention.relative_attention_bias": "biases.{}",
        **in_layers(f"{stack}.block", layer),
        f"{stack}.final_layer_norm": "final_norm",
    }


CROSS = {
    "layer.1.layer_norm": "around_cross_attention.norm",
    **_attention("layer.1.EncDecAttention", "cross_attention"),
}
# The first conversions of T5 hold a table for cross attention, which the model never had a use for.
UNUSED = {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": None}


def family(prefix: str) -> Family:
    """`prefix` starts the names of transformers' classes."""
    decoder_names = _names("decoder", "layer.2") | in_layers("decoder.block", CROSS) | {"lm_head": "head"}
    return Family(
        StackFormat(read, ("shared.", "encoder."), _names("encoder", "layer.1"), f"{prefix}EncoderModel"),
        StackFormat(
            partial(read, decoder=True),
            ("shared.", "decoder.", "lm_head."),
            decoder_names,
            f"{prefix}ForConditionalGeneration",
            UNUSED,
        ),
    )
