"""A family of checkpoints is a reader for its config and a table of its weights' names."""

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
PARAMETERS = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}  # early BERTs say gamma, beta


@dataclass(frozen=True)
class StackFormat:
    """How a checkpoint stores one stack: its encoder or its decoder."""

    read: Callable[[dict[str, Any]], Architecture]
    scope: tuple[str, ...]  # a tensor whose name starts so must be in `names`
    names: Mapping[str, str]  # the checkpoint's module -> ours. {} is a layer's index.
    reference: str  # transformers' class
    whole_names: Mapping[str, str | None] = field(default_factory=dict)  # the same for one tensor; None skips it

    def owns(self, name: str) -> bool:
        return _unwrap(name).startswith(self.scope) and self.whole_names.get(_unwrap(name), "") is not None

    def our_name(self, name: str) -> str | None:
        if _unwrap(name) in self.whole_names:
            return self.whole_names[_unwrap(name)]
        module, _, parameter = _unwrap(name).rpartition(".")
        pattern = re.sub(r"\.\d+\.", ".{}.", module, count=1)
        if pattern not in self.names or parameter not in PARAMETERS:
            return None
        return f"{self.names[pattern].format(*re.findall(r'[.]([0-9]+)[.]', module))}.{PARAMETERS[parameter]}"


@dataclass(frozen=True)
class Family:
    encoder: StackFormat
    decoder: StackFormat | None = None


def read_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise SetupError(f"The activation {name!r} is not supported. Known: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def in_layers(theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{theirs}.{{}}.{name}": f"layers.{{}}.{ours}" for name, ours in names.items()}


def _unwrap(name: str) -> str:
    """A model with a task's head on it puts a prefix before the names of its body."""
    return re.sub(r"^(model|bert|mpnet|transformer)\.", "", name)
