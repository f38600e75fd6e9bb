"""Open a bundle: the self-contained folder that an export writes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from t5serve.bundle.manifest import Manifest
from t5serve.errors import SetupError

FORMAT_VERSION = 1

MANIFEST = "t5serve.json"
GRAPH = "encoder.onnx"
WEIGHTS = "encoder.weights"
TOKENIZER = "tokenizer.json"
BIAS = "bias.safetensors"
MODULES = "modules.safetensors"
DECODER_GRAPH = "decoder.onnx"
DECODER_WEIGHTS = "decoder.weights"
TARGET_TOKENIZER = "target_tokenizer.json"
FILES = (MANIFEST, GRAPH, WEIGHTS, TOKENIZER, BIAS, MODULES, DECODER_GRAPH, DECODER_WEIGHTS, TARGET_TOKENIZER)


class _Versioned(BaseModel):
    format_version: int


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the manifest and check every file against it: damaged weights would load, and be wrong."""
        manifest = _read_manifest(folder)
        for name, expected in manifest.checksums.items():
            if not (folder / name).is_file():
                raise _damaged(folder, f"{name} is missing")
            if checksum(folder / name) != expected:
                raise _damaged(folder, f"{name} does not match its checksum")
        return cls(folder, manifest)


def is_bundle(folder: Path) -> bool:
    """Whether the folder holds a bundle, whole or not."""
    return (folder / MANIFEST).exists() or (folder / WEIGHTS).exists()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_bytes()
        version = _Versioned.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise SetupError(
                f"The bundle in {folder} has format version {version}, and this t5serve reads up to "
                f"{FORMAT_VERSION}. Upgrade t5serve, or export the model again."
            )
        return Manifest.model_validate_json(text)
    except FileNotFoundError:
        raise _damaged(folder, f"{MANIFEST} is missing") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise _damaged(folder, f"{MANIFEST} is not valid ({where}{first['msg']})") from None


def _damaged(folder: Path, cause: str) -> SetupError:
    return SetupError(f"The bundle in {folder} is damaged: {cause}. Delete it and export the model again.")
