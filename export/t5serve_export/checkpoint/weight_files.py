"""Choose among a checkpoint's files of weights: whole or in shards, plain or a variant such as fp16."""

import re
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.repository import Repository

# In order of preference. An index lists shards.
PREFERRED = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
]
# What `save_pretrained` writes, with or without a variant.
SAVED_NAME = re.compile(
    r"(model|pytorch_model)(\.\w+)?\.(safetensors|bin)"
    r"|(model\.safetensors|pytorch_model\.bin)\.index(\.\w+)?\.json"
)
SINGLE_FILE_SUFFIXES = (".safetensors", ".gguf", ".pth", ".pt", ".ckpt", ".bin")


class _Index(BaseModel):
    weight_map: dict[str, str]  # a tensor's name -> its shard


def saved_weights(repository: Repository, subfolder: Path) -> list[str]:
    return list(filter(SAVED_NAME.fullmatch, repository.file_names(subfolder)))


def choose_weights(repository: Repository, subfolder: Path) -> str:
    """The file to read when the user names none."""
    names = saved_weights(repository, subfolder)
    for name in PREFERRED:
        if name in names:
            return name
    if len(names) == 1:
        progress.note(f"The only weights are the variant {names[0]}.")
        return names[0]
    if names:
        raise SetupError(f"{repository.name} has several variants. Pick one with --filename: {', '.join(names)}.")
    raise repository.not_found(f"weights that transformers saved. {suggest_filename(repository, subfolder)}".strip())


def suggest_filename(repository: Repository, subfolder: Path) -> str:
    """A sentence for an error message, if there are files that could be exported alone."""
    names = [name for name in repository.file_names(subfolder) if name.endswith(SINGLE_FILE_SUFFIXES)]
    if not names:
        return ""
    example = next((name for name in names if "t5" in name.lower()), names[0])
    return f"To read a single file, such as {example}, name it with --filename."


def fetch_weights(repository: Repository, path: Path, is_needed: Callable[[str], bool]) -> list[Path]:
    """Download the file of weights or, for an index, the shards that hold a needed tensor."""
    if path.suffix != ".json":
        return [repository.fetch(path)]
    shards = set()
    for tensor_name, shard in repository.read(path, _Index).weight_map.items():
        if is_needed(tensor_name):
            shards.add(shard)
    return [repository.fetch(path.parent / shard) for shard in sorted(shards)]
