"""Read the T5's part of a diffusion model's LoRA, which is one file, and apply it as ComfyUI does.

Each trainer names a tensor PREFIX + MODULE + PART in its own way:

    kohya, OneTrainer   lora_te3_                          encoder_block_0_layer_0_SelfAttention_q   .lora_up.weight
    ComfyUI             text_encoders.t5xxl.transformer.   encoder.block.0.layer.0.SelfAttention.q   .lora_up.weight
    diffusers           text_encoder_2.                    encoder.block.0.layer.0.SelfAttention.q   .lora_B.weight
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import partial

import torch
from pydantic import ValidationError
from torch import Tensor

from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.lora.adapter import PEFT_CONFIG, PEFT_PREFIX, Adapter, LoraConfig
from t5serve_export.checkpoint.lora.update import LowRankUpdate, can_multiply
from t5serve_export.checkpoint.repository import validation_error
from t5serve_export.checkpoint.tensor_files import LazyTensor, open_tensors, read_metadata

# No CLIP, VAE or denoiser has these names.
T5_MARKER = re.compile(r"encoder[._]block[._]\d+[._]layer[._]\d")
# The start of a name that says which model of the pipeline it is for.
COMPONENT = re.compile(r"(text_encoders\.)?[A-Za-z]*(_[a-z]+)?(_?\d)?")
PARTS = {
    ".lora_down.weight": "down",
    ".lora_up.weight": "up",
    ".lora_A.weight": "down",
    ".lora_B.weight": "up",
    ".lora_A.default.weight": "down",
    ".lora_B.default.weight": "up",
    ".lora.down.weight": "down",
    ".lora.up.weight": "up",
    ".lora_linear_layer.down.weight": "down",
    ".lora_linear_layer.up.weight": "up",
    ".alpha": "alpha",
    ".dora_scale": "dora_scale",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
    ".diff": "diff",  # a whole difference. ComfyUI's Extract and Save Lora writes one for each norm.
}


def apply_lora_file(base: dict[str, LazyTensor], adapter: Adapter) -> dict[str, LazyTensor]:
    """The weights that the file changes, by transformers' names."""
    stored = open_tensors([adapter.weight_file])
    prefix = _t5_prefix(adapter, stored)
    config = _diffusers_config(adapter, prefix)

    parts_by_module: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    left_out = []
    for name, tensor in stored.items():
        if name.startswith((f"{prefix}encoder", f"{prefix}shared")):
            module, part = _split_name(adapter, name.removeprefix(prefix))
            parts_by_module[module][part] = tensor
        else:
            left_out.append(name)

    # kohya's names have lost their dots, so modules are looked up without them.
    weight_names = {name.removesuffix(".weight").replace(".", "_"): name for name in base}
    weight_names["shared"] = "encoder.embed_tokens.weight"  # a file may hold both, and the encoder reads this one
    changed = {}
    for module, parts in parts_by_module.items():
        weight_name = weight_names.get(module.replace(".", "_"))
        if weight_name is None or weight_name not in base:
            raise adapter.mismatch_error(f"the model has no {module}")
        if weight_name in changed:
            raise SetupError(f"{adapter.name} changes {weight_name} under two names.")
        changed[weight_name] = _apply_parts(adapter, config, module, parts, base[weight_name])

    others = f" Left out: {_describe(left_out)}." if left_out else ""
    progress.note(f"{adapter.name} changes {len(changed)} of the T5's weights.{others}")
    return changed


def _t5_prefix(adapter: Adapter, names: Collection[str]) -> str:
    prefixes = sorted({name[: match.start()] for name in names if (match := T5_MARKER.search(name))})
    if not prefixes:
        raise SetupError(f"{adapter.name} has no T5 part, so leave out --adapter. It holds {_describe(names)}.")
    if len(prefixes) > 1:
        raise SetupError(f"{adapter.name} has parts for several T5s: {prefixes}. Save one alone.")
    if prefixes[0].startswith(PEFT_PREFIX):
        raise SetupError(f"PEFT saved {adapter.name}, with its alpha in {PEFT_CONFIG}. Give --adapter their folder.")
    return prefixes[0]


def _describe(names: Collection[str]) -> str:
    """Count the tensors by component, as in "912 tensors of lora_unet, 216 tensors of lora_te1"."""
    counts = Counter(match[0] for match in map(COMPONENT.match, names) if match)
    groups = [f"{count} tensors of {component}" for component, count in counts.most_common()]
    return ", ".join(groups) or "no tensors"


def _split_name(adapter: Adapter, name: str) -> tuple[str, str]:
    """The module, and which of its parts this tensor is."""
    for suffix, part in PARTS.items():
        if name.endswith(suffix):
            return name.removesuffix(suffix), part
    raise SetupError(
        f"{adapter.name} has {name}, which is no part of a LoRA or a DoRA. "
        "To use another kind, such as LoKr or LoHa, apply it in ComfyUI, and export the file that CLIPSave writes."
    )


def _diffusers_config(adapter: Adapter, prefix: str) -> LoraConfig | None:
    """The T5's PEFT config, which diffusers saves in the file's metadata. It holds the alpha."""
    try:
        entries = json.loads(read_metadata(adapter.weight_file).get("lora_adapter_metadata", "{}"))
        own = {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}
        config = LoraConfig.model_validate({"peft_type": "LORA"} | own)
    except ValidationError as error:
        raise validation_error(adapter.weight_file, error) from None
    except (ValueError, AttributeError):
        raise SetupError(f"The lora_adapter_metadata of {adapter.name} is not a JSON object.") from None
    config.check_supported(adapter.name)
    return config if own else None


def _apply_parts(
    adapter: Adapter, config: LoraConfig | None, module: str, parts: dict[str, LazyTensor], base: LazyTensor
) -> LazyTensor:
    if diff := parts.get("diff"):
        return LazyTensor(diff.shape, lambda: base.read().float() + diff.read().float())

    down, up = parts.get("down"), parts.get("up")
    if down is None or up is None or not can_multiply(up, down):
        raise SetupError(f"{adapter.name} has no matching down and up matrices for {module}.")
    rank = down.shape[0]
    if "alpha" in parts:
        scale = parts["alpha"].read().item() / rank
    elif config is not None:
        scale = config.scale(module, rank)
    else:
        scale = 1.0
    merged = LowRankUpdate(down, up, scale, parts.get("magnitude")).merged_with(base)
    if "dora_scale" in parts:
        return LazyTensor(merged.shape, partial(_apply_dora_scale, base, merged, parts["dora_scale"]))
    return merged


def _apply_dora_scale(base: LazyTensor, merged: LazyTensor, dora_scale: LazyTensor) -> Tensor:
    """Give each row, or each column, its trained length.

    ComfyUI divides a row by its length before the update, where PEFT divides by its length after it.
    """
    weight = merged.read()
    if dora_scale.shape[0] == len(weight):
        lengths = base.read().float().norm(dim=1, keepdim=True)
    else:
        lengths = weight.norm(dim=0, keepdim=True)
    lengths += torch.finfo(torch.float32).eps
    weight *= dora_scale.read().float().reshape(lengths.shape) / lengths
    return weight
