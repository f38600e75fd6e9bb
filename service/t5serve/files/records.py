"""What moves through the job: a record, and then its tensors or the reason that it has none."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import orjson
import safetensors
import safetensors.numpy

from t5serve.results import Tensor


@dataclass(frozen=True)
class Record:
    id: str
    text: str
    place: str  # starts a sentence about it, as "Line 7" does

    def reject(self, fault: str) -> "Reject":
        return Reject(self.id, f"{self.place} {fault}")


@dataclass(frozen=True)
class Reject:
    id: str | None  # None if the record is too broken to tell
    reason: str

    def to_json(self) -> str:
        return json.dumps({"id": self.id, "reason": self.reason})


@dataclass(frozen=True)
class Encoded:
    """A record's result, as the content of a safetensors file. The metadata has `id`, `truncated`, `unknown_tokens`."""

    id: str
    truncated: bool
    unknown_tokens: int
    content: bytes

    @classmethod
    def pack(cls, id: str, truncated: bool, unknown_tokens: int, tensors: dict[str, Tensor], dtype: str) -> Self:
        metadata = {"id": id, "truncated": json.dumps(truncated), "unknown_tokens": str(unknown_tokens)}
        arrays = {name: _as_stored(tensor, dtype) for name, tensor in tensors.items()}
        specs = {}
        for name, array in arrays.items():
            stored_type = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
            specs[name] = safetensors.TensorSpec(
                dtype=stored_type, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
            )
        return cls(id, truncated, unknown_tokens, bytes(safetensors.serialize(specs, metadata=metadata)))

    @classmethod
    def read(cls, content: bytes) -> Self:
        header_size = int.from_bytes(content[:8], "little")
        metadata = orjson.loads(content[8 : 8 + header_size])["__metadata__"]
        return cls(metadata["id"], json.loads(metadata["truncated"]), int(metadata["unknown_tokens"]), content)

    def tensors(self) -> dict[str, Tensor]:
        return dict(sorted(safetensors.numpy.load(self.content).items()))


Item = Record | Reject


@dataclass(frozen=True)
class Finished:
    """The outcomes of one window of records, in the input's order."""

    outcomes: list[Encoded | Reject]
    num_tokens: int

    def encoded(self) -> list[Encoded]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Encoded)]

    def rejects(self) -> list[Reject]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Reject)]


def _as_stored(tensor: Tensor, dtype: str) -> Tensor:
    """A result holds bfloat16 as the upper half of a float32."""
    if dtype == "bfloat16" and tensor.dtype == np.float32:
        tensor = (tensor.view(np.uint32) >> 16).astype(np.uint16)
    return np.ascontiguousarray(tensor)
