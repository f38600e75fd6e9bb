"""Read the tensors that PEFT's `save_pretrained` writes, and apply them as its `merge_and_unload` does."""

import re
from collections import defaultdict
from dataclasses import dataclass

from t5serve.errors import SetupError
from t5serve_export.checkpoint.families.family import Family, standard_name
from t5serve_export.checkpoint.lora.adapter import PEFT_PREFIX, Adapter, LoraConfig
from t5serve_export.checkpoint.lora.update import LowRankUpdate, can_multiply
from t5serve_export.checkpoint.tensor_files import LazyTensor, open_tensors

TASK_HEADS = ("classifier.", "classification_head.")
# PEFT's name for one of a module's LoRA tensors.
LORA_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")


@dataclass(frozen=True)
class _Root:
    """The module that PEFT wrapped, where its names start: the model, a class around it, or its encoder alone."""

    wrapper: str = ""  # the path from that class down to the model
    stack: str = ""  # the path from the model down to that encoder

    def model_name(self, name: str) -> str:
        if not name.startswith(self.wrapper):
            return standard_name(name)
        return standard_name(self.stack + name.removeprefix(self.wrapper))


def apply_peft_adapter(
    base: dict[str, LazyTensor], adapter: Adapter, config: LoraConfig, family: Family
) -> dict[str, LazyTensor]:
    """The weights that the adapter changes or adds, by transformers' names."""
    updates, replacements = _open_adapter(adapter, config)
    root = _find_root(list(updates), base, family)
    updates = {root.model_name(name): update for name, update in updates.items()}
    replacements = {root.model_name(name): tensor for name, tensor in replacements.items()}

    changed = {}
    for name in replacements | updates:
        if name in base and name in updates:
            changed[name] = updates[name].merged_with(replacements.get(name) or base[name])
        elif name in base or (name.startswith(TASK_HEADS) and name not in updates):
            changed[name] = replacements[name]
        elif not family.only_in_decoder(name):  # without --decoder, those may not have been fetched
            raise adapter.mismatch_error(f"the model has no {name}")
    for name in _targeted_weights(base, config, family):
        if name not in updates:  # so it was made for a model with the same shapes and fewer layers
            raise adapter.mismatch_error(f"it targets {name}, but has nothing for it")
    return changed


def _find_root(names: list[str], base: dict[str, LazyTensor], family: Family) -> _Root:
    """The outermost root at which the model has every updated weight, or else the model itself."""
    parts = names[0].split(".")
    for depth in range(len(parts)):
        wrapper = "".join(f"{part}." for part in parts[:depth])
        for stack in ("", "encoder."):
            root = _Root(wrapper, stack)
            if all(name in base or family.only_in_decoder(name) for name in map(root.model_name, names)):
                return root
    return _Root()


def _open_adapter(adapter: Adapter, config: LoraConfig) -> tuple[dict[str, LowRankUpdate], dict[str, LazyTensor]]:
    """The low-rank updates, and the tensors that were trained whole, by PEFT's name for the base weight."""
    parts_by_module: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    replacements = {}
    for saved_name, tensor in open_tensors([adapter.weight_file]).items():
        name = saved_name.removeprefix(PEFT_PREFIX)
        if match := LORA_TENSOR.fullmatch(name):
            parts_by_module[match["module"]][match["part"]] = tensor
        else:
            replacements[name.replace(".base_layer.", ".")] = tensor
    if not parts_by_module:
        raise SetupError(f"{adapter.weight_file} holds no LoRA tensors.")

    updates = {}
    for module, parts in parts_by_module.items():
        down = parts.get("A") or parts.get("embedding_A")
        up = parts.get("B") or parts.get("embedding_B")
        if down is None or up is None or not can_multiply(up, down):
            raise SetupError(f"{adapter.weight_file} has no matching lora_A and lora_B for {module}.")
        updates[f"{module}.weight"] = LowRankUpdate(
            down,
            up,
            scale=config.scale(module, rank=down.shape[0]),
            transposed="embedding_A" in parts,
            magnitude=parts.get("magnitude_vector"),
        )
    return updates, replacements


def _targeted_weights(base: dict[str, LazyTensor], config: LoraConfig, family: Family) -> list[str]:
    """The encoder's weights that `target_modules` names, where no other setting narrows it."""
    if not isinstance(config.target_modules, list) or config.exclude_modules or config.layers_to_transform is not None:
        return []
    endings = tuple(f".{target}.weight" for target in config.target_modules)
    return [name for name in base if family.encoder.owns(name) and name.endswith(endings)]
