"""Convert the values of kept columns between Arrow and Python, without losing any."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow
import pyarrow.parquet

from t5serve.files.records import as_text

BATCH_SIZE = 1024
# A column of objects has a field for every key of any row, and every row pays for each. Past this, it becomes text.
MAX_EXTRA_FIELDS = 256


@dataclass(frozen=True)
class Nanoseconds:
    """A time or a duration that is too fine for Python's own types, which stop at microseconds."""

    count: int
    type: pyarrow.DataType

    def to_scalar(self) -> pyarrow.Scalar:
        return pyarrow.scalar(self.count, self.type)

    def __str__(self) -> str:
        return str(self.to_scalar().cast(pyarrow.string()))


def to_rows(batch: pyarrow.RecordBatch) -> list[dict[str, Any]]:
    if not any("[ns" in str(field.type) for field in batch.schema):
        return list(batch.to_pylist())
    return [_to_python(row) for row in batch.to_struct_array()]


def _to_python(scalar: pyarrow.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _to_python(value) for name, value in scalar.items()}
    if isinstance(scalar, pyarrow.ListScalar) and "[ns" in str(scalar.type):
        return [_to_python(value) for value in scalar.values]
    if getattr(scalar.type, "unit", None) == "ns" and scalar.value % 1000:
        return Nanoseconds(scalar.value, scalar.type)
    return scalar.as_py()


def to_array(values: list[Any], type: pyarrow.DataType | None) -> pyarrow.Array:
    """With no type, the values become text."""
    if type is None:
        return pyarrow.array([None if value is None else as_text(value) for value in values], pyarrow.string())
    return pyarrow.array([value.to_scalar() if isinstance(value, Nanoseconds) else value for value in values], type)


def common_type(read_values: Callable[[], Iterator[Any]]) -> pyarrow.DataType | None:
    """Find the type that holds all of a column's values exactly. None if there is none, or Parquet lacks it."""
    first = next((value for value in read_values() if value is not None), None)
    try:
        schema = _infer_schema([first])
        max_fields = _count_fields(schema.field(0).type) + MAX_EXTRA_FIELDS
        for batch in _in_batches(read_values()):
            schema = pyarrow.unify_schemas([schema, _infer_schema(batch)], promote_options="permissive")
            if _count_fields(schema.field(0).type) > max_fields:
                return None
        for batch in _in_batches(read_values()):  # a wider type may not fit, as a float does not fit a 64-bit id
            to_array(batch, schema.field(0).type)
        pyarrow.parquet.write_table(schema.empty_table(), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError, TypeError):
        return None
    return schema.field(0).type


def _infer_schema(values: list[Any]) -> pyarrow.Schema:
    fine_types = [value.type for value in values if isinstance(value, Nanoseconds)]
    return pyarrow.schema({"value": fine_types[0] if fine_types else pyarrow.infer_type(values)})


def _count_fields(type: pyarrow.DataType) -> int:
    return sum(1 + _count_fields(type.field(index).type) for index in range(type.num_fields))


def _in_batches(values: Iterator[Any]) -> Iterator[list[Any]]:
    while batch := list(islice(values, BATCH_SIZE)):
        yield batch
