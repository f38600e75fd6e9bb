"""Get a bundle for MODEL: the one that it names, the cached one, or a new export."""

import hashlib
import json
import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from t5serve.bundle.folder import FORMAT_VERSION, Bundle, checksum, is_bundle
from t5serve.bundle.manifest import Manifest
from t5serve.bundle.source import ExportJob, ExportUnavailable, Source, public_name
from t5serve.errors import SetupError

log = logging.getLogger("t5serve")

# Raise this when the exporter reads some checkpoint differently, so that cached bundles are made again.
EXPORTER_REVISION = 4
EXPORTER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Otherwise glibc keeps freed tensors of up to 32 MB in its heap, which then grows with every layer.
    "MALLOC_MMAP_THRESHOLD_": str(2**20),
}

CHECKPOINT_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".spm", ".txt"}
# A checkpoint's files other than its weights.
SETTINGS_FILE = re.compile(r".*(config|token|vocab|merges|modules).*\.(json|txt)|.*\.(model|spm)")


def find_bundle(source: Source, cache_dir: Path) -> Bundle:
    if is_bundle(Path(source.model)):
        bundle = Bundle.open(Path(source.model))
        _check_agreement(source, bundle.manifest)
        return bundle

    folder = cache_dir / cache_key(source)
    if is_bundle(folder):
        return Bundle.open(folder)
    try:
        export(ExportJob(source=source, output=folder, replace=False))
    except ExportUnavailable as error:
        earlier = _earlier_bundle(folder)
        if earlier is None:
            raise
        log.warning("Using %s, which an earlier t5serve exported. %s", earlier, error)
        return Bundle.open(earlier)
    return Bundle.open(folder)


def export(job: ExportJob) -> None:
    """Run the exporter in a process of its own, so that torch and its memory go away with it."""
    model = job.source.model
    if is_bundle(Path(model)):
        raise SetupError(f"{model} is a bundle already. Serve it, or export its checkpoint.")
    if not (find_spec("torch") and find_spec("transformers")):  # as in the serving images
        raise ExportUnavailable(
            f"{model} must be exported, which needs torch and transformers. Where they are installed, "
            "run `t5serve export` with the same options and cache, or make a bundle with its --output."
        )

    command = [sys.executable, "-P", "-m", "t5serve_export", job.model_dump_json()]
    environment = os.environ | EXPORTER_ENVIRONMENT
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.terminate()  # if this process was interrupted; the exporter then clears up

    status = process.returncode
    if status == job.UNAVAILABLE:
        raise ExportUnavailable(output.splitlines()[-1])
    if status == job.REFUSED:
        raise SetupError(output.splitlines()[-1])
    if status < 0:
        raise SetupError(f"The export was killed by signal {-status}. Signal 9 often means too little memory.")
    if status > 0:
        raise SetupError(f"The export of {model} stopped, for the reason printed above.")


def cache_key(source: Source) -> str:
    """A folder's name: the model, a hash of its files and options, and the exporter's version.

    It needs no network, so a cached model starts offline. All but the version must stay the same
    from release to release, or `_earlier_bundle` finds nothing.
    """
    # Without the defaults, so that an option added later leaves the keys as they are.
    options = source.model_dump(exclude={"model"}, exclude_defaults=True)
    identity = json.dumps([1, source.name, options, _local_checksums(source)], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    readable = re.sub(r"[^\w-]+", "--", source.name)[-80:]
    return f"{readable}-{digest}.{FORMAT_VERSION}.{EXPORTER_REVISION}"


def _earlier_bundle(folder: Path) -> Path | None:
    """The latest bundle of the same model and options. The first release put no version in the name."""
    unversioned = folder.name.partition(".")[0]
    names = [unversioned]
    for format_version in range(1, FORMAT_VERSION + 1):
        for revision in range(1, EXPORTER_REVISION + 1):
            names.append(f"{unversioned}.{format_version}.{revision}")
    for name in reversed(names):
        if is_bundle(folder.with_name(name)):
            return folder.with_name(name)
    return None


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


def _check_agreement(source: Source, manifest: Manifest) -> None:
    for option, asked in source.model_dump(exclude={"model"}, exclude_unset=True).items():
        exported = getattr(manifest, option)
        if asked == exported:
            continue
        if option == "revision" and asked == manifest.requested_revision:
            continue
        if option == "adapter" and asked and public_name(asked) == exported:
            continue
        how = f"with {_as_flag(option, exported)}" if exported else f"without --{option}"
        raise SetupError(
            f"{_as_flag(option, asked)} contradicts the bundle in {source.model}, which was exported {how}. "
            "Leave the option out, or export the checkpoint again."
        )


def _as_flag(option: str, value: object) -> str:
    if value is True:
        return f"--{option}"
    if value is False:
        return f"--no-{option}"
    return f"--{option} {value}"
