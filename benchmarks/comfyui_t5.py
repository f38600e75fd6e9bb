"""Time ComfyUI's own T5 on the CPU, on an fp8 file, for a prompt of 27 tokens that is padded to 512.

Run it with ComfyUI's Python: `python benchmarks/comfyui_t5.py COMFYUI CHECKPOINT`. COMFYUI is a checkout. CHECKPOINT is
a folder with a T5 1.1's config.json and model.safetensors, such as the widened model's.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import safetensors.torch
import torch

PADDED_PROMPT = [*range(100, 126), 1, *[0] * 485]
SIZES = ("d_model", "d_kv", "d_ff", "num_heads", "num_layers", "vocab_size")


def save_as_fp8(checkpoint: Path, file: Path) -> None:
    """Write the weights as ComfyUI's t5xxl_fp8_e4m3fn.safetensors has them: every tensor in fp8, with no scales."""
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
    safetensors.torch.save_file({name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()}, file)


def load_t5(file: Path, config: dict[str, Any]) -> Any:
    """Load the file with ComfyUI's loader, as a T5-XXL of other sizes. Chroma's attends to its pads, as FLUX's does."""
    import comfy.cli_args

    comfy.cli_args.args.cpu = True  # the next import reads it
    import comfy.sd
    import comfy.utils

    weights = comfy.utils.load_torch_file(str(file))
    marker_key = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"  # ComfyUI recognizes T5-XXL by it
    weights.setdefault(marker_key, torch.empty(10240, 4096, device="meta"))
    options = {"t5xxl_model_config": {size: config[size] for size in SIZES}}
    clip = comfy.sd.load_text_encoder_state_dicts([weights], None, comfy.sd.CLIPType.CHROMA, options)
    clip.load_model()
    return clip.cond_stage_model.t5xxl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sys.path[0] = str(options.comfyui)

    seconds = []
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        file = Path(scratch, "t5_fp8_e4m3fn.safetensors")
        save_as_fp8(options.checkpoint, file)
        t5 = load_t5(file, json.loads((options.checkpoint / "config.json").read_text()))
        for _ in range(1 + options.rounds):
            start = time.perf_counter()
            t5.encode([PADDED_PROMPT])
            seconds.append(time.perf_counter() - start)
    dtype = t5.transformer.encoder.block[0].layer[0].SelfAttention.q.weight.dtype
    print(f"ComfyUI's T5, weights in {dtype}, {torch.get_num_threads()} threads: {median(seconds[1:]):.3g} s")


if __name__ == "__main__":
    main()
