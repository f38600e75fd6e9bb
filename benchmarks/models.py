"""The checkpoint that every contender loads, and t5serve's bundles of it."""

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import T5Config

from benchmarks import seeded, widened
from t5serve.bundle.cache import find_bundle
from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Precision
from t5serve.bundle.options import DEFAULT_MODEL, ExportOptions
from t5serve.settings import Cache

WIDENED = "widened"


def checkpoint_of(model: str) -> Path:
    """A folder, a model on the Hub, one of `seeded.SIZES`, or WIDENED."""
    if model == WIDENED:
        return _widened()
    if model in seeded.SIZES:
        return _two_seeded_layers(model)
    if Path(model).is_dir():
        return Path(model)
    disable_progress_bars()
    return Path(
        snapshot_download(
            model, allow_patterns=["*.json", "model*.safetensors", "*/model.safetensors", "spiece.model", "vocab.txt"]
        )
    )


def _widened() -> Path:
    folder = Cache().cache_dir / "seeded" / WIDENED
    if not (folder / "config.json").exists():
        widened.save_widened(checkpoint_of(widened.NARROW_MODEL), folder)
    return folder


def _two_seeded_layers(name: str) -> Path:
    """They take the time of two of the real model's layers. The tokenizer is T5's."""
    folder = Cache().cache_dir / "seeded" / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("spiece.model", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(checkpoint_of(DEFAULT_MODEL) / file, folder / file)
        config = T5Config(**seeded.SIZES[name], num_layers=2)
        seeded.save_weights(config, folder / "model.safetensors")
        config.save_pretrained(folder)
    return folder


def bundle_of(checkpoint: Path, precision: Precision = "fp32", *, decoder: bool = False) -> Bundle:
    source = ExportOptions(model=str(checkpoint), precision=precision, decoder=decoder)
    return find_bundle(source, Cache().cache_dir)
