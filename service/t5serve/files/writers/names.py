"""Ids as the names of datasets and files. What a name cannot hold is percent-encoded, as in a URL."""

import hashlib
import re
import unicodedata
from urllib.parse import quote

SUFFIX = ".safetensors"
MAX_NAME_BYTES = 255  # on most file systems
MAX_PATH_BYTES = 1000
BACKSLASH_OR_CONTROL = re.compile(r"[\\\x00-\x1f]")


def hdf5_name(id: str) -> str:
    """In HDF5 a slash would make a group, and "." is the file's root."""
    if id == ".":
        return "%2E"
    return id.replace("/", "%2F")


def file_names(id: str) -> list[str]:
    """An id's paths below the output folder: the usual one, and a second for when case is ignored and that is taken.

    Slashes make subfolders, so that a caption folder's layout is kept. A path that is too long is left out.
    """
    stem = BACKSLASH_OR_CONTROL.sub(lambda found: quote(found[0]), id)
    folders = stem.split("/")[:-1]
    # These would lead out of the folder, or onto another record's file.
    if any(folder in ("", ".", "..") or folder.lower().endswith(SUFFIX) for folder in folders):
        stem = stem.replace("/", "%2F")
    mark = hashlib.sha256(id.encode()).hexdigest()[:8]
    return [name for name in (f"{stem}{SUFFIX}", f"{stem}~{mark}{SUFFIX}") if _fits(name)]


def without_case(name: str) -> str:
    """File systems that ignore case mostly ignore how an accent is composed, too."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def _fits(name: str) -> bool:
    path = name.encode()
    return len(path) <= MAX_PATH_BYTES and max(map(len, path.split(b"/"))) <= MAX_NAME_BYTES
