"""ComfyUI's scaled fp8: a weight is its 8-bit floats times a scale that is stored beside it."""

import json
from functools import partial

from torch import Tensor

from t5serve.errors import SetupError
from t5serve_export.checkpoint.tensor_files import LazyTensor

WEIGHT_SCALES = ("scale_weight", "weight_scale")  # the earlier name and the later
# ComfyUI uses these to round a layer's inputs to fp8 as well. Ours stay as they are.
INPUT_SCALES = ("scale_input", "input_scale")
FORMAT = "comfy_quant"  # JSON, as bytes
MARKER = "scaled_fp8"


def apply_scales(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    weights = {}
    scales = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind in WEIGHT_SCALES:
            scales[f"{module}.weight"] = tensor
        elif kind == FORMAT:
            _check_format(module, tensor)
        elif kind not in (*INPUT_SCALES, MARKER):
            weights[name] = tensor

    for name, scale in scales.items():
        weight = weights.get(name)
        if weight is None or scale.shape not in [(), (1,), (1, 1), (weight.shape[0],), (weight.shape[0], 1)]:
            raise SetupError(
                f"The scale of {name} has the shape {list(scale.shape)}. "
                "t5serve reads fp8 with one scale for a weight, or one for each of its rows."
            )
        weights[name] = LazyTensor(weight.shape, partial(_dequantize, weight, scale), weight.is_float)
    return weights


def _dequantize(weight: LazyTensor, scale: LazyTensor) -> Tensor:
    return weight.read().float() * scale.read().float().reshape(-1, 1)


def _check_format(module: str, description: LazyTensor) -> None:
    try:
        settings = json.loads(description.read().numpy().tobytes())
        kind = "convrot" if settings.get("convrot") else settings["format"]
    except (ValueError, KeyError, AttributeError):
        kind = "an unknown format"
    if kind not in ("float8_e4m3fn", "float8_e5m2"):
        raise SetupError(f"{module} is quantized as {kind}. Of ComfyUI's formats, t5serve reads fp8 and scaled fp8.")
