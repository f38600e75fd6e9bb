"""Find a checkpoint's files, in a folder or on the Hugging Face Hub. Imports no torch, so it fails fast."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from t5serve.errors import SetupError
from t5serve.runtime.manifest import Architecture
from t5serve.source import Source
from t5serve_export.families import read_architecture

TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
]
# In order of preference: a single file, or an index that lists shards.
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    weight_files: list[Path]
    architecture: Architecture
    revision: str | None


class Repository:
    """A folder, or one commit on the Hub whose files are downloaded as they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.commit: str | None = None
        if Path(name).is_dir():
            return
        try:
            info = HfApi().model_info(name, revision=revision)
        except RevisionNotFoundError:
            raise SetupError(f"{name} has no revision {revision!r} on the Hugging Face Hub.") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise SetupError(
                f"{name!r} is neither a folder nor a model on the Hugging Face Hub. "
                "Check the spelling; for a private model, set HF_TOKEN."
            ) from None
        except Exception as error:
            raise SetupError(
                f"{name!r} is not a folder, and the Hugging Face Hub did not give it: {_first_line(error)}"
            ) from None
        self.commit = info.sha
        self._files = [Path(file.rfilename) for file in info.siblings or []]

    def has(self, path: Path) -> bool:
        """Whether there is such a file or subfolder."""
        if self.commit is None:
            return (self.name / path).exists()
        return any(file.is_relative_to(path) for file in self._files)

    def fetch(self, subfolder: Path, names: list[str]) -> Path:
        """The local folder that holds those of the named files that exist."""
        if self.commit is None:
            return self.name / subfolder
        patterns = [(subfolder / name).as_posix() for name in names]
        try:
            return snapshot_download(self.name, revision=self.commit, allow_patterns=patterns) / subfolder
        except Exception as error:
            raise SetupError(f"Could not download {self.name}: {_first_line(error)}") from None


def fetch_checkpoint(source: Source) -> Checkpoint:
    repository = Repository(source.model, source.revision)
    subfolder = Path(source.subfolder or "")
    if not repository.has(subfolder / "config.json"):
        raise SetupError(
            f"{source.model} has no {subfolder / 'config.json'}, so it is neither a checkpoint nor a bundle. "
            "If the encoder is in a subfolder, name it with --subfolder."
        )
    folder = repository.fetch(subfolder, ["config.json"])
    architecture = read_architecture(_read_json(folder / "config.json"))  # before any weights are downloaded
    if repository.has(subfolder / "modules.json"):
        raise SetupError(
            f"{source.model} has sentence-transformers modules (modules.json), which t5serve cannot apply. "
            "To serve the bare encoder, export a copy of the folder without that file."
        )
    return Checkpoint(
        folder=folder,
        tokenizer_folder=_fetch_tokenizer(repository, subfolder, source.tokenizer),
        weight_files=_fetch_weights(repository, subfolder),
        architecture=architecture,
        revision=repository.commit,
    )


def _fetch_tokenizer(repository: Repository, subfolder: Path, tokenizer: str | None) -> Path:
    if tokenizer is not None and repository.has(Path(tokenizer)):
        subfolder = Path(tokenizer)
    elif tokenizer is not None:
        repository, subfolder = Repository(tokenizer), Path()
    # Without a vocabulary transformers makes up an empty one, and reads every word as <unk>.
    if not any(repository.has(subfolder / name) for name in ("tokenizer.json", "spiece.model", "vocab.json")):
        raise SetupError(
            f"{Path(repository.name) / subfolder} has no tokenizer.json, spiece.model or vocab.json. "
            "Name a tokenizer with --tokenizer."
        )
    return repository.fetch(subfolder, TOKENIZER_FILES)


def _fetch_weights(repository: Repository, subfolder: Path) -> list[Path]:
    name = next((name for name in WEIGHT_FILES if repository.has(subfolder / name)), None)
    if name is None:
        raise SetupError(f"{repository.name} has no weights: none of {', '.join(WEIGHT_FILES)}.")
    folder = repository.fetch(subfolder, [name])
    if not name.endswith(".json"):
        return [folder / name]
    shards = sorted(set(_read_json(folder / name)["weight_map"].values()))
    repository.fetch(subfolder, shards)
    return [folder / shard for shard in shards]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path} is not a JSON object: {error}.") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
