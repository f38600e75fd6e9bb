"""Get a bundle for MODEL: the one that it names, the cached one, or a new export. An older format is migrated."""

import logging
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from t5serve.bundle.checksum_index import ChecksumIndex
from t5serve.bundle.folder import Bundle, can_write, is_bundle
from t5serve.bundle.keys import cache_key, migrated_folder, newest_cached_bundle
from t5serve.bundle.manifest import Manifest
from t5serve.bundle.options import ExportJob, ExportOptions, ExportUnavailable, public_name
from t5serve.errors import SetupError

log = logging.getLogger("t5serve")

EXPORTER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Otherwise glibc keeps freed tensors of up to 32 MB in its heap, which then grows with every layer.
    "MALLOC_MMAP_THRESHOLD_": str(2**20),
}


def find_bundle(options: ExportOptions, cache_dir: Path) -> Bundle:
    index = ChecksumIndex(cache_dir)
    if is_bundle(Path(options.model)):
        bundle = _open_named(options)
        if bundle.is_current:
            return bundle
        options = ExportOptions(model=options.model)  # the bundle records the other options
        return _open_or_export(options, cache_dir / cache_key(options, index.checksum), requested=options)

    folder = cache_dir / cache_key(options, index.checksum)
    earlier = newest_cached_bundle(folder)
    if earlier is None or earlier == folder:
        return _open_or_export(options, folder, requested=options)

    # The exporter has been corrected since, so the checkpoint is read again if it can be.
    if migrated_folder(earlier) != folder:
        try:
            return _open_or_export(options, folder, requested=options)
        except ExportUnavailable as error:
            log.warning("Using %s, which an earlier t5serve exported. %s", earlier, error)
    return _open_or_export(ExportOptions(model=str(earlier)), migrated_folder(earlier), requested=options)


def export(options: ExportOptions, output: Path) -> None:
    """Write a bundle in a folder of the user's choice."""
    if is_bundle(Path(options.model)) and _open_named(options).is_current:
        raise SetupError(f"{options.model} is a bundle already. Serve it, or export its checkpoint.")
    if not _has_exporter():
        raise ExportUnavailable("An export needs torch and transformers. Run this command where they are installed.")
    if not can_write(output.resolve().parent):
        raise SetupError(f"The folder that holds {output} is read-only. Name another --output.")
    _run_exporter(ExportJob(options=options, output=output, replace=True))


def _open_named(options: ExportOptions) -> Bundle:
    bundle = Bundle.open(Path(options.model))
    _check_options_match(options, bundle.manifest)
    return bundle


def _open_or_export(options: ExportOptions, folder: Path, requested: ExportOptions) -> Bundle:
    """Open a cached bundle, after making it from `options` if need be. `requested` is what the user typed."""
    if not is_bundle(folder):
        _check_can_export(options, folder.parent, requested)
        _run_exporter(ExportJob(options=options, output=folder, replace=False))
    bundle = Bundle.open(folder)
    if folder.is_symlink():
        return bundle  # it leads to a folder of the user's
    return replace(bundle, mapped=True, checksum_of=ChecksumIndex(folder.parent).checksum)


def _check_can_export(options: ExportOptions, cache_dir: Path, requested: ExportOptions) -> None:
    need = "is in an older format, and must be migrated" if is_bundle(Path(options.model)) else "must be exported"
    command = _export_command(requested, cache_dir)
    if not _has_exporter():
        raise ExportUnavailable(
            f"{options.model} {need}, which needs torch and transformers. Where they are installed, run: {command}"
        )
    if not can_write(cache_dir):
        raise ExportUnavailable(
            f"{options.model} {need}, but the cache is read-only. "
            f"Name another --cache-dir, or run this where the cache can be written: {command}"
        )


def _has_exporter() -> bool:
    """Whether the exporter can run. The serving images leave its packages out."""
    return bool(find_spec("torch") and find_spec("transformers"))


def export_flags(options: ExportOptions) -> list[str]:
    """The options that differ from their defaults, as they would be typed."""
    given = options.model_dump(exclude={"model"}, exclude_defaults=True)
    return [_as_flag(option, value) for option, value in given.items()]


def _export_command(options: ExportOptions, cache_dir: Path) -> str:
    words = ["t5serve export", shlex.quote(options.model), *export_flags(options), _as_flag("cache_dir", cache_dir)]
    return " ".join(words)


def _run_exporter(job: ExportJob) -> None:
    """Run the exporter in a process of its own, so that torch and its memory go away with it."""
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
        raise SetupError(f"The export of {job.options.model} stopped, for the reason printed above.")


def _check_options_match(options: ExportOptions, manifest: Manifest) -> None:
    for option, requested in options.model_dump(exclude={"model"}, exclude_unset=True).items():
        exported = getattr(manifest, option)
        if requested == exported:
            continue
        if option == "revision" and requested == manifest.requested_revision:
            continue
        if option == "adapter" and requested and public_name(requested) == exported:
            continue
        if exported is None or exported is False:
            how = f"without {_as_flag(option, True)}"
        else:
            how = f"with {_as_flag(option, exported)}"
        raise SetupError(
            f"{_as_flag(option, requested)} contradicts the bundle in {options.model}, which was exported {how}. "
            "Leave the option out, or export the checkpoint again."
        )


def _as_flag(option: str, value: object) -> str:
    name = option.replace("_", "-")
    if value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    return f"--{name} {shlex.quote(str(value))}"
