"""Parquet: a row for each record, and a column of nested lists for each tensor.

The rows' checksums are no column, since programs take every column that they do not know for a tensor. Nor are they in
the footer, which every reader loads whole. They lie between the rows and the footer, where the format leaves room for
indexes, and the footer has their offset.
"""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from t5serve.files.arrow import common_type, to_array
from t5serve.files.disk import open_private
from t5serve.files.results import (
    DESCRIPTION,
    TENSOR_NAMES,
    EncodeConfig,
    Labels,
    StoredResult,
    Tensors,
    parse_description,
)
from t5serve.files.writers.single_file import SingleFileWriter, in_batches
from t5serve_client.results import Tensor

LABEL_TYPES = {"id": pyarrow.string(), "truncated": pyarrow.bool_(), "unknown_tokens": pyarrow.int32()}
CHECKSUMS = b"t5serve.checksums"  # the footer's key for their offset, and the bytes that stand there before them
CHECKSUM_LENGTH = 32 + 1 + 8
FOOTER_KEYS = {b"ARROW:schema", DESCRIPTION.encode(), CHECKSUMS}


class ParquetWriter(SingleFileWriter):
    LIBRARY_ERROR = pyarrow.ArrowException

    def write(self, path: Path, results: Iterable[StoredResult], config: EncodeConfig) -> None:
        kept_types = {name: common_type(partial(self._kept_values, name)) for name in config.kept_columns}
        batches = in_batches(results)
        batch = next(batches, [])
        schema = _to_table(batch, kept_types).schema.with_metadata({DESCRIPTION: config.description})
        with (
            open_private(self.workspace.scratch / "checksums", "w+b") as checksums,
            pyarrow.OSFile(str(path), "wb") as file,
            # Floats are all different, so a dictionary or compression would only take time.
            pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False, compression="none") as writer,
        ):
            checksums.write(CHECKSUMS)
            while batch:
                writer.write_table(_to_table(batch, kept_types))
                # A kept value may come back in another type, so a row's checksum leaves those out.
                checksums.writelines(replace(result, kept={}).checksum.encode() for result in batch)
                batch = next(batches, [])
            writer.add_key_value_metadata({CHECKSUMS: str(file.tell())})
            checksums.seek(0)
            shutil.copyfileobj(checksums, file)

    def read(self) -> Iterator[tuple[Labels, Tensors]]:
        with self.path.open("rb") as file, self.path.open("rb") as checksums:
            yield from _read_rows(pyarrow.parquet.ParquetFile(file, pre_buffer=False), checksums)

    def _kept_values(self, name: str) -> Iterator[Any]:
        return (entry.record.kept[name] for entry in self.index.entries())


def _read_rows(table: pyarrow.parquet.ParquetFile, checksums: IO[bytes]) -> Iterator[tuple[Labels, Tensors]]:
    footer = table.metadata.metadata or {}
    columns = table.schema_arrow.names
    if not (footer.keys() <= FOOTER_KEYS and LABEL_TYPES.keys() <= set(columns)):
        raise ValueError("The file is another program's.")
    description = footer.get(DESCRIPTION.encode(), b"").decode()
    if description:
        # A program that has rewritten the file may have kept the footer's entries, but not the checksums.
        checksums.seek(int(footer[CHECKSUMS]))
        if checksums.read(len(CHECKSUMS)) != CHECKSUMS:
            raise ValueError("The file has been rewritten.")
        columns = [name for name in columns if name not in parse_description(description).kept_columns]
    for group in range(table.num_row_groups):
        for labels, tensors in _from_table(table.read_row_group(group, columns, use_threads=False)):
            if description:
                labels |= {DESCRIPTION: description, "checksum": checksums.read(CHECKSUM_LENGTH).decode()}
            yield labels, tensors


def _to_table(batch: list[StoredResult], kept_types: dict[str, pyarrow.DataType | None]) -> pyarrow.Table:
    values = {
        "id": [result.id for result in batch],
        "truncated": [result.output.truncated for result in batch],
        "unknown_tokens": [result.output.unknown_tokens for result in batch],
    }
    columns = {name: pyarrow.array(values[name], label_type) for name, label_type in LABEL_TYPES.items()}
    for name in sorted(batch[0].output.tensors if batch else []):
        columns[name] = _to_column(name, [result.output.tensors[name] for result in batch])
    for name, kept_type in kept_types.items():
        columns[name] = to_array([result.kept[name] for result in batch], kept_type)
    return pyarrow.table(columns)


def _to_column(name: str, tensors: list[Tensor]) -> pyarrow.Array:
    """Build nested lists as Arrow keeps them: one flat array, and for each level of nesting its lists' offsets."""
    column = pyarrow.array(np.concatenate([tensor.ravel() for tensor in tensors]))
    if name == "embedding":  # vector databases want to see the width in the type
        return pyarrow.FixedSizeListArray.from_arrays(column, len(tensors[0]))
    for axis in reversed(range(tensors[0].ndim)):
        lengths = [tensor.shape[axis] for tensor in tensors]
        num_lists = [math.prod(tensor.shape[:axis]) for tensor in tensors]
        offsets = np.append(0, np.repeat(lengths, num_lists).cumsum())
        column = pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), column)
    return column


def _from_table(table: pyarrow.Table) -> list[tuple[Labels, Tensors]]:
    tensor_names = [name for name in table.column_names if name in TENSOR_NAMES]
    rows = []
    for number, labels in enumerate(table.drop_columns(tensor_names).to_pylist()):
        rows.append((labels, {name: _to_tensor(table[name][number]) for name in tensor_names}))
    return rows


def _to_tensor(cell: pyarrow.Scalar) -> Tensor:
    values = cell.values
    shape = [len(values)]
    while pyarrow.types.is_nested(values.type):
        num_lists = len(values)
        values = values.flatten()
        shape.append(len(values) // max(num_lists, 1))
    tensor: Tensor = values.to_numpy().reshape(shape)
    return tensor
