"""File operations for the job: durable writes, checksums and permissions."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
GROUP_BITS = 0o070


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Open a binary file. If that creates it, only its owner can read it."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE))


def flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync(path: Path) -> None:
    with path.open("ab") as file:
        flush(file)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # FAT and some network file systems give all files one mode
        path.chmod(mode)


def copy_permissions(source: Path, target: Path) -> None:
    """Copy a file's mode, group and extended attributes, which hold any access control list."""
    shutil.copystat(source, target)
    os.utime(target)  # copystat has copied the times too
    try:
        os.chown(target, -1, source.stat().st_gid)
    except PermissionError:  # another group must not get this one's rights
        target.chmod(source.stat().st_mode & ~GROUP_BITS)
