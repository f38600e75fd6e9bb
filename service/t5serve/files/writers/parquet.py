"""Parquet: a row for each record, and a column of nested lists for each tensor."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from t5serve.files.records import Encoded
from t5serve.results import Tensor

ROW_GROUP_BYTES = 8 * 2**20


def write_parquet(records: Iterable[Encoded], path: Path) -> None:
    row_groups = map(_to_table, _in_row_groups(records))
    first = next(row_groups, _to_table([]))
    # Floats are all different, so a dictionary or compression would only take time.
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=False, compression="none") as writer:
        writer.write_table(first)
        for table in row_groups:
            writer.write_table(table)


def _in_row_groups(records: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    group: list[Encoded] = []
    num_bytes = 0
    for record in records:
        group.append(record)
        num_bytes += len(record.content)
        if num_bytes >= ROW_GROUP_BYTES:
            yield group
            group = []
            num_bytes = 0
    if group:
        yield group


def _to_table(records: list[Encoded]) -> pyarrow.Table:
    columns = {
        "id": pyarrow.array([record.id for record in records], pyarrow.string()),
        "truncated": pyarrow.array([record.truncated for record in records], pyarrow.bool_()),
        "unknown_tokens": pyarrow.array([record.unknown_tokens for record in records], pyarrow.int32()),
    }
    tensors_by_field: dict[str, list[Tensor]] = {}
    for record in records:
        for field, tensor in record.tensors().items():
            tensors_by_field.setdefault(field, []).append(tensor)
    for field, tensors in tensors_by_field.items():
        columns[field] = _to_column(field, tensors)
    return pyarrow.table(columns)


def _to_column(field: str, tensors: list[Tensor]) -> pyarrow.Array:
    """Arrow keeps nested lists as one flat array, and for each level of nesting the offsets of its lists."""
    column = pyarrow.array(np.concatenate([tensor.ravel() for tensor in tensors]))
    if field == "embedding":  # vector databases want to see the width in the type
        return pyarrow.FixedSizeListArray.from_arrays(column, len(tensors[0]))
    for axis in reversed(range(tensors[0].ndim)):
        lengths = [tensor.shape[axis] for tensor in tensors]
        num_lists = [math.prod(tensor.shape[:axis]) for tensor in tensors]
        offsets = np.append(0, np.repeat(lengths, num_lists).cumsum())
        column = pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), column)
    return column
