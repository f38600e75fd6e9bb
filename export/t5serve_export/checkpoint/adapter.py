"""Find a PEFT LoRA and read its config. `lora.py` merges it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from t5serve.bundle.options import public_name
from t5serve.errors import SetupError
from t5serve_export.checkpoint.repository import Repository

CONFIG = "adapter_config.json"

# Settings that matter only in training, or whose effect the adapter's tensors show.
HARMLESS = {
    "auto_mapping",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "runtime_config",
    "task_type",
    "use_dora",
}


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None  # a pattern of modules' names -> their own alpha
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None


@dataclass(frozen=True)
class Adapter:
    name: str
    config: LoraConfig
    weight_file: Path


def fetch_adapter(repository: Repository, subfolder: Path) -> Adapter:
    if not repository.has(subfolder / CONFIG):
        raise repository.lacks(f"{subfolder / CONFIG}, so it is not a PEFT adapter.")
    config = repository.read(subfolder / CONFIG, LoraConfig)
    for setting, value in (config.model_extra or {}).items():
        if value and setting not in HARMLESS:
            raise _unsupported(repository, setting)
    # PiSSA, OLoRA, LoftQ and their like also change the base weights, in ways that are not saved.
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise _unsupported(repository, f"init_lora_weights={config.init_lora_weights}")

    weights = subfolder / "adapter_model.safetensors"
    if not repository.has(weights) and repository.has(weights.with_suffix(".bin")):
        weights = weights.with_suffix(".bin")
    return Adapter(public_name(repository.name), config, repository.fetch(weights).absolute())


def open_base_model(adapter: Adapter) -> Repository:
    remedy = "Name the base model as MODEL, and the adapter with --adapter."
    if not adapter.config.base_model_name_or_path:
        raise SetupError(f"The adapter {adapter.name} does not name its base model. {remedy}")
    try:
        return Repository(adapter.config.base_model_name_or_path, adapter.config.revision)
    except SetupError as error:
        raise type(error)(f"{adapter.name} is an adapter, and needs its base model. {error} {remedy}") from None


def _unsupported(repository: Repository, setting: str) -> SetupError:
    return SetupError(
        f"The adapter {repository.name} sets {setting}, which t5serve cannot merge. "
        "Merge it with PEFT's merge_and_unload(), and export the saved model."
    )
