"""Read the weights back out of a bundle in format 1 or 2, under our model's names.

A released format never changes, so this file states each one's layout itself, and asks nothing of `graph/`.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto
from torch import Tensor

from t5serve.bundle.folder import BIAS, DECODER, ENCODER, Bundle
from t5serve.bundle.manifest import Architecture
from t5serve_export.checkpoint.state_dict import StackName
from t5serve_export.checkpoint.tensor_files import LazyTensor, open_tensors
from t5serve_export.checkpoint.weights import StackWeights

Tensors = dict[str, LazyTensor]

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.INT8: torch.int8,
}
# In 16 bits, format 1 stores each projection into the residual stream at 1/64 of its size.
HEADROOM = 64


def stored_weights(bundle: Bundle, stack: StackName) -> Mapping[str, Tensor]:
    """The `state_dict` of our Encoder or Decoder. A tensor is read only when it is looked up."""
    manifest = bundle.manifest
    files, arch = ENCODER, manifest.architecture
    if stack == "decoder":
        assert manifest.decoding
        files, arch = DECODER, manifest.decoding.architecture

    graph = onnx.load_from_string(bundle.read(files.graph)).graph
    stored = {}
    for initializer in graph.initializer:
        read = partial(_read_initializer, initializer, bundle.folder / files.weights)
        stored[initializer.name] = LazyTensor(tuple(initializer.dims), read)

    if manifest.format_version == 1:
        tensors = _format_1(graph, stored, arch, stack)
    else:
        tensors = _format_2(graph, stored)
    return StackWeights(tensors | _bias_tables(bundle, arch, stack))


def _read_initializer(initializer: TensorProto, weights_file: Path) -> Tensor:
    if initializer.external_data:
        external = {entry.key: entry.value for entry in initializer.external_data}
        content = np.fromfile(weights_file, np.uint8, count=int(external["length"]), offset=int(external["offset"]))
    else:
        content = np.frombuffer(initializer.raw_data, np.uint8).copy()
    return torch.from_numpy(content).view(TORCH_TYPES[initializer.data_type]).reshape(*initializer.dims)


def _bias_tables(bundle: Bundle, arch: Architecture, stack: StackName) -> Tensors:
    def read(index: int) -> Tensor:
        return open_tensors([bundle.folder / BIAS])[f"{stack}.tables"].read()[index]

    shape = (arch.num_buckets, arch.num_heads)
    return {f"biases.{index}.weight": LazyTensor(shape, partial(read, index)) for index in range(arch.num_bias_tables)}


def _format_2(graph: onnx.GraphProto, stored: Tensors) -> Tensors:
    """Format 2's tensors. A linear layer's weight is in panels of 16 columns, and the rest are stored as they are."""
    tensors = {name: tensor for name, tensor in stored.items() if name.endswith((".weight", ".bias"))}
    for table in ("embedding.tokens", "embedding.segments", "embedding.positions"):
        if table in stored:
            tensors[f"{table}.weight"] = stored[table]
    for node in graph.node:
        if len(node.input) > 1 and node.input[1].endswith(".panels"):
            layer = node.input[1].removesuffix(".panels")
            [(depth, width)] = [attribute.ints for attribute in node.attribute if attribute.name == "shape"]
            read = partial(_from_panels, stored[f"{layer}.panels"], stored.get(f"{layer}.scales"), width, depth)
            tensors[f"{layer}.weight"] = LazyTensor((width, depth), read)
    return tensors


def _from_panels(panels: LazyTensor, scales: LazyTensor | None, width: int, depth: int) -> Tensor:
    values = panels.read()  # [panels, depth, 16]
    if scales is not None:
        blocks = values * scales.read()  # [panels, blocks, 128, 16, 2], with two neighbouring depths side by side
        values = blocks.transpose(3, 4).flatten(1, 3)
    padded = values.transpose(1, 2).flatten(0, 1)
    return padded[:width, :depth].contiguous()


def _format_1(graph: onnx.GraphProto, stored: Tensors, arch: Architecture, stack: StackName) -> Tensors:
    """Format 1's tensors. Its graph was optimized: equal vectors share one name, and a bias of zeros is gone.

    So only matrices are found by name, and each vector by the node that reads it.
    """
    tables = ("embedding.tokens.weight", "embedding.positions.weight")
    tensors = {name: stored[name] for name in tables if name in stored}

    norms = [node for node in graph.node if node.op_type in ("RMSNormalization", "LayerNormalization")]
    for name, node in zip(_norms_in_order(arch, stack), norms, strict=True):
        tensors[f"{name}.weight"] = stored[node.input[1]]
        if not arch.pre_norm:
            tensors[f"{name}.bias"] = stored[node.input[2]]

    for node in graph.node:
        if node.op_type in ("Gemm", "MatMulIntegerToFloat"):
            tensors |= _format_1_linear(graph, node, stored, arch)
    return tensors


def _norms_in_order(arch: Architecture, stack: StackName) -> list[str]:
    blocks = ["attention", "cross_attention", "feed_forward"] if stack == "decoder" else ["attention", "feed_forward"]
    names = ["embedding.norm"] if arch.embedding_norm else []
    for layer in range(arch.num_layers):
        names += [f"layers.{layer}.around_{block}.norm" for block in blocks]
    if arch.pre_norm:
        names.append("final_norm")
    return names


def _format_1_linear(graph: onnx.GraphProto, node: NodeProto, stored: Tensors, arch: Architecture) -> Tensors:
    layer = node.input[1].removesuffix(".weight")
    matrix = stored[node.input[1]]
    is_int8 = node.op_type == "MatMulIntegerToFloat"
    width, depth = matrix.shape[::-1] if is_int8 else matrix.shape

    def restored(tensor: Tensor) -> Tensor:
        if layer.endswith(".output") and tensor.element_size() == 2:
            return tensor.float() * HEADROOM
        return tensor

    def read_weight() -> Tensor:
        if is_int8:  # [depth, width], with a scale for each column
            return (matrix.read() * stored[node.input[3]].read()).T.contiguous()
        return restored(matrix.read())

    def read_bias() -> Tensor:
        candidates = list(node.input[2:])
        if is_int8:  # the next node adds it
            sums = [other for other in graph.node if other.op_type == "Add" and node.output[0] in other.input]
            candidates = [other.input[1] for other in sums]
        for name in candidates:
            if name in stored:
                return restored(stored[name].read())
        return torch.zeros(width)

    tensors = {f"{layer}.weight": LazyTensor((width, depth), read_weight)}
    if arch.linear_bias:
        tensors[f"{layer}.bias"] = LazyTensor((width,), read_bias)
    return tensors
