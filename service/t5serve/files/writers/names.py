"""Ids as the names of datasets and files. What a name cannot hold is percent-encoded, as in a URL."""

import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote

from t5serve.errors import brief
from t5serve.files.records import Item, Reject

SUFFIX = ".safetensors"
LONGEST_FILE_NAME = 255  # bytes, on most file systems
LONGEST_PATH = 1000
BACKSLASH_OR_CONTROL = re.compile(r"[\\\x00-\x1f]")


class NameTooLong(Exception):
    pass


def hdf5_name(id: str) -> str:
    """In HDF5 a slash would make a group, and "." is the file's root."""
    if id == ".":
        return "%2E"
    return id.replace("/", "%2F")


def file_name(id: str) -> str:
    """A path below the output folder. Slashes make subfolders, so that a caption folder's layout is kept."""
    name = BACKSLASH_OR_CONTROL.sub(lambda found: quote(found[0]), id)
    folders = name.split("/")[:-1]
    # These would lead out of the folder, or onto another record's file.
    if any(folder in ("", ".", "..") or folder.endswith(SUFFIX) for folder in folders):
        name = name.replace("/", "%2F")
    name += SUFFIX
    path = name.encode()
    if len(path) > LONGEST_PATH or max(map(len, path.split(b"/"))) > LONGEST_FILE_NAME:
        raise NameTooLong
    return name


def with_unique_names(items: Iterable[Item], name_of: Callable[[str], str]) -> Iterator[Item]:
    """Rejects each record whose id cannot be a name, or whose name is taken."""
    taken: set[str] = set()
    for item in items:
        if isinstance(item, Reject):
            yield item
            continue
        try:
            name = name_of(item.id)
        except NameTooLong:
            yield item.reject(f"has an id of {len(item.id)} characters, which is too long for a file's name.")
            continue
        if name in taken:
            yield item.reject(f"has a duplicate id: an earlier record has the name {brief(name)}.")
        else:
            taken.add(name)
            yield item
