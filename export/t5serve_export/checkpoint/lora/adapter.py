"""Find an adapter's files, and read its PEFT config."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from t5serve.bundle.options import public_name
from t5serve.errors import SetupError
from t5serve_export.checkpoint.repository import Repository

PEFT_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."  # before the names of the tensors that PEFT saves

# Settings that matter only in training, or whose effect the adapter's tensors show.
IGNORED_SETTINGS = {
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

    def check_supported(self, adapter_name: str) -> None:
        unsupported = [
            name for name, value in (self.model_extra or {}).items() if value and name not in IGNORED_SETTINGS
        ]
        # PiSSA, OLoRA, LoftQ and their like also change the base weights, in ways that are not saved.
        if self.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
            unsupported.append(f"init_lora_weights={self.init_lora_weights}")
        if unsupported:
            raise SetupError(
                f"The adapter {adapter_name} sets {unsupported[0]}, which t5serve cannot merge. "
                "Merge it with PEFT's merge_and_unload(), and export the saved model."
            )

    def scale(self, module: str, rank: int) -> float:
        alpha = self.lora_alpha
        for pattern, own_alpha in (self.alpha_pattern or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own_alpha
                break
        if self.use_rslora:
            return alpha / math.sqrt(rank)
        return alpha / rank


@dataclass(frozen=True)
class Adapter:
    name: str
    config: LoraConfig | None  # None for a single file
    weight_file: Path
    strength: float = 1.0

    def mismatch_error(self, cause: str) -> SetupError:
        """The error for an adapter whose names or shapes are not the model's."""
        base = (self.config and self.config.base_model_name_or_path) or "another model"
        return SetupError(f"The adapter {self.name} was made for {base}, and does not fit this model: {cause}.")


def fetch_named_adapter(location: str) -> Adapter:
    """The adapter that --adapter names: a file, a folder or a Hugging Face id."""
    path = Path(location)
    if path.is_file():
        return Adapter(path.name, None, path)
    if path.suffix == ".safetensors" and not path.exists():
        raise SetupError(f"--adapter names {location}, and there is no such file.")
    return fetch_peft_adapter(Repository(location), Path())


def fetch_peft_adapter(repository: Repository, subfolder: Path) -> Adapter:
    if not repository.has(subfolder / PEFT_CONFIG):
        hint = "For a LoRA that is one file, give --adapter that file's path."
        raise repository.not_found(f"{subfolder / PEFT_CONFIG}, so it is not a PEFT adapter. {hint}")
    config = repository.read(subfolder / PEFT_CONFIG, LoraConfig)
    config.check_supported(repository.name)

    weights = subfolder / "adapter_model.safetensors"
    if not repository.has(weights) and repository.has(weights.with_suffix(".bin")):
        weights = weights.with_suffix(".bin")
    return Adapter(public_name(repository.name), config, repository.fetch(weights).absolute())


def open_base_model(adapter: Adapter) -> Repository:
    hint = "Name the base model as MODEL, and the adapter with --adapter."
    if not adapter.config or not adapter.config.base_model_name_or_path:
        raise SetupError(f"The adapter {adapter.name} does not name its base model. {hint}")
    try:
        return Repository(adapter.config.base_model_name_or_path, adapter.config.revision)
    except SetupError as error:
        raise type(error)(f"{adapter.name} is an adapter, and needs its base model. {error} {hint}") from None
