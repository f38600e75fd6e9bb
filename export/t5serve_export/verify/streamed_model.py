"""A transformers model that holds one module's weights at a time, so that any size can be checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from t5serve_export import progress
from t5serve_export.checkpoint.families.family import standard_name
from t5serve_export.checkpoint.loader import Checkpoint
from t5serve_export.checkpoint.tensor_files import LazyTensor
from t5serve_export.streaming import stream_weights


def load_streamed(checkpoint: Checkpoint, class_name: str) -> Any:
    """transformers' own model, built from the checkpoint's config, and run in float32."""
    model_class = getattr(transformers, class_name)
    config = model_class.config_class.from_dict(dict(checkpoint.config), attn_implementation="eager")
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    with _parameters_without_data():
        model = model_class(config)

    stream_weights(model, partial(_read_parameter, checkpoint.tensors, model))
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


def _read_parameter(tensors: dict[str, LazyTensor], model: Any, name: str) -> Tensor:
    if tensor := tensors.get(standard_name(name)):
        return tensor.read()
    if name == "lm_head.weight":  # tied
        return tensors["decoder.embed_tokens.weight"].read()
    # Marian's checkpoints leave out its sinusoids.
    sinusoids: Tensor = model.get_submodule(name.removesuffix(".weight")).create_weight()
    return sinusoids
