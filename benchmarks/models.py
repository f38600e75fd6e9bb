"""The checkpoint that every contender loads, and t5serve's bundles of it."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from t5serve.bundle.cache import find_bundle
from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Precision
from t5serve.bundle.source import Source
from t5serve.settings import Cache


def checkpoint_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    disable_progress_bars()
    return Path(
        snapshot_download(
            model, allow_patterns=["*.json", "model*.safetensors", "*/model.safetensors", "spiece.model", "vocab.txt"]
        )
    )


def bundle_of(checkpoint: Path, precision: Precision = "fp32", *, decoder: bool = False) -> Bundle:
    source = Source(model=str(checkpoint), precision=precision, decoder=decoder)
    return find_bundle(source, Cache().cache_dir)
