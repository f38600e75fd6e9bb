"""A checkpoint that has a trained model's activations at about T5-XXL's width.

It is six layers of flan-t5-base, with every channel and head repeated five times: 3,840 by 10,240, where T5-XXL is
4,096 by 10,240. Seeded weights would not do, since how cheap the pads are depends on what a model has learned.
"""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoTokenizer, T5Config, T5EncoderModel

NARROW_MODEL = "google/flan-t5-base"
NUM_LAYERS = 6
COPIES = 5


def save_widened(narrow_checkpoint: Path, folder: Path) -> None:
    narrow = T5EncoderModel.from_pretrained(narrow_checkpoint, num_layers=NUM_LAYERS)
    tensors = {name: _widen(name, tensor.detach()) for name, tensor in narrow.named_parameters()}
    AutoTokenizer.from_pretrained(narrow_checkpoint).save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    sizes = {size: COPIES * getattr(narrow.config, size) for size in ("d_model", "d_ff", "num_heads")}
    config = T5Config.from_dict(sizes | {"num_layers": NUM_LAYERS, "feed_forward_proj": "gated-gelu"})
    config.save_pretrained(folder)


def _widen(name: str, tensor: Tensor) -> Tensor:
    """Repeat a tensor so that each activation becomes the narrow model's, five times over."""
    if "layer_norm" in name:
        return tensor.to(torch.bfloat16).repeat(COPIES)
    if name == "shared.weight" or "relative_attention_bias" in name:
        return tensor.to(torch.bfloat16).repeat(1, COPIES)
    return (tensor / COPIES).to(torch.bfloat16).repeat(COPIES, COPIES)  # it sums over five copies of its input
