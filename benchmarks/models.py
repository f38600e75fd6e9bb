"""The checkpoint that every contender loads, and t5serve's bundles of it."""

from pathlib import Path

from huggingface_hub import snapshot_download

from t5serve.runtime.bundle import Bundle
from t5serve.runtime.manifest import Precision
from t5serve.settings import Cache
from t5serve.source import Source
from t5serve.store import find_bundle


def checkpoint_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "spiece.model"]))


def bundle_of(checkpoint: Path, precision: Precision) -> Bundle:
    source = Source(model=str(checkpoint), precision=precision)
    return find_bundle(source, Cache().cache_dir)
