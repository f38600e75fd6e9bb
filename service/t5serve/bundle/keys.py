"""The name of a bundle's folder in the cache: `STEM.FORMAT.REVISION`.

The stem is the model and a hash of its files and options. It needs no network, so a cached model starts offline. It
must stay the same from release to release, or a release would not find the bundles of the ones before it.
"""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from t5serve.bundle.folder import checksum, is_bundle
from t5serve.bundle.manifest import FORMAT_VERSION
from t5serve.bundle.options import ExportOptions

# Raise this when the exporter reads some checkpoint differently, so that cached bundles are made again.
EXPORTER_REVISION = 4
# The first revision that applies the config.json beside a single file. It reads other checkpoints as revision 4 does.
SINGLE_FILE_REVISION = 5

CHECKPOINT_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".spm", ".txt"}
# A checkpoint's files other than its weights.
SETTINGS_FILE = re.compile(r".*(config|token|vocab|merges|modules).*\.(json|txt)|.*\.(model|spm)")


def cache_key(options: ExportOptions, checksum: Callable[[Path], str] = checksum) -> str:
    # Without the defaults, so that an option added later leaves the keys as they are.
    given = options.model_dump(exclude={"model"}, exclude_defaults=True)
    checksums = []
    for files in _local_files(options):
        checksums.append({file.name: checksum(file) for file in files})
    identity = json.dumps([1, options.name, given, checksums], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    readable = re.sub(r"[^\w-]+", "--", options.name)[-80:]
    return f"{readable}-{digest}.{FORMAT_VERSION}.{_revision_for(options)}"


def _revision_for(options: ExportOptions) -> int:
    """The exporter's latest revision that changed how this checkpoint is read."""
    model = Path(options.model)
    if model.is_file():
        may_have_config = model.with_name("config.json").exists()
    else:
        may_have_config = (options.filename or "").endswith(".gguf")  # with any other --filename it was applied
    return max(EXPORTER_REVISION, SINGLE_FILE_REVISION if may_have_config else 0)


def newest_cached_bundle(folder: Path) -> Path | None:
    """Among the cached bundles with the same stem, the one with the highest revision, and then the highest format."""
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


def _local_files(options: ExportOptions) -> list[list[Path]]:
    """The files on this machine that the export may read, folder by folder."""
    model = Path(options.model)
    folder = model / (options.subfolder or "")
    weights = None
    if model.is_file():
        folder, weights = model.parent, model
    elif options.filename is not None:
        weights = folder / options.filename
        folder = weights.parent

    # Beside its own files, a checkpoint has sentence-transformers' modules or diffusers' tokenizers.
    others = [*sorted(folder.glob("[0-9]*_*")), *sorted(model.glob("tokenizer*"))]
    if options.tokenizer is not None:
        others += [model / options.tokenizer, Path(options.tokenizer)]
        if model.is_file() and (folder / options.tokenizer).resolve() != Path(options.tokenizer).resolve():
            others.append(folder / options.tokenizer)
    if options.adapter is not None:
        others.append(Path(options.adapter))
    others += _base_of_adapter(folder)

    files = []
    if folder.is_dir():
        files.append(_checkpoint_files(folder, weights))
    for other in others:
        if other.is_dir():
            files.append(_checkpoint_files(other))
    if options.adapter is not None and Path(options.adapter).is_file():
        files.append([Path(options.adapter)])
    return files


def _checkpoint_files(folder: Path, weights: Path | None = None) -> list[Path]:
    return [file for file in folder.iterdir() if _may_be_read(file, weights) and file.is_file()]


def _may_be_read(file: Path, weights: Path | None) -> bool:
    """Whether the export may read a file. Beside a named file of weights there can be other, huge models."""
    if weights is None or weights.suffix == ".json":  # an index, whose shards all count
        return file.suffix in CHECKPOINT_SUFFIXES
    return file == weights or file.stem == "adapter_model" or bool(SETTINGS_FILE.fullmatch(file.name))


def _base_of_adapter(folder: Path) -> list[Path]:
    """The base model of a folder that holds only an adapter. The exporter explains a faulty config."""
    if any(folder.glob("model.*")) or any(folder.glob("pytorch_model.*")):
        return []
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((folder / "adapter_config.json").read_bytes())
        return [Path(config["base_model_name_or_path"])]
    return []
