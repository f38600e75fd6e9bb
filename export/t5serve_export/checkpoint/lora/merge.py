"""Merge an adapter into the base weights. Nothing is computed until a weight is read."""

from functools import partial

from torch import Tensor

from t5serve_export.checkpoint.families.family import Family
from t5serve_export.checkpoint.lora.adapter import Adapter
from t5serve_export.checkpoint.lora.comfy_format import apply_lora_file
from t5serve_export.checkpoint.lora.peft_format import apply_peft_adapter
from t5serve_export.checkpoint.tensor_files import LazyTensor


def merge_adapter(base: dict[str, LazyTensor], adapter: Adapter, family: Family) -> dict[str, LazyTensor]:
    if adapter.config is None:
        changed = apply_lora_file(base, adapter)
    else:
        changed = apply_peft_adapter(base, adapter, adapter.config, family)

    for name, weight in changed.items():
        if name not in base:
            continue  # a task's head, which only the adapter has
        if weight.shape != base[name].shape:
            shapes = f"{list(weight.shape)}, and the model's {list(base[name].shape)}"
            raise adapter.mismatch_error(f"its {name} has the shape {shapes}")
        if adapter.strength != 1:
            changed[name] = LazyTensor(weight.shape, partial(_interpolate, base[name], weight, adapter.strength))

    # Tied names hold the same tensor, and follow a change to the shared table.
    merged = dict(base)
    if "shared.weight" in changed:
        for name, tensor in base.items():
            if tensor is base["shared.weight"]:
                merged[name] = changed["shared.weight"]
    return merged | changed


def _interpolate(base: LazyTensor, changed: LazyTensor, strength: float) -> Tensor:
    """Scale an adapter's change: `base + strength * (changed - base)`."""
    return base.read().float().lerp(changed.read().float(), strength)
