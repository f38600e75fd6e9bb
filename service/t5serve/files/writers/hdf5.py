"""HDF5: a dataset for each id, as ProtTrans' tools read them, or a group of datasets if there are several tensors."""

from collections.abc import Iterable
from pathlib import Path

import h5py

from t5serve.files.records import Encoded
from t5serve.files.writers.names import hdf5_name


def write_hdf5(records: Iterable[Encoded], path: Path) -> None:
    # Through Python's file, a full disk is an OSError. With HDF5's own, the process crashes.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        for record in records:
            name = hdf5_name(record.id)
            tensors = record.tensors()
            if len(tensors) == 1:
                [tensor] = tensors.values()
                entry = file.create_dataset(name, data=tensor)
            else:
                entry = file.create_group(name)
                entry.update(tensors)
            entry.attrs["id"] = record.id
            entry.attrs["truncated"] = record.truncated
            entry.attrs["unknown_tokens"] = record.unknown_tokens
