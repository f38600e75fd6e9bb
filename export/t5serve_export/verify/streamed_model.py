"""A transformers model that holds one module's weights at a time, so that any size can be checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from t5serve_export import progress
from t5serve_export.checkpoint.families.family import standard_name
from t5serve_export.checkpoint.loader import Checkpoint
from t5serve_export.checkpoint.tensor_files import LazyTensor


def load_streamed(checkpoint: Checkpoint, class_name: str) -> Any:
    """transformers' own model, built from the checkpoint's config, and run in float32.

    Each module reads its weights just before it runs, and drops them afterwards.
    """
    model_class = getattr(transformers, class_name)
    config = model_class.config_class.from_dict(dict(checkpoint.config), attn_implementation="eager")
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    with _parameters_without_data():
        model = model_class(config)

    for module_name, module in model.named_modules(remove_duplicate=False):
        parameter_names = [name for name, _ in module.named_parameters(recurse=False)]
        for name in parameter_names:
            _set_parameter(module, name, _placeholder(getattr(module, name).shape))
            saved_name = standard_name(f"{module_name}.{name}")
            module.register_forward_pre_hook(partial(_read_parameter, checkpoint.tensors, saved_name))
            module.register_forward_hook(partial(_drop_parameter, name))
    _report_progress(model)
    if "final_logits_bias" in checkpoint.tensors and hasattr(model, "final_logits_bias"):
        model.final_logits_bias = checkpoint.tensors["final_logits_bias"].read().float()
    return model.eval()


def _report_progress(model: nn.Module) -> None:
    for stack in model.modules():
        for layers in stack.children():
            if isinstance(layers, nn.ModuleList) and isinstance(layers[0], transformers.GradientCheckpointingLayer):
                for index, layer in enumerate(layers):
                    layer.register_forward_hook(partial(_report_layer, index + 1, len(layers)))


def _report_layer(number: int, num_layers: int, *_: object) -> None:
    progress.report(f"layer {number} of {num_layers}", number, num_layers)


@contextmanager
def _parameters_without_data() -> Iterator[None]:
    """Put new parameters on the meta device. Unlike `torch.device("meta")`, this leaves the buffers alone."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _read_parameter(tensors: dict[str, LazyTensor], saved_name: str, module: Any, _inputs: object) -> None:
    name = saved_name.rpartition(".")[2]
    if saved_name in tensors:
        weight = tensors[saved_name].read()
    elif saved_name == "lm_head.weight":  # tied
        weight = tensors["decoder.embed_tokens.weight"].read()
    else:
        weight = module.create_weight()  # Marian's sinusoids, which checkpoints leave out
    # A table can take gigabytes in float32, so only the rows that are looked up are converted.
    if not isinstance(module, nn.Embedding) or weight.element_size() != 2:
        weight = weight.float()
    _set_parameter(module, name, weight)


def _drop_parameter(name: str, module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    _set_parameter(module, name, _placeholder(getattr(module, name).shape))
    return output.float()


def _placeholder(shape: torch.Size) -> Tensor:
    """A tensor that takes no memory, but has the shape, type and device that transformers' code looks at."""
    return torch.zeros(()).expand(shape)


def _set_parameter(module: nn.Module, name: str, tensor: Tensor) -> None:
    setattr(module, name, nn.Parameter(tensor, requires_grad=False))
