"""The graph's own operators, as ONNX functions with bodies of stock operators.

onnxruntime runs the native kernel of a function's name if one is registered, and the body otherwise: on a GPU, and
on a CPU where the kernels were not built. A body cannot branch, so each form of a function is an overload of its own.

`arithmetic` is the ONNX type of the matrix multiplications and of attention. The residual stream and the norms are
float32 in any case.
"""

from dataclasses import dataclass

import onnx.parser
from onnx import FunctionProto, TensorProto

from t5serve.bundle.manifest import Activation

DOMAIN = "t5serve"
OPSET = 24
FLOAT: int = TensorProto.FLOAT

# T5's residual stream passes 200,000, and fp16 ends at 65,504. So in 16 bits the gate and the updates to the stream
# are computed at a fraction of their true scale, which is restored in float32. A power of two rounds nothing.
HEADROOM = 64

# The native kernel knows an activation by its place here, from 1.
ACTIVATION_STEPS: dict[Activation, list[str]] = {
    "relu": ["activated = Relu (product)"],
    "gelu": ["activated = Gelu (product)"],
    "gelu_tanh": ['activated = Gelu <approximate = "tanh"> (product)'],
    "silu": ["sigmoid = Sigmoid (product)", "activated = Mul (product, sigmoid)"],
}

LINEAR_ATTRIBUTES = "shape, width, activation, may_round_inputs"  # all but the first are for the native kernel

UNPACK_PANELS = [
    "by_depth = Transpose <perm = [1, 0, 2]> (panels)",
    "matrix = Flatten <axis = 1> (by_depth)",
]
UNPACK_INT8_PANELS = [
    f"levels = Cast <to = {FLOAT}> (panels)",
    "scaled = Mul (levels, scales)",
    "by_depth = Transpose <perm = [1, 2, 4, 0, 3]> (scaled)",
    "matrix = Flatten <axis = 3> (by_depth)",
]


@dataclass(frozen=True)
class Linear:
    """activation(x @ weight + bias) * gate + residual"""

    int8: bool = False
    bias: bool = False
    activation: Activation | None = None
    gate: bool = False
    residual: bool = False
    shrinks: bool = False  # by HEADROOM, in 16 bits. Not so where x is a gated product, which is small already.
    fills_panels: bool = False  # so that there is no padding to cut off

    @property
    def activation_number(self) -> int:
        return [None, *ACTIVATION_STEPS].index(self.activation)

    def define(self, arithmetic: int) -> FunctionProto:
        headroom = 1 if arithmetic == FLOAT else HEADROOM
        alpha = 1 / headroom if self.shrinks else 1.0
        beta = 1 / headroom if self.shrinks or self.residual else 1.0
        steps = [*self._unpack_weight(arithmetic), f"narrow_x = Cast <to = {arithmetic}> (x)"]
        operands = "narrow_x, weight"
        if self.bias:
            steps.append(f"narrow_bias = Cast <to = {arithmetic}> (bias)")
            operands += ", narrow_bias"
        steps.append(f"product = Gemm <alpha = {alpha}, beta = {beta}> ({operands})")

        result = "product"
        if self.activation:
            steps += ACTIVATION_STEPS[self.activation]
            result = "activated"
        if self.gate:
            steps.append(f"gated = Mul ({result}, gate)")
            result = "gated"
        if self.residual and arithmetic != FLOAT:
            steps.append(f"wide = Cast <to = {FLOAT}> ({result})")
            steps.append(f"headroom = Constant <value_float = {float(HEADROOM)}> ()")
            steps.append("restored = Mul (wide, headroom)")
            result = "restored"
        if self.residual:
            steps.append(f"sum = Add ({result}, residual)")
            result = "sum"
        signature = f"<{LINEAR_ATTRIBUTES}> (x, panels, scales, bias, gate, residual) => ({result})"
        return _parse(self, signature, "\n".join(steps))

    def _unpack_weight(self, arithmetic: int) -> list[str]:
        """From panels to a matrix.

        These steps read only constants, so onnxruntime runs them once, at load. It holds all their results in the
        host's memory until it is done, so each step costs one more copy of the model.
        """
        steps = UNPACK_INT8_PANELS if self.int8 else UNPACK_PANELS
        if self.fills_panels:
            return [*steps, f"weight = Cast <to = {arithmetic}> (matrix)"]
        return [
            *steps,
            "origin = Constant <value_ints = [0, 0]> ()",
            "shape = Constant <value_ints: ints = @shape> ()",
            "stored = Slice (matrix, origin, shape)",
            f"weight = Cast <to = {arithmetic}> (stored)",
        ]


@dataclass(frozen=True)
class RelativeAttention:
    """`attend_packed`, on a padded batch. Queries come in tiles, so memory is linear in a text's length.

    On CUDA, the standard `Attention` of opset 24 is a fused kernel for any number of queries, and takes one bias
    for all texts. The bias is gathered, not sliced: a slice's bounds would make the host wait for the device.
    """

    num_heads: int

    def define(self, arithmetic: int) -> FunctionProto:
        signature = """<layer, scale> (
            queries, keys, values,
            query_starts, first_positions, num_keys, key_rows, bias_tables, bucket_lookup, head_mask,
            query_rows, query_positions, key_positions, token_slots
        ) => (context)"""
        body = f"""
            layer = Constant <value_int: int = @layer> ()
            wide_table = Gather (bias_tables, layer)
            table = Cast <to = {arithmetic}> (wide_table)
            by_relative_position = Gather <axis = 1> (table, bucket_lookup)

            wide_factors = Gather (head_mask, layer)
            narrow_factors = Cast <to = {arithmetic}> (wide_factors)
            query_and_d_kv_axes = Constant <value_ints = [1, 3]> ()
            factors = Unsqueeze (narrow_factors, query_and_d_kv_axes)

            padded_keys = Gather (keys, key_rows)
            padded_values = Gather (values, key_rows)
            tiles = Scan (query_rows, query_positions) <
                num_scan_inputs = 2,
                body = tile (rows, positions) => (masked) {{
                    tile_queries = Gather (queries, rows)
                    relative_positions = Sub (key_positions, positions)
                    by_head = Gather <axis = 1> (by_relative_position, relative_positions)
                    bias = Transpose <perm = [1, 0, 2, 3]> (by_head)
                    attended = Attention <
                        q_num_heads = {self.num_heads}, kv_num_heads = {self.num_heads}, scale: float = @scale
                    > (tile_queries, padded_keys, padded_values, bias, "", "", num_keys)
                    split_shape = Constant <value_ints = [0, 0, {self.num_heads}, -1]> ()
                    split = Reshape (attended, split_shape)
                    masked = Mul (split, factors)
                }}
            >
            slots = Flatten <axis = 3> (tiles)
            context = Gather (slots, token_slots)
        """
        return _parse(self, signature, body)


Function = Linear | RelativeAttention


def overload(function: Function) -> str:
    """Such as "bias_relu"."""
    words = []
    for name, value in vars(function).items():
        if value is True:
            words.append(name)
        elif value:
            words.append(str(value))
    return "_".join(words)


def _parse(function: Function, signature: str, body: str) -> FunctionProto:
    header = f'<domain: "{DOMAIN}", overload: "{overload(function)}", opset_import: ["": {OPSET}]>'
    return onnx.parser.parse_function(f"{header}\n{type(function).__name__} {signature} {{\n{body}\n}}")
