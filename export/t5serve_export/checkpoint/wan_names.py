"""Translate the tensor names of Wan's own umT5 code to transformers'."""

import re

from t5serve_export.checkpoint.tensor_files import LazyTensor

MARKER = "blocks.0.attn.q.weight"

# Wan's names -> transformers'
OUTSIDE_LAYERS = {
    "token_embedding.weight": "shared.weight",
    "norm.weight": "encoder.final_layer_norm.weight",
}
IN_LAYERS = {
    "norm1": "0.layer_norm",
    "attn.q": "0.SelfAttention.q",
    "attn.k": "0.SelfAttention.k",
    "attn.v": "0.SelfAttention.v",
    "attn.o": "0.SelfAttention.o",
    "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
    "norm2": "1.layer_norm",
    "ffn.gate.0": "1.DenseReluDense.wi_0",
    "ffn.fc1": "1.DenseReluDense.wi_1",
    "ffn.fc2": "1.DenseReluDense.wo",
}
IN_A_LAYER = re.compile(r"blocks\.(?P<index>\d+)\.(?P<module>.+)\.(?P<tensor>\w+)")


def from_wan_names(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Rename the tensors if they have Wan's names."""
    if MARKER not in tensors:
        return tensors
    return {_transformers_name(name): tensor for name, tensor in tensors.items()}


def _transformers_name(name: str) -> str:
    match = IN_A_LAYER.fullmatch(name)
    if match is None:
        return OUTSIDE_LAYERS.get(name, name)
    # A module that is not in the table still lands in the encoder, where the export refuses it.
    module = IN_LAYERS.get(match["module"], match["module"])
    return f"encoder.block.{match['index']}.layer.{module}.{match['tensor']}"
