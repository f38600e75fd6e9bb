"""Turn each traced step into ONNX nodes."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx, nn

from t5serve.bundle.manifest import Precision
from t5serve.runtime.layout import PADDED_LAYOUT, round_up
from t5serve.runtime.packing import live_rows_input, tap_width
from t5serve_export.graph import functions, pad_basis, trace
from t5serve_export.graph.builder import ARITHMETIC, GraphBuilder
from t5serve_export.graph.functions import FLOAT
from t5serve_export.graph.int8 import SCALE_DEPTH
from t5serve_export.graph.weights import COLUMN_MULTIPLE
from t5serve_export.model import packed
from t5serve_export.model.blocks import Stack
from t5serve_export.model.encoder import Encoder

ABSENT = ""  # an optional input of a node


class Translator:
    def __init__(self, model: Stack, precision: Precision, graph: GraphBuilder, tensor_names: Collection[str]) -> None:
        """`tensor_names` are those in the file of weights."""
        self._model = model
        self._precision = precision
        self._graph = graph
        self._tensor_names = tensor_names

    def translate(self, traced: fx.Graph) -> dict[str, str]:
        """Add the traced steps to the graph. Returns each output's value, by its name."""
        inputs, *steps, output = traced.nodes
        values: dict[fx.Node, Any] = {}
        for step in steps:
            if step.args[0] is inputs:  # inputs["name"]
                values[step] = self._graph.input(step.args[1])
                continue
            arguments = fx.map_arg(step.args, values.__getitem__)
            keywords = fx.map_arg(step.kwargs, values.__getitem__)
            if step.op == "call_module":
                values[step] = self._module(step, arguments[0], keywords)
            elif step.target is packed.edit_and_take_rows:
                values[step] = self._site(step, arguments, keywords)
            else:
                values[step] = self._function(step.target, arguments, keywords)
        return {name: values[step] for name, step in output.args[0].items()}

    def _module(self, step: fx.Node, x: str, folded: Mapping[str, Any]) -> str | list[str]:
        name = str(step.target)
        match module := self._model.get_submodule(name):
            case nn.Linear():
                return self._linear(step, module, x, folded)
            case nn.Embedding():
                return self._graph.op("Cast", self._graph.op("Gather", name, x), to=FLOAT)
            case nn.RMSNorm():
                return self._graph.op("RMSNormalization", x, f"{name}.weight", epsilon=module.eps)
            case nn.LayerNorm():
                weights = [f"{name}.weight", f"{name}.bias"]
                return self._graph.op("LayerNormalization", x, *weights, epsilon=module.eps)
        raise NotImplementedError(f"{module} has no form in the graph")

    def _linear(self, step: fx.Node, module: nn.Linear, x: str, folded: Mapping[str, Any]) -> str | list[str]:
        layers = trace.merged_layers(step)
        name = "+".join(layers)
        width = len(layers) * module.out_features
        depth = module.in_features
        panels, scales, smoothing, bias = [
            f"{name}.{kind}" if f"{name}.{kind}" in self._tensor_names else ABSENT
            for kind in ("panels", "scales", "smoothing", "bias")
        ]

        is_gate = any(user.kwargs.get("gate") is step for user in step.users)
        reads_gated_product = "gate" in _producer_of(step.all_input_nodes[0]).kwargs
        linear = functions.Linear(
            int8=scales != ABSENT,
            fills_panels=width % COLUMN_MULTIPLE == 0,
            bias=bias != ABSENT,
            activation=folded.get("activation"),
            gate="gate" in folded,
            residual="residual" in folded,
            norm="norm" in folded,
            shrinks=is_gate or ("residual" in folded and not reads_gated_product),
        )
        inputs = [x, panels, scales, smoothing, bias, folded.get("gate", ABSENT), folded.get("residual", ABSENT)]
        attributes: dict[str, Any] = {
            "shape": [round_up(depth, SCALE_DEPTH) if linear.int8 else depth, width],
            "width": width,
            "activation": linear.activation_number,
            "may_round_inputs": int(self._precision == "bf16"),
            "pad_tolerance": pad_basis.TOLERANCES[self._precision],
        }
        norm = folded.get("norm")
        inputs.append(f"{norm}.weight" if norm else ABSENT)
        if name.startswith("layers."):  # as in layers.3.attention.output
            inputs += [self._live_rows(int(name.split(".")[1])), ABSENT, self._pad_ranges(depth, width)]
        elif name == "head":
            inputs += [ABSENT, self._graph.input("read_columns")]
        if norm:
            return self._graph.call(linear, inputs, 2, epsilon=self._model.get_submodule(norm).eps, **attributes)
        return self._graph.call(linear, inputs, **attributes)[0]

    def _site(self, step: fx.Node, arguments: Any, folded: Mapping[str, Any]) -> list[str]:
        tensor, edits, rows = arguments
        arch = self._model.arch
        width = tap_width(rows, arch)
        is_stream = rows.startswith("hidden_states")
        norm = folded.get("norm")
        site = functions.Site(
            narrow=not is_stream, shrunk="gate" in step.all_input_nodes[0].kwargs, norm=norm is not None
        )
        norm_inputs = [folded["normed"], f"{norm}.weight"] if norm else [ABSENT, ABSENT]
        inputs = [tensor, rows, *norm_inputs, *edits]
        outputs = self._graph.call(site, inputs, 3 if norm else 2, epsilon=arch.norm_epsilon)
        self._graph.declare_in_place(tensor, outputs[0], FLOAT if is_stream else ARITHMETIC, width)
        if norm:
            self._graph.declare_in_place(folded["normed"], outputs[2], FLOAT, width)
        return outputs

    def _live_rows(self, layer: int) -> str:
        return self._graph.input(live_rows_input(layer)) if isinstance(self._model, Encoder) else ABSENT

    def _pad_ranges(self, depth: int, width: int) -> str:
        """A layer's `pad_ranges`. Every encoder's graph has that input, but only wide layers read it."""
        if not isinstance(self._model, Encoder):
            return ABSENT
        pad_ranges = self._graph.input(pad_basis.PAD_RANGES)
        benefits = pad_basis.model_benefits(self._model.arch) and pad_basis.layer_benefits(depth, width)
        return pad_ranges if benefits else ABSENT

    def _read_rows(self, layer: int) -> str:
        is_encoders_last = isinstance(self._model, Encoder) and layer == self._model.arch.num_layers - 1
        return self._graph.input("read_rows") if is_encoders_last else ABSENT

    def _function(self, target: object, arguments: Any, keywords: Mapping[str, Any]) -> Any:
        graph = self._graph
        match target, arguments:
            case packed.AttentionInputs, names:
                return packed.AttentionInputs(*names)
            case packed.Edits, names:
                return packed.Edits(*names)
            case packed.attend_packed, (queries, keys, values, inputs):
                prefix = inputs.key_rows.removesuffix("key_rows")
                padded_layout = [graph.input(prefix + name) for name in PADDED_LAYOUT]
                attention = functions.RelativeAttention(keywords["num_heads"], merged=keys is None)
                tensors = [queries, keys or ABSENT, values or ABSENT]
                attributes = {"layer": keywords["layer"], "scale": keywords["scale"]}
                hints = [self._live_rows(keywords["layer"]), self._read_rows(keywords["layer"])]
                return graph.call(attention, [*tensors, *inputs, *padded_layout, *hints], **attributes)[0]
            case packed.take_rows, (tensor, rows):
                # Not a function, since it has no native kernel: onnxruntime runs a function's body after all native
                # operators that are ready, which would keep every layer's tapped tensors alive to the end.
                return graph.op("Cast", graph.op("Gather", tensor, rows), to=FLOAT)
            case trace.take_thirds, _:
                return graph.call(functions.TakeThirds(self._model.arch.attention_width), arguments, 3)
            case packed.write_rows, (cache, rows, first, second):
                return graph.op("ScatterND", cache, rows, graph.op("Concat", first, second, axis=0))
            case packed.average_rows, (tensor, rows, weights):
                return graph.op("MatMul", weights, graph.op("Gather", tensor, rows))
            case operator.add, (left, right):
                return graph.op("Add", left, right)
            case operator.mul, (tensor, number):
                return graph.op("Mul", tensor, graph.op("Constant", value_float=float(number)))
            case "float", (tensor,):
                return graph.op("Cast", tensor, to=FLOAT)
            case torch.log_softmax, (tensor,):
                return graph.op("LogSoftmax", tensor, axis=keywords["dim"])
            case torch.gather, (tensor, axis, indices):
                return graph.op("GatherElements", tensor, indices, axis=axis)
            case torch.topk, (tensor, count):
                return graph.op_with_outputs("TopK", [tensor, count], 2)
            case operator.getitem, (outputs, index):
                return outputs[index]
        raise NotImplementedError(f"{target} has no form in the graph")


def _producer_of(value: fx.Node) -> fx.Node:
    """The step that computes a value, behind the site that may edit it."""
    if value.target is operator.getitem and value.all_input_nodes[0].target is packed.edit_and_take_rows:
        return value.all_input_nodes[0].all_input_nodes[0]
    return value
