"""The name of a bundle's folder in the cache: `STEM.FORMAT.REVISION`.

The stem is the model and a hash of its files and options. It needs no network, so a cached model starts offline. It
must stay the same from release to release, or a release would not find the bundles of the ones before it.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from t5serve.bundle.folder import checksum, is_bundle
from t5serve.bundle.manifest import FORMAT_VERSION
from t5serve.bundle.source import Source

# Raise this when the exporter reads some checkpoint differently, so that cached bundles are made again.
EXPORTER_REVISION = 4
# This one began to apply the config.json beside a single file. It reads all other checkpoints as before.
SINGLE_FILE_REVISION = 5

CHECKPOINT_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".spm", ".txt"}
# A checkpoint's files other than its weights.
SETTINGS_FILE = re.compile(r".*(config|token|vocab|merges|modules).*\.(json|txt)|.*\.(model|spm)")


def cache_key(source: Source) -> str:
    # Without the defaults, so that an option added later leaves the keys as they are.
    options = source.model_dump(exclude={"model"}, exclude_defaults=True)
    identity = json.dumps([1, source.name, options, _local_checksums(source)], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    readable = re.sub(r"[^\w-]+", "--", source.name)[-80:]
    return f"{readable}-{digest}.{FORMAT_VERSION}.{_revision_for(source)}"


def _revision_for(source: Source) -> int:
    """The latest correction of the exporter that may bear on this checkpoint."""
    model = Path(source.model)
    if model.is_file():
        may_have_config = model.with_name("config.json").exists()
    else:
        may_have_config = (source.filename or "").endswith(".gguf")  # with any other --filename it was applied
    return max(EXPORTER_REVISION, SINGLE_FILE_REVISION if may_have_config else 0)


def earlier_bundle(folder: Path) -> Path | None:
    """The bundle with the same stem that the latest exporter wrote, in the latest format."""
    stem, _, latest_revision = folder.name.split(".")
    names = [stem]  # the first release's
    for revision in range(int(latest_revision) + 1):
        for format_version in range(1, FORMAT_VERSION + 1):
            names.append(f"{stem}.{format_version}.{revision}")
    for name in reversed(names):
        if is_bundle(folder.with_name(name)):
            return folder.with_name(name)
    return None


def migrated_folder(folder: Path) -> Path:
    """Where a cached bundle lies in today's format. Its revision stays, since a migration corrects nothing."""
    stem, *versions = folder.name.split(".")
    revision = versions[1] if versions else 0
    return folder.with_name(f"{stem}.{FORMAT_VERSION}.{revision}")


def _local_checksums(source: Source) -> list[dict[str, str]]:
    """Of the files on this machine that the export may read, folder by folder."""
    model = Path(source.model)
    folder = model / (source.subfolder or "")
    weights = None
    if model.is_file():
        folder, weights = model.parent, model
    elif source.filename is not None:
        weights = folder / source.filename
        folder = weights.parent

    # Beside its own files, a checkpoint has sentence-transformers' modules or diffusers' tokenizers.
    others = [*sorted(folder.glob("[0-9]*_*")), *sorted(model.glob("tokenizer*"))]
    if source.tokenizer is not None:
        others += [model / source.tokenizer, Path(source.tokenizer)]
        if model.is_file() and (folder / source.tokenizer).resolve() != Path(source.tokenizer).resolve():
            others.append(folder / source.tokenizer)
    if source.adapter is not None:
        others.append(Path(source.adapter))
    others += _base_of_adapter(folder)

    checksums = []
    if folder.is_dir():
        checksums.append(_folder_checksums(folder, weights))
    for other in others:
        if other.is_dir():
            checksums.append(_folder_checksums(other))
    return checksums


def _folder_checksums(folder: Path, weights: Path | None = None) -> dict[str, str]:
    checksums = {}
    for file in folder.iterdir():
        if _may_be_read(file, weights) and file.is_file():
            checksums[file.name] = checksum(file)
    return checksums


def _may_be_read(file: Path, weights: Path | None) -> bool:
    """Beside one named file of weights there can be other huge models, and files that change every day."""
    if weights is None or weights.suffix == ".json":  # an index, whose shards all count
        return file.suffix in CHECKPOINT_SUFFIXES
    return file == weights or file.stem == "adapter_model" or bool(SETTINGS_FILE.fullmatch(file.name))


def _base_of_adapter(folder: Path) -> list[Path]:
    """The model that a folder with only an adapter names. The exporter explains a faulty config."""
    if any(folder.glob("model.*")) or any(folder.glob("pytorch_model.*")):
        return []
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((folder / "adapter_config.json").read_bytes())
        return [Path(config["base_model_name_or_path"])]
    return []
