"""`Family` describes one kind of checkpoint: how to read its config, and what it names its weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from t5serve.bundle.manifest import Activation, Architecture
from t5serve.errors import SetupError

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
LAYER_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
# An encoder and a decoder share one table of token embeddings, unless the checkpoint has one for each.
TIED_TOKEN_TABLES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@dataclass(frozen=True)
class StackFormat:
    """How a checkpoint stores one stack: its encoder or its decoder."""

    read: Callable[[dict[str, Any]], Architecture]
    reference: str  # transformers' class
    scope: tuple[str, ...]  # a tensor whose name starts so must have a name in our model
    module_names: Mapping[str, str]  # transformers' -> ours. {} is a layer's index.
    tensor_names: Mapping[str, str] = field(default_factory=dict)  # the same, for a tensor in no module
    unused: tuple[str, ...] = ()

    def owns(self, name: str) -> bool:
        return name.startswith(self.scope) and name not in self.unused

    def model_name(self, name: str) -> str | None:
        if name in self.tensor_names:
            return self.tensor_names[name]
        module, _, parameter = name.rpartition(".")
        pattern = LAYER_INDEX.sub("{}", module, count=1)
        if pattern not in self.module_names:
            return None
        our_module = self.module_names[pattern].format(*LAYER_INDEX.findall(module))
        return f"{our_module}.{parameter}"

    def checkpoint_name(self, model_name: str) -> str:
        """The checkpoint's name for one of our model's tensors, for error messages."""
        our_module, _, parameter = model_name.rpartition(".")
        indices = LAYER_INDEX.findall(model_name)
        matches = []
        for theirs, ours in self.module_names.items():
            if ours.format(*indices, None) == our_module:
                matches.append(f"{theirs.format(*indices)}.{parameter}")
        return " or ".join(matches) or model_name


@dataclass(frozen=True)
class Family:
    encoder: StackFormat
    decoder: StackFormat | None = None
    tied_names: tuple[str, ...] = ()

    def has_in_stacks(self, name: str) -> bool:
        return name in self.tied_names or self.encoder.owns(name) or self.only_in_decoder(name)

    def only_in_decoder(self, name: str) -> bool:
        return self.decoder is not None and self.decoder.owns(name) and name not in self.tied_names

    def needs(self, saved_name: str, *, decoder: bool) -> bool:
        """Whether an export reads this tensor. Even without the decoder, /bias shows its tables."""
        name = standard_name(saved_name)
        return decoder or not self.only_in_decoder(name) or "relative_attention_bias" in name


def standard_name(name: str) -> str:
    """A tensor's name in transformers' base model.

    A model with a task's head puts a prefix before those names, and early BERTs say gamma and beta.
    """
    name = re.sub(r"^(model|bert|mpnet|transformer)\.", "", name)
    name = re.sub(r"\.gamma$", ".weight", name)
    return re.sub(r"\.beta$", ".bias", name)


def read_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise SetupError(f"The activation {name!r} is not supported. Known: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def in_layers(their_layers: str, names: Mapping[str, str]) -> dict[str, str]:
    """Turn a table of names within one layer into one for the whole stack."""
    return {f"{their_layers}.{{}}.{theirs}": f"layers.{{}}.{ours}" for theirs, ours in names.items()}
