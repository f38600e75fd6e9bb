"""Find the files of a checkpoint that an export needs. Imports no torch, so it fails fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from t5serve.bundle.manifest import Architecture, Decoding
from t5serve.bundle.source import Source
from t5serve.errors import SetupError
from t5serve_export.checkpoint.families import find_family
from t5serve_export.checkpoint.families.family import Family
from t5serve_export.checkpoint.repository import Repository, invalid
from t5serve_export.checkpoint.sentence_modules import SentenceFiles, read_sentence_modules

VOCABULARIES = ["tokenizer.json", "spiece.model", "vocab.json", "vocab.txt"]
TOKENIZER_FILES = [
    *VOCABULARIES,
    *["config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"],
    *["source.spm", "target.spm", "target_vocab.json"],
]
# In order of preference: a single file, or an index that lists shards.
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    weight_files: list[Path]
    family: Family
    architecture: Architecture
    decoding: Decoding | None  # only if the decoder is to be exported
    sentence: SentenceFiles | None
    revision: str | None


class _Index(BaseModel):
    weight_map: dict[str, str]


class _Generation(BaseModel):
    pad_token_id: int = 0
    eos_token_id: int | list[int] = 1
    decoder_start_token_id: int | None = None
    bad_words_ids: list[list[int]] | None = None


def fetch_checkpoint(source: Source) -> Checkpoint:
    repository = Repository(source.model, source.revision)
    subfolder = Path(source.subfolder or "")
    sentence = read_sentence_modules(repository, subfolder)
    subfolder = sentence.transformer if sentence else subfolder
    if not repository.has(path := subfolder / "config.json"):
        raise SetupError(
            f"{source.model} has no {path}, so it is neither a checkpoint nor a bundle. "
            "If the encoder is in a subfolder, name it with --subfolder."
        )
    config = repository.read(path, dict[str, Any])
    family = find_family(config)
    try:  # before any weights are downloaded
        architecture = family.encoder.read(config)
        decoding = _read_decoding(repository, subfolder, family, config) if source.decoder else None
    except ValidationError as error:
        raise invalid(path, error) from None
    return Checkpoint(
        folder=repository.fetch(path).parent,
        tokenizer_folder=_fetch_tokenizer(repository, subfolder, source.tokenizer),
        weight_files=_fetch_weights(repository, subfolder, family, source.decoder),
        family=family,
        architecture=architecture,
        decoding=decoding,
        sentence=sentence,
        revision=repository.commit,
    )


def _read_decoding(repository: Repository, subfolder: Path, family: Family, config: dict[str, Any]) -> Decoding:
    if family.decoder is None:
        raise SetupError(f"A {config['model_type']} model has no decoder. Leave out --decoder.")
    overrides = repository.read(subfolder / "generation_config.json", dict[str, Any], optional=True)
    ids = _Generation.model_validate(config | overrides)
    return Decoding(
        architecture=family.decoder.read(config),
        start_id=ids.pad_token_id if ids.decoder_start_token_id is None else ids.decoder_start_token_id,
        end_ids=ids.eos_token_id if isinstance(ids.eos_token_id, list) else [ids.eos_token_id],
        banned_ids=[word[0] for word in ids.bad_words_ids or [] if len(word) == 1],
    )


def _fetch_tokenizer(repository: Repository, subfolder: Path, tokenizer: str | None) -> Path:
    paired = Path(subfolder.as_posix().replace("text_encoder", "tokenizer"))  # diffusers' layout
    if tokenizer is None:
        subfolder = paired if repository.has(paired) else subfolder
    elif repository.has(Path(tokenizer)):
        subfolder = Path(tokenizer)
    else:
        repository, subfolder = Repository(tokenizer), Path()
    files = [repository.fetch(subfolder / name) for name in TOKENIZER_FILES if repository.has(subfolder / name)]
    # Without a vocabulary transformers makes up an empty one, and reads every word as <unk>. ByT5 needs none.
    if not any(file.name in VOCABULARIES or b'"ByT5Tokenizer"' in file.read_bytes() for file in files):
        raise SetupError(
            f"{Path(repository.name) / subfolder} has none of {', '.join(VOCABULARIES)}. "
            "Name a tokenizer with --tokenizer."
        )
    return files[0].parent


def _fetch_weights(repository: Repository, subfolder: Path, family: Family, decoder: bool) -> list[Path]:
    name = next((name for name in WEIGHT_FILES if repository.has(subfolder / name)), None)
    if name is None:
        raise SetupError(f"{repository.name} has no weights: none of {', '.join(WEIGHT_FILES)}.")
    if not name.endswith(".json"):
        return [repository.fetch(subfolder / name)]

    def needed(tensor: str) -> bool:
        is_table = family.decoder and (family.decoder.our_name(tensor) or "").startswith("biases.")  # for /bias
        return bool(decoder or family.encoder.owns(tensor) or is_table)

    shards = repository.read(subfolder / name, _Index).weight_map
    return [repository.fetch(subfolder / shard) for shard in sorted({shards[t] for t in shards if needed(t)})]
