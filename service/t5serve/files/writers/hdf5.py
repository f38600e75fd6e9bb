"""HDF5: a dataset for each id, as ProtTrans' tools read them, or a group of datasets if there are several tensors."""

import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5l, h5s, h5t

from t5serve.files.records import as_text
from t5serve.files.results import DESCRIPTION, TENSOR_NAMES, EncodeConfig, Labels, StoredResult, Tensors
from t5serve.files.writers.names import hdf5_name
from t5serve.files.writers.single_file import SingleFileWriter

MAX_CPU_SECONDS_PER_ENTRY = 3
TEXT = h5py.string_dtype()
SCALAR = h5s.create(h5s.SCALAR)


class Hdf5Writer(SingleFileWriter):
    LIBRARY_ERROR = RuntimeError

    def names(self, id: str) -> list[str]:
        return [hdf5_name(id)]

    def write(self, path: Path, results: Iterable[StoredResult], config: EncodeConfig) -> None:
        # Through Python's file, a full disk is an OSError. With HDF5's own, the process crashes.
        with path.open("w+b") as raw, h5py.File(raw, "w") as file:
            file.attrs[DESCRIPTION] = config.description
            for result in results:
                _write_entry(file, result)

    def read(self) -> Iterator[tuple[Labels, Tensors]]:
        return _read_file(self.path)

    def is_safe_to_read(self) -> bool:
        """libhdf5 can crash or loop for ever on a damaged file, so a child process reads the file first."""
        child = subprocess.run([sys.executable, "-P", "-m", __name__, self.path], stderr=subprocess.DEVNULL)
        return child.returncode >= 0  # no signal has ended it


def _write_entry(file: h5py.File, result: StoredResult) -> None:
    name = hdf5_name(result.id)
    tensors = result.output.tensors
    if len(tensors) == 1:
        [tensor] = tensors.values()
        entry = file.create_dataset(name, data=tensor)
    else:
        entry = file.create_group(name)
        entry.update(sorted(tensors.items()))
    labels = result.labels() | {"original_id": result.id}  # the name under which bio-embeddings looks
    for label, value in labels.items():
        if value is not None and label != DESCRIPTION:
            is_number = isinstance(value, bool | int | float) and np.asarray(value).dtype != object
            _write_attribute(entry, label, np.asarray(value) if is_number else np.asarray(as_text(value), TEXT))


def _read_file(path: Path) -> Iterator[tuple[Labels, Tensors]]:
    with path.open("rb") as raw, h5py.File(raw) as file:
        shared_labels = _read_attributes(file)
        _require(shared_labels.keys() <= {DESCRIPTION})
        for name in file:
            labels, tensors = _read_entry(file, name)
            _require(DESCRIPTION not in labels)
            yield labels | shared_labels, tensors


def _read_entry(file: h5py.File, name: str) -> tuple[Labels, Tensors]:
    entry = _open_member(file, name)
    labels = _read_attributes(entry)
    _require(hdf5_name(labels["id"]) == name and labels.pop("original_id", labels["id"]) == labels["id"])
    if isinstance(entry, h5py.Dataset):
        return labels, {"embedding" if entry.ndim == 1 else "encoding": entry[()]}
    tensors = {}
    for field in entry:
        dataset = _open_member(entry, field)
        _require(field in TENSOR_NAMES and not h5a.get_num_attrs(dataset.id))
        tensors[field] = dataset[()]
    return labels, tensors


def _open_member(group: h5py.Group, name: str) -> h5py.HLObject:
    _require(group.id.links.get_info(name.encode()).type == h5l.TYPE_HARD)  # a job writes no links
    return group[name]


def _require(is_as_written: bool) -> None:
    if not is_as_written:
        raise ValueError("The file holds something that no job writes.")


# h5py's `attrs` does the same as these, in several times the time. An update reads and writes every entry's attributes.


def _write_attribute(entry: h5py.HLObject, name: str, value: np.ndarray[Any, Any]) -> None:
    h5a.create(entry.id, name.encode(), _stored_type(value.dtype), SCALAR).write(value)


@cache
def _stored_type(dtype: np.dtype[Any]) -> h5t.TypeID:
    return h5t.py_create(dtype, logical=True)


def _read_attributes(entry: h5py.HLObject) -> Labels:
    labels = {}
    for number in range(h5a.get_num_attrs(entry.id)):
        attribute = h5a.open(entry.id, index=number)
        array = np.empty(attribute.shape, attribute.dtype)
        attribute.read(array)
        value = array.tolist()
        labels[attribute.name.decode()] = value.decode() if isinstance(value, bytes) else value
    return labels


if __name__ == "__main__":  # the child of `is_safe_to_read`. The timer's signal ends it even inside libhdf5.
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS_PER_ENTRY)
    for _ in _read_file(Path(sys.argv[1])):
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS_PER_ENTRY)
