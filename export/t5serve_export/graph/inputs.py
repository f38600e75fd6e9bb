"""A batch as the arguments of `Encoder.forward`."""

from collections.abc import Mapping
from typing import Any

import torch

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.interface import ENCODER_TAPS
from t5serve.runtime.packing import tap_input, tap_names
from t5serve_export.model.attention import Layout


def as_arguments(arch: Architecture, inputs: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    return {
        "input_ids": tensors["input_ids"],
        "layout": Layout(*(tensors[name] for name in Layout._fields)),
        "head_mask": tensors["head_mask"],
        "taps": {name: tensors[tap_input(name)] for name in tap_names(ENCODER_TAPS, arch.num_layers)},
        **({"positions": tensors["positions"]} if arch.num_positions else {}),
    }
