"""The checkpoints that we can read. A family is a reader for its config and a table of its weights' names."""

import re
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from t5serve.errors import SetupError
from t5serve.runtime.manifest import Activation, Architecture

FAMILIES = ("t5",)

# transformers' name -> ours, less ".weight". {} is a layer's index.
WEIGHT_NAMES = {
    "shared": "embedding",
    "encoder.embed_tokens": "embedding",
    "encoder.block.{}.layer.0.layer_norm": "layers.{}.attention_norm",
    "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias": "biases.{}",
    "encoder.block.{}.layer.0.SelfAttention.q": "layers.{}.attention.query",
    "encoder.block.{}.layer.0.SelfAttention.k": "layers.{}.attention.key",
    "encoder.block.{}.layer.0.SelfAttention.v": "layers.{}.attention.value",
    "encoder.block.{}.layer.0.SelfAttention.o": "layers.{}.attention.output",
    "encoder.block.{}.layer.1.layer_norm": "layers.{}.feed_forward_norm",
    "encoder.block.{}.layer.1.DenseReluDense.wi": "layers.{}.feed_forward.expand",
    "encoder.block.{}.layer.1.DenseReluDense.wi_0": "layers.{}.feed_forward.expand",
    "encoder.block.{}.layer.1.DenseReluDense.wi_1": "layers.{}.feed_forward.gated",
    "encoder.block.{}.layer.1.DenseReluDense.wo": "layers.{}.feed_forward.output",
    "encoder.final_layer_norm": "final_norm",
}
DECODER_TABLE = "decoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class T5Config(BaseModel):
    """The entries of config.json that shape the encoder. Early checkpoints leave out those with a default."""

    vocab_size: PositiveInt
    d_model: PositiveInt
    d_kv: PositiveInt
    d_ff: PositiveInt
    num_layers: PositiveInt
    num_heads: PositiveInt
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128


def read_architecture(entries: dict[str, Any]) -> Architecture:
    family = entries.get("model_type")
    if family not in FAMILIES:
        raise SetupError(
            f"The architecture {family!r} (model_type in config.json) is not supported. "
            f"t5serve exports: {', '.join(FAMILIES)}."
        )
    try:
        config = T5Config.model_validate(entries)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"config.json is not valid: {first['loc'][0]}: {first['msg']}.") from None

    # For historical reasons "gated-gelu" means the tanh approximation, and plain "gelu" the exact function.
    kind = config.feed_forward_proj
    activation = config.dense_act_fn or ("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    if activation not in ACTIVATIONS:
        raise SetupError(f"The activation {activation!r} is not supported. Known: {', '.join(ACTIVATIONS)}.")
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        d_model=config.d_model,
        d_kv=config.d_kv,
        d_ff=config.d_ff,
        num_layers=config.num_layers,
        num_heads=config.num_heads,
        norm_epsilon=config.layer_norm_epsilon,
        activation=ACTIVATIONS[activation],
        gated=kind.startswith("gated-"),
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bias_per_layer=False,
    )


def is_encoder_weight(name: str) -> bool:
    return name.startswith(("encoder.", "shared."))


def our_name(name: str) -> str | None:
    """Our encoder's name for a checkpoint's tensor, if it has one."""
    pattern = re.sub(r"(?<=block\.)\d+", "{}", name.removesuffix(".weight"))
    if pattern not in WEIGHT_NAMES:
        return None
    return WEIGHT_NAMES[pattern].format(*re.findall(r"block\.(\d+)", name)) + ".weight"
