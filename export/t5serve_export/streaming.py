"""Run a torch model that holds one module's weights at a time, so that it may be larger than memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def stream_weights(model: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Make each module `read` its parameters by name just before it runs in float32, and drop them afterwards."""
    for module_name, module in model.named_modules(remove_duplicate=False):
        for name, _ in list(module.named_parameters(recurse=False)):
            _drop_parameter(module, name)
            module.register_forward_pre_hook(partial(_before_forward, name, partial(read, f"{module_name}.{name}")))
            module.register_forward_hook(partial(_after_forward, name))


def _before_forward(name: str, read: Callable[[], Tensor], module: nn.Module, _inputs: object) -> None:
    weight = read()
    # A table can take gigabytes in float32, so only the rows that are looked up are converted.
    if not isinstance(module, nn.Embedding) or weight.element_size() != 2:
        weight = weight.float()
    setattr(module, name, nn.Parameter(weight, requires_grad=False))


def _after_forward(name: str, module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    _drop_parameter(module, name)
    return output.float()


def _drop_parameter(module: nn.Module, name: str) -> None:
    """Leave a tensor that takes no memory, but has the shape, type and device that transformers' code looks at."""
    placeholder = torch.zeros(()).expand(getattr(module, name).shape)
    setattr(module, name, nn.Parameter(placeholder, requires_grad=False))
