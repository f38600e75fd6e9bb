"""Collect an ONNX graph's nodes, inputs and functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from t5serve_export.graph.functions import DOMAIN, FLOAT, OPSETS, Function, overload

IR_VERSION = 11
OPSET_IMPORTS = [helper.make_opsetid(domain, version) for domain, version in (OPSETS | {DOMAIN: 1}).items()]
INT64: int = TensorProto.INT64
ARITHMETIC = -1  # stands for the type that a graph computes in

# By the last part of an input's name: its type and rank. Sizes are left open.
REQUIRED_INPUTS = {
    "input_ids": (INT64, 1),
    "positions": (INT64, 1),
    "token_type_ids": (INT64, 1),
    "query_starts": (INT64, 1),
    "first_positions": (INT64, 1),
    "num_keys": (INT64, 1),
    "key_rows": (INT64, 2),
    "key_positions": (INT64, 3),
    "bias_tables": (FLOAT, 3),
    "bucket_lookup": (INT64, 1),
    "head_mask": (FLOAT, 3),
    "read_rows": (INT64, 1),
    "source_encoding": (FLOAT, 2),
    "cache": (ARITHMETIC, 2),
    "written_rows": (INT64, 2),
    "scored_ids": (INT64, 2),
    "num_best": (INT64, 1),
}
# These default to an empty tensor, which spares the server from feeding a hundred of them to every run.
OPTIONAL_INPUTS = {
    "rows": (INT64, 1),
    "edited_rows": (INT64, 1),
    "source_rows": (INT64, 1),
    "choices": (INT64, 1),
    "scales": (FLOAT, 2),
    "shifts": (FLOAT, 2),
    "num_live_rows": (INT64, 1),
    "read_columns": (INT64, 1),
    "pad_ranges": (INT64, 2),
    "mean_rows": (INT64, 2),
    "mean_weights": (FLOAT, 3),
    "query_rows": (INT64, 3),
    "query_positions": (INT64, 4),
    "token_slots": (INT64, 1),
    "plain_positions": (INT64, 3),
    "is_plain": (TensorProto.BOOL, 1),
    "has_pads": (TensorProto.BOOL, 1),
}
OUTPUT_TYPES = {"best_ids": INT64, "updated": ARITHMETIC}  # all others are float32


class GraphBuilder:
    """An ONNX graph under construction. Its methods take and return the names of values."""

    def __init__(self, cache_width: int) -> None:
        self._cache_width = cache_width
        self._nodes: list[NodeProto] = []
        self._inputs: dict[str, None] = {}  # an ordered set, as the next is
        self._functions: dict[Function, None] = {}
        self._in_place: list[tuple[str, str, int, int]] = []

    def input(self, name: str) -> str:
        self._inputs[name] = None
        return name

    def declare_in_place(self, before: str, after: str, element_type: int, width: int) -> None:
        """Declare that two values have one shape. Only then does onnxruntime work in place."""
        self._in_place.append((before, after, element_type, width))

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.op_with_outputs(op_type, inputs, 1, **attributes)[0]

    def op_with_outputs(self, op_type: str, inputs: Sequence[str], num_outputs: int, **attributes: Any) -> list[str]:
        name = f"{op_type}_{len(self._nodes)}"
        outputs = [f"{name}_{index}" for index in range(num_outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def call(self, function: Function, inputs: Sequence[str], num_outputs: int = 1, **attributes: Any) -> list[str]:
        self._functions[function] = None
        attributes |= {"domain": DOMAIN, "overload": overload(function)}
        return self.op_with_outputs(type(function).__name__, inputs, num_outputs, **attributes)

    def build(self, outputs: Mapping[str, str], weights: Sequence[TensorProto], arithmetic: int) -> ModelProto:
        """Make the ONNX model. `outputs` maps each output's name to its value."""
        graph = helper.make_graph(self._nodes, "t5serve", [], [], weights)
        public_names = {value: name for name, value in outputs.items()}
        for node in graph.node:
            node.input[:] = [public_names.get(value, value) for value in node.input]
            node.output[:] = [public_names.get(value, value) for value in node.output]

        for name in self._inputs:
            element_type, rank = (REQUIRED_INPUTS | OPTIONAL_INPUTS)[_kind(name)]
            shape: list[int | None] = [None] * rank
            if _kind(name) == "cache":
                shape[1] = self._cache_width  # else ONNX infers a width of 0 for the result of Attention
            graph.input.append(_declare(name, element_type, shape, arithmetic))
            if _kind(name) in OPTIONAL_INPUTS:
                graph.initializer.append(numpy_helper.from_array(default_of(name), name))
        for name in outputs:
            graph.output.append(_declare(name, OUTPUT_TYPES.get(_kind(name), FLOAT), None, arithmetic))
        for before, after, element_type, width in self._in_place:
            for value in (before, after):
                graph.value_info.append(_declare(value, element_type, [f"rows of {before}", width], arithmetic))

        return helper.make_model(
            graph,
            ir_version=IR_VERSION,
            producer_name="t5serve",
            opset_imports=OPSET_IMPORTS,
            functions=[function.define(arithmetic) for function in self._functions],
        )


def default_of(name: str) -> NDArray[Any]:
    """The empty tensor that an optional input is when it is not given."""
    element_type, rank = OPTIONAL_INPUTS[_kind(name)]
    return np.empty([0] + [1] * (rank - 1), helper.tensor_dtype_to_np_dtype(element_type))


def _kind(name: str) -> str:
    return name.rpartition(".")[2].removeprefix("cross_")


def _declare(name: str, element_type: int, shape: Sequence[int | str | None] | None, arithmetic: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, arithmetic if element_type == ARITHMETIC else element_type, shape)
