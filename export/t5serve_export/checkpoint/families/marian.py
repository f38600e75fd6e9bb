"""Marian: the original Transformer, with sinusoidal positions."""

from functools import partial
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from t5serve.bundle.manifest import Architecture
from t5serve_export.checkpoint.families.family import Family, StackFormat, in_layers, read_activation


class Config(BaseModel):
    """With the `encoder_` or `decoder_` taken off the entries of the half that is read."""

    vocab_size: PositiveInt
    d_model: PositiveInt
    d_ff: PositiveInt = Field(alias="ffn_dim")
    num_layers: PositiveInt = Field(alias="layers")
    num_heads: PositiveInt = Field(alias="attention_heads")
    num_positions: PositiveInt = Field(alias="max_position_embeddings")
    activation_function: str = "gelu"
    scale_embedding: bool = False


def read(stack: str, entries: dict[str, Any]) -> Architecture:
    own = {name.removeprefix(f"{stack}_"): value for name, value in entries.items() if name.startswith(stack) and value}
    config = Config.model_validate(entries | own)
    d_kv = config.d_model // config.num_heads
    return Architecture(
        family="marian",
        **config.model_dump(exclude={"activation_function", "scale_embedding"}),
        d_kv=d_kv,
        norm="layer_after",
        norm_epsilon=1e-5,
        activation=read_activation(config.activation_function),
        linear_bias=True,
        attention_scale=d_kv**-0.5,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1,
        positions="sinusoidal",
    )


def _attention(theirs: str, ours: str) -> dict[str, str]:
    projections = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}
    names = {f"{theirs}.{their_name}": f"{ours}.{name}" for their_name, name in projections.items()}
    return names | {f"{theirs}_layer_norm": f"around_{ours}.norm"}


def _names(stack: str, more_in_layers: dict[str, str]) -> dict[str, str]:
    layer = {
        **_attention("self_attn", "attention"),
        **more_in_layers,
        "fc1": "feed_forward.expand",
        "fc2": "feed_forward.output",
        "final_layer_norm": "around_feed_forward.norm",
    }
    return {
        "shared": "embedding.tokens",
        f"{stack}.embed_tokens": "embedding.tokens",
        f"{stack}.embed_positions": "embedding.positions",
        **in_layers(f"{stack}.layers", layer),
    }


MARIAN = Family(
    StackFormat(partial(read, "encoder"), ("shared.", "encoder."), _names("encoder", {}), "MarianMTModel"),
    StackFormat(
        partial(read, "decoder"),
        ("shared.", "decoder.", "lm_head.", "final_logits_bias"),
        _names("decoder", _attention("encoder_attn", "cross_attention")) | {"lm_head": "head"},
        "MarianMTModel",
        {"final_logits_bias": "head.bias"},
    ),
)
