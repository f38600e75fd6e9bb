"""Read a GGUF file: its quantized tensors and, if llama.cpp wrote it, a tokenizer and some of the config."""

import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from t5serve.errors import SetupError
from t5serve_export.checkpoint.gguf_metadata import field, sentencepiece_model
from t5serve_export.checkpoint.tensor_files import LazyTensor, read_error

# llama.cpp's names -> transformers'
OUTSIDE_LAYERS = {
    "token_embd.weight": "shared.weight",
    "enc.output_norm.weight": "encoder.final_layer_norm.weight",
    "dec.output_norm.weight": "decoder.final_layer_norm.weight",
    "output.weight": "lm_head.weight",
}
IN_LAYERS = {
    "attn_norm": "0.layer_norm",
    "attn_q": "0.SelfAttention.q",
    "attn_k": "0.SelfAttention.k",
    "attn_v": "0.SelfAttention.v",
    "attn_o": "0.SelfAttention.o",
    "attn_rel_b": "0.SelfAttention.relative_attention_bias",
    "cross_attn_norm": "1.layer_norm",
    "cross_attn_q": "1.EncDecAttention.q",
    "cross_attn_k": "1.EncDecAttention.k",
    "cross_attn_v": "1.EncDecAttention.v",
    "cross_attn_o": "1.EncDecAttention.o",
    "cross_attn_rel_b": "1.EncDecAttention.relative_attention_bias",
    "ffn_norm": "{last}.layer_norm",
    "ffn_gate": "{last}.DenseReluDense.wi_0",
    "ffn_up": "{last}.DenseReluDense.{up}",
    "ffn_down": "{last}.DenseReluDense.wo",
}
STACKS = {"enc": ("encoder", 1), "dec": ("decoder", 2)}  # with the index of a layer's last block
CONFIG_ENTRIES = {
    "{architecture}.attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "{architecture}.decoder_start_token_id": "decoder_start_token_id",
    "tokenizer.ggml.eos_token_id": "eos_token_id",
}
HALF_TYPES = {gguf.GGMLQuantizationType.F16: torch.float16, gguf.GGMLQuantizationType.BF16: torch.bfloat16}


class GgufFile(NamedTuple):
    tensors: dict[str, LazyTensor]
    sentencepiece_model: bytes | None
    config: dict[str, Any]  # the entries of config.json that the metadata has


def open_gguf_file(path: Path) -> GgufFile:
    """Open a file of any `general.architecture`. stable-diffusion.cpp writes none, and other converters their own."""
    try:
        reader = gguf.GGUFReader(path)
    except Exception as error:
        raise read_error(path, error) from None
    if field(reader, "split.count", 1) > 1:
        raise SetupError(f"{path} is one part of a split file. Join the parts with llama-gguf-split --merge.")

    gated = any(".ffn_gate." in tensor.name for tensor in reader.tensors)
    tensors = {}
    for tensor in reader.tensors:
        _check_type(path, tensor)
        shape = tuple(reversed(tensor.shape.tolist()))  # GGUF lists the innermost dimension first
        tensors[_transformers_name(tensor.name, gated)] = LazyTensor(shape, partial(_dequantize, tensor))

    architecture = field(reader, "general.architecture")
    config = {}
    for key, entry in CONFIG_ENTRIES.items():
        value = field(reader, key.format(architecture=architecture))
        if value is not None:
            config[entry] = value
    return GgufFile(tensors, sentencepiece_model(reader), config)


def _transformers_name(name: str, gated: bool) -> str:
    """Translate one of llama.cpp's names. Other converters keep the names of the file that they convert."""
    match = re.fullmatch(r"(?P<stack>enc|dec)\.blk\.(?P<index>\d+)\.(?P<module>\w+)\.(?P<tensor>\w+)", name)
    if match is None:
        return OUTSIDE_LAYERS.get(name, name)
    stack, last_block = STACKS[match["stack"]]
    # A module that is not in the table still lands in the stack, where the export refuses it.
    module = IN_LAYERS.get(match["module"], match["module"]).format(last=last_block, up="wi_1" if gated else "wi")
    return f"{stack}.block.{match['index']}.layer.{module}.{match['tensor']}"


def _check_type(path: Path, tensor: gguf.ReaderTensor) -> None:
    _, bytes_per_block = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    try:
        gguf.dequantize(np.zeros(bytes_per_block, np.uint8), tensor.tensor_type)
    except NotImplementedError:
        kind = tensor.tensor_type.name
        raise SetupError(f"{path} has tensors in {kind}, which the gguf package cannot read.") from None


def _dequantize(tensor: gguf.ReaderTensor) -> Tensor:
    if tensor.tensor_type in HALF_TYPES:
        return torch.from_numpy(np.array(tensor.data)).view(HALF_TYPES[tensor.tensor_type])
    values = gguf.dequantize(tensor.data, tensor.tensor_type)
    return torch.from_numpy(np.require(values, requirements=["WRITEABLE", "ENSUREARRAY"]))
