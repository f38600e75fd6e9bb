"""An index of the checksums of source files and cached weights, which saves hashing gigabytes at every start."""

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from t5serve.bundle.folder import checksum

# Timestamps are as coarse as this on FAT, so a file that is younger could change again with the same times.
MIN_AGE_SECONDS = 2


@dataclass(frozen=True)
class ChecksumIndex:
    """Remembers a file's checksum while its size, inode and times stay the same, as git's index does.

    Each entry is a hidden file of its own, so processes need no lock. A lost or truncated entry only costs the hashing.
    """

    cache_dir: Path

    def checksum(self, path: Path) -> str:
        status = path.stat()
        version = f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        path_hash = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
        entry = self.cache_dir / f".{path_hash}.checksum"
        with suppress(OSError, ValueError):
            saved_checksum, saved_version = entry.read_text().splitlines()
            if saved_version == version:
                return saved_checksum

        age = time.time() - max(status.st_mtime, status.st_ctime)
        found = checksum(path)
        if age > MIN_AGE_SECONDS:
            with suppress(OSError):  # the cache may be read-only
                self.cache_dir.mkdir(parents=True, exist_ok=True)
                entry.write_text(f"{found}\n{version}")
        return found
