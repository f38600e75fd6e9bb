"""Dequantize ComfyUI's scaled fp8, and name the quantizations that t5serve cannot read."""

import json
from functools import partial

from torch import Tensor

from t5serve.errors import SetupError
from t5serve_export.checkpoint.families import SUPPORTED_QUANTIZATIONS
from t5serve_export.checkpoint.tensor_files import LazyTensor

WEIGHT_SCALES = ("scale_weight", "weight_scale")  # the earlier name and the later
# ComfyUI uses these to round a layer's inputs to fp8 as well. Ours stay as they are.
INPUT_SCALES = ("scale_input", "input_scale")
FORMAT = "comfy_quant"  # JSON, as bytes
MARKER = "scaled_fp8"
# Other libraries store a quantized weight in tensors whose names end so.
UNSUPPORTED = {
    "qweight": "AWQ or GPTQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "_data": "Quanto",
    "W_q": "HQQ",
    "weight_packed": "compressed-tensors",
}


def check_quantization(tensors: dict[str, LazyTensor]) -> None:
    """Raise if a weight is quantized in any way but fp8."""
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind in UNSUPPORTED:
            raise _unsupported(module, f"with {UNSUPPORTED[kind]}")
        if kind == FORMAT and (comfy_format := _read_format(tensor)) not in ("float8_e4m3fn", "float8_e5m2"):
            raise _unsupported(module, f"as {comfy_format}")
    for name, tensor in tensors.items():
        if name.endswith(".weight") and not tensor.is_float:
            raise _unsupported(name, "to integers")


def dequantize(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Multiply each fp8 weight by the scale that is stored beside it, when it is read."""
    check_quantization(tensors)
    weights = {}
    scales = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind in WEIGHT_SCALES:
            scales[f"{module}.weight"] = tensor
        elif kind not in (*INPUT_SCALES, FORMAT, MARKER):
            weights[name] = tensor

    for name, scale in scales.items():
        weight = weights.get(name)
        if weight is None or scale.shape not in [(), (1,), (1, 1), (weight.shape[0],), (weight.shape[0], 1)]:
            raise SetupError(
                f"The scale of {name} has the shape {list(scale.shape)}. "
                "t5serve reads fp8 with one scale for a weight, or one for each of its rows."
            )
        weights[name] = LazyTensor(weight.shape, partial(_apply_scale, weight, scale))
    return weights


def _apply_scale(weight: LazyTensor, scale: LazyTensor) -> Tensor:
    return weight.read().float() * scale.read().float().reshape(-1, 1)


def _read_format(description: LazyTensor) -> str:
    try:
        settings = json.loads(description.read_bytes())
        return "convrot" if settings.get("convrot") else str(settings["format"])
    except (ValueError, KeyError, AttributeError):
        return "an unknown format"


def _unsupported(name: str, how: str) -> SetupError:
    return SetupError(f"{name} is quantized {how}, which t5serve cannot read. It reads {SUPPORTED_QUANTIZATIONS}.")
