"""The tensors of one result. Each value is checked as it is written, and takes the type that was asked for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from t5serve.engine.fields import Dtype
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Floats
from t5serve_client.errors import Remedy
from t5serve_client.results import Tensor

Shapes = Mapping[str, tuple[int, ...]]  # by the result's field

# numpy has no bfloat16, so a result holds its bits.
STORAGE = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}
FLOAT16_MAX = float(np.finfo(np.float16).max)


class Tensors:
    """A result's tensors, which start as zeros. Writing them in blocks spares a float32 copy of the whole."""

    def __init__(self, shapes: Shapes, dtype: Dtype, index: int) -> None:
        """`index` is the input's, for the errors."""
        self.arrays: dict[str, Any] = {name: np.zeros(shape, STORAGE[dtype]) for name, shape in shapes.items()}
        self._dtype = dtype
        self._index = index

    def write(self, name: str, values: Floats, at: Any = ...) -> None:
        peak = float(np.abs(values).max(initial=0))
        if not math.isfinite(peak):
            cause = f"made the model give a value in {name} that is not finite."
            raise RequestError("inference_failed", cause, index=self._index)
        if self._dtype == "float16" and peak > FLOAT16_MAX:
            cause = f"reaches {peak:.6g} in {name}, and float16 ends at 65504."
            remedies = [Remedy("use {}", "dtype", "bfloat16"), Remedy("{}", "dtype", "float32")]
            raise RequestError("invalid_value", cause, *remedies, param="dtype", index=self._index)
        self.arrays[name][at] = bfloat16_bits(values) if self._dtype == "bfloat16" else values


def bfloat16_bits(values: Floats) -> Tensor:
    """The upper half of each float32, rounded to even. ml_dtypes has the type, but takes a second to import."""
    bits = values.view(np.uint32)
    rounded = (bits >> 16) & 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded
