"""Put a bundle in place whole or not at all, whatever kills the export and whoever else is exporting."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from t5serve.bundle.folder import FILES, hidden_sibling, is_bundle
from t5serve.bundle.options import ExportUnavailable
from t5serve.errors import SetupError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Lock `output` against other exports, and clean up after one that was killed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(hidden_sibling(output, "lock")):
        replaced = hidden_sibling(output, "replaced")
        if replaced.exists() and not output.exists():
            replaced.rename(output)
        for leftover in (replaced, hidden_sibling(output, "partial")):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def check_replaceable(output: Path) -> None:
    """Refuse an output folder that holds anything but a bundle, since the export replaces it."""
    if not output.exists():
        return
    if not output.is_dir():
        raise SetupError(f"{output} is a file. Give --output a new or empty folder.")
    if output.is_mount():
        raise SetupError(f"{output} is a mount point, and cannot be replaced. Give --output a folder inside it.")
    ours = FILES if is_bundle(output) else ()
    for path in sorted(output.iterdir()):
        if path.name not in ours:
            raise SetupError(
                f"{output} holds {path.name}, which is no part of a bundle. Give --output a new or empty folder."
            )


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `output`, which takes its place if the block succeeds. Needs `locked`."""
    partial, replaced = hidden_sibling(output, "partial"), hidden_sibling(output, "replaced")
    partial.mkdir()
    try:
        yield partial
        _flush_to_disk(partial)
        check_replaceable(output)
        if output.exists():
            output.rename(replaced)
        partial.rename(output)
        shutil.rmtree(replaced, ignore_errors=True)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise ExportUnavailable(
            f"The bundle does not fit in {output.parent}: {error.strerror}. "
            "Free some space, or name another --output or --cache-dir."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _flush_to_disk(folder: Path) -> None:
    """Write the files out. A power cut could otherwise leave zeros in one whose checksum the cache has noted."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
