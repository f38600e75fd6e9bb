"""Check a request's head masks and its changes to the bias against the model, and turn them into arrays."""

from typing import Any

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.bias import no_bias_error
from t5serve.engine.requests import SharedOptions
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Floats
from t5serve.runtime.bias import BiasTables

# In float32 a larger bias would change no weight. This one can still be scaled without overflowing.
LARGEST_BIAS = 1e20


def read_head_masks(factors: list[Any] | None, arch: Architecture, num_texts: int, param: str) -> list[Floats | None]:
    """For each text, [layers, heads] or None."""
    if factors is None:
        return [None] * num_texts
    if not isinstance(factors[0][0], list):
        return [_by_head(factors, arch, param)] * num_texts
    if len(factors) != num_texts:
        cause = f"{param} has {len(factors)} masks for {num_texts} inputs."
        raise RequestError("invalid_value", cause, "give one for each", "give one for all", param=param)
    return [_by_head(mask, arch, param, index) for index, mask in enumerate(factors)]


def read_bias_override(values: list[Any], model: LoadedBundle) -> BiasTables:
    """The request's own bias, without the relative positions that no text can reach."""
    arch = model.arch

    def shape_error(fault: str) -> RequestError:
        cause = (
            f"bias_override has {fault}. It needs the shape [{arch.num_heads}][2D + 1], "
            f"or [{arch.num_layers}][{arch.num_heads}][2D + 1]: each head's bias at the relative positions -D to D."
        )
        return RequestError("invalid_value", cause, param="bias_override")

    is_by_layer = isinstance(values[0][0], list)
    if is_by_layer and len(values) != arch.num_layers:
        raise shape_error(f"{len(values)} layers")
    tables = values if is_by_layer else [values]
    num_positions = len(tables[0][0])
    if num_positions % 2 == 0:
        raise shape_error(f"a row of {num_positions}, which is an even number")
    for table in tables:
        if len(table) != arch.num_heads:
            raise shape_error(f"{len(table)} heads")
        for row in table:
            if len(row) != num_positions:
                raise shape_error(f"rows of {num_positions} and of {len(row)}")
    excess = max(0, num_positions // 2 - model.reader.max_length)
    reachable = np.array(tables, np.float64)[:, :, excess : num_positions - excess]
    return BiasTables.from_override(reachable.clip(-LARGEST_BIAS, LARGEST_BIAS).astype(np.float32))


def read_bias_scale(request: SharedOptions, arch: Architecture) -> Floats | None:
    """[layers, heads], or None where the bias is not scaled."""
    factors = request.bias_scale
    if factors is None:
        return None
    if not arch.num_buckets and request.bias_override is None:
        raise no_bias_error(arch, "bias_scale")
    if isinstance(factors, list):
        scale = _by_head(factors, arch, "bias_scale")
    else:
        scale = np.full((arch.num_layers, arch.num_heads), factors, np.float32)
    if (scale == 1).all():
        return None
    return scale


def _by_head(factors: list[list[float]], arch: Architecture, param: str, index: int | None = None) -> Floats:
    def shape_error(fault: str) -> RequestError:
        cause = f"{param} has {fault}." if index is None else f"has a {param} with {fault}."
        needed = f"It needs {arch.num_layers} rows of {arch.num_heads}: a factor for every layer and head of the model."
        return RequestError("invalid_value", f"{cause} {needed}", param=param, index=index)

    if len(factors) != arch.num_layers:
        raise shape_error(f"{len(factors)} rows")
    for row in factors:
        if len(row) != arch.num_heads:
            raise shape_error(f"a row of {len(row)}")
    return np.array(factors, np.float32)
