"""Marian: the original Transformer, with sinusoidal positions."""

from functools import partial
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from t5serve.bundle.manifest import Architecture
from t5serve_export.checkpoint.families.family import TIED_TOKEN_TABLES, Family, StackFormat, in_layers, read_activation


class Config(BaseModel):
    """The entries of config.json for one stack, without their prefix `encoder_` or `decoder_`."""

    vocab_size: PositiveInt
    d_model: PositiveInt
    d_ff: PositiveInt = Field(alias="ffn_dim")
    num_layers: PositiveInt = Field(alias="layers")
    num_heads: PositiveInt = Field(alias="attention_heads")
    num_positions: PositiveInt = Field(alias="max_position_embeddings")
    activation_function: str = "gelu"
    scale_embedding: bool = False


def read(stack: str, entries: dict[str, Any]) -> Architecture:
    own = {}
    for name, value in entries.items():
        if name.startswith(f"{stack}_") and value:
            own[name.removeprefix(f"{stack}_")] = value
    config = Config.model_validate(entries | own)
    d_kv = config.d_model // config.num_heads
    return Architecture(
        family="marian",
        vocab_size=config.vocab_size,
        d_model=config.d_model,
        d_kv=d_kv,
        d_ff=config.d_ff,
        num_layers=config.num_layers,
        num_heads=config.num_heads,
        norm="layer_after",
        norm_epsilon=1e-5,
        activation=read_activation(config.activation_function),
        linear_bias=True,
        attention_scale=d_kv**-0.5,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1,
        positions="sinusoidal",
        num_positions=config.num_positions,
    )


def _attention_names(theirs: str, ours: str) -> dict[str, str]:
    return {
        f"{theirs}.q_proj": f"{ours}.query",
        f"{theirs}.k_proj": f"{ours}.key",
        f"{theirs}.v_proj": f"{ours}.value",
        f"{theirs}.out_proj": f"{ours}.output",
        f"{theirs}_layer_norm": f"around_{ours}.norm",
    }


ENCODER_LAYER = {
    **_attention_names("self_attn", "attention"),
    "fc1": "feed_forward.expand",
    "fc2": "feed_forward.output",
    "final_layer_norm": "around_feed_forward.norm",
}
DECODER_LAYER = ENCODER_LAYER | _attention_names("encoder_attn", "cross_attention")


def _stack_names(stack: str, layer: dict[str, str]) -> dict[str, str]:
    return {
        f"{stack}.embed_tokens": "embedding.tokens",
        f"{stack}.embed_positions": "embedding.positions",
        **in_layers(f"{stack}.layers", layer),
    }


MARIAN = Family(
    encoder=StackFormat(
        read=partial(read, "encoder"),
        reference="MarianMTModel",
        scope=("encoder.",),
        module_names=_stack_names("encoder", ENCODER_LAYER),
    ),
    decoder=StackFormat(
        read=partial(read, "decoder"),
        reference="MarianMTModel",
        scope=("decoder.", "lm_head.", "final_logits_bias"),
        module_names=_stack_names("decoder", DECODER_LAYER) | {"lm_head": "head"},
        tensor_names={"final_logits_bias": "head.bias"},
    ),
    tied_names=TIED_TOKEN_TABLES,
)
