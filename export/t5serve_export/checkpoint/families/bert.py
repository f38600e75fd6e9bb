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


def read(entries: dict[str, Any]) -> Architecture:
    config = Config.model_validate(entries)
    d_kv = config.hidden_size // config.num_attention_heads
    bert = Architecture(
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
        num_segments=config.type_vocab_size,
    )
    if config.model_type == "bert":
        return bert
    # MPNet fixes these in its code, not in its config.
    return bert.model_copy(update={"num_segments": 0, "pad_position": 1, "num_buckets": 32, "max_distance": 128})


EMBEDDINGS = {
    "embeddings.word_embeddings": "embedding.tokens",
    "embeddings.position_embeddings": "embedding.positions",
    "embeddings.LayerNorm": "embedding.norm",
}
FEED_FORWARD = {
    "intermediate.dense": "feed_forward.expand",
    "output.dense": "feed_forward.output",
    "output.LayerNorm": "around_feed_forward.norm",
}
BERT_ATTENTION = {
    "attention.self.query": "attention.query",
    "attention.self.key": "attention.key",
    "attention.self.value": "attention.value",
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "around_attention.norm",
}
MPNET_ATTENTION = {
    "attention.attn.q": "attention.query",
    "attention.attn.k": "attention.key",
    "attention.attn.v": "attention.value",
    "attention.attn.o": "attention.output",
    "attention.LayerNorm": "around_attention.norm",
}


def _family(reference: str, attention: dict[str, str], others: dict[str, str]) -> Family:
    encoder = StackFormat(
        read=read,
        reference=reference,
        scope=("embeddings.", "encoder."),
        module_names=EMBEDDINGS | in_layers("encoder.layer", attention | FEED_FORWARD) | others,
        unused=("embeddings.position_ids",),
    )
    return Family(encoder)


BERT = _family("BertModel", BERT_ATTENTION, {"embeddings.token_type_embeddings": "embedding.segments"})
MPNET = _family("MPNetModel", MPNET_ATTENTION, {"encoder.relative_attention_bias": "biases.0"})
