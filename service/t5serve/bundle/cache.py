"""Get a bundle for MODEL: the one that it names, the cached one, or a new export."""

import hashlib
import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from t5serve.bundle.folder import FORMAT_VERSION, Bundle, checksum, is_bundle
from t5serve.bundle.manifest import Manifest
from t5serve.bundle.source import ExportJob, Source
from t5serve.errors import SetupError

CHECKPOINT_SUFFIXES = {".json", ".safetensors", ".bin", ".model", ".spm", ".txt"}


def find_bundle(source: Source, cache_dir: Path) -> Bundle:
    folder = Path(source.model)
    if is_bundle(folder):
        bundle = Bundle.open(folder)
        _check_agreement(source, bundle.manifest)
        return bundle
    folder = cache_dir / cache_key(source)
    if not is_bundle(folder):
        export(ExportJob(source=source, output=folder, replace=False))
    return Bundle.open(folder)


def export(job: ExportJob) -> None:
    """Run the exporter in a process of its own, so that torch and its memory go away with it."""
    if is_bundle(Path(job.source.model)):
        raise SetupError(f"{job.source.model} is a bundle already. Serve it, or export its checkpoint.")
    if job.source.revision is not None and Path(job.source.model).is_dir():
        raise SetupError(f"--revision is for models on the Hub, and {job.source.model} is a folder.")
    if not (find_spec("torch") and find_spec("transformers")):  # as in the serving images
        raise SetupError(
            f"{job.source.model} must be exported, which needs torch and transformers. Where they are installed, "
            "run `t5serve export` with the same options and cache, or make a bundle with its --output."
        )
    with subprocess.Popen([sys.executable, "-P", "-m", "t5serve_export", job.model_dump_json()]) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()  # if this process was interrupted; the exporter then clears up
    if status < 0:
        raise SetupError(f"The export was killed by signal {-status}. Signal 9 often means too little memory.")
    if status > 0:
        raise SystemExit(status)  # the exporter has said why


def cache_key(source: Source) -> str:
    """A folder name for this model and these options. It needs no network, so a cached model starts offline."""
    model = Path(source.model)
    folder = model / (source.subfolder or "")
    # Beside its own files, a checkpoint has sentence-transformers' numbered modules, or diffusers' tokenizers.
    folders = [folder, *sorted(folder.glob("[0-9]*_*")), *sorted(model.glob("tokenizer*"))]
    if source.tokenizer is not None:
        folders += [model / source.tokenizer, Path(source.tokenizer)]
    contents = [
        {file.name: checksum(file) for file in folder.iterdir() if _is_checkpoint_file(file)}
        for folder in folders
        if folder.is_dir()
    ]
    # Without the defaults, so that an option added later leaves the keys as they are.
    options = source.model_dump(exclude={"model"}, exclude_defaults=True)
    identity = json.dumps([FORMAT_VERSION, source.name, options, contents], sort_keys=True)
    readable = re.sub(r"[^\w-]+", "--", source.name)[-80:]
    return f"{readable}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _is_checkpoint_file(path: Path) -> bool:
    return path.suffix in CHECKPOINT_SUFFIXES and path.is_file()


def _check_agreement(source: Source, manifest: Manifest) -> None:
    for option, asked in source.model_dump(exclude={"model"}, exclude_unset=True).items():
        has = getattr(manifest, option)
        if asked != has and not (option == "revision" and asked == manifest.requested_revision):
            exported = f"with {_spell(option, has)}" if has else f"without --{option}"
            raise SetupError(
                f"{_spell(option, asked)} contradicts the bundle in {source.model}, which was exported {exported}. "
                "Leave the option out, or export the checkpoint again."
            )


def _spell(option: str, value: object) -> str:
    return f"--{option}" if value is True else f"--no-{option}" if value is False else f"--{option} {value}"
