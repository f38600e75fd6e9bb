"""A linear layer, with the steps that are folded into it."""

from dataclasses import dataclass

from onnx import FunctionProto, TensorProto

from t5serve.bundle.manifest import Activation
from t5serve_export.graph.functions.linear_int8 import ROUND_TO_INT8, UNPACK_INT8_PANELS
from t5serve_export.graph.functions.parser import FLOAT, parse

# T5's residual stream passes 200,000, and fp16 ends at 65,504. So in fp16 the gate and the updates to the stream
# are computed at a fraction of their true scale, which is restored in float32. A power of two rounds nothing.
HEADROOM = 64

# The native kernel knows an activation by its index here, from 1.
ACTIVATION_STEPS: dict[Activation, list[str]] = {
    "relu": ["activated = Relu (product)"],
    "gelu": ["activated = Gelu (product)"],
    "gelu_tanh": ['activated = Gelu <approximate = "tanh"> (product)'],
    "silu": ["sigmoid = Sigmoid (product)", "activated = Mul (product, sigmoid)"],
}

LINEAR_INPUTS = "x, panels, scales, smoothing, bias, gate, residual, norm_weight"
NATIVE_INPUTS = "num_live_rows, read_columns, pad_ranges"  # by these the native kernel saves work
LINEAR_ATTRIBUTES = "shape, epsilon"
NATIVE_ATTRIBUTES = "width, activation, may_round_inputs, pad_tolerance"

UNPACK_PANELS = [
    "by_depth = Transpose <perm = [1, 0, 2]> (panels)",
    "matrix = Flatten <axis = 1> (by_depth)",
]


@dataclass(frozen=True)
class Linear:
    """activation(x @ weight + bias) * gate + residual. With `norm`, the RMSNorm of that is a second output."""

    int8: bool = False
    bias: bool = False
    activation: Activation | None = None
    gate: bool = False
    residual: bool = False
    norm: bool = False  # only with a residual
    shrinks: bool = False  # by HEADROOM, in fp16. Not so where x is a gated product, which is small already.
    fills_panels: bool = False  # so that there is no padding to cut off

    @property
    def activation_number(self) -> int:
        return [None, *ACTIVATION_STEPS].index(self.activation)

    def define(self, arithmetic: int) -> FunctionProto:
        headroom = HEADROOM if arithmetic == TensorProto.FLOAT16 else 1
        alpha = 1 / headroom if self.shrinks else 1.0
        beta = 1 / headroom if self.shrinks or self.residual else 1.0
        steps = self._unpack_weight(arithmetic)
        steps.append(ROUND_TO_INT8 if self.int8 else f"narrow_x = Cast <to = {arithmetic}> (x)")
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
        if self.residual:
            steps += self._add_to_stream(result, headroom)
            result = "sum, normed" if self.norm else "sum"
        signature = f"<{LINEAR_ATTRIBUTES}, {NATIVE_ATTRIBUTES}> ({LINEAR_INPUTS}, {NATIVE_INPUTS}) => ({result})"
        return parse(self, signature, "\n".join(steps))

    def _add_to_stream(self, result: str, headroom: int) -> list[str]:
        steps = [f"wide = Cast <to = {FLOAT}> ({result})"]
        update = "wide"
        if headroom != 1:
            steps.append(f"headroom = Constant <value_float = {float(headroom)}> ()")
            steps.append("restored = Mul (wide, headroom)")
            update = "restored"
        if self.norm:
            add_and_norm = "com.microsoft.SkipSimplifiedLayerNormalization <epsilon: float = @epsilon>"
            return [*steps, f'normed, "", "", sum = {add_and_norm} ({update}, residual, norm_weight)']
        return [*steps, f"sum = Add ({update}, residual)"]

    def _unpack_weight(self, arithmetic: int) -> list[str]:
        """The steps that turn the stored panels into a matrix.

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
