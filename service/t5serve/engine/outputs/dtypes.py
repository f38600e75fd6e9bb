"""The last step of every tensor in a reply: check it, and give it the type that was asked for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from t5serve.errors import RequestError
from t5serve.runtime.graph import Floats


def finish(tensors: dict[str, Floats], dtype: str) -> dict[str, NDArray[Any]]:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RequestError("inference_failed", f"The model gave a value in {name} that is not finite.")
        if dtype == "float16" and (peak := np.abs(tensor).max(initial=0)) > np.finfo(np.float16).max:
            message = f'{name} reaches {peak:.6g}, and float16 ends at 65504. Use "dtype": "bfloat16" or "float32".'
            raise RequestError("invalid_value", message, "dtype")
    if dtype == "bfloat16":
        return {name: _bfloat16_bits(tensor) for name, tensor in tensors.items()}
    # A view is copied, or it would keep its whole batch in memory.
    return {name: t.astype(dtype, order="C", copy=t.base is not None) for name, t in tensors.items()}


def _bfloat16_bits(tensor: Floats) -> NDArray[np.uint16]:
    """The upper half of each float32, rounded to even. ml_dtypes has the type, but takes a second to import."""
    bits = tensor.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16, order="C")
