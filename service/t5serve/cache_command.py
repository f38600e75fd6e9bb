"""`t5serve cache`: list the bundles in the cache, and remove them."""

import shutil
from pathlib import Path
from typing import Any

import click
from filelock import FileLock
from pydantic import ByteSize
from pydantic_settings import BaseSettings

from t5serve.bundle.cache import export_flags
from t5serve.bundle.folder import Bundle, can_write, hidden_sibling, is_bundle
from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve.flags import flags, parse
from t5serve.settings import FROM_VARIABLES, Cache

COLUMNS = ["NAME", "MODEL", "OPTIONS", "REVISION", "FORMAT", "SIZE"]
UNFINISHED = ".partial"


class CacheSettings(BaseSettings, Cache):
    model_config = FROM_VARIABLES


@click.group()
def cache() -> None:
    """List and remove the bundles that exports have left in the cache."""


@cache.command("list", params=flags(CacheSettings))
def list_bundles(**values: Any) -> None:
    """Show each cached bundle's name, model, options, revision, format and size."""
    cache_dir = parse(CacheSettings, values).cache_dir
    rows = [_describe(folder) for folder in _cached_bundles(cache_dir).values()]
    if not rows:
        click.echo(f"There are no bundles in {cache_dir}.", err=True)
        return
    widths = [max(map(len, column)) for column in zip(COLUMNS, *rows, strict=True)]
    for row in [COLUMNS, *rows]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join(cells).rstrip())


@cache.command(params=flags(CacheSettings))
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove(names: tuple[str, ...], **values: Any) -> None:
    """Remove bundles, by the names that `t5serve cache list` shows. A running server is not affected."""
    cache_dir = parse(CacheSettings, values).cache_dir
    cached = _cached_bundles(cache_dir)
    for name in names:
        if name not in cached:
            raise SetupError(
                f"{cache_dir} has no bundle named {name!r}, so nothing was removed. "
                "Give names from the first column of `t5serve cache list`."
            )
    if not can_write(cache_dir):
        raise SetupError(f"{cache_dir} is read-only, so nothing was removed. Run this where it can be written.")
    for name in dict.fromkeys(names):
        size = _size(cached[name])
        _remove(cached[name])
        click.echo(f"Removed {name} ({size})")


def _cached_bundles(cache_dir: Path) -> dict[str, Path]:
    """The cache's bundles by name, and then the hidden folders of exports that are running or were killed."""
    bundles = [folder for folder in sorted(cache_dir.glob("[!.]*")) if is_bundle(folder)]
    unfinished = sorted(cache_dir.glob(f".*{UNFINISHED}"))
    return {folder.name: folder for folder in bundles + unfinished}


def _describe(folder: Path) -> list[str]:
    if folder.suffix == UNFINISHED:
        return [folder.name, "(an unfinished export)", "-", "-", "-", _size(folder)]
    try:
        manifest = Bundle.open(folder).manifest
    except SetupError:
        return [folder.name, "(damaged, or from a later release)", "-", "-", "-", _size(folder)]
    recorded = {name: getattr(manifest, name) for name in ExportOptions.model_fields}
    options = ExportOptions(**recorded | {"revision": manifest.requested_revision})
    cells = [manifest.model, " ".join(export_flags(options)), manifest.revision, str(manifest.format_version)]
    return [folder.name, *(cell or "-" for cell in cells), _size(folder)]


def _size(folder: Path) -> str:
    num_bytes = sum(file.stat().st_size for file in folder.iterdir() if file.is_file())
    return ByteSize(num_bytes).human_readable(decimal=True)


def _remove(folder: Path) -> None:
    """Remove a folder, once no export is writing it."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.suffix == UNFINISHED:
        with FileLock(folder.with_suffix(".lock")):
            shutil.rmtree(folder, ignore_errors=True)  # an export that was running has renamed it
    else:
        # The bundle is hidden first, so that a kill leaves no half of one for a server to find.
        with FileLock(hidden_sibling(folder, "lock")):
            hidden = hidden_sibling(folder, "partial")
            shutil.rmtree(hidden, ignore_errors=True)
            folder.rename(hidden)
            shutil.rmtree(hidden)
