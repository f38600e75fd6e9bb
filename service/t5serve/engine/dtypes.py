"""The last step of every tensor in a reply: check it, and give it the type that was asked for."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from t5serve.errors import RequestError
from t5serve.runtime.graph import Floats

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


def finish(tensors: dict[str, Floats], dtype: str) -> dict[str, NDArray[Any]]:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RequestError("inference_failed", f"The model gave a value in {name} that is not finite.")
        if dtype == "float16" and (peak := np.abs(tensor).max(initial=0)) > np.finfo(np.float16).max:
            message = f'{name} reaches {peak:.6g}, and float16 ends at 65504. Use "dtype": "bfloat16" or "float32".'
            raise RequestError("invalid_value", message, "dtype")
    # A view is copied, or it would keep its whole batch in memory.
    return {name: t.astype(DTYPES[dtype], order="C", copy=t.base is not None) for name, t in tensors.items()}
