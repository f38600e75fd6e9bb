"""The memory that it takes to export and serve a model of real size: `python -m benchmarks.real_size`.

The checkpoints are seeded, in fp16. It needs Linux, 20 GB of disk and 12 GB of memory.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import safetensors.numpy
import torch
from numpy.typing import NDArray
from transformers import ByT5Tokenizer, T5Config, T5EncoderModel

from benchmarks.servers import t5serve

NUM_TOKENS = 512
SECONDS_BETWEEN_SAMPLES = 0.01


@dataclass(frozen=True)
class Size:
    config: Mapping[str, Any]
    single_file: bool
    precisions: tuple[str, ...]


PROT_T5_XL = {"vocab_size": 384, "d_model": 1024, "d_kv": 128, "d_ff": 16384, "num_heads": 32}
T5_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
SIZES = {
    "prot-t5-xl": Size(PROT_T5_XL, single_file=False, precisions=("bf16",)),
    "t5-xxl": Size(T5_XXL, single_file=True, precisions=("bf16", "int8")),
}


def save_checkpoint(size: Size, folder: Path) -> tuple[Path, int]:
    """Returns what to give as MODEL, and the number of parameters."""
    config = T5Config(**size.config, num_layers=24)
    with torch.device("meta"):
        model = T5EncoderModel(config)
    tensors = {}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        noise = _noise(parameter.numel(), _deviation(name, parameter.shape, config.d_kv))
        tensors[name] = noise[index : index + parameter.numel()].reshape(parameter.shape)
        if "layer_norm" in name:
            tensors[name] = 1 + tensors[name]

    ByT5Tokenizer().save_pretrained(folder)  # it needs no vocabulary file
    file = folder / ("t5xxl_fp16.safetensors" if size.single_file else "model.safetensors")
    safetensors.numpy.save_file(tensors, file)
    _noise.cache_clear()
    if size.single_file:
        return file, model.num_parameters()
    config.save_pretrained(folder)
    return folder, model.num_parameters()


def _deviation(name: str, shape: torch.Size, d_kv: int) -> float:
    """As T5 initializes its weights, but with norms and a bias table that matter."""
    if "layer_norm" in name:
        return 0.2
    if name == "shared.weight" or "relative_attention_bias" in name:
        return 1.0
    if name.endswith(".q.weight"):
        return float((shape[1] * d_kv) ** -0.5)
    return float(shape[1] ** -0.5)


@cache
def _noise(count: int, deviation: float) -> NDArray[np.float16]:
    """Tensors of one size are views of this at different offsets, so the checkpoint is never whole in memory."""
    values = np.random.default_rng(0).standard_normal(count + 1000, dtype=np.float32)
    return (values * deviation).astype(np.float16)


def measure_export(model: Path, precision: str, bundle: Path) -> tuple[float, float]:
    """The peak in gigabytes, over the command and its exporter, and the seconds taken."""
    command = [sys.executable, "-m", "t5serve", "export", str(model), "--precision", precision, "--output", str(bundle)]
    start = time.perf_counter()
    peak = 0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(map(_unmapped_bytes, [process, *process.children()])))
            time.sleep(SECONDS_BETWEEN_SAMPLES)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e9, time.perf_counter() - start


def _unmapped_bytes(process: psutil.Process) -> int:
    """The pages of mapped files are left out: the kernel takes them back when memory is short."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def measure_serving(bundle: Path) -> float:
    """The server's peak in gigabytes, mapped files included, from its start through one request."""
    server = t5serve("t5serve", bundle, "cpu")
    with server.running():
        body = {"input_ids": [3 + index % 256 for index in range(NUM_TOKENS)]}
        headers = {"Accept": "application/x-safetensors"}
        httpx.post(f"http://127.0.0.1:{server.port}/encode", json=body, headers=headers, timeout=900).raise_for_status()
        _, peak_megabytes = server.memory()
    return peak_megabytes / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, action="append", help="Default: all.")
    parser.add_argument("--scratch", type=Path, help="A folder on a disk, for the files.")
    options = parser.parse_args()

    print(f"| Sizes of | Parameters | Precision | Export's peak | Export's time | Serving {NUM_TOKENS} tokens |")
    print("|---|---|---|---|---|---|")
    for name in options.size or SIZES:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            model, num_parameters = save_checkpoint(SIZES[name], Path(scratch, name))
            bundle = Path(scratch, "bundle")
            for precision in SIZES[name].precisions:
                export_peak, seconds = measure_export(model, precision, bundle)
                serving_peak = measure_serving(bundle)
                shutil.rmtree(bundle)
                figures = f"{export_peak:.2f} GB | {seconds:.0f} s | {serving_peak:.2f} GB"
                print(f"| {name} | {num_parameters / 1e9:.1f} billion | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
