"""BERT, and MPNet: BERT's blocks with T5's buckets added."""

from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from t5serve.bundle.manifest import Architecture
from t5serve_export.checkpoint.families.family import Family, StackFormat, in_layers, read_activation


class Config(BaseModel):
    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    type_vocab_size: PositiveInt = 2
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


def read(entries: dict[str, Any]) -> Architecture:
    config = Config.model_validate(entries)
    d_kv, mpnet = config.hidden_size // config.num_attention_heads, config.model_type == "mpnet"
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        d_model=config.hidden_size,
        d_kv=d_kv,
        d_ff=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        norm="layer_after",
        norm_epsilon=config.layer_norm_eps,
        activation=read_activation(config.hidden_act),
        linear_bias=True,
        attention_scale=d_kv**-0.5,
        embedding_norm=True,
        positions="learned",
        num_positions=config.max_position_embeddings,
        num_segments=0 if mpnet else config.type_vocab_size,
        # MPNet fixes these in its code, not in its config.
        pad_position=1 if mpnet else None,
        num_buckets=32 if mpnet else 0,
        max_distance=128 if mpnet else 0,
    )


def _family(reference: str, attention: dict[str, str], others: dict[str, str]) -> Family:
    layer = {
        **attention,
        "intermediate.dense": "feed_forward.expand",
        "output.dense": "feed_forward.output",
        "output.LayerNorm": "around_feed_forward.norm",
    }
    names = {
        "embeddings.word_embeddings": "embedding.tokens",
        "embeddings.position_embeddings": "embedding.positions",
        "embeddings.LayerNorm": "embedding.norm",
        **in_layers("encoder.layer", layer),
        **others,
    }
    return Family(StackFormat(read, ("embeddings.", "encoder."), names, reference, {"embeddings.position_ids": None}))


BERT = _family(
    "BertModel",
    {
        **{f"attention.self.{name}": f"attention.{name}" for name in ("query", "key", "value")},
        "attention.output.dense": "attention.output",
        "attention.output.LayerNorm": "around_attention.norm",
    },
    {"embeddings.token_type_embeddings": "embedding.segments"},
)
MPNET = _family(
    "MPNetModel",
    {
        **{f"attention.attn.{name[0]}": f"attention.{name}" for name in ("query", "key", "value", "output")},
        "attention.LayerNorm": "around_attention.norm",
    },
    {"encoder.relative_attention_bias": "biases.0"},
)
