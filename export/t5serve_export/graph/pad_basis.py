"""Which linear layers multiply only a basis of a text's pads, and how closely. pad_basis.h has the method."""

from pathlib import Path

import onnx

from t5serve.bundle.manifest import Architecture, Precision

PAD_RANGES = "pad_ranges"  # the graph's input

# How far a pad's input may be from its combination of the basis, as a share of its length.
# Each is about the error that the precision has anyway.
TOLERANCES: dict[Precision, float] = {"fp32": 5e-6, "fp16": 3e-4, "bf16": 2e-3, "int8": 3e-3}
# A pad costs depth * width as it is, and a multiple of depth + width through a basis. From this ratio on, it is faster.
MIN_RATIO = 700


def layer_benefits(depth: int, width: int) -> bool:
    return depth * width >= MIN_RATIO * (depth + width)


def model_benefits(arch: Architecture) -> bool:
    """Whether a basis speeds up any layer of an encoder. With absolute positions, pads have little in common."""
    return not arch.num_positions and layer_benefits(arch.d_model, max(arch.d_ff, 3 * arch.attention_width))


def remove_pad_basis(graph_file: Path) -> None:
    """Make every layer of a written graph multiply its pads as they are."""
    model = onnx.load(graph_file, load_external_data=False)
    for node in model.graph.node:
        node.input[:] = ["" if name == PAD_RANGES else name for name in node.input]
    graph_file.write_bytes(model.SerializeToString())
