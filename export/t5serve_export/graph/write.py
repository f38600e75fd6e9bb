"""Write an encoder's or a decoder's files: its weights, one tensor at a time, and the graphs that read them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from onnx import TensorProto
from torch import Tensor, nn

from t5serve.bundle.folder import StackFiles
from t5serve.bundle.manifest import Precision
from t5serve_export import progress
from t5serve_export.graph.builder import GraphBuilder
from t5serve_export.graph.functions import FLOAT
from t5serve_export.graph.int8 import choose_smoothing, to_int8_panels
from t5serve_export.graph.trace import merged_layers, trace
from t5serve_export.graph.translate import Translator
from t5serve_export.graph.weights import HALF_TYPES, ONNX_TYPES, WeightsFile, narrow, to_panels
from t5serve_export.model.blocks import Stack


def write_stack(
    model: Stack,
    weights: Mapping[str, Tensor],
    precision: Precision,
    input_sizes: Mapping[str, Tensor],
    folder: Path,
    files: StackFiles,
) -> None:
    """Write the weights and the graphs. `model` is on the meta device, and `weights` is its lazy state dict.

    int8 needs `input_sizes`: see calibration.py.
    """
    steps = [step for step in trace(model).nodes if step.op == "call_module"]
    with (folder / files.weights).open("wb") as file:
        weights_file = WeightsFile(file, files.weights)
        for index, step in enumerate(steps):
            progress.report("writing the weights", index, len(steps))
            name = str(step.target)
            match model.get_submodule(name):
                case nn.Linear():
                    _write_linear(weights_file, weights, merged_layers(step), precision, input_sizes)
                case nn.Embedding():
                    weights_file.add(name, narrow(weights[f"{name}.weight"], precision))
        for name, module in model.named_modules():
            if isinstance(module, nn.RMSNorm | nn.LayerNorm):
                for parameter, _ in module.named_parameters(prefix=name):
                    weights_file.add(parameter, weights[parameter].float())
    write_graphs(model, weights_file.initializers, precision, folder, files)


def write_graphs(
    model: Stack, initializers: Sequence[TensorProto], precision: Precision, folder: Path, files: StackFiles
) -> None:
    """Write the graphs over a finished file of weights, whose tensors are the `initializers`."""
    graph = GraphBuilder(cache_width=model.arch.attention_width)
    outputs = Translator(model, precision, graph, {tensor.name for tensor in initializers}).translate(trace(model))
    (folder / files.graph).write_bytes(graph.build(outputs, initializers, FLOAT).SerializeToString())
    if precision in HALF_TYPES:
        # The same nodes and weights, with functions that compute in 16 bits. Only a GPU gains by that.
        half_graph = graph.build(outputs, initializers, ONNX_TYPES[HALF_TYPES[precision]])
        (folder / files.half_graph).write_bytes(half_graph.SerializeToString())


def _write_linear(
    file: WeightsFile,
    weights: Mapping[str, Tensor],
    layers: Sequence[str],
    precision: Precision,
    input_sizes: Mapping[str, Tensor],
) -> None:
    """Store one linear layer, or several merged ones with their outputs side by side."""

    def joined(kind: str) -> Tensor:
        tensors = [weights[f"{layer}.{kind}"] for layer in layers]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    name = "+".join(layers)
    weight = joined("weight")
    if precision == "int8":
        smoothing = choose_smoothing(weight, input_sizes[layers[0]])
        levels, scales = to_int8_panels(weight, smoothing)
        file.add(f"{name}.smoothing", smoothing)
        file.add(f"{name}.panels", levels)
        file.add(f"{name}.scales", scales)
    else:
        file.add(f"{name}.panels", to_panels(narrow(weight, precision)))
    if f"{layers[0]}.bias" in weights:
        file.add(f"{name}.bias", joined("bias").float())
